"""Robust accuracy against what was varied. Each figure is `None` where nothing of its kind was."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from ra_blocks.evaluation.canvas import Plot, height_with_legend, legend_below, series, shorten
from ra_blocks.report.drawing import count_ticks, heat_map, heat_map_height, log_axis
from ra_blocks.report.settings import Setting, Study, joined
from ra_blocks.report.study_drawing import (
    accuracy_label,
    accuracy_row,
    bars_note,
    draw_means,
    half_interval,
    legend_names,
    scatter_means,
    spread,
    study_plot,
)
from ra_blocks.report.varied import distinguishing_keys, labels_of, numeric_value, shown_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LINES, _MAX_TICKS, _MAX_CELLS = 6, 8, 20

Lines = Mapping[str, Mapping[Setting, float]]
"""For each line's name, the x of each of its settings."""


def _draw_lines(axes: "Axes", study: Study, lines: Lines, bar: Callable[[Setting], float]) -> None:
    handles = [
        draw_means(axes, dict(sorted(xs.items(), key=lambda pair: pair[1])), series(index), bar)
        for index, xs in enumerate(lines.values())
    ]
    axes.set_ylabel(accuracy_label(study))
    if _line_names(lines):
        legend_below(axes, handles, list(lines))


def _line_names(lines: Lines) -> list[str]:
    return list(lines) if any(lines) and len(lines) <= 2 * _MAX_LINES else []


def against_passes(study: Study) -> Plot | None:
    passes = {setting: count for setting in study.settings if (count := setting.passes)}
    if len(set(passes.values())) < 2:
        return None
    shared: dict[str, dict[Setting, float]] = defaultdict(dict)
    for setting, count in passes.items():
        shared[joined(setting.line) or setting.name][setting] = count
    lines = {}
    for name, xs in shared.items():  # A setting that is alone on its line keeps a name that the user gave it.
        first = next(iter(xs))
        lines[first.name if len(xs) == 1 and first.name != joined(first.labels) else name] = xs

    def paint(axes: "Axes") -> None:
        _draw_lines(axes, study, lines, half_interval)
        log_axis(axes, passes.values())
        count_ticks(axes.xaxis)
        axes.set_xlabel("Training passes (forward and backward)")

    def row(name: str, setting: Setting) -> dict[str, object]:
        mean, half = 100 * setting.mean, half_interval(setting)
        ends = (max(mean - half, 0), min(mean + half, 100)) if len(setting.measurements) > 1 else (None, None)
        interval = {"95% interval low": ends[0], "95% interval high": ends[1]}
        return {"line": name, **accuracy_row(study, setting), "training passes": passes[setting], **interval}

    caption = (
        "Robust accuracy against the cost of training. A line joins settings that differ in how long they "
        f"trained.{bars_note(list(passes), '95% intervals of the mean')}"
    )
    if unknown := len(study.settings) - len(passes):
        caption += f" {unknown} setting(s) recorded no passes, and are left out."
    data = [row(name, setting) for name, xs in lines.items() for setting in xs]
    return study_plot(study, "passes", caption, data, paint, height_with_legend(_line_names(lines)))


def _numbers(settings: Sequence[Setting], key: str) -> set[float]:
    return {number for s in settings if (number := numeric_value(s.runs[0], key)) is not None}


def _swept_keys(study: Study, settings: Sequence[Setting]) -> list[str]:
    """The keys that differ among `settings`. Variants that only set a number give way to its key."""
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
    """Each value of `key` as text, with its number. Those that have none, such as null, come first."""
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
        from matplotlib.ticker import FuncFormatter, NullLocator

        _draw_lines(axes, study, lines, spread)
        if is_scale and _is_geometric(numbers):
            log_axis(axes, numbers)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_locator(NullLocator())
        if len(places) <= _MAX_TICKS or not is_scale:
            axes.set_xticks(list(places.values()), [_tick(text, n) for text, n in values.items()])
        axes.set_xlabel(shorten(study.key_name(across), 44))

    caption = f"Robust accuracy against {study.key_name(across)}.{bars_note(settings)}"
    data = [accuracy_row(study, setting, keys) for setting in settings]
    return study_plot(study, "sweep", caption, data, paint, height_with_legend(_line_names(lines)))


def _tick(text: str, number: float | None) -> str:
    """A value as it was typed, unless that has more digits than a tick has room for."""
    return f"{number:.3g}" if number is not None and len(text) > 7 else shorten(text.removesuffix(".0"), 10)


def _sweep_grid(study: Study, settings: Sequence[Setting], keys: Sequence[str]) -> Plot | None:
    def names(key: str) -> dict[str, str]:
        """Each value with its label, which is the user's where they gave one."""
        labels = {shown_value(s.runs[0], key): _label(s, key) for s in settings}
        return {
            value: value if not labels[value] or labels[value].endswith(f"={value}") else labels[value]
            for value in _in_order(settings, key)
        }

    down, across = sorted(keys, key=lambda key: -len(names(key)))
    rows, columns = names(down), names(across)
    cells = {tuple(shown_value(s.runs[0], key) for key in (down, across)): 100 * s.mean for s in settings}
    if len(rows) > _MAX_CELLS or 2 * len(cells) <= len(rows) * len(columns):
        return None
    labels = list(rows.values()), list(columns.values())

    def paint(axes: "Axes") -> None:
        means = [[cells.get((row, column), math.nan) for column in columns] for row in rows]
        heat_map(axes, means, *labels, accuracy_label(study), digits=1)
        axes.set(xlabel=shorten(study.key_name(across)), ylabel=shorten(study.key_name(down), 24))
        for setting in (setting for setting in settings if setting.mark):
            row, column = (shown_value(setting.runs[0], key) for key in (down, across))
            corner = list(columns).index(column) + 0.48, list(rows).index(row) - 0.45
            box = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            axes.text(*corner, setting.mark, ha="right", va="top", fontsize="small", bbox=box)

    caption = f"Mean robust accuracy for each {study.key_name(down)} and {study.key_name(across)}."
    data = [accuracy_row(study, setting, keys) for setting in settings]
    return study_plot(study, "sweep", caption, data, paint, heat_map_height(*labels) + 0.2)


def against_swept(study: Study) -> Plot | None:
    """Lines over the numeric key with the most values, or else a grid of two keys."""
    # The results that a user pooled under one name may have no one value.
    settings = [s for s in study.settings if s.runs and None not in s.values(study.keys).values()]
    keys = _swept_keys(study, settings)
    across = max(keys, key=lambda key: len(_numbers(settings, key)), default=None)
    is_numeric = across is not None and len(_numbers(settings, across)) > 1
    if across and is_numeric and (lines := _sweep_lines(study, settings, keys, across)):
        return lines
    return _sweep_grid(study, settings, keys) if len(keys) == 2 else None


def against_clean(study: Study) -> Plot | None:
    clean = {setting: 100 * statistics.fmean(setting.accuracies("clean")) for setting in study.settings}
    if len(set(clean.values())) < 2:
        return None

    def paint(axes: "Axes") -> None:
        scatter_means(axes, study, clean)
        lows = [max(x - spread(setting, "clean"), 0) for setting, x in clean.items()]
        highs = [min(x + spread(setting, "clean"), 100) for setting, x in clean.items()]
        axes.hlines([100 * s.mean for s in clean], lows, highs, color="grey", linewidth=0.7, alpha=0.7)
        axes.set_xlabel("Clean accuracy (%)")

    caption = f"Robust accuracy against clean accuracy.{bars_note(study.settings)}"
    data = [accuracy_row(study, setting) for setting in clean]
    height = height_with_legend(legend_names(study.settings))
    return study_plot(study, "clean-and-robust", caption, data, paint, height)
