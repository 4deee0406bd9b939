"""Tar, zip and gzip files, read in place and within a limit. Nothing in them is extracted."""

import functools
import gzip
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ra_blocks.core.errors import InputError
from ra_blocks.core.files import ZIP_ERRORS, unreadable
from ra_blocks.core.limits import check_expansion

ARCHIVE_ERRORS = (tarfile.TarError, *ZIP_ERRORS)

_TAR_HEADER_BYTES = 512


@contextmanager
def damage_errors(
    path: Path, kind: str, errors: tuple[type[Exception], ...] = ARCHIVE_ERRORS
) -> Iterator[None]:
    """Raise `errors` as an `InputError` which says that `path` is damaged, or is not `kind`."""
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise unreadable(path, kind, error) from None


class Member(NamedTuple):
    """A file in an archive. `name` is its path there, and `open()` gives its content as a binary file."""

    name: str
    open: Callable[[], Any]


def open_zip(path: Path, kind: str, limit: int | None = None) -> zipfile.ZipFile:
    """A zip file whose members are wanted in any order. It may unpack to `limit` bytes."""
    with damage_errors(path, kind):
        archive = zipfile.ZipFile(path)
    if limit is not None:
        check_expansion(path, sum(entry.file_size for entry in archive.infolist()), limit)
    return archive


def _tar_members(archive: tarfile.TarFile, path: Path, limit: int) -> Iterator[Member]:
    """A tar file has no index, so its size is counted on the way."""
    size = 0
    for entry in archive:
        size += _TAR_HEADER_BYTES + entry.size
        check_expansion(path, size, limit)
        if entry.isfile():
            yield Member(entry.name, functools.partial(archive.extractfile, entry))
    while rest := archive.fileobj.read(2**20):  # The compressor's checksum is tested at its end only.
        size += len(rest)
        check_expansion(path, size, limit)


@contextmanager
def walk_archive(path: Path, kind: str, limit: int) -> Iterator[Iterator[Member]]:
    """The files of a `.zip` or a tar archive, in their stored order.

    Damage that shows while they are read is raised as an `InputError` that names the archive.

    Args:
        path: The archive.
        kind: What it should be, for that message.
        limit: The most bytes that it may unpack to.
    """
    with damage_errors(path, kind):
        if path.suffix.lower() == ".zip":
            with open_zip(path, kind, limit) as zipped:
                entries = (entry for entry in zipped.infolist() if not entry.is_dir())
                yield (Member(entry.filename, functools.partial(zipped.open, entry)) for entry in entries)
        else:
            with tarfile.open(path) as archive:
                yield _tar_members(archive, path, limit)


def read_gzip(path: Path, kind: str, limit: int) -> bytes:
    """The content of a `.gz` file, which may have up to `limit` bytes."""
    with damage_errors(path, kind), gzip.open(path) as file:
        content = file.read(limit + 1)
    check_expansion(path, len(content), limit)
    return content
