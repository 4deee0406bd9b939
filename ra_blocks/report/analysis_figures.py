"""The figures of a table's analyses, after NARes's appendix."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ra_blocks.records.search_files import Analyses, Box
from ra_blocks.report.canvas import BLUE, HEIGHT, ORANGE, Plot, legend_below, panels, series, shorten
from ra_blocks.report.drawing import cost_axis, count_ticks, heat_map, heat_map_height, whole_number_ticks
from ra_blocks.report.metric_names import COST_NAMES, metric_parts, scale_and_label, short_label
from ra_blocks.search.table import is_accuracy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BOX_PLOTS, _MAX_BOX_LABELS = 12, 6
_CORRELATION: dict[str, Any] = {
    "label": "Rank correlation",
    "digits": 2,
    "cmap": "cividis",
    "vmin": -1,
    "vmax": 1,
}


def _plot(
    analyses: Analyses,
    name: str,
    caption: str,
    data: Sequence[Mapping[str, object]],
    paint: Callable[["Axes"], None],
    height: float = HEIGHT,
) -> Plot:
    """A figure with the table's name written on it, so that a copy still shows where it is from."""
    return Plot(name, f"{caption} From {analyses['table']}.", data, paint, height + 0.15, analyses["table"])


def _points(analyses: Analyses, rows: Sequence[int] | slice = slice(None)) -> dict[str, np.ndarray]:
    return {name: np.array(values, dtype=float)[rows] for name, values in analyses["points"].items()}


def _rows(points: Mapping[str, np.ndarray], metrics: Sequence[str]) -> list[dict[str, object]]:
    """A row for each network, in the table's own names and units."""
    columns = [np.ma.masked_invalid(points[metric]).tolist() for metric in metrics]
    return [dict(zip(metrics, row, strict=True)) for row in zip(*columns, strict=True)]


def _dots(analyses: Analyses) -> dict[str, Any]:
    """The style of a scatter plot. The more networks there are, the smaller and fainter are the dots."""
    size = min(max(3000 / analyses["networks"], 1), 8)
    style = {"s": size, "alpha": min(size / 4, 1), "rasterized": analyses["networks"] > 1000}
    return {"color": BLUE, "linewidths": 0, **style}


def _by_cost(
    analyses: Analyses,
    name: str,
    caption: str,
    metrics: Sequence[str],
    points: Mapping[str, np.ndarray],
    *,
    ranked: bool = False,
) -> Plot:
    """A row for each metric, against parameters and against MACs, or against their ranks."""

    def paint(whole: "Axes") -> None:
        from scipy.stats import rankdata

        grid = panels(whole, len(metrics), 2, sharex="col", sharey="row")
        for row, metric in zip(grid, metrics, strict=True):
            scale, label = scale_and_label(metric, "\n")
            for axes, (cost, title) in zip(row, COST_NAMES.items(), strict=True):
                xs = rankdata(points[cost]) if ranked else points[cost]
                span = [0, len(xs)] if ranked else xs.tolist()  # Ranks stay on a linear axis.
                axes.scatter(xs, scale * points[metric], **_dots(analyses))
                cost_axis(axes, f"{title}, by rank" if ranked else title, span, 3)
                axes.xaxis.label.set_visible(metric == metrics[-1])
                whole_number_ticks(axes.xaxis)
            row[0].set_ylabel(label, fontsize="small")

    data = _rows(points, [*COST_NAMES, *metrics])
    return _plot(analyses, name, f"{caption} Each dot is a network.", data, paint, 0.45 + 1.15 * len(metrics))


def _scatters(analyses: Analyses, shown: Sequence[str]) -> list[Plot]:
    points, costs = _points(analyses), "against parameters and MACs"
    validated = [metric for metric in points if metric.startswith("val_")]
    attacked = [m for m in validated if is_accuracy(m) and not m.endswith(("_clean", "_stable"))]
    plots = [_by_cost(analyses, "accuracy-by-cost", f"Accuracy {costs}.", shown, points)] if shown else []
    if validated and validated != shown:
        plots.append(
            _by_cost(analyses, "validation-by-cost", f"Validation metrics {costs}.", validated, points)
        )
    if attacked:
        caption = "Robust validation accuracy against the ranks of parameters and MACs."
        plots.append(_by_cost(analyses, "validation-by-rank", caption, attacked, points, ranked=True))
    subspaces = analyses.get("subspaces", {}) if shown else {}
    for name, rows in subspaces.items():
        stem = f"subspace-{name.split()[0]}"
        caption = f"Accuracy {costs}, in the sub-space with every {name}."
        plots.append(_by_cost(analyses, stem, caption, shown, _points(analyses, rows)))
    return plots


def _sizes(analyses: Analyses) -> Plot:
    points = _points(analyses)

    def paint(axes: "Axes") -> None:
        axes.scatter(points["params"], points["macs"], **_dots(analyses))
        cost_axis(axes, "Parameters", points["params"].tolist())
        axes.set_ylabel("MACs")
        count_ticks(axes.yaxis)

    caption = "The MACs and parameters of each network."
    return _plot(analyses, "sizes", caption, _rows(points, list(COST_NAMES)), paint)


def _validation_against_test(analyses: Analyses) -> list[Plot]:
    points = _points(analyses)
    pairs = {m: test for m in points if m.startswith("val_") and (test := f"test_{m[4:]}") in points}

    def paint(whole: "Axes") -> None:
        for axes, pair in zip(panels(whole, len(pairs), 1).flat, pairs.items(), strict=True):
            (scale, across), (_, up) = scale_and_label(pair[0]), scale_and_label(pair[1], "\n")
            axes.scatter(*(scale * points[metric] for metric in pair), **_dots(analyses))
            axes.set(xlabel=across, ylabel=up)

    caption = "Test accuracy against validation accuracy. Each dot is a network."
    data = _rows(points, [*pairs, *pairs.values()])
    return [_plot(analyses, "validation-and-test", caption, data, paint, 1.5 * len(pairs))] if pairs else []


def _learning_curves(analyses: Analyses) -> list[Plot]:
    networks = analyses.get("curves", {})
    if not any(len(values) > 1 for curves in networks.values() for values in curves.values()):
        return []
    metrics = list(dict.fromkeys(metric for curves in networks.values() for metric in curves))

    def paint(whole: "Axes") -> None:
        grid, lines = panels(whole, 2, len(networks), sharex=True, sharey="row"), {}
        for (losses, accuracies), (name, curves) in zip(grid.T, networks.items(), strict=True):
            for metric, values in curves.items():
                axes = accuracies if is_accuracy(metric) else losses
                ys = scale_and_label(metric)[0] * np.array(values, dtype=float)
                style = series(metrics.index(metric)) | {"markersize": 3, "markevery": max(len(ys) // 5, 1)}
                (lines[metric],) = axes.plot(np.arange(len(ys)) + 1, ys, **style)
            losses.set_title(shorten(name, 22))
            accuracies.set_xlabel("Epoch")
            whole_number_ticks(accuracies.xaxis)
        grid[0, 0].set_ylabel("Loss")
        grid[1, 0].set_ylabel("Accuracy (%)")
        for column, axes in enumerate(grid[1]):  # The legend is shared out among the lower panels.
            if own := list(lines)[column :: len(networks)]:
                legend_below(axes, [lines[m] for m in own], list(map(short_label, own)), columns=1)

    data = [
        {"network": name, "metric": metric, "epoch": epoch, "value": value}
        for name, curves in networks.items()
        for metric, values in curves.items()
        for epoch, value in enumerate(values, 1)
    ]
    caption = "The learning curves of the networks with the fewest and the most MACs."
    return [_plot(analyses, "learning-curves", caption, data, paint, 3.4)]


def _by_corruption(
    analyses: Analyses,
    name: str,
    caption: str,
    values: Mapping[str, Sequence[float | None]],
    scale: int,
    **style: Any,
) -> Plot:
    labels = [kind.replace("_", " ") for kind in values], range(1, 6)

    def paint(axes: "Axes") -> None:
        heat_map(axes, scale * np.array(list(values.values()), dtype=float), *labels, **style)
        axes.set_xlabel("Severity")

    column = style["label"].lower()
    data = [
        {"corruption": kind, "severity": severity, column: None if value is None else scale * value}
        for kind, row in values.items()
        for severity, value in enumerate(row, 1)
    ]
    return _plot(analyses, name, caption, data, paint, heat_map_height(*labels))


def _box_statistics(box: Box, scale: float) -> dict[str, float]:
    """A box under the names that matplotlib's `bxp` takes."""
    return {
        "whislo": scale * box["low"],
        "q1": scale * box["q1"],
        "med": scale * box["median"],
        "q3": scale * box["q3"],
        "whishi": scale * box["high"],
        "mean": scale * box["mean"],
    }


def _boxes(analyses: Analyses, metric: str) -> Plot:
    entries = dict(list(analyses["boxes"][metric].items())[:_MAX_BOX_PLOTS])
    rows = math.ceil(len(entries) / 2)

    def paint(whole: "Axes") -> None:
        grid = panels(whole, rows, min(len(entries), 2), sharey=True)
        scale, label = scale_and_label(metric, "\n")
        for axes, (entry, boxes) in zip(grid.flat, entries.items(), strict=False):
            axes.bxp(
                [_box_statistics(box, scale) for box in boxes],
                showfliers=False,
                showmeans=True,
                meanprops={"marker": "+", "markeredgecolor": ORANGE},
                medianprops={"color": BLUE},
            )
            places = range(0, len(boxes), math.ceil(len(boxes) / _MAX_BOX_LABELS))
            values = [shorten(boxes[place]["value"], 9) for place in places]
            is_crowded = sum(len(value) + 1 for value in values) > 20
            axes.set_xticks([place + 1 for place in places], values, rotation=45 if is_crowded else 0)
            axes.set_xlabel(shorten(entry, 22))
            if metric in COST_NAMES:
                count_ticks(axes.yaxis)
        for axes in grid.flat[len(entries) :]:
            axes.set_axis_off()
        for axes in grid[:, 0]:
            axes.set_ylabel(label, fontsize="small")

    caption = (
        f"{scale_and_label(metric)[1]} for each value of each design choice. "
        "A box shows the range, the quartiles and the mean (+)."
    )
    data = [{"entry": entry, **box} for entry, boxes in entries.items() for box in boxes]
    return _plot(analyses, f"boxes-{metric}", caption, data, paint, 0.1 + 1.45 * rows)


def _spearman(analyses: Analyses, name: str) -> Plot:
    metrics, matrix = analyses["spearman"][name]["metrics"], analyses["spearman"][name]["matrix"]
    labels = list(map(short_label, metrics))

    def paint(axes: "Axes") -> None:
        heat_map(axes, np.array(matrix, dtype=float), labels, labels, **_CORRELATION)

    caption = f"Spearman's rank correlations over the networks: {name}."
    data = [
        {"metric": m, **dict(zip(metrics, row, strict=True))} for m, row in zip(metrics, matrix, strict=True)
    ]
    return _plot(analyses, f"spearman-{name}", caption, data, paint, heat_map_height(labels, labels))


def _best_epochs(analyses: Analyses) -> list[Plot]:
    counts = {epoch + 1: networks for epoch, networks in analyses["best_epochs"]}

    def paint(axes: "Axes") -> None:
        axes.bar(list(counts), list(counts.values()), color=BLUE)
        axes.set(xlabel="Best epoch, counted from 1", ylabel="Networks")
        whole_number_ticks(axes.xaxis)
        whole_number_ticks(axes.yaxis)

    data = [{"best epoch": epoch, "networks": networks} for epoch, networks in counts.items()]
    caption = "How many networks were at their best in each epoch."
    return [_plot(analyses, "best-epochs", caption, data, paint)] if counts.keys() - {1} else []


def analysis_figures(analyses: Analyses) -> list[Plot]:
    smoothness = [m for m in analyses["points"] if m.endswith(("_stable", "_lipschitz"))]
    accuracies = [m for m in analyses["points"] if m not in (*COST_NAMES, *smoothness)]
    shown = [m for m in accuracies if m.startswith("test_")] or accuracies
    plots = [_sizes(analyses), *_scatters(analyses, shown), *_validation_against_test(analyses)]
    plots += _learning_curves(analyses)
    if tested := [m for m in smoothness if m.startswith("test_")]:
        caption = "Stable accuracy and the empirical Lipschitz constant against parameters and MACs."
        plots.append(_by_cost(analyses, "stability-by-cost", caption, tested, _points(analyses)))
    clean, strongest_attack = shown[:1], [m for m in shown if m != "test_corruption"][-1:]
    boxed = dict.fromkeys([*clean, *strongest_attack, *tested, *COST_NAMES])
    plots += [_boxes(analyses, metric) for metric in boxed if analyses["boxes"][metric]]
    plots += [_spearman(analyses, name) for name, m in analyses["spearman"].items() if len(m["metrics"]) > 1]
    plots += _best_epochs(analyses)
    if means := analyses["corruptions"]:
        caption = "Mean accuracy under each corruption."
        plots.append(
            _by_corruption(analyses, "corruptions", caption, means, 100, label="Accuracy (%)", digits=1)
        )
    for metric, values in analyses.get("corruption_spearman", {}).items():
        what = " ".join(metric_parts(metric))
        caption = f"{what}: Spearman's rank correlation with the accuracy under each corruption."
        plots.append(
            _by_corruption(analyses, f"corruptions-and-{metric}", caption, values, 1, **_CORRELATION)
        )
    return plots
