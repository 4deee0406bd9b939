"""The figures that compare a study's settings. Each is `None` where the study has nothing to show in it."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ra_blocks.design.allocator import WD_RANGE
from ra_blocks.report.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Plot,
    height_with_legend,
    legend_below,
    series,
    short_names,
    shorten,
)
from ra_blocks.report.drawing import (
    cost_axis,
    differ_in_cost,
    draw_front,
    heat_map,
    heat_map_height,
    whole_number_ticks,
)
from ra_blocks.report.metric_names import attack_name
from ra_blocks.report.plots import curves_plot
from ra_blocks.report.settings import Setting, Study, class_names, latency_note
from ra_blocks.report.study_drawing import (
    MAX_IN_LEGEND,
    accuracy_label,
    best_settings,
    marked_names,
    scatter_plot,
    setting_row,
    study_plot,
    styles_of,
    with_attack,
)
from ra_blocks.report.study_tables import best_epoch, epoch_curve, verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ROWS, _MAX_COLUMNS = 30, 12
_FEWEST_RATIOS = 5
"""An error distribution is over networks, so it needs this many different WD ratios."""


def differences(study: Study) -> Plot | None:
    settings, note = best_settings(study, list(study.differences), _MAX_ROWS)
    if not settings:
        return None
    total = len(study.settings)

    def paint(axes: "Axes") -> None:
        for row, setting in enumerate(settings):
            difference = study.differences[setting]
            is_clear = difference.is_clear(total)
            colour = GREY
            if is_clear:
                colour = BLUE if difference.value > 0 else ORANGE
            for pairs, width in ((total, 0.8), (2, 2.5)):
                axes.hlines(row, *np.multiply(100, difference.interval(pairs)), color=colour, linewidth=width)
            fill = "black" if is_clear else "white"
            axes.plot(100 * difference.value, row, "o", color="black", markerfacecolor=fill, markersize=5)
        axes.axvline(0, color="black", linewidth=0.8)
        baseline, *names = short_names(marked_names([study.baseline, *settings]))
        axes.set_yticks(range(len(settings)), names)
        label = with_attack(study, f"{study.short_measure} gain (points)\nover {baseline}")
        axes.set(ylim=(len(settings) - 0.5, -0.5), xlabel=label)

    def row(setting: Setting) -> dict[str, object]:
        difference = study.differences[setting]
        ends = {
            f"{name} {side}": 100 * end
            for name, pairs in (("95% interval", 2), ("adjusted interval", total))
            for side, end in zip(("low", "high"), difference.interval(pairs), strict=True)
        }
        found = {"difference": 100 * difference.value, **ends, "verdict": verdict(difference, total)}
        return setting_row(study, setting) | found

    bars = "The bar is the 95% interval."
    if total > 2:
        bars = "Thick bars are 95% intervals, and thin ones allow for the number of settings."
    caption = (
        f"{study.measure} minus that of {study.baseline.name}. {bars} A hollow dot marks a difference that "
        f"is within the noise, or whose training noise is unknown.{note}"
    )
    data, height = list(map(row, settings)), 1.05 + 0.2 * len(settings)
    return study_plot(study, "differences", caption, data, paint, height)


def _model_values(study: Study, key: str) -> dict[Setting, float]:
    found = {setting: setting.model.get(key) for setting in study.settings}
    return {setting: value for setting, value in found.items() if isinstance(value, int | float) and value}


def wd_ratio(study: Study) -> Plot | None:
    ratios = _model_values(study, "wd_ratio")
    if not differ_in_cost(ratios.values()):
        return None

    def finish(axes: "Axes") -> None:
        axes.axvspan(*WD_RANGE, color=GREEN, alpha=0.15, linewidth=0)
        axes.set_xlabel("WD ratio")

    low, high = WD_RANGE
    caption = f"{study.measure} against the WD ratio. The recommended range, {low} to {high}, is shaded."
    return scatter_plot(study, "wd-ratio", caption, ratios, finish, "WD ratio")


def against_costs(study: Study) -> list[Plot | None]:
    def plot(name: str, label: str, costs: Mapping[Setting, float], note: str = "") -> Plot | None:
        if not differ_in_cost(costs.values()):
            return None

        def finish(axes: "Axes") -> None:
            draw_front(axes, list(costs.values()), [100 * setting.mean for setting in costs])
            cost_axis(axes, label[0].upper() + label[1:], costs.values())
            if name == "latency":
                axes.xaxis.set_major_formatter("{x:g}")

        caption = (
            f"{study.measure} against {label}. The dashed line is the best mean at each cost or less.{note}"
        )
        return scatter_plot(study, name, caption, costs, finish, label)

    latencies = {setting: setting.latency.milliseconds for setting in study.settings if setting.latency}
    return [
        plot("params", "parameters", _model_values(study, "params")),
        plot("macs", "MACs", _model_values(study, "macs")),
        plot("latency", "latency (ms)", latencies, latency_note(study.settings)),
    ]


def error_distributions(study: Study) -> Plot | None:
    ratios = _model_values(study, "wd_ratio")
    sides = {s: "inside" if WD_RANGE[0] <= ratio <= WD_RANGE[1] else "outside" for s, ratio in ratios.items()}
    errors = {setting: 100 * (1 - setting.mean) for setting in sides}
    if len(set(sides.values())) < 2 or len(set(ratios.values())) < _FEWEST_RATIOS:
        return None
    groups = {side: sorted(errors[s] for s in sides if sides[s] == side) for side in ("inside", "outside")}
    names = [f"{side} the range ({len(values)})" for side, values in groups.items()]

    def paint(axes: "Axes") -> None:
        lines, first, last = [], min(errors.values()) - 0.5, max(errors.values()) + 0.5
        for index, values in enumerate(groups.values()):
            shares = [*np.linspace(0, 1, len(values) + 1), 1]
            style: dict[str, Any] = series(index) | {"marker": ""}
            lines += axes.step([first, *values, last], shares, where="post", **style)
        label = "Robust error (%)" if study.protocol.eps is not None else "Error (%)"
        axes.set(xlabel=with_attack(study, label).replace("\n", " "), ylabel="Share with less error")
        legend_below(axes, lines, names)

    caption = "Error distributions inside and outside the recommended WD range. Further left is better."
    data = [setting_row(study, s) | {"WD range": sides[s], "robust error %": errors[s]} for s in sides]
    return study_plot(study, "error-distributions", caption, data, paint, height_with_legend(names))


def _over_epochs(
    study: Study, name: str, caption: str, label: str, metric: str, scale: int = 1
) -> Plot | None:
    """A line for each run that recorded `metric` in two epochs or more, with a marker at its chosen epoch."""
    curves = {}
    for setting in study.settings:
        for run in setting.runs:
            if len(curve := epoch_curve(run, metric)) > 1:
                curves[run] = {epoch: scale * value for epoch, value in curve.items()}
    drawn = {s: runs[:MAX_IN_LEGEND] for s in study.settings if (runs := [r for r in s.runs if r in curves])}
    settings, note = best_settings(study, list(drawn), MAX_IN_LEGEND)
    if not settings:
        return None
    names = [setting.name for setting in settings]

    def paint(axes: "Axes") -> None:
        lines = []
        for setting, style in zip(settings, styles_of(settings), strict=True):
            for run in drawn[setting]:
                epochs, values = zip(*curves[run].items(), strict=True)
                chosen = [epoch == best_epoch(run) for epoch in epochs]
                (line,) = axes.plot(epochs, values, markevery=chosen, linewidth=0.9, **style)
            lines.append(line)
        axes.set(xlabel="Epoch", ylabel=label)
        whole_number_ticks(axes.xaxis)
        legend_below(axes, lines, names)

    data = []
    for setting in settings:
        for run in drawn[setting]:
            start = {"setting": setting.name, **setting.values(study.keys), "seed": run.config.get("seed")}
            data += [start | {"epoch": epoch, label.lower(): value} for epoch, value in curves[run].items()]
    caption += f" Each seed has a line, with a marker at the epoch whose weights were kept.{note}"
    return Plot(name, caption, data, paint, height_with_legend(names))


def training_curves(study: Study) -> Plot | None:
    caption = "Robust validation accuracy, under each run's own validation attack."
    return _over_epochs(study, "training", caption, "Robust val. accuracy (%)", "val_robust_accuracy", 100)


def training_loss(study: Study) -> Plot | None:
    caption = "Each epoch's mean loss. Different methods have different losses."
    return _over_epochs(study, "training-loss", caption, "Training loss", "train_loss")


def budgets(study: Study) -> Plot | None:
    curves = {}
    for setting in study.settings:
        if with_curve := [m.result for m in setting.all_measurements if m.result.curve]:
            curves[setting] = with_curve[0]
    settings, note = best_settings(study, list(curves), MAX_IN_LEGEND)
    if not settings:
        return None
    label = f"{study.measure} (%)\nunder {shorten(attack_name(study.attack))}"
    plot = curves_plot({setting.name: curves[setting] for setting in settings}, styles_of(settings), label)
    starts = {setting.name: setting_row(study, setting) for setting in settings}
    # The attack's budget is renamed, since a sweep over the budget of training has a column "eps" too.
    data = [
        starts[str(row["setting"])] | {"attack eps" if k == "eps" else k: v for k, v in row.items()}
        for row in plot.data
    ]
    caption = f"{plot.caption} It shows one seed of each setting, on the {study.protocol.split} images.{note}"
    return dataclasses.replace(plot, caption=caption, data=data)


def per_class(study: Study) -> Plot:
    settings, note = best_settings(study, study.settings, _MAX_COLUMNS)
    result = settings[0].measurements[0].result
    classes, members, sizes = np.unique(result.labels.numpy(), return_inverse=True, return_counts=True)
    shares = np.array([100 * np.bincount(members, s.verdicts().mean(0)) / sizes for s in settings]).T
    shown = np.sort(shares.mean(1).argsort(kind="stable")[:_MAX_ROWS])
    if len(classes) > _MAX_ROWS:
        note += f" It shows the {_MAX_ROWS} weakest of {len(classes):,} classes."
    labels = class_names(result, classes[shown].tolist()), marked_names(settings)

    def paint(axes: "Axes") -> None:
        heat_map(axes, shares[shown], *labels, accuracy_label(study), digits=0, vmin=0, vmax=100)
        axes.set_ylabel("Class")

    data = [
        setting_row(study, setting) | {"class": name, "robust %": share}
        for setting, column in zip(settings, shares[shown].T.tolist(), strict=True)
        for name, share in zip(labels[0], column, strict=True)
    ]
    caption = f"{study.measure} for each class.{note}"
    return study_plot(study, "classes", caption, data, paint, heat_map_height(*labels))
