"""Transforms of a whole batch: the base classes, RandAugment, IDBH, MixUp and CutMix."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from scipy.special import betaincinv
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as vision

from ra_blocks.attacks.classifier import PIXEL_TOLERANCE
from ra_blocks.attacks.guard import kept_random_state, seed_globally
from ra_blocks.core.devices import is_accelerator, sent_to
from ra_blocks.core.errors import InputError

_NEED_PIL = (v1.ToTensor, v1.PILToTensor, v2.PILToTensor)
_NEED_BYTES = (
    v1.AugMix,
    v1.AutoAugment,
    v1.RandAugment,
    v1.RandomEqualize,
    v1.RandomPosterize,
    v1.TrivialAugmentWide,
    v2.JPEG,
)


class BatchTransform(ABC):
    """An augmentation that changes a whole batch at once, on its device. Subclass it, and define `__call__`.

    Examples:
        >>> import torch
        >>> from lightning_modules.data import Augmentation, BatchTransform
        >>> class Dim(BatchTransform):
        ...     def __call__(self, pixels, generator):
        ...         return pixels * torch.rand(len(pixels), 1, 1, 1, generator=generator).to(pixels.device)
        >>> white = torch.full((16, 3, 8, 8), 255, dtype=torch.uint8)
        >>> len(Augmentation(transforms=[Dim()])(white, torch.Generator()).unique())
        16
    """

    @abstractmethod
    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        """Pixels (N, C, H, W) in [0, 1], changed. Draw from the CPU `generator`, so that runs resume."""


class Mixing(ABC):
    """An augmentation that mixes the images of a batch, and their labels. Subclass it, and define `__call__`.

    Examples:
        >>> import torch
        >>> from lightning_modules.data import Augmentation, Mixing
        >>> class Halves(Mixing):
        ...     def __call__(self, pixels, labels, generator):
        ...         return (pixels + pixels.flip(0)) / 2, (labels + labels.flip(0)) / 2
        >>> batch = torch.rand(2, 3, 8, 8), torch.tensor([0, 2])
        >>> Augmentation(transforms=[Halves()]).mix(*batch, 3, torch.Generator())[1][0]
        tensor([0.5000, 0.0000, 0.5000])
    """

    @abstractmethod
    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Pixels (N, C, H, W) in [0, 1] and shares (N, classes), mixed. Draw from the CPU `generator`."""


@contextmanager
def seeded_from(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Let code that draws from the global random states follow `generator`, and leave those as they were."""
    with kept_random_state(device):
        seed_globally(int(torch.randint(2**62, (), generator=generator)))
        yield


def _steps(transform: object) -> list[object]:
    """A transform, and all those that are composed within it."""
    inner = getattr(transform, "transforms", ())
    return [transform, *(step for part in inner for step in _steps(part))]


@dataclass(frozen=True)
class EachImage(BatchTransform):
    """A function of one image. Given a batch, torchvision would draw once for all of its images."""

    transform: Callable[[Any], Any]

    def __post_init__(self) -> None:
        for step in _steps(self.transform):
            if isinstance(step, v1.Normalize | v2.Normalize):
                raise InputError("Leave Normalize out of data.transforms: networks normalise inside.")
            if isinstance(step, v2.MixUp | v2.CutMix):
                raise InputError(
                    f"List {type(step).__name__} in data.transforms by itself: it needs the batch."
                )

    def _inputs(self, pixels: Tensor) -> Any:
        """The images in the form that the transform takes. Some of torchvision's need PIL images or bytes."""
        steps = _steps(self.transform)
        kinds = [step for step in steps if isinstance(step, (*_NEED_PIL, v2.ToTensor, v1.ToPILImage))]
        needs_pil = bool(kinds) and not isinstance(kinds[0], v1.ToPILImage)
        if not (needs_pil or any(isinstance(step, _NEED_BYTES) for step in steps)):
            return pixels
        images = (pixels * 255).round().byte().cpu()
        return map(v2.functional.to_pil_image, images) if needs_pil else images

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        with seeded_from(generator, pixels.device):
            images = [self.transform(image) for image in self._inputs(pixels)]
        images = [v2.functional.pil_to_tensor(i) if isinstance(i, Image.Image) else i for i in images]
        name = type(self.transform).__name__
        for image in images:
            if not isinstance(image, Tensor) or image.shape != pixels.shape[1:]:
                made = list(image.shape) if isinstance(image, Tensor) else f"a {type(image).__name__}"
                raise InputError(
                    f"The transform {name} must return an image of the shape {list(pixels.shape[1:])}, and "
                    f"returned {made}. To train at another size, set data.size."
                )
        changed = v2.functional.to_dtype(torch.stack(images).as_subclass(Tensor), pixels.dtype, scale=True)
        if not is_accelerator(changed.device) and (changed - 0.5).abs().max() > 0.5 + PIXEL_TOLERANCE:
            raise InputError(
                f"The transform {name} made pixels outside [0, 1]. Clamp them, and do not normalise."
            )
        return changed.to(pixels.device)


@dataclass(frozen=True)
class TorchvisionMixing(Mixing):
    """torchvision's `MixUp` or `CutMix`."""

    transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        with seeded_from(generator, pixels.device):
            return self.transform(pixels, labels)


def as_step(transform: Any) -> BatchTransform | Mixing:
    """One of `data.transforms`, in the form that takes a batch."""
    if isinstance(transform, BatchTransform | Mixing):
        return transform
    if isinstance(transform, type) or not callable(transform):
        raise InputError(f"Each of data.transforms must be a built transform, not {transform!r}.")
    if isinstance(transform, v2.MixUp | v2.CutMix):
        return TorchvisionMixing(transform)
    return EachImage(transform)


Operation = Callable[[Tensor, Tensor], Tensor]


def boxes(pixels: Tensor, corners: Tensor, sizes: Tensor) -> Tensor:
    """Masks (N, 1, H, W) of the boxes with these (top, left) corners and (height, width) sizes."""
    starts, ends = sent_to(pixels, torch.stack([corners, corners + sizes]))
    rows, columns = (
        (places >= starts[:, axis, None]) & (places < ends[:, axis, None])
        for axis, places in enumerate(torch.arange(side, device=pixels.device) for side in pixels.shape[2:])
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


def _warped(pixels: Tensor, *entries: Tensor | float) -> Tensor:
    """Each pixel takes the nearest value at (xx·x + xy·y + x0, yx·x + yy·y + y0), or else black.

    The six `entries` come in that order, and places are in pixels from the image's centre.
    """
    zeros, (height, width) = pixels.new_zeros(len(pixels)), pixels.shape[2:]
    xx, xy, x0, yx, yy, y0 = (zeros + entry for entry in entries)
    aspect = height / width
    matrices = torch.stack([xx, xy * aspect, 2 * x0 / width, yx / aspect, yy, 2 * y0 / height], 1)
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(matrices.view(-1, 2, 3), list(pixels.shape), align_corners=False)
        return F.grid_sample(pixels, grid, "nearest", align_corners=False)


def rotated(pixels: Tensor, degrees: Tensor) -> Tensor:
    """Each image, turned anticlockwise about its centre by its own angle."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return _warped(pixels, cos, -sin, 0, sin, cos, 0)


def shifted(pixels: Tensor, down: Tensor | float = 0, right: Tensor | float = 0) -> Tensor:
    return _warped(pixels, 1, 0, -right, 0, 1, -down)


def sheared(pixels: Tensor, slopes: Tensor, *, along_x: bool, from_corner: bool = False) -> Tensor:
    offsets = slopes * (from_corner * pixels.shape[2 if along_x else 3] / 2)
    return _warped(pixels, *((1, slopes, offsets, 0, 1, 0) if along_x else (1, 0, 0, slopes, 1, offsets)))


def _away_from(adjust: Callable[[Tensor, float], Tensor]) -> Operation:
    """An adjustment by a factor is a step from the image at the factor 0 towards the image as it is."""

    def adjusted(pixels: Tensor, factors: Tensor) -> Tensor:
        if pixels.shape[1] not in (1, 3):  # Such channels are no colours, so each is an image of its own.
            neutral = adjust(pixels.flatten(0, 1)[:, None], 0.0).view_as(pixels)
        else:
            neutral = adjust(pixels, 0.0)
        return neutral.lerp(pixels, factors.view(-1, 1, 1, 1)).clamp_(0, 1)

    return adjusted


brightness, contrast = _away_from(vision.adjust_brightness), _away_from(vision.adjust_contrast)
saturation = _away_from(vision.adjust_saturation)


def sharpness(pixels: Tensor, factors: Tensor) -> Tensor:
    """Away from a blur that counts a pixel five times and its neighbours once. The border stays as it is."""
    blurred = pixels.clone()
    if min(pixels.shape[2:]) > 2:
        blurred[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(pixels, 3, 1) + 4 * pixels[..., 1:-1, 1:-1]) / 13
    return blurred.lerp_(pixels, factors.view(-1, 1, 1, 1)).clamp_(0, 1)


def autocontrast(pixels: Tensor, _: Tensor) -> Tensor:
    low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
    return ((pixels - low) / (high - low)).where(high > low, pixels)


def equalized(pixels: Tensor, _: Tensor) -> Tensor:
    return vision.equalize((pixels * 255).round().byte()) / 255


def posterized(pixels: Tensor, bits: Tensor) -> Tensor:
    steps = 2 ** (8 - bits.view(-1, 1, 1, 1))
    return ((pixels * 255).round() / steps).floor() * steps / 255


def solarized(pixels: Tensor, thresholds: Tensor) -> Tensor:
    return pixels.where(pixels < thresholds.view(-1, 1, 1, 1), 1 - pixels)


def one_each(pixels: Tensor, choices: Tensor, operations: Sequence[tuple[Operation, Tensor]]) -> Tensor:
    """Change each image by the operation of its choice. Each operation has a strength for every image."""
    changed = pixels.clone()
    for number, (operation, strengths) in enumerate(operations):
        if len(rows := (choices == number).nonzero()[:, 0]):
            places = sent_to(pixels, rows)
            changed[places] = operation(pixels[places], sent_to(pixels, strengths[rows].float()))
    return changed


STRONGEST = 30
"""RandAugment's magnitudes go from 0 to this."""

IDBH_ERASING = {"weak": 0.5, "strong": 1.0}
"""The two policies for CIFAR-10 differ only in the share of images that have a box erased."""

_ERASED_AREAS, _ERASED_RATIOS, _ERASING_TRIES = (
    (0.02, 0.33),
    (0.3, 3.3),
    10,
)  # Those of torchvision's RandomErasing.


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return 2.0 * torch.randint(2, (count,), generator=generator) - 1


@dataclass(frozen=True)
class RandAugment(BatchTransform):
    """Two of torchvision's fourteen operations for each image, at one `magnitude`."""

    magnitude: int

    def operations(self, signs: Tensor, height: int, width: int) -> list[tuple[Operation, Tensor]]:
        level, ones = self.magnitude / STRONGEST, torch.ones_like(signs)
        shear = functools.partial(sheared, from_corner=True)
        colours = (brightness, saturation, contrast, sharpness)
        return [
            (lambda pixels, _: pixels, ones),
            (functools.partial(shear, along_x=True), signs * 0.3 * level),
            (functools.partial(shear, along_x=False), signs * 0.3 * level),
            (lambda pixels, by: shifted(pixels, right=by), signs * int(150 / 331 * width * level)),
            (lambda pixels, by: shifted(pixels, down=by), signs * int(150 / 331 * height * level)),
            (rotated, signs * 30 * level),
            *((operation, 1 + signs * 0.9 * level) for operation in colours),
            (posterized, ones * (8 - round(4 * level))),
            (solarized, ones * (1 - level)),
            (autocontrast, ones),
            (equalized, ones),
        ]

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        for _ in range(2):
            operations = self.operations(_signs(len(pixels), generator), *pixels.shape[2:])
            choices = torch.randint(len(operations), (len(pixels),), generator=generator)
            pixels = one_each(pixels, choices, operations)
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
    moved = shifted(pixels, *sent_to(pixels, (put_at - taken_from).T.float()))
    return moved * boxes(pixels, put_at, torch.tensor(pixels.shape[2:]) - cut)


def erased(pixels: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Blacken a box in a `share` of the images: the first of several drawn boxes that fits."""
    count, size = len(pixels), torch.tensor(pixels.shape[2:])
    areas = torch.empty(count, _ERASING_TRIES).uniform_(*_ERASED_AREAS, generator=generator) * size.prod()
    ratios = (
        torch.empty(count, _ERASING_TRIES).uniform_(*map(math.log, _ERASED_RATIOS), generator=generator).exp()
    )
    drawn = torch.stack([areas * ratios, areas / ratios], 2).sqrt().round().long()
    fits, first = (drawn < size).all(2).max(1)
    is_erased = fits & (torch.rand(count, generator=generator) < share)
    sides = drawn[torch.arange(count), first] * is_erased[:, None]
    corners = (torch.rand(count, 2, generator=generator) * (size - sides + 1)).long()
    return pixels.masked_fill(boxes(pixels, corners, sides), 0)


@dataclass(frozen=True)
class IDBH(BatchTransform):
    """A crop and shift, one change of colour or shape, and an erased box. The flip is `Augmentation`'s."""

    policy: str

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        pixels, count = crop_shifted(pixels, generator), len(pixels)
        amounts, signs = torch.rand(count, generator=generator), _signs(count, generator)
        slopes = signs * (0.05 + 0.1 * amounts)
        operations: list[tuple[Operation, Tensor]] = [
            (saturation, 0.1 + 1.8 * amounts),
            (brightness, 0.5 + 1.4 * amounts),
            (contrast, 0.5 + 1.4 * amounts),
            (sharpness, 0.1 + 1.8 * amounts),
            (autocontrast, amounts),
            (equalized, amounts),
            (rotated, signs * (1 + 10 * amounts).floor()),
            (functools.partial(sheared, along_x=True), slopes),
            (functools.partial(sheared, along_x=False), slopes),
        ]
        chances = torch.tensor([1.0] * 7 + [0.5] * 2)  # The two shears count as one operation.
        choices = torch.multinomial(chances, count, replacement=True, generator=generator)
        return erased(one_each(pixels, choices, operations), IDBH_ERASING[self.policy], generator)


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
