"""A report's folder: the page, and each table and figure as files."""

import base64
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from ra_blocks.arguments import some_of, suggestion
from ra_blocks.errors import ForbiddenFileError, InputError, file_errors
from ra_blocks.io.files import PathLike, atomic_write
from ra_blocks.io.html_text import html_output, html_paragraph
from ra_blocks.io.text import printable, read_text, write_csv, write_text
from ra_blocks.records.reading import Problem
from ra_blocks.report.arranging import Arrangement, known_names
from ra_blocks.report.outcome import MAIN_TABLES, outcome_html, problem_lines
from ra_blocks.report.sources import Given, read_sources
from ra_blocks.report.study_tables import problems_table
from ra_blocks.report.tables import Number, TextTable

if TYPE_CHECKING:
    from ra_blocks.report.sections import Section

_PAGE = "index.html"
_MANIFEST = ".report-files"
"""Lists the tables and figures that a report wrote, so that the next one removes only those."""


@dataclass(frozen=True)
class Report:
    """What `write_report` wrote, and what it had to leave out.

    A notebook shows its headlines, main tables and warnings.

    Attributes:
        page: The path of `index.html`. The folders `tables` and `figures` are beside it.
        sections: The parts of the page. Their form is not public, and may change.
        problems: One entry for each job or file that was left out, with its `path`, a `message`, and a
            `state`: `"failed"`, `"unfinished"`, `"not started"` or `"damaged"`.

    Examples:
        >>> from pathlib import Path
        >>> from ra_blocks.report import write_report
        >>> _ = Path("cut.json").write_text('{"format_version": 1, "suite": "pg')
        >>> report = write_report("cut.json", "report")
        >>> report.page.as_posix(), [(problem.path.name, problem.state) for problem in report.problems]
        ('report/index.html', [('cut.json', 'damaged')])
    """

    page: Path
    sections: Sequence["Section"] = field(repr=False)
    problems: Sequence[Problem]

    def _repr_html_(self) -> str:
        pieces = []
        for section in self.sections:
            tables = [table for table in section.tables if table.name in MAIN_TABLES]
            pieces += outcome_html(
                section.headline or section.title, section.sentences, tables, section.warnings
            )
        closing = [*problem_lines(self.problems), f"The whole report, with its figures, is {self.page}."]
        return html_output([*pieces, *map(html_paragraph, closing)])


def _page(title: str, sections: Sequence["Section"], left_out: TextTable) -> str:
    import jinja2

    files = resources.files("ra_blocks.report")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.tests["figure"] = lambda cell: isinstance(cell, Number)
    style, script, template = (
        (files / f"page.{end}").read_text("utf-8") for end in ("css", "js", "html.jinja")
    )
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(row[1] for row in left_out.rows).items()
    )
    return environment.from_string(template).render(
        title=title, sections=sections, left_out=left_out, states=states, style=style, script=script
    )


@file_errors()
def _write_files(folder: Path, sections: Sequence["Section"], left_out: TextTable) -> None:
    """Write the tables and figures. An earlier report's are removed, so that no stale one remains."""
    numbers = Counter[str]()

    def stem(name: str) -> str:
        numbers[name] += 1
        return name if numbers[name] == 1 else f"{name}-{numbers[name]}"

    tables = [table for section in sections for table in section.tables] + (
        [left_out] if left_out.rows else []
    )
    named_tables = {stem(f"tables/{table.name}"): table for table in tables}
    pictures = {stem(f"figures/{Path(p.name).name}"): p for section in sections for p in section.pictures}
    names = [f"{name}.{end}" for name in named_tables for end in ("csv", "md", "tex")]
    names += [f"{name}.{end}" for name in pictures for end in ("png", "pdf")]
    earlier = set(read_text(folder / _MANIFEST).splitlines()) if (folder / _MANIFEST).is_file() else set()
    for path in (*folder.glob("tables/*"), *folder.glob("figures/*")):
        if path.relative_to(folder).as_posix() in earlier:
            path.unlink()
    write_text(folder / _MANIFEST, "\n".join(names))
    for name, table in named_tables.items():
        write_csv(folder / f"{name}.csv", table.for_csv())
        write_text(folder / f"{name}.md", table.markdown())
        write_text(folder / f"{name}.tex", table.latex())
    for name, picture in pictures.items():
        for end in ("png", "pdf"):
            with atomic_write(folder / f"{name}.{end}") as file:
                file.write(getattr(picture, end))


@file_errors()
def _report_folder(only_path: Path | None, output_dir: PathLike | None) -> Path:
    """The folder to write to. It is checked first, since drawing the figures takes a while."""
    usual = only_path / "report" if only_path and only_path.is_dir() else "runs/report"
    folder = Path(output_dir or usual).expanduser()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, and a report needs a folder. Choose another output_dir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ForbiddenFileError(f"You may not write to {existing}. Choose another output_dir.")
    is_ours = (folder / _MANIFEST).exists()
    if not is_ours and any((folder / name).exists() for name in (_PAGE, "tables", "figures")):
        raise InputError(f"{folder} has an {_PAGE}, tables or figures of its own. Choose another output_dir.")
    return folder


def write_report(
    paths: Given,
    output_dir: PathLike | None = None,
    *,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    settings: Sequence[str] | None = None,
) -> Report:
    """Compare results, runs, evaluations and searches in tables, figures and one page, as `ra report` does.

    Runs that differ only in their seed form one setting. Results share a table only if they have the same
    suite, budget and images. Failed, unfinished and damaged records are listed, and the rest are reported.

    Args:
        paths: A `Result` or a path, or a list of them. A path is a run, a sweep, a search, NARes's table,
            a file that `Result.save` wrote, or a folder with any of those but the table. Each result that
            belongs to no given run is a setting of its own. To name the settings and pool their seeds, pass
            a mapping from each name to its results, as for `compare`.
        output_dir: Where to write `index.html`, `tables/` (CSV, Markdown and LaTeX) and `figures/` (PDF
            and PNG). By default it is `report` within a single given folder, and otherwise `runs/report`.
            An earlier report there is replaced.
        baseline: The name of the setting that the others are compared with. By default it is the setting
            named `baseline`, or else the first.
        names: New names, each under the present one. That can be a setting's name, a part that several names
            share such as `TRADES`, a sweep's folder, or a swept key such as `method.beta`.
        settings: The settings to show, in order. An entry can also be a shared part or a folder.

    Returns:
        A `Report`, with the path of the page and the records that were left out.

    Raises:
        InputError: If a path is missing, there is nothing to report, `baseline` names no setting, or
            `output_dir` cannot be used.

    Examples:
        >>> import torch
        >>> from ra_blocks import evaluate
        >>> from ra_blocks.report import write_report
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        >>> images, labels = torch.rand(8, 1, 8, 8), torch.arange(8) % 2
        >>> evaluate(model, images, labels, eps=0.01, suite="pgd", checks="none").save("linear.json")
        >>> report = write_report("linear.json", "report")
        >>> print((report.page.parent / "tables/results.md").read_text("utf-8"))
        | setting | pgd-20 % | clean % | worst class % | seeds | parameters | MACs | WD ratio | training s |
        ...
        | linear | ... | ... | 1 | – | – | – | – |
        <BLANKLINE>
        Accuracy under pgd-20, Linf eps 0.01, 8 given images.
        <BLANKLINE>
        >>> other = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        >>> result = evaluate(other, images, labels, eps=0.01, suite="pgd", checks="none")
        >>> report = write_report({"saved": "linear.json", "in memory": result}, "report")
        >>> print((report.page.parent / "tables/differences.md").read_text("utf-8"))
        | setting | difference | 95% interval | verdict |
        ...
        | in memory | ... | training noise unknown |
        ...
    """
    from ra_blocks.report.sections import build_sections  # With the searches, it would slow every import.

    sources = read_sources(paths, Arrangement.parse(baseline, names, settings))
    for name in sources.other_names:
        raise InputError(
            f"names has {name!r}, which names nothing. {suggestion(name, known_names(sources.studies))}"
        )
    records = sources.records
    folder = _report_folder(sources.only_path, output_dir)
    sections = build_sections(records, sources.table_files, sources.studies)
    left_out = problems_table(list(dict.fromkeys(records.problems)))
    _write_files(folder, sections, left_out)
    write_text(
        folder / _PAGE,
        _page(printable(some_of(sources.names)), sections, left_out),
    )
    return Report(folder / _PAGE, sections, records.problems)
