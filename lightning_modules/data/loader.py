"""The iterable that Lightning gets: workers read uint8, and the device does the rest."""

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_modules.data.batches import Batch, Batches, Read
from lightning_modules.data.splits import Split
from lightning_modules.data.unreadable import Failures
from lightning_modules.runtime.signals import leave_stopping_to_parent
from ra_blocks.core.errors import InputError, UnreadableImageError


def refuse(failures: Failures) -> None:
    raise UnreadableImageError(failures)


@dataclass
class _Reader:
    batches: Batches

    def __getitem__(self, place: tuple[int, int]) -> Read | InputError:
        try:
            return self.batches.read(*place)
        except InputError as error:  # Raised in a worker, its message would be buried in a traceback.
            return error


@dataclass
class Loader:
    """An iterable over `batches` that can resume in the middle of an epoch. Its workers serve every epoch.

    Attributes:
        position: Returns the epoch and the index of the batch to start from.
        on_unreadable: Is told of the files that a batch was made without.
    """

    batches: Batches
    workers: int = 0
    position: Callable[[], tuple[int, int]] = lambda: (0, 0)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    on_unreadable: Callable[[Failures], None] = refuse
    _pool: DataLoader[Any] | None = field(default=None, repr=False)
    _anchored: list[DataLoader[Any]] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        # Were the garbage collector to take the pool along with us, it would close the workers' queues
        # before they are told to end. PyTorch then waits five seconds for each worker.
        weakref.finalize(self, self._anchored.clear)

    def __len__(self) -> int:
        return len(self.batches)

    @property
    def dataset(self) -> Split:
        """What the batches are made from, under the name that a DataLoader has for it."""
        return self.batches.split

    def _start_pool(self, reader: Any) -> DataLoader[Any]:
        return DataLoader(
            reader,
            batch_size=None,
            sampler=[],
            num_workers=self.workers,
            persistent_workers=True,
            generator=torch.Generator(),  # Or it would draw on the global one.
            worker_init_fn=leave_stopping_to_parent,
            pin_memory=self.device.type == "cuda",
            # Named outright, since DDP's and joblib's processes would hand their own start method on.
            multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
        )

    def __iter__(self) -> Iterator[Batch]:
        # Lightning asks for an iterator before it restores its counters; a generator waits.
        epoch, start = self.position()
        places, reader = [(epoch, index) for index in range(start, len(self))], _Reader(self.batches)
        pool = None
        if self.workers:
            pool = self._start_pool(reader) if self._pool is None else self._pool
            self._pool = None  # This iterator has the workers to itself, until it ends or is dropped.
            self._anchored[:] = [pool]
            pool.sampler[:] = places  # type: ignore[index]
        try:
            reads = map(reader.__getitem__, places) if pool is None else pool
            for place, read in zip(places, reads, strict=True):
                if isinstance(read, InputError):
                    raise read
                if read.failures:
                    self.on_unreadable(read.failures)
                images = read.images.to(self.device, non_blocking=self.device.type == "cuda")
                yield self.batches.finish(read._replace(images=images), *place)
        finally:
            self._pool = pool

    def close(self) -> None:
        """Let the workers end."""
        self._pool = None
        self._anchored.clear()

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader can resume. The loop's counters are all the state there is."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
