"""The figures of a table's analyses, after NARes's appendix."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ra_blocks.records.search_files import Analyses, Box
from ra_blocks.report.drawing import (
    BLUE,
    ORANGE,
    Picture,
    cost_axis,
    heat_map,
    legend_below,
    picture,
    shorten,
    whole_number_ticks,
)
from ra_blocks.report.search_figures import COST_NAMES, scale_and_label
from ra_blocks.search.table import is_accuracy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_BOX_PLOTS = 12


def _points(analyses: Analyses, rows: Sequence[int] | slice = slice(None)) -> dict[str, np.ndarray]:
    return {name: np.array(values, dtype=float)[rows] for name, values in analyses["points"].items()}


def _dots(analyses: Analyses) -> dict[str, Any]:
    style = {"s": 1.5, "alpha": 0.25, "rasterized": True} if analyses["networks"] > 1000 else {"s": 14}
    return {"color": BLUE, "linewidths": 0, **style}


def _by_cost(
    analyses: Analyses,
    name: str,
    caption: str,
    metrics: Sequence[str],
    points: Mapping[str, np.ndarray],
    *,
    ranked: bool = False,
) -> Picture:
    """A row for each metric, against parameters and against MACs, or against their ranks."""

    def draw(figure: "Figure") -> None:
        from scipy.stats import rankdata

        grid = figure.subplots(len(metrics), 2, sharex="col", sharey="row", squeeze=False)
        for row, metric in zip(grid, metrics, strict=True):
            scale, label = scale_and_label(metric)
            for axes, (cost, title) in zip(row, COST_NAMES.items(), strict=True):
                xs = rankdata(points[cost]) if ranked else points[cost]
                axes.scatter(xs, scale * points[metric], **_dots(analyses))
                if ranked:
                    axes.set_xlabel(f"{title}, by rank" * (metric == metrics[-1]))
                else:
                    cost_axis(axes, title * (metric == metrics[-1]), xs.tolist())
            row[0].set_ylabel(label.replace("_s", "\ns").replace("_l", "\nl"), fontsize="small")

    return picture(
        name, f"{caption} Each dot is a network.", draw, 0.8 + 1.3 * len(metrics), analyses["table"]
    )


def _scatters(analyses: Analyses, shown: Sequence[str]) -> list[Picture]:
    points, costs = _points(analyses), "against parameters and MACs"
    validated = [metric for metric in points if metric.startswith("val_")]
    attacked = [m for m in validated if is_accuracy(m) and not m.endswith(("_clean", "_stable"))]
    pictures = [_by_cost(analyses, "accuracy-by-cost", f"Accuracy {costs}.", shown, points)] if shown else []
    if validated and validated != shown:
        pictures.append(_by_cost(analyses, "validation-by-cost", f"Validation {costs}.", validated, points))
    if attacked:
        caption = "Robust validation accuracy against the ranks of parameters and MACs."
        pictures.append(_by_cost(analyses, "validation-by-rank", caption, attacked, points, ranked=True))
    for name, rows in analyses.get("subspaces", {}).items() if shown else ():
        caption = f"Accuracy {costs}, in the sub-space with every {name}."
        pictures.append(
            _by_cost(analyses, f"subspace-{name.split()[0]}", caption, shown, _points(analyses, rows))
        )
    return pictures


def _sizes(analyses: Analyses) -> Picture:
    def draw(figure: "Figure") -> None:
        from matplotlib.ticker import EngFormatter

        axes, points = figure.subplots(), _points(analyses)
        axes.scatter(points["params"], points["macs"], **_dots(analyses))
        cost_axis(axes, "Parameters", points["params"].tolist())
        axes.set_ylabel("MACs")
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))

    return picture("sizes", "The MACs and parameters of each network.", draw, 3, analyses["table"])


def _validation_against_test(analyses: Analyses) -> list[Picture]:
    points = _points(analyses)
    pairs = {m: test for m in points if m.startswith("val_") and (test := f"test_{m[4:]}") in points}

    def draw(figure: "Figure") -> None:
        for axes, pair in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs.items(), strict=True):
            axes.scatter(*(100 * points[metric] for metric in pair), **_dots(analyses))
            axes.set(xlabel=scale_and_label(pair[0])[1], ylabel=scale_and_label(pair[1])[1])

    caption = "Test accuracy against validation accuracy. Each dot is a network."
    return [picture("validation-and-test", caption, draw, 2.3, analyses["table"])] if pairs else []


def _learning_curves(analyses: Analyses) -> list[Picture]:
    networks = analyses.get("curves", {})

    def draw(figure: "Figure") -> None:
        grid, lines = figure.subplots(2, len(networks), sharex=True, sharey="row", squeeze=False), {}
        for (losses, accuracies), (name, curves) in zip(grid.T, networks.items(), strict=True):
            for index, (metric, values) in enumerate(curves.items()):
                axes, ys = accuracies if is_accuracy(metric) else losses, np.array(values, dtype=float)
                epochs, scale = np.arange(1, len(ys) + 1), scale_and_label(metric)[0]
                (lines[metric],) = axes.plot(epochs, scale * ys, ".-", color=f"C{index}", markersize=3)
            losses.set_title(shorten(name))
            accuracies.set_xlabel("Epoch")
            whole_number_ticks(accuracies.xaxis, min_ticks=1)
        grid[0, 0].set_ylabel("Loss")
        grid[1, 0].set_ylabel("Accuracy (%)")
        legend_below(figure, list(lines.values()), list(lines))

    caption = "The learning curves of the networks with the fewest and the most MACs."
    return (
        [picture("learning-curves", caption, draw, 4.2, analyses["table"])] if any(networks.values()) else []
    )


def _by_corruption(
    analyses: Analyses,
    name: str,
    caption: str,
    values: Mapping[str, Sequence[float | None]],
    scale: int,
    **colours: Any,
) -> Picture:
    def draw(figure: "Figure") -> None:
        cells = scale * np.array(list(values.values()), dtype=float)
        heat_map(figure, cells, list(values), range(1, 6), 1 if scale > 1 else 2, **colours)
        figure.axes[0].set_xlabel("Severity")

    return picture(name, caption, draw, 4.8, analyses["table"])


def _box_statistics(box: Box, scale: float) -> dict[str, str | float]:
    """A box under the names that matplotlib's `bxp` takes."""
    return {
        "label": shorten(box["value"], 9),
        "whislo": scale * box["low"],
        "q1": scale * box["q1"],
        "med": scale * box["median"],
        "q3": scale * box["q3"],
        "whishi": scale * box["high"],
        "mean": scale * box["mean"],
    }


def _boxes(analyses: Analyses, metric: str) -> Picture:
    entries, (scale, label) = (
        dict(list(analyses["boxes"][metric].items())[:_MAX_BOX_PLOTS]),
        scale_and_label(metric),
    )
    rows = math.ceil(len(entries) / 2)

    def draw(figure: "Figure") -> None:
        from matplotlib.ticker import EngFormatter

        for place, (entry, boxes) in enumerate(entries.items(), 1):
            axes = figure.add_subplot(rows, min(len(entries), 2), place, sharey=next(iter(figure.axes), None))
            axes.bxp(
                [_box_statistics(box, scale) for box in boxes],
                showfliers=False,
                showmeans=True,
                meanprops={"marker": "+", "markeredgecolor": ORANGE},
                medianprops={"color": BLUE},
            )
            axes.set_xlabel(shorten(entry))
            axes.tick_params(labelsize="small" if len(boxes) < 7 else "xx-small")
            if metric in COST_NAMES:
                axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        figure.supylabel(label, fontsize="medium")

    caption = f"{label} at each value of each entry: the range, quartiles and mean (+)."
    return picture(f"boxes-{metric}", caption, draw, 0.7 + 1.45 * rows, analyses["table"])


def _spearman(analyses: Analyses, name: str) -> Picture:
    correlations = analyses["spearman"][name]
    metrics, matrix = correlations["metrics"], np.array(correlations["matrix"], dtype=float)

    def draw(figure: "Figure") -> None:
        heat_map(figure, matrix, metrics, metrics, 2, cmap="RdBu", vmin=-1, vmax=1)

    caption = f"Spearman's rank correlations over the networks: {name}."
    return picture(f"spearman-{name}", caption, draw, 1.6 + 0.25 * len(metrics), analyses["table"])


def analysis_figures(analyses: Analyses) -> list[Picture]:
    source = analyses["table"]
    smoothness = [m for m in analyses["points"] if m.endswith(("_stable", "_lipschitz"))]
    accuracies = [m for m in analyses["points"] if m not in (*COST_NAMES, *smoothness)]
    shown = [m for m in accuracies if m.startswith("test_")] or accuracies
    pictures = [_sizes(analyses), *_scatters(analyses, shown), *_validation_against_test(analyses)]
    pictures += _learning_curves(analyses)
    if tested := [m for m in smoothness if m.startswith("test_")]:
        caption = "Stable accuracy and the empirical Lipschitz constant against parameters and MACs."
        pictures.append(_by_cost(analyses, "stability-by-cost", caption, tested, _points(analyses)))
    boxed = dict.fromkeys(
        [*shown[:1], *[m for m in shown if m != "test_corruption"][-1:], *tested, *COST_NAMES]
    )
    pictures += [_boxes(analyses, metric) for metric in boxed if analyses["boxes"][metric]]
    pictures += [
        _spearman(analyses, name) for name, m in analyses["spearman"].items() if len(m["metrics"]) > 1
    ]

    def best_epochs(figure: "Figure") -> None:
        axes = figure.subplots()
        epochs, networks = zip(*analyses["best_epochs"], strict=True)
        axes.bar([epoch + 1 for epoch in epochs], networks, color=BLUE)
        axes.set(xlabel="Best epoch, counted from 1", ylabel="Networks")
        for axis in (axes.xaxis, axes.yaxis):
            whole_number_ticks(axis, min_ticks=1)

    if analyses["best_epochs"]:
        pictures.append(
            picture("best-epochs", "When the networks were at their best.", best_epochs, 2.8, source)
        )
    if means := analyses["corruptions"]:
        caption = "Mean accuracy (%) under each corruption."
        pictures.append(_by_corruption(analyses, "corruptions", caption, means, 100, cmap="Blues"))
    for metric, values in analyses.get("corruption_spearman", {}).items():
        caption = f"Spearman's rank correlation of {metric} with the accuracy under each corruption."
        name = f"corruptions-and-{metric}"
        pictures.append(_by_corruption(analyses, name, caption, values, 1, cmap="RdBu", vmin=-1, vmax=1))
    return pictures
