"""A run's progress, and a line for each epoch."""

import math

from lightning import Callback, Trainer
from rich.console import Console

from lightning_modules.callbacks.history import Row
from lightning_modules.methods import Method
from lightning_modules.runtime.progress_line import ProgressLine


class TrainingProgress(Callback):
    """Shows the whole run's progress. Give `show_epoch` to `History` as a listener."""

    def __init__(self, console: Console) -> None:
        self.line = ProgressLine(console)
        self._epochs = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Method, batch: object, batch_idx: int
    ) -> None:
        epoch, epochs = pl_module.position(batch_idx)
        self._epochs = math.ceil(epochs)
        if trainer.is_global_zero:
            self.line.update(f"epoch {trainer.current_epoch + 1}/{self._epochs}", epoch / epochs)

    def show_epoch(self, row: Row) -> None:
        cells = [f"epoch {int(row['epoch']) + 1:>{len(str(self._epochs))}}/{self._epochs}"]
        cells += [f"loss {row['train_loss']:.3f}"] if "train_loss" in row else []
        if "val_clean_accuracy" in row:
            cells.append(
                f"val clean {row['val_clean_accuracy']:6.1%}  val robust {row['val_robust_accuracy']:6.1%}"
            )
        if row["epoch"] + 1 < self._epochs:
            cells.append(self.line.left)
        self.line.print("  ".join(cells).rstrip())

    def on_train_end(self, trainer: Trainer, pl_module: Method) -> None:
        self.line.close()

    def on_exception(self, trainer: Trainer, pl_module: Method, exception: BaseException) -> None:
        self.line.close()
