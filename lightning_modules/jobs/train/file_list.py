"""The image files that a run began with. Without the list, removing one would deal the splits anew."""

import dataclasses
import gzip
import json
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from lightning_modules.data import Split, Splits
from lightning_modules.data.image_files import ImageFiles, paths_of
from ra_blocks.core.errors import file_errors
from ra_blocks.core.files import atomic_write, check_format, unreadable
from ra_blocks.core.folders import FORMAT_VERSION

MOST_GONE = 0.01
"""Up to this share of the files, or ten of them, may go. With more, it is other data."""


def _paths(splits: Splits) -> dict[str, list[str]] | None:
    paths = {}
    for name, split in splits.present().items():
        if not isinstance(split.images, ImageFiles):
            return None
        paths[name] = paths_of(split)
    return paths


def _checksum(path: str) -> int | None:
    try:
        return zlib.crc32(Path(path).read_bytes())
    except OSError:
        return None


@dataclass(frozen=True)
class FileList:
    """Paths are kept without `root`, the folder that they share, so that the data can move.

    Attributes:
        files: The label of each file in each split, in order.
        checksums: Those of a few files.
        shape: That of an image, which a reader may have chosen by the files that it found.
        skipped: The files that the run has begun or resumed without. It keeps to that if they are mended.
        is_saved: Whether it comes from a run's folder.
    """

    root: str
    files: dict[str, list[tuple[str, int]]]
    checksums: dict[str, int | None]
    shape: tuple[int, ...]
    skipped: tuple[str, ...] = ()
    is_saved: bool = False

    @classmethod
    def of(cls, splits: Splits) -> Self | None:
        """`None` unless all images are files."""
        if (paths := _paths(splits)) is None:
            return None
        shared = os.path.commonprefix([path for listed in paths.values() for path in listed])  # noqa: RUF071
        root, files = shared[: shared.rfind(os.sep) + 1], {}
        checksums: dict[str, int | None] = {}
        for name, split in splits.present().items():
            files[name] = list(zip((p[len(root) :] for p in paths[name]), split.labels.tolist(), strict=True))
            checksums |= {files[name][i][0]: _checksum(paths[name][i]) for i in split.sampled().tolist()}
        return cls(root, files, checksums, tuple(splits.test.image_shape))

    def save(self, path: Path, skipped: Collection[str]) -> None:
        content = {"format_version": FORMAT_VERSION, "files": self.files, "checksums": self.checksums}
        content |= {"shape": self.shape, "skipped": sorted(file.removeprefix(self.root) for file in skipped)}
        with atomic_write(path) as file:
            file.write(gzip.compress(json.dumps(content).encode(), compresslevel=3))

    @file_errors()
    def as_saved_in(self, path: Path) -> Self:
        """The list in `path`, for files that now lie where these do."""
        try:
            content = json.loads(gzip.decompress(path.read_bytes()))
        except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
            raise unreadable(path, "a list of files", error, "Remove it.") from None
        check_format(path, content, FORMAT_VERSION)
        files = {name: [(file, label) for file, label in listed] for name, listed in content["files"].items()}
        shape, skipped = tuple(content["shape"]), tuple(content["skipped"])
        return type(self)(self.root, files, content["checksums"], shape, skipped, is_saved=True)

    def gone_from(self, now: "FileList") -> set[str]:
        """The paths that `now` lacks, if that is all that sets the two apart, and they are few."""
        before, after = (
            {entry for listed in each.files.values() for entry in listed} for each in (self, now)
        )
        is_few = len(before - after) <= max(MOST_GONE * len(before), 10)
        is_same = after <= before and self.files.keys() == now.files.keys()
        return {self.root + file for file, _ in before - after} if is_few and is_same else set()

    def holds_but_for(self, skipped: Collection[str]) -> bool:
        """Whether the files with a checksum are as they were."""
        paths = {self.root + file: checksum for file, checksum in self.checksums.items()}
        return all(path in skipped or _checksum(path) == checksum for path, checksum in paths.items())

    def splits_like(self, splits: Splits) -> Splits:
        """`splits`, with the files of this list."""
        restored = {}
        for name, split in splits.present().items():
            assert isinstance(split.images, ImageFiles)
            files, labels = zip(*self.files[name], strict=True)
            images = split.images.with_paths([self.root + file for file in files])
            restored[name] = Split(images, torch.tensor(labels), split.origin)
        return dataclasses.replace(splits, **restored)  # type: ignore[arg-type]


def as_begun(splits: Splits, saved: Path | None) -> tuple[Splits, FileList | None, set[str]]:
    """The splits that the run with the list `saved` began with, their list, and the files that are gone."""
    now = FileList.of(splits)
    if now is not None and saved is not None and saved.is_file():
        begun = now.as_saved_in(saved)
        skipped = {begun.root + file for file in begun.skipped}
        if gone := begun.gone_from(now):
            return begun.splits_like(splits), begun, gone | skipped
        if begun.files == now.files:
            return splits, begun, skipped
    return splits, now, set()
