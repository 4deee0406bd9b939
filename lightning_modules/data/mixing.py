"""MixUp (Zhang et al. 2018) and CutMix (Yun et al. 2019), with a share of its own for each image."""

from dataclasses import dataclass

import torch
from scipy.special import betaincinv
from torch import Tensor

from lightning_modules.data.operations import boxes
from lightning_modules.data.transforms import Mixing
from ra_blocks.core.devices import sent_to


def _shares(alpha: float, count: int, generator: torch.Generator) -> Tensor:
    """Draws from Beta(alpha, alpha). PyTorch's own take no generator."""
    uniform = torch.rand(count, generator=generator, dtype=torch.float64)
    return torch.from_numpy(betaincinv(alpha, alpha, uniform.numpy())).float()


@dataclass(frozen=True)
class MixUp(Mixing):
    """Blends each image with the one before it in the batch."""

    alpha: float

    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        shares = sent_to(pixels, _shares(self.alpha, len(pixels), generator))
        blended = pixels.lerp(pixels.roll(1, 0), shares.view(-1, 1, 1, 1))
        return blended, labels.lerp(labels.roll(1, 0), shares[:, None])


@dataclass(frozen=True)
class CutMix(Mixing):
    """Pastes a box from the image before it into each image. The label follows the area that is pasted."""

    alpha: float

    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        size = torch.tensor(pixels.shape[2:])
        halves = (size * _shares(self.alpha, len(pixels), generator).sqrt()[:, None] / 2).long()
        centres = (size * torch.rand(len(pixels), 2, generator=generator)).long()
        is_pasted = boxes(pixels, centres - halves, 2 * halves)
        shares = is_pasted.float().mean((2, 3))
        return pixels.roll(1, 0).where(is_pasted, pixels), labels.lerp(labels.roll(1, 0), shares)
