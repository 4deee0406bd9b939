"""The kinds of figure: `lines`, `scatter` or `cloud`, `heat_map`, `boxes`, `image_grid`, and `panels`.

Each takes the figure's frame, which becomes its CSV, and returns a `Drawing`. Nothing is drawn until the
figure is shown or saved.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from ra_blocks.report.plots import BLUE, GREEN, GREY, HEIGHT, ORANGE, Plot, short_names, shorten, wrapped_note

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from pandas import DataFrame

Values = str | Iterable[Any]
"""The name of one of the frame's columns, or a value for each of its rows."""
Style = dict[str, Any]
"""Arguments of matplotlib's `plot`."""

_COLOURS = (BLUE, ORANGE, "#000000", GREEN, "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP<X>*"
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 3)))
_LEGEND_CHARACTERS = 46
_GAP, _WIDEST_GROUP = 0.04, 0.2
"""In inches. Lines that dodge are moved apart by this much, so that their bars at one x do not overlap."""
_SAME_BUDGET = 1.1
"""Networks that were allocated one budget miss it by a few per cent each way."""
_MOST_COLUMNS_BESIDE_A_BAR = 8
"""A heat map with more columns needs the figure's whole width, so its colour bar goes above it."""
_CHARACTERS_ACROSS = {"right": 46, "top": 54}
"""For each place of the colour bar, how much small type fits across a heat map and the names of its rows."""
_MAX_BOX_LABELS = 6


def frame_of(rows: Any) -> "DataFrame":
    """A frame from a dictionary for each row, or one of columns. Counts stay whole even beside a gap."""
    import pandas

    return pandas.DataFrame(rows, dtype=object)


@dataclass(frozen=True, eq=False)
class Drawing:
    """A figure that has no name or caption yet.

    Attributes:
        draw: Draws it. If there is a `legend`, it returns the artist that each of those names stands for.
        height: In inches, without the legend.
    """

    frame: "DataFrame"
    draw: Callable[["Axes"], Any]
    height: float = HEIGHT
    legend: Sequence[str] = ()
    legend_columns: int | None = None

    def keyed(self, name: str, **style: Any) -> Self:
        """Add a line or a marker to the legend alone, to say what those of this style mean."""
        from matplotlib.lines import Line2D

        return self.then(lambda _: Line2D([], [], **{"color": "black", **style}), name)

    def then(self, more: Callable[["Axes"], Any], name: str | None = None) -> Self:
        """Also call `more` with the axes. With a `name`, the artist that it returns joins the legend."""

        def draw(axes: "Axes") -> Any:
            artists, added = self.draw(axes), more(axes)
            return [*(artists if self.legend else ()), added] if name else artists

        return replace(self, draw=draw, legend=[*self.legend, name] if name else self.legend)

    def paint(self, axes: "Axes") -> None:
        artists = self.draw(axes)
        if not self.legend:
            return
        legend = axes.legend(
            artists,
            ["name"] * len(artists),  # Some versions of matplotlib drop a label with a leading underscore.
            loc="upper center",
            bbox_to_anchor=(0.45, 0),
            borderaxespad=3.8 + 1.6 * axes.get_xlabel().count("\n"),
            ncols=self._columns,
            columnspacing=1,
            handlelength=2.6,
            handletextpad=0.5,
            frameon=False,
        )
        for text, name in zip(legend.get_texts(), self._names, strict=True):
            text.set_text(name)

    def plot(self, name: str, caption: str, note: str = "") -> Plot:
        """The finished figure, which is taller by its legend and its `note`."""
        height = self.height
        if self.legend:
            height += 0.1 + 0.14 * math.ceil(len(self.legend) / self._columns)
        if note:
            height += 0.05 + 0.1 * len(wrapped_note(note).splitlines())
        data = self.frame.astype(object).where(self.frame.notna(), None).to_dict("records")
        return Plot(name, caption, data, self.paint, height, note)

    @property
    def _names(self) -> list[str]:
        return short_names(self.legend, _LEGEND_CHARACTERS - 6)

    @property
    def _columns(self) -> int:
        fitting = _LEGEND_CHARACTERS // (max(map(len, self._names)) + 7)
        return self.legend_columns or max(min(fitting, len(self.legend)), 1)


def _values(frame: "DataFrame", values: Values) -> list[Any]:
    return list(frame[values] if isinstance(values, str) else values)


def _numbers(frame: "DataFrame", values: Values) -> np.ndarray:
    return np.array(_values(frame, values), dtype=float)


def series(index: int) -> Style:
    """The style of one of several lines. Its marker and dashes tell it from the others without colour."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)],
    }


def lines(
    frame: "DataFrame",
    x: Values,
    y: Values,
    *,
    by: Values,
    xlabel: str = "",
    ylabel: str = "",
    styles: Mapping[str, Style] | None = None,
    units: Values | None = None,
    markers: Values | None = None,
    bars: Values | None = None,
    xbars: Values | None = None,
    marks: Values | None = None,
    dodge: bool = False,
) -> Drawing:
    """A line for each name in `by`, with those names in a legend.

    Args:
        styles: The style for each name, in the legend's order.
        units: Splits a name's rows into several lines of one style, such as one for each seed.
        markers: Whether each point has a marker. By default all have.
        bars, xbars: The low and the high end of each point's error bar, upright and across.
        marks: A short text beside each point, such as the mark of a suspect accuracy.
        dodge: Move the lines a little apart.
    """
    xs, ys, names = _numbers(frame, x), _numbers(frame, y), _values(frame, by)
    styles = styles or {name: series(index) for index, name in enumerate(dict.fromkeys(names))}
    parts = [0] * len(frame) if units is None else _values(frame, units)
    rows_of: dict[str, dict[object, list[int]]] = {name: {} for name in styles}
    for row in np.argsort(xs, kind="stable").tolist():
        rows_of[names[row]].setdefault(parts[row], []).append(row)
    has_marker = np.ones(len(frame), bool) if markers is None else _numbers(frame, markers) > 0
    upright, across = (None if ends is None else _numbers(frame, ends) for ends in (bars, xbars))
    texts = [] if marks is None else _values(frame, marks)
    gap = min(_GAP, _WIDEST_GROUP / max(len(styles), 1)) * dodge

    def draw_line(axes: "Axes", rows: list[int], style: Style) -> list[Any]:
        style = {"zorder": 3, **style, **({"linestyle": ""} if len(rows) == 1 else {})}
        artists: list[Any] = axes.plot(xs[rows], ys[rows], markevery=has_marker[rows].tolist(), **style)
        thin: Style = {"linewidth": 0.7, "alpha": 0.7}
        if upright is not None:
            artists.append(axes.vlines(xs[rows], upright[rows, 0], upright[rows, 1], style["color"], **thin))
        if across is not None:
            artists.append(axes.hlines(ys[rows], across[rows, 0], across[rows, 1], "grey", **thin))
        return artists

    def draw(axes: "Axes") -> list[Any]:
        from matplotlib.transforms import ScaledTranslation

        handles = {}
        for index, (name, style) in enumerate(styles.items()):
            shift = ScaledTranslation(gap * (index - (len(styles) - 1) / 2), 0, axes.figure.dpi_scale_trans)
            for rows in rows_of[name].values():
                artists = draw_line(axes, rows, style)
                handles[name] = artists[0]
                for artist in artists if dodge else ():
                    artist.set_transform(axes.transData + shift)
        for row, text in enumerate(texts):
            if text:
                axes.annotate(text, (xs[row], ys[row]), (3, 3), textcoords="offset points")
        if upright is not None:
            axes.grid(alpha=0.25)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        return list(handles.values())

    return Drawing(frame, draw, legend=list(styles) if any(styles) else [])


def scatter(
    frame: "DataFrame", x: Values, y: Values, *, styles: Mapping[str, Style], **options: Any
) -> Drawing:
    """Points that are not joined. The arguments are those of `lines`."""
    unjoined = {name: style | {"linestyle": ""} for name, style in styles.items()}
    return lines(frame, x, y, styles=unjoined, **options)


def cloud(frame: "DataFrame", x: Values, y: Values, count: int) -> Drawing:
    """A scatter plot without names. The larger the `count` of points, the smaller and fainter they are."""
    xs, ys, size = _numbers(frame, x), _numbers(frame, y), min(max(3000 / count, 1), 8)
    style: Style = {"color": BLUE, "linewidths": 0, "alpha": min(size / 4, 1), "rasterized": count > 1000}
    return Drawing(frame, lambda axes: axes.scatter(xs, ys, s=size, **style))


def _cell_text(value: float, digits: int) -> str:
    """A correlation, which has two digits, is written without its leading zero."""
    text = f"{value:.{digits}f}".replace("-", "−")
    return text.replace("1.00", "1").replace("0.", ".") if digits == 2 else text


def heat_map(
    frame: "DataFrame",
    cells: Any,
    rows: Iterable[object],
    columns: Iterable[object],
    *,
    label: str,
    digits: int,
    xlabel: str = "",
    ylabel: str = "",
    cmap: str = "Blues",
    **limits: Any,
) -> Drawing:
    """The matrix `cells` with a colour bar, and with its numbers where they fit. Gaps stay blank."""
    matrix, down, across = np.array(cells, dtype=float), short_names(rows), short_names(columns)
    longest = max(map(len, across))
    is_crowded = len(across) * (longest + 1) > 30  # The columns' names then only fit upright.
    side = "top" if len(across) > _MOST_COLUMNS_BESIDE_A_BAR else "right"
    texts = {at: _cell_text(value, digits) for at, value in np.ndenumerate(matrix) if not np.isnan(value)}
    width = len(across) * (max(map(len, texts.values()), default=0) + 0.7) + max(map(len, down))

    def draw(axes: "Axes") -> None:
        image = axes.imshow(matrix, aspect="auto", interpolation="nearest", cmap=cmap, **limits)
        axes.set_yticks(range(len(down)), down)
        axes.set_xticks(range(len(across)), across, rotation=90 if is_crowded else 0)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.figure.colorbar(image, ax=axes, label=label, aspect=30, location=side)
        for (y, x), text in texts.items() if width <= _CHARACTERS_ACROSS[side] else ():
            is_dark = np.dot(image.to_rgba(matrix[y, x])[:3], (0.3, 0.59, 0.11)) < 0.5
            colour = "white" if is_dark else "black"
            axes.text(x, y, text, ha="center", va="center", color=colour, fontsize="small", in_layout=False)

    height = max(0.6 + 0.16 * len(down), 1.7) + 0.055 * longest * is_crowded + 0.58 * (side == "top")
    return Drawing(frame, draw, height)


def boxes(frame: "DataFrame", xlabel: str, scale: float = 1) -> Drawing:
    """A box for each row, from the columns `value`, `low`, `q1`, `median`, `q3`, `high` and `mean`."""
    parts = {"low": "whislo", "q1": "q1", "median": "med", "q3": "q3", "high": "whishi", "mean": "mean"}
    summaries = (scale * frame[list(parts)]).rename(columns=parts).to_dict("records")
    step = math.ceil(len(frame) / _MAX_BOX_LABELS)
    names = [shorten(value, 9) for value in _values(frame, "value")[::step]]

    def draw(axes: "Axes") -> None:
        means = {"marker": "+", "markeredgecolor": ORANGE}
        axes.bxp(summaries, showfliers=False, showmeans=True, meanprops=means, medianprops={"color": BLUE})
        is_crowded = sum(len(name) + 1 for name in names) > 20
        axes.set_xticks(range(1, len(frame) + 1, step), names, rotation=45 if is_crowded else 0)
        axes.set_xlabel(xlabel)

    return Drawing(frame, draw)


def panels(
    frame: "DataFrame", parts: Sequence[Drawing | None], columns: int, height: float, **shared: Any
) -> Drawing:
    """The `parts` in rows of `columns`, in place of the axes. `shared` is for matplotlib's `subplots`."""
    rows = math.ceil(len(parts) / columns)

    def draw(axes: "Axes") -> None:
        figure, place = axes.figure, axes.get_subplotspec()
        if place is None:  # They were placed by hand.
            left, bottom, right, top = axes.get_position().extents
            place = figure.add_gridspec(left=left, bottom=bottom, right=right, top=top)[0]
        axes.remove()
        for index, panel in enumerate(
            place.subgridspec(rows, columns).subplots(squeeze=False, **shared).flat
        ):
            if part := parts[index] if index < len(parts) else None:
                part.paint(panel)
            else:
                panel.set_axis_off()

    return Drawing(frame, draw, height)


def image_grid(
    frame: "DataFrame",
    images: Sequence[tuple[Tensor, str] | None],
    columns: int,
    height: float,
    row_names: Sequence[str] = (),
) -> Drawing:
    """Images of shape (C, H, W) with their titles. Anything but three channels is drawn as its mean."""

    def part(index: int, image: Tensor, title: str) -> Drawing:
        pixels = image.float().nan_to_num(0.5).clamp(0, 1)
        shown = (pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)).numpy()
        smoothing = "nearest" if max(image.shape[1:]) <= 64 else "antialiased"

        def draw(axes: "Axes") -> None:
            axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation=smoothing)
            axes.set_title(title, pad=3)
            if row_names and index % columns == 0:
                axes.set(xticks=[], yticks=[], frame_on=False)
                axes.set_ylabel(row_names[index // columns], fontsize="small")
            else:
                axes.set_axis_off()

        return Drawing(frame, draw)

    return panels(frame, [part(i, *each) if each else None for i, each in enumerate(images)], columns, height)


def differ_in_cost(values: Collection[float]) -> bool:
    """Whether these costs lie far enough apart to be worth an axis."""
    return bool(values) and max(values) > _SAME_BUDGET * min(values)


def count_ticks(axis: "Axis") -> None:
    """Write ticks as counts such as 20M."""
    from matplotlib.ticker import EngFormatter, NullFormatter

    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_minor_formatter(NullFormatter())


def is_geometric(numbers: Sequence[float]) -> bool:
    """Whether these rising numbers are spaced more evenly on a logarithmic axis."""

    def unevenness(values: Sequence[float]) -> float:
        return statistics.pstdev(b - a for a, b in itertools.pairwise(values)) / (values[-1] - values[0])

    is_wide = numbers[0] > 0 and numbers[-1] >= 8 * numbers[0] and len(numbers) > 2
    return is_wide and unevenness(list(map(math.log, numbers))) < unevenness(numbers)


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


def draw_front(axes: "Axes", costs: Iterable[float], values: Iterable[float]) -> Any:
    """Draw the Pareto front as steps: the best value at each cost or less."""
    xs, ys = zip(*sorted(zip(costs, values, strict=True), key=lambda p: (p[0], -p[1])), strict=True)
    # It is dashed, so that it is not taken for an error bar in greyscale.
    (line,) = axes.step(
        xs, np.maximum.accumulate(ys), "--", where="post", color=GREY, linewidth=0.8, zorder=1
    )
    return line
