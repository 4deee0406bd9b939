"""Progress with the time remaining: a bar on a terminal, and plain lines anywhere."""

import time
from typing import Any

from lightning import Callback, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from lightning_modules.callbacks.history import Row

_QUIET_SECONDS = 60


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class ProgressLine:
    """One transient bar. Where output is piped, a line a minute takes its place."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
        )
        self._task: TaskID | None = None
        self._first: tuple[float, float] | None = None
        self._printed_at = time.monotonic()
        self.left = ""

    def update(self, description: str, fraction: float) -> None:
        now = time.monotonic()
        started_at, start = self._first = self._first or (now, fraction)
        if fraction > start:
            self.left = f"{format_duration((now - started_at) * (1 - fraction) / (fraction - start))} left"
        if self.console.is_terminal:
            if self._task is None:
                self._task = self._bar.add_task(description, total=1, left="")
                self._bar.start()
            self._bar.update(self._task, description=description, completed=fraction, left=self.left)
        elif now - self._printed_at > _QUIET_SECONDS:
            self.print(f"{description}  {fraction:.0%}  {self.left}")

    def print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        if self._task is not None:
            self._bar.stop()


class TrainingProgress(Callback):
    """Shows the whole run's progress. Give `show_epoch` to `History` as a listener."""

    def __init__(self, console: Console) -> None:
        self.line = ProgressLine(console)
        self._epochs = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        epoch, epochs = pl_module.position(batch_idx)
        self._epochs = -int(-epochs // 1)
        if trainer.is_global_zero:
            self.line.update(f"epoch {trainer.current_epoch + 1}/{self._epochs}", epoch / epochs)

    def show_epoch(self, row: Row) -> None:
        cells = [f"epoch {int(row['epoch']) + 1:>{len(str(self._epochs))}}/{self._epochs}"]
        cells += [f"loss {row['train_loss']:.3f}"] if "train_loss" in row else []
        if "val_clean_accuracy" in row:
            cells.append(
                f"val clean {row['val_clean_accuracy']:6.1%}  val robust {row['val_robust_accuracy']:6.1%}"
            )
        self.line.print(
            "  ".join([*cells, self.line.left if row["epoch"] + 1 < self._epochs else ""]).rstrip()
        )

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.line.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.line.close()
