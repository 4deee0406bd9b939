"""Figures of results."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ra_blocks.attacks.threat import format_eps
from ra_blocks.errors import InputError
from ra_blocks.evaluation.fast_suite import is_first_protocol
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Result, wilson_interval
from ra_blocks.io.files import PathLike, atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


def draw_curves(axes: "Axes", results: Sequence[Result]) -> list["Line2D"]:
    """One line for each result, on matplotlib axes."""
    lines, ticks = [], set()
    for result in results:
        points = {0.0: result.clean_accuracy} | {p["eps"]: p["robust_accuracy"] for p in result.curve}
        intervals = [
            wilson_interval(round(value * result.samples), result.samples) for value in points.values()
        ]
        (line,) = axes.plot(list(points), [100 * value for value in points.values()], marker="o")
        low, high = ([100 * bound for bound in side] for side in zip(*intervals, strict=True))
        axes.fill_between(list(points), low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        lines.append(line)
        ticks |= set(points)
    if len(ticks) <= 8:
        axes.set_xticks(sorted(ticks), [format_eps(eps) for eps in sorted(ticks)])
    axes.set(
        xlabel=f"{results[0].norm} budget", ylabel=f"Accuracy under {results[0].suite} (%)", ylim=(0, 101)
    )
    axes.grid(alpha=0.3)
    return lines


def plot_curves(results: Mapping[str, Result], path: PathLike) -> None:
    """Draw accuracy against the budget, with 95% intervals, for results that were given `budgets`.

    Args:
        results: Each line's result, under its name in the legend. They must share a suite and a norm.
        path: The figure's file. Its suffix decides the format.

    Examples:
        >>> import pathlib, torch
        >>> from ra_blocks import evaluate, plot_curves
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> labels = model(images).argmax(1)
        >>> result = evaluate(model, images, labels, eps="8/255", budgets=["2/255", "4/255"])
        >>> plot_curves({"linear": result}, "curve.png")
        >>> pathlib.Path("curve.png").is_file()
        True
    """
    from matplotlib.figure import Figure

    if not results or not all(result.curve for result in results.values()):
        raise InputError("There is no curve to draw. Evaluate with budgets=[...].")
    protocols = {(r.suite + " 0.1" * is_first_protocol(r), r.norm) for r in results.values()}
    if len(protocols) > 1:
        raise InputError(f"These results have different suites or norms, so they share no axis: {protocols}.")
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = draw_curves(axes, list(results.values()))
    names = [name.replace("$", r"\$") + SUSPECT_MARK * result.is_suspect for name, result in results.items()]
    axes.legend(lines, names, frameon=False)
    if any(result.is_suspect for result in results.values()):
        axes.set_title(SUSPECT_NOTE, fontsize="small")
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix.lstrip(".") or "png", dpi=150)
