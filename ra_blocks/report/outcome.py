"""A headline with its tables and warnings, as text and as HTML for a notebook."""

from collections.abc import Iterable, Sequence

from ra_blocks.core.text import html_paragraph, html_warning, printable
from ra_blocks.records.reading import Problem
from ra_blocks.report.tables import TextTable


def outcome_text(
    headline: str, sentences: Sequence[str], tables: Sequence[TextTable], warnings: Sequence[str]
) -> list[str]:
    """The paragraphs of the text."""
    paragraphs = [
        "\n".join([f"{headline}.", *sentences]),
        *(table.without_empty_columns().text() for table in tables if table.rows),
        "\n".join(f"Warning: {warning}" for warning in warnings),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def outcome_html(
    headline: str, sentences: Sequence[str], tables: Sequence[TextTable], warnings: Sequence[str]
) -> list[str]:
    """The pieces for `html_output`."""
    return [
        html_paragraph(f"{headline}.", bold=True),
        *([html_paragraph(" ".join(sentences))] if sentences else []),
        *(table.without_empty_columns().html() for table in tables if table.rows),
        *map(html_warning, warnings),
    ]


def problem_lines(problems: Iterable[Problem]) -> list[str]:
    """A sentence for each job or file that was left out."""
    lines = []
    for path, state, message in dict.fromkeys(problems):
        reason = message if str(path) in message else f"{path}: {message}"
        lines.append(printable(f"Left out, {state}: {reason}"))
    return lines
