"""One row of metrics for each epoch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_modules.methods import Method
from lightning_modules.methods.position import KnowsEarlierEpochs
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
