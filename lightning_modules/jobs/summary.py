"""Results and data, in a few lines."""

from collections.abc import Mapping, Sequence

from lightning_modules.data import Split
from lightning_modules.runtime.console import say, show_table
from ra_blocks.attacks.threat import format_eps
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.evaluation.result import Result, wilson_interval
from ra_blocks.evaluation.suite import Figure


def show_splits(splits: Mapping[str, Split], classes: int, notes: Sequence[str]) -> None:
    channels, height, width = next(iter(splits.values())).image_shape
    say(f"Data: {classes} classes, {height}×{width} px, {channels} channel(s)")
    for name, split in splits.items():
        say(f"  {name:<5} {len(split):>9,} images, {split.origin}")
    for note in notes:
        say(f"  {note}")


def show_result(result: Result, split: str = "test") -> None:
    def row(figure: Figure) -> tuple[str, str, str]:
        low, high = wilson_interval(round(figure.accuracy * result.samples), result.samples)
        return (
            figure.label,
            f"{figure.accuracy:.2%}",
            f"{low:.1%} – {high:.1%}" if figure.has_interval else "",
        )

    suite = suite_of(result)
    curve = [Figure(f"at eps {format_eps(point['eps'])}", point["robust_accuracy"]) for point in result.curve]
    figures = [Figure("clean", result.clean_accuracy), *suite.summary(result), *curve]
    threat = "" if result.eps is None else f", {result.norm} eps {format_eps(result.eps)}"
    say()
    show_table([f"{result.samples:,} {split} images{threat}", "accuracy", "95% interval"], map(row, figures))
    if details := suite.details(result):
        say()
        show_table(details[0], details[1:])
    say()
