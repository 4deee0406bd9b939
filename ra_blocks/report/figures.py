"""The figures of a study.

A figure is a function from a `Study` to a `Plot`, or to `None` if there is nothing to show. It makes a frame,
which becomes its CSV, and hands that to one of the `painters`. To add one, write it as `wd_ratio` or `macs`
is written, and list it in `FIGURES` at the end of this file.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ra_blocks.design.allocator import WD_RANGE
from ra_blocks.report.curves import budgets
from ra_blocks.report.figure_parts import (
    INTERVAL,
    accuracy_frame,
    bars_note,
    best_settings,
    captioned,
    deviations,
    error_bar,
    marked_names,
    robust_axis,
    setting_columns,
    styles_of,
    with_attack,
)
from ra_blocks.report.images import attacked_images, corruption_examples
from ra_blocks.report.painters import (
    Drawing,
    Style,
    cost_axis,
    count_ticks,
    differ_in_cost,
    draw_front,
    frame_of,
    heat_map,
    is_geometric,
    lines,
    log_axis,
    scatter,
    series,
    whole_number_ticks,
)
from ra_blocks.report.plots import BLUE, GREEN, GREY, ORANGE, Plot, short_names, shorten
from ra_blocks.report.significance import mean_half_width
from ra_blocks.report.study import Setting, Study, class_names, latency_note
from ra_blocks.report.study_tables import best_epoch, epoch_curve, validation_protocol
from ra_blocks.report.swept_keys import distinguishing_keys, joined, labels_of, numeric_value, shown_value
from ra_blocks.report.wording import counted, data_name, joined_with

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_IN_LEGEND, _MAX_ROWS, _MAX_COLUMNS = 10, 30, 12
_MAX_LINES, _MAX_TICKS, _MAX_GRID_ROWS = 6, 8, 20
_FEWEST_RATIOS = 5
"""An error distribution is over networks, so it needs this many different WD ratios."""


def _points(study: Study, xs: Mapping[Setting, float], column: str, **options: Any) -> tuple[Drawing, str]:
    """Each setting's robust mean at its x, which is the frame's `column`, and the end of the caption.

    If there are too many settings for a legend, it names the baseline and the best.
    """
    settings = named = list(xs)
    note = bars_note(settings)
    if len(settings) > _MAX_IN_LEGEND:
        best = next(setting for setting in study.ranked if setting in xs)
        named = [setting for setting in settings if setting in (study.baseline, best)]
        note = f" Each point is a setting, and the legend names the baseline and the best.{note}"
    styles, others = styles_of(named, marked_names(named)), f"{len(settings) - len(named):,} others"
    if named is not settings:
        styles[others] = {"color": GREY, "marker": "o", "markersize": 3, "fillstyle": "none", "zorder": 2.5}
    by = [setting.name + setting.mark if setting in named else others for setting in settings]
    frame = accuracy_frame(study, settings)
    frame[column] = frame_of({column: list(xs.values())})[column]
    return scatter(frame, column, by=by, styles=styles, **robust_axis(study, settings), **options), note


def clean_and_robust(study: Study) -> Plot | None:
    clean = {setting: 100 * setting.clean for setting in study.settings}
    if len(set(clean.values())) < 2:
        return None
    bars = deviations(study.settings, "clean")
    drawing, note = _points(study, clean, "clean % mean", xlabel="Clean accuracy (%)", xbars=bars)
    return captioned(study, drawing, "clean-and-robust", f"{study.measure} against clean accuracy.{note}")


def _wd_ratios(study: Study) -> dict[Setting, float]:
    return {setting: setting.wd_ratio for setting in study.settings if setting.wd_ratio}


def wd_ratio(study: Study) -> Plot | None:
    ratios, (low, high) = _wd_ratios(study), WD_RANGE
    if not differ_in_cost(ratios.values()):
        return None
    drawing, note = _points(study, ratios, "WD ratio", xlabel="Width-to-depth (WD) ratio")
    drawing = drawing.then(
        lambda axes: axes.axvspan(low, high, color=GREEN, alpha=0.15, linewidth=0), "recommended range"
    )
    caption = f"{study.measure} against the WD ratio. The recommended range, {low} to {high}, is shaded."
    return captioned(study, drawing, "wd-ratio", caption + note)


def _against_cost(
    study: Study,
    name: str,
    label: str,
    cost: Callable[[Setting], float | None],
    remark: str = "",
    *,
    is_count: bool = True,
) -> Plot | None:
    """Each setting that has this `cost` as a point, with the Pareto front."""
    costs = {setting: value for setting in study.settings if (value := cost(setting))}
    if not differ_in_cost(costs.values()):
        return None

    def finish(axes: "Axes") -> None:
        cost_axis(axes, label[0].upper() + label[1:], costs.values())
        if not is_count:  # Half a millisecond is not written 500m.
            axes.xaxis.set_major_formatter("{x:g}")

    drawing, note = _points(study, costs, label)
    caption = f"{study.measure} against {label}."
    if sound := {costs[s]: 100 * s.robust for s in reversed(study.ranked) if s in costs and not s.mark}:
        drawing = drawing.then(lambda axes: draw_front(axes, sound, sound.values()), "Pareto front")
        caption += " The Pareto front is the best mean at each cost or less."
    return captioned(study, drawing.then(finish), name, caption + remark + note)


def params(study: Study) -> Plot | None:
    return _against_cost(study, "params", "parameters", lambda setting: setting.params)


def macs(study: Study) -> Plot | None:
    return _against_cost(study, "macs", "MACs", lambda setting: setting.macs)


def latency(study: Study) -> Plot | None:
    remark = latency_note(study.settings)
    return _against_cost(study, "latency", "latency (ms)", lambda s: s.milliseconds, remark, is_count=False)


def differences(study: Study) -> Plot | None:
    settings, note = best_settings(study, list(study.differences), _MAX_ROWS)
    if not settings:
        return None
    total = len(study.settings)
    adjusted = ["adjusted interval low", "adjusted interval high"]

    def row(setting: Setting) -> dict[str, object]:
        found = study.differences[setting]
        values = [100 * value for value in (found.value, *found.interval(), *found.interval(total))]
        points = dict(zip(["difference", *INTERVAL, *adjusted], values, strict=True))
        return {**setting_columns(study, setting), **points, "verdict": found.verdict(total)}

    def draw(axes: "Axes") -> None:
        for y, found in enumerate(frame.to_dict("records")):
            colour = {"better": BLUE, "worse": ORANGE}.get(found["verdict"], GREY)
            for (low, high), width in ((adjusted, 0.8), (INTERVAL, 2.5)):
                axes.hlines(y, found[low], found[high], color=colour, linewidth=width)
            fill = "white" if colour == GREY else "black"
            axes.plot(found["difference"], y, "o", color="black", markerfacecolor=fill, markersize=5)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(settings)), short_names(marked_names(settings)))
        label = with_attack(study, f"{study.short_measure} gain (points)")
        axes.set(ylim=(len(settings) - 0.5, -0.5), xlabel=label)

    frame = frame_of(map(row, settings))
    drawing = Drawing(frame, draw, 0.95 + 0.2 * len(settings))
    drawing = drawing.keyed(
        f"0: {study.baseline.name}{study.baseline.mark}", marker="|", markersize=8, linestyle=""
    )
    drawing = drawing.keyed("95% interval", color=GREY, linewidth=2.5)
    if total > 2:
        drawing = drawing.keyed("95%, all pairs", color=GREY, linewidth=0.8)
    for is_clear in sorted(set(frame["verdict"].isin(["better", "worse"])), reverse=True):
        name, fill = ("significant", "black") if is_clear else ("inconclusive", "white")
        drawing = drawing.keyed(name, marker="o", markerfacecolor=fill, markersize=5, linestyle="")
    bars = " Thin bars hold for all pairs of settings at once, and decide significance." * (total > 2)
    caption = f"{study.measure} minus that of {study.baseline.name}, with 95% intervals.{bars}{note}"
    return captioned(study, drawing, "differences", caption)


def error_distributions(study: Study) -> Plot | None:
    ratios = _wd_ratios(study)
    sides = {s: "inside" if WD_RANGE[0] <= ratio <= WD_RANGE[1] else "outside" for s, ratio in ratios.items()}
    if len(set(sides.values())) < 2 or len(set(ratios.values())) < _FEWEST_RATIOS:
        return None
    frame = frame_of(
        setting_columns(study, s) | {"WD range": side, "robust error %": 100 * (1 - s.robust)}
        for s, side in sides.items()
    )
    errors = frame["robust error %"]
    groups = {side: sorted(own) for side, own in errors.groupby(frame["WD range"])}

    def draw(axes: "Axes") -> list[Any]:
        steps = []
        for index, own in enumerate(groups.values()):
            xs, shares = [errors.min() - 0.5, *own, errors.max() + 0.5], [*np.linspace(0, 1, len(own) + 1), 1]
            style: Style = series(index) | {"marker": ""}
            steps += axes.step(xs, shares, where="post", **style)
        label = "Robust error (%)" if study.protocol.eps is not None else "Error (%)"
        axes.set(xlabel=with_attack(study, label), ylabel="Cumulative share of networks")
        return steps

    span = "{} to {}".format(*WD_RANGE)
    names = {"inside": f"WD ratio {span}", "outside": "other ratios"}
    drawing = Drawing(frame, draw, 2.3, [f"{names[side]} (n = {len(own)})" for side, own in groups.items()])
    caption = (
        "Error distributions of networks with a width-to-depth (WD) ratio inside and outside the "
        f"recommended range, {span}. Further left is better."
    )
    return captioned(study, drawing, "error-distributions", caption)


def passes(study: Study) -> Plot | None:
    counts = {setting: setting.passes for setting in study.settings if setting.passes}
    if len(set(counts.values())) < 2:
        return None
    line_of = {setting: joined(setting.line) or setting.name for setting in counts}
    sizes = Counter(line_of.values())
    best = list(dict.fromkeys(line_of[s] for s in study.ranked if s in counts))[: 2 * _MAX_LINES]
    settings = [s for line in sizes if line in best for s in counts if line_of[s] == line]
    # A setting that is alone on its line, and that the user renamed, gives the line its name.
    names = [
        s.name if sizes[line_of[s]] == 1 and s.name != joined(s.labels) else line_of[s] for s in settings
    ]
    bars = [
        error_bar(s.robust, float(mean_half_width(np.array(s.accuracies()))) if len(s.seeds) > 1 else None)
        for s in settings
    ]
    frame = accuracy_frame(study, settings).assign(**{"training passes": [counts[s] for s in settings]})
    frame[INTERVAL] = [
        bar if len(s.seeds) > 1 else (math.nan,) * 2 for s, bar in zip(settings, bars, strict=True)
    ]
    frame = frame_of({"line": names, **frame})

    def finish(axes: "Axes") -> None:
        log_axis(axes, [counts[setting] for setting in settings])
        count_ticks(axes.xaxis)

    is_joined = len(set(names)) < len(names)
    drawing = lines(
        frame,
        "training passes",
        by=names,
        xlabel="Training passes (forward and backward)",
        styles=None if is_joined else styles_of(settings, names),
        **robust_axis(study, settings, bars),
    ).then(finish)
    caption = f"{study.measure} against the cost of training."
    if is_joined:
        caption += " A line joins settings that differ in how long they trained."
    caption += bars_note(settings, "95% intervals of the mean")
    if len(sizes) > len(best):
        caption += f" It shows the most accurate {len(best)} of {len(sizes):,} lines."
    if unknown := len(study.settings) - len(counts):
        caption += f" It leaves out {counted(unknown, 'setting')} that recorded no passes."
    return captioned(study, drawing, "passes", caption)


def _numbers(settings: Sequence[Setting], key: str) -> set[float]:
    return {number for s in settings if (number := numeric_value(s.runs[0], key)) is not None}


def _swept_keys(study: Study, settings: Sequence[Setting]) -> list[str]:
    """The keys that differ among `settings`.

    If the variants of a named sweep only set a number, that number's key is used instead of `variant`.
    """
    keys = study.keys
    if "variant" in keys:
        behind, _ = distinguishing_keys([setting.runs[0] for setting in settings], ignoring=["variant"])
        if len(behind) <= len(keys) and any(len(_numbers(settings, key)) > 1 for key in behind):
            keys = behind
    return [key for key in keys if len({shown_value(setting.runs[0], key) for setting in settings}) > 1]


def _label(setting: Setting, key: str) -> str:
    """The setting's value of `key`, as the user renamed it."""
    return setting.labels.get(key, labels_of(setting.runs[0], [key])[key])


def _in_order(settings: Sequence[Setting], key: str) -> dict[str, float | None]:
    """Each value of `key` as text, with its number, in rising order. Values such as null come first."""
    values = {shown_value(s.runs[0], key): numeric_value(s.runs[0], key) for s in settings}
    return dict(sorted(values.items(), key=lambda pair: -math.inf if pair[1] is None else pair[1]))


def _tick(text: str, number: float | None) -> str:
    """A value as it was typed, unless that has more digits than a tick has room for."""
    return f"{number:.3g}" if number is not None and len(text) > 7 else shorten(text.removesuffix(".0"), 10)


def _sweep_lines(study: Study, settings: Sequence[Setting], keys: Sequence[str], across: str) -> Plot | None:
    values = _in_order(settings, across)
    numbers = [number for number in values.values() if number is not None]
    is_scale = len(numbers) == len(values)  # Otherwise the values stand at equal distances.
    places = dict(zip(values, numbers if is_scale else range(len(values)), strict=True))
    xs = [places[shown_value(setting.runs[0], across)] for setting in settings]
    names = [joined({key: _label(setting, key) for key in keys if key != across}) for setting in settings]
    if len(set(names)) > _MAX_LINES or len(set(zip(names, xs, strict=True))) == len(set(names)):
        return None

    def finish(axes: "Axes") -> None:
        from matplotlib.ticker import NullLocator

        if is_scale and is_geometric(numbers):
            log_axis(axes, numbers)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(NullLocator())
        if len(places) <= _MAX_TICKS or not is_scale:
            axes.set_xticks(list(places.values()), [_tick(text, n) for text, n in values.items()])

    frame, key = accuracy_frame(study, settings, keys), study.key_name(across)
    drawing = lines(frame, xs, by=names, xlabel=shorten(key, 44), **robust_axis(study, settings))
    caption = f"{study.measure} against {key}.{bars_note(settings)}"
    return captioned(study, drawing.then(finish), "sweep", caption)


def _sweep_grid(study: Study, settings: Sequence[Setting], keys: Sequence[str]) -> Plot | None:
    def names(key: str) -> dict[str, str]:
        """Each value with its label, which is the user's where they gave one."""
        labels = {shown_value(s.runs[0], key): _label(s, key) for s in settings}
        renamed = {value: label for value, label in labels.items() if not label.endswith(f"={value}")}
        return {value: renamed.get(value) or value for value in _in_order(settings, key)}

    down, across = sorted(keys, key=lambda key: -len(names(key)))
    rows, columns = names(down), names(across)
    cells = {(shown_value(s.runs[0], down), shown_value(s.runs[0], across)): s for s in settings}
    is_mostly_empty = len(cells) <= len(rows) * len(columns) / 2
    if len(rows) > _MAX_GRID_ROWS or is_mostly_empty:
        return None

    def mark_suspects(axes: "Axes") -> None:
        box = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
        for (row, column), setting in cells.items():
            if setting.mark:
                x, y = list(columns).index(column) + 0.48, list(rows).index(row) - 0.45
                axes.text(x, y, setting.mark, ha="right", va="top", fontsize="small", bbox=box)

    drawing = heat_map(
        accuracy_frame(study, settings, keys),
        [[100 * cells[y, x].robust if (y, x) in cells else None for x in columns] for y in rows],
        rows.values(),
        columns.values(),
        label=with_attack(study),
        digits=1,
        xlabel=shorten(study.key_name(across)),
        ylabel=shorten(study.key_name(down), 24),
    ).then(mark_suspects)
    caption = f"Mean {study.measure.lower()} for each {study.key_name(down)} and {study.key_name(across)}."
    return captioned(study, replace(drawing, height=drawing.height + 0.2), "sweep", caption)


def sweep(study: Study) -> Plot | None:
    """Lines over the numeric key with the most values, or else a grid of two keys."""
    # A setting is left out if the runs that the user pooled in it disagree on a key.
    settings = [s for s in study.settings if s.runs and None not in s.values(study.keys).values()]
    keys = _swept_keys(study, settings)
    if numeric := [key for key in keys if len(_numbers(settings, key)) > 1]:
        across = max(numeric, key=lambda key: len(_numbers(settings, key)))
        if plot := _sweep_lines(study, settings, keys, across):
            return plot
    return _sweep_grid(study, settings, keys) if len(keys) == 2 else None


def _over_epochs(
    study: Study, name: str, caption: str, label: str, column: str, metric: str, scale: int = 1
) -> Plot | None:
    """A line for each run that recorded `metric` in two epochs or more, with a marker at its chosen epoch."""
    runs = {s: [run for run in s.runs if len(epoch_curve(run, metric)) > 1] for s in study.settings}
    settings, note = best_settings(study, [setting for setting in runs if runs[setting]], _MAX_IN_LEGEND)
    if not settings:
        return None
    rows, units, is_chosen = [], [], []
    for setting in settings:
        for run in runs[setting][:_MAX_IN_LEGEND]:
            start = {"setting": setting.name, **setting.values(study.keys), "seed": run.config.get("seed")}
            for epoch, value in epoch_curve(run, metric).items():
                rows.append(start | {"epoch": epoch, column: scale * value})
                units.append(run)
                is_chosen.append(epoch == best_epoch(run))
    styles = styles_of(settings, [setting.name for setting in settings])
    drawing = lines(
        frame_of(rows),
        "epoch",
        column,
        by="setting",
        xlabel="Epoch",
        ylabel=label,
        styles={setting: style | {"linewidth": 0.9} for setting, style in styles.items()},
        units=units,
        markers=is_chosen,
    ).then(lambda axes: whole_number_ticks(axes.xaxis))
    drawing = drawing.keyed("epoch kept", color=GREY, marker="o", linestyle="")
    data = f" Data: {data_name(study.data)}." if study.data else ""
    return drawing.plot(name, f"{caption} Each seed has a line.{note}{data}{study.training}")


def training_curves(study: Study) -> Plot | None:
    attacks = [validation_protocol(run)[0] for setting in study.settings for run in setting.runs]
    if not attacks:
        return None
    caption = f"Validation accuracy under {joined_with('or', attacks, 3)}."
    label, column = "Robust validation\naccuracy (%)", "robust val. accuracy (%)"
    return _over_epochs(study, "training", caption, label, column, "val_robust_accuracy", 100)


def training_loss(study: Study) -> Plot | None:
    caption = "Each epoch's mean of the loss that its method minimises."
    return _over_epochs(study, "training-loss", caption, "Training loss", "training loss", "train_loss")


def classes(study: Study) -> Plot:
    settings, note = best_settings(study, study.settings, _MAX_COLUMNS)
    result = settings[0].rows[0].result
    labels, members, sizes = np.unique(result.labels.numpy(), return_inverse=True, return_counts=True)
    shares = np.array([100 * np.bincount(members, s.verdicts().mean(0)) / sizes for s in settings]).T
    shown = np.sort(shares.mean(1).argsort(kind="stable")[:_MAX_ROWS])
    if len(labels) > _MAX_ROWS:
        note += f" It shows the {_MAX_ROWS} weakest of {len(labels):,} classes."
    names = class_names(result, labels[shown].tolist())
    frame = frame_of(
        setting_columns(study, setting) | {"class": name, "robust %": share}
        for setting, column in zip(settings, shares[shown].T.tolist(), strict=True)
        for name, share in zip(names, column, strict=True)
    )
    style: Style = {"label": with_attack(study), "ylabel": "Class", "digits": 0, "vmin": 0, "vmax": 100}
    drawing = heat_map(frame, shares[shown], names, marked_names(settings), **style)
    return captioned(study, drawing, "classes", f"{study.measure} for each class.{note}")


OF_TRAINING = (training_curves, training_loss)
FIGURES: tuple[Callable[[Study], Plot | None], ...] = (
    passes,
    sweep,
    differences,
    clean_and_robust,
    wd_ratio,
    error_distributions,
    params,
    macs,
    latency,
    *OF_TRAINING,
    corruption_examples,
    budgets,
    classes,
    attacked_images,
)
"""In the order of the page."""
