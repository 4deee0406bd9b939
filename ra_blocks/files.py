"""Safe files: atomic writes, format versions, and reads that never run code."""

import codecs
import csv
import io
import json
import lzma
import os
import pickle
import secrets
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ra_blocks.limits import (
    MAX_EXPANDED_BYTES,
    MAX_NESTING,
    MAX_TEXT_BYTES,
    check_expansion,
)

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, UnicodeError)
"""What a damaged zip file raises. A flipped flag can make it look encrypted, which is a `RuntimeError`."""


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: PathLike, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: PathLike, rows: Iterable[Iterable[object]]) -> None:
    """Numbers stay numbers. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(map(cell, row) for row in rows)
    write_text(path, table.getvalue())


def write_tensors(path: PathLike, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # On a full disk, PyTorch buries the cause under a failure to close its archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def existing_file(path: PathLike, what: str = "File") -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{what} {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    return path


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    if existing_file(path).stat().st_size > limit:
        raise ValueError(f"{path} is over the limit of {limit // 2**20:,} MB for such a file.")
    return decode_text(existing_file(path).read_bytes(), path)


def decode_text(data: bytes, path: PathLike) -> str:
    """UTF-8 or, after a byte-order mark, UTF-16."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_json(path: PathLike) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        level = [v for c in level for v in (c.values() if type(c) is dict else c) if type(v) in (dict, list)]
    if level:
        raise ValueError(f"{path} is nested over the limit of {MAX_NESTING} levels.")
    return content


def check_format(path: PathLike, content: Mapping[str, Any], newest: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} has the format_version {version!r}, where ra-blocks writes a whole number.")
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this ra-blocks reads up to {newest}. "
            "Upgrade ra-blocks."
        )


def is_web_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(512).removeprefix(codecs.BOM_UTF8).lstrip().lower()
    return start.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<body", b"<!--"))


def unreadable(path: Path, expected: str, cause: object) -> ValueError:
    """The error for a file that is not what its name says."""
    if is_web_page(path):
        return ValueError(f"{path} is a web page, not {expected}. Download the file itself.")
    reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0].split(". ")[0].rstrip(".")
    return ValueError(f"{path} is cut short, damaged or not {expected} ({reason}). Fetch it again.")


def read_tensors(path: PathLike) -> dict[str, Any]:
    """Read a PyTorch or safetensors file that holds tensors and plain data only."""
    path = existing_file(path)
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise unreadable(path, "a safetensors file", error) from None
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        packed = [
            entry.file_size for entry in archive.infolist() if entry.compress_type != zipfile.ZIP_STORED
        ]
        check_expansion(path, sum(packed), MAX_EXPANDED_BYTES)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # Damaged pickles fail with nearly every built-in exception.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ValueError(
                f"{path} holds Python objects, and opening it would run their code. "
                "Save the state dict alone, as tensors and plain data."
            ) from None
        cause = "unknown content" if isinstance(error, pickle.UnpicklingError) else error
        raise unreadable(path, "a PyTorch file", cause) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a dictionary of tensors.")
    return content


def read_array(path: PathLike) -> np.ndarray:
    """Map a `.npy` file into memory."""
    path = existing_file(path)
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise unreadable(path, "a NumPy array", error) from None


def cache_folder() -> Path:
    """Where unpacked copies go: `$RA_BLOCKS_CACHE`, or `ra-blocks` in the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RA_BLOCKS_CACHE") or user_cache / "ra-blocks")
