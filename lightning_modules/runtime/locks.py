"""File locks, which keep jobs from sharing a folder or a device."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.folders import LOCK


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
def free_slots(folder: Path, slots: int, count: int = 1) -> Iterator[list[int]]:
    """The first `count` devices that no other job of the sweep in `folder` holds. It waits for them."""
    folder.mkdir(parents=True, exist_ok=True)
    taken: list[int] = []
    with ExitStack() as held:
        # Jobs gather their devices in turn, or two could each hold half of what both need.
        with FileLock(folder / ".devices.lock"):
            for attempt in itertools.count():
                if len(taken) == count:
                    break
                if (slot := attempt % slots) not in taken:
                    lock = FileLock(folder / f".device-{slot}.lock", timeout=0 if attempt < slots else 1)
                    with suppress(Timeout):
                        held.enter_context(lock)
                        taken.append(slot)
        yield sorted(taken)
