"""The small network on which Wong, Rice and Kolter (2020) report Fast-AT for MNIST."""

from torch import nn

NAME = "wong_mnist"
DATA_CFG = {
    "input_size": (1, 28, 28),
    "num_classes": 10,
    "mean": (0.0,),
    "std": (1.0,),
    "crop_pct": 1.0,
    "interpolation": "bilinear",
    "first_conv": "0",
    "classifier": "7",
}


class MnistNet(nn.Sequential):
    """It takes images of 28 px. Its tensors have the names of those in the authors' released file."""

    def __init__(self, in_chans: int = 1, num_classes: int = 10) -> None:
        super().__init__()
        self.in_chans, self.num_classes = in_chans, num_classes
        for before, after in ((in_chans, 16), (16, 32)):
            self.extend([nn.Conv2d(before, after, 4, stride=2, padding=1), nn.ReLU()])
        self.extend([nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, num_classes)])
