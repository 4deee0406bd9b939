"""The torchvision loader that our batches race against."""

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.speed.race import Turns


def noise_images(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Of CIFAR's shape. What they show does not change the time of a training step."""
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, 32, 32, 3), np.uint8), np.arange(count) % 10


class Cifar(Dataset[tuple[Tensor, int]]):
    def __init__(self, count: int) -> None:
        self.images, self.labels = noise_images(count)
        steps = [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def loader(count: int, batch_size: int, workers: int, device: str) -> DataLoader[Any]:
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    return DataLoader(
        Cifar(count), batch_size, True, num_workers=workers, pin_memory=device == "cuda", **options
    )


def load(turns: Turns, *, images: int, workers: int) -> None:
    source = loader(images, 128, workers, turns.device)
    turns.repeat(lambda: sum(len(x.to(turns.device, non_blocking=True)) for x, _ in source))
