"""What files of every kind share: atomic writes, format versions, and errors that name the file."""

import lzma
import os
import re
import secrets
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ra_blocks.errors import InputError, MissingFileError, file_errors, first_line
from ra_blocks.io.limits import MAX_TEXT_BYTES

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
