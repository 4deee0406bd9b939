"""Which checkpoint a run goes on from, when one of its two is damaged or it extends another run."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_modules.callbacks import BestAndLast
from ra_blocks.core.errors import FileError, InputError, ResumableError, file_errors
from ra_blocks.core.files import atomic_write
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.tensor_files import read_tensors, write_tensors


@dataclass(frozen=True)
class Resumption:
    """Finding it writes nothing.

    Attributes:
        source: The run that has the checkpoints.
        checkpoint: The latest one that is sound.
        lost: The other one, if it is damaged or missing.
    """

    source: RunFolder
    checkpoint: Path
    step: int
    lost: Path | None = None

    @property
    def note(self) -> str | None:
        if self.lost is None:
            return None
        state = "is damaged" if self.lost.exists() else "is missing"
        outcome = (
            f"the run goes on from {self.checkpoint.name}"
            if self.lost == self.source.last
            else f"the best epoch is chosen among those from {self.checkpoint.name} on"
        )
        return f"{self.lost.name} {state}, so {outcome}."

    @file_errors()
    def put_into(self, folder: RunFolder) -> None:
        """Leave `folder` with two sound checkpoints. A damaged one is kept under another name."""
        if self.lost and self.lost.exists() and self.source == folder:
            self.lost.replace(self.lost.with_name(f"{self.lost.name}.damaged"))
        if self.lost == self.source.best:
            content = _without_a_best(read_tensors(self.checkpoint))
            for path in (folder.last, folder.best):
                write_tensors(path, content)
            return
        for source, path in ((self.checkpoint, folder.last), (self.source.best, folder.best)):
            if source != path and source.exists():
                with source.open("rb") as original, atomic_write(path) as copied:
                    shutil.copyfileobj(original, copied, 2**22)


def _without_a_best(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The weights of `checkpoint` stand in as the best, unless they were that."""
    state, rows = (checkpoint["callbacks"][key] for key in (BestAndLast.__name__, "History"))
    last = rows["rows"][-1]
    if (last["epoch"], last["step"]) != (state["best_epoch"], checkpoint["global_step"]):
        state |= {"best_score": -math.inf, "best_clean": -math.inf, "best_epoch": last["epoch"]}
    return checkpoint


def find_resumption(folder: RunFolder) -> Resumption | None:
    """`None` for a run that has saved nothing."""
    steps, errors, has_epochs = {}, [], True
    for path in filter(Path.is_file, (folder.last, folder.best)):
        try:
            content = read_tensors(path)
        except FileError:
            raise
        except InputError as error:
            errors.append(str(error).partition(". ")[0])
        else:
            steps[path] = content.get("global_step", 0)
            has_epochs &= bool(content.get("callbacks", {}).get("History", {}).get("rows"))
    if errors and not steps:
        raise ResumableError(
            f"{'. '.join(errors)}. Restore a checkpoint from a copy, or remove them to start again."
        )
    if not steps:
        return None
    checkpoint = next(iter(steps))
    lost = next((path for path in (folder.last, folder.best) if path not in steps), None)
    # There is no best before the first epoch has ended.
    return Resumption(folder, checkpoint, steps[checkpoint], lost if has_epochs else None)
