"""Catch catastrophic overfitting in single-step training."""

import logging
from typing import Any

from lightning import Callback, Trainer

from ra_blocks.arguments import check_number

logger = logging.getLogger("ra_blocks")


class CollapseGuard(Callback):
    """Stop when the multi-step validation accuracy falls away while the training attack is still beaten.

    A fall is `drop` below the best so far or, since a small network's best can be under `drop`, to
    a third of a best above half of `drop`. The training accuracy must then exceed the validation
    figure by `drop`: an epoch that is bad on both is no collapse. The best checkpoint holds the
    earlier weights.
    """

    def __init__(self, drop: float = 0.2) -> None:
        self.drop = check_number("collapse.drop", drop, 0, 1)
        self.best, self.best_epoch = 0.0, 0
        self.message: str | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.should_stop |= self.message is not None

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking or not pl_module.metrics.train_accuracy.update_called:
            return
        robust = float(trainer.callback_metrics["val_robust_accuracy"])
        single_step = float(pl_module.metrics.train_accuracy.compute())
        if robust > self.best:
            self.best, self.best_epoch = robust, trainer.current_epoch
        fell = self.best - robust > self.drop or (self.best > self.drop / 2 and robust < self.best / 3)
        if fell and single_step - robust > self.drop:
            self.message = (
                f"Training collapsed in epoch {trainer.current_epoch + 1} and was stopped: "
                "multi-step accuracy "
                f"fell from {self.best:.1%} to {robust:.1%}, "
                f"with {single_step:.1%} under the training attack. "
                f"The best checkpoint is from epoch {self.best_epoch + 1}. A smaller step, or n_fgsm, "
                "may avoid it."
            )
            if trainer.is_global_zero:
                logger.warning(self.message)
            trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_epoch": self.best_epoch, "message": self.message}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.best_epoch, self.message = (
            state_dict[key] for key in ("best", "best_epoch", "message")
        )
