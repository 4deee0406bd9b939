"""A pool of generated images (Wang et al. 2023), which stays on disk."""

import glob
import logging
import math
import shutil
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from lightning_modules.data.splits import check_path, from_channels_last
from ra_blocks.core.errors import FileError, InputError, MissingFileError, file_errors
from ra_blocks.core.files import ZIP_ERRORS, atomic_write, cache_folder, unreadable
from ra_blocks.core.limits import MAX_POOL_BYTES, TooLargeError, check_expansion
from ra_blocks.core.seeds import seeded_generator

logger = logging.getLogger("ra_blocks")

_LABELS_AT_ONCE = 2**16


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


@file_errors()
def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> None:
    """Of the processes that share a cache, one does it and the others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".unpacking.lock")):
        if not path.is_file():
            with archive.open(entry) as packed, atomic_write(path) as unpacked:
                shutil.copyfileobj(packed, unpacked, 2**20)


def _locate(path: Path, archive: zipfile.ZipFile, key: str) -> _DiskArray:
    entry = archive.getinfo(f"{key}.npy")
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            # The data follows a header of 30 bytes, and two fields whose lengths are the header's last four.
            file.seek(entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    else:  # A compressed stream has no random access, so it is unpacked once.
        check_expansion(path, entry.file_size, MAX_POOL_BYTES)
        path, start = cache_folder() / f"{key}-{entry.CRC:08x}-{entry.file_size}.npy", 0
        if not path.is_file():
            _unpack(archive, entry, path)
    with path.open("rb") as file:
        file.seek(start)
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        offset = file.tell()
    if (
        fortran
        or dtype.kind not in "ui"
        or offset - start + math.prod(shape) * dtype.itemsize != entry.file_size
    ):
        raise InputError(f"`{key}` is not a whole array of integers in C order")
    return _DiskArray(path, offset, shape, dtype)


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
        self._arrays = [self._open(path) for path in self.paths]
        self._ends = np.cumsum([images.shape[0] for images, _ in self._arrays])

    @staticmethod
    def _open(path: Path) -> tuple[_DiskArray, _DiskArray]:
        try:
            with zipfile.ZipFile(path) as archive:
                keys = [name.removesuffix(".npy") for name in archive.namelist()]
                arrays = [_locate(path, archive, key) for key in ("image", "label") if key in keys]
        except TooLargeError:
            raise
        except FileError as error:
            raise FileError(
                f"Cannot unpack {path} into {cache_folder()} ({error.strerror}). "
                "Set RA_BLOCKS_CACHE to a folder that you can write to and that has room."
            ) from None
        except (*ZIP_ERRORS, ValueError, struct.error, SyntaxError, tokenize.TokenError) as error:
            raise unreadable(path, "an .npz file", error) from None
        if len(arrays) < 2:
            raise InputError(f"{path} needs the arrays `image` and `label`, and has {keys}.")
        images, labels = arrays
        if (
            images.dtype != np.uint8
            or len(images.shape) != 4
            or labels.shape != images.shape[:1]
            or 0 in labels.shape
        ):
            raise InputError(
                f"{path} needs uint8 images (N, H, W, C) and N labels, "
                f"and has {images.dtype} {images.shape} and {labels.shape}."
            )
        return images, labels

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        return type(self), (self.paths,)  # Another machine has a cache of its own.

    def __len__(self) -> int:
        return int(self._ends[-1])

    def check(self, image_shape: Sequence[int], classes: int) -> str:
        """Refuse a pool that was made for other data. Returns a checksum of its labels and first images."""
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
        """uint8 images (N, C, H, W) and their labels. Neighbours in a file are read together."""
        wanted, places = np.unique(indices.numpy(), return_inverse=True)
        files = np.searchsorted(self._ends, wanted, side="right")
        images = np.empty((len(wanted), *self._arrays[0][0].shape[1:]), np.uint8)
        labels = np.empty(len(wanted), np.int64)
        for file in np.unique(files):
            stored_images, stored_labels = self._arrays[file]
            rows = wanted[files == file] - self._ends[file] + stored_images.shape[0]
            firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
            runs = rows[firsts].tolist(), np.diff(firsts, append=len(rows)).tolist()
            images[files == file] = stored_images.read(*runs)
            labels[files == file] = stored_labels.read(*runs)
        return from_channels_last(images[places]), torch.from_numpy(labels[places])


UPDATES = 64
"""The updates in a window, whose images are read together and then shuffled."""
BLOCKS = 256
"""The runs of neighbouring images in a window. Each starts in its own part of the pool, so that a pool that
is sorted by class still gives balanced batches."""


class ReadAhead:
    """The generated images of each update. Every image is as likely as any other, and the seed decides."""

    def __init__(self, pool: GeneratedPool, per_update: int, seed: int) -> None:
        self.pool, self.per_update, self.seed = pool, per_update, seed
        self._windows: dict[int, Future[tuple[Tensor, Tensor]]] = {}

    def rows(self, window: int) -> Tensor:
        generator, count = seeded_generator(self.seed, "generated", window), UPDATES * self.per_update
        offsets = torch.rand(BLOCKS, generator=generator, dtype=torch.float64)
        places = (torch.arange(BLOCKS) + offsets) / BLOCKS
        runs = (places * len(self.pool)).long()[:, None] + torch.arange(math.ceil(count / BLOCKS))
        # The rows that are too many come off the ends of runs, since a gap would cost a read.
        rows = runs[torch.randperm(BLOCKS, generator=generator)].T.flatten()[:count]
        return rows[torch.randperm(count, generator=generator)] % len(self.pool)

    def _begin(self, window: int) -> Future[tuple[Tensor, Tensor]]:
        reader = ThreadPoolExecutor(1)
        reading = reader.submit(self.pool.take, self.rows(window))
        reader.shutdown(wait=False)
        return reading

    def batch(self, update: int) -> tuple[Tensor, Tensor]:
        """uint8 images and their labels, for an update that is counted from the start of the run."""
        window, place = divmod(update, UPDATES)
        self._windows = {w: self._windows.get(w) or self._begin(w) for w in (window, window + 1)}
        images, labels = self._windows[window].result()
        part = slice(place * self.per_update, (place + 1) * self.per_update)
        return images[part], labels[part]
