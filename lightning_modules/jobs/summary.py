"""Results and data, in a few lines."""

from collections.abc import Mapping, Sequence

from lightning_modules.data import Split
from lightning_modules.runtime.console import say, show_table
from ra_blocks.evaluation.result import SUSPECT_NOTE, Result, summary_rows
from ra_blocks.evaluation.suites import suite_of


def show_splits(splits: Mapping[str, Split], classes: int | str, notes: Sequence[str]) -> None:
    channels, height, width = next(iter(splits.values())).image_shape
    say(f"Data: {classes} classes, {height}×{width} px, {channels} channel(s)")
    for name, split in splits.items():
        say(f"  {name:<5} {len(split):>9,} images, {split.origin}")
    for note in notes:
        say(f"  {note}")


def show_result(result: Result, split: str = "test") -> None:
    for header, *rows in filter(None, [summary_rows(result, split), suite_of(result).details(result)]):
        say()
        show_table(header, rows)
    if result.is_suspect:
        say(f"\n{SUSPECT_NOTE}")
    say()
