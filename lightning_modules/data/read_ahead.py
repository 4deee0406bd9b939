"""Drawing generated images in long reads, before the batches that need them."""

import math
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from lightning_modules.data.generated import GeneratedPool
from ra_blocks.core.seeds import seeded_generator

UPDATES = 64
"""The updates in a window, whose images are read together and then shuffled."""
BLOCKS = 256
"""The runs of neighbouring images in a window. Each starts in its own part of the pool, so that a pool that
is sorted by class still gives balanced batches."""


class ReadAhead:
    """The generated images of each update. Every image is as likely as any other, and the seed decides."""

    def __init__(self, pool: GeneratedPool, per_update: int, seed: int) -> None:
        self.pool, self.per_update, self.seed = pool, per_update, seed
        self._windows: dict[int, Future[tuple[Tensor, Tensor]]] = {}

    def rows(self, window: int) -> Tensor:
        generator, count = seeded_generator(self.seed, "generated", window), UPDATES * self.per_update
        offsets = torch.rand(BLOCKS, generator=generator, dtype=torch.float64)
        places = (torch.arange(BLOCKS) + offsets) / BLOCKS
        runs = (places * len(self.pool)).long()[:, None] + torch.arange(math.ceil(count / BLOCKS))
        # The rows that are too many come off the ends of runs, since a gap would cost a read.
        rows = runs[torch.randperm(BLOCKS, generator=generator)].T.flatten()[:count]
        return rows[torch.randperm(count, generator=generator)] % len(self.pool)

    def _begin(self, window: int) -> Future[tuple[Tensor, Tensor]]:
        reader = ThreadPoolExecutor(1)
        reading = reader.submit(self.pool.take, self.rows(window))
        reader.shutdown(wait=False)
        return reading

    def batch(self, update: int) -> tuple[Tensor, Tensor]:
        """uint8 images and their labels, for an update that is counted from the start of the run."""
        window, place = divmod(update, UPDATES)
        self._windows = {w: self._windows.get(w) or self._begin(w) for w in (window, window + 1)}
        images, labels = self._windows[window].result()
        part = slice(place * self.per_update, (place + 1) * self.per_update)
        return images[part], labels[part]
