"""Batches as pure functions of (seed, epoch, index, rank), so that a resumed run sees the same ones."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_modules.data.augmentation import Augmentation
from lightning_modules.data.generated import GeneratedPool
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.splits import Split
from lightning_modules.runtime.signals import leave_stopping_to_parent
from ra_blocks.errors import InputError
from ra_blocks.seeds import seeded_generator

Batch = tuple[Tensor, Tensor]


class Batches(Protocol):
    def __len__(self) -> int: ...

    def make(self, epoch: int, index: int) -> Batch: ...


@dataclass(kw_only=True)
class TrainBatches:
    """The training batches of one process.

    The global batch of each update is divided into `world_size * accumulate` equal micro-batches.
    An epoch has ceil(N / batch_size) updates, and the last batch is filled from the start of the shuffle.
    With `drop_last`, that incomplete batch is dropped. Generated images take the place of real ones, so
    they add no updates.
    """

    split: Split
    batch_size: int
    augmentation: Augmentation
    seed: int
    size: tuple[int, int]
    short_side: int | None = None
    interpolation: str = "bilinear"
    drop_last: bool = False
    pool: GeneratedPool | None = None
    generated_share: float = 0.0
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    _shuffle: dict[int, Tensor] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        updates = len(self.split) / self.batch_size
        return (max(math.floor(updates), 1) if self.drop_last else math.ceil(updates)) * self.accumulate

    def make(self, epoch: int, index: int) -> Batch:
        if epoch not in self._shuffle:
            self._shuffle = {
                epoch: torch.randperm(len(self.split), generator=seeded_generator(self.seed, "order", epoch))
            }
        update, piece = divmod(index, self.accumulate)
        part = piece * self.world_size + self.rank
        generated = math.floor(self.generated_share * self.batch_size + 1e-9) if self.pool else 0
        real = self.batch_size - generated
        slots = torch.arange(part, self.batch_size, self.world_size * self.accumulate)
        rows = self._shuffle[epoch][(update * real + slots[slots < real]) % len(self.split)]

        generator = seeded_generator(self.seed, "augment", epoch, update, part)
        store, labels = self.split.images, self.split.labels[rows]
        if self.augmentation.resized_crop and isinstance(store, ImageFiles):
            originals = store.originals(self.split.store_rows(rows))
            images = self.augmentation.crop_files(
                originals, self.size, self.short_side, generator, self.interpolation
            )
        else:
            images = self.split.take(rows)
        if self.pool and generated:
            drawn = torch.randint(
                len(self.pool),
                (generated,),
                generator=seeded_generator(self.seed, "generated", epoch, update),
            )
            more_images, more_labels = self.pool.take(drawn[slots[slots >= real] - real])
            images, labels = (
                torch.cat([images, more_images.to(images.device, non_blocking=True)]),
                torch.cat([labels, more_labels]),
            )
        return self.augmentation(images, generator), labels


@dataclass(kw_only=True)
class EvalBatches:
    """The evaluation batches of one process. Over all processes, they hold every image exactly once.

    Every process gets the same number of batches, so its last one can be empty.
    """

    split: Split
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return math.ceil(len(self.split) / (self.batch_size * self.world_size))

    def make(self, epoch: int, index: int) -> Batch:
        start = index * self.batch_size * self.world_size
        rows = torch.arange(start, min(start + self.batch_size * self.world_size, len(self.split)))
        rows = rows[self.rank :: self.world_size]
        return self.split[rows], self.split.labels[rows]


@dataclass
class _Epoch:
    batches: Batches
    epoch: int

    def __getitem__(self, index: int) -> Batch | InputError:
        try:
            return self.batches.make(self.epoch, index)
        except InputError as error:  # Raised in a worker, its message would be buried in a traceback.
            return error


@dataclass
class Loader:
    """An iterable over `batches` that can resume in the middle of an epoch.

    `position()` returns the epoch and the index of the batch to start from.
    """

    batches: Batches
    workers: int = 0
    position: Callable[[], tuple[int, int]] = lambda: (0, 0)
    pin_memory: bool = False

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        # Lightning asks for an iterator before it restores its counters; a generator waits.
        epoch, start = self.position()
        source: Any = _Epoch(self.batches, epoch)
        indices = range(start, len(self))
        batches = (source[index] for index in indices)
        # The loader's own generator keeps it from drawing on the global one.
        options: dict[str, Any] = {
            "sampler": indices,
            "num_workers": self.workers,
            "generator": torch.Generator(),
            "worker_init_fn": leave_stopping_to_parent,
            "pin_memory": self.pin_memory,
            # Named outright, since DDP's and joblib's processes would hand their own start method on.
            "multiprocessing_context": "fork" if sys.platform == "linux" else "spawn",
        }
        for batch in DataLoader(source, batch_size=None, **options) if self.workers else batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that this loader can resume. The loop's counters are all the state there is."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
