"""The best and the last checkpoint, written whole or not at all."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_modules.methods import Method
from ra_blocks.errors import DivergenceError
from ra_blocks.io.files import PathLike
from ra_blocks.io.tensors import read_tensors, write_tensors
from ra_blocks.models.loading import HEADER
from ra_blocks.records.folders import BEST_CHECKPOINT, LAST_CHECKPOINT


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages its writes in the temporary folder, and a move from there is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_tensors(path, checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        return read_tensors(path)


class BestAndLast(Checkpoint):
    """Writes `last.ckpt` after every epoch, and `best.ckpt` when the method's `monitor` rises.

    Each file is written whole or not at all. The earliest epoch wins a tie. Weights that are not finite
    are never saved.

    Args:
        folder: Where both files go.
        details: Plain data for each checkpoint's header, such as the class names.

    Example:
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

    def __init__(self, folder: PathLike, details: Mapping[str, Any] | None = None) -> None:
        self.folder, self.details = Path(folder), dict(details or {})
        self.best_score, self.best_epoch = -math.inf, -1

    def setup(self, trainer: Trainer, pl_module: Method, stage: str) -> None:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        if self.best_epoch >= 0 and (self.folder / BEST_CHECKPOINT).is_file():
            # A kill between the two writes leaves a best that the last checkpoint has not heard of.
            self.load_state_dict(read_tensors(self.folder / BEST_CHECKPOINT)["callbacks"][self.state_key])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Method, outputs: object, batch: object, batch_idx: int
    ) -> None:
        """Have the final weights validated, wherever in an epoch or between validations the run ends."""
        out_of_steps = trainer.global_step == trainer.max_steps
        if out_of_steps or trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1
            trainer.should_stop |= out_of_steps

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        score = trainer.callback_metrics.get(pl_module.monitor)
        if score is not None and float(score) > self.best_score:
            self.best_score, self.best_epoch = float(score), trainer.current_epoch
            self.save(trainer, BEST_CHECKPOINT)
        elif self.best_score == -math.inf:  # Until something is validated, the latest stands in.
            self.best_epoch = trainer.current_epoch
            self.save(trainer, BEST_CHECKPOINT)
        self.save(trainer, LAST_CHECKPOINT)

    def save(self, trainer: Trainer, name: str) -> None:
        """Write the state of `trainer` into the folder, as `name` with the suffix `.ckpt`."""
        for key, tensor in trainer.lightning_module.state_dict().items():
            if not tensor.isfinite().all():
                raise DivergenceError(
                    f"{key} stopped being finite in epoch {trainer.current_epoch + 1}. "
                    "Earlier checkpoints are intact. Lower optimizer.lr or set trainer.gradient_clip_val."
                )
        trainer.save_checkpoint(self.folder / f"{name.removesuffix('.ckpt')}.ckpt", weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Method, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(HEADER, {}).update(self.details)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score, self.best_epoch = state_dict["best_score"], state_dict["best_epoch"]
