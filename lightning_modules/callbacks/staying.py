"""Noticing that a run's folder was moved or removed, before a write would make it anew."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from ra_blocks.core.errors import ResumableError
from ra_blocks.core.folders import RunFolder


class FolderGoneError(ResumableError):
    """Nothing may be written to the folder, not even that the run failed."""


class StaysPut(Callback):
    """Stops the run if its folder is gone, after each epoch and before each checkpoint."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def check(self) -> None:
        if not self.folder.config.is_file():
            raise FolderGoneError(
                f"{self.folder.path} was moved or removed while the run was going. Move it back, or set "
                "output_dir to where it is now. The run then goes on from its last checkpoint."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.check()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.on_train_epoch_end(trainer, pl_module)
