"""What a job prints. Text from users is never read as markup."""

import logging
import os
import re
import site
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ra_blocks.errors import InputError

_NOTHING_TO_ACT_ON = ("`isinstance(treespec, LeafSpec)` is deprecated",)  # Lightning's own use of PyTorch.
"""How those of Lightning's warnings begin that no setting of the user's could silence."""

console = Console(markup=False, highlight=False, emoji=False)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def set_up_output() -> None:
    """Show the first process's notes and warnings, and Lightning's warnings without its notes."""
    console.quiet = quiet = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))) > 0
    ours = logging.getLogger("ra_blocks")
    ours.handlers, ours.propagate = [_ToStandardError()], False
    ours.setLevel(logging.ERROR if quiet else logging.INFO)
    for part in ("pytorch.utilities", "pytorch.accelerators", "fabric.utilities"):
        logging.getLogger(f"lightning.{part}").setLevel(logging.WARNING)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # We say why a process ended.
    for beginning in _NOTHING_TO_ACT_ON:
        warnings.filterwarnings("ignore", re.escape(beginning))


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


def _is_users(frame: FrameType) -> bool:
    """Whether this code is neither ours, nor Python's, nor an installed library's."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_known = package in ("ra_blocks", "lightning_modules", *sys.stdlib_module_names)
    installed = (*site.getsitepackages(), site.getusersitepackages(), "<")
    return not (is_known or frame.f_code.co_filename.startswith(installed))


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
