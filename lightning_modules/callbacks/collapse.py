"""Catch catastrophic overfitting in single-step training."""

import functools
import logging
import math
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from lightning_modules.methods import Method
from lightning_modules.runtime.processes import from_each_process
from ra_blocks.attacks import FGSM, Attack, Fast
from ra_blocks.attacks.classifier import as_labels, top_class
from ra_blocks.core.arguments import check_int, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.evaluator import score_batch

logger = logging.getLogger("ra_blocks")

_FEWEST_IMAGES = 32
"""On fewer images, two attacks could differ by chance as much as they do after a collapse."""


class CollapseGuard(Callback):
    """Stops single-step training at catastrophic overfitting, and leaves the reason in `message`.

    A collapsed network resists one attack step, and no stronger attack. Either of two signs stops the run:

    - Accuracy under the validation attack falls sharply, while that under the training attack stays high.
    - On a few validation images, accuracy under `fast` is less than a sixth of that under the validation
      attack or FGSM. This finds a collapsed network that passes PGD-10, and one that never had a good epoch.
      That epoch's `val_robust_accuracy` is then at most that under `fast`, so it is not kept as the best.

    An epoch that is bad under every attack is no collapse. The best checkpoint holds the earlier weights.

    Args:
        drop: The smallest fall or gap that counts, as a fraction of the images. A small network's best can
            be under `drop`, so a fall to a third of a best above half of `drop` counts too. For a fall, the
            training accuracy must also exceed the validation accuracy by `drop`. The gap to FGSM must be
            twice `drop`.
        samples: How many validation images `fast` attacks after each epoch. With under 32 of them, and
            during a warm-up of the budget, it is not run.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import CollapseGuard
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), CollapseGuard(drop=0.2)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> callback.message is None  # No collapse.
        True
    """

    def __init__(self, drop: float = 0.2, samples: int = 64) -> None:
        self.drop = check_number("collapse.drop", drop, 0, 1)
        self.samples = check_int("collapse.samples", samples, 0)
        self.best, self.best_epoch = 0.0, 0
        self.message: str | None = None
        self._sampled: list[tuple[Tensor, Tensor]] = []
        self._gap: str | None = None
        self._batch_size = 1

    def setup(self, trainer: Trainer, pl_module: Method, stage: str) -> None:
        if not isinstance(pl_module, Method):
            raise InputError(f"CollapseGuard needs one of our methods, not a {type(pl_module).__name__}.")

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        trainer.should_stop |= self.message is not None

    def _follows_training(self, trainer: Trainer, pl_module: Method) -> bool:
        return not trainer.sanity_checking and pl_module.running_mean("train_accuracy").update_called

    def on_validation_start(self, trainer: Trainer, pl_module: Method) -> None:
        self._sampled, self._gap = [], None

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Method,
        outputs: object,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Take images from all over the first loader, which may be sorted by class."""
        wanted, batches = math.ceil(self.samples / trainer.world_size), trainer.num_val_batches[0]
        due = wanted if math.isinf(batches) else math.ceil(wanted * (batch_idx + 1) / batches)
        if dataloader_idx == 0 and (missing := due - sum(len(labels) for _, labels in self._sampled)) > 0:
            images, labels = pl_module.unpack(batch)
            self._batch_size = max(self._batch_size, len(images))
            if len(images) and all(images.shape[1:] == kept.shape[1:] for kept, _ in self._sampled):
                rows = slice(0, None, max(len(images) // missing, 1))
                images, labels = (part[rows][:missing].clone() for part in (images, as_labels(labels)))
                self._sampled.append((images, top_class(labels)))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        sampled, self._sampled = self._sampled, []
        if not (pl_module.attack_metrics.has_batches and self._follows_training(trainer, pl_module)):
            return
        if pl_module.current_eps < pl_module.eps:  # The budget is still warming up.
            return
        count = sum(from_each_process(trainer, sum(len(labels) for _, labels in sampled)))
        if count < _FEWEST_IMAGES:
            return

        own = pl_module.validation_attack
        attacks: dict[str, list[Attack]] = {
            "the validation attack": [own],
            "FGSM": [FGSM(own.eps, norm=own.norm)],
            "fast": [own, Fast(own.eps, norm=own.norm, batch_size=self._batch_size)],
        }

        @functools.cache
        def accuracy(name: str) -> float:
            return (
                sum(from_each_process(trainer, self._count_robust(pl_module, sampled, attacks[name]))) / count
            )

        # FGSM needs a wider gap, since it is also far weaker than `fast` early in a healthy run.
        for name, gap in (("the validation attack", self.drop), ("FGSM", 2 * self.drop)):
            if (apparent := accuracy(name)) <= gap:  # No gap is possible, so `fast` need not run.
                continue
            if apparent - (robust := accuracy("fast")) > gap and robust < apparent / 6:
                self._gap = (
                    f"on {count} validation images, accuracy is {apparent:.1%} under {name} and only "
                    f"{robust:.1%} under fast"
                )
                pl_module.attack_metrics.robust_ceiling = robust
                return

    def _count_robust(
        self, method: Method, sampled: list[tuple[Tensor, Tensor]], attacks: list[Attack]
    ) -> int:
        """How many of the images the scored network gets right under all of `attacks`."""
        if not sampled:
            return 0
        images, labels = map(torch.cat, zip(*sampled, strict=True))
        model, statistics = method.for_evaluation()
        _, robust = score_batch(
            model,
            images,
            labels,
            attacks,
            statistics=statistics,
            seed=method.seed,
            batch_size=self._batch_size,
        )
        return int(robust.sum())

    def on_validation_end(self, trainer: Trainer, pl_module: Method) -> None:
        if not self._follows_training(trainer, pl_module):
            return
        robust = float(trainer.callback_metrics["val_robust_accuracy"])
        single_step = float(pl_module.running_mean("train_accuracy").compute())
        if robust > self.best:
            self.best, self.best_epoch = robust, trainer.current_epoch
        fell = self.best - robust > self.drop or (self.best > self.drop / 2 and robust < self.best / 3)
        sign = self._gap
        if sign is None and fell and single_step - robust > self.drop:
            sign = (
                f"multi-step accuracy fell from {self.best:.1%} to {robust:.1%}, "
                f"with {single_step:.1%} under the training attack"
            )
        if sign is not None:
            kept = f"The best checkpoint is from epoch {self.best_epoch + 1}."
            self.message = (
                f"Training collapsed in epoch {trainer.current_epoch + 1} and was stopped: {sign}. "
                f"{kept if self.best > robust else 'No earlier checkpoint is any better.'} "
                "A smaller step, more noise as in n_fgsm, or several steps as in sat may avoid it."
            )
            if trainer.is_global_zero:
                logger.warning(self.message)
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_epoch": self.best_epoch, "message": self.message}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.best_epoch = state_dict["best"], state_dict["best_epoch"]
        self.message = state_dict["message"]
