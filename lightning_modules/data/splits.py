"""Labelled images, and which of them serve for training, validation and testing."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ra_blocks.arguments import check_int, check_number
from ra_blocks.errors import InputError
from ra_blocks.sampling import stratified_sample

MAX_SIDE_IN_MEMORY = 128
MAX_BYTES_IN_MEMORY = 4 * 2**30
MAX_BYTES_ON_GPU = 2**28


class ImageStore(Protocol):
    """uint8 images of shape (N, C, H, W), indexed by a tensor of rows. A tensor is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


def from_channels_last(images: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(images.transpose(0, 3, 1, 2), order="C"))


@dataclass(frozen=True)
class Split:
    """Images with a label each. Indexing it gives float pixels in [0, 1], as `evaluate` takes them.

    Attributes:
        origin: Where the images come from, in words.
        rows: Which images of the store belong to this split; `None` for all.
    """

    images: ImageStore
    labels: Tensor
    origin: str = "given images"
    rows: Tensor | None = None

    def __post_init__(self) -> None:
        if isinstance(self.images, np.ndarray | list | tuple) or not isinstance(self.labels, Tensor):
            raise InputError(
                f"{self.origin}: images and labels must be tensors, not {type(self.images).__name__} "
                f"and {type(self.labels).__name__}. Convert them with torch.as_tensor."
            )
        if isinstance(self.images, Tensor) and (self.images.dtype != torch.uint8 or self.images.dim() != 4):
            raise InputError(
                f"{self.origin}: images must be uint8 of shape (N, C, H, W), "
                f"not {self.images.dtype} of shape {list(self.images.shape)}."
            )
        count = self.images.shape[0] if self.rows is None else len(self.rows)
        if count == 0 or self.labels.shape != (count,):
            raise InputError(f"{self.origin}: {count} images with labels of shape {list(self.labels.shape)}.")
        object.__setattr__(self, "labels", self.labels.long())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.take(indices).float().div_(255)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    def store_rows(self, indices: Tensor) -> Tensor:
        return indices if self.rows is None else self.rows[indices]

    def take(self, indices: Tensor) -> Tensor:
        rows = self.store_rows(indices)
        return self.images[
            rows.to(self.images.device, non_blocking=True) if isinstance(self.images, Tensor) else rows
        ]

    def subset(self, indices: Tensor, origin: str) -> "Split":
        return Split(self.images, self.labels[indices], origin, self.store_rows(indices))

    def divide(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """The rest, and a seeded, stratified part of `count` images."""
        if not 0 < count < len(self):
            raise InputError(f"Cannot hold {count} of the {len(self)} images of {self.origin} out.")
        held = torch.zeros(len(self), dtype=torch.bool)
        held[stratified_sample(self.labels, count, seed)] = True
        return (
            self.subset((~held).nonzero()[:, 0], self.origin),
            self.subset(held.nonzero()[:, 0], f"held out of {self.origin}"),
        )

    def in_memory(self) -> "Split":
        """Decode small images once. Large ones stay on disk."""
        channels, height, width = self.image_shape
        fits = (
            max(height, width) <= MAX_SIDE_IN_MEMORY
            and len(self) * channels * height * width <= MAX_BYTES_IN_MEMORY
        )
        if isinstance(self.images, Tensor) or not fits:
            return self
        return Split(self.take(torch.arange(len(self))), self.labels, self.origin)

    def on(self, device: torch.device) -> "Split":
        """The same split with its images on a GPU, if they are in memory and small enough."""
        if not isinstance(self.images, Tensor) or self.images.numel() > MAX_BYTES_ON_GPU:
            return self
        return dataclasses.replace(self, images=self.images.to(device))

    def fingerprint(self) -> str:
        """A checksum of the labels and the images; of 16 images where they are streamed."""
        indices = torch.arange(len(self))
        if not isinstance(self.images, Tensor):
            indices = indices[:: max(len(self) // 16, 1)]
        checksum = zlib.crc32(self.labels.numpy().tobytes())
        for part in indices.split(4096):
            checksum = zlib.crc32(self.take(part).numpy().tobytes(), checksum)
        return f"{checksum:08x}"


@dataclass(frozen=True, kw_only=True)
class Splits:
    """What a reader returns. `notes` tell the user about anything left out or assumed."""

    classes: list[str]
    test: Split
    train: Split | None = None
    val: Split | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, split in {"test": self.test, **self.present()}.items():
            if not isinstance(split, Split):
                raise InputError(f"{name} must be a Split(images, labels), not a {type(split).__name__}.")
        if len(self.classes) < 2:
            raise InputError(f"A classifier needs two classes, and {self.test.origin} has {self.classes}.")
        for split in self.present().values():
            low, high = int(split.labels.min()), int(split.labels.max())
            if low < 0 or high >= len(self.classes):
                raise InputError(
                    f"{split.origin} has labels {low} to {high} for {len(self.classes)} classes."
                )
            if split.image_shape != self.test.image_shape:
                raise InputError(
                    f"The images of {split.origin} are {split.image_shape}, "
                    f"and those of {self.test.origin} are {self.test.image_shape}."
                )

    def present(self) -> dict[str, Split]:
        return {
            name: split for name in ("train", "val", "test") if (split := getattr(self, name)) is not None
        }

    def with_validation(self, size: float | None = None, seed: int = 0) -> Self:
        """Hold validation images out of the training ones, unless there are some already.

        `size` is a count or a fraction. The default is a tenth, up to 1,000 images.
        """
        if self.train is None:
            raise InputError(f"There are test images in {self.test.origin}, but no training images.")
        if self.val is not None:
            unused = f"data.val_size={size} is not used, since there are validation images already."
            return self if size is None else dataclasses.replace(self, notes=(*self.notes, unused))
        if size is None:
            size = max(min(len(self.train) // 10, 1000), 1)
        elif check_number("data.val_size", size) < 1:
            size = max(round(size * len(self.train)), 1 if size else 0)
        train, val = self.train.divide(check_int("data.val_size", size), seed)
        return dataclasses.replace(self, train=train, val=val)
