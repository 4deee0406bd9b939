"""A figure that can be saved or drawn on any axes, and the size and type that all of ours share."""

import functools
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, atomic_write
from ra_blocks.core.text import printable, write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDTH, HEIGHT = 3.3, 2.16
"""In inches. The width is that of one column of a two-column paper."""
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#6b7280"

_PLAIN_TEXT: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}
_STYLE: dict[Any, Any] = {
    "pdf.fonttype": 42,
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
}


@contextmanager
def _styled(style: Mapping[Any, Any]) -> Iterator[None]:
    import matplotlib

    # A glyph that the font lacks is drawn as a box, and the caption and the CSV have the name itself.
    with (
        matplotlib.rc_context({**style, **_PLAIN_TEXT}),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        yield


@dataclass(frozen=True, repr=False)
class Plot:
    """A figure with its caption and its numbers. Save it, or draw it on axes of your own.

    A saved figure is 3.3 inches wide, which is one column of a paper, and can be read in greyscale. Names
    are drawn as plain text, never as mathematics. A notebook shows the picture.

    Args:
        name: The stem of its files in a report.
        caption: What it shows, and under which protocol.
        data: The numbers that are drawn, with a dictionary for each row, as `pandas.DataFrame` takes them.
        paint: Draws it on the axes that it is given. Call `draw` instead.
        height: In inches.
        note: A line above the figure, for what a copy without the caption must still say.

    Examples:
        >>> from pathlib import Path
        >>> import torch
        >>> from matplotlib.figure import Figure
        >>> from ra_blocks import evaluate, plot_curves
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> result = evaluate(model, images, model(images).argmax(1), eps=0.2, suite="pgd", budgets=[0.1])
        >>> plot = plot_curves({"linear": result})
        >>> left, right = Figure().subplots(1, 2)
        >>> plot.draw(left)[0].get_ylabel()
        'Robust accuracy (%)'
        >>> plot.save("curve.csv")
        >>> Path("curve.csv").read_text().splitlines()[0]
        'setting,eps,robust %,95% interval low,95% interval high'
    """

    name: str
    caption: str
    data: Sequence[Mapping[str, object]]
    paint: Callable[["Axes"], None] = field(compare=False)
    height: float = HEIGHT
    note: str = ""

    def __post_init__(self) -> None:
        for text in ("name", "caption", "note"):
            object.__setattr__(self, text, printable(getattr(self, text)))

    def __repr__(self) -> str:
        return f"Plot({self.name}: {self.caption})"

    def draw(self, axes: "Axes") -> list["Axes"]:
        """Draw it on matplotlib `axes`, in the fonts and sizes that you have set.

        A figure with several panels divides the space of `axes` among them, and removes `axes` itself.

        Returns:
            The axes that were drawn on: `axes` or the panels, and then any colour bar.
        """
        from matplotlib.axes import Axes

        if not isinstance(axes, Axes) or axes.figure is None:
            raise InputError(
                f"draw needs the axes of a matplotlib figure, not {axes!r:.80}. "
                "Make them with figure, axes = matplotlib.pyplot.subplots(), and pass one at a time."
            )
        figure = axes.figure
        others = [each for each in figure.axes if each is not axes]
        with _styled({}):
            self.paint(axes)
            drawn = [each for each in figure.axes if each not in others]
            if self.note and not drawn[0].get_title():
                drawn[0].set_title(wrapped_note(self.note), loc="left", fontsize="small", color=GREY)
        return drawn

    def save(self, path: PathLike) -> None:
        """Write it to `path`, whose suffix decides the format: `.pdf`, `.png`, `.svg`, or `.csv` for data."""
        from matplotlib.backend_bases import FigureCanvasBase

        kind = Path(path).suffix.lstrip(".").lower() or "png"
        if check_choice("figure format", kind, ["csv", *FigureCanvasBase.filetypes]) == "csv":
            header = list({name: None for row in self.data for name in row})
            rows: list[Sequence[object]] = [
                header,
                *([row.get(name) for name in header] for row in self.data),
            ]
            write_csv(path, ([printable(c) if isinstance(c, str) else c for c in row] for row in rows))
            return
        content = self._usual_files[kind] if kind in ("png", "pdf") else self._render([kind])[kind]
        with atomic_write(path) as file:
            file.write(content)

    @property
    def png(self) -> bytes:
        """The content of its PNG file."""
        return self._usual_files["png"]

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png, {"width": 480}

    @functools.cached_property
    def _usual_files(self) -> dict[str, bytes]:
        return self._render(["png", "pdf"])

    def _render(self, kinds: Sequence[str]) -> dict[str, bytes]:
        from matplotlib.figure import Figure

        files = {}
        with _styled(_STYLE):
            figure = Figure(figsize=(WIDTH, self.height), layout="constrained")
            if self.note:
                figure.suptitle(wrapped_note(self.note), fontsize=6.5, color=GREY)
            self.paint(figure.subplots())
            for kind in kinds:
                options: dict[str, Any] = {"metadata": {"CreationDate": None}} if kind == "pdf" else {}
                figure.savefig(content := io.BytesIO(), format=kind, dpi=250, **options)
                figure.set_layout_engine("none")  # The layout is found once, for all formats.
                files[kind] = content.getvalue()
        return files


def shorten(name: object, limit: int = 30) -> str:
    """Cut a name to `limit` characters. The middle is removed, since names tend to differ at their ends."""
    text = printable(name)
    return text if len(text) <= limit else f"{text[: limit // 3]}…{text[limit // 3 - limit + 1 :]}"


def short_names(names: Iterable[object], limit: int = 24) -> list[str]:
    """Names that stand side by side. If any is too long, `trainer.max_steps=5` loses its group or its key."""
    texts = list(map(printable, names))
    for dropped in (r"(?<![^ ])(\w+\.)+(?=\w+=)", r"(?<![^ ])\w+="):
        shorter = [re.sub(dropped, "", text) for text in texts]
        if any(len(text) > limit for text in texts) and len(set(shorter)) == len(set(texts)):
            texts = shorter
    return [shorten(text, limit) for text in texts]


def wrapped_note(note: str) -> str:
    return textwrap.fill(shorten(note, 110), 56)
