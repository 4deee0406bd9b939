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

from lightning_modules.data.splits import Split
from lightning_modules.runtime.processes import allotted_cores
from ra_blocks.core.arguments import check_choice, check_int, check_size
from ra_blocks.core.errors import FileError, InputError, UnreadableImageError, file_errors
from ra_blocks.core.files import ZIP_ERRORS, atomic_write, unreadable
from ra_blocks.core.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

INTERPOLATIONS = {
    "bilinear": transform.InterpolationMode.BILINEAR,
    "bicubic": transform.InterpolationMode.BICUBIC,
    "lanczos": transform.InterpolationMode.LANCZOS,
    "nearest": transform.InterpolationMode.NEAREST,
}
QUALITY = 95


@dataclass(frozen=True)
class Shrinking:
    """Resizes an image to `short_side`. With a `cache`, it keeps the result there as a JPEG file.

    The cache fills as images are asked for. An image passes through JPEG the first time too, so a batch
    does not depend on what the cache holds.
    """

    short_side: int | None = None
    interpolation: str = "bilinear"
    cache: Path | None = None

    def _resized(self, image: Image.Image) -> Image.Image:
        mode = INTERPOLATIONS[self.interpolation]
        return transform.resize(image, [self.short_side], mode) if self.short_side else image

    def __call__(self, source: str | Path, key: str, decode: Callable[[], Image.Image]) -> Image.Image:
        """The image that `decode` reads from the file `source`, shrunk. `key` identifies it in the cache."""
        if self.cache is None or not self.short_side:
            return self._resized(decode())
        try:
            stat = os.stat(source)  # noqa: PTH116
        except OSError:
            return self._resized(decode())  # Which names the file in its error.
        identity = (key, stat.st_size, stat.st_mtime_ns, self.interpolation)
        name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
        file = self.cache / str(self.short_side) / name[:3] / f"{name[3:]}.jpg"
        with suppress(OSError, SyntaxError):  # It is not there yet, or is damaged.
            return _decoded(file.read_bytes())
        self._resized(decode()).save(encoded := io.BytesIO(), "JPEG", quality=QUALITY, subsampling=0)
        try:
            with atomic_write(file, durable=False) as written:
                written.write(encoded.getvalue())
        except FileError as error:
            raise FileError(
                f"Cannot write to the cache {self.cache} ({error.strerror}). "
                "Free some space, or set data.cache to another folder."
            ) from None
        return _decoded(encoded.getvalue())


def _decoded(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    image.load()
    return image


SIDE_FOR_THREADS = 96
_AT_ONCE = 1024
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")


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


def flatten(image: Image.Image, channels: int) -> Image.Image:
    """8-bit grey or RGB, with anything transparent laid on white."""
    if image.mode == "F":
        raise InputError("its pixels are floats of unknown range")
    if image.mode.startswith("I"):  # Converting 16 bits would clip them, not scale them.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    image.load()
    return image if image.mode == mode else image.convert(mode)


@file_errors()
def _open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except ZIP_ERRORS as error:
        raise unreadable(path, "a zip file", error) from None


class ImageFiles:
    """An `ImageStore` that decodes on demand.

    Args:
        size: The centre crop, as one side or (height, width).
        resize: The short side before that crop. `None` just covers the crop, and `False` crops
            without resizing. A (height, width) stretches each image to that shape.
        rotate: Obey EXIF orientation.
        archive: A zip file that holds `paths`.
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
        self.interpolation = INTERPOLATIONS[check_choice("data.interpolation", interpolation, INTERPOLATIONS)]
        self.rotate, self.archive = rotate, archive

    def paths(self, rows: Tensor) -> list[str]:
        return [os.fsdecode(path) for path in self._paths[rows.numpy()]]

    def with_paths(self, paths: Sequence[str]) -> Self:
        """Other files, which are read in the same way."""
        other = copy.copy(self)
        other._paths, other.shape = np.array(list(map(os.fsencode, paths))), (len(paths), *self.shape[1:])
        return other

    def _original(self, path: str, archive: zipfile.ZipFile | None) -> Image.Image:
        name = f"{path} in {self.archive}" if archive else path
        try:
            source = io.BytesIO(archive.read(path)) if archive else None
        except (*ZIP_ERRORS, KeyError) as error:
            raise _unreadable(name, error, "Fetch the archive again.") from None
        with open_image(source or path, name) as image:
            if max(image.size) / min(image.size) * (self.resize or max(self.size)) ** 2 > MAX_IMAGE_PIXELS:
                raise InputError(f"at {image.width}×{image.height} px, it is too thin to resize")
            return flatten(ImageOps.exif_transpose(image) if self.rotate else image, self.shape[1])

    def _each(
        self, rows: Tensor, make: Callable[[int, str, Callable[[], Image.Image]], Image.Image]
    ) -> Tensor:
        """A uint8 batch of what `make` returns for each row. One error names all files that fail.

        `make` gets the image's place in the batch, its path, and a function that decodes it.
        """
        failures: dict[str, str] = {}

        def attempt(place: int, path: str) -> Any:
            try:
                image = make(place, path, functools.partial(self._original, path, archive))
            except UnreadableImageError as error:
                failures[path] = str(error)
                return None
            return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

        # Pillow decodes without the GIL, which gains nothing on small images. A worker has its one core.
        is_alone = get_worker_info() is not None or max(self.size) < SIDE_FOR_THREADS
        # Threads that leave `open_image` in another order than they entered would keep its filters on.
        with ExitStack() as stack, warnings.catch_warnings():
            archive = stack.enter_context(_open_archive(self.archive)) if self.archive else None
            each = map if is_alone else stack.enter_context(ThreadPoolExecutor(allotted_cores())).map
            made = list(each(attempt, range(len(rows)), self.paths(rows)))
        if failures:
            raise UnreadableImageError(dict(sorted(failures.items())))
        return torch.from_numpy(np.ascontiguousarray(np.stack(made)))

    def cropped(
        self, rows: Tensor, shrinking: Shrinking, crop: Callable[[int, Image.Image], Image.Image]
    ) -> Tensor:
        """A uint8 batch of the shrunk and cropped images. `crop` gets a place in `rows`, and its image."""

        def make(place: int, path: str, decode: Callable[[], Image.Image]) -> Image.Image:
            key = f"{os.path.abspath(path)}/{self.shape[1]}/{self.rotate}"  # noqa: PTH100
            return crop(place, shrinking(self.archive or path, key, decode))

        return self._each(rows, make)

    def __getitem__(self, rows: Tensor) -> Tensor:
        batch = torch.empty((len(rows), *self.shape[1:]), dtype=torch.uint8)
        failures: dict[str, str] = {}
        for start in range(0, len(rows), _AT_ONCE):
            try:
                part = slice(start, start + _AT_ONCE)
                batch[part] = self._each(rows[part], lambda _, __, decode: self._fit(decode()))
            except UnreadableImageError as error:
                failures |= error.files
        if failures:
            raise UnreadableImageError(failures)
        return batch

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        if self.resize:
            image = transform.resize(image, self._stretch or [self.resize], self.interpolation)
        elif self.resize is None and image.size != (width, height):
            scale = max(height / image.height, width / image.width)
            cover = [max(round(image.height * scale), height), max(round(image.width * scale), width)]
            image = transform.resize(image, cover, self.interpolation)
        return image if image.size == (width, height) else transform.center_crop(image, [height, width])


MOST_IN_A_ROW = 100
"""With more unreadable files than this side by side, it is the disk that has failed."""

_TRIED_AT_ONCE = 512

Failures = dict[str, str]
"""The error of each file, by its path."""


def paths_of(split: Split, indices: Tensor | None = None) -> list[str]:
    """The files at `indices`, or all, of a split whose images are files."""
    assert isinstance(split.images, ImageFiles)
    return split.images.paths(split.store_rows(torch.arange(len(split)) if indices is None else indices))


def _is_among(split: Split, indices: Tensor, files: Collection[str]) -> Tensor:
    return torch.tensor([path in files for path in paths_of(split, indices)], dtype=torch.bool)


def read_with_stand_ins(
    split: Split, indices: Tensor, read: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Failures]:
    """`read` of `indices`, where the split's next image stands in for one that cannot be read.

    Returns the images, the indices that were read, and the files that were passed over.
    """
    failures: Failures = {}
    for _ in range(min(MOST_IN_A_ROW, len(split))):
        try:
            return read(indices), indices, failures
        except UnreadableImageError as error:
            if not isinstance(split.images, ImageFiles):
                raise
            failures |= error.files
            indices = (indices + _is_among(split, indices, failures)) % len(split)
    raise UnreadableImageError(failures)


def read_the_rest(split: Split, indices: Tensor) -> tuple[Tensor, Tensor, Failures]:
    """Like `read_with_stand_ins`, but it leaves such images out. In scoring, a stand-in would count twice."""
    try:
        return split.take(indices), indices, {}
    except UnreadableImageError as error:
        if not isinstance(split.images, ImageFiles):
            raise
        indices = indices[~_is_among(split, indices, error.files)]
        return split.take(indices), indices, error.files


@dataclass
class SkippedFiles:
    """Takes files out of splits, and remembers which.

    Attributes:
        files: Those that are taken out, at first only the ones known to be gone.
        skips: Whether to look for unreadable ones too.
    """

    files: set[str] = field(default_factory=set)
    skips: bool = False

    def among(self, split: Split) -> list[str]:
        return sorted(self.files.intersection(paths_of(split)))

    def for_scoring(self, split: Split) -> Split:
        """The split without those files, in memory if it fits."""
        if not isinstance(split.images, ImageFiles) or not (self.files or self.skips):
            return split.in_memory()
        indices = torch.arange(len(split))
        if self.skips:
            for part in indices.split(_TRIED_AT_ONCE):
                self.files |= read_the_rest(split, part)[2].keys()
        return split.subset(indices[~_is_among(split, indices, self.files)], split.origin).in_memory()

    def for_training(self, split: Split, *, is_streamed: bool) -> Split:
        """The split with stand-ins for those files, so that the other images keep their places in a run."""
        if isinstance(split.images, ImageFiles) and (self.files or self.skips):
            indices = torch.arange(len(split))
            if self.skips:  # Only the files that are read before training starts. The loader finds the rest.
                read_early = split.sampled() if is_streamed or not split.fits_in_memory else indices
                for part in read_early.split(_TRIED_AT_ONCE):
                    self.files |= read_with_stand_ins(split, part, split.take)[2].keys()
            kept = indices[~_is_among(split, indices, self.files)]
            if len(kept):
                split = split.subset(kept[torch.searchsorted(kept, indices) % len(kept)], split.origin)
        return split if is_streamed else split.in_memory()
