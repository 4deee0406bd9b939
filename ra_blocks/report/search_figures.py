"""The figures of searches."""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from ra_blocks.records.search_files import LiveSearchLog, TableSearchLog
from ra_blocks.report.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Picture,
    cost_axis,
    draw_front,
    legend_below,
    picture,
    whole_number_ticks,
)
from ra_blocks.report.search_tables import runs_by_algorithm, scored_trials
from ra_blocks.search.benchmark import best_so_far
from ra_blocks.search.table import is_accuracy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COST_NAMES = {"params": "Parameters", "macs": "MACs"}


def scale_and_label(metric: str) -> tuple[float, str]:
    return (100, f"{metric} (%)") if is_accuracy(metric) else (1, COST_NAMES.get(metric, metric))


def search_curves(log: TableSearchLog) -> Picture:
    objective, algorithms = log["settings"]["objective"], runs_by_algorithm(log)
    scale, label = scale_and_label(objective)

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
    values, label = [100 * value for _, value in finished], scale_and_label(log["settings"]["objective"])[1]

    def against(key: Literal["number", "params", "macs"]) -> Picture:
        title = COST_NAMES.get(key, "Trials")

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
