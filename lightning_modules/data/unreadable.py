"""Going on without image files that are gone or cannot be decoded."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.splits import Split
from ra_blocks.core.errors import UnreadableImageError

MOST_IN_A_ROW = 100
"""With more unreadable files than this side by side, it is the disk that has failed."""

_AT_ONCE = 512

Failures = dict[str, str]
"""The error of each file, by its path."""


def paths_of(split: Split, indices: Tensor | None = None) -> list[str]:
    """The files at `indices`, or all, of a split whose images are files."""
    assert isinstance(split.images, ImageFiles)
    return split.images.paths(split.store_rows(torch.arange(len(split)) if indices is None else indices))


def _is_among(split: Split, indices: Tensor, files: Collection[str]) -> Tensor:
    return torch.tensor([path in files for path in paths_of(split, indices)], dtype=torch.bool)


def read_with_stand_ins(
    split: Split, indices: Tensor, read: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Failures]:
    """`read` of `indices`, where the split's next image stands in for one that cannot be read.

    Returns the images, the indices that were read, and the files that were passed over.
    """
    failures: Failures = {}
    for _ in range(min(MOST_IN_A_ROW, len(split))):
        try:
            return read(indices), indices, failures
        except UnreadableImageError as error:
            if not isinstance(split.images, ImageFiles):
                raise
            failures |= error.files
            indices = (indices + _is_among(split, indices, failures)) % len(split)
    raise UnreadableImageError(failures)


def read_the_rest(split: Split, indices: Tensor) -> tuple[Tensor, Tensor, Failures]:
    """Like `read_with_stand_ins`, but it leaves such images out. In scoring, a stand-in would count twice."""
    try:
        return split.take(indices), indices, {}
    except UnreadableImageError as error:
        if not isinstance(split.images, ImageFiles):
            raise
        indices = indices[~_is_among(split, indices, error.files)]
        return split.take(indices), indices, error.files


@dataclass
class Sieve:
    """Takes files out of splits, and remembers which.

    Attributes:
        files: Those that are taken out, at first only the ones known to be gone.
        skips: Whether to look for unreadable ones too.
    """

    files: set[str] = field(default_factory=set)
    skips: bool = False

    def among(self, split: Split) -> list[str]:
        return sorted(self.files.intersection(paths_of(split)))

    def for_scoring(self, split: Split) -> Split:
        """The split without those files, in memory if it fits."""
        if not isinstance(split.images, ImageFiles) or not (self.files or self.skips):
            return split.in_memory()
        indices = torch.arange(len(split))
        if self.skips:
            for part in indices.split(_AT_ONCE):
                self.files |= read_the_rest(split, part)[2].keys()
        return split.subset(indices[~_is_among(split, indices, self.files)], split.origin).in_memory()

    def for_training(self, split: Split, *, is_streamed: bool) -> Split:
        """The split with stand-ins for those files, so that the other images keep their places in a run."""
        if isinstance(split.images, ImageFiles) and (self.files or self.skips):
            indices = torch.arange(len(split))
            if self.skips:  # Only the files that are read before training starts. The loader finds the rest.
                read_early = split.sampled() if is_streamed or not split.fits_in_memory else indices
                for part in read_early.split(_AT_ONCE):
                    self.files |= read_with_stand_ins(split, part, split.take)[2].keys()
            kept = indices[~_is_among(split, indices, self.files)]
            if len(kept):
                split = split.subset(kept[torch.searchsorted(kept, indices) % len(kept)], split.origin)
        return split if is_streamed else split.in_memory()
