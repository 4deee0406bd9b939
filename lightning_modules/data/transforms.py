"""The seam for augmentation: transforms of a whole batch, and a user's torchvision transform as one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms as v1
from torchvision.transforms import v2

from ra_blocks.attacks.attack import PIXEL_TOLERANCE
from ra_blocks.attacks.guard import kept_random_state, seed_globally
from ra_blocks.core.devices import is_accelerator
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
