"""A run's data, which one process reads for all."""

from dataclasses import dataclass

from lightning_modules.data import ImageData
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.file_list import FileList, as_begun
from lightning_modules.runtime.peers import from_first
from lightning_modules.runtime.placement import Placement
from ra_blocks.records.folders import RunFolder


@dataclass(frozen=True)
class RunData:
    """The data module, and what is known of its files.

    Attributes:
        files: Set where all images are files. Only then is it sent to other processes, since a store of the
            user's own may hold an open file.
        lacks_files: Whether it is the data that the run began with, less some files.
    """

    data: ImageData
    files: FileList | None = None
    lacks_files: bool = False


def _read(config: TrainConfig, earlier: RunFolder | None) -> RunData:
    config.data.pool()  # A wrong path should not have to wait for a long read.
    splits, files, gone = as_begun(config.data.read(), earlier.files if earlier else None)
    data = config.data.build(config.seed, splits, gone)
    lacks_files = files and files.is_saved and data.skipped and files.holds_but_for(data.skipped)
    return RunData(data, files, bool(lacks_files))


def read_data(config: TrainConfig, earlier: RunFolder | None, placement: Placement) -> RunData:
    """`earlier` has the work that the run goes on from."""
    own: list[RunData] = []

    def for_all() -> RunData | None:
        own.append(_read(config, earlier))
        return own[0] if own[0].files else None

    shared = from_first(placement, for_all)
    return own[0] if own else shared or _read(config, earlier)
