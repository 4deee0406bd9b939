"""What the figures of a study share: their captions, their rows of numbers, and means with error bars."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ra_blocks.attacks.norms import format_eps
from ra_blocks.evaluation.result import SUSPECT_NOTE
from ra_blocks.report.canvas import GREY, HEIGHT, Plot, height_with_legend, legend_below, series, shorten
from ra_blocks.report.difference import mean_half_width
from ra_blocks.report.metric_names import attack_name
from ra_blocks.report.settings import Kind, Setting, Study
from ra_blocks.report.tables import mean_and_spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

MAX_IN_LEGEND = 10
_FITS_AN_AXIS = 25
"""The characters in a line that an upright axis has room for."""

ErrorBar = Callable[[Setting], tuple[float, float]]
"""Gives the two ends of a setting's error bar, in per cent."""


def best_settings(study: Study, settings: Sequence[Setting], limit: int) -> tuple[list[Setting], str]:
    """The baseline and the best settings, `limit` in all, and a note for the caption if any are left out."""
    kept = set(sorted(settings, key=lambda setting: (setting is not study.baseline, -setting.mean))[:limit])
    left_out = len(settings) - limit
    note = (
        f" It leaves out the least accurate {left_out:,} of {len(settings):,} settings."
        if left_out > 0
        else ""
    )
    return [setting for setting in settings if setting in kept], note


def marked_names(settings: Sequence[Setting]) -> list[str]:
    return [setting.name + setting.mark for setting in settings]


def styles_of(settings: Sequence[Setting]) -> list[dict[str, Any]]:
    """Each setting's own style. Where two of those share a marker, the figure deals out the styles anew."""
    own = [series(setting.style) for setting in settings]
    are_distinct = len({style["marker"] for style in own}) == len(own)
    return own if are_distinct else list(map(series, range(len(own))))


def with_attack(study: Study, label: str) -> str:
    """An axis's label, with the attack and its budget on a further line."""
    eps = study.protocol.eps
    budget = "" if eps is None else f", {study.protocol.norm} {format_eps(eps)}"
    attack = f"under {shorten(attack_name(study.attack), 18)}{budget}"
    return f"{label}\n" + (attack if len(attack) <= _FITS_AN_AXIS else attack.replace(", ", ",\n"))


def accuracy_label(study: Study) -> str:
    return with_attack(study, f"{study.short_measure} (%)")


def study_plot(
    study: Study,
    name: str,
    caption: str,
    data: Sequence[Mapping[str, object]],
    paint: Callable[["Axes"], None],
    height: float = HEIGHT,
) -> Plot:
    """A figure with the protocol in its caption. The note on suspect figures is drawn on it too."""
    caption = f"{caption} Protocol: {study.title}.{study.footnote}"
    if study.footnote:
        return Plot(name, caption, data, paint, height + 0.25, SUSPECT_NOTE)
    return Plot(name, caption, data, paint, height)


def _around(mean: float, half_width: float) -> tuple[float, float]:
    """The ends of an error bar in per cent, which stay within 0 and 100."""
    return max(100 * (mean - half_width), 0), min(100 * (mean + half_width), 100)


def deviation_bar(setting: Setting, kind: Kind = "robust") -> tuple[float, float]:
    """One standard deviation over seeds on each side of the mean. With one seed, both ends are the mean."""
    values = setting.accuracies(kind)
    return _around(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0)


def interval_bar(setting: Setting) -> tuple[float, float]:
    """The 95% t interval of the mean over seeds. With one seed, both ends are the mean."""
    values = setting.accuracies()
    return _around(setting.mean, float(mean_half_width(np.array(values))) if len(values) > 1 else 0)


def bars_note(settings: Sequence[Setting], what: str = "one standard deviation") -> str:
    has_bars = any(len(setting.measurements) > 1 for setting in settings)
    return f" Bars are {what} over seeds." if has_bars else ""


def setting_row(study: Study, setting: Setting, keys: Sequence[str] | None = None) -> dict[str, object]:
    """The start of a row of a figure's numbers: the setting, and its value of each swept key."""
    suspect = {"suspect": "yes" if setting.mark else "no"} if study.footnote else {}
    return {"setting": setting.name, **setting.values(study.keys if keys is None else keys), **suspect}


def accuracy_row(study: Study, setting: Setting, keys: Sequence[str] | None = None) -> dict[str, object]:
    """A `setting_row` with the setting's accuracies and its number of seeds."""
    row = setting_row(study, setting, keys)
    for kind, values in (("robust", setting.accuracies()), ("clean", setting.accuracies("clean"))):
        row[f"{kind} % mean"], row[f"{kind} % sd"] = mean_and_spread(values).values
    return row | {"seeds": len(setting.measurements)}


def draw_means(
    axes: "Axes", xs: Mapping[Setting, float], style: Mapping[str, Any], bar: ErrorBar = deviation_bar
) -> "Line2D":
    """Draw each setting's robust mean at its x, with an error bar. A suspect one gets its mark."""
    means = [100 * setting.mean for setting in xs]
    lows, highs = zip(*map(bar, xs), strict=True)
    axes.vlines(list(xs.values()), lows, highs, color=style["color"], linewidth=0.7, alpha=0.7)
    for setting, x in xs.items():
        if setting.mark:
            axes.annotate(setting.mark, (x, 100 * setting.mean), (3, 3), textcoords="offset points")
    axes.grid(alpha=0.25)
    return axes.plot(list(xs.values()), means, zorder=3, **style)[0]


def _scatter_legend(study: Study, settings: Sequence[Setting]) -> tuple[list[Setting], list[str]]:
    """The settings that get a marker of their own, and the legend's names.

    If there are too many settings, those are the baseline and the best. The rest then share the last name.
    """
    if len(settings) <= MAX_IN_LEGEND:
        return list(settings), marked_names(settings)
    best = max(settings, key=lambda setting: setting.mean)
    named = [setting for setting in settings if setting in (study.baseline, best)]
    return named, [*marked_names(named), f"{len(settings) - len(named):,} others"]


def scatter_plot(
    study: Study,
    name: str,
    caption: str,
    xs: Mapping[Setting, float],
    finish: Callable[["Axes"], None],
    column: str = "",
) -> Plot:
    """A figure with each setting as a point at its x.

    Args:
        finish: Labels the x axis, and draws whatever else the figure has.
        column: The name of x in the figure's CSV, unless x is an accuracy and so is there already.
    """
    named, names = _scatter_legend(study, list(xs))

    def paint(axes: "Axes") -> None:
        handles = []
        if others := {setting: x for setting, x in xs.items() if setting not in named}:
            style = {"color": GREY, "marker": "o", "linestyle": "", "markersize": 3, "fillstyle": "none"}
            handles.append(draw_means(axes, others, style))
        styles = zip(named, styles_of(named), strict=True)
        dots = [draw_means(axes, {s: xs[s]}, own | {"linestyle": ""}) for s, own in styles]
        legend_below(axes, [*dots, *handles], names)
        axes.set_ylabel(accuracy_label(study))
        finish(axes)

    data = [accuracy_row(study, setting) | ({column: x} if column else {}) for setting, x in xs.items()]
    if len(named) < len(xs):
        caption += " Each point is a setting, and the legend names the baseline and the best."
    return study_plot(study, name, caption + bars_note(list(xs)), data, paint, height_with_legend(names))
