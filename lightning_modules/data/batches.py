"""Batches as pure functions of (seed, epoch, index, rank), so that a resumed run sees the same ones."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_modules.data.augmentation import Augmentation, resized_crops
from lightning_modules.data.generated import GeneratedPool
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.read_ahead import ReadAhead
from lightning_modules.data.shrinking import Shrinking
from lightning_modules.data.splits import Split
from lightning_modules.data.unreadable import Failures, read_the_rest, read_with_stand_ins
from ra_blocks.core.devices import sent_to
from ra_blocks.core.seeds import seeded_generator

Batch = tuple[Tensor, ...]
"""Images and labels, and then the images' indices for a method that asks for them."""


class Read(NamedTuple):
    """uint8 images with their labels and rows in the split, and the files that could not be read for them."""

    images: Tensor
    labels: Tensor
    rows: Tensor
    failures: Failures


class Batches(ABC):
    """The batches of a split. Each is made in two parts: a worker reads it, and the device finishes it."""

    split: Split

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, epoch: int, index: int) -> Read:
        """A worker's part of making a batch."""

    def finish(self, read: Read, epoch: int, index: int) -> Batch:
        """The device's part, which gives float pixels."""
        return read.images.float().div_(255), read.labels


@dataclass(kw_only=True)
class TrainBatches(Batches):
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
    shrinking: Shrinking = field(default_factory=Shrinking)
    drop_last: bool = False
    pool: GeneratedPool | None = None
    generated_share: float = 0.0
    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    classes: int = -1
    with_indices: bool = False
    _shuffle: dict[int, Tensor] = field(default_factory=dict, repr=False)
    _generated: ReadAhead | None = field(default=None, repr=False)

    def __len__(self) -> int:
        updates = len(self.split) / self.batch_size
        return (max(math.floor(updates), 1) if self.drop_last else math.ceil(updates)) * self.accumulate

    def _update_and_part(self, index: int) -> tuple[int, int]:
        update, piece = divmod(index, self.accumulate)
        return update, piece * self.world_size + self.rank

    def read(self, epoch: int, index: int) -> Read:
        if epoch not in self._shuffle:
            generator = seeded_generator(self.seed, "order", epoch)
            self._shuffle = {epoch: torch.randperm(len(self.split), generator=generator)}
        update, part = self._update_and_part(index)
        generated = math.floor(self.generated_share * self.batch_size + 1e-9) if self.pool else 0
        real = self.batch_size - generated
        slots = torch.arange(part, self.batch_size, self.world_size * self.accumulate)
        rows = self._shuffle[epoch][(update * real + slots[slots < real]) % len(self.split)]

        def take(rows: Tensor) -> Tensor:
            if not (self.augmentation.resized_crop and isinstance(store := self.split.images, ImageFiles)):
                return self.split.take(rows)
            generator = seeded_generator(self.seed, "crop", epoch, update, part)
            crop = resized_crops(len(rows), self.size, generator)
            return store.cropped(self.split.store_rows(rows), self.shrinking, crop)

        images, rows, failures = read_with_stand_ins(self.split, rows, take)
        labels = self.split.labels[rows]
        if self.pool and generated:
            self._generated = self._generated or ReadAhead(self.pool, generated, self.seed)
            drawn = self._generated.batch(epoch * (len(self) // self.accumulate) + update)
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
    """

    split: Split
    batch_size: int
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return math.ceil(len(self.split) / (self.batch_size * self.world_size))

    def read(self, epoch: int, index: int) -> Read:
        start = index * self.batch_size * self.world_size
        rows = torch.arange(start, min(start + self.batch_size * self.world_size, len(self.split)))
        images, rows, failures = read_the_rest(self.split, rows[self.rank :: self.world_size])
        return Read(images, self.split.labels[rows], rows, failures)
