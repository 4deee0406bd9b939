"""Figures of robust accuracy against what was varied. Each is `None` where it would have nothing to show."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ra_blocks.report.canvas import Plot, height_with_legend, legend_below, series, shorten
from ra_blocks.report.drawing import count_ticks, heat_map, heat_map_height, log_axis
from ra_blocks.report.settings import Setting, Study, joined
from ra_blocks.report.study_drawing import (
    ErrorBar,
    accuracy_label,
    accuracy_row,
    bars_note,
    deviation_bar,
    draw_means,
    interval_bar,
    scatter_plot,
    study_plot,
    styles_of,
)
from ra_blocks.report.varied import distinguishing_keys, labels_of, numeric_value, shown_value
from ra_blocks.report.wording import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LINES, _MAX_TICKS, _MAX_GRID_ROWS = 6, 8, 20

Lines = Mapping[str, Mapping[Setting, float]]
"""For each line's name, the x of each of its settings."""


def _line_names(lines: Lines) -> list[str]:
    """The names in the legend. There is no legend for one unnamed line, or for too many lines."""
    return list(lines) if any(lines) and len(lines) <= 2 * _MAX_LINES else []


def _draw_lines(axes: "Axes", study: Study, lines: Lines, bar: ErrorBar) -> None:
    handles, styles = [], list(map(series, range(len(lines))))
    if all(len(xs) == 1 for xs in lines.values()):
        styles = styles_of([setting for xs in lines.values() for setting in xs])
    for own, xs in zip(styles, lines.values(), strict=True):
        style = own if len(xs) > 1 else own | {"linestyle": ""}
        handles.append(draw_means(axes, dict(sorted(xs.items(), key=lambda pair: pair[1])), style, bar))
    axes.set_ylabel(accuracy_label(study))
    if names := _line_names(lines):
        legend_below(axes, handles, names)


def against_passes(study: Study) -> Plot | None:
    passes = {setting: count for setting in study.settings if (count := setting.passes)}
    if len(set(passes.values())) < 2:
        return None
    shared: dict[str, dict[Setting, float]] = defaultdict(dict)
    for setting, count in passes.items():
        shared[joined(setting.line) or setting.name][setting] = count
    lines = {}
    for name, xs in shared.items():
        first = next(iter(xs))
        is_alone_and_renamed = len(xs) == 1 and first.name != joined(first.labels)
        lines[first.name if is_alone_and_renamed else name] = xs

    def paint(axes: "Axes") -> None:
        _draw_lines(axes, study, lines, interval_bar)
        log_axis(axes, passes.values())
        count_ticks(axes.xaxis)
        axes.set_xlabel("Training passes (forward and backward)")

    def row(name: str, setting: Setting) -> dict[str, object]:
        low, high = interval_bar(setting) if len(setting.measurements) > 1 else (None, None)
        interval = {"95% interval low": low, "95% interval high": high}
        return {"line": name, **accuracy_row(study, setting), "training passes": passes[setting], **interval}

    caption = f"{study.measure} against the cost of training."
    if any(len(xs) > 1 for xs in lines.values()):
        caption += " A line joins settings that differ in how long they trained."
    caption += bars_note(list(passes), "95% intervals of the mean")
    if unknown := len(study.settings) - len(passes):
        caption += f" It leaves out {counted(unknown, 'setting')} that recorded no passes."
    data = [row(name, setting) for name, xs in lines.items() for setting in xs]
    return study_plot(study, "passes", caption, data, paint, height_with_legend(_line_names(lines)))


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


def _is_geometric(numbers: Sequence[float]) -> bool:
    """Whether these rising numbers are spaced more evenly on a logarithmic axis."""

    def unevenness(values: Sequence[float]) -> float:
        return statistics.pstdev(b - a for a, b in itertools.pairwise(values)) / (values[-1] - values[0])

    is_wide = numbers[0] > 0 and numbers[-1] >= 8 * numbers[0] and len(numbers) > 2
    return is_wide and unevenness(list(map(math.log, numbers))) < unevenness(numbers)


def _sweep_lines(study: Study, settings: Sequence[Setting], keys: Sequence[str], across: str) -> Plot | None:
    values = _in_order(settings, across)
    numbers = [number for number in values.values() if number is not None]
    is_scale = len(numbers) == len(values)  # Otherwise the values stand at equal distances.
    places = dict(zip(values, numbers if is_scale else range(len(values)), strict=True))
    lines: dict[str, dict[Setting, float]] = defaultdict(dict)
    for setting in settings:
        name = joined({key: _label(setting, key) for key in keys if key != across})
        lines[name][setting] = places[shown_value(setting.runs[0], across)]
    if len(lines) > _MAX_LINES or all(len(set(xs.values())) < 2 for xs in lines.values()):
        return None

    def paint(axes: "Axes") -> None:
        from matplotlib.ticker import NullLocator

        _draw_lines(axes, study, lines, deviation_bar)
        if is_scale and _is_geometric(numbers):
            log_axis(axes, numbers)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_locator(NullLocator())
        if len(places) <= _MAX_TICKS or not is_scale:
            axes.set_xticks(list(places.values()), [_tick(text, n) for text, n in values.items()])
        axes.set_xlabel(shorten(study.key_name(across), 44))

    caption = f"{study.measure} against {study.key_name(across)}.{bars_note(settings)}"
    data = [accuracy_row(study, setting, keys) for setting in settings]
    return study_plot(study, "sweep", caption, data, paint, height_with_legend(_line_names(lines)))


def _tick(text: str, number: float | None) -> str:
    """A value as it was typed, unless that has more digits than a tick has room for."""
    return f"{number:.3g}" if number is not None and len(text) > 7 else shorten(text.removesuffix(".0"), 10)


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
    labels = list(rows.values()), list(columns.values())

    def paint(axes: "Axes") -> None:
        means = [[math.nan] * len(columns) for _ in rows]
        for (row, column), setting in cells.items():
            y, x = list(rows).index(row), list(columns).index(column)
            means[y][x] = 100 * setting.mean
            if setting.mark:
                box = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
                axes.text(x + 0.48, y - 0.45, setting.mark, ha="right", va="top", fontsize="small", bbox=box)
        heat_map(axes, means, *labels, accuracy_label(study), digits=1)
        axes.set(xlabel=shorten(study.key_name(across)), ylabel=shorten(study.key_name(down), 24))

    caption = f"Mean {study.measure.lower()} for each {study.key_name(down)} and {study.key_name(across)}."
    data = [accuracy_row(study, setting, keys) for setting in settings]
    return study_plot(study, "sweep", caption, data, paint, heat_map_height(*labels) + 0.2)


def against_swept(study: Study) -> Plot | None:
    """Lines over the numeric key with the most values, or else a grid of two keys."""
    # A setting is left out if the runs that the user pooled in it disagree on a key.
    settings = [s for s in study.settings if s.runs and None not in s.values(study.keys).values()]
    keys = _swept_keys(study, settings)
    if numeric := [key for key in keys if len(_numbers(settings, key)) > 1]:
        across = max(numeric, key=lambda key: len(_numbers(settings, key)))
        if lines := _sweep_lines(study, settings, keys, across):
            return lines
    return _sweep_grid(study, settings, keys) if len(keys) == 2 else None


def against_clean(study: Study) -> Plot | None:
    clean = {setting: 100 * setting.clean_mean for setting in study.settings}
    if len(set(clean.values())) < 2:
        return None

    def finish(axes: "Axes") -> None:
        lows, highs = zip(*(deviation_bar(setting, "clean") for setting in clean), strict=True)
        axes.hlines([100 * s.mean for s in clean], lows, highs, color="grey", linewidth=0.7, alpha=0.7)
        axes.set_xlabel("Clean accuracy (%)")

    caption = f"{study.measure} against clean accuracy."
    return scatter_plot(study, "clean-and-robust", caption, clean, finish)
