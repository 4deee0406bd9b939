"""Pieces of HTML for a notebook's cell. All text is escaped, and the notebook's theme gives the colours."""

import html
from collections.abc import Callable, Iterable, Sequence

from ra_blocks.io.text import printable


def _element(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{html.escape(printable(text))}</{tag}>'


def html_paragraph(text: str, *, bold: bool = False) -> str:
    return _element("p", text, f"font-weight: {'bold' if bold else 'normal'}")


def html_warning(text: str) -> str:
    return _element("p", f"Warning: {text}", "border-left: 3px solid #d55e00; padding-left: 0.6em")


def html_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    is_numeric: Sequence[bool],
    caption: str = "",
    is_bold: Callable[[str], bool] = lambda _: False,
) -> str:
    """A table whose numeric columns are aligned to the right."""
    styles = ["text-align: right; white-space: nowrap" if n else "text-align: left" for n in is_numeric]

    def line(tag: str, cells: Sequence[str]) -> str:
        elements = (
            _element(tag, cell, style + "; font-weight: bold" * is_bold(cell))
            for cell, style in zip(cells, styles, strict=True)
        )
        return f"<tr>{''.join(elements)}</tr>"

    below = _element("caption", caption, "caption-side: bottom; text-align: left") if caption else ""
    body = "".join(line("td", row) for row in rows)
    return f"<table>{below}<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def html_output(pieces: Iterable[str]) -> str:
    """The pieces as one output. Its classes stop MathJax from typesetting a name that has dollar signs."""
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *pieces, "</div>"])
