"""The images and labels to evaluate, from tensors, data sets or loaders, checked before any attack runs."""

import dataclasses
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ra_blocks.attacks.classifier import (
    Statistics,
    as_labels,
    check_label_values,
    check_pixels,
    class_numbers,
)
from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.files import cache_folder
from ra_blocks.core.guard import kept_random_state
from ra_blocks.core.limits import MAX_IMAGE_SIDE
from ra_blocks.core.seeds import stratified_sample

Unpack = Callable[[object], tuple[Tensor, Tensor]]

_IMAGE_KEYS = ("image", "images", "img", "imgs", "pixel_values", "x", "input", "inputs", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "fine_label")
_INDEX_KEYS = ("index", "indices", "idx")


def _refusal(what: str, batch: object) -> InputError:
    parts = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
    return InputError(
        f"Cannot tell which tensor holds the {what} in a batch that is a {type(batch).__name__}{parts}. "
        "A batch is (images, labels), or has keys such as 'image' and 'label'. For another form, or several "
        "loaders at once, give the loader a collate_fn, or override the method's unpack(batch)."
    )


def _part(batch: object, what: str, position: int, keys: Sequence[str]) -> Tensor:
    if dataclasses.is_dataclass(batch):
        batch = vars(batch)
    if isinstance(batch, Mapping):
        found = [value for key, value in batch.items() if str(key).lower() in keys]
    else:
        found = list(batch[position : position + 1]) if isinstance(batch, Sequence) else []
    if len(tensors := [value for value in found if isinstance(value, Tensor)]) != 1:
        raise _refusal(what, batch)
    return tensors[0].as_subclass(Tensor)


def images_in(batch: object) -> Tensor:
    """The images of a batch that need have no labels."""
    return _part([batch] if isinstance(batch, Tensor) else batch, "images", 0, _IMAGE_KEYS)


def indices_in(batch: object) -> Tensor:
    """Each image's index in its data set: the last of three or more parts, or the part with a usual name."""
    try:
        indices = _part(
            batch, "indices", max(len(batch) - 1, 2) if isinstance(batch, Sequence) else 2, _INDEX_KEYS
        )
    except InputError:
        indices = None
    if indices is None or indices.dim() != 1 or indices.is_floating_point():
        raise InputError(
            "This method keeps something for each image, so a batch must hold each image's index. Wrap your "
            "dataset in lightning_modules.data.Indexed, or pass an ImageData to fit as the data module."
        )
    return indices.long()


def unpack(batch: object) -> tuple[Tensor, Tensor]:
    """The first two parts of a tuple, or the parts of a dictionary or dataclass that have the usual names."""
    return images_in(batch), _part(batch, "labels", 1, _LABEL_KEYS)


_ROUNDING = 1e-6
"""What normalising and undoing it can do to a pixel."""


def _in_order(loader: data.DataLoader[Any]) -> data.DataLoader[Any]:
    """The loader without shuffling or sharding, so that every run and process numbers the images alike."""
    sampler = loader.sampler
    everything = range(len(loader.dataset)) if isinstance(loader.dataset, Sized) else ()
    if isinstance(sampler, data.SubsetRandomSampler):
        order: Iterable[int] = sorted(sampler.indices)
    elif isinstance(sampler, data.DistributedSampler) or (
        isinstance(sampler, data.RandomSampler)
        and len(sampler) == len(everything)
        and not sampler.replacement
    ):
        order = everything
    else:
        return loader
    kept = ("batch_size", "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    return data.DataLoader(loader.dataset, sampler=order, **{name: getattr(loader, name) for name in kept})


def _collate(items: list[object]) -> object:
    try:
        return data.default_collate(items)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The data set's items do not stack into a batch ({error}). Its transform must end in tensors of "
            "one size, as ToTensor makes them. To pass images alone, pass labels too."
        ) from None


def _batches(source: Any, batch_size: int) -> Iterable[object]:
    if isinstance(source, data.DataLoader):
        return _in_order(source)
    is_list_of_batches = isinstance(source, list | tuple) and source and _is_batch(source[0])
    if isinstance(source, data.Dataset) or (hasattr(source, "__getitem__") and not is_list_of_batches):
        return data.DataLoader(source, batch_size, collate_fn=_collate)
    if not isinstance(source, Iterable):
        raise InputError(
            f"Cannot take images from a {type(source).__name__}. Pass a tensor, a Dataset or a DataLoader."
        )
    return source


def _is_batch(item: object) -> bool:
    parts = list(item.values()) if isinstance(item, dict) else item
    return isinstance(parts, list | tuple) and any(isinstance(p, Tensor) and p.dim() == 4 for p in parts)


class SpooledImages:
    """What one pass over `source` gives, kept in a temporary file. An 8-bit pixel takes one byte there."""

    def __init__(self, source: object, batch_size: int, statistics: Statistics | None) -> None:
        with file_errors():
            cache_folder().mkdir(parents=True, exist_ok=True)  # The system's temporary folder may be memory.
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[tuple[int, torch.dtype]] = []
        self._shape: torch.Size | None = None
        labels = [torch.zeros(0, dtype=torch.long)]
        with kept_random_state(torch.device("cpu")):
            for images, given in map(unpack, _batches(source, batch_size)):
                if len(images):
                    check_label_values(given)
                    labels.append(class_numbers(as_labels(given), "Evaluation").cpu())
                    self._append(images.detach().cpu(), statistics)
        self.labels = torch.cat(labels)

    @file_errors()
    def _append(self, images: Tensor, statistics: Statistics | None) -> None:
        pixels = statistics.to_pixels(images.float()) if statistics else images
        check_pixels(pixels, statistics)
        self._shape = self._shape or pixels.shape[1:]
        if pixels.shape[1:] != self._shape:
            raise InputError(f"The images differ in shape: {list(self._shape)} and {list(pixels.shape[1:])}.")
        for image in pixels.float():
            levels = (image * 255).round().to(torch.uint8)
            is_8_bit = (levels / 255 - image).abs().max() <= (_ROUNDING if statistics else 0)
            stored = levels if is_8_bit else image
            self._places.append((self._file.tell(), stored.dtype))
            self._file.write(stored.numpy().tobytes())

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, indices: Tensor) -> Tensor:
        images = []
        for offset, dtype in (self._places[index] for index in indices.tolist()):
            image = torch.empty(self._shape or (), dtype=dtype)
            self._file.seek(offset)
            self._file.readinto(image.numpy().data)
            images.append(image / 255 if dtype == torch.uint8 else image)
        return torch.stack(images)


class ImageSource(Protocol):
    """Images that a tensor of indices turns into a float batch (N, C, H, W). A tensor is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


@runtime_checkable
class LabelledSource(ImageSource, Protocol):
    """An `ImageSource` that has its labels with it, as a `Split` does."""

    labels: Tensor
    image_shape: tuple[int, ...]


@dataclass(frozen=True)
class _Pixels:
    """Normalised images, given as pixels."""

    images: ImageSource
    statistics: Statistics

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor) -> Tensor:
        check_pixels(pixels := self.statistics.to_pixels(self.images[indices]), self.statistics)
        return pixels


def checked_inputs(
    images: Any, labels: object, batch_size: int, statistics: Statistics | None
) -> tuple[ImageSource, Tensor]:
    """Pixels in [0, 1] and their classes, from any form that `evaluate` takes."""
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.ascontiguousarray(images))
    if labels is None:
        if isinstance(images, Tensor):
            raise InputError(
                "A tensor of images needs its labels. Call evaluate(model, images, labels, ...)."
            )
        if isinstance(images, LabelledSource) and not isinstance(images, torch.utils.data.Dataset):
            labels = images.labels
        else:
            images, statistics = SpooledImages(images, batch_size, statistics), None
            labels = images.labels
    elif isinstance(images, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise InputError(f"A {type(images).__name__} brings its own labels. Leave labels out.")
    elif isinstance(images, list | tuple):
        raise InputError(
            f"images must be one tensor (N, C, H, W), not a {type(images).__name__}. Stack them."
        )
    if len(images) == 0:
        raise InputError("There are no images to evaluate. Pass at least one.")
    if isinstance(images, Tensor) and not statistics:
        check_pixels(images)
    source = _Pixels(images, statistics) if statistics else images
    return source, _checked_labels(labels, len(images))


def _checked_labels(given: object, count: int) -> Tensor:
    labels = torch.as_tensor(given).detach().cpu()
    if labels.shape != (count,) or labels.is_floating_point():
        raise InputError(
            f"labels must be {count} class numbers, one for each image, not {labels.dtype} of shape "
            f"{list(labels.shape)}. For one-hot labels, pass labels.argmax(1)."
        )
    return labels.long()


def choose_samples(labels: Tensor, samples: int | None, sampling: str, seed: int) -> Tensor:
    check_choice("sampling", sampling, ("stratified", "first"))
    count = len(labels) if samples is None else check_int("samples", samples, 1, len(labels))
    if sampling == "first" or count == len(labels):
        return torch.arange(count)
    return stratified_sample(labels, count, seed)


@dataclass(frozen=True)
class Sample:
    """The images that are evaluated: those at `indices` of all that were given.

    Attributes:
        all_labels: Those of all the given images.
        sampling, seed: How the indices were chosen.
        class_names: Empty unless the images came with names, as the splits of `ra` do.
    """

    source: ImageSource
    all_labels: Tensor
    indices: Tensor
    sampling: str
    seed: int
    class_names: Sequence[str]

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> Tensor:
        return self.all_labels[self.indices]

    def load(self, rows: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Some of the sample's images, as a contiguous float32 copy on `device`, and their labels."""
        images = self.source[self.indices[rows]].detach()
        if images.dim() == 4 and max(images.shape[2:]) > MAX_IMAGE_SIDE:
            height, width = images.shape[2:]
            raise InputError(
                f"Images of {height}×{width} px are over the limit of {MAX_IMAGE_SIDE:,} px a side."
            )
        check_pixels(images)
        images = images.to(device, torch.float32).clamp(0, 1).clone(memory_format=torch.contiguous_format)
        return images, self.labels[rows].to(device)
