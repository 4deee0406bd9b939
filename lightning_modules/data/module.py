"""The LightningDataModule over any `Splits`."""

import logging
import math
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import LightningDataModule
from torch import Tensor

from lightning_modules.data.augmentation import Augmentation, check_augmentation
from lightning_modules.data.fingerprints import Seen
from lightning_modules.data.generated import GeneratedPool, PoolSampler
from lightning_modules.data.image_files import INTERPOLATIONS, Failures, ImageFiles, Shrinking, SkippedFiles
from lightning_modules.data.leaks import seen_in
from lightning_modules.data.loader import Batches, EvalBatches, Loader, TrainBatches, refuse
from lightning_modules.data.splits import Split, Splits, check_path, missing_class_notes
from lightning_modules.runtime.processes import allotted_cores
from ra_blocks.core.arguments import check_bool, check_choice, check_int, check_list, check_number, check_size
from ra_blocks.core.errors import InputError
from ra_blocks.core.limits import MAX_IMAGE_SIDE
from ra_blocks.core.seeds import stratified_sample


@dataclass(frozen=True, kw_only=True)
class Phase:
    """An early part of training that has its own crop size and batch size, for progressive resizing.

    Pass a list of them to `ImageData`. After the last phase, training uses the image size of the data and the
    batch size of the `ImageData`.

    Attributes:
        until: The fraction of the epochs after which the phase ends, from 0 to 1. It is rounded to a whole
            epoch.
        size: The side of the random resized crops, in pixels.
        batch_size: The number of images in each update, over all devices and accumulation steps.
        short_side: The length to resize each image's short side to before the crop. `None` crops from the
            image at its original size.
        interpolation: How to do that: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.

    Examples:
        >>> from lightning_modules.data import Phase
        >>> phases = [
        ...     Phase(until=0.4, size=128, batch_size=512, short_side=160),
        ...     Phase(until=0.8, size=224, batch_size=224, short_side=352),
        ... ]
        >>> [(phase.size, round(phase.until * 15)) for phase in phases]  # When each ends, of 15 epochs.
        [(128, 6), (224, 12)]
    """

    until: float
    size: int
    batch_size: int
    short_side: int | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        check_number("A phase's until", self.until, 0, 1)
        check_int("A phase's batch_size", self.batch_size)
        check_size("A phase's size", self.size)
        check_choice("A phase's interpolation", self.interpolation, INTERPOLATIONS)
        if self.short_side:
            check_int("A phase's short_side", self.short_side, 1, 2 * MAX_IMAGE_SIDE)


logger = logging.getLogger("ra_blocks")

MOST_WORKERS = 32


def _check_type(name: str, value: object, expected: type, example: str) -> None:
    if not isinstance(value, expected):
        raise InputError(f"{name} must be {example}, not the {type(value).__name__} {reprlib.repr(value)}.")


class _Process(NamedTuple):
    """What batches depend on in a trainer. The defaults are for a data module that is used without one."""

    rank: int = 0
    world_size: int = 1
    accumulate: int = 1
    device: torch.device = torch.device("cpu")
    devices_on_node: int | None = None


class ImageData(LightningDataModule):
    """A LightningDataModule that serves training, validation and test batches from any `Splits`.

    A batch is a pair of float pixels (N, C, H, W) in [0, 1] and int64 labels (N,). Each training batch
    depends only on the seed and its place in the run, so a resumed run sees the same batches. The data module
    divides the batches among the processes itself.

    Images of up to 128 px are decoded once and kept in memory, up to 4 GB for each split. Larger ones, and
    training images for resized crops, are read from disk for each batch.

    Args:
        splits: The data, such as `read_folder` returns. It must have training images.
        batch_size: The number of images in each update, over all devices and accumulation steps.
        augmentation: The random changes to each training image. `None` makes none.
        seed: The seed of the order, the augmentation and the choice of generated images.
        val_size: How many training images to hold out for validation if `splits` has no `val`: a count, or
            a fraction below 1. `None` means a tenth, up to 1,000.
        train_size: Train on only this many of the remaining images, in proportion to the classes.
        split_seed: The seed that chooses both subsets. It is separate from `seed`, so that runs with
            different seeds share their splits.
        drop_last: Whether to drop an epoch's incomplete last batch. Otherwise it is filled with images from
            the start of the epoch.
        generated: A pool of generated images to mix into each training batch. They do not lengthen the epoch.
        generated_share: The fraction of each batch that is drawn from that pool.
        phases: Early parts of training with their own crop and batch size. They need an augmentation with
            `resized_crop`, and `Trainer(max_epochs=N, reload_dataloaders_every_n_epochs=1)`.
        workers: The number of processes that prepare batches for each device. `None` means none for images
            in memory, and otherwise the cores that were allotted for each device, up to 32.
        short_side: Resize each file's short side to this before its resized crop. A phase has its own.
        cache: A folder in which to keep the files that `short_side` or a phase has resized, as JPEG files.
            It fills during the first epoch, and runs can share it.
        skip_unreadable: Go on without image files that cannot be decoded, and list them in `skipped`. In
            training, the next image takes such a file's place. The validation and test files are all
            decoded once at the start, to find theirs.
        without: The paths of image files to go on without in that way, such as ones that are gone.

    Raises:
        InputError: If a setting is invalid, or does not suit these images.

    Examples:
        >>> from lightning_modules.data import Augmentation, ImageData, read_digits
        >>> data = ImageData(read_digits(), batch_size=64, augmentation=Augmentation(crop_padding=1))
        >>> {name: len(split) for name, split in data.splits.items()}
        {'train': 1294, 'val': 143, 'test': 360}
        >>> images, labels = next(iter(data.train_dataloader()))
        >>> images.shape, labels.shape
        (torch.Size([64, 1, 8, 8]), torch.Size([64]))
    """

    def __init__(
        self,
        splits: Splits,
        *,
        batch_size: int = 128,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        val_size: float | None = None,
        train_size: int | None = None,
        split_seed: int = 0,
        drop_last: bool = False,
        generated: GeneratedPool | None = None,
        generated_share: float = 0.7,
        phases: Sequence[Phase] = (),
        workers: int | None = None,
        short_side: int | None = None,
        cache: str | Path | None = None,
        skip_unreadable: bool = False,
        without: Collection[str] = (),
    ) -> None:
        super().__init__()
        _check_type("splits", splits, Splits, "a Splits, such as read_folder(DIR) returns")
        if augmentation is not None:
            _check_type("augmentation", augmentation, Augmentation, "an Augmentation(...)")
        if generated is not None:
            _check_type("generated", generated, GeneratedPool, "a GeneratedPool(PATH)")
        for phase in check_list("data.phases", phases):
            _check_type("Each of data.phases", phase, Phase, "a Phase(until=..., size=..., batch_size=...)")
        self.batch_size = check_int("data.batch_size", batch_size)
        self.augmentation = augmentation or Augmentation()
        self.seed, self.drop_last = seed, check_bool("data.drop_last", drop_last)
        self.generated = generated
        self.generated_share = check_number("data.generated_share", generated_share, 0, 1)
        self.phases = sorted(phases, key=lambda phase: phase.until)
        self.workers = None if workers is None else check_int("data.workers", workers, 0)
        self.short_side = short_side and check_int("data.short_side", short_side, 1, 2 * MAX_IMAGE_SIDE)
        self.cache = None if cache is None else check_path("data.cache", cache)
        if self.short_side and not self.augmentation.resized_crop:
            raise InputError(
                "data.short_side comes before a resized crop, so it needs data.resized_crop=true."
            )
        if self.cache and not (self.short_side or any(phase.short_side for phase in self.phases)):
            raise InputError("data.cache keeps resized files. Set their size, as in data.short_side=256.")

        splits = splits.with_validation(val_size, split_seed)
        train, val = splits.present()["train"], splits.present()["val"]
        if train_size is not None:
            chosen = stratified_sample(
                train.labels, check_int("data.train_size", train_size, 1, len(train)), split_seed
            )
            train = train.subset(chosen, f"a sample of {train.origin}")
        if self.augmentation.resized_crop and (generated or not isinstance(train.images, ImageFiles)):
            raise InputError("data.resized_crop needs image files, and no generated images.")
        if self.phases and not self.augmentation.resized_crop:
            raise InputError("data.phases change the crop's size, so they need data.resized_crop=true.")
        check_augmentation(self.augmentation, train.image_shape)

        self.classes = splits.classes
        self.notes = (
            *splits.notes,
            *missing_class_notes({"train": train, "test": splits.test}, self.classes),
        )
        self.sources = {"train": train, "val": val, "test": splits.test}
        """The splits as they were read, before any file was decoded or skipped."""
        is_surveyed = isinstance(train.images, ImageFiles) and train.images.fingerprints is not None
        self.seen: Seen | None = seen_in(self.sources) if is_surveyed else None
        self._skipped = SkippedFiles(set(without), check_bool("data.skip_unreadable", skip_unreadable))
        self.train_split = self._skipped.for_training(train, is_streamed=self.augmentation.resized_crop)
        self.val_split, self.test_split = map(self._skipped.for_scoring, (val, splits.test))
        self._pool_checksum = generated.check(train.image_shape, len(self.classes)) if generated else None

        self.on_unreadable: Callable[[Failures], None] = refuse
        """Called with the files that a batch was made without, unless `skip_unreadable` is set."""
        self._loaders: dict[str, Loader] = {}
        self._on_gpu: Split | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts workers of its own."""
        return vars(self) | {"_loaders": {}, "_on_gpu": None}

    @property
    def splits(self) -> dict[str, Split]:
        """The splits in use, under the keys `train`, `val` and `test`."""
        return {"train": self.train_split, "val": self.val_split, "test": self.test_split}

    @property
    def skipped(self) -> set[str]:
        """The image files that this process has gone on without."""
        return self._skipped.files

    @property
    def details(self) -> dict[str, Any]:
        """What a checkpoint's header says of a folder: which images were used, and their bit depth."""
        details = {"seen": self.seen and self.seen.to_header()}
        details["bits"] = getattr(self.sources["train"].images, "bits", None)
        return {key: value for key, value in details.items() if value}

    def fingerprints(self) -> dict[str, str | None]:
        """A checksum of each split and of the generated images, which does not depend on their paths."""
        checksums = {name: split.fingerprint() for name, split in self.splits.items()}
        return {**checksums, "generated": self._pool_checksum}

    def check_batches(self, parts: int) -> None:
        """Refuse a batch size that does not divide into `parts` equal micro-batches.

        `parts` is the number of devices times the accumulation steps. With unequal micro-batches, the mean
        of their losses would not be the mean over the batch.
        """
        for size in (self.batch_size, *(phase.batch_size for phase in self.phases)):
            if size % parts:
                raise InputError(
                    f"A batch of {size} does not divide over {parts} devices and accumulation steps. "
                    f"data.batch_size is global: try {max(round(size / parts), 1) * parts}."
                )

    def _check_training(self) -> None:
        """Refuse a trainer or a method that cannot train on this data."""
        trainer: Any = self.trainer  # Lightning does not declare all attributes that are read here.
        if trainer is None:
            return
        self.check_batches(trainer.world_size * trainer.accumulate_grad_batches)
        if self.phases and ((trainer.max_epochs or -1) < 1 or trainer.reload_dataloaders_every_n_epochs != 1):
            raise InputError("Phases need Trainer(max_epochs=N, reload_dataloaders_every_n_epochs=1).")
        if hasattr(trainer.lightning_module, "check_training_data"):
            trainer.lightning_module.check_training_data(self)

    def _process(self) -> _Process:
        if (trainer := self.trainer) is None:
            return _Process()
        return _Process(
            trainer.global_rank,
            trainer.world_size,
            trainer.accumulate_grad_batches,
            trainer.strategy.root_device,
            trainer.num_devices,
        )

    def _workers_for(self, split: Split) -> int:
        if self.workers is not None:
            return self.workers
        if isinstance(split.images, Tensor):
            return 0
        return min(allotted_cores(self._process().devices_on_node), MOST_WORKERS)

    def _note_unreadable(self, failures: Failures) -> None:
        if self._skipped.skips:
            for path in sorted(failures.keys() - self.skipped):
                logger.warning("Skipped %s, which cannot be read.", path)
        else:
            self.on_unreadable(failures)
        self.skipped.update(failures)

    def _loader(self, name: str, batches: Batches) -> Loader:
        """Lightning asks in each epoch. It gets the same loader and workers until the batches change."""
        workers, device = min(self._workers_for(batches.split), len(batches)), self._process().device
        loader = self._loaders.get(name)
        if (
            loader is None
            or loader.batches.split is not batches.split
            or (loader.batches, loader.workers, loader.device) != (batches, workers, device)
        ):
            loader = Loader(batches, workers, device=device, on_unreadable=self._note_unreadable)
            self._loaders[name] = loader
        return loader

    def _phase(self) -> Phase | None:
        if not self.phases or self.trainer is None:
            return None
        # Not `current_epoch`, which lags by one while a run that was saved at an epoch's end resumes.
        progress: Any = self.trainer.fit_loop.epoch_progress.current  # Lightning declares it as a base class.
        epoch, epochs = progress.processed, self.trainer.max_epochs or 0
        return next((phase for phase in self.phases if epoch < round(phase.until * epochs)), None)

    def _epoch_and_batch(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 0
        return self.trainer.current_epoch, self.trainer.fit_loop.epoch_loop.batch_progress.current.ready

    def setup(self, stage: str) -> None:
        """Check before Lightning asks for a loader. An error there would leave DataLoader patched."""
        if stage == "fit":
            self._check_training()

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()
        self._on_gpu, self._loaders = None, {}

    def train_dataloader(self) -> Loader:
        self._check_training()  # Again, since Lightning's Tuner changes the batch size after `setup`.
        process, split = self._process(), self.train_split
        if process.device.type == "cuda" and not self._workers_for(split):
            split = self._on_gpu = self._on_gpu or split.on(process.device)
        if phase := self._phase():
            batch_size, size = phase.batch_size, check_size("size", phase.size)
            shrinking = Shrinking(phase.short_side, phase.interpolation, self.cache)
        else:
            batch_size, size = self.batch_size, check_size("size", split.image_shape[1:])
            shrinking = Shrinking(self.short_side, cache=self.cache)
        generated = math.floor(self.generated_share * batch_size + 1e-9)  # 0.29 × 100 is just under 29.
        batches = TrainBatches(
            split=split,
            batch_size=batch_size,
            rank=process.rank,
            world_size=process.world_size,
            accumulate=process.accumulate,
            size=size,
            shrinking=shrinking,
            augmentation=self.augmentation,
            seed=self.seed,
            drop_last=self.drop_last,
            generated=PoolSampler(self.generated, generated, self.seed)
            if self.generated and generated
            else None,
            classes=len(self.classes),
            with_indices=getattr(self.trainer and self.trainer.lightning_module, "needs_indices", False),
        )
        loader = self._loader("train", batches)
        loader.position = self._epoch_and_batch
        return loader

    def _eval_loader(self, name: str, *, is_shuffled: bool = False) -> Loader:
        process = self._process()
        batches = EvalBatches(
            split=self.splits[name],
            batch_size=max(self.batch_size // (process.world_size * process.accumulate), 1),
            rank=process.rank,
            world_size=process.world_size,
            is_shuffled=is_shuffled,
        )
        return self._loader(name, batches)

    def val_dataloader(self) -> Loader:
        limit = self.trainer.limit_val_batches if self.trainer else 1.0
        return self._eval_loader("val", is_shuffled=isinstance(limit, int) or limit < 1)

    def test_dataloader(self) -> Loader:
        return self._eval_loader("test")
