"""The first layers of a network. Each stem has `out_channels` and `reduction`."""

from torch import Tensor, nn

from ra_blocks.arguments import check_int
from ra_blocks.layers.activations import Activation, create_activation


class ConvStem(nn.Module):
    """A padded convolution, BatchNorm and an activation. The defaults are Ra ResNet's stem.

    Args:
        pool: Follow with ResNet's stride-2 max pooling. Without it, downsampling is postponed
            to the first stage.
        norm, activation: Pass `False` and `None` ahead of pre-activation blocks.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 96,
        *,
        kernel_size: int = 7,
        stride: int = 2,
        pool: bool = False,
        norm: bool = True,
        activation: Activation | None = "relu",
        bn_momentum: float = 0.1,
    ) -> None:
        super().__init__()
        check_int("in_channels", in_channels)
        self.out_channels = check_int("out_channels", out_channels)
        self.reduction = check_int("stride", stride) * (2 if pool else 1)
        padding = (check_int("kernel_size", kernel_size) - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.norm = nn.BatchNorm2d(out_channels, momentum=bn_momentum) if norm else nn.Identity()
        self.act = create_activation(activation)
        self.pool = nn.MaxPool2d(3, 2, 1) if pool else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.act(self.norm(self.conv(x))))


class PatchifyStem(ConvStem):
    """Embed unpadded patches. They overlap where `stride` is below `patch_size`, its default."""

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 96,
        *,
        patch_size: int = 4,
        stride: int | None = None,
        norm: bool = True,
        activation: Activation | None = "relu",
        bn_momentum: float = 0.1,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size=check_int("patch_size", patch_size),
            stride=patch_size if stride is None else stride,
            norm=norm,
            activation=activation,
            bn_momentum=bn_momentum,
        )
        self.conv.padding = (0, 0)
