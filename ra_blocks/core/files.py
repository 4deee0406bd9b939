"""Files and downloads: written whole or not at all, with format versions and errors that name the file."""

import hashlib
import http.client
import logging
import lzma
import os
import re
import secrets
import unicodedata
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ra_blocks.core.errors import InputError, MissingFileError, file_errors, first_line
from ra_blocks.core.limits import MAX_TEXT_BYTES

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, UnicodeError)
"""What a damaged zip file raises. A flipped flag can make it look encrypted, which is a `RuntimeError`."""


@contextmanager
def atomic_write(path: PathLike, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and, if `durable`, on disk."""
    path = Path(path).expanduser()
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    with file_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            if error.errno is not None and error.filename in (None, str(partial)):
                error.filename = str(path)
            raise
        finally:
            partial.unlink(missing_ok=True)


@file_errors()
def as_stored(path: Path) -> Path:
    """`path` with its accents as the disk has them. macOS writes an accent apart from its letter."""
    if str(path).isascii() or os.path.exists(path):  # noqa: PTH110  Never raises.
        return path
    found = Path()
    for part in path.parts:
        spellings = (
            found / name for name in (part, *(unicodedata.normalize(f, part) for f in ("NFC", "NFD")))
        )
        found = next(filter(os.path.exists, spellings), found / part)
    return found


def existing_file(path: PathLike, what: str = "File") -> Path:
    path = as_stored(Path(path).expanduser())
    if not path.is_file():
        raise MissingFileError(f"{what} {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    return path


@file_errors()
def read_bytes(path: PathLike, limit: int = MAX_TEXT_BYTES) -> bytes:
    file = existing_file(path)
    if file.stat().st_size > limit:
        raise InputError(f"{path} is over the limit of {limit // 2**20:,} MB for such a file.")
    return file.read_bytes()


def check_format(path: PathLike, content: Mapping[str, Any], newest: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has the format_version {version!r}, where ra-blocks writes a whole number.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this ra-blocks reads up to {newest}. "
            "Upgrade ra-blocks."
        )


@file_errors()
def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(?i)[\s\x80-\xff]*<(!doctype|html|\?xml|head|body|!--)", file.read(512)))


def unreadable(path: Path, expected: str, cause: object, remedy: str = "Fetch it again.") -> InputError:
    """The error for a file that is not what its name says."""
    if is_web_page(path):
        return InputError(f"{path} is a web page, not {expected}. Download the file itself.")
    reason = first_line(cause).split(". ")[0].rstrip(".")
    return InputError(f"{path} is cut short, damaged or not {expected} ({reason}). {remedy}")


def cache_folder() -> Path:
    """Where unpacked copies go: `$RA_BLOCKS_CACHE`, or `ra-blocks` in the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RA_BLOCKS_CACHE") or user_cache / "ra-blocks")


logger = logging.getLogger("ra_blocks")


def download_file(url: str, target: Path, checksum: str | None) -> Path:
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
