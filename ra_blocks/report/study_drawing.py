"""What the figures of a study share: their captions, their rows of numbers, and means with error bars."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ra_blocks.evaluation.canvas import BLUE, HEIGHT, ROBUST_LABEL, Plot, legend_below, series
from ra_blocks.evaluation.result import SUSPECT_NOTE
from ra_blocks.report.settings import Setting, Study
from ra_blocks.report.tables import mean_and_spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_IN_LEGEND = 10


def best_settings(study: Study, settings: Sequence[Setting], limit: int) -> tuple[list[Setting], str]:
    """The baseline and the best settings, `limit` in all, and a note for the caption if any are left out."""
    kept = set(sorted(settings, key=lambda setting: (setting is not study.baseline, -setting.mean))[:limit])
    note = f" It shows {limit} of {len(settings)} settings, by rank." if len(settings) > limit else ""
    return [setting for setting in settings if setting in kept], note


def marked_names(settings: Sequence[Setting]) -> list[str]:
    return [setting.name + setting.mark for setting in settings]


def accuracy_label(study: Study) -> str:
    return "Accuracy under corruption (%)" if study.protocol.eps is None else ROBUST_LABEL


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
    note = SUSPECT_NOTE if study.footnote else ""
    return Plot(name, caption, data, paint, height + 0.25 * bool(note), note)


def spread(setting: Setting, kind: Any = "robust") -> float:
    """The standard deviation over seeds, in points. It is 0 for one seed."""
    return 100 * statistics.stdev(setting.accuracies(kind)) if len(setting.measurements) > 1 else 0


def half_interval(setting: Setting) -> float:
    """Half the width of the t interval (95%) of the mean over seeds, in points. It is 0 for one seed."""
    from scipy.special import stdtrit

    seeds = len(setting.measurements)
    return float(stdtrit(seeds - 1, 0.975)) * spread(setting) / math.sqrt(seeds) if seeds > 1 else 0


def bars_note(settings: Sequence[Setting], what: str = "one standard deviation") -> str:
    return f" Bars are {what} over seeds." * any(len(setting.measurements) > 1 for setting in settings)


def setting_row(study: Study, setting: Setting, keys: Sequence[str] | None = None) -> dict[str, object]:
    """The start of a row of a figure's numbers: the setting, and its value of each swept key."""
    suspect = {"suspect": "yes" if setting.mark else "no"} if study.footnote else {}
    return {"setting": setting.name, **setting.values(study.keys if keys is None else keys), **suspect}


def accuracy_row(study: Study, setting: Setting, keys: Sequence[str] | None = None) -> dict[str, object]:
    row = setting_row(study, setting, keys)
    for kind, values in (("robust", setting.accuracies()), ("clean", setting.accuracies("clean"))):
        row[f"{kind} % mean"], row[f"{kind} % sd"] = mean_and_spread(values).values
    return row | {"seeds": len(setting.measurements)}


def draw_means(
    axes: "Axes",
    xs: Mapping[Setting, float],
    style: Mapping[str, Any],
    bar: Callable[[Setting], float] = spread,
) -> Any:
    """Draw each setting's robust mean at its x, with a bar that stays within 0 and 100. Returns the line."""
    means, bars = [100 * setting.mean for setting in xs], list(map(bar, xs))
    lows = [max(mean - bar, 0) for mean, bar in zip(means, bars, strict=True)]
    highs = [min(mean + bar, 100) for mean, bar in zip(means, bars, strict=True)]
    axes.vlines(list(xs.values()), lows, highs, color=style["color"], linewidth=0.7, alpha=0.7)
    for setting in (setting for setting in xs if setting.mark):
        axes.annotate(setting.mark, (xs[setting], 100 * setting.mean), (3, 3), textcoords="offset points")
    axes.grid(alpha=0.25)
    return axes.plot(list(xs.values()), means, zorder=3, **style)[0]


def legend_names(settings: Sequence[Setting]) -> list[str]:
    """Those of `scatter_means`. There are none if there are too many."""
    return marked_names(settings) if len(settings) <= MAX_IN_LEGEND else []


def scatter_means(axes: "Axes", study: Study, xs: Mapping[Setting, float]) -> None:
    """Draw each setting as a point. If there are few, each has its own marker, and a legend names it."""
    axes.set_ylabel(accuracy_label(study))
    if not (names := legend_names(list(xs))):
        draw_means(axes, xs, {"color": BLUE, "marker": "o", "linestyle": "", "markersize": 3})
        return
    dots = [draw_means(axes, {s: xs[s]}, series(index) | {"linestyle": ""}) for index, s in enumerate(xs)]
    legend_below(axes, dots, names)
