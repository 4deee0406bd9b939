"""Who may write to a run's folder, and whether a command may go on in it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from lightning_modules.callbacks.resumable import FolderGoneError
from lightning_modules.jobs.config import Values
from lightning_modules.jobs.train.continuity import comparable
from lightning_modules.jobs.train.restoring import restoring_command
from lightning_modules.runtime.locks import exclusive
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import ForbiddenFileError, InputError, file_errors
from ra_blocks.core.files import PARTIAL_SUFFIX
from ra_blocks.core.folders import FORMAT_VERSION, RunFolder, SearchFolder, SweepFolder
from ra_blocks.core.text import write_json, write_text
from ra_blocks.records.keys import Role, changes, keys_with
from ra_blocks.records.reading import read_config


@file_errors()
def check_writable(path: Path) -> None:
    """Refuse an `output_dir` that could not be made, without making it."""
    if re.match(r"\w{2,}:/", path.as_posix()):
        raise InputError("output_dir must be a folder on this machine, since a run locks it, and not a URL.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"output_dir={path} {'is' if nearest == path else 'lies in'} a file. Name a folder.")
    if not os.access(nearest, os.W_OK):
        raise ForbiddenFileError(f"You may not write to {nearest}. Choose another output_dir.")


def check_folder(folder: RunFolder, record: Values, command: str = "", *, in_sweep: bool = False) -> None:
    """Refuse to write over anything but this same run, or an attempt that saved nothing.

    The finished jobs of a sweep stay as they are when the others go on with other devices.
    """
    check_writable(folder.path)
    if not folder.config.is_file():
        others = (folder.metrics, SweepFolder(folder.path).jobs, SearchFolder(folder.path).log)
        if folder.has_work or any(file.exists() for file in others):
            raise InputError(
                f"{folder.path} holds the files of another run or sweep. Choose another output_dir."
            )
        return
    free = Role.NEUTRAL | Role.LOCATION | Role.LISTING
    if not folder.result.exists():  # Test images choose nothing, so they may change until they are scored.
        free |= Role.SCORING | Role.ADJUSTABLE
    elif in_sweep:
        free |= Role.ADJUSTABLE
    before = read_config(folder.config)
    record = comparable(record, before)
    if (changed := changes(before, record, keys_with(free))) and folder.has_work:
        restoring = restoring_command(command, folder.path, before, record, keys_with(free))
        raise InputError(
            f"{folder.path} holds a run with another config: {some_of(changed, 8)}. "
            "Choose another output_dir, or restore those keys"
            + (f". To finish the run as it was begun: {restoring}" if restoring else ".")
        )


@contextmanager
def claim_folder(folder: RunFolder, record: Values, *, in_sweep: bool) -> Iterator[None]:
    """Hold the folder for this run, and leave a mark in it if the run fails."""
    with exclusive(folder.path):
        check_folder(folder, record, in_sweep=in_sweep)  # Another job may have written while we waited.
        if not folder.result.exists():
            for place in (folder.path, folder.checkpoints):
                for leftover in place.glob(f".*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            content = {"format_version": FORMAT_VERSION, **record}
            write_text(folder.config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
        folder.failure.unlink(missing_ok=True)
        try:
            yield
        except Exception as error:
            mark_failed(folder, error)
            raise


def mark_failed(folder: RunFolder, error: Exception) -> None:
    if isinstance(error, FolderGoneError):
        return
    failure = {"format_version": FORMAT_VERSION, "error": type(error).__name__, "message": str(error)}
    with suppress(OSError):  # The disk may be what failed.
        write_json(folder.failure, failure)
