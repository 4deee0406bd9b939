"""The tables and figures of searches, and the figures of a table's analyses, after NARes's appendix."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ra_blocks.core.text import printable
from ra_blocks.records.search_files import Analyses, LiveSearchLog, SearchRun, TableSearchLog, Trial
from ra_blocks.report.painters import (
    Drawing,
    Style,
    boxes,
    cloud,
    cost_axis,
    count_ticks,
    differ_in_cost,
    draw_front,
    frame_of,
    heat_map,
    lines,
    panels,
    scatter,
    series,
    whole_number_ticks,
)
from ra_blocks.report.plots import BLUE, GREY, ORANGE, Plot, shorten
from ra_blocks.report.significance import mean_half_width
from ra_blocks.report.tables import MEAN_AND_SD, MISSING, Number, TextTable, mean_and_spread, number
from ra_blocks.report.wording import corruption_name, formal_name
from ra_blocks.search.benchmark import best_so_far
from ra_blocks.search.table import is_accuracy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

COST_NAMES = {"params": "Parameters", "macs": "MACs"}
_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}
_ENDINGS = {"stable": "stable accuracy", "lipschitz": "Lipschitz constant", "loss": "loss"}
_MAX_BOX_PLOTS = 12
_CORRELATION: Style = {"label": "Rank correlation", "digits": 2, "cmap": "cividis", "vmin": -1, "vmax": 1}
_TRIAL_STYLES: dict[str, Style] = {
    "finished": {"color": BLUE, "marker": "o"},
    "stopped early": {"color": ORANGE, "marker": "x"},
}


def metric_parts(metric: str) -> tuple[str, str]:
    """What was measured and its kind, such as `Test PGD-20` and `accuracy` for `test_pgd20`."""
    split, *words = metric.split("_")
    if split not in _SPLITS:
        return COST_NAMES.get(metric, metric.replace("_", " ")), ""
    kind = _ENDINGS[words.pop()] if words and words[-1] in _ENDINGS else "accuracy"
    attack = formal_name(" ".join(word for word in words if word != "accuracy"))
    return f"{_SPLITS[split]} {attack}".strip(), kind


def short_label(metric: str) -> str:
    """The metric's name in a legend or a matrix. It drops the word "accuracy", which most entries share."""
    what, kind = metric_parts(metric)
    what = what.replace("Validation", "Val.")
    return what if kind in ("", "accuracy") else f"{what} {kind.split()[0]}"


def scale_and_label(metric: str, separator: str = " ") -> tuple[float, str]:
    """The factor that a metric is drawn with, and the label of its axis."""
    split, is_ours, version = (parts := metric_parts(metric))[0].partition("ra-blocks")
    if is_ours:  # Its name is too long to share a line.
        return 100, f"{split}accuracy (%){separator}{is_ours}{version}"
    label = separator.join(filter(None, parts))
    return (100, f"{label} (%)") if is_accuracy(metric) else (1, label)


def runs_by_algorithm(log: TableSearchLog) -> dict[str, list[SearchRun]]:
    grouped = defaultdict(list)
    for run in log["runs"]:
        grouped[printable(run["algorithm"])].append(run)
    return grouped


def _metric_cell(runs: Sequence[SearchRun], metric: str, scale: float) -> Number:
    """The mean over the runs. If some of them lack the metric, it says how many have it."""
    values = [value for run in runs if (value := run["metrics"][metric]) is not None]
    cell = mean_and_spread(values, scale)
    return cell.marked(f" (of {len(values)})") if 0 < len(values) < len(runs) else cell


def benchmark_table(log: TableSearchLog) -> TextTable:
    """NARes's Table 6: every metric of the network that each algorithm chose."""
    objective, algorithms = log["settings"]["objective"], runs_by_algorithm(log)
    rows: list[list[str]] = []
    for metric, optimum in log["optima"].items():
        scale = 100 if is_accuracy(metric) else 1
        name = printable(f"{metric} †" if metric == objective else metric)
        cells = [_metric_cell(runs, metric, scale) for runs in algorithms.values()]
        rows.append([name, mean_and_spread([optimum], scale), *cells])
    rows.append(["seeds", MISSING, *(number(len(runs)) for runs in algorithms.values())])
    caption = (
        f"{log['table']}: "
        f"the best network found in up to {log['settings']['queries']} queries by the objective (†). "
        "Mean ± standard deviation over seeds, with accuracies in per cent. Each optimum is the table's best."
    )
    header = ["metric", "optimum", *algorithms]
    return TextTable("benchmark", printable(caption), header, rows, dict.fromkeys(algorithms, MEAN_AND_SD))


def trials_table(log: LiveSearchLog) -> TextTable:
    objective, names = log["settings"]["objective"], list(log["settings"]["space"]["choices"])

    def choices(trial: Trial) -> str:
        return " ".join(
            v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for v in trial["vector"]
        )

    rows = [
        [
            number(trial["number"]),
            printable(trial["status"]),
            MISSING if trial["value"] is None else mean_and_spread([trial["value"]]),
            *map(number, (trial["params"], trial["macs"], trial.get("epochs"))),
            printable(choices(trial)),
        ]
        for trial in log["trials"]
    ]
    caption = f"Trials in order, scored on the validation split. A vector lists {', '.join(names)}."
    header = ["trial", "status", printable(f"{objective} %"), "parameters", "MACs", "epochs", "vector"]
    return TextTable("trials", printable(caption), header, rows)


def _stamp(table: str) -> str:
    """A generated table's name is written on its figures, so that no copy passes for a measurement."""
    return table if "synthetic" in table else ""


def search_curves(log: TableSearchLog) -> Plot:
    objective = log["settings"]["objective"]
    scale, label = scale_and_label(objective, "\n")
    optimum, algorithms = scale * log["optima"][objective], runs_by_algorithm(log)
    rows, markers, early = [], [], []
    for index, (name, runs) in enumerate(algorithms.items()):
        curves = scale * best_so_far(runs)
        means, half = curves.mean(0), mean_half_width(curves) if len(runs) > 1 else math.nan
        points = np.array([means, means - half, means + half]).T.tolist()
        rows += [(name, query, *point) for query, point in enumerate(points, 1)]
        spacing = max(len(means) // 5, 1)
        first = index * spacing // len(algorithms)  # Lines that coincide still show their own markers.
        markers += [query % spacing == first for query in range(len(means))]
        early.append(means[len(means) // 25])
    interval = ["95% interval low", "95% interval high"]
    frame = frame_of(rows).set_axis(["algorithm", "queries", "mean", *interval], axis=1)

    def finish(axes: "Axes") -> Any:
        for index, (_, own) in enumerate(frame.groupby("algorithm", sort=False)):
            band = own[["queries", *interval]].to_numpy(float).T
            axes.fill_between(*band, color=series(index)["color"], alpha=0.12, linewidth=0)
        line = axes.axhline(optimum, color=GREY, linewidth=0.8)
        # The first few queries are far from the optimum, and would leave no room to tell the lines apart.
        if gap := max((optimum - value for value in early), key=abs):
            axes.set_ylim(*sorted([optimum - 1.05 * gap, optimum + 0.08 * gap]))
        whole_number_ticks(axes.xaxis)
        return line

    drawing = lines(frame, "queries", "mean", by="algorithm", xlabel="Queries", ylabel=label, markers=markers)
    caption = f"The best value so far in {log['table']}: the mean over seeds, with its 95% interval."
    return drawing.then(finish, "optimum").plot("search", caption, _stamp(log["table"]))


def _scored_trials(log: LiveSearchLog) -> "DataFrame":
    """The finished trials and then the stopped ones. The last column has the objective, in per cent."""
    rows = [
        (trial["number"], status, trial["params"], trial["macs"], 100 * trial["value"])
        for status in ("finished", "stopped")
        for trial in log["trials"]
        if trial["status"] == status and trial["value"] is not None
    ]
    columns = ["trial", "status", "parameters", "MACs", printable(f"{log['settings']['objective']} %")]
    return frame_of(dict(zip(columns, row, strict=True)) for row in rows).reindex(columns=columns)


def trial_figures(log: LiveSearchLog) -> list[Plot]:
    """Each trial's objective in order, and against each cost that the trials differ in."""
    frame, label = _scored_trials(log), scale_and_label(log["settings"]["objective"], "\n")[1]
    finished, y = frame[frame["status"] == "finished"], frame.columns[-1]
    if finished.empty:
        return []
    by = ["finished" if status == "finished" else "stopped early" for status in frame["status"]]
    styles = {name: style for name, style in _TRIAL_STYLES.items() if name in by}

    def against(x: str, front: str) -> Drawing:
        def finish(axes: "Axes") -> Any:
            line = draw_front(axes, finished[x], finished[y])
            cost_axis(axes, x[0].upper() + x[1:], list(finished[x]))
            whole_number_ticks(axes.xaxis)
            return line

        return scatter(frame, x, y, by=by, styles=styles, ylabel=label).then(finish, front)

    plots = [against("trial", "best so far").plot("search", "The objective of each trial.")]
    for key, cost in (("params", "parameters"), ("macs", "MACs")):
        if differ_in_cost(list(frame[cost])):
            caption = f"The objective of each trial, against its {cost}."
            plots.append(against(cost, "Pareto front").plot(f"front-{key}", caption))
    return plots


def _finished(analyses: Analyses, drawing: Drawing, name: str, caption: str) -> Plot:
    shown = [metric for metric in analyses["missing"] if metric in drawing.frame]
    gaps = "".join(f" {short_label(m)} is missing for {analyses['missing'][m]:,} networks." for m in shown)
    return drawing.plot(name, f"{caption}{gaps} From {analyses['table']}.", _stamp(analyses["table"]))


def _networks(analyses: Analyses, metrics: Sequence[str], rows: Sequence[int] | None = None) -> "DataFrame":
    """A row for each network, or for those in `rows`, in the table's own names and units."""
    frame = frame_of({metric: analyses["points"][metric] for metric in metrics}).astype(float)
    return frame if rows is None else frame.iloc[list(rows)]


def _by_cost(
    analyses: Analyses,
    name: str,
    caption: str,
    metrics: Sequence[str],
    rows: Sequence[int] | None = None,
    *,
    ranked: bool = False,
) -> Plot:
    """A row of panels for each metric, against parameters and against MACs, or against their ranks."""
    frame = _networks(analyses, [*COST_NAMES, *metrics], rows)

    def panel(metric: str, cost: str) -> Drawing:
        (scale, label), xs = scale_and_label(metric, "\n"), frame[cost].rank() if ranked else frame[cost]

        def finish(axes: "Axes") -> None:
            span = [0, len(xs)] if ranked else list(xs)  # Ranks stay on a linear axis.
            cost_axis(axes, COST_NAMES[cost] + ", by rank" * ranked, span, 3)
            axes.xaxis.label.set_visible(metric == metrics[-1])
            whole_number_ticks(axes.xaxis)
            if cost == "params":
                axes.set_ylabel(label, fontsize="small")

        return cloud(frame, xs, scale * frame[metric], analyses["networks"]).then(finish)

    parts = [panel(metric, cost) for metric in metrics for cost in COST_NAMES]
    drawing = panels(frame, parts, 2, 0.45 + 1.15 * len(metrics), sharex="col", sharey="row")
    return _finished(analyses, drawing, name, f"{caption} Each dot is a network.")


def _scatters(analyses: Analyses, shown: Sequence[str]) -> list[Plot]:
    costs = "against parameters and MACs"
    validated = [metric for metric in analyses["points"] if metric.startswith("val_")]
    attacked = [m for m in validated if is_accuracy(m) and not m.endswith(("_clean", "_stable"))]
    plots = [_by_cost(analyses, "accuracy-by-cost", f"Accuracy {costs}.", shown)] if shown else []
    if validated and validated != shown:
        plots.append(_by_cost(analyses, "validation-by-cost", f"Validation metrics {costs}.", validated))
    if attacked:
        caption = "Robust validation accuracy against the ranks of parameters and MACs."
        plots.append(_by_cost(analyses, "validation-by-rank", caption, attacked, ranked=True))
    for name, rows in analyses["subspaces"].items() if shown else ():
        caption = f"Accuracy {costs}, in the sub-space with every {name}."
        plots.append(_by_cost(analyses, f"subspace-{name.split()[0]}", caption, shown, rows))
    return plots


def _sizes(analyses: Analyses) -> Plot:
    frame = _networks(analyses, list(COST_NAMES))

    def finish(axes: "Axes") -> None:
        cost_axis(axes, "Parameters", list(frame["params"]))
        axes.set_ylabel("MACs")
        count_ticks(axes.yaxis)

    drawing = cloud(frame, "params", "macs", analyses["networks"]).then(finish)
    return _finished(analyses, drawing, "sizes", "The MACs and parameters of each network.")


def _validation_against_test(analyses: Analyses) -> list[Plot]:
    points = analyses["points"]
    pairs = {m: test for m in points if m.startswith("val_") and (test := f"test_{m[4:]}") in points}
    if not pairs:
        return []
    frame = _networks(analyses, [*pairs, *pairs.values()])

    def panel(validated: str, tested: str) -> Drawing:
        (scale, across), (_, up) = scale_and_label(validated), scale_and_label(tested, "\n")
        drawing = cloud(frame, scale * frame[validated], scale * frame[tested], analyses["networks"])
        return drawing.then(lambda axes: axes.set(xlabel=across, ylabel=up))

    drawing = panels(frame, [panel(*pair) for pair in pairs.items()], 1, 1.5 * len(pairs))
    caption = "Test accuracy against validation accuracy. Each dot is a network."
    return [_finished(analyses, drawing, "validation-and-test", caption)]


def _learning_curves(analyses: Analyses) -> list[Plot]:
    """A column of two panels for each network: its losses above its accuracies."""
    networks = analyses["curves"]
    if not any(len(values) > 1 for curves in networks.values() for values in curves.values()):
        return []
    frame = frame_of(
        {"network": name, "metric": metric, "epoch": epoch, "value": value}
        for name, curves in networks.items()
        for metric, values in curves.items()
        for epoch, value in enumerate(values, 1)
    )
    metrics = dict.fromkeys(frame["metric"])
    styles: dict[str, Style] = {m: series(index) | {"markersize": 3} for index, m in enumerate(metrics)}
    spacing = max(frame["epoch"].max() // 5, 1)

    def panel(column: int, network: str, is_lower: bool) -> Drawing:
        own = frame[(frame["network"] == network) & (frame["metric"].map(is_accuracy) == is_lower)]
        drawing = lines(
            own,
            "epoch",
            own["value"].astype(float) * (100 if is_lower else 1),
            by="metric",
            xlabel="Epoch" * is_lower,
            ylabel="" if column else "Accuracy (%)" if is_lower else "Loss",
            styles=styles,
            markers=(own["epoch"] - 1) % spacing == 0,
        )
        named = list(styles)[column :: len(networks)] if is_lower else []  # The lower panels share them out.

        def draw(axes: "Axes") -> list[Any]:
            from matplotlib.lines import Line2D

            drawing.draw(axes)
            axes.set_title("" if is_lower else shorten(network, 22))
            whole_number_ticks(axes.xaxis)
            return [Line2D([], [], **styles[metric]) for metric in named]

        return replace(drawing, draw=draw, legend=list(map(short_label, named)), legend_columns=1)

    parts = [
        panel(column, name, is_lower) for is_lower in (False, True) for column, name in enumerate(networks)
    ]
    drawing = panels(frame, parts, len(networks), 3.4, sharex=True, sharey="row")
    caption = "The learning curves of the networks with the fewest and the most MACs."
    return [_finished(analyses, drawing, "learning-curves", caption)]


def _by_corruption(values: Mapping[str, Sequence[float | None]], scale: int, **style: Any) -> Drawing:
    column = style["label"].lower()
    frame = frame_of(
        {"corruption": kind, "severity": severity, column: None if value is None else scale * value}
        for kind, row in values.items()
        for severity, value in enumerate(row, 1)
    )
    cells, kinds = frame[column].to_numpy().reshape(len(values), -1), map(corruption_name, values)
    return heat_map(frame, cells, kinds, range(1, 6), xlabel="Severity", **style)


def _boxes(analyses: Analyses, metric: str) -> Plot:
    entries = list(analyses["boxes"][metric].items())[:_MAX_BOX_PLOTS]
    frame = frame_of({"entry": entry, **box} for entry, own in entries for box in own)
    scale, label = scale_and_label(metric, "\n")

    def panel(index: int, entry: str) -> Drawing:
        def finish(axes: "Axes") -> None:
            if metric in COST_NAMES:
                count_ticks(axes.yaxis)
            if index == 2 * ((len(entries) - 1) // 4):  # The middle row has room for a long label.
                axes.set_ylabel(label, fontsize="small")

        return boxes(frame[frame["entry"] == entry], shorten(entry, 22), scale).then(finish)

    parts = [panel(index, entry) for index, (entry, _) in enumerate(entries)]
    parts[-1] = parts[-1].keyed("mean", color=ORANGE, marker="+", linestyle="").keyed("median", color=BLUE)
    parts[-1] = replace(parts[-1], legend_columns=1)
    drawing = panels(frame, parts, min(len(parts), 2), 0.45 + 1.45 * math.ceil(len(parts) / 2), sharey=True)
    caption = (
        f"{scale_and_label(metric)[1]} for each value of each design choice. "
        "A box shows the range, the quartiles and the mean."
    )
    return _finished(analyses, drawing, "boxes-" + re.sub(r"\W", "_", metric), caption)


def _spearman(analyses: Analyses, name: str) -> Plot:
    metrics, matrix = analyses["spearman"][name]["metrics"], analyses["spearman"][name]["matrix"]
    frame = frame_of({"metric": metrics, **dict(zip(metrics, zip(*matrix, strict=True), strict=True))})
    labels = list(map(short_label, metrics))
    caption = f"Spearman's rank correlations between metrics ({name}), over the networks."
    drawing = heat_map(frame, matrix, labels, labels, **_CORRELATION)
    return _finished(analyses, drawing, f"spearman-{name}", caption)


def _best_epochs(analyses: Analyses) -> list[Plot]:
    counts = {epoch + 1: networks for epoch, networks in analyses["best_epochs"]}

    def draw(axes: "Axes") -> None:
        axes.bar(list(counts), list(counts.values()), color=BLUE)
        axes.set(xlabel="Best epoch", ylabel="Networks")
        whole_number_ticks(axes.xaxis)
        whole_number_ticks(axes.yaxis)

    drawing = Drawing(frame_of({"best epoch": list(counts), "networks": list(counts.values())}), draw)
    caption = "How many networks were at their best in each epoch."
    return [_finished(analyses, drawing, "best-epochs", caption)] if counts.keys() - {1} else []


def analysis_figures(analyses: Analyses) -> list[Plot]:
    smoothness = [m for m in analyses["points"] if m.endswith(("_stable", "_lipschitz"))]
    accuracies = [m for m in analyses["points"] if m not in (*COST_NAMES, *smoothness)]
    shown = [m for m in accuracies if m.startswith("test_")] or accuracies
    plots = [_sizes(analyses), *_scatters(analyses, shown), *_validation_against_test(analyses)]
    plots += _learning_curves(analyses)
    if tested := [m for m in smoothness if m.startswith("test_")]:
        caption = "Stable accuracy and the empirical Lipschitz constant against parameters and MACs."
        plots.append(_by_cost(analyses, "stability-by-cost", caption, tested))
    clean, strongest_attack = shown[:1], [m for m in shown if m != "test_corruption"][-1:]
    boxed = dict.fromkeys([*clean, *strongest_attack, *tested, *COST_NAMES])
    plots += [_boxes(analyses, metric) for metric in boxed if analyses["boxes"][metric]]
    plots += [_spearman(analyses, name) for name, m in analyses["spearman"].items() if len(m["metrics"]) > 1]
    plots += _best_epochs(analyses)
    if means := analyses["corruptions"]:
        drawing = _by_corruption(means, 100, label="Accuracy (%)", digits=1)
        plots.append(_finished(analyses, drawing, "corruptions", "Mean accuracy under each corruption."))
    for metric, values in analyses["corruption_spearman"].items():
        what, drawing = " ".join(metric_parts(metric)), _by_corruption(values, 1, **_CORRELATION)
        caption = f"{what}: Spearman's rank correlation with the accuracy under each corruption."
        plots.append(_finished(analyses, drawing, f"corruptions-and-{metric}", caption))
    return plots
