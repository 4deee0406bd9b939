"""The augmentation policies RandAugment (Cubuk et al. 2020) and IDBH (Li and Spratling 2023)."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_modules.data import operations as ops
from lightning_modules.data.transforms import BatchTransform
from ra_blocks.core.devices import sent_to

STRONGEST = 30
"""RandAugment's magnitudes go from 0 to this."""

IDBH_ERASING = {"weak": 0.5, "strong": 1.0}
"""The two policies for CIFAR-10 differ only in the share of images that have a box erased."""

_ERASED_AREAS, _ERASED_RATIOS, _TRIES = (0.02, 0.33), (0.3, 3.3), 10  # Those of torchvision's RandomErasing.


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return 2.0 * torch.randint(2, (count,), generator=generator) - 1


@dataclass(frozen=True)
class RandAugment(BatchTransform):
    """Two of torchvision's fourteen operations for each image, at one `magnitude`."""

    magnitude: int

    def operations(self, signs: Tensor, height: int, width: int) -> list[tuple[ops.Operation, Tensor]]:
        level, ones = self.magnitude / STRONGEST, torch.ones_like(signs)
        shear = functools.partial(ops.sheared, from_corner=True)
        colours = (ops.brightness, ops.saturation, ops.contrast, ops.sharpness)
        return [
            (lambda pixels, _: pixels, ones),
            (functools.partial(shear, along_x=True), signs * 0.3 * level),
            (functools.partial(shear, along_x=False), signs * 0.3 * level),
            (lambda pixels, by: ops.shifted(pixels, right=by), signs * int(150 / 331 * width * level)),
            (lambda pixels, by: ops.shifted(pixels, down=by), signs * int(150 / 331 * height * level)),
            (ops.rotated, signs * 30 * level),
            *((operation, 1 + signs * 0.9 * level) for operation in colours),
            (ops.posterized, ones * (8 - round(4 * level))),
            (ops.solarized, ones * (1 - level)),
            (ops.autocontrast, ones),
            (ops.equalized, ones),
        ]

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        for _ in range(2):
            operations = self.operations(_signs(len(pixels), generator), *pixels.shape[2:])
            choices = torch.randint(len(operations), (len(pixels),), generator=generator)
            pixels = ops.one_each(pixels, choices, operations)
        return pixels


def crop_shifted(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Cut some rows and columns off each image, and put the rest anywhere on black.

    They are up to 10 in all at 32 px, and in proportion at other sizes.
    """

    def up_to(most: Tensor) -> Tensor:
        return (torch.rand(most.shape, generator=generator) * (most + 1)).long()

    lines = up_to(torch.full((len(pixels),), round(10 / 32 * min(pixels.shape[2:]))))
    cut = torch.stack([rows := up_to(lines), lines - rows], 1)
    taken_from, put_at = up_to(cut), up_to(cut)
    moved = ops.shifted(pixels, *sent_to(pixels, (put_at - taken_from).T.float()))
    return moved * ops.boxes(pixels, put_at, torch.tensor(pixels.shape[2:]) - cut)


def erased(pixels: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Blacken a box in a `share` of the images: the first of several drawn boxes that fits."""
    count, size = len(pixels), torch.tensor(pixels.shape[2:])
    areas = torch.empty(count, _TRIES).uniform_(*_ERASED_AREAS, generator=generator) * size.prod()
    ratios = torch.empty(count, _TRIES).uniform_(*map(math.log, _ERASED_RATIOS), generator=generator).exp()
    drawn = torch.stack([areas * ratios, areas / ratios], 2).sqrt().round().long()
    fits, first = (drawn < size).all(2).max(1)
    is_erased = fits & (torch.rand(count, generator=generator) < share)
    sides = drawn[torch.arange(count), first] * is_erased[:, None]
    corners = (torch.rand(count, 2, generator=generator) * (size - sides + 1)).long()
    return pixels.masked_fill(ops.boxes(pixels, corners, sides), 0)


@dataclass(frozen=True)
class IDBH(BatchTransform):
    """A crop and shift, one change of colour or shape, and an erased box. The flip is `Augmentation`'s."""

    policy: str

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        pixels, count = crop_shifted(pixels, generator), len(pixels)
        amounts, signs = torch.rand(count, generator=generator), _signs(count, generator)
        slopes = signs * (0.05 + 0.1 * amounts)
        operations: list[tuple[ops.Operation, Tensor]] = [
            (ops.saturation, 0.1 + 1.8 * amounts),
            (ops.brightness, 0.5 + 1.4 * amounts),
            (ops.contrast, 0.5 + 1.4 * amounts),
            (ops.sharpness, 0.1 + 1.8 * amounts),
            (ops.autocontrast, amounts),
            (ops.equalized, amounts),
            (ops.rotated, signs * (1 + 10 * amounts).floor()),
            (functools.partial(ops.sheared, along_x=True), slopes),
            (functools.partial(ops.sheared, along_x=False), slopes),
        ]
        chances = torch.tensor([1.0] * 7 + [0.5] * 2)  # The two shears count as one operation.
        choices = torch.multinomial(chances, count, replacement=True, generator=generator)
        return erased(ops.one_each(pixels, choices, operations), IDBH_ERASING[self.policy], generator)
