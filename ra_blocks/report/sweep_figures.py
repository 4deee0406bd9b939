"""Robust accuracy against what was varied."""

import math
import statistics
from collections import defaultdict
from typing import TYPE_CHECKING

from ra_blocks.report.drawing import Picture, legend_below, picture
from ra_blocks.report.settings import Setting, Study, joined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "osD^vP<X>*"


def _half_interval(setting: Setting) -> float:
    from scipy.special import stdtrit

    if (seeds := len(setting.measurements)) < 2:
        return 0
    return 100 * stdtrit(seeds - 1, 0.975) * statistics.stdev(setting.accuracies()) / math.sqrt(seeds)


def against_passes(study: Study) -> Picture | None:
    passes = {setting: setting.passes for setting in study.settings if setting.passes}
    lines = defaultdict(list)
    for setting in sorted(passes, key=passes.__getitem__):
        lines[joined(setting.line) or setting.name].append(setting)

    def draw(figure: "Figure") -> None:
        from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

        axes = figure.subplots()
        handles = [
            axes.errorbar(
                [passes[s] for s in line],
                [100 * s.mean for s in line],
                list(map(_half_interval, line)),
                marker=_MARKERS[index % len(_MARKERS)],
                elinewidth=0.8,
            )
            for index, line in enumerate(lines.values())
        ]
        axes.set(xscale="log", xlabel="Training passes", ylabel="Robust accuracy (%)")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_minor_formatter(NullFormatter())
        names = [name if len(line) > 1 else line[0].name for name, line in lines.items()]
        legend_below(figure, handles, names)

    caption = (
        f"Robust accuracy under {study.title}, against the images passed forward and backward in training. "
        f"Bars are 95% intervals of the mean over seeds.{study.footnote}"
    )
    return picture("passes", caption, draw) if len(set(passes.values())) > 1 else None
