"""A run's epochs: a row of metrics and a printed line for each, and the end of a trial that is behind."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from rich.console import Console

from lightning_modules.methods import Method
from lightning_modules.methods.progress import KnowsEarlierEpochs, position
from lightning_modules.runtime.console import ProgressLine
from ra_blocks.core.files import PathLike
from ra_blocks.core.text import write_csv

Row = dict[str, float]


class History(Checkpoint, KnowsEarlierEpochs):
    """Keeps the rows in the checkpoint and rewrites the CSV file from them, so a resumed run repeats none.

    It is a `Checkpoint` only because those run after the module has logged the epoch.
    """

    def __init__(self, path: PathLike, listeners: Sequence[Callable[[Row], None]] = ()) -> None:
        self.path = path
        self.rows: list[Row] = []
        self.listeners = list(listeners)
        self._earlier_seconds, self._started = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        """Time spent in training and validation, including the time before the run was resumed."""
        return self._earlier_seconds + time.monotonic() - self._started

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        self._started = time.monotonic()
        # Under phases, epochs differ in length, so the steps do not show whether one was cut short.
        if self.rows and not getattr(trainer.datamodule, "phases", None):  # type: ignore[attr-defined]
            self.earlier_epochs, self.earlier_steps = len(self.rows), int(self.rows[-1]["step"])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Method) -> None:
        trainer.callback_metrics.clear()  # Or an epoch without validation would show the last one's.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        row: Row = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= {name: round(float(value), 8) for name, value in sorted(trainer.callback_metrics.items())}
        row["seconds"] = round(self.seconds, 2)
        self.rows.append(row)
        if trainer.is_global_zero:
            names = list(dict.fromkeys(name for each in self.rows for name in each))
            write_csv(self.path, [names, *([each.get(name) for name in names] for each in self.rows)])
            for listener in self.listeners:
                listener(row)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows, self._earlier_seconds = state_dict["rows"], state_dict["seconds"]


class TrainingProgress(Callback):
    """Shows the whole run's progress. Give `show_epoch` to `History` as a listener."""

    def __init__(self, console: Console) -> None:
        self.line = ProgressLine(console)
        self._epochs = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Method, batch: object, batch_idx: int
    ) -> None:
        epoch, epochs = position(trainer, batch_idx)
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


def best_by_epoch(rows: Sequence[Row], monitor: str) -> dict[int, float]:
    """The best value up to each epoch that was validated."""
    best, found = 0.0, {}
    for row in rows:
        if monitor in row:
            found[int(row["epoch"])] = best = max(best, row[monitor])
    return found


class StopIfBehind(Checkpoint):
    """Stop after an epoch in which the best validation so far is below that epoch's floor.

    List it after the run's `History`. It is a `Checkpoint` only so that Lightning keeps that order.
    """

    def __init__(self, floors: Mapping[int, float]) -> None:
        self.floors = floors
        self._rows: Sequence[Row] = ()

    def is_behind(self, monitor: str) -> bool:
        reached = best_by_epoch(self._rows, monitor)
        return any(best < self.floors.get(epoch, 0) for epoch, best in reached.items())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        self._rows = next(c.rows for c in trainer.callbacks if isinstance(c, History))  # type: ignore[attr-defined]
        trainer.should_stop |= self.is_behind(pl_module.monitor)

    # For a trial that was stopped or had finished, and was killed before it was scored.
    on_train_start = on_fit_end = on_train_epoch_end  # type: ignore[assignment]
