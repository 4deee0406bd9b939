"""`Augmentation`, which applies our transforms in a fixed order, and then those of the user."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_modules.data.cifar import CIFAR10_CLASSES
from lightning_modules.data.transforms import (
    IDBH,
    IDBH_ERASING,
    STRONGEST,
    BatchTransform,
    CutMix,
    Mixing,
    MixUp,
    RandAugment,
    cropped,
    flipped,
    jittered,
    lit,
    rotated,
)
from ra_blocks.attacks.classifier import PIXEL_TOLERANCE
from ra_blocks.core.arguments import check_bool, check_choice, check_int, check_list, check_number
from ra_blocks.core.devices import is_accelerator, sent_to
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import kept_random_state, seed_globally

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


@contextmanager
def _seeded_from(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Let code that draws from the global random states follow `generator`, and leave those as they were."""
    with kept_random_state(device):
        seed_globally(int(torch.randint(2**62, (), generator=generator)))
        yield


def _composed(transform: object) -> list[object]:
    """A transform, and all those that are composed within it."""
    inner = getattr(transform, "transforms", ())
    return [transform, *(step for part in inner for step in _composed(part))]


@dataclass(frozen=True)
class _EachImage(BatchTransform):
    """A function of one image. Given a batch, torchvision would draw once for all of its images."""

    transform: Callable[[Any], Any]

    def __post_init__(self) -> None:
        for step in _composed(self.transform):
            if isinstance(step, v1.Normalize | v2.Normalize):
                raise InputError("Leave Normalize out of data.transforms: networks normalise inside.")
            if isinstance(step, v2.MixUp | v2.CutMix):
                raise InputError(
                    f"List {type(step).__name__} in data.transforms by itself: it needs the batch."
                )

    def _inputs(self, pixels: Tensor) -> Any:
        """The images in the form that the transform takes. Some of torchvision's need PIL images or bytes."""
        steps = _composed(self.transform)
        kinds = [step for step in steps if isinstance(step, (*_NEED_PIL, v2.ToTensor, v1.ToPILImage))]
        needs_pil = bool(kinds) and not isinstance(kinds[0], v1.ToPILImage)
        if not (needs_pil or any(isinstance(step, _NEED_BYTES) for step in steps)):
            return pixels
        images = (pixels * 255).round().byte().cpu()
        return map(v2.functional.to_pil_image, images) if needs_pil else images

    def __call__(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        with _seeded_from(generator, pixels.device):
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
class _TorchvisionMixing(Mixing):
    """torchvision's `MixUp` or `CutMix`."""

    transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

    def __call__(self, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        with _seeded_from(generator, pixels.device):
            return self.transform(pixels, labels)


def _as_step(transform: Any) -> BatchTransform | Mixing:
    """One of `data.transforms`, in the form that takes a batch."""
    if isinstance(transform, BatchTransform | Mixing):
        return transform
    if isinstance(transform, type) or not callable(transform):
        raise InputError(f"Each of data.transforms must be a built transform, not {transform!r}.")
    if isinstance(transform, v2.MixUp | v2.CutMix):
        return _TorchvisionMixing(transform)
    return _EachImage(transform)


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
        return [_as_step(step) for step in (*filter(None, ours), *self.transforms)]

    def describe(self) -> str:
        """The steps that are switched on, in their order and in a few words."""
        padding = "an eighth" if self.crop_padding is None else f"{self.crop_padding} px"
        steps = {
            "resized crop": self.resized_crop,
            f"crop with {padding} of padding": self.crop_padding != 0
            and not (self.resized_crop or self.idbh),
            "flip": self.flip,
            f"colour jitter {self.color_jitter:g}": self.color_jitter,
            f"rotation by up to {self.rotation:g}°": self.rotation,
            f"lighting {self.lighting:g}": self.lighting,
            f"RandAugment {self.rand_augment}": self.rand_augment is not None,
            f"IDBH {self.idbh}": self.idbh,
            f"MixUp {self.mixup:g}": self.mixup,
            f"CutMix {self.cutmix:g}": self.cutmix,
        }
        own = [getattr(step, "__name__", type(step).__name__) for step in self.transforms]
        return ", ".join([*(name for name, is_on in steps.items() if is_on), *own]) or "none"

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
        check_augmentation(self, images.shape[1:])
        padding = min(images.shape[2:]) // 8 if self.crop_padding is None else self.crop_padding
        if padding and not (self.resized_crop or self.idbh):
            images = cropped(images, padding, self.pad_mode, generator)
        if self.flip:
            images = flipped(images, generator)
        pixels = images.to(torch.float32, copy=True).div_(255)
        if self.color_jitter:
            amounts, turns = torch.rand(2, len(pixels), 3, generator=generator)
            factors = 1 + self.color_jitter * (2 * amounts - 1)
            pixels = jittered(pixels, sent_to(pixels, factors), sent_to(pixels, turns.argsort(1)))
        if self.rotation:
            degrees = (2 * torch.rand(len(pixels), generator=generator) - 1) * self.rotation
            pixels = rotated(pixels, sent_to(pixels, degrees))
        if self.lighting:
            pixels = lit(pixels, self.lighting, generator)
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


def allows_flips(classes: Sequence[str]) -> bool:
    """Whether these are the classes of CIFAR-10, CIFAR-100 or ImageNet, which a mirror image stays in."""
    names = {str(name).lower() for name in classes}
    is_cifar100 = len(names) == 100 and {"aquarium_fish", "maple_tree", "pickup_truck"} <= names
    return (
        is_cifar100 or names == set(CIFAR10_CLASSES) or all(re.fullmatch(r"n\d{8}", name) for name in names)
    )
