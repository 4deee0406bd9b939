"""Large files made smaller before their random crop, and a cache that spares doing so again."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torchvision.transforms import functional as transform

from ra_blocks.core.errors import FileError
from ra_blocks.core.files import atomic_write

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
