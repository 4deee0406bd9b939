"""Importing a user's modules, which register their own parts."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from ra_blocks.errors import InputError


def import_modules(names: Sequence[str]) -> None:
    """Also lets a `_target_` name a module in the working folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    for name in names.strip("[]").split(",") if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise InputError(f"Cannot import {name!r}: {error}.") from None
