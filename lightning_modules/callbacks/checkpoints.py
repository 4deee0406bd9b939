"""The best and the last checkpoint, written whole or not at all."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_modules.methods.checks import AFTER_DIVERGENCE, RUNNING_STATISTICS
from lightning_modules.methods.saving import data_details
from lightning_modules.runtime.lightning_internals import is_fitting
from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import DivergenceError, InputError
from ra_blocks.core.files import PathLike, is_url
from ra_blocks.core.folders import BEST_CHECKPOINT, LAST_CHECKPOINT
from ra_blocks.core.migrations import migrate_best_checkpoint_state
from ra_blocks.core.tensor_files import read_tensors, write_tensors
from ra_blocks.models.loading import FORMAT_VERSION, HEADER


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages its writes in the temporary folder, and a move from there is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_tensors(path, checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        return read_tensors(path)


def _has_diverged(key: str, tensor: object) -> bool:
    """A buffer other than a running statistic may hold an infinity on purpose, as a mask does."""
    if not isinstance(tensor, Tensor) or is_lazy(tensor) or tensor.is_sparse:
        return False
    is_learned = isinstance(tensor, nn.Parameter) or key.endswith(RUNNING_STATISTICS)
    return is_learned and not tensor.isfinite().all()


def _validates_within_epochs(trainer: Trainer) -> bool:
    """An interval of 1.0 is a whole epoch, and one of 1 is a single batch."""
    return not (isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1)


class BestAndLast(Checkpoint):
    """Writes `last.ckpt` after every epoch, and `best.ckpt` when the validation score rises.

    It works on any LightningModule. Of epochs with the same score, the one with the higher
    `val_clean_accuracy` wins, and then the earlier one. Weights that are not finite are never saved. A local
    file is written whole or not at all, unless a checkpoint plugin does the writing.

    Args:
        folder: Where both files go. It can be an fsspec URL.
        details: Plain data for each checkpoint's header, such as the class names.
        monitor: The logged score. The default is the module's own `monitor`, or else `val_robust_accuracy`.
        mode: `"max"`, or `"min"` where a lower score is better. It must be given if `monitor` is a loss.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import BestAndLast
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), BestAndLast("saved")
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> sorted(path.name for path in callback.folder.iterdir())
        ['best.ckpt', 'last.ckpt']
    """

    def __init__(
        self,
        folder: PathLike,
        details: Mapping[str, Any] | None = None,
        *,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        self.folder: Any = str(folder).rstrip("/") if is_url(folder) else Path(folder).expanduser()
        self.details, self.monitor = dict(details or {}), monitor
        self.best_score, self.best_clean, self.best_epoch = -math.inf, -math.inf, -1
        if mode is None and "loss" in (monitor or ""):
            raise InputError(f"Say whether a lower {monitor} is better, with mode='min'.")
        self._sign = 1 if check_choice("mode", mode or "max", ("max", "min")) == "max" else -1
        self._has_validated, self._best_path = False, ""
        self._epochs_between_validations: int | None = None

    @property
    def best_model_path(self) -> str:
        """The file that `ckpt_path="best"` stands for, once there is one."""
        return f"{self.folder}/{BEST_CHECKPOINT}" if self.best_epoch >= 0 else self._best_path

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        self._best_path = path  # Under ddp_spawn, Lightning hands it back to the process that did not train.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (best := self.best_model_path) and get_filesystem(best).exists(best):
            # After a kill between the two writes, best.ckpt is newer than the state in last.ckpt.
            with self._own_io(trainer):
                saved = trainer.strategy.checkpoint_io.load_checkpoint(best)
            self.load_state_dict(saved["callbacks"][self.state_key])

    @contextmanager
    def _own_io(self, trainer: Trainer) -> Iterator[None]:
        """Replace Lightning's default plugin with the atomic one, while we read or write our own files."""
        usual = trainer.strategy.checkpoint_io
        if type(usual) is TorchCheckpointIO and not is_url(self.folder):
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        try:
            yield
        finally:
            trainer.strategy.checkpoint_io = usual

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = is_fitting(pl_module) and not trainer.sanity_checking
        if self._has_validated and _validates_within_epochs(trainer):
            self._keep_if_best(trainer, pl_module)  # Now, since the weights change before the epoch ends.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        """Have the final weights validated, wherever in an epoch or between validations the run ends."""
        out_of_steps = trainer.global_step == trainer.max_steps
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        is_last_batch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if (out_of_steps or is_last_epoch) and trainer.check_val_every_n_epoch not in (None, 1):
            self._epochs_between_validations = trainer.check_val_every_n_epoch
            trainer.check_val_every_n_epoch = 1
        if out_of_steps or (is_last_epoch and is_last_batch and _validates_within_epochs(trainer)):
            trainer.should_stop = True  # Lightning validates before it stops.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epochs_between_validations is not None:  # Put the user's setting back.
            trainer.check_val_every_n_epoch = self._epochs_between_validations
            self._epochs_between_validations = None

    def _keep_if_best(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitor = self.monitor or getattr(pl_module, "monitor", "val_robust_accuracy")
        logged = trainer.callback_metrics
        if self._has_validated and monitor not in logged:
            raise InputError(
                f"BestAndLast looks for {monitor}, and the module logs {sorted(logged)}. Pass monitor=NAME."
            )
        self._has_validated = False
        if monitor not in logged:
            return
        score, clean = self._sign * float(logged[monitor]), float(logged.get("val_clean_accuracy", -math.inf))
        if (score, clean) > (self.best_score, self.best_clean):
            self.best_score, self.best_clean, self.best_epoch = score, clean, trainer.current_epoch
            self.save(trainer, BEST_CHECKPOINT)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_if_best(trainer, pl_module)
        if self.best_score == -math.inf:  # Until something is validated, the latest stands in.
            self.best_epoch = trainer.current_epoch
            self.save(trainer, BEST_CHECKPOINT)
        self.save(trainer, LAST_CHECKPOINT)

    def save(self, trainer: Trainer, name: str) -> None:
        """Write the state of `trainer` into the folder, as `name` with the suffix `.ckpt`."""
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        for key, tensor in trainer.lightning_module.state_dict(keep_vars=True).items():
            if _has_diverged(key, tensor):
                raise DivergenceError(
                    f"{key} stopped being finite in epoch {trainer.current_epoch + 1}. {AFTER_DIVERGENCE}"
                )
        with self._own_io(trainer):
            trainer.save_checkpoint(f"{self.folder}/{name.removesuffix('.ckpt')}.ckpt", weights_only=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(HEADER, {"format_version": FORMAT_VERSION}).update(
            data_details(trainer) | self.details
        )

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_clean": self.best_clean, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = migrate_best_checkpoint_state(state_dict)
        self.best_score, self.best_clean = state["best_score"], state["best_clean"]
        self.best_epoch = state["best_epoch"]
