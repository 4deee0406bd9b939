"""Progress with the time remaining: a bar on a terminal, and plain lines anywhere."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._task is not None:
            self._bar.stop()
