"""Downloads that either arrive whole or leave nothing."""

import hashlib
import http.client
import logging
import urllib.parse
import urllib.request
from pathlib import Path

from ra_blocks.errors import InputError, MissingFileError
from ra_blocks.io.files import PathLike, atomic_write

logger = logging.getLogger("ra_blocks")


def download(url: str, target: Path, checksum: str | None) -> Path:
    """Fetch `url` to `target`. `checksum` is `md5:HEX` or `sha256:HEX`, or `None` where none is published."""
    algorithm, _, expected = ("sha256", "", "") if checksum is None else str(checksum).partition(":")
    if algorithm not in ("md5", "sha256") or not (expected or checksum is None):
        raise InputError(f"A checksum must be md5:HEX or sha256:HEX, not {checksum!r}.")
    if not urllib.parse.urlsplit(str(url)).scheme:
        raise InputError(f"The address {url!r} must start with https:// or the like.")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    logger.info("Downloading %s to %s", url, target)
    try:
        with urllib.request.urlopen(url, timeout=60) as response, atomic_write(target) as file:
            while block := response.read(2**20):
                digest.update(block)
                file.write(block)
            is_page = response.headers.get_content_type() == "text/html"
            is_cut = bool(getattr(response, "length", 0))  # The bytes that were announced and never came.
            is_sound = digest.hexdigest() == expected.lower() if expected else not (is_page or is_cut)
            if not is_sound:
                found = f"{file.tell():,} bytes with {algorithm} {digest.hexdigest()}"
                wanted = f"{target.name} with {algorithm} {expected}" if expected else f"all of {target.name}"
                raise InputError(
                    f"{url} gave {'a web page' if is_page else found}, not {wanted}. Nothing was kept. "
                    "Try again, or fetch the file yourself."
                )
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {url} ({error}). Fetch it yourself and save it as {target}."
        ) from None
    return target


def is_url(path: PathLike) -> bool:
    return "://" in str(path)


def local_copy(path: PathLike) -> Path:
    """`path` itself, or for an fsspec URL a temporary copy of that file."""
    if not is_url(path):
        return Path(path).expanduser()
    import fsspec

    try:
        return Path(fsspec.open_local(f"simplecache::{path}"))
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist.") from None
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {path}: {error}") from None
