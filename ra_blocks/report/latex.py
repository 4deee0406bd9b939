"""Text and tables as LaTeX that pdflatex compiles with booktabs alone."""

import re
import unicodedata
from collections.abc import Sequence

from ra_blocks.core.text import printable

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
    "†": r"$^\dagger$",
}


def escape_latex(text: str) -> str:
    return "".join(_ESCAPES.get(char, char) for char in printable(text))


def latex_with_norms(text: str) -> str:
    """Escape `text`. A norm that has its budget after it, as in `Linf 8/255`, is written as papers do."""
    return re.sub(r"\b(Linf|L2|L1)(?= (eps )?\d)", lambda norm: _NORMS[norm[0]], escape_latex(text))


def latex_table(
    caption: str,
    columns: str,
    header: Sequence[Sequence[str]],
    body: Sequence[Sequence[str]],
    group_starts: Sequence[int],
    *,
    is_wide: bool,
) -> str:
    """A table as a LaTeX float.

    Args:
        caption: Plain text, which is escaped here.
        columns: The column specification of `tabular`.
        header, body: The rows above and below the middle rule, with each cell in LaTeX already.
        group_starts: The indices of the rows that get a rule above them.
        is_wide: Span both columns of a two-column paper.
    """
    headings, rows = ([" & ".join(cells) + r" \\" for cells in lines] for lines in (header, body))
    for index in group_starts:
        rows[index] = f"\\midrule\n{rows[index]}"
    kind = "table*" if is_wide else "table"
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, it shrinks if it is too wide.",
            rf"\begin{{{kind}}}",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{latex_with_norms(caption)}}}\smallskip",
            rf"\sbox0{{\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            *headings,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
            r"\usebox0",
            f"\\end{{{kind}}}\n",
        ]
    )
