"""Labelled images, which of them serve for training, validation and testing, and what readers share."""

import dataclasses
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from ra_blocks.core.arguments import check_int, check_number, some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import as_stored
from ra_blocks.core.seeds import seeded_generator, stratified_sample

MAX_SIDE_IN_MEMORY = 128
MAX_BYTES_IN_MEMORY = 4 * 2**30
MAX_BYTES_ON_GPU = 2**28


class ImageStore(Protocol):
    """A source of uint8 images of shape (N, C, H, W). A tensor is one, and a class of your own can be.

    Indexing it with a tensor of row numbers returns those images as one uint8 tensor.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Resized:
    """An `ImageStore` of another one's images, stretched to `size` as they are asked for."""

    images: ImageStore
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.images.shape[:2], *self.size)

    def __getitem__(self, rows: Tensor, /) -> Tensor:
        return (
            F.interpolate(self.images[rows].float(), self.size, mode="bilinear", antialias=True)
            .round()
            .byte()
        )


def from_channels_last(images: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(images.transpose(0, 3, 1, 2), order="C"))


def _stratified_groups(groups: Tensor, labels: Tensor, count: int, seed: int) -> Tensor:
    """Groups with about `count` images. Each counts for the class of its first, and each class keeps one."""
    names, first, sizes = np.unique(groups.numpy(), return_index=True, return_counts=True)
    order = torch.randperm(len(names), generator=seeded_generator(seed, "groups")).numpy()
    order = order[labels.numpy()[first[order]].argsort(kind="stable")]
    order = order[names[order] >= 0]
    names, classes, sizes = names[order], labels.numpy()[first[order]], sizes[order]
    totals = np.bincount(classes, sizes)
    reached = sizes.cumsum() - (totals.cumsum() - totals)[classes]
    # As in `stratified_sample`, the order of the quantiles within the classes draws on all in proportion.
    order = ((reached - sizes / 2) / totals[classes]).argsort(kind="stable")
    is_spare = (reached < totals[classes]) | np.isin(classes, labels[groups < 0].numpy())
    order = order[is_spare[order]]
    taken = max((sizes[order].cumsum() - sizes[order] / 2 <= count).sum(), 1)
    return torch.from_numpy(names[order[:taken]])


@dataclass(frozen=True)
class Split:
    """A set of images with one label each, such as the test images of a data set.

    A tensor of K indices selects float pixels (K, C, H, W) in [0, 1], as `evaluate` takes them.

    Attributes:
        images: A uint8 tensor (N, C, H, W). For images that do not fit in memory, it can be any object that
            has such a `shape` and returns a uint8 tensor when it is indexed with a tensor of rows.
        labels: A tensor with the class number of each image in the split. It is stored as int64.
        origin: A few words on where the images come from, for messages and records.
        rows: The rows of `images` that belong to this split, in the order of `labels`. `None` means all.
        groups: A tensor with a number for each image, such as that of its patient. `divide` keeps the images
            of one number together, and never holds out those with -1.

    Examples:
        >>> import torch
        >>> from lightning_modules.data import Split
        >>> split = Split(torch.full((10, 3, 8, 8), 255, dtype=torch.uint8), torch.arange(10) % 2)
        >>> pixels = split[torch.tensor([0, 1])]
        >>> pixels.shape, pixels.max()
        (torch.Size([2, 3, 8, 8]), tensor(1.))
        >>> rest, held_out = split.divide(4, seed=0)
        >>> len(rest), held_out.labels.bincount()
        (6, tensor([2, 2]))
    """

    images: ImageStore
    labels: Tensor
    origin: str = "given images"
    rows: Tensor | None = None
    groups: Tensor | None = None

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
        if self.groups is not None and getattr(self.groups, "shape", None) != (count,):
            raise InputError(
                f"{self.origin}: groups must be a tensor with a number for each of {count} images."
            )
        object.__setattr__(self, "labels", self.labels.long())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor | slice | int | Sequence[int]) -> Tensor:
        rows = indices if isinstance(indices, Tensor) and indices.dim() else torch.arange(len(self))[indices]
        pixels = self.take(rows if rows.dim() else rows[None]).float().div_(255)
        return pixels if rows.dim() else pixels[0]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The (channels, height, width) of each image."""
        return tuple(self.images.shape[1:])

    def store_rows(self, indices: Tensor) -> Tensor:
        """The rows of `images` that these `indices` of the split stand for."""
        return indices if self.rows is None else self.rows[indices]

    def take(self, indices: Tensor) -> Tensor:
        """The images at these `indices`, as uint8 (K, C, H, W)."""
        rows = self.store_rows(indices)
        if isinstance(self.images, Tensor):
            rows = rows.to(self.images.device, non_blocking=True)
        return self.images[rows]

    def subset(self, indices: Tensor, origin: str) -> "Split":
        """Return a split of some of these images, without copying them.

        Args:
            indices: The positions of the images in this split, in the order wanted.
            origin: A few words that describe the new split.
        """
        groups = None if self.groups is None else self.groups[indices]
        return Split(self.images, self.labels[indices], origin, self.store_rows(indices), groups)

    def divide(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """Hold some images out, in proportion to the classes.

        Args:
            count: The number of images to hold out. At least one must be left on each side. With `groups`,
                it is met as nearly as whole groups allow.
            seed: The seed that chooses them.

        Returns:
            The remaining images and the held-out images, as two splits.
        """
        if not 0 < count < len(self):
            raise InputError(f"Cannot hold out {count} of the {len(self)} images of {self.origin}.")
        held = torch.zeros(len(self), dtype=torch.bool)
        if self.groups is None:
            held[stratified_sample(self.labels, count, seed)] = True
        else:
            held = torch.isin(self.groups, _stratified_groups(self.groups, self.labels, count, seed))
        if not held.any():
            raise InputError(
                f"Cannot hold out any image of {self.origin} for validation, since each class has only one "
                "group, video or set of copies to train on. Add images, correct data.group, or name other "
                "images as data.val_dir."
            )
        return (
            self.subset((~held).nonzero()[:, 0], self.origin),
            self.subset(held.nonzero()[:, 0], f"held out of {self.origin}"),
        )

    @property
    def fits_in_memory(self) -> bool:
        """Whether the images are small and few enough to be kept decoded."""
        channels, height, width = self.image_shape
        return (
            max(height, width) <= MAX_SIDE_IN_MEMORY
            and len(self) * channels * height * width <= MAX_BYTES_IN_MEMORY
        )

    def in_memory(self) -> "Split":
        """The same split with its images decoded into one tensor, or this split if they are too large."""
        if isinstance(self.images, Tensor) or not self.fits_in_memory:
            return self
        return Split(self.take(torch.arange(len(self))), self.labels, self.origin)

    def on(self, device: torch.device) -> "Split":
        """The same split with its images on `device`, if they are in memory and small enough."""
        if not isinstance(self.images, Tensor) or self.images.numel() > MAX_BYTES_ON_GPU:
            return self
        return dataclasses.replace(self, images=self.images.to(device))

    def sampled(self) -> Tensor:
        """The indices of at most 31 images, evenly spread."""
        return torch.arange(len(self))[:: max(len(self) // 16, 1)]

    def fingerprint(self) -> str:
        """A checksum of the labels and the images. Of images on disk, it covers a sample of at most 31."""
        return self.checksum(torch.arange(len(self)) if isinstance(self.images, Tensor) else self.sampled())

    def checksum(self, indices: Tensor) -> str:
        """A checksum of all labels, and of the images at `indices`."""
        checksum = zlib.crc32(self.labels.numpy().tobytes())
        for part in indices.split(4096):
            checksum = zlib.crc32(self.take(part).numpy().tobytes(), checksum)
        return f"{checksum:08x}"


@dataclass(frozen=True, kw_only=True)
class NamedSplit(Split):
    """A split with the name of each label, for the messages of `evaluate`."""

    class_names: list[str]

    @classmethod
    def of(cls, split: Split, names: list[str]) -> Self:
        return cls(split.images, split.labels, split.origin, split.rows, class_names=names)


@dataclass(frozen=True, kw_only=True)
class Splits:
    """A data set: its class names, and its training, validation and test images.

    Every reader returns one, and `ImageData` makes batches from it. All splits must have images of one shape.

    Attributes:
        classes: The name of each class, in the order of the labels. Training needs at least two.
        test: The test images.
        train: The training images, or `None` for data that is only evaluated.
        val: The validation images. If it is `None`, `ImageData` holds some out of `train`.
        notes: Sentences that tell the user about anything that the reader left out or assumed.

    Examples:
        >>> import torch
        >>> from lightning_modules.data import Split, Splits
        >>> images = torch.randint(256, (50, 3, 8, 8), dtype=torch.uint8)
        >>> train, test = Split(images, torch.arange(50) % 2).divide(10, seed=0)
        >>> splits = Splits(classes=["cat", "dog"], train=train, test=test)
        >>> len(splits.train), splits.val, len(splits.test)
        (40, None, 10)
    """

    classes: list[str]
    test: Split
    train: Split | None = None
    val: Split | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, split in {"test": self.test, **self.present()}.items():
            if not isinstance(split, Split):
                raise InputError(f"{name} must be a Split(images, labels), not a {type(split).__name__}.")
        if self.train and len(self.classes) < 2:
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
        """The splits that are not `None`, under the keys `train`, `val` and `test`."""
        return {
            name: split for name in ("train", "val", "test") if (split := getattr(self, name)) is not None
        }

    def with_validation(self, size: float | None = None, seed: int = 0) -> Self:
        """Return these splits with validation images held out of the training ones, unless there are some.

        Args:
            size: A count, or a fraction below 1. `None` means a tenth, up to 1,000 images.
            seed: The seed that chooses the images, in proportion to the classes.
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


def missing_class_notes(splits: Mapping[str, Split], classes: list[str]) -> tuple[str, ...]:
    """A line for each of the named `splits` that lacks some of the `classes`."""
    found = []
    for name, split in splits.items():
        counts = split.labels.bincount(minlength=len(classes)).tolist()
        if absent := [repr(own) for own, count in zip(classes, counts, strict=True) if not count]:
            found.append(f"The {name} split has no image of {len(absent)} class(es): {some_of(absent)}.")
    return tuple(found)


class Indexed(Dataset[Any]):
    """Adds each example's index to it, for a method that keeps something for each image, as `FGSMPGI` does.

    A tuple gets the index as its last part, and a dictionary gets it under the key `index`.

    Args:
        dataset: Any dataset that has a length and is read by index.

    Examples:
        >>> from lightning_modules.data import Indexed
        >>> Indexed([("a cat", 3), ("a dog", 5)])[1]
        ('a dog', 5, 1)
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        example = self.dataset[index]
        return {**example, "index": index} if isinstance(example, Mapping) else (*example, index)


def check_path(name: str, value: object) -> Path:
    """The setting `name` as a path, with `~` expanded.

    A number is accepted, because a folder called `2024` arrives from the command line as one.
    """
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int | float):
        raise InputError(f"{name} must be the path of a file or folder, not {value!r}.")
    try:
        return as_stored(Path(value if isinstance(value, os.PathLike) else str(value)).expanduser())
    except RuntimeError:
        raise InputError(f"{name}={value} starts with an unknown home folder. Give the full path.") from None


def check_url(name: str, value: object) -> str:
    """The setting `name` as an address that can be downloaded."""
    if not isinstance(value, str) or not re.match(r"(?i)(https?|ftp)://|file:", value):
        raise InputError(
            f"{name} must be an address such as https://HOST/FILE, not {value!r}. "
            "For a file on this machine, set data.root."
        )
    return value
