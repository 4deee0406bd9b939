"""The changes that augmentation makes: single operations, RandAugment, IDBH, MixUp and CutMix.

They do what torchvision's do, but on a whole batch (N, C, H, W) with a draw of its own for each image. All is
drawn on the CPU, so the result is the same on any device, and choosing images never makes a GPU wait.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from scipy.special import betaincinv
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale
from torchvision.transforms.v2 import functional as vision

from ra_blocks.core.devices import sent_to

Operation = Callable[[Tensor, Tensor], Tensor]
"""Takes pixels, and a strength for each image."""

STRONGEST = 30
"""RandAugment's magnitudes go from 0 to this."""

IDBH_ERASING = {"weak": 0.5, "strong": 1.0}
"""The two policies for CIFAR-10 differ only in the share of images that have a box erased."""

_ERASED_AREAS, _ERASED_RATIOS = (0.02, 0.33), (0.3, 3.3)  # Those of torchvision's RandomErasing.
_AREAS, _RATIOS = (0.08, 1.0), (3 / 4, 4 / 3)  # Of the resized crop (Szegedy et al. 2015).
_TRIES = 10  # The boxes that are drawn for either, of which the first that fits is taken.

# The principal components of ImageNet's colours, as columns, and their sizes (Krizhevsky et al. 2012).
_COMPONENTS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
_COMPONENT_SIZES = (0.2175, 0.0188, 0.0045)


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


def cropped(images: Tensor, padding: int, pad_mode: str, generator: torch.Generator) -> Tensor:
    """Pad each side, and crop each image back to its size at a random place."""
    count, _, height, width = images.shape
    padded = F.pad(images, [padding] * 4, "constant" if pad_mode == "zeros" else "reflect")
    top, left = sent_to(images, torch.randint(2 * padding + 1, (2, count), generator=generator))
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)
    return crops[torch.arange(count, device=images.device), :, top, left]


def flipped(images: Tensor, generator: torch.Generator) -> Tensor:
    is_mirrored = sent_to(images, torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5)
    return torch.where(is_mirrored, images.flip(3), images)


def lit(pixels: Tensor, deviation: float, generator: torch.Generator) -> Tensor:
    """Add AlexNet's lighting noise, in place."""
    amounts = torch.randn(len(pixels), 3, generator=generator) * deviation * torch.tensor(_COMPONENT_SIZES)
    colours = sent_to(pixels, amounts @ torch.tensor(_COMPONENTS).T)
    return pixels.add_(colours[:, :, None, None]).clamp_(0, 1)


def _crop_box(width: int, height: int, draws: Sequence[Sequence[float]]) -> tuple[int, int, int, int]:
    """The first of the drawn boxes that fits, or else the largest central one of an allowed ratio."""
    for area, ratio, left, top in draws:
        area = width * height * (_AREAS[0] + area * (_AREAS[1] - _AREAS[0]))
        ratio = _RATIOS[0] * (_RATIOS[1] / _RATIOS[0]) ** ratio
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            x, y = int(left * (width - wide + 1)), int(top * (height - high + 1))
            return x, y, x + wide, y + high
    wide, high = min(width, round(height * _RATIOS[1])), min(height, round(width / _RATIOS[0]))
    x, y = (width - wide) // 2, (height - high) // 2
    return x, y, x + wide, y + high


def resized_crops(
    count: int, size: tuple[int, int], generator: torch.Generator
) -> Callable[[int, Image.Image], Image.Image]:
    """ImageNet's crop for each place of a batch. All is drawn here, so the images can come in any order."""
    draws = torch.rand(count, _TRIES, 4, generator=generator).tolist()

    def crop(place: int, image: Image.Image) -> Image.Image:
        return image.crop(_crop_box(*image.size, draws[place])).resize(size[::-1], Image.Resampling.BILINEAR)

    return crop


def jittered(pixels: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """Scale each image's brightness, contrast and saturation by its three `factors`, in its own `order`."""
    for kind in order.T:
        grey = rgb_to_grayscale(pixels)
        is_contrast, is_saturation = ((kind == number).view(-1, 1, 1, 1) for number in (1, 2))
        neutral = torch.where(is_contrast, grey.mean((2, 3), keepdim=True), grey * is_saturation)
        pixels = torch.lerp(neutral, pixels, factors.gather(1, kind[:, None]).view(-1, 1, 1, 1)).clamp_(0, 1)
    return pixels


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


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return 2.0 * torch.randint(2, (count,), generator=generator) - 1


@dataclass(frozen=True)
class RandAugment(BatchTransform):
    """Cubuk et al. 2020: two of torchvision's fourteen operations for each image, at one `magnitude`."""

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
    areas = torch.empty(count, _TRIES).uniform_(*_ERASED_AREAS, generator=generator) * size.prod()
    ratios = torch.empty(count, _TRIES).uniform_(*map(math.log, _ERASED_RATIOS), generator=generator).exp()
    drawn = torch.stack([areas * ratios, areas / ratios], 2).sqrt().round().long()
    fits, first = (drawn < size).all(2).max(1)
    is_erased = fits & (torch.rand(count, generator=generator) < share)
    sides = drawn[torch.arange(count), first] * is_erased[:, None]
    corners = (torch.rand(count, 2, generator=generator) * (size - sides + 1)).long()
    return pixels.masked_fill(boxes(pixels, corners, sides), 0)


@dataclass(frozen=True)
class IDBH(BatchTransform):
    """Li and Spratling 2023: a crop and shift, one change of colour or shape, and an erased box.

    Its flip is left to `Augmentation`.
    """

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
    """Zhang et al. 2018: blends each image with the one before it in the batch."""

    alpha: float

    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        shares = sent_to(pixels, _shares(self.alpha, len(pixels), generator))
        blended = pixels.lerp(pixels.roll(1, 0), shares.view(-1, 1, 1, 1))
        return blended, labels.lerp(labels.roll(1, 0), shares[:, None])


@dataclass(frozen=True)
class CutMix(Mixing):
    """Yun et al. 2019: pastes in a box from the image before. The label follows the area that is pasted."""

    alpha: float

    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        size = torch.tensor(pixels.shape[2:])
        halves = (size * _shares(self.alpha, len(pixels), generator).sqrt()[:, None] / 2).long()
        centres = (size * torch.rand(len(pixels), 2, generator=generator)).long()
        is_pasted = boxes(pixels, centres - halves, 2 * halves)
        shares = is_pasted.float().mean((2, 3))
        return pixels.roll(1, 0).where(is_pasted, pixels), labels.lerp(labels.roll(1, 0), shares)
