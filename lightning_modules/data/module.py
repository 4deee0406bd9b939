"""The LightningDataModule over any `Splits`."""

import logging
import os
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor

from lightning_modules.data.augmentation import Augmentation, check_augmentation
from lightning_modules.data.batches import EvalBatches, Loader, TrainBatches
from lightning_modules.data.cautions import missing_classes, sliver_warnings
from lightning_modules.data.generated import GeneratedPool
from lightning_modules.data.image_files import INTERPOLATIONS, ImageFiles
from lightning_modules.data.splits import Split, Splits
from ra_blocks.arguments import check_bool, check_choice, check_int, check_list, check_number, check_size
from ra_blocks.errors import InputError
from ra_blocks.io.limits import MAX_IMAGE_SIDE
from ra_blocks.sampling import stratified_sample
from ra_blocks.seeds import seeded_generator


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


def _check_type(name: str, value: object, expected: type, example: str) -> None:
    if not isinstance(value, expected):
        raise InputError(f"{name} must be {example}, not the {type(value).__name__} {reprlib.repr(value)}.")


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
            in memory, and otherwise the CPU cores per device, up to 8.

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
        self.generated, self.generated_share = (
            generated,
            check_number("data.generated_share", generated_share, 0, 1),
        )
        self.phases = sorted(phases, key=lambda phase: phase.until)
        self.workers = None if workers is None else check_int("data.workers", workers, 0)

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
        self.classes, self.notes = splits.classes, splits.notes
        self.train_split = train if self.augmentation.resized_crop else train.in_memory()
        self.val_split, self.test_split = val.in_memory(), splits.test.in_memory()
        self.warnings = sliver_warnings(self.test_split)
        self.warnings += missing_classes({"train": train, "test": splits.test}, self.classes)
        self._on_gpu: Split | None = None
        self._pool_checksum = generated.check(train.image_shape, len(self.classes)) if generated else None

    @property
    def splits(self) -> dict[str, Split]:
        """The splits in use, under the keys `train`, `val` and `test`."""
        return {"train": self.train_split, "val": self.val_split, "test": self.test_split}

    def fingerprints(self) -> dict[str, str | None]:
        """A checksum of each split and of the generated images, which does not depend on their paths."""
        return {name: split.fingerprint() for name, split in self.splits.items()} | {
            "generated": self._pool_checksum
        }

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

    def _rank_and_world_size(self) -> dict[str, Any]:
        trainer = self.trainer
        return {"rank": trainer.global_rank, "world_size": trainer.world_size} if trainer else {}

    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _micro_batches(self) -> int:
        return self.trainer.world_size * self.trainer.accumulate_grad_batches if self.trainer else 1

    def _workers_for(self, split: Split) -> int:
        if self.workers is not None:
            return self.workers
        devices = self.trainer.num_devices if self.trainer else 1
        return 0 if isinstance(split.images, Tensor) else min(max((os.cpu_count() or 1) // devices, 1), 8)

    def _phase(self) -> Phase | None:
        if not self.phases or self.trainer is None:
            return None
        trainer: Any = self.trainer  # Lightning does not declare the attributes that are read here.
        epochs = trainer.max_epochs or -1
        if epochs < 1 or trainer.reload_dataloaders_every_n_epochs != 1:
            raise InputError("Phases need Trainer(max_epochs=N, reload_dataloaders_every_n_epochs=1).")
        # Not `current_epoch`, which lags by one while a run that was saved at an epoch's end resumes.
        epoch = trainer.fit_loop.epoch_progress.current.processed
        return next((phase for phase in self.phases if epoch < round(phase.until * epochs)), None)

    def _epoch_and_batch(self) -> tuple[int, int]:
        if self.trainer is None:
            return 0, 0
        return self.trainer.current_epoch, self.trainer.fit_loop.epoch_loop.batch_progress.current.ready

    def prepare_data(self) -> None:
        """Log `warnings`, which name a missing class, or images that use little of their range."""
        for warning in self.warnings:
            logging.getLogger("ra_blocks").warning("%s", warning)

    def train_dataloader(self) -> Loader:
        self.check_batches(self._micro_batches())
        phase, workers = self._phase(), self._workers_for(self.train_split)
        if self._device().type == "cuda" and not workers and self._on_gpu is None:
            self._on_gpu = self.train_split.on(self._device())
        batches = TrainBatches(
            split=self._on_gpu or self.train_split,
            batch_size=phase.batch_size if phase else self.batch_size,
            size=check_size("size", phase.size if phase else self.train_split.image_shape[1:]),
            short_side=phase.short_side if phase else None,
            interpolation=phase.interpolation if phase else "bilinear",
            augmentation=self.augmentation,
            seed=self.seed,
            drop_last=self.drop_last,
            pool=self.generated,
            generated_share=self.generated_share,
            accumulate=self.trainer.accumulate_grad_batches if self.trainer else 1,
            **self._rank_and_world_size(),
        )
        return Loader(batches, workers, self._epoch_and_batch, pin_memory=self._device().type == "cuda")

    def teardown(self, stage: str) -> None:
        self._on_gpu = None

    def _eval_loader(self, split: Split) -> Loader:
        batches = EvalBatches(
            split=split,
            batch_size=max(self.batch_size // self._micro_batches(), 1),
            **self._rank_and_world_size(),
        )
        return Loader(batches, self._workers_for(split), pin_memory=self._device().type == "cuda")

    def val_dataloader(self) -> Loader:
        split, limit = self.val_split, self.trainer.limit_val_batches if self.trainer else 1.0
        if isinstance(limit, int) or limit < 1:  # The first batches of a folder hold only its first classes.
            split = split.subset(torch.randperm(len(split), generator=seeded_generator("val")), split.origin)
        return self._eval_loader(split)

    def test_dataloader(self) -> Loader:
        return self._eval_loader(self.test_split)
