"""A DataLoader or Dataset as images that can be indexed, without holding them in memory."""

import tempfile
import weakref
from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from ra_blocks.attacks.attack import check_pixels
from ra_blocks.attacks.classifier import Statistics
from ra_blocks.attacks.guard import kept_random_state
from ra_blocks.attacks.labels import as_labels, check_label_values, class_numbers
from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.files import cache_folder
from ra_blocks.evaluation.batches import unpack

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
