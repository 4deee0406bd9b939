"""NARes's table from its file or archive, by way of a cache."""

import hashlib
import io
import json
import logging
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import cast

import numpy as np

from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.files import ZIP_ERRORS, atomic_write, cache_folder, is_web_page, unreadable
from ra_blocks.core.limits import MAX_EXPANDED_BYTES, MAX_LINE_LENGTH, check_expansion
from ra_blocks.search.nares_layout import parse
from ra_blocks.search.spaces import nares_space
from ra_blocks.search.table import Table

logger = logging.getLogger("ra_blocks")

URL = "https://github.com/zhichao-lu/arch-dataset-adv-robustness/releases/download/v1.0/nares.txz"
MEMBER = "cifar10.jsonl"
ARCHIVE_SUFFIXES = (".txz", ".xz", ".tgz", ".gz", ".tar")
_CACHE_VERSION = 2


def _lines(file: io.BufferedReader, source: str) -> Iterator[str]:
    """The file is too large to decode whole, so it is streamed in the encoding that `json.loads` takes."""
    text, number = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace"), 0
    while line := text.readline(MAX_LINE_LENGTH + 1):
        number += 1
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{source}, line {number}, has over {MAX_LINE_LENGTH:,} characters.")
        yield line


def _read(path: Path) -> dict[str, np.ndarray]:
    if is_web_page(path):
        raise unreadable(path, "NARes's table", "")
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        with path.open("rb") as file:
            return parse(_lines(file, str(path)), str(path))
    try:
        with tarfile.open(path) as archive:  # Nothing is extracted.
            for member in archive:
                check_expansion(path, member.offset_data + member.size, MAX_EXPANDED_BYTES)
                if member.isfile() and PurePosixPath(member.name).name == MEMBER:
                    source = f"{MEMBER} in {path}"
                    return parse(_lines(cast(io.BufferedReader, archive.extractfile(member)), source), source)
    except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error, OSError) as error:
        raise unreadable(path, "a tar archive", error) from None
    raise InputError(f"{path} holds no {MEMBER}.")


@file_errors()
def _read_through_cache(path: Path) -> dict[str, np.ndarray]:
    status = path.stat()
    identity = (_CACHE_VERSION, path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cache = cache_folder() / "tables" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.npz"
    with suppress(*ZIP_ERRORS, ValueError), np.load(cache) as saved:  # Reading tests its checksums.
        return dict(saved)
    if status.st_size > 2**24:
        logger.info("Reading %s. This is done once.", path)
    arrays = _read(path)
    try:
        with atomic_write(cache) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        logger.warning("Could not cache the table (%s). Set RA_BLOCKS_CACHE to a folder with room.", error)
    return arrays


def read_nares_table(path: Path) -> Table:
    arrays = _read_through_cache(path)
    vectors = list(map(tuple, arrays["vectors"].tolist()))

    def group_of_arrays(group: str) -> dict[str, np.ndarray]:
        return {k.partition("/")[2]: v for k, v in sorted(arrays.items()) if k.startswith(f"{group}/")}

    return Table(
        name=f"{path.name} (synthetic, not NARes's results)" if arrays["synthetic"].any() else path.name,
        space=nares_space().only(vectors),
        ids=arrays["ids"].tolist(),
        vectors=vectors,
        columns={name: values.astype(float) for name, values in group_of_arrays("columns").items()},
        curves=group_of_arrays("curves"),
        corruptions=group_of_arrays("corruptions"),
    )
