"""Scoring a model for a command, and showing the data and the result. Runs and `ra eval` share it."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lightning_modules.data import Split
from lightning_modules.runtime.console import ProgressLine, console, say, show_table
from lightning_modules.runtime.processes import Placement
from ra_blocks import Result, evaluate
from ra_blocks.core.errors import memory_errors
from ra_blocks.evaluation.result import SUSPECT_NOTE, detail_rows, summary_rows
from ra_blocks.evaluation.suites import progress_suffix


def progress_folder(stem: Path, suite: str) -> Path:
    """Where finished chunks are kept. Those of an earlier version of the suite have another name."""
    return stem.with_name(stem.name + progress_suffix(suite))


def score(
    model: nn.Module, images: Split, placement: Placement, batch_size_key: str, **arguments: Any
) -> Result:
    """`evaluate` on the job's devices, with a line of progress.

    Args:
        batch_size_key: What the user should lower if memory runs out.
    """
    remedy = (
        f"Set {batch_size_key}={max(arguments['batch_size'] // 2, 1)} to go on. What is finished is kept."
    )
    with ProgressLine(console) as line, memory_errors(remedy):
        return evaluate(
            model.to(placement.device),
            images,
            images.labels,
            distributed=placement.world_size > 1,
            on_progress=functools.partial(line.update, f"scoring with {arguments['suite']}"),
            **arguments,
        )


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def show_splits(splits: Mapping[str, Split], classes: int | str, notes: Sequence[str]) -> None:
    channels, height, width = next(iter(splits.values())).image_shape
    say(f"Data: {classes} classes, {height}×{width} px, {channels} channel(s)")
    for name, split in splits.items():
        say(f"  {name:<5} {len(split):>9,} images, {split.origin}")
    for note in notes:
        say(f"  {note}")


def show_result(result: Result, split: str) -> None:
    for header, *rows in filter(None, [summary_rows(result, split), detail_rows(result)]):
        say()
        show_table(header, rows)
    if result.is_suspect:
        say(f"\n{SUSPECT_NOTE}")
    say()
