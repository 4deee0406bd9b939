"""The size, style and parts that all figures share. Names are drawn as plain text, never as mathematics."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ra_blocks.io.text import printable
from ra_blocks.search.analysis import pareto_front

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

WIDTH = 5.0
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#6b7280"

_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "legend.fontsize": "small",
}


@dataclass(frozen=True)
class Picture:
    """A finished figure in both of its formats. `name` is the stem of its files."""

    name: str
    caption: str
    png: bytes
    pdf: bytes


def picture(
    name: str, caption: str, draw: Callable[["Figure"], None], height: float = 3.4, source: str = ""
) -> Picture:
    """Call `draw` on a new matplotlib figure, and render it.

    Args:
        height: In inches.
        source: Where the numbers are from. It is written on the figure, so that a copy still shows it.
    """
    import matplotlib
    from matplotlib.figure import Figure

    png, pdf = io.BytesIO(), io.BytesIO()
    # A glyph that the font lacks is drawn as a box, and the page has the name itself.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        if source:
            figure.suptitle(shorten(source, 72), fontsize="small", color=GREY)
        draw(figure)
        figure.savefig(png, format="png", dpi=180)
        figure.set_layout_engine("none")
        figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
    return Picture(printable(name), printable(caption), png.getvalue(), pdf.getvalue())


def shorten(name: object, limit: int = 30) -> str:
    """Cut a name to `limit` characters. The middle is removed, since names tend to differ at their ends."""
    text = printable(name)
    return text if len(text) <= limit else f"{text[: limit // 3]}…{text[limit // 3 - limit + 1 :]}"


def legend_below(figure: "Figure", handles: Sequence["Artist"], names: Sequence[object]) -> None:
    labels = [shorten(name) for name in names]
    columns = max(min(64 // (max(map(len, labels)) + 6), len(labels)), 1)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def cost_axis(axes: "Axes", label: str, values: Sequence[float]) -> None:
    """Label the x axis with counts such as 20M. It is logarithmic if they span over a factor of 30."""
    from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

    if max(values) > 30 * min(values) > 0:
        axes.set_xscale("log")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(label)


def whole_number_ticks(axis: "Axis", min_ticks: int = 2) -> None:
    """Keep the ticks of a linear axis to whole numbers."""
    from matplotlib.ticker import MaxNLocator

    if isinstance(locator := axis.get_major_locator(), MaxNLocator):
        locator.set_params(integer=True, min_n_ticks=min_ticks)


def draw_front(axes: "Axes", costs: Sequence[float], values: Sequence[float]) -> "Line2D":
    """Draw the Pareto front as steps: the best value at each cost or less."""
    front = pareto_front(costs, values)
    steps = [*(costs[i] for i in front), max(costs)], [values[i] for i in (*front, front[-1])]
    return axes.step(*steps, where="post", color=GREY, linewidth=1, zorder=1)[0]


def heat_map(
    figure: "Figure",
    values: ArrayLike,
    rows: Sequence[object],
    columns: Sequence[object],
    digits: int,
    *,
    cmap: str,
    vmin: float | None = None,
    vmax: float | None = None,
) -> None:
    """Draw a matrix. Missing cells stay blank. Up to 12 columns show numbers, and more get a colour bar."""
    axes, cells = figure.subplots(), np.array(values, dtype=float)
    image = axes.imshow(cells, aspect="auto", interpolation="nearest", cmap=cmap, vmin=vmin, vmax=vmax)
    axes.set_yticks(range(len(rows)), [shorten(row, 24) for row in rows], fontsize="small")
    tilt: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        if max(len(str(c)) for c in columns) > 3
        else {}
    )
    axes.set_xticks(
        range(len(columns)), [shorten(column, 24) for column in columns], fontsize="small", **tilt
    )
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if len(columns) > 12:
        figure.colorbar(image, ax=axes)
        return
    for (row, column), value in np.ndenumerate(cells):
        if not np.isnan(value):
            is_dark = np.dot(image.to_rgba(value)[:3], (0.3, 0.59, 0.11)) < 0.5
            axes.text(
                column,
                row,
                f"{value:.{digits}f}",
                ha="center",
                va="center",
                color="white" if is_dark else "black",
                fontsize="x-small",
                in_layout=False,
            )
