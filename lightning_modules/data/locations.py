"""Checks on the paths and addresses that data settings name."""

import os
import re
from pathlib import Path

from ra_blocks.core.errors import InputError
from ra_blocks.core.files import as_stored


def check_path(name: str, value: object) -> Path:
    """The setting `name` as a path, with `~` expanded.

    A number is accepted, because a folder called `2024` arrives from the command line as one.
    """
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int | float):
        raise InputError(f"{name} must be the path of a file or folder, not {value!r}.")
    try:
        return as_stored(Path(value if isinstance(value, os.PathLike) else str(value)).expanduser())
    except RuntimeError:
        raise InputError(f"{name}={value} starts with an unknown home folder. Give the full path.") from None


def check_url(name: str, value: object) -> str:
    """The setting `name` as an address that can be downloaded."""
    if not isinstance(value, str) or not re.match(r"(?i)(https?|ftp)://|file:", value):
        raise InputError(
            f"{name} must be an address such as https://HOST/FILE, not {value!r}. "
            "For a file on this machine, set data.root."
        )
    return value
