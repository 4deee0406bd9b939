"""Results and data, in a few lines."""

from collections.abc import Mapping, Sequence

from lightning_modules.data import Split
from lightning_modules.runtime.console import say, show_table
from ra_blocks.attacks.threat import format_eps
from ra_blocks.evaluation.result import Result, wilson_interval


def show_splits(splits: Mapping[str, Split], classes: int, notes: Sequence[str]) -> None:
    channels, height, width = next(iter(splits.values())).image_shape
    say(f"Data: {classes} classes, {height}×{width} px, {channels} channel(s)")
    for name, split in splits.items():
        say(f"  {name:<5} {len(split):>9,} images, {split.origin}")
    for note in notes:
        say(f"  {note}")


def show_result(result: Result, split: str = "test") -> None:
    def row(name: str, accuracy: float) -> tuple[str, str, str]:
        low, high = wilson_interval(round(accuracy * result.samples), result.samples)
        return name, f"{accuracy:.2%}", f"{low:.1%} – {high:.1%}"

    rows = [row("clean", result.clean_accuracy)]
    threat, metrics = "", result.metrics
    if result.eps is None:
        rows += [(name, f"{v:.2%}", "") for name, v in metrics["by_group"].items()]
        rows += [(f"severity {name}", f"{value:.2%}", "") for name, value in metrics["by_severity"].items()]
        rows += [
            (f"mean of {n} types", f"{metrics[f'mean_{n}']:.2%}", "")
            for n in (15, 19)
            if f"mean_{n}" in metrics
        ]
        rows.append(row("correct under all", result.robust_accuracy))
    else:
        threat = f", {result.norm} eps {format_eps(result.eps)}"
        if result.suite == "nares":
            rows += [row(f"{name} alone", values["robust_accuracy"]) for name, values in metrics.items()]
        elif len(result.attacks) > 1:
            rows += [
                row(f"after {attack['name']}", attack["robust_accuracy"]) for attack in result.attacks[:-1]
            ]
        elif "pgd-20" in metrics:
            rows.append(row("pgd-20, for comparison", metrics["pgd-20"]["robust_accuracy"]))
        name = result.attacks[0]["name"] if len(result.attacks) == 1 else result.suite
        rows.append(row(f"robust ({name})", result.robust_accuracy))
        rows += [
            row(f"at eps {format_eps(point['eps'])}", point["robust_accuracy"]) for point in result.curve
        ]
    say()
    show_table([f"{result.samples:,} {split} images{threat}", "accuracy", "95% interval"], rows)
    if result.suite == "nares":
        say()
        details = [
            (n, f"{m['stable_accuracy']:.2%}", "NaN" if m["lipschitz"] is None else f"{m['lipschitz']:.2f}")
            for n, m in metrics.items()
            if "lipschitz" in m
        ]
        show_table(["attack", "stable accuracy", "Lipschitz"], details)
    say()
