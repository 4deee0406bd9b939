"""Training augmentation. Small images are cropped and flipped a batch at a time, as uint8."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional as transform

from lightning_modules.data.image_files import INTERPOLATIONS
from ra_blocks.arguments import check_bool, check_choice, check_int, check_number
from ra_blocks.attacks.noise import draw_seed
from ra_blocks.errors import InputError

# The principal components of ImageNet's colours, as columns, and their sizes (Krizhevsky et al. 2012).
_COMPONENTS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
_COMPONENT_SIZES = (0.2175, 0.0188, 0.0045)


def rotated(pixels: Tensor, degrees: Tensor) -> Tensor:
    """Each image of (N, C, H, W), turned anticlockwise about its centre by its own angle."""
    cos, sin, aspect = degrees.deg2rad().cos(), degrees.deg2rad().sin(), pixels.shape[2] / pixels.shape[3]
    turns = torch.stack([cos, -sin * aspect, 0 * cos, sin / aspect, cos, 0 * cos], 1).view(-1, 2, 3)
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(turns, list(pixels.shape), align_corners=False)
        return F.grid_sample(pixels, grid, "nearest", align_corners=False)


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

    def __post_init__(self) -> None:
        check_int("data.crop_padding", self.crop_padding or 0, 0, 256)
        check_choice("data.pad_mode", self.pad_mode, ("zeros", "reflect"))
        for name in ("flip", "resized_crop"):
            check_bool(f"data.{name}", getattr(self, name))
        for name in ("color_jitter", "lighting"):
            check_number(f"data.{name}", getattr(self, name), 0, 1)
        check_number("data.rotation", self.rotation, 0, 180)
        if self.color_jitter and not self.resized_crop:
            raise InputError("data.color_jitter works on each file, so it needs data.resized_crop=true.")

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Apply the padded crop, the flip, the rotation and the lighting noise to a batch.

        Args:
            images: uint8 images (N, C, H, W) on any device.
            generator: A CPU generator for the random draws, which are therefore the same on any device.

        Returns:
            Float pixels in [0, 1], of the same shape and on the same device.
        """
        to_device = functools.partial(Tensor.to, device=images.device, non_blocking=True)
        check_augmentation(self, images.shape[1:])
        count, _, height, width = images.shape
        padding = min(height, width) // 8 if self.crop_padding is None else self.crop_padding
        if padding and not self.resized_crop:
            padded = F.pad(images, [padding] * 4, "constant" if self.pad_mode == "zeros" else "reflect")
            top, left = to_device(torch.randint(2 * padding + 1, (2, count), generator=generator))
            images = padded.unfold(2, height, 1).unfold(3, width, 1)[
                torch.arange(count, device=images.device), :, top, left
            ]
        if self.flip:
            mirrored = to_device(torch.rand(count, 1, 1, 1, generator=generator) < 0.5)
            images = torch.where(mirrored, images.flip(3), images)
        pixels = images.float().div_(255)
        if self.rotation:
            pixels = rotated(
                pixels, to_device((2 * torch.rand(count, generator=generator) - 1) * self.rotation)
            )
        if self.lighting:
            amounts = (
                torch.randn(count, 3, generator=generator) * self.lighting * torch.tensor(_COMPONENT_SIZES)
            )
            pixels.add_(to_device(amounts @ torch.tensor(_COMPONENTS).T)[:, :, None, None]).clamp_(0, 1)
        return pixels

    def crop_files(
        self,
        originals: Iterable[Image.Image],
        size: tuple[int, int],
        short_side: int | None,
        generator: torch.Generator,
        interpolation: str = "bilinear",
    ) -> Tensor:
        """A uint8 batch of random resized crops, after shrinking each image to `short_side` if given."""
        steps = [transforms.Resize(short_side, INTERPOLATIONS[interpolation])] if short_side else []
        steps.append(transforms.RandomResizedCrop(size))
        if self.color_jitter:
            steps.append(transforms.ColorJitter(*[self.color_jitter] * 3))
        crop = transforms.Compose([*steps, transform.pil_to_tensor])
        with torch.random.fork_rng(devices=[]):  # torchvision only draws from the global state.
            torch.default_generator.manual_seed(draw_seed(generator))
            return torch.stack([crop(image) for image in originals])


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
