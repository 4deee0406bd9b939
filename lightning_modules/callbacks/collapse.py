"""Catch catastrophic overfitting in single-step training."""

import logging
from typing import Any

from lightning import Callback, Trainer

from lightning_modules.methods import Method
from ra_blocks.arguments import check_number
from ra_blocks.errors import InputError

logger = logging.getLogger("ra_blocks")


class CollapseGuard(Callback):
    """Stops single-step training at catastrophic overfitting, and leaves the reason in `message`.

    That is when accuracy under the multi-step validation attack falls away, while the network still beats
    its training attack. An epoch that is bad on both is no collapse. The best checkpoint holds the
    earlier weights.

    Args:
        drop: The fall below the best validation accuracy that counts, as a fraction. A small network's
            best can be under `drop`, so a fall to a third of a best above half of `drop` counts too. The
            training accuracy must also exceed the validation accuracy by `drop`.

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

    def __init__(self, drop: float = 0.2) -> None:
        self.drop = check_number("collapse.drop", drop, 0, 1)
        self.best, self.best_epoch = 0.0, 0
        self.message: str | None = None

    def setup(self, trainer: Trainer, pl_module: Method, stage: str) -> None:
        if not isinstance(pl_module, Method):
            raise InputError(
                f"CollapseGuard needs one of our methods, and a {type(pl_module).__name__} is none."
            )

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        trainer.should_stop |= self.message is not None

    def on_validation_end(self, trainer: Trainer, pl_module: Method) -> None:
        if trainer.sanity_checking or not pl_module.running_mean("train_accuracy").update_called:
            return
        robust = float(trainer.callback_metrics["val_robust_accuracy"])
        single_step = float(pl_module.running_mean("train_accuracy").compute())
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
