"""The figures of searches, and of the analyses of a table."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from ra_blocks.records.search_files import Analyses, Box, LiveSearchLog, TableSearchLog
from ra_blocks.report.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Picture,
    cost_axis,
    draw_front,
    heat_map,
    legend_below,
    picture,
    shorten,
    whole_number_ticks,
)
from ra_blocks.report.search_tables import runs_by_algorithm, scored_trials
from ra_blocks.search.benchmark import best_so_far
from ra_blocks.search.table import is_accuracy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COSTS = {"params": "Parameters", "macs": "MACs"}
_MAX_BOX_PLOTS = 12


def _scale_and_label(metric: str) -> tuple[float, str]:
    return (100, f"{metric} (%)") if is_accuracy(metric) else (1, _COSTS.get(metric, metric))


def search_curves(log: TableSearchLog) -> Picture:
    objective, algorithms = log["settings"]["objective"], runs_by_algorithm(log)
    scale, label = _scale_and_label(objective)

    def draw(figure: "Figure") -> None:
        from scipy.special import stdtrit

        axes, lines, early = figure.subplots(), [], []
        for runs in algorithms.values():
            curves = scale * best_so_far(runs)
            queries, mean = np.arange(1, curves.shape[1] + 1), curves.mean(0)
            lines += axes.plot(queries, mean)
            early.append(mean[len(mean) // 25])
            if len(runs) > 1:
                half_width = stdtrit(len(runs) - 1, 0.975) * curves.std(0, ddof=1) / math.sqrt(len(runs))
                axes.fill_between(
                    queries,
                    mean - half_width,
                    mean + half_width,
                    color=lines[-1].get_color(),
                    alpha=0.15,
                    linewidth=0,
                )
        optimum = scale * log["optima"][objective]
        lines.append(axes.axhline(optimum, color=GREY, linestyle="--", linewidth=1))
        if (worst := max(early, key=lambda value: abs(value - optimum))) != optimum:
            axes.set_ylim(*sorted([worst, optimum + 0.08 * (optimum - worst)]))
        axes.set(xlabel="Queries", ylabel=f"Best {label}")
        legend_below(figure, lines, [*algorithms, "optimum"])

    caption = "The best value against queries: the mean over seeds, with its 95% interval."
    return picture("search", caption, draw, 3.7, log["table"])


def trial_figures(log: LiveSearchLog) -> list[Picture]:
    finished, stopped = scored_trials(log, "finished"), scored_trials(log, "stopped")
    values, label = [100 * value for _, value in finished], _scale_and_label(log["settings"]["objective"])[1]

    def against(key: Literal["number", "params", "macs"]) -> Picture:
        title = _COSTS.get(key, "Trials")

        def draw(figure: "Figure") -> None:
            axes, xs = figure.subplots(), [trial[key] for trial, _ in finished]
            handles = [axes.scatter(xs, values, color=BLUE, zorder=3), draw_front(axes, xs, values)]
            if stopped:
                points = [trial[key] for trial, _ in stopped], [100 * value for _, value in stopped]
                handles.append(axes.scatter(*points, marker="x", color=ORANGE))
            cost_axis(axes, title, xs)
            whole_number_ticks(axes.xaxis)
            axes.set_ylabel(label)
            names = ["finished", "best so far" if key == "number" else "front", "stopped early"]
            legend_below(figure, handles, names[: len(handles)])

        return picture("search" if key == "number" else f"front-{key}", f"{title} and the objective.", draw)

    return [against("number"), against("params"), against("macs")] if finished else []


def _scatter(analyses: Analyses, metrics: Sequence[str]) -> Picture:
    points = {name: np.array(values, dtype=float) for name, values in analyses["points"].items()}
    style = {"s": 1.5, "alpha": 0.25, "rasterized": True} if analyses["networks"] > 1000 else {"s": 14}

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(len(metrics), 2, sharex="col", sharey="row", squeeze=False)
        for row, metric in zip(grid, metrics, strict=True):
            for axes, (cost, title) in zip(row, _COSTS.items(), strict=True):
                axes.scatter(points[cost], 100 * points[metric], color=BLUE, linewidths=0, **style)
                cost_axis(axes, title if metric == metrics[-1] else "", points[cost].tolist())
            row[0].set_ylabel(_scale_and_label(metric)[1], fontsize="small")

    caption = "Accuracy against parameters and MACs. Each dot is a network."
    return picture("accuracy-by-cost", caption, draw, 0.8 + 1.3 * len(metrics), analyses["table"])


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
        _scale_and_label(metric),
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
            if metric in _COSTS:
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
    source, accuracies = analyses["table"], [m for m in analyses["points"] if m not in _COSTS]
    shown = [m for m in accuracies if m.startswith("test_")] or accuracies
    pictures = [_scatter(analyses, shown)] if shown else []
    boxed = dict.fromkeys([*shown[:1], *[m for m in shown if m != "test_corruption"][-1:], *_COSTS])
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

    def corruptions(figure: "Figure") -> None:
        values = 100 * np.array(list(analyses["corruptions"].values()), dtype=float)
        heat_map(figure, values, list(analyses["corruptions"]), range(1, 6), 1, cmap="Blues")
        figure.axes[0].set_xlabel("Severity")

    if analyses["best_epochs"]:
        pictures.append(
            picture("best-epochs", "When the networks were at their best.", best_epochs, 2.8, source)
        )
    if analyses["corruptions"]:
        pictures.append(
            picture("corruptions", "Mean accuracy (%) under each corruption.", corruptions, 4.8, source)
        )
    return pictures
