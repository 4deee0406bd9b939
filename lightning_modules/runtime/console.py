"""What a job prints. Text from users is never read as markup."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

EXPECTED_ERRORS = (ValueError, OSError, FloatingPointError)
"""Errors whose message is all that the user needs."""

console = Console(markup=False, highlight=False, emoji=False)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def set_up_output() -> None:
    """Show the first process's notes and warnings, and not the dependencies' advice on our settings."""
    console.quiet = quiet = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))) > 0
    ours = logging.getLogger("ra_blocks")
    ours.handlers, ours.propagate = [_ToStandardError()], False
    ours.setLevel(logging.ERROR if quiet else logging.INFO)
    for name in (
        "lightning.pytorch.utilities.rank_zero",
        "lightning.fabric.utilities",
        "torch.multiprocessing.spawn",
        "torch.utils.cpp_extension",
    ):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.accelerators.cuda").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric.utilities.distributed").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")


def say(line: str = "") -> None:
    console.print(line, soft_wrap=True)


def warn(line: str) -> None:
    logging.getLogger("ra_blocks").warning("%s", line)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    # Piped output has no width to fit, so nothing is folded.
    (console if console.is_terminal or console.quiet else Console(width=400, file=console.file)).print(table)


def report_error(error: BaseException, prefix: str = "error") -> None:
    """One line for bad input; a traceback for a bug, or where `RA_TRACEBACK=1` asks for one."""
    if os.environ.get("RA_TRACEBACK") or not isinstance(error, EXPECTED_ERRORS):
        traceback.print_exception(error)
    message = (
        f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
    )
    print(f"{prefix}: {message}", file=sys.stderr, flush=True)
