"""A pool of generated images (Wang et al. 2023), which stays on disk."""

import glob
import logging
import math
import os
import shutil
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.lib import format as npy
from torch import Tensor

from lightning_modules.data.splits import check_path, from_channels_last
from ra_blocks.core.archives import ARCHIVE_ERRORS, damage_errors
from ra_blocks.core.errors import FileError, InputError, MissingFileError, file_errors
from ra_blocks.core.files import atomic_write, cache_folder
from ra_blocks.core.limits import MAX_POOL_BYTES, check_expansion
from ra_blocks.core.seeds import seeded_generator

logger = logging.getLogger("ra_blocks")

UPDATES = 64
"""The updates in a window, whose images are read together and then shuffled."""

STRETCHES = 256
"""The stretches of neighbouring images in a window. Each starts in its own part of the pool, so that a pool
that is sorted by class still gives balanced batches."""

_LABELS_AT_ONCE = 2**16
_NPZ_ERRORS = (*ARCHIVE_ERRORS, ValueError, struct.error, SyntaxError, tokenize.TokenError)


@dataclass(frozen=True)
class _DiskArray:
    """An array that is stored at a byte offset of a file.

    It is read with plain reads. A memory map would count every page that was touched as our memory.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @file_errors()
    def read(self, starts: Sequence[int], lengths: Sequence[int]) -> np.ndarray:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        blocks = []
        with self.path.open("rb", buffering=0) as file:
            for start, length in zip(starts, lengths, strict=True):
                file.seek(self.offset + start * row_bytes)
                blocks.append(file.read(length * row_bytes))
        return np.frombuffer(b"".join(blocks), self.dtype).reshape(sum(lengths), *self.shape[1:])


def _unpack(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Path:
    """A compressed stream has no random access, so it is unpacked into the cache, by one process for all."""
    check_expansion(path, entry.file_size, MAX_POOL_BYTES)
    copy = cache_folder() / f"{entry.filename.removesuffix('.npy')}-{entry.CRC:08x}-{entry.file_size}.npy"
    if copy.is_file():
        return copy
    try:
        with file_errors():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_name(".unpacking.lock")):
                if not copy.is_file():  # Another process may have held the lock.
                    with archive.open(entry) as packed, atomic_write(copy) as unpacked:
                        shutil.copyfileobj(packed, unpacked, 2**20)
    except FileError as error:
        raise FileError(
            f"Cannot unpack {path} into {cache_folder()} ({error.strerror}). "
            "Set RA_BLOCKS_CACHE to a folder that you can write to and that has room."
        ) from None
    return copy


def _locate(path: Path, archive: zipfile.ZipFile, key: str) -> _DiskArray:
    """Where the values of the array `key` lie, in the `.npz` file itself or in an unpacked copy."""
    entry = archive.getinfo(f"{key}.npy")
    is_stored = entry.compress_type == zipfile.ZIP_STORED
    path = path if is_stored else _unpack(path, archive, entry)
    with path.open("rb") as file:
        if is_stored:
            # The data follows a header of 30 bytes, and two fields whose lengths are the header's last four.
            file.seek(entry.header_offset + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        start, is_first_version = file.tell(), npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        offset = file.tell()
    is_whole = offset - start + math.prod(shape) * dtype.itemsize == entry.file_size
    if is_fortran or dtype.kind not in "ui" or not is_whole:
        raise ValueError(f"`{key}` is not a whole array of integers in C order")
    return _DiskArray(path, offset, shape, dtype)


def _open(path: Path) -> tuple[_DiskArray, _DiskArray]:
    """The images and the labels of an `.npz` file."""
    with damage_errors(path, "an .npz file", _NPZ_ERRORS), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        arrays = [_locate(path, archive, key) for key in ("image", "label") if key in keys]
    if len(arrays) < 2:
        raise InputError(f"{path} needs the arrays `image` and `label`, and has {keys}.")
    images, labels = arrays
    has_labels = labels.shape == images.shape[:1] and 0 not in labels.shape
    if images.dtype != np.uint8 or len(images.shape) != 4 or not has_labels:
        raise InputError(
            f"{path} needs uint8 images (N, H, W, C) and N labels, "
            f"and has {images.dtype} {images.shape} and {labels.shape}."
        )
    return images, labels


@file_errors()
def _expand(source: object) -> list[Path]:
    path = check_path("data.generated", source)
    if path.is_file():
        return [path]
    found = path.glob("*.npz") if path.is_dir() else map(Path, glob.glob(str(path)))  # noqa: PTH207
    if not (files := sorted(file for file in found if not file.name.startswith("."))):
        raise MissingFileError(f"data.generated={source} matches no .npz file.")
    return files


class GeneratedPool:
    """Generated training images in `.npz` files, for `ImageData` to mix into each batch.

    Each file holds the arrays `image`, uint8 of shape (N, H, W, C), and `label`, N integers.
    Images are read from disk shortly before they are needed, so the pool can be larger than memory.
    A compressed file is first unpacked into `$RA_BLOCKS_CACHE`, which is `~/.cache/ra-blocks` by default.

    Args:
        sources: A file, a folder of `.npz` files, a glob pattern, or a list of these.

    Raises:
        InputError: If a source matches no file, or a file is damaged or lacks those arrays.

    Examples:
        >>> import numpy as np
        >>> from lightning_modules.data import GeneratedPool, ImageData, read_digits
        >>> np.savez("white.npz", image=np.full((50, 8, 8, 1), 255, np.uint8), label=np.arange(50) % 10)
        >>> pool = GeneratedPool("white.npz")
        >>> len(pool)
        50
        >>> data = ImageData(read_digits(), batch_size=10, generated=pool, generated_share=0.7)
        >>> images, labels = next(iter(data.train_dataloader()))
        >>> sum(bool(image.min() == 1) for image in images)  # Seven of the ten come from the pool.
        7
    """

    def __init__(self, sources: str | Path | Sequence[str | Path]) -> None:
        is_list = isinstance(sources, Iterable) and not isinstance(sources, str | bytes | Mapping)
        listed = list(sources) if is_list else [sources]  # type: ignore[arg-type]
        if not listed:
            raise InputError("data.generated is an empty list. Name a .npz file, or set it to null.")
        self.paths = [path for source in listed for path in _expand(source)]
        self._arrays = [_open(path) for path in self.paths]
        self._ends = np.cumsum([images.shape[0] for images, _ in self._arrays])

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        return type(self), (self.paths,)  # Another machine has a cache of its own.

    def __len__(self) -> int:
        return int(self._ends[-1])

    def check(self, image_shape: Sequence[int], classes: int) -> str:
        """Refuse a pool that does not suit data of this `image_shape` (C, H, W) and number of `classes`.

        Returns:
            A checksum of its labels, and of the first image of each file.
        """
        checksum, seen = 0, np.zeros(classes, bool)
        for path, (images, labels) in zip(self.paths, self._arrays, strict=True):
            count, height, width, channels = images.shape
            if (channels, height, width) != tuple(image_shape):
                raise InputError(
                    f"{path} has (C, H, W) = {channels, height, width}, and the data {image_shape}."
                )
            checksum = zlib.crc32(images.read([0], [1]).tobytes(), checksum)
            for start in range(0, count, _LABELS_AT_ONCE):
                block = labels.read([start], [min(_LABELS_AT_ONCE, count - start)])
                if block.min() < 0 or block.max() >= classes:
                    raise InputError(
                        f"{path} has labels {block.min()} to {block.max()} for {classes} classes."
                    )
                checksum = zlib.crc32(block.tobytes(), checksum)
                seen[block] = True
        if not seen.all():
            logger.warning(
                "The generated images cover %d of %d classes. Are they for this data set?",
                seen.sum(),
                classes,
            )
        return f"{checksum:08x}"

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The uint8 images (N, C, H, W) at `indices`, and their labels. Neighbours are read together."""
        wanted, places = np.unique(indices.numpy(), return_inverse=True)
        files = np.searchsorted(self._ends, wanted, side="right")
        images = np.empty((len(wanted), *self._arrays[0][0].shape[1:]), np.uint8)
        labels = np.empty(len(wanted), np.int64)
        for file in np.unique(files):
            stored_images, stored_labels = self._arrays[file]
            rows = wanted[files == file] - self._ends[file] + stored_images.shape[0]
            firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
            stretches = rows[firsts].tolist(), np.diff(firsts, append=len(rows)).tolist()
            images[files == file] = stored_images.read(*stretches)
            labels[files == file] = stored_labels.read(*stretches)
        return from_channels_last(images[places]), torch.from_numpy(labels[places])


@dataclass
class PoolSampler:
    """The generated images of each update. Every image is as likely as any other, and the seed decides.

    A thread reads the next window while this one is trained on, so that a slow disk does not hold up the GPU.
    """

    pool: GeneratedPool
    per_update: int
    seed: int
    _reads: dict[int, Future[tuple[Tensor, Tensor]]] = field(default_factory=dict, repr=False, compare=False)

    def rows(self, window: int) -> Tensor:
        generator, count = seeded_generator(self.seed, "generated", window), UPDATES * self.per_update
        offsets = torch.rand(STRETCHES, generator=generator, dtype=torch.float64)
        places = (torch.arange(STRETCHES) + offsets) / STRETCHES
        stretches = (places * len(self.pool)).long()[:, None] + torch.arange(math.ceil(count / STRETCHES))
        # The rows that are too many come off the ends of stretches, since a gap would cost a read.
        rows = stretches[torch.randperm(STRETCHES, generator=generator)].T.flatten()[:count]
        return rows[torch.randperm(count, generator=generator)] % len(self.pool)

    def _start_reading(self, window: int) -> Future[tuple[Tensor, Tensor]]:
        reader = ThreadPoolExecutor(1)
        reading = reader.submit(self.pool.take, self.rows(window))
        reader.shutdown(wait=False)
        return reading

    def batch(self, update: int) -> tuple[Tensor, Tensor]:
        """uint8 images and their labels, for an update that is counted from the start of the run."""
        window, place = divmod(update, UPDATES)
        self._reads = {w: self._reads.get(w) or self._start_reading(w) for w in (window, window + 1)}
        images, labels = self._reads[window].result()
        part = slice(place * self.per_update, (place + 1) * self.per_update)
        return images[part], labels[part]
