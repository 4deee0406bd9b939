"""Ending a trial that is behind."""

from collections.abc import Mapping, Sequence

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_modules.callbacks.history import History, Row
from lightning_modules.methods import Method


def best_by_epoch(rows: Sequence[Row], monitor: str) -> dict[int, float]:
    """The best value up to each epoch that was validated."""
    best, found = 0.0, {}
    for row in rows:
        if monitor in row:
            found[int(row["epoch"])] = best = max(best, row[monitor])
    return found


class StopIfBehind(Checkpoint):
    """Stop after an epoch in which the best validation so far is below that epoch's floor.

    It is a `Checkpoint` only so that it runs after `history`.
    """

    def __init__(self, history: History, floors: Mapping[int, float]) -> None:
        self.history, self.floors = history, floors

    def is_behind(self, monitor: str) -> bool:
        reached = best_by_epoch(self.history.rows, monitor)
        return any(best < self.floors.get(epoch, 0) for epoch, best in reached.items())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        trainer.should_stop |= self.is_behind(pl_module.monitor)

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        """For a trial that was stopped, and killed before it was scored."""
        self.on_train_epoch_end(trainer, pl_module)
