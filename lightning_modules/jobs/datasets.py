"""The `data` group, and the list of image files that keeps a run's splits the same when files go missing."""

import dataclasses
import functools
import gzip
import inspect
import json
import logging
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Phase, Split, Splits, read_folder
from lightning_modules.data.augmentation import allows_flips
from lightning_modules.data.cifar import read_cifar10_1
from lightning_modules.data.fingerprints import Seen
from lightning_modules.data.image_files import ImageFiles, paths_of
from lightning_modules.data.leaks import after, seen_in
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
from ra_blocks.core.folders import FORMAT_VERSION, RunFolder
from ra_blocks.evaluation.schema import DataRecord
from ra_blocks.models.loading import read_saved_model
from ra_blocks.records.reading import read_config

logger = logging.getLogger("ra_blocks")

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

_READ_AGAIN = {
    f"lightning_modules.data.read_{name}"
    for name in ("folder", "digits", "mnist", "svhn", "cifar10", "cifar100", "tiny_imagenet")
}
"""The readers whose data is read once more to learn what a run trained on. ImageNet would take hours."""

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

    def takes(self, key: str) -> bool:
        """Whether the reader has this parameter."""
        return key in inspect.signature(self.reader).parameters

    def by_position(self) -> Self:
        """With the splits that releases 0.1 and 0.2 made."""
        return self.with_options(by_position=True) if self.reader is read_folder else self

    def reader_options(self) -> Values:
        """The reader's own keys, and the shared ones that it asks for by name."""
        withheld = {"_target_", *_SHARED_KEYS} - inspect.signature(self.reader).parameters.keys()
        return {key: value for key, value in self.options.items() if key not in withheld}

    def read(self, *, test_only: bool = False) -> Splits:
        """`test_only` lets a reader that takes it leave the other splits out.

        No `_target_` among the reader's options is built, since `ra eval` takes those from a run's folder.
        """
        reader, options = self.reader, self.reader_options()
        if test_only and self.takes("test_only"):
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
        if settings.get("crop_padding") == "auto":  # Until the run's length is known.
            settings["crop_padding"] = 0
        settings["flip"] = settings.get("flip") or False
        settings["transforms"] = [instantiate(key, section) for key, section in targets.items()]
        return _ConfiguredAugmentation(**settings, config=self)

    def fit_crops(self, data: ImageData, epochs: float) -> None:
        """Settle `crop_padding=auto` for a run of so many `epochs` on `data`."""
        if self.options.get("crop_padding") == "auto":
            config = self.with_options(crop_padding=None if epochs > 3 else 0)
            data.augmentation = config._for_classes(data.classes).augmentation()

    def _for_classes(self, classes: list[str]) -> Self:
        """A class that we know nothing about may depend on which way a thing faces, or on where it is."""
        config = self.with_defaults(flip=allows_flips(classes))
        # Earlier releases cropped every folder.
        is_plain = self.reader is read_folder and not any(map(config.options.get, ("flip", "by_position")))
        return config.with_defaults(crop_padding=0) if is_plain else config

    def build(self, seed: int, splits: Splits | None = None, without: Collection[str] = ()) -> ImageData:
        """Over `splits`, or else over what the reader gives."""
        phases = check_list("data.phases", self.options.get("phases") or ())
        splits = splits or self.read()
        return ImageData(
            augmentation=self._for_classes(splits.classes).augmentation(),
            phases=[call(Phase, "data.phases", phase) for phase in phases],
            generated=self.pool(),
            splits=splits,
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
        bits: The same for the depth of 16-bit files.
        groups: Those of the training images.
        left_out: The files of a folder that are in no split, since they resemble those of another.
        seen: The fingerprints of a folder's images, for the run's later evaluations.
        skipped: The files that the run has begun or resumed without. It keeps to that if they are mended.
        is_saved: Whether it comes from a run's folder.
    """

    root: str
    files: dict[str, list[tuple[str, int]]]
    checksums: dict[str, int | None]
    shape: tuple[int, ...]
    bits: int | None = None
    groups: list[int] | None = None
    left_out: Collection[str] = ()
    seen: Seen | None = None
    skipped: Collection[str] = ()
    is_saved: bool = False

    @classmethod
    def of(cls, splits: Splits) -> Self | None:
        """`None` unless all images are files."""
        present = splits.present()
        stores = [split.images for split in present.values() if isinstance(split.images, ImageFiles)]
        if len(stores) < len(present):
            return None
        paths = {name: paths_of(split) for name, split in present.items()}
        used = {path for listed in paths.values() for path in listed}
        surveyed = (store for store in stores if store.fingerprints is not None)
        others = {path for store in surveyed for path in store.paths(torch.arange(store.shape[0]))} - used
        shared = os.path.commonprefix([*used, *others])  # noqa: RUF071
        root, files = shared[: shared.rfind(os.sep) + 1], {}
        checksums: dict[str, int | None] = {}
        for name, split in present.items():
            files[name] = list(zip((p[len(root) :] for p in paths[name]), split.labels.tolist(), strict=True))
            checksums |= {files[name][i][0]: _checksum(paths[name][i]) for i in split.sampled().tolist()}
        groups = None if splits.train is None or splits.train.groups is None else splits.train.groups.tolist()
        left_out = sorted(path[len(root) :] for path in others)
        return cls(root, files, checksums, splits.test.image_shape, stores[0].bits, groups, left_out)

    def save(self, path: Path, data: ImageData) -> None:
        content = {
            key: getattr(self, key) for key in ("files", "checksums", "shape", "bits", "groups", "left_out")
        }
        content["skipped"] = sorted(file.removeprefix(self.root) for file in data.skipped)
        content |= {"format_version": FORMAT_VERSION, "seen": data.seen and data.seen.to_text()}
        with atomic_write(path) as file:
            file.write(gzip.compress(json.dumps(content).encode(), compresslevel=3))

    @classmethod
    @file_errors()
    def load(cls, path: Path, root: str = "") -> Self:
        """The list in `path`, for files that now lie in `root`."""
        try:
            content = json.loads(gzip.decompress(path.read_bytes()))
        except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
            raise unreadable(path, "a list of files", error, "Remove it.") from None
        check_format(path, content, FORMAT_VERSION)
        files = {name: [(file, label) for file, label in listed] for name, listed in content["files"].items()}
        rest = {key: content[key] for key in ("bits", "groups", "left_out", "skipped") if key in content}
        seen = Seen.from_text(content["seen"]) if content.get("seen") else None
        return cls(
            root, files, content["checksums"], tuple(content["shape"]), **rest, seen=seen, is_saved=True
        )

    def gone_from(self, now: "FileList") -> set[str] | None:
        """The paths that `now` lacks. It is `None` if they are many, or if more sets the two apart."""
        before, after = (
            dict(entry for listed in each.files.values() for entry in listed) for each in (self, now)
        )
        new = {file for file, label in after.items() if before.get(file) != label}.difference(self.left_out)
        gone = before.keys() - after.keys() - set(now.left_out)
        is_few = len(gone) <= max(MOST_GONE * len(before), 10)
        is_same = not new and self.files.keys() == now.files.keys()
        return {self.root + file for file in gone} if is_few and is_same else None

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
            images = split.images.with_paths([self.root + file for file in files], self.bits)
            groups = torch.tensor(self.groups) if name == "train" and self.groups else None
            restored[name] = Split(images, torch.tensor(labels), split.origin, groups=groups)
        return dataclasses.replace(splits, **restored)  # type: ignore[arg-type]


def as_begun(splits: Splits, saved: Path | None) -> tuple[Splits, FileList | None, set[str]]:
    """The splits that the run with the list `saved` began with, their list, and the files that are gone."""
    now = FileList.of(splits)
    if now is not None and saved is not None and saved.is_file():
        begun = FileList.load(saved, now.root)
        if (gone := begun.gone_from(now)) is not None:
            return begun.splits_like(splits), begun, gone | {begun.root + file for file in begun.skipped}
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
            self.files.save(path, self.module)


def _read(config: DataConfig, seed: int, saved: Path | None, trained: Sequence[str] = ()) -> RunData:
    config.pool()  # A wrong path or setting should not have to wait for a long read.
    config.augmentation()
    splits, files, gone = as_begun(config.read(), saved)
    if files and gone and files.shape != tuple(splits.test.image_shape):
        begun = config.with_defaults(channels=files.shape[0], size=list(files.shape[1:]))
        splits, files, gone = as_begun(begun.read(), saved)
    earlier = []
    for source in trained if getattr(splits.test.images, "fingerprints", None) is not None else ():
        weights = read_saved_model(source, infer=False)
        if seen := seen_by(weights.header, RunFolder.of_checkpoint(weights.path)):
            splits = after(splits, seen, source)
            files = FileList.of(splits)
            earlier.append(seen)
        elif "epoch" in weights.header and weights.header.get("classes") == splits.classes:
            logger.warning(
                "Nothing says which images %s was trained on. If some of these test images were among them, "
                "the figures will be too high.",
                source,
            )
    data = config.build(seed, splits, gone)
    if files and files.is_saved:
        data.seen = files.seen
    elif data.seen:
        data.seen = functools.reduce(Seen.after, earlier, data.seen)
    lacks_files = files and files.is_saved and data.skipped and files.holds_but_for(data.skipped)
    return RunData(data, files, bool(lacks_files))


def seen_by(header: Mapping[str, Any], run: RunFolder | None) -> Seen | None:
    """The images behind a checkpoint with this `header`, which may lie in a `run`. `None` means not known.

    A run on a published set keeps no fingerprints, and nor did releases 0.1 and 0.2. Its data is read again,
    and must still have the run's checksums.
    """
    if "seen" in header:
        listed = FileList.load(run.files).seen if run and run.files.is_file() else None
        return listed or Seen.from_header(check_mapping("The checkpoint's entry `seen`", header["seen"]))
    record = read_config(run.config) if run else {}
    if run is None or (options := record.get("data", {})).get("_target_") not in _READ_AGAIN:
        return None
    # Code that a file names is never run.
    unneeded = dict.fromkeys(("transforms", "generated", "cache")) | {"download": False}
    config = DataConfig(options | {key: value for key, value in unneeded.items() if key in options})
    try:
        data = _read(config.by_position(), 0, run.files)
    except InputError:
        return None
    now, then = data.module.fingerprints(), record.get("found", {}).get("data", {})
    is_same = data.lacks_files or all(now[name] == then.get(name) for name in ("train", "val"))
    return seen_in(data.module.sources) if is_same else None


def read_data(
    config: DataConfig,
    seed: int,
    saved: Path | None,
    placement: Placement,
    trained: Sequence[str] = (),
) -> RunData:
    """The first process reads for all.

    Args:
        saved: Where earlier work would have its list of files.
        trained: The initial weights and a teacher's. The images of a folder that they saw are not scored.
    """
    own: list[RunData] = []

    def for_all() -> RunData | None:
        own.append(_read(config, seed, saved, trained))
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
    return own[0] if own else shared or _read(config, seed, saved, trained)
