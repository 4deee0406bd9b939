"""Accuracy against the attack's budget."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.evaluation.result import (
    SUSPECT_MARK,
    SUSPECT_NOTE,
    Result,
    accuracy_interval,
    is_first_protocol,
)
from ra_blocks.evaluation.suites import suite_of
from ra_blocks.report.canvas import HEIGHT, ROBUST_LABEL, Plot, height_with_legend, legend_below, series

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = ("eps", "robust %", "95% interval low", "95% interval high")
_GAP, _WIDEST_GROUP = 0.04, 0.2
"""In inches. The lines are moved apart by this much, so that their bars at one budget do not overlap."""


class _Point(NamedTuple):
    eps: float
    accuracy: float
    low: float
    high: float


def _points(result: Result) -> list[_Point]:
    """In per cent. The budget 0 has the clean accuracy."""
    accuracies = {0.0: result.clean_accuracy} | {p["eps"]: p["robust_accuracy"] for p in result.curve}
    return [
        _Point(eps, 100 * accuracy, *(100 * end for end in accuracy_interval(accuracy, result.samples)))
        for eps, accuracy in accuracies.items()
    ]


def plot_curves(results: Mapping[str, Result], path: PathLike | None = None) -> Plot:
    """Draw accuracy against the budget, with 95% intervals, for results that were given `budgets`.

    Args:
        results: Each line's result, under its name in the legend. They must share a suite and a norm.
        path: A file to save the figure in. Its suffix decides the format.

    Returns:
        The `Plot`, which can also be drawn on axes of your own.

    Examples:
        >>> import pathlib, torch
        >>> from ra_blocks import evaluate, plot_curves
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> labels = model(images).argmax(1)
        >>> result = evaluate(model, images, labels, eps="8/255", budgets=["2/255", "4/255"])
        >>> plot = plot_curves({"linear": result}, "curve.png")
        >>> pathlib.Path("curve.png").is_file(), len(plot.data)
        (True, 4)
    """
    plot = curves_plot(results)
    if path is not None:
        plot.save(path)
    return plot


def curves_plot(
    results: Mapping[str, Result], styles: Sequence[Mapping[str, Any]] = (), label: str = ROBUST_LABEL
) -> Plot:
    """The figure of `plot_curves`. A report gives each line's style, and the label of the accuracy."""
    if not results or not all(result.curve for result in results.values()):
        raise InputError("There is no curve to draw. Evaluate with budgets=[...].")
    protocols = {
        f"{r.suite}{' 0.1' if is_first_protocol(r) else ''} under {r.norm}" for r in results.values()
    }
    if len(protocols) > 1:
        listed = ", ".join(sorted(protocols))
        raise InputError(f"These results have different suites or norms, so they share no axis: {listed}.")
    curves, first = {name: _points(result) for name, result in results.items()}, next(iter(results.values()))
    names = [name + SUSPECT_MARK * result.is_suspect for name, result in results.items()]

    def paint(axes: "Axes") -> None:
        from matplotlib.transforms import ScaledTranslation

        lines, gap = [], min(_GAP, _WIDEST_GROUP / len(curves))
        for index, points in enumerate(curves.values()):
            budgets, accuracies, lows, highs = zip(*points, strict=True)
            style, shift = styles[index] if styles else series(index), gap * (index - (len(curves) - 1) / 2)
            lines += axes.plot(budgets, accuracies, **style)
            bars = axes.vlines(budgets, lows, highs, color=style["color"], linewidth=0.7)
            for artist in (lines[-1], bars):
                artist.set_transform(
                    axes.transData + ScaledTranslation(shift, 0, axes.figure.dpi_scale_trans)
                )
        if len(ticks := sorted({point.eps for points in curves.values() for point in points})) <= 6:
            axes.set_xticks(ticks, list(map(format_eps, ticks)))
        axes.set(xlabel=f"{first.norm} budget", ylabel=label, ylim=(0, 101))
        axes.grid(alpha=0.25)
        legend_below(axes, lines, names)

    attacks = " or ".join(dict.fromkeys(suite_of(result).headline(result) for result in results.values()))
    sizes = " or ".join(dict.fromkeys(f"{result.samples:,}" for result in results.values()))
    doubt = SUSPECT_NOTE * any(result.is_suspect for result in results.values())
    apart = ", and those of one budget stand side by side" if len(results) > 1 else ""
    caption = (
        f"Robust accuracy under {attacks} against the {first.norm} budget, on {sizes} images. "
        f"Bars are 95% intervals over the images{apart}. {doubt}"
    )
    data = [
        {"setting": name, **dict(zip(_COLUMNS, point, strict=True))}
        for name, points in curves.items()
        for point in points
    ]
    height = height_with_legend(names) if len(names) > 1 else HEIGHT
    return Plot("budgets", caption.strip(), data, paint, height, doubt)
