"""Files of tensors and arrays, read without running code."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError, file_errors, is_out_of_memory
from ra_blocks.core.files import ZIP_ERRORS, PathLike, atomic_write, existing_file, is_web_page, unreadable
from ra_blocks.core.limits import MAX_EXPANDED_BYTES, check_expansion


class Attributes:
    """Stands for an `argparse.Namespace`. The loader fills in its attributes."""


class Ignored:
    """Stands for a value that loading has no use for, such as a NumPy scalar."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _empty_dictionary(*_: object) -> dict[Any, Any]:
    return {}


_IGNORED = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "datetime.datetime", "datetime.timedelta"),
    *(f"pathlib{inner}.{kind}Path" for inner in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"builtins.{name}" for name in ("dict", "list", "int", "float", "range", "slice")),
    *("dill._dill._load_type", "dill._dill._create_array"),
)
_STAND_INS: dict[str, Any] = {
    **dict.fromkeys(("argparse.Namespace", "types.SimpleNamespace"), Attributes),
    "collections.defaultdict": _empty_dictionary,
    **dict.fromkeys(_IGNORED, Ignored),
}


def plain_objects_allowed() -> AbstractContextManager[None]:
    """Admit the plain data that training scripts save beside their weights.

    Each name in a file is answered with a class of ours that does nothing but hold values.
    """
    return torch.serialization.safe_globals([(stand_in, name) for name, stand_in in _STAND_INS.items()])


def write_tensors(path: PathLike, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # On a full disk, PyTorch buries the cause under a failure to close its archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _damaged(path: Path, cause: object) -> InputError:
    """The error for a damaged file. A checkpoint cannot be fetched again, but may have another beside it."""
    if path.suffix != ".ckpt":
        return unreadable(path, "a PyTorch file", cause)
    others = [str(other) for other in sorted(path.parent.glob("*.ckpt")) if other != path]
    remedy = f"Restore it from a copy{f', or use {others[0]}' if len(others) == 1 else ''}."
    return unreadable(path, "a PyTorch file", cause, remedy)


def _check_archive(path: Path) -> None:
    """Check the archive's size and checksums, which PyTorch ignores. Any other damage is left to PyTorch."""
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        packed = sum(entry.file_size for entry in entries if entry.compress_type != zipfile.ZIP_STORED)
        check_expansion(path, packed, MAX_EXPANDED_BYTES)
        for entry in entries:
            with suppress(*ZIP_ERRORS, ValueError, OverflowError), archive.open(entry) as file:
                try:
                    while entry.CRC and file.read(2**22):  # It is 0 where PyTorch was told to compute none.
                        pass
                except zipfile.BadZipFile:
                    break
        else:
            return
        raise _damaged(path, f"the checksum of {entry.filename} fails")


def _refused_pickle(path: Path) -> InputError:
    """Why PyTorch's restricted unpickler stopped. Only a zip file's objects can be listed without it."""
    remedy = "Save the state dict alone, as tensors and plain data."
    if not zipfile.is_zipfile(path) and not is_web_page(path):
        return InputError(
            f"{path} is damaged, is not a PyTorch file, or holds Python objects, whose code is never run. "
            f"{remedy}"
        )
    objects: list[str] = []
    with suppress(Exception):  # Damaged pickles fail with nearly every built-in exception.
        objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    if not objects:
        return _damaged(path, "unknown content")
    return InputError(
        f"{path} holds Python objects ({some_of(objects)}), and opening it would run their code. {remedy}"
    )


def read_weights_file(path: PathLike) -> dict[str, Any]:
    """`read_tensors` for a file of which only the weights matter. NumPy values and the like are dropped."""
    with plain_objects_allowed():
        return read_tensors(path)


@file_errors()
def read_tensors(path: PathLike) -> dict[str, Any]:
    """Read a PyTorch or safetensors file that holds tensors and plain data only."""
    path = existing_file(path)
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise unreadable(path, "a safetensors file", error) from None
    _check_archive(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except pickle.UnpicklingError:
        raise _refused_pickle(path) from None
    except Exception as error:  # Damaged pickles fail with nearly every built-in exception.
        if is_out_of_memory(error):
            raise
        raise _damaged(path, error) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dictionary of tensors.")
    return content


@file_errors()
def read_array(path: PathLike) -> np.ndarray:
    """Map a `.npy` file into memory."""
    path = existing_file(path)
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise unreadable(path, "a NumPy array", error) from None
