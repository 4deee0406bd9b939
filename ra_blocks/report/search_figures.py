"""The figures of searches."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from ra_blocks.records.search_files import LiveSearchLog, SearchRun, TableSearchLog
from ra_blocks.report.canvas import BLUE, GREY, ORANGE, Plot, height_with_legend, legend_below, series
from ra_blocks.report.difference import mean_half_width
from ra_blocks.report.drawing import cost_axis, differ_in_cost, draw_front, whole_number_ticks
from ra_blocks.report.metric_names import COST_NAMES, scale_and_label
from ra_blocks.report.search_tables import ScoredTrial, runs_by_algorithm, scored_trials
from ra_blocks.search.benchmark import best_so_far

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TrialKey = Literal["number", "params", "macs"]


def _mean_curve(runs: Sequence[SearchRun], scale: float) -> np.ndarray:
    """The mean best value after each query, then the two ends of its 95% interval, as three rows."""
    curves = scale * best_so_far(runs)
    mean, half = curves.mean(0), mean_half_width(curves) if len(runs) > 1 else math.nan
    return np.array([mean, mean - half, mean + half])


def search_curves(log: TableSearchLog) -> Plot:
    objective = log["settings"]["objective"]
    scale, label = scale_and_label(objective, "\n")
    curves = {name: _mean_curve(runs, scale) for name, runs in runs_by_algorithm(log).items()}
    names, optimum = [*curves, "optimum"], scale * log["optima"][objective]

    def paint(axes: "Axes") -> None:
        lines, early = [], []
        for index, (mean, low, high) in enumerate(curves.values()):
            queries = np.arange(1, len(mean) + 1)
            spacing = max(len(mean) // 5, 1)
            first = index * spacing // len(curves)  # Lines that coincide still show their own markers.
            lines += axes.plot(queries, mean, markevery=(first, spacing), **series(index))
            axes.fill_between(queries, low, high, color=lines[-1].get_color(), alpha=0.12, linewidth=0)
            early.append(mean[len(mean) // 25])
        lines.append(axes.axhline(optimum, color=GREY, linewidth=0.8))
        # The first few queries are far from the optimum, and would leave no room to tell the lines apart.
        if gap := max((optimum - value for value in early), key=abs):
            axes.set_ylim(*sorted([optimum - 1.05 * gap, optimum + 0.08 * gap]))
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


def _against_trials(log: LiveSearchLog, key: TrialKey, name: str, caption: str) -> Plot:
    """Each trial's objective against its `key`, with the best value up to each x as a line."""
    finished, stopped = scored_trials(log, "finished"), scored_trials(log, "stopped")
    objective = log["settings"]["objective"]
    names = ["finished", "best so far" if key == "number" else "Pareto front"]
    if stopped:
        names.append("stopped early")

    def points(trials: Sequence[ScoredTrial]) -> tuple[list[int], list[float]]:
        return [trial[key] for trial, _ in trials], [100 * value for _, value in trials]

    def paint(axes: "Axes") -> None:
        xs, ys = points(finished)
        handles = [axes.scatter(xs, ys, s=14, color=BLUE, zorder=3), draw_front(axes, xs, ys)]
        if stopped:
            handles.append(axes.scatter(*points(stopped), s=14, marker="x", color=ORANGE))
        cost_axis(axes, COST_NAMES.get(key, "Trial"), xs)
        whole_number_ticks(axes.xaxis)
        axes.set_ylabel(scale_and_label(objective, "\n")[1])
        legend_below(axes, handles, names)

    data = [
        {
            "trial": trial["number"],
            "status": trial["status"],
            "parameters": trial["params"],
            "MACs": trial["macs"],
            f"{objective} %": 100 * value,
        }
        for trial, value in (*finished, *stopped)
    ]
    return Plot(name, caption, data, paint, height_with_legend(names))


def trial_figures(log: LiveSearchLog) -> list[Plot]:
    """The trials in order, and against each cost that they differ in."""
    if not (finished := scored_trials(log, "finished")):
        return []
    plots = [_against_trials(log, "number", "search", "The objective of each trial.")]
    costs: dict[TrialKey, str] = {"params": "parameters", "macs": "MACs"}
    for key, cost in costs.items():
        if differ_in_cost([trial[key] for trial, _ in (*finished, *scored_trials(log, "stopped"))]):
            caption = f"The objective of each trial, against its {cost}."
            plots.append(_against_trials(log, key, f"front-{key}", caption))
    return plots
