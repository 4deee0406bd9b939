"""Image files as people keep them, decoded by content into one size."""

import copy
import functools
import io
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import get_worker_info
from torchvision.transforms import functional as transform

from lightning_modules.data.shrinking import INTERPOLATIONS, Shrinking
from lightning_modules.runtime.placement import allotted_cores
from ra_blocks.core.arguments import check_choice, check_int, check_size
from ra_blocks.core.errors import InputError, UnreadableImageError, file_errors
from ra_blocks.core.files import ZIP_ERRORS, unreadable
from ra_blocks.core.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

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
