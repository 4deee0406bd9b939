"""Image files, decoded on demand into one size, and what is done about those that cannot be read."""

import copy
import functools
import hashlib
import io
import os
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import get_worker_info
from torchvision.transforms import functional as transform

from lightning_modules.data.fingerprints import FINGERPRINT, digest, fingerprint
from lightning_modules.data.splits import Split
from lightning_modules.data.transforms import resized_crops
from lightning_modules.runtime.processes import allotted_cores
from ra_blocks.core.archives import ARCHIVE_ERRORS, open_zip
from ra_blocks.core.arguments import check_choice, check_int, check_size
from ra_blocks.core.errors import FileError, InputError, UnreadableImageError
from ra_blocks.core.files import atomic_write, cache_folder
from ra_blocks.core.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")

SIDE_FOR_THREADS = 96
"""Pillow decodes without the GIL, which gains nothing on images below this size."""

MOST_IN_A_ROW = 100
"""With more unreadable files than this side by side, it is the disk that has failed."""

_CACHE_QUALITY = 95
_TRIED_AT_ONCE = 512
_FEWEST_CACHED = 1000
"""The fingerprints of fewer files are made anew each time."""
_STAMPED = np.dtype([("stamp", "<u8"), ("image", FINGERPRINT)])

Failures = dict[str, str]
"""The error of each file, by its path."""


def _unreadable(name: object, cause: object, remedy: str) -> UnreadableImageError:
    return UnreadableImageError({str(name): f"Cannot read the image {name} ({cause}). {remedy}"})


@contextmanager
def open_image(source: str | Path | IO[bytes], name: object) -> Iterator[Image.Image]:
    """Open an image, and name it in whatever goes wrong while it is read."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            warnings.simplefilter("ignore", UserWarning)  # Pillow remarks on odd metadata.
            with Image.open(source) as image:
                yield image
    except Image.DecompressionBombError as error:
        raise _unreadable(name, error, "Shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = "not an image in a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise _unreadable(name, cause, "Replace or remove it.") from None


def flatten(image: Image.Image, channels: int, bits: int | None = None) -> Image.Image:
    """8-bit grey or RGB, with anything transparent laid on white. A 16-bit image uses `bits` of those."""
    if image.mode == "F":
        raise InputError("its pixels are floats of unknown range")
    if image.mode.startswith("I"):  # Converting 16 bits would clip them, not scale them.
        step = (2 ** (bits or 16) - 1) / 255
        image = Image.fromarray((np.asarray(image) / step).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    image.load()
    return image if image.mode == mode else image.convert(mode)


def _from_jpeg(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    image.load()
    return image


@dataclass(frozen=True)
class Shrinking:
    """Resizes a large image to `short_side` before its random crop, and keeps it in `cache` as a JPEG file.

    The cache fills as images are asked for. An image passes through JPEG the first time too, so a batch
    does not depend on what the cache holds.
    """

    short_side: int | None = None
    interpolation: str = "bilinear"
    cache: Path | None = None

    def _resized(self, image: Image.Image) -> Image.Image:
        mode = transform.InterpolationMode(self.interpolation)
        return transform.resize(image, [self.short_side], mode) if self.short_side else image

    def __call__(self, source: str | Path, key: str, decode: Callable[[], Image.Image]) -> Image.Image:
        """The image that `decode` reads from the file `source`, shrunk. `key` identifies it in the cache."""
        if self.cache is None or not self.short_side:
            return self._resized(decode())
        try:
            stat = Path(source).stat()
        except OSError:
            return self._resized(decode())  # Which names the file in its error.
        identity = (key, stat.st_size, stat.st_mtime_ns, self.interpolation)
        name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
        file = self.cache / str(self.short_side) / name[:3] / f"{name[3:]}.jpg"
        with suppress(OSError, SyntaxError):  # It is not there yet, or is damaged.
            return _from_jpeg(file.read_bytes())
        self._resized(decode()).save(encoded := io.BytesIO(), "JPEG", quality=_CACHE_QUALITY, subsampling=0)
        try:
            with atomic_write(file, durable=False) as written:
                written.write(encoded.getvalue())
        except FileError as error:
            raise FileError(
                f"Cannot write to the cache {self.cache} ({error.strerror}). "
                "Free some space, or set data.cache to another folder."
            ) from None
        return _from_jpeg(encoded.getvalue())


class ImageFiles:
    """An `ImageStore` that decodes on demand.

    Args:
        size: The centre crop, as one side or (height, width).
        resize: The short side before that crop. `None` just covers the crop, and `False` crops
            without resizing. A (height, width) stretches each image to that shape.
        rotate: Obey EXIF orientation.
        archive: A zip file that holds `paths`.
        bits: How many bits of a 16-bit file are in use. `None` means all.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        *,
        size: int | Sequence[int],
        channels: int = 3,
        resize: int | Sequence[int] | None = None,
        interpolation: str = "bilinear",
        rotate: bool = True,
        archive: Path | None = None,
        bits: int | None = None,
    ) -> None:
        # One array, where a list's reference counts would make every worker copy every name.
        self._paths = np.array([os.fsencode(path) for path in paths])
        self.size = check_size("data.size", size)
        if isinstance(channels, bool | float) or channels not in (1, 3):
            raise InputError(f"data.channels must be 1 or 3, not {channels!r}.")
        self.shape = (len(paths), channels, *self.size)
        self._stretch = list(check_size("data.resize", resize)) if isinstance(resize, list | tuple) else None
        side = min(self._stretch) if self._stretch else resize
        if side not in (None, False):
            side = check_int("data.resize", side, min(self.size), 2 * MAX_IMAGE_SIDE)
        self.resize = side
        self.interpolation = transform.InterpolationMode(
            check_choice("data.interpolation", interpolation, INTERPOLATIONS)
        )
        self.rotate, self.archive, self.bits = rotate, archive, bits
        self.fingerprints: np.ndarray | None = None

    def paths(self, rows: Tensor) -> list[str]:
        return [os.fsdecode(path) for path in self._paths[rows.numpy()]]

    def with_paths(self, paths: Sequence[str], bits: int | None) -> Self:
        """Other files, which are read in the same way but for their `bits`."""
        other = copy.copy(self)
        other._paths, other.shape = np.array(list(map(os.fsencode, paths))), (len(paths), *self.shape[1:])
        other.bits, other.fingerprints = bits, None
        return other

    def _flattened(self, image: Image.Image) -> Image.Image:
        return flatten(image, self.shape[1], self.bits)

    def _decode(
        self, path: str, archive: zipfile.ZipFile | None, convert: Callable[[Image.Image], Any]
    ) -> Any:
        name = f"{path} in {self.archive}" if archive else path
        try:
            source = io.BytesIO(archive.read(path)) if archive else None
        except (*ARCHIVE_ERRORS, KeyError) as error:
            raise _unreadable(name, error, "Fetch the archive again.") from None
        with open_image(source or path, name) as image:
            if max(image.size) / min(image.size) * (self.resize or max(self.size)) ** 2 > MAX_IMAGE_PIXELS:
                raise InputError(f"at {image.width}×{image.height} px, it is too thin to resize")
            return convert(ImageOps.exif_transpose(image) if self.rotate else image)

    def _fit(self, image: Image.Image) -> Image.Image:
        """Resize, and crop at the centre."""
        height, width = self.size
        if self.resize:
            image = transform.resize(image, self._stretch or [self.resize], self.interpolation)
        elif self.resize is None and image.size != (width, height):
            scale = max(height / image.height, width / image.width)
            cover = [max(round(image.height * scale), height), max(round(image.width * scale), width)]
            image = transform.resize(image, cover, self.interpolation)
        return image if image.size == (width, height) else transform.center_crop(image, [height, width])

    def _each(self, rows: Tensor, work: Callable[[int, str, Callable[..., Any]], None]) -> Failures:
        """Call `work` with each file's place in `rows`, its path, and `_decode` for it."""
        failures: Failures = {}

        def attempt(place: int, path: str) -> None:
            try:
                work(place, path, functools.partial(self._decode, path, archive))
            except UnreadableImageError as error:
                failures[path] = str(error)

        # A worker has one core.
        is_alone = get_worker_info() is not None or max(self.size) < SIDE_FOR_THREADS
        # Threads that leave `open_image` in another order than they entered would keep its filters on.
        with ExitStack() as stack, warnings.catch_warnings():
            archive = stack.enter_context(open_zip(self.archive, "a zip file")) if self.archive else None
            each = map if is_alone else stack.enter_context(ThreadPoolExecutor(allotted_cores())).map
            for start in range(0, len(rows), _TRIED_AT_ONCE):
                paths = self.paths(rows[start : start + _TRIED_AT_ONCE])
                list(each(attempt, range(start, len(rows)), paths))
        return dict(sorted(failures.items()))

    def _batch(
        self,
        rows: Tensor,
        size: tuple[int, int],
        make: Callable[[int, str, Callable[[], Image.Image]], Image.Image],
    ) -> Tensor:
        """A uint8 batch of the images of `size` that `make` returns. One error names all files that fail.

        `make` gets the image's place in the batch, its path, and a function that decodes it.
        """
        batch = torch.empty((len(rows), self.shape[1], *size), dtype=torch.uint8)
        channels_last = batch.numpy().transpose(0, 2, 3, 1)

        def fill(place: int, path: str, decode: Callable[..., Image.Image]) -> None:
            image = make(place, path, functools.partial(decode, self._flattened))
            channels_last[place] = np.atleast_3d(np.asarray(image))

        if failures := self._each(rows, fill):
            raise UnreadableImageError(failures)
        return batch

    def _fingerprint(self, image: Image.Image) -> tuple[Any, ...]:
        exact = np.asarray(image).astype("<u2").tobytes() if image.mode.startswith("I") else None
        return fingerprint(flatten(image, 3, self.bits), exact)

    def _stamp(self, path: str) -> int:
        """It changes whenever the file's fingerprint could."""
        with suppress(OSError):
            stat = os.stat(self.archive or path)  # noqa: PTH116
            name = path if self.archive else os.path.abspath(path)  # noqa: PTH100
            state = (name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            return digest(ascii((*state, self.bits, self.rotate)).encode())
        return 0

    def survey(self, *, skips: bool) -> np.ndarray:
        """The fingerprint of every file. Those of a large folder are cached, so it is decoded only once.

        Args:
            skips: Whether a file that cannot be read gets one from its name. Otherwise it is an error.
        """
        if self.fingerprints is not None:
            return self.fingerprints
        paths, table = self.paths(torch.arange(self.shape[0])), np.zeros(self.shape[0], _STAMPED)
        is_new, cache = np.ones(len(paths), bool), None
        if len(paths) >= _FEWEST_CACHED:
            folder = Path(self.archive or os.path.commonprefix(paths)).absolute()  # noqa: RUF071
            cache = cache_folder() / f"fingerprints-{digest(os.fsencode(folder)):016x}.npy"
            table["stamp"] = np.fromiter(map(self._stamp, paths), np.uint64)
            with suppress(OSError, ValueError, EOFError, IndexError):  # It is not there yet, or is damaged.
                cached = np.load(cache)
                found = cached[cached["stamp"].searchsorted(table["stamp"]) % max(len(cached), 1)]
                table["image"], is_new = found["image"], found["stamp"] != table["stamp"]
        rows, is_read = np.flatnonzero(is_new), ~is_new

        def note(place: int, path: str, decode: Callable[..., Any]) -> None:
            table["image"][rows[place]], is_read[rows[place]] = decode(self._fingerprint), True

        failures = self._each(torch.from_numpy(rows), note)
        if cache and is_read[rows].any():
            with suppress(FileError), atomic_write(cache, durable=False) as file:  # It only saves time.
                np.save(file, table[is_read][table["stamp"][is_read].argsort()])
        if failures and not skips:
            raise UnreadableImageError(failures)
        for row in np.flatnonzero(~is_read):
            table["image"][row] = digest(os.fsencode("/".join(Path(paths[row]).parts[-2:]))), 0, 0, 0
        self.fingerprints = table["image"].copy()
        return self.fingerprints

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._batch(rows, self.size, lambda place, path, decode: self._fit(decode()))

    def randomly_cropped(
        self, rows: Tensor, size: tuple[int, int], shrinking: Shrinking, generator: torch.Generator
    ) -> Tensor:
        """A uint8 batch of ImageNet's random resized crops, which are taken from the shrunk files."""
        crop = resized_crops(len(rows), size, generator)

        def make(place: int, path: str, decode: Callable[[], Image.Image]) -> Image.Image:
            key = f"{os.path.abspath(path)}/{self.shape[1]}/{self.rotate}{self.bits or ''}"  # noqa: PTH100
            return crop(place, shrinking(self.archive or path, key, decode))

        return self._batch(rows, size, make)


def paths_of(split: Split, indices: Tensor | None = None) -> list[str]:
    """The files at `indices`, or all, of a split whose images are files."""
    assert isinstance(split.images, ImageFiles)
    return split.images.paths(split.store_rows(torch.arange(len(split)) if indices is None else indices))


def _is_among(split: Split, indices: Tensor, files: Collection[str]) -> Tensor:
    return torch.tensor([path in files for path in paths_of(split, indices)], dtype=torch.bool)


def read_skipping(
    split: Split, indices: Tensor, read: Callable[[Tensor], Tensor], *, substitutes: bool
) -> tuple[Tensor, Tensor, Failures]:
    """`read` of `indices`, without the files that cannot be read.

    Args:
        substitutes: Whether the split's next image takes the place of such a file, as in training.
            Otherwise it is left out, since in scoring a substitute would count twice.

    Returns:
        The images, the indices that were read, and the files that were skipped.
    """
    failures: Failures = {}
    for _ in range(min(MOST_IN_A_ROW, len(split) + 1)):
        try:
            return read(indices), indices, failures
        except UnreadableImageError as error:
            if not isinstance(split.images, ImageFiles):
                raise
            failures |= error.files
            is_skipped = _is_among(split, indices, failures)
            indices = (indices + is_skipped) % len(split) if substitutes else indices[~is_skipped]
    raise UnreadableImageError(failures)


@dataclass
class SkippedFiles:
    """The image files that a run goes on without. It takes them out of splits, and remembers which.

    Attributes:
        files: Their paths, at first only those that are known to be gone.
        skips: Whether files that cannot be decoded join them.
    """

    files: set[str] = field(default_factory=set)
    skips: bool = False

    def among(self, split: Split) -> list[str]:
        return sorted(self.files.intersection(paths_of(split)))

    def _concern(self, split: Split) -> bool:
        return isinstance(split.images, ImageFiles) and bool(self.files or self.skips)

    def _kept(self, split: Split, tried: Tensor, *, substitutes: bool) -> Tensor:
        """The indices that stay, once those in `tried` have been decoded to find more files to skip."""
        for part in tried.split(_TRIED_AT_ONCE) if self.skips else ():
            _, _, failures = read_skipping(split, part, split.take, substitutes=substitutes)
            self.files.update(failures)
        indices = torch.arange(len(split))
        return indices[~_is_among(split, indices, self.files)]

    def for_scoring(self, split: Split) -> Split:
        """The split without those files, in memory if it fits."""
        if self._concern(split):
            split = split.subset(self._kept(split, torch.arange(len(split)), substitutes=False), split.origin)
        return split.in_memory()

    def for_training(self, split: Split, *, is_streamed: bool) -> Split:
        """The split with substitutes for those files, so that the other images keep their places in a run."""
        if self._concern(split):
            indices = torch.arange(len(split))
            # Only the files that are read before training starts are tried. The loader finds the rest.
            tried = split.sampled() if is_streamed or not split.fits_in_memory else indices
            if len(kept := self._kept(split, tried, substitutes=True)):
                split = split.subset(kept[torch.searchsorted(kept, indices) % len(kept)], split.origin)
        return split if is_streamed else split.in_memory()
