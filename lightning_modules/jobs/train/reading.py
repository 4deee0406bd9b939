"""A run's data, which one process reads for all."""

from dataclasses import dataclass
from pathlib import Path

from lightning_modules.data import ImageData
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.file_list import FileList, as_begun
from lightning_modules.runtime.processes import Placement, from_first
from ra_blocks.core.errors import ResumableError, UnreadableImageError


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

    def save_files(self, path: Path) -> None:
        if self.files:
            self.files.save(path, self.data.skipped)


def _read(config: TrainConfig, saved: Path | None) -> RunData:
    config.data.pool()  # A wrong path should not have to wait for a long read.
    splits, files, gone = as_begun(config.data.read(), saved)
    if files and gone and files.shape != tuple(splits.test.image_shape):
        begun = config.data.with_defaults(channels=files.shape[0], size=list(files.shape[1:]))
        splits, files, gone = as_begun(begun.read(), saved)
    data = config.data.build(config.seed, splits, gone)
    lacks_files = files and files.is_saved and data.skipped and files.holds_but_for(data.skipped)
    return RunData(data, files, bool(lacks_files))


def read_data(config: TrainConfig, saved: Path | None, placement: Placement) -> RunData:
    """`saved` is where the work that the run goes on from would have its list of files."""
    own: list[RunData] = []

    def for_all() -> RunData | None:
        own.append(_read(config, saved))
        return own[0] if own[0].files else None

    try:
        shared = from_first(placement, for_all)
    except UnreadableImageError as error:
        if saved is None or not saved.is_file():
            raise
        raise ResumableError(
            f"{error} Or set data.skip_unreadable=true. The run has begun, so if you restore the file, "
            "it must be the original image."
        ) from None
    return own[0] if own else shared or _read(config, saved)
