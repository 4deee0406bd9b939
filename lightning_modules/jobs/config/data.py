"""The `data` group: a reader with its options, and the keys that every data set takes."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Phase, Split, Splits
from lightning_modules.data.cifar import read_cifar10_1
from lightning_modules.jobs.config.targets import Target, call, parse_targets
from ra_blocks.core.arguments import check_list
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.evaluation.schema import DataRecord


@dataclass(frozen=True, kw_only=True)
class _WithTransforms(Augmentation):
    """Another process builds the transforms for itself, since one with a lambda in it cannot be sent."""

    source: tuple[Augmentation, Sequence[Target]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_transforms, self.source


def _with_transforms(augmentation: Augmentation, targets: Sequence[Target]) -> Augmentation:
    settings: dict[str, Any] = vars(augmentation) | {
        "transforms": [target.build_nested() for target in targets]
    }
    return _WithTransforms(**settings, source=(augmentation, targets))


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """`ImageData` describes the fields. `reader` has all of the group's keys, and is given its own."""

    reader: Target
    augmentation: Augmentation
    transforms: Sequence[Target] = ()
    """These are built with the data, since a config holds plain data only."""
    batch_size: int
    workers: int | None
    drop_last: bool
    val_size: float | None
    train_size: int | None
    split_seed: int
    cifar10_1: str | None
    phases: Sequence[Mapping[str, Any]] | None
    generated: str | Sequence[str] | None
    generated_share: float
    short_side: int | None = None
    cache: str | None = None
    skip_unreadable: bool = False

    @classmethod
    def parse(cls, values: object) -> Self:
        reader = Target.parse("data", values)
        augmentation, shared = (
            {key: value for key, value in reader.options.items() if key in keys}
            for keys in (_AUGMENTATION_KEYS, _BATCHING_KEYS)
        )
        shared["transforms"] = parse_targets("data.transforms", augmentation.pop("transforms", None))
        return call(cls, "data", shared, reader=reader, augmentation=Augmentation(**augmentation))

    @property
    def name(self) -> str:
        """A name without paths, fit for a model card."""
        name = self.reader.name.rpartition(".")[2].removeprefix("read_")
        root = self.reader.options.get("root")
        return f"{name} {Path(str(root)).absolute().name}" if name in ("folder", "image_list") else name

    def record(self, split: Split, classes: list[str]) -> DataRecord:
        return {"name": self.name, "origin": split.origin, "classes": classes}

    def with_options(self, **options: object) -> Self:
        """The same data, with other options for its reader."""
        reader = dataclasses.replace(self.reader, options={**self.reader.options, **options})
        return dataclasses.replace(self, reader=reader)

    def reader_options(self) -> dict[str, Any]:
        """The reader's own keys, and the shared ones that it asks for by name."""
        asked = inspect.signature(self.reader.locate()).parameters.keys()
        withheld = (_AUGMENTATION_KEYS | _BATCHING_KEYS) - asked
        return {key: value for key, value in self.reader.options.items() if key not in withheld}

    def read(self, *, test_only: bool = False) -> Splits:
        """`test_only` lets a reader that takes it leave the other splits out."""
        reader, options = self.reader.locate(), self.reader_options()
        if test_only and "test_only" in inspect.signature(reader).parameters:
            options["test_only"] = True
        if options.get("root", "") is None:
            raise MissingFileError("data.root is not set. Add data.root=DIR.")
        if not isinstance(splits := call(reader, "data", options), Splits):
            raise InputError(f"{self.reader.name} must return Splits, not a {type(splits).__name__}.")
        if self.cifar10_1 is None or test_only:
            return splits
        if len(splits.classes) != 10:
            raise InputError(
                f"CIFAR-10.1 cannot validate {len(splits.classes)} classes. Set data.cifar10_1=null."
            )
        val = read_cifar10_1(str(self.cifar10_1), download=options.get("download", False))
        return dataclasses.replace(splits, val=val)

    def with_defaults(self, **options: object) -> Self:
        """With those of `options` that the reader's config has and leaves at null."""
        return self.with_options(
            **{k: v for k, v in options.items() if self.reader.options.get(k, 0) is None}
        )

    def pool(self) -> GeneratedPool | None:
        return None if self.generated is None else GeneratedPool(self.generated)

    def build(self, seed: int, splits: Splits | None = None, without: Collection[str] = ()) -> ImageData:
        """Over `splits`, or else over what the reader gives."""
        phases = [call(Phase, "data.phases", phase) for phase in check_list("data.phases", self.phases or ())]
        generated = self.pool()
        return ImageData(
            splits or self.read(),
            batch_size=self.batch_size,
            augmentation=_with_transforms(self.augmentation, self.transforms),
            seed=seed,
            val_size=self.val_size,
            train_size=self.train_size,
            split_seed=self.split_seed,
            drop_last=self.drop_last,
            generated=generated,
            generated_share=self.generated_share,
            phases=phases,
            workers=self.workers,
            short_side=self.short_side,
            cache=self.cache,
            skip_unreadable=self.skip_unreadable,
            without=without,
        )


_AUGMENTATION_KEYS = {field.name for field in dataclasses.fields(Augmentation)}
_BATCHING_KEYS = {field.name for field in dataclasses.fields(DataConfig)} - {"reader", "augmentation"}
