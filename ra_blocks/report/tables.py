"""A table, and its text, HTML, CSV, Markdown and LaTeX forms. Names are escaped in each that has markup."""

import itertools
import math
import re
import statistics
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.files import PathLike
from ra_blocks.core.text import escape_markdown, html_output, html_table, printable, write_csv, write_text
from ra_blocks.evaluation.result import SUSPECT_MARK
from ra_blocks.report.wording import NORMS, formal_name

TABLE_FORMATS = ("csv", "md", "tex")
MEAN_AND_SD = ("mean", "sd")
"""The CSV's names for the two values of a cell from `mean_and_spread`."""
SPREAD_NOTE = "Mean ± standard deviation over seeds."
_FITS_A_COLUMN, _FITS_A_PAGE = 58, 128
"""The characters in a row that one column of a two-column paper has room for, and both together."""


class Number(str):
    """A cell's text, with the unrounded values that sorting and CSV use."""

    values: tuple[float | None, ...]

    def __new__(cls, text: str, *values: float | None) -> Self:
        cell = super().__new__(cls, text)
        cell.values = values
        return cell

    def marked(self, mark: str) -> "Number":
        return Number(self + mark, *self.values)


class Score(Number):
    """An accuracy in a paper's table. What follows the mean is set smaller, and the best mean is bold."""

    is_best = False

    @property
    def mean(self) -> str:
        return self.partition(" ")[0].rstrip(SUSPECT_MARK)

    @property
    def rest(self) -> str:
        return self.removeprefix(self.mean)


class Heading(str):
    """A column's heading, which LaTeX and the page set on several lines.

    Attributes:
        note: What sets the column apart, such as `100 images`. It stands last, and a CSV leaves it out.
    """

    lines: tuple[str, ...]
    note: str

    def __new__(cls, *lines: str, note: str = "") -> Self:
        heading = super().__new__(cls, " ".join(lines) + (f" ({note})" if note else ""))
        heading.lines, heading.note = lines, note
        return heading


def heading_lines(title: str) -> tuple[str, ...]:
    return title.lines if isinstance(title, Heading) else (title,)


def _note(title: str) -> str:
    return title.note if isinstance(title, Heading) else ""


def is_best(cell: str) -> bool:
    return isinstance(cell, Score) and cell.is_best


MISSING = Number("–", None)


def number(value: float | None, form: str = ",.0f") -> Number:
    """A cell with one value, which is a count unless `form` says otherwise."""
    return MISSING if value is None else Number(format(value, form), value)


def signed(fraction: float) -> str:
    """A difference in points, with its sign. One that rounds to zero is `+0.00`."""
    return f"{100 * fraction:+z.2f}".replace("-", "−")


def mean_and_spread(values: Sequence[float], scale: float = 100) -> Number:
    """A cell with the mean times `scale`, and the standard deviation if there are two or more values."""
    if not values:
        return MISSING
    mean = scale * statistics.fmean(values)
    if len(values) == 1:
        return Number(f"{mean:.2f}", mean, None)
    spread = scale * statistics.stdev(values)
    return Number(f"{mean:.2f} ± {spread:.2f}", mean, spread)


@dataclass(frozen=True, repr=False)
class TextTable:
    """A table whose cells are text, or `Number`s that also keep their values.

    Attributes:
        name: The stem of its files.
        parts: For each column whose cells hold several values, their names. The CSV has a column for each.
        csv_only: For each row, further columns that only the CSV has.
        group_starts: The indices of the rows that begin a further group. LaTeX and the page rule them off.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    parts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    csv_only: Sequence[Mapping[str, object]] = ()
    group_starts: Sequence[int] = ()

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return html_output([self.html()])

    def save(self, path: PathLike) -> None:
        """Write it to `path`, whose suffix decides the format: `.tex`, `.md` or `.csv`."""
        kind = check_choice("table format", Path(path).suffix.lstrip(".").lower(), TABLE_FORMATS)
        if kind == "csv":
            write_csv(path, self.for_csv())
        else:
            write_text(path, self.latex() if kind == "tex" else self.markdown())

    @property
    def bold_caption(self) -> str:
        """The caption for the forms that have bold type."""
        if not any(is_best(cell) for row in self.rows for cell in row):
            return self.caption
        where = " within each group" if self.group_starts else ""
        return f"{self.caption} The best of each column{where} is bold."

    def for_csv(self) -> list[list[object]]:
        titles = [" ".join(heading_lines(title)) for title in self.header]
        names = [[f"{title} {part}" for part in self.parts.get(title, ())] or [title] for title in titles]
        further = list(dict.fromkeys(name for extra in self.csv_only for name in extra))
        lines: list[list[object]] = [[*(name for group in names for name in group), *further]]
        for row, extra in zip(self.rows, self.csv_only or [{}] * len(self.rows), strict=True):
            line: list[object] = []
            for cell, group in zip(row, names, strict=True):
                values = cell.values if isinstance(cell, Number) else (str(cell),)
                line += [values[part] if part < len(values) else None for part in range(len(group))]
            lines.append([*line, *map(extra.get, further)])
        return lines

    @property
    def is_numeric(self) -> list[bool]:
        return [all(isinstance(row[i], Number) for row in self.rows) for i in range(len(self.header))]

    def without_empty_columns(self) -> Self:
        kept = [i for i in range(len(self.header)) if any(row[i] != MISSING for row in self.rows)]
        header, *rows = ([row[i] for i in kept] for row in (self.header, *self.rows))
        return replace(self, header=header, rows=rows)

    def text(self) -> str:
        """Aligned columns, with the caption below."""
        rows = [list(map(printable, row)) for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'>' if n else '<'}{width}" for n, width in zip(self.is_numeric, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
        return "\n".join([*lines, self.caption])

    def html(self) -> str:
        return html_table(self.header, self.rows, self.is_numeric, self.bold_caption, is_best)

    def markdown(self) -> str:
        def shown(cell: str) -> str:
            if isinstance(cell, Score) and cell.is_best:
                return f"**{cell.mean}**{cell.rest}"
            return escape_markdown(cell)

        rule = ["--:" if numeric else "---" for numeric in self.is_numeric]
        header, *rows = (list(map(shown, row)) for row in (self.header, *self.rows))
        lines = "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))
        return f"{lines}\n{escape_markdown(self.bold_caption)}\n"

    def latex(self) -> str:
        """The table as a LaTeX float. Columns that a page has no room for continue in a block below."""
        first, *widths = (
            max(map(_width, column)) + 2 for column in zip(self.header, *self.rows, strict=True)
        )
        count = math.ceil(sum(widths) / max(_FITS_A_PAGE - first, _FITS_A_COLUMN))
        blocks: dict[int, list[int]] = {}
        for index, (end, width) in enumerate(zip(itertools.accumulate(widths), widths, strict=True), 1):
            blocks.setdefault(int((end - width / 2) * count / sum(widths)), [0]).append(index)
        return _LATEX_FLOAT % {
            "kind": "table*" if first + sum(widths) > _FITS_A_COLUMN else "table",
            "caption": _latex_with_norms(self.bold_caption),
            "blocks": " \\\\\n\\addlinespace\n".join(map(self._tabular, blocks.values())),
        }

    def _tabular(self, kept: Sequence[int]) -> str:
        """These columns. One of `Score`s is split in two, so that the means line up."""
        titles, aligns, *cells = (
            [row[i] for i in kept] for row in (self.header, ["lr"[n] for n in self.is_numeric], *self.rows)
        )
        is_split = [any(isinstance(row[i], Score) for row in self.rows) for i in kept]
        columns = "".join("r@{}l" if split else align for split, align in zip(is_split, aligns, strict=True))
        header = [list(map(_latex_heading, titles, is_split))]
        if any(notes := list(map(_note, titles))):
            header.append(list(map(_latex_note, notes, is_split)))
        rows = [" & ".join(map(_latex_cell, row, is_split)) + r" \\" for row in cells]
        for index in self.group_starts:
            rows[index] = f"\\midrule\n{rows[index]}"
        lines = [
            r"\toprule",
            *(" & ".join(row) + r" \\" for row in header),
            r"\midrule",
            *rows,
            r"\bottomrule",
        ]
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *lines, r"\end{tabular}"])


_LATEX_FLOAT = r"""%% Needs \usepackage{booktabs}. With \usepackage{graphicx}, it shrinks if it is too wide.
\begin{%(kind)s}
\centering\footnotesize\setlength{\tabcolsep}{4pt}
\caption{%(caption)s}\smallskip
\sbox0{\begin{tabular}{@{}l@{}}
%(blocks)s
\end{tabular}}
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\usebox0
\end{%(kind)s}
"""
_SMALL_GREEK = "αβγδεζηθικλμνξπρστυφχψω"
_CAPITAL_GREEK = "ΓΔΘΛΞΠΣΥΦΨΩ"


def _greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return name.capitalize() if letter.isupper() else name


_SYMBOLS = {"±": "pm", "×": "times", "∞": "infty", "ℓ": "ell", "≤": "leq", "≥": "geq", "≈": "approx"}  # noqa: RUF001
_NORMS = {"Linf": r"$\ell_\infty$", "L2": r"$\ell_2$", "L1": r"$\ell_1$"}
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*`'-"},  # After a row's end or in pairs, these are commands too.
    **{letter: f"$\\{_greek_name(letter)}$" for letter in _SMALL_GREEK + _CAPITAL_GREEK},
    **{symbol: f"$\\{name}$" for symbol, name in _SYMBOLS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "–": "--",
    "“": "``",
    "”": "''",
    "†": r"$^\dagger$",
}


def _escape_latex(text: str) -> str:
    return "".join(_ESCAPES.get(char, char) for char in printable(text))


def _latex_with_norms(text: str) -> str:
    """Escape `text`, and set its threat models as mathematics: `Linf 8/255`, and those of `wording`."""
    for norm, symbol in NORMS.items():
        text = text.replace(f"{symbol}, ε = ", f"{norm}, ε = ")
    text = _escape_latex(text).replace(r"$\epsilon$ = ", r"$\epsilon=$~")
    return re.sub(r"\b(Linf|L2|L1)(?= (eps )?\d|, \$\\epsilon)", lambda norm: _NORMS[norm[0]], text)


def _width(cell: str) -> int:
    """The characters in the cell's longest line."""
    return max(map(len, (*map(formal_name, heading_lines(cell)), _note(cell))))


def _spanning(text: str, is_split: bool) -> str:
    return rf"\multicolumn{{2}}{{c}}{{{text}}}" if is_split else text


def _latex_heading(title: str, is_split: bool) -> str:
    lines = heading_lines(title)
    text = r"\\".join(_latex_with_norms(formal_name(line)) for line in lines)
    if len(lines) > 1:
        text = r"\begin{tabular}[b]{@{}c@{}}" + text + r"\end{tabular}"
    return _spanning(text, is_split)


def _latex_note(note: str, is_split: bool) -> str:
    return _spanning(rf"\scriptsize ({_escape_latex(note)})" if note else "", is_split)


def _latex_cell(cell: str, is_split: bool) -> str:
    if not isinstance(cell, Score):
        return f"{_escape_latex(cell)} &" if is_split else _escape_latex(cell)
    rest = _escape_latex(cell.rest.replace("± ", "±")).replace(" ", r"\,")
    mean = rf"\textbf{{{cell.mean}}}" if cell.is_best else cell.mean
    return rf"{mean} & {{\scriptsize {rest}}}"
