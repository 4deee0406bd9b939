"""Training augmentation. All but the resized crop is done a batch at a time, on the batch's device."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale

from lightning_modules.data.transforms import (
    IDBH,
    IDBH_ERASING,
    STRONGEST,
    BatchTransform,
    CutMix,
    Mixing,
    MixUp,
    RandAugment,
    as_step,
    rotated,
)
from ra_blocks.core.arguments import check_bool, check_choice, check_int, check_list, check_number
from ra_blocks.core.devices import sent_to
from ra_blocks.core.errors import InputError

# The principal components of ImageNet's colours, as columns, and their sizes (Krizhevsky et al. 2012).
_COMPONENTS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
_COMPONENT_SIZES = (0.2175, 0.0188, 0.0045)
_AREAS, _RATIOS, _TRIES = (0.08, 1.0), (3 / 4, 4 / 3), 10  # Those of Szegedy et al. 2015, and torchvision.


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
    """The crop for each place of a batch. All is drawn here, so the images can come in any order."""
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


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes that are made to each training image. By default there are none.

    Pass it to `ImageData`, or call it yourself on a batch of uint8 images.

    Attributes:
        crop_padding: Pad each side by this many pixels, and then crop back to the original size at a random
            place. `None` means an eighth of the short side, which is 4 for CIFAR.
        pad_mode: What the padding holds: `"zeros"`, or `"reflect"` for a mirror image of the border.
            Reflecting needs a padding that is narrower than the image.
        flip: Whether to mirror each image left to right with probability 1/2.
        resized_crop: Whether to take ImageNet's random resized crop instead of the padded crop. `ImageData`
            takes it from each file at its original size, so the images must come from files.
        color_jitter: The largest relative change in brightness, contrast and saturation, from 0 to 1. It
            needs `resized_crop`.
        lighting: The standard deviation of AlexNet's PCA lighting noise, from 0 to 1. It needs RGB images.
        rotation: The largest angle in degrees, either way, by which to rotate each image after the crop and
            the flip. As in torchvision, each pixel takes its nearest value, and the corners become black.
        rand_augment: RandAugment's magnitude, from 0 to 30. Each image gets two of its operations.
        idbh: `"weak"` or `"strong"`, the two IDBH policies for CIFAR-10. Its crop and shift takes the place
            of the padded crop.
        transforms: Further steps, which follow all of those. Each is a torchvision transform or another
            function of one image, a `BatchTransform`, or a `Mixing`.
        mixup: MixUp's alpha. 0 switches it off. Mixing comes last, and makes labels of shape (N, classes).
        cutmix: CutMix's alpha. With several ways to mix, each batch gets one of them at random.

    Examples:
        >>> import torch
        >>> from lightning_modules.data import Augmentation
        >>> augment = Augmentation(crop_padding=4, flip=True)
        >>> white = torch.full((16, 3, 32, 32), 255, dtype=torch.uint8)
        >>> pixels = augment(white, torch.Generator().manual_seed(0))
        >>> pixels.shape, pixels.unique()  # The crops take in some of the black padding.
        (torch.Size([16, 3, 32, 32]), tensor([0., 1.]))
    """

    crop_padding: int | None = 0
    pad_mode: str = "zeros"
    flip: bool = False
    resized_crop: bool = False
    color_jitter: float = 0.0
    lighting: float = 0.0
    rotation: float = 0.0
    rand_augment: int | None = None
    idbh: str | None = None
    transforms: Sequence[Callable[..., Any]] = ()
    mixup: float = 0.0
    cutmix: float = 0.0

    def __post_init__(self) -> None:
        check_int("data.crop_padding", self.crop_padding or 0, 0, 256)
        check_choice("data.pad_mode", self.pad_mode, ("zeros", "reflect"))
        for name in ("flip", "resized_crop"):
            check_bool(f"data.{name}", getattr(self, name))
        for name in ("color_jitter", "lighting"):
            check_number(f"data.{name}", getattr(self, name), 0, 1)
        check_number("data.rotation", self.rotation, 0, 180)
        if self.rand_augment is not None:
            check_int("data.rand_augment", self.rand_augment, 0, STRONGEST)
        if self.idbh is not None:
            check_choice("data.idbh", self.idbh, IDBH_ERASING)
        for name in ("mixup", "cutmix"):
            check_number(f"data.{name}", getattr(self, name), 0, 100)
        listed = [self.transforms] if callable(self.transforms) else self.transforms
        object.__setattr__(self, "transforms", tuple(check_list("data.transforms", listed)))
        self._steps()  # Refuse a bad transform now, not at the first batch.
        if self.color_jitter and not self.resized_crop:
            raise InputError(
                "data.color_jitter goes with ImageNet's crop, so it needs data.resized_crop=true."
            )

    def _steps(self) -> list[BatchTransform | Mixing]:
        ours = [
            None if self.rand_augment is None else RandAugment(self.rand_augment),
            IDBH(self.idbh) if self.idbh else None,
            MixUp(self.mixup) if self.mixup else None,
            CutMix(self.cutmix) if self.cutmix else None,
        ]
        return [as_step(step) for step in (*filter(None, ours), *self.transforms)]

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Augment a batch. The steps that also change the labels are left to `mix`.

        Args:
            images: uint8 images (N, C, H, W) on any device.
            generator: A CPU generator for the random draws, which are therefore the same on any device.

        Returns:
            Float pixels in [0, 1], of the same shape and on the same device.
        """
        if images.is_floating_point() and images.max() <= 1:
            raise InputError(
                f"Augmentation takes uint8 images from 0 to 255, not {images.dtype} pixels in [0, 1]. "
                "Convert them with (images * 255).round().byte()."
            )
        to_device = functools.partial(sent_to, images)
        check_augmentation(self, images.shape[1:])
        count, _, height, width = images.shape
        padding = min(height, width) // 8 if self.crop_padding is None else self.crop_padding
        if padding and not (self.resized_crop or self.idbh):
            padded = F.pad(images, [padding] * 4, "constant" if self.pad_mode == "zeros" else "reflect")
            top, left = to_device(torch.randint(2 * padding + 1, (2, count), generator=generator))
            crops = padded.unfold(2, height, 1).unfold(3, width, 1)
            images = crops[torch.arange(count, device=images.device), :, top, left]
        if self.flip:
            mirrored = to_device(torch.rand(count, 1, 1, 1, generator=generator) < 0.5)
            images = torch.where(mirrored, images.flip(3), images)
        pixels = images.to(torch.float32, copy=True).div_(255)
        if self.color_jitter:
            amounts, turns = torch.rand(2, count, 3, generator=generator)
            factors = 1 + self.color_jitter * (2 * amounts - 1)
            pixels = jittered(pixels, to_device(factors), to_device(turns.argsort(1)))
        if self.rotation:
            degrees = (2 * torch.rand(count, generator=generator) - 1) * self.rotation
            pixels = rotated(pixels, to_device(degrees))
        if self.lighting:
            amounts = (
                torch.randn(count, 3, generator=generator) * self.lighting * torch.tensor(_COMPONENT_SIZES)
            )
            pixels.add_(to_device(amounts @ torch.tensor(_COMPONENTS).T)[:, :, None, None]).clamp_(0, 1)
        for step in self._steps():
            if isinstance(step, BatchTransform):
                pixels = step(pixels, generator)
        return pixels

    def mix(
        self, pixels: Tensor, labels: Tensor, classes: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Apply MixUp, CutMix or another `Mixing`, if there is one.

        Args:
            pixels: Float images (N, C, H, W), as a call of this object returns them.
            labels: Their class numbers, of shape (N,).
            classes: The number of classes.
            generator: A CPU generator for the random draws.

        Returns:
            The pixels and labels. Mixed labels are shares of shape (N, classes).
        """
        if not (mixings := [step for step in self._steps() if isinstance(step, Mixing)]):
            return pixels, labels
        chosen = mixings[int(torch.randint(len(mixings), (), generator=generator))]
        return chosen(pixels, sent_to(pixels, F.one_hot(labels, classes).float()), generator)


def check_augmentation(augmentation: Augmentation, image_shape: Sequence[int]) -> None:
    """Refuse settings that cannot be applied to images of the shape (C, H, W)."""
    channels, height, width = image_shape
    padding = 0 if augmentation.resized_crop else augmentation.crop_padding or 0
    if augmentation.pad_mode == "reflect" and padding >= min(height, width):
        raise InputError(
            f"data.crop_padding={padding} is too wide to reflect images of {height}×{width} px. "
            f"Lower it to {min(height, width) - 1} or less, or set data.pad_mode=zeros."
        )
    if augmentation.lighting and channels != 3:
        raise InputError("data.lighting needs RGB images. Set data.lighting=0.")
