"""What a job prints: notes, warnings, tables, progress and errors. Users' text is never read as markup."""

import logging
import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Table
from rich.text import Text

from ra_blocks.core.errors import InputError

_NOTHING_TO_ACT_ON = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of PyTorch.
    r"Found \d+ module\(s\) in eval mode",  # A teacher's. A job puts its network in train mode.
    "The `srun` command is available on your system but is not used",
)
"""How those of Lightning's warnings begin that no setting of the user's could silence."""

_LEVELS = {
    "lightning.pytorch.utilities": logging.WARNING,
    "lightning.pytorch.accelerators": logging.WARNING,
    "lightning.fabric.utilities": logging.WARNING,
    "torch.multiprocessing.spawn": logging.ERROR,  # We say why a process ended.
}
_QUIET = "RA_QUIET"
"""In the environment, so that the processes of a job have it too."""
_SECONDS_BETWEEN_LINES = 60

console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def is_first_process() -> bool:
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))) == 0


def set_up_output() -> None:
    """Show the first process's notes and warnings, and Lightning's warnings without its notes."""
    is_later_rank = not is_first_process()
    console.quiet = is_later_rank or bool(os.environ.get(_QUIET))
    ours = logging.getLogger("ra_blocks")
    ours.handlers, ours.propagate = [_ToStandardError()], False
    ours.setLevel(logging.ERROR if is_later_rank else logging.WARNING if console.quiet else logging.INFO)
    for name, level in _LEVELS.items():
        logging.getLogger(name).setLevel(level)
    for beginning in _NOTHING_TO_ACT_ON:
        warnings.filterwarnings("ignore", beginning)


@contextmanager
def command_output(*, quiet: bool) -> Iterator[None]:
    """A command's output, within a program whose own logging is put back afterwards."""
    loggers = [logging.getLogger(name) for name in ("ra_blocks", *_LEVELS)]
    before, was_quiet = [(each.level, each.handlers, each.propagate) for each in loggers], console.quiet
    os.environ[_QUIET] = "1" if quiet else ""
    set_up_output()
    try:
        yield
    finally:
        del os.environ[_QUIET]
        console.quiet = was_quiet
        for each, (level, handlers, propagate) in zip(loggers, before, strict=True):
            each.handlers, each.propagate = handlers, propagate
            each.setLevel(level)


def say(line: str = "") -> None:
    console.print(line, soft_wrap=True)


def warn(line: str) -> None:
    logging.getLogger("ra_blocks").warning("%s", line)


@contextmanager
def without_repeats() -> Iterator[None]:
    """Show each warning once, whatever its prefix, such as the suite in `fast: …`."""
    logger, shown = logging.getLogger("ra_blocks"), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        text = record.getMessage().split(": ", 1)[-1]
        was_shown = text in shown
        shown.add(text)
        return not was_shown

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    if console.is_terminal or console.quiet:
        console.print(table)
    else:  # Piped output has no width to fit, so nothing is folded.
        Console(width=400, file=console.file, force_jupyter=False).print(table)


def is_users_file(module: str, file: str) -> bool:
    """Whether this code is neither ours, nor Python's, nor an installed library's."""
    is_known = module.partition(".")[0] in ("ra_blocks", "lightning_modules", *sys.stdlib_module_names)
    return not (is_known or re.search(r"^<|[/\\](site|dist)-packages[/\\]", file))


def _is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


def is_one_line(error: BaseException) -> bool:
    """Whether `error` is bad input. If the user's own code caused it, it needs that traceback too."""
    cause = error.__cause__
    while cause and not any(_is_users(frame) for frame, _ in traceback.walk_tb(cause.__traceback__)):
        cause = cause.__cause__
    return isinstance(error, InputError) and cause is None


def report_error(error: BaseException, prefix: str = "error") -> None:
    """One line for bad input. Anything else has its traceback first, as all does with `RA_TRACEBACK=1`."""
    if os.environ.get("RA_TRACEBACK") or not is_one_line(error):
        traceback.print_exception(error)
    print(f"{prefix}: {error}", file=sys.stderr, flush=True)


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
        elif now - self._printed_at > _SECONDS_BETWEEN_LINES:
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
