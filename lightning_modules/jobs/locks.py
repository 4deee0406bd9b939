"""File locks, which keep jobs from sharing a folder or a device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder. The system lets go of it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise ValueError(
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
    with ExitStack() as stack:
        attempt = 0
        while True:
            try:
                stack.enter_context(
                    FileLock(folder / f".device-{attempt % slots}.lock", timeout=attempt // slots and 1)
                )
                break
            except Timeout:
                attempt += 1
        yield attempt % slots
