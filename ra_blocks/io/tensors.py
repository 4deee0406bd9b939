"""Files of tensors and arrays, read without running code."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ra_blocks.arguments import some_of
from ra_blocks.errors import InputError, file_errors
from ra_blocks.io.files import ZIP_ERRORS, PathLike, atomic_write, existing_file, is_web_page, unreadable
from ra_blocks.io.limits import MAX_EXPANDED_BYTES, check_expansion
from ra_blocks.io.plain_objects import plain_objects_allowed


def write_tensors(path: PathLike, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # On a full disk, PyTorch buries the cause under a failure to close its archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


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
        return unreadable(path, "a PyTorch file", "unknown content")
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
    entries = []
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
    packed = sum(entry.file_size for entry in entries if entry.compress_type != zipfile.ZIP_STORED)
    check_expansion(path, packed, MAX_EXPANDED_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except pickle.UnpicklingError:
        raise _refused_pickle(path) from None
    except Exception as error:  # Damaged pickles fail with nearly every built-in exception.
        raise unreadable(path, "a PyTorch file", error) from None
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
