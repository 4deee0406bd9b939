"""What all figures share: their size and style, and that names are never read as mathematics."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ra_blocks.io.text import printable
from ra_blocks.search.analysis import pareto_front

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
    name: str
    caption: str
    png: bytes
    pdf: bytes


def picture(
    name: str, caption: str, draw: Callable[[Any], None], height: float = 3.4, source: str = ""
) -> Picture:
    """Have `draw` fill a matplotlib figure. `source` is written on it, to stay with it wherever it goes."""
    import matplotlib
    from matplotlib.figure import Figure

    png, pdf = io.BytesIO(), io.BytesIO()
    # A glyph that the font lacks is drawn as a box, and the page has the name itself.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        if source:
            figure.suptitle(short(source, 72), fontsize="small", color=GREY)
        draw(figure)
        figure.savefig(png, format="png", dpi=180)
        figure.set_layout_engine("none")
        figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
    return Picture(name, printable(caption), png.getvalue(), pdf.getvalue())


def short(name: object, limit: int = 30) -> str:
    """The middle goes, since names tend to differ at their ends."""
    text = printable(name)
    return text if len(text) <= limit else f"{text[: limit // 3]}…{text[limit // 3 - limit + 1 :]}"


def legend_below(figure: Any, handles: Sequence[Any], names: Sequence[object]) -> None:
    labels = [short(name) for name in names]
    columns = max(min(64 // (max(map(len, labels)) + 6), len(labels)), 1)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def cost_axis(axes: Any, label: str, values: Sequence[float]) -> None:
    """Counts as 20M; logarithmic where they span more than a factor of 30."""
    from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

    if max(values) > 30 * min(values) > 0:
        axes.set_xscale("log")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(label)


def draw_front(axes: Any, costs: Sequence[float], values: Sequence[float]) -> Any:
    front = pareto_front(costs, values)
    steps = [*(costs[i] for i in front), max(costs)], [values[i] for i in (*front, front[-1])]
    return axes.step(*steps, where="post", color=GREY, linewidth=1, zorder=1)[0]


def heat_map(
    figure: Any, values: Any, rows: Sequence[object], columns: Sequence[object], digits: int, **style: Any
) -> None:
    """Missing cells stay blank. Where there is room, each has its number."""
    axes, values = figure.subplots(), np.array(values, dtype=float)
    image = axes.imshow(values, aspect="auto", interpolation="nearest", **style)
    axes.set_yticks(range(len(rows)), [short(row, 24) for row in rows], fontsize="small")
    tilt = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        if max(len(str(c)) for c in columns) > 3
        else {}
    )
    axes.set_xticks(range(len(columns)), [short(column, 24) for column in columns], fontsize="small", **tilt)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if len(columns) > 12:
        figure.colorbar(image, ax=axes)
        return
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            is_dark = np.dot(image.to_rgba(value)[:3], (0.3, 0.59, 0.11)) < 0.5
            ink = {"color": "white" if is_dark else "black", "fontsize": "x-small", "in_layout": False}
            axes.text(column, row, f"{value:.{digits}f}", ha="center", va="center", **ink)
