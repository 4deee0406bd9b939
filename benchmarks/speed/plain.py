"""What a researcher writes today: a PyTorch loop, a torchvision loader, and torchattacks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.speed.race import Turns
from ra_blocks import RaNet

EPS = 8 / 255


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


def _pgd_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    import torchattacks

    return F.cross_entropy(model(torchattacks.PGD(model, EPS, EPS / 4, 10)(x, y)), y)


def _trades_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    import torchattacks

    adversarial = torchattacks.TPGD(model, EPS, EPS / 4, 10)(x)
    clean = model(x)
    return F.cross_entropy(clean, y) + 6 * F.kl_div(
        model(adversarial).log_softmax(1), clean.softmax(1), reduction="batchmean"
    )


def _fast_at_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    import torchattacks

    return F.cross_entropy(model(torchattacks.PGD(model, EPS, 1.25 * EPS, 1)(x, y)), y)


LOSSES = {"sat": _pgd_loss, "trades": _trades_loss, "fast_at": _fast_at_loss}


def train(
    turns: Turns, *, network: str, method: str, batch_size: int, steps: int, tuned: bool = False
) -> None:
    """`tuned` adds autocast and channels-last."""
    import torchattacks  # noqa: F401  Its import is no part of the work.

    layout = torch.channels_last if tuned else torch.contiguous_format
    model = RaNet(network).to(turns.device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    source = loader(50_000, batch_size, 2 if turns.device == "cpu" else 8, turns.device)
    batches: Iterator[Any] = (batch for _ in itertools.count() for batch in source)

    def turn() -> None:
        for x, y in itertools.islice(batches, steps):
            x, y = (
                x.to(turns.device, non_blocking=True, memory_format=layout),
                y.to(turns.device, non_blocking=True),
            )
            optimizer.zero_grad()
            with torch.autocast(turns.device, torch.bfloat16, enabled=tuned, cache_enabled=False):
                loss = LOSSES[method](model, x, y)
            loss.backward()
            optimizer.step()

    turns.repeat(turn)


def load(turns: Turns, *, images: int, workers: int) -> None:
    source = loader(images, 128, workers, turns.device)
    turns.repeat(lambda: sum(len(x.to(turns.device, non_blocking=True)) for x, _ in source))
