"""Axes, fronts and heat maps that several of a report's figures use."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ra_blocks.report.canvas import GREY, short_names
from ra_blocks.search.analysis import pareto_front

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.lines import Line2D

_SAME_BUDGET = 1.1
"""Networks that were allocated one budget miss it by a few per cent each way."""
_MOST_COLUMNS_BESIDE_A_BAR = 8
"""A heat map with more columns needs the figure's whole width, so its colour bar goes above it."""
_CHARACTERS_ACROSS = {"right": 46, "top": 54}
"""For each place of the colour bar, how much small type fits across a heat map and the names of its rows."""


def differ_in_cost(values: Collection[float]) -> bool:
    """Whether these costs lie far enough apart to be worth an axis."""
    return bool(values) and max(values) > _SAME_BUDGET * min(values)


def count_ticks(axis: "Axis") -> None:
    """Write ticks as counts such as 20M."""
    from matplotlib.ticker import EngFormatter, NullFormatter

    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_minor_formatter(NullFormatter())


def log_axis(axes: "Axes", values: Collection[float]) -> None:
    """Make the x axis logarithmic. It spans a factor of 4 at least, so that small gaps look small."""
    from matplotlib.ticker import LogLocator

    span = max(values) / min(values)
    room = max(math.sqrt(4 / span), span**0.06)
    axes.set(xscale="log", xlim=(min(values) / room, max(values) * room))
    if span <= 500:
        locator = LogLocator(subs=(1, 2, 5) if span <= 50 else (1, 3), numticks=12)
    else:
        locator = LogLocator(numticks=6)
    axes.xaxis.set_major_locator(locator)


def cost_axis(axes: "Axes", label: str, values: Collection[float], ticks: int = 5) -> None:
    """Label the x axis with counts. It is logarithmic if they span over a factor of 30."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    if max(values) > 30 * min(values) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=ticks + 1))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(ticks))
    count_ticks(axes.xaxis)
    axes.set_xlabel(label)


def whole_number_ticks(axis: "Axis") -> None:
    """Keep the ticks of a linear axis to whole numbers, even where that leaves only one."""
    from matplotlib.ticker import MaxNLocator

    if isinstance(locator := axis.get_major_locator(), MaxNLocator):
        locator.set_params(integer=True, min_n_ticks=1)


def draw_front(axes: "Axes", costs: Sequence[float], values: Sequence[float]) -> "Line2D":
    """Draw the Pareto front as steps: the best value at each cost or less."""
    front = pareto_front(costs, values)
    xs, ys = [costs[i] for i in front], [values[i] for i in front]
    # It is dashed, so that it is not taken for an error bar in greyscale.
    return axes.step(
        [*xs, max(costs)], [*ys, ys[-1]], "--", where="post", color=GREY, linewidth=0.8, zorder=1
    )[0]


def _is_crowded(columns: Sequence[object]) -> bool:
    """Whether the names of these columns only fit when they are turned upright."""
    return len(columns) * (max(map(len, short_names(columns))) + 1) > 30


def heat_map_height(rows: Sequence[object], columns: Sequence[object]) -> float:
    """The height, in inches, of a figure with a `heat_map` of these rows and columns."""
    height = max(0.6 + 0.16 * len(rows), 1.7)
    if _is_crowded(columns):
        height += 0.055 * max(map(len, short_names(columns)))
    if len(columns) > _MOST_COLUMNS_BESIDE_A_BAR:
        height += 0.58
    return height


def _cell_text(value: float, digits: int) -> str:
    """A correlation, which has two digits, is written without its leading zero."""
    text = f"{value:.{digits}f}".replace("-", "−")
    return text.replace("1.00", "1").replace("0.", ".") if digits == 2 else text


def heat_map(
    axes: "Axes",
    values: ArrayLike,
    rows: Sequence[object],
    columns: Sequence[object],
    label: str,
    *,
    digits: int,
    cmap: str = "Blues",
    **limits: Any,
) -> None:
    """Draw a matrix with a colour bar, and with its numbers where they fit. Missing cells stay blank."""
    cells = np.array(values, dtype=float)
    image = axes.imshow(cells, aspect="auto", interpolation="nearest", cmap=cmap, **limits)
    names = short_names(rows)
    axes.set_yticks(range(len(rows)), names)
    axes.set_xticks(range(len(columns)), short_names(columns), rotation=90 if _is_crowded(columns) else 0)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    side = "top" if len(columns) > _MOST_COLUMNS_BESIDE_A_BAR else "right"
    axes.figure.colorbar(image, ax=axes, label=label, aspect=30, location=side)
    texts = {
        place: _cell_text(value, digits) for place, value in np.ndenumerate(cells) if not np.isnan(value)
    }
    cell_width = max(map(len, texts.values()), default=0) + 0.7
    if len(columns) * cell_width + max(map(len, names)) > _CHARACTERS_ACROSS[side]:
        return
    for (row, column), text in texts.items():
        is_dark = np.dot(image.to_rgba(cells[row, column])[:3], (0.3, 0.59, 0.11)) < 0.5
        colour = "white" if is_dark else "black"
        axes.text(
            column, row, text, ha="center", va="center", color=colour, fontsize="small", in_layout=False
        )
