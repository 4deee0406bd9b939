"""One row of metrics for each epoch."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_modules.methods import Method
from ra_blocks.io.files import PathLike
from ra_blocks.io.text import write_csv

Row = dict[str, float]


class History(Checkpoint):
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
        """Time spent in training and validation, over every sitting of this run."""
        return self._earlier_seconds + time.monotonic() - self._started

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        self._started = time.monotonic()
        # For `position`. Under phases, the steps do not tell how far the epochs went.
        if self.rows and not getattr(trainer.datamodule, "phases", None):  # type: ignore[attr-defined]
            pl_module._resumed_after = (len(self.rows), self.rows[-1]["step"])  # type: ignore[assignment]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Method) -> None:
        trainer.callback_metrics.clear()  # Or an epoch without validation would show the last one's.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        row: Row = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= {name: round(float(value), 8) for name, value in sorted(trainer.callback_metrics.items())}
        row["seconds"] = round(self.seconds, 2)
        self.rows.append(row)
        if trainer.is_global_zero:
            names = list({name: None for row in self.rows for name in row})
            write_csv(self.path, [names, *([row.get(name) for name in names] for row in self.rows)])
            for listener in self.listeners:
                listener(row)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows, self._earlier_seconds = state_dict["rows"], state_dict["seconds"]
