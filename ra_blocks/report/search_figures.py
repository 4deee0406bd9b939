"""The figures of searches."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from ra_blocks.evaluation.canvas import BLUE, GREY, ORANGE, Plot, height_with_legend, legend_below, series
from ra_blocks.records.search_files import LiveSearchLog, SearchRun, TableSearchLog
from ra_blocks.report.drawing import cost_axis, differ_in_cost, draw_front, whole_number_ticks
from ra_blocks.report.metric_names import COST_NAMES, scale_and_label
from ra_blocks.report.search_tables import runs_by_algorithm, scored_trials
from ra_blocks.search.benchmark import best_so_far

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _mean_curve(runs: Sequence[SearchRun], scale: float) -> np.ndarray:
    """The mean best value after each query, then the two ends of its 95% interval, as three rows."""
    from scipy.special import stdtrit

    curves, seeds = scale * best_so_far(runs), len(runs)
    half = stdtrit(seeds - 1, 0.975) * curves.std(0, ddof=1) / math.sqrt(seeds) if seeds > 1 else math.nan
    return np.array([mean := curves.mean(0), mean - half, mean + half])


def search_curves(log: TableSearchLog) -> Plot:
    objective = log["settings"]["objective"]
    scale, label = scale_and_label(objective, "\n")
    curves = {name: _mean_curve(runs, scale) for name, runs in runs_by_algorithm(log).items()}
    names, optimum = [*curves, "optimum"], scale * log["optima"][objective]

    def paint(axes: "Axes") -> None:
        lines, early = [], []
        for index, (mean, low, high) in enumerate(curves.values()):
            queries = np.arange(1, len(mean) + 1)
            lines += axes.plot(queries, mean, markevery=max(len(mean) // 5, 1), **series(index))
            axes.fill_between(queries, low, high, color=lines[-1].get_color(), alpha=0.12, linewidth=0)
            early.append(mean[len(mean) // 25])
        lines.append(axes.axhline(optimum, color=GREY, linewidth=0.8))
        if (worst := max(early, key=lambda value: abs(value - optimum))) != optimum:
            axes.set_ylim(*sorted([worst, optimum + 0.08 * (optimum - worst)]))
        axes.set(xlabel="Queries", ylabel=label)
        whole_number_ticks(axes.xaxis)
        legend_below(axes, lines, names)

    data = [
        {
            "algorithm": name,
            "queries": query,
            "mean": mean,
            "95% interval low": low,
            "95% interval high": high,
        }
        for name, curve in curves.items()
        for query, (mean, low, high) in enumerate(np.ma.masked_invalid(curve.T).tolist(), 1)
    ]
    caption = f"The best value so far in {log['table']}: the mean over seeds, with its 95% interval."
    return Plot("search", caption, data, paint, height_with_legend(names) + 0.15, log["table"])


def trial_figures(log: LiveSearchLog) -> list[Plot]:
    finished, stopped = scored_trials(log, "finished"), scored_trials(log, "stopped")
    values, objective = [100 * value for _, value in finished], log["settings"]["objective"]

    def against(key: Literal["number", "params", "macs"]) -> list[Plot]:
        title, xs = COST_NAMES.get(key, "Trial"), [trial[key] for trial, _ in finished]
        names = [
            "finished",
            "best so far" if key == "number" else "front",
            *["stopped early"] * bool(stopped),
        ]

        def paint(axes: "Axes") -> None:
            handles = [axes.scatter(xs, values, s=14, color=BLUE, zorder=3), draw_front(axes, xs, values)]
            if stopped:
                points = [trial[key] for trial, _ in stopped], [100 * value for _, value in stopped]
                handles.append(axes.scatter(*points, s=14, marker="x", color=ORANGE))
            cost_axis(axes, title, xs)
            whole_number_ticks(axes.xaxis)
            axes.set_ylabel(scale_and_label(objective, "\n")[1])
            legend_below(axes, handles, names)

        data = [
            {"trial": t["number"], "status": t["status"], "parameters": t["params"], "MACs": t["macs"]}
            | {f"{objective} %": 100 * value}
            for t, value in (*finished, *stopped)
        ]
        name = "search" if key == "number" else f"front-{key}"
        caption = "The objective of each trial" + f", against its {title}" * (key != "number") + "."
        plot = Plot(name, caption.replace("Parameters", "parameters"), data, paint, height_with_legend(names))
        return (
            [plot]
            if key == "number" or differ_in_cost([row[key] for row, _ in (*finished, *stopped)])
            else []
        )

    return [*against("number"), *against("params"), *against("macs")] if finished else []
