"""Batches as pure functions of (seed, epoch, index, rank), and the iterable that Lightning gets.

A resumed run therefore sees the same batches. Workers read uint8 images, and the device does the rest.
"""

import functools
import math
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_modules.data.augmentation import Augmentation
from lightning_modules.data.generated import PoolSampler
from lightning_modules.data.image_files import Failures, ImageFiles, Shrinking, read_skipping
from lightning_modules.data.splits import Split
from lightning_modules.runtime.signals import leave_stopping_to_parent
from ra_blocks.core.devices import sent_to
from ra_blocks.core.errors import InputError, UnreadableImageError
from ra_blocks.core.seeds import seeded_generator

Batch = tuple[Tensor, ...]
"""Images and labels, and then the images' indices for a method that asks for them."""


class Read(NamedTuple):
    """uint8 images with their labels and rows in the split, and the files that could not be read for them."""

    images: Tensor
    labels: Tensor
    rows: Tensor
    failures: Failures


@dataclass(kw_only=True)
class Batches(ABC):
    """One process's batches of a split. Each is made in two parts: `read`, and then `finish`.

    Two that are equal make the same batches of the same split. The splits themselves are not compared.
    """

    split: Split = field(compare=False)
    batch_size: int
    rank: int = 0
    world_size: int = 1

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, epoch: int, index: int) -> Read:
        """A worker's part of making a batch."""

    def finish(self, read: Read, epoch: int, index: int) -> Batch:
        """The device's part, which gives float pixels."""
        return read.images.float().div_(255), read.labels

    def __getitem__(self, place: tuple[int, int]) -> Read | InputError:
        """`read` for a DataLoader. An error that was raised in a worker would be buried in a traceback."""
        try:
            return self.read(*place)
        except InputError as error:
            return error


@dataclass(kw_only=True)
class TrainBatches(Batches):
    """The training batches of one process.

    The global batch of each update is divided into `world_size * accumulate` equal micro-batches.
    An epoch has ceil(N / batch_size) updates, and the last batch is filled from the start of the shuffle.
    With `drop_last`, that incomplete batch is dropped. Generated images take the place of real ones, so
    they add no updates.
    """

    augmentation: Augmentation
    seed: int
    size: tuple[int, int]
    shrinking: Shrinking = field(default_factory=Shrinking)
    drop_last: bool = False
    generated: PoolSampler | None = None
    accumulate: int = 1
    classes: int = -1
    with_indices: bool = False
    _shuffle: dict[int, Tensor] = field(default_factory=dict, repr=False, compare=False)

    def __len__(self) -> int:
        updates = len(self.split) / self.batch_size
        return (max(math.floor(updates), 1) if self.drop_last else math.ceil(updates)) * self.accumulate

    def _order(self, epoch: int) -> Tensor:
        if epoch not in self._shuffle:
            generator = seeded_generator(self.seed, "order", epoch)
            self._shuffle = {epoch: torch.randperm(len(self.split), generator=generator)}
        return self._shuffle[epoch]

    def _update_and_part(self, index: int) -> tuple[int, int]:
        update, piece = divmod(index, self.accumulate)
        return update, piece * self.world_size + self.rank

    def read(self, epoch: int, index: int) -> Read:
        update, part = self._update_and_part(index)
        # The first `real` slots of the global batch hold real images, and this micro-batch has some slots.
        real = self.batch_size - (self.generated.per_update if self.generated else 0)
        slots = torch.arange(part, self.batch_size, self.world_size * self.accumulate)
        rows = self._order(epoch)[(update * real + slots[slots < real]) % len(self.split)]

        def take(rows: Tensor) -> Tensor:
            if not (self.augmentation.resized_crop and isinstance(files := self.split.images, ImageFiles)):
                return self.split.take(rows)
            generator = seeded_generator(self.seed, "crop", epoch, update, part)
            return files.randomly_cropped(self.split.store_rows(rows), self.size, self.shrinking, generator)

        images, rows, failures = read_skipping(self.split, rows, take, substitutes=True)
        labels = self.split.labels[rows]
        if self.generated:
            drawn = self.generated.batch(epoch * (len(self) // self.accumulate) + update)
            more_images, more_labels = (column[slots[slots >= real] - real] for column in drawn)
            images = torch.cat([images, sent_to(images, more_images)])
            labels = torch.cat([labels, more_labels])
        return Read(images, labels, rows, failures)

    def finish(self, read: Read, epoch: int, index: int) -> Batch:
        generator = seeded_generator(self.seed, "augment", epoch, *self._update_and_part(index))
        pixels = self.augmentation(read.images, generator)
        batch = self.augmentation.mix(pixels, read.labels, self.classes, generator)
        return (*batch, read.rows) if self.with_indices else batch


@dataclass(kw_only=True)
class EvalBatches(Batches):
    """The evaluation batches of one process. Over all processes, they hold every image exactly once.

    Every process gets the same number of batches, so its last one can be empty.

    Attributes:
        is_shuffled: For a run that takes only the first batches, which in a folder hold only a few classes.
    """

    is_shuffled: bool = False

    def __len__(self) -> int:
        return math.ceil(len(self.split) / (self.batch_size * self.world_size))

    @functools.cached_property
    def _order(self) -> Tensor:
        count = len(self.split)
        return (
            torch.randperm(count, generator=seeded_generator("val"))
            if self.is_shuffled
            else torch.arange(count)
        )

    def read(self, epoch: int, index: int) -> Read:
        over_all = self.batch_size * self.world_size
        rows = self._order[index * over_all + self.rank : (index + 1) * over_all : self.world_size].clone()
        images, rows, failures = read_skipping(self.split, rows, self.split.take, substitutes=False)
        return Read(images, self.split.labels[rows], rows, failures)


def refuse(failures: Failures) -> None:
    raise UnreadableImageError(failures)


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

    def _start_pool(self) -> DataLoader[Any]:
        return DataLoader(
            self.batches,  # type: ignore[arg-type]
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
        places = [(epoch, index) for index in range(start, len(self))]
        pool = None
        if self.workers:
            pool = self._start_pool() if self._pool is None else self._pool
            self._pool = None  # This iterator has the workers to itself, until it ends or is dropped.
            self._anchored[:] = [pool]
            pool.sampler[:] = places  # type: ignore[index]
        try:
            reads = map(self.batches.__getitem__, places) if pool is None else pool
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
