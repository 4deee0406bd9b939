"""The `data` group, and the list of image files that keeps a run's splits the same when files go missing."""

import dataclasses
import gzip
import inspect
import json
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Phase, Split, Splits
from lightning_modules.data.cifar import read_cifar10_1
from lightning_modules.data.image_files import ImageFiles, paths_of
from lightning_modules.jobs.sections import Values, call, instantiate, locate, named_targets
from lightning_modules.runtime.processes import Placement, from_first
from ra_blocks.core.arguments import check_list, check_mapping
from ra_blocks.core.errors import (
    InputError,
    MissingFileError,
    ResumableError,
    UnreadableImageError,
    file_errors,
)
from ra_blocks.core.files import atomic_write, check_format, unreadable
from ra_blocks.core.folders import FORMAT_VERSION
from ra_blocks.evaluation.schema import DataRecord

_AUGMENTATION_KEYS = {field.name for field in dataclasses.fields(Augmentation)}
_BATCHING_KEYS = {
    "batch_size",
    "workers",
    "drop_last",
    "val_size",
    "train_size",
    "split_seed",
    "generated_share",
    "short_side",
    "cache",
    "skip_unreadable",
}
"""These go to `ImageData` as they are."""
_SHARED_KEYS = _AUGMENTATION_KEYS | _BATCHING_KEYS | {"cifar10_1", "generated", "phases"}
"""Those of conf/shared/data.yaml. All others are the reader's."""

MOST_GONE = 0.01
"""Up to this share of the files, or ten of them, may go. With more, it is other data."""


@dataclass(frozen=True)
class DataConfig:
    """The group's keys. The reader, `Augmentation` and `ImageData` each check those that they take."""

    options: Values

    @classmethod
    def parse(cls, section: object) -> Self:
        config = cls(check_mapping("data", section))
        locate("data", config.options)
        return config

    @property
    def reader(self) -> Any:
        return locate("data", self.options)

    @property
    def name(self) -> str:
        """A name without paths, fit for a model card."""
        name = self.options["_target_"].rpartition(".")[2].removeprefix("read_")
        root = self.options.get("root")
        return f"{name} {Path(str(root)).absolute().name}" if name in ("folder", "image_list") else name

    def record(self, split: Split, classes: list[str]) -> DataRecord:
        return {"name": self.name, "origin": split.origin, "classes": classes}

    def with_options(self, **options: object) -> Self:
        return type(self)(self.options | options)

    def with_defaults(self, **options: object) -> Self:
        """With those of `options` that the config has and leaves at null."""
        return self.with_options(**{k: v for k, v in options.items() if self.options.get(k, 0) is None})

    def reader_options(self) -> Values:
        """The reader's own keys, and the shared ones that it asks for by name."""
        withheld = {"_target_", *_SHARED_KEYS} - inspect.signature(self.reader).parameters.keys()
        return {key: value for key, value in self.options.items() if key not in withheld}

    def read(self, *, test_only: bool = False) -> Splits:
        """`test_only` lets a reader that takes it leave the other splits out.

        No `_target_` among the reader's options is built, since `ra eval` takes those from a run's folder.
        """
        reader, options = self.reader, self.reader_options()
        if test_only and "test_only" in inspect.signature(reader).parameters:
            options["test_only"] = True
        if options.get("root", "") is None:
            raise MissingFileError("data.root is not set. Add data.root=DIR.")
        if not isinstance(splits := call(reader, "data", options), Splits):
            raise InputError(f"{self.options['_target_']} must return Splits, not a {type(splits).__name__}.")
        if (cifar10_1 := self.options.get("cifar10_1")) is None or test_only:
            return splits
        if len(splits.classes) != 10:
            raise InputError(
                f"CIFAR-10.1 cannot validate {len(splits.classes)} classes. Set data.cifar10_1=null."
            )
        val = read_cifar10_1(str(cifar10_1), download=options.get("download", False))
        return dataclasses.replace(splits, val=val)

    def pool(self) -> GeneratedPool | None:
        return None if (files := self.options.get("generated")) is None else GeneratedPool(files)

    def augmentation(self) -> Augmentation:
        settings = {key: value for key, value in self.options.items() if key in _AUGMENTATION_KEYS}
        targets = named_targets("data.transforms", settings.get("transforms"))
        settings["transforms"] = [instantiate(key, section) for key, section in targets.items()]
        return _ConfiguredAugmentation(**settings, config=self)

    def build(self, seed: int, splits: Splits | None = None, without: Collection[str] = ()) -> ImageData:
        """Over `splits`, or else over what the reader gives."""
        phases = check_list("data.phases", self.options.get("phases") or ())
        return ImageData(
            augmentation=self.augmentation(),
            phases=[call(Phase, "data.phases", phase) for phase in phases],
            generated=self.pool(),
            splits=splits or self.read(),
            seed=seed,
            without=without,
            **{key: value for key, value in self.options.items() if key in _BATCHING_KEYS},
        )


@dataclass(frozen=True, kw_only=True)
class _ConfiguredAugmentation(Augmentation):
    """Another process builds it anew from its config, since a transform with a lambda cannot be sent."""

    config: DataConfig

    def __reduce__(self) -> tuple[Any, ...]:
        return DataConfig.augmentation, (self.config,)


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


@dataclass(frozen=True)
class RunData:
    """The data module, and what is known of its files.

    Attributes:
        files: Set where all images are files. Only then is it sent to other processes, since a store of the
            user's own may hold an open file.
        lacks_files: Whether it is the data that the run began with, less some files.
    """

    module: ImageData
    files: FileList | None = None
    lacks_files: bool = False

    def save_files(self, path: Path) -> None:
        if self.files:
            self.files.save(path, self.module.skipped)


def _read(config: DataConfig, seed: int, saved: Path | None) -> RunData:
    config.pool()  # A wrong path or setting should not have to wait for a long read.
    config.augmentation()
    splits, files, gone = as_begun(config.read(), saved)
    if files and gone and files.shape != tuple(splits.test.image_shape):
        begun = config.with_defaults(channels=files.shape[0], size=list(files.shape[1:]))
        splits, files, gone = as_begun(begun.read(), saved)
    data = config.build(seed, splits, gone)
    lacks_files = files and files.is_saved and data.skipped and files.holds_but_for(data.skipped)
    return RunData(data, files, bool(lacks_files))


def read_data(
    config: DataConfig, seed: int, saved: Path | None, placement: Placement, init_from: str | None = None
) -> RunData:
    """The first process reads for all. `saved` is where earlier work would have its list of files."""
    own: list[RunData] = []

    def for_all() -> RunData | None:
        own.append(_read(config, seed, saved))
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
    return own[0] if own else shared or _read(config, seed, saved)
