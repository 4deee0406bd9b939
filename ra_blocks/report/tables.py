"""A table, and its text, HTML, CSV, Markdown and LaTeX forms. Names are escaped in each that has markup."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ra_blocks.io.html_text import html_table
from ra_blocks.io.text import escape_markdown, printable

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*`'-"},  # After a row's end or in pairs, these are commands too.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "†": r"\dag{}",
}


class Number(str):
    """A cell's text, with the unrounded values that sorting and CSV use."""

    values: tuple[float | None, ...]

    def __new__(cls, text: str, *values: float | None) -> Self:
        cell = super().__new__(cls, text)
        cell.values = values
        return cell

    def marked(self, mark: str) -> "Number":
        return Number(self + mark, *self.values)


MISSING = Number("–", None)


def count(value: float | None) -> Number:
    return MISSING if value is None else Number(f"{value:,.0f}", value)


def signed(fraction: float) -> str:
    return f"{100 * fraction:+.2f}".replace("-", "−")


def mean_and_spread(values: Sequence[float], scale: float = 100) -> Number:
    """A cell with the mean times `scale`, and the standard deviation if there are two or more values."""
    if not values:
        return MISSING
    mean = scale * statistics.fmean(values)
    if len(values) == 1:
        return Number(f"{mean:.2f}", mean, None)
    spread = scale * statistics.stdev(values)
    return Number(f"{mean:.2f} ± {spread:.2f}", mean, spread)


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text, or `Number`s that also keep their values.

    Attributes:
        name: The stem of its files.
        parts: For each column whose cells hold several values, their names. The CSV has a column for each.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    parts: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def for_csv(self) -> list[list[object]]:
        names = [
            [f"{title} {part}" for part in self.parts.get(title, ())] or [title] for title in self.header
        ]
        lines: list[list[object]] = [[name for group in names for name in group]]
        for row in self.rows:
            cells = [(*cell.values, None) if isinstance(cell, Number) else (cell, None) for cell in row]
            lines.append(
                [v for values, group in zip(cells, names, strict=True) for v in values[: len(group)]]
            )
        return lines

    @property
    def is_numeric(self) -> list[bool]:
        return [all(isinstance(row[i], Number) for row in self.rows) for i in range(len(self.header))]

    def without_empty_columns(self) -> Self:
        kept = [i for i in range(len(self.header)) if any(row[i] is not MISSING for row in self.rows)]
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
        return html_table(self.header, self.rows, self.is_numeric, self.caption)

    def markdown(self) -> str:
        rule = ["--:" if numeric else "---" for numeric in self.is_numeric]
        header, *rows = (list(map(escape_markdown, row)) for row in (self.header, *self.rows))
        lines = [header, rule, *rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escape_markdown(self.caption)}\n"

    def latex(self) -> str:
        def escaped(text: str) -> str:
            return "".join(_LATEX.get(char, char) for char in printable(text))

        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(escaped, cells)) + r" \\"

        columns = "".join("r" if numeric else "l" for numeric in self.is_numeric)
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs}.",
                r"\begin{table}",
                r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
                rf"\caption{{{escaped(self.caption)}}}",
                rf"\begin{{tabular}}{{{columns}}}",
                r"\toprule",
                line(self.header),
                r"\midrule",
                *map(line, self.rows),
                r"\bottomrule",
                r"\end{tabular}",
                "\\end{table}\n",
            ]
        )
