"""File locks, which keep jobs from sharing a folder or a device."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ra_blocks.errors import InputError, file_errors
from ra_blocks.records.folders import LOCK


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder. The system lets go of it however the process ends."""
    lock = FileLock(folder / LOCK)
    try:
        with file_errors():
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"Another job is writing to {folder}. Wait for it, or choose another output_dir."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def free_slot(folder: Path, slots: int) -> Iterator[int]:
    """The first device that no other job of the sweep in `folder` holds, waiting for one if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    locks = [FileLock(folder / f".device-{slot}.lock") for slot in range(slots)]
    for attempt in itertools.count():
        slot, is_first_round = attempt % slots, attempt < slots
        with suppress(Timeout):
            held = locks[slot].acquire(timeout=0 if is_first_round else 1)
            break
    with held:
        yield slot
