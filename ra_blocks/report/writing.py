"""A report's folder: the page, and each table and figure as files."""

import base64
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import ForbiddenFileError, InputError, file_errors
from ra_blocks.core.files import PathLike
from ra_blocks.core.text import html_output, html_paragraph, printable, read_text, write_text
from ra_blocks.records.reading import Problem
from ra_blocks.report.arranging import Arrangement
from ra_blocks.report.canvas import Plot
from ra_blocks.report.contents import Contents, figures_of, file_stems
from ra_blocks.report.outcome import outcome_html, problem_lines
from ra_blocks.report.sources import Given, read_sources
from ra_blocks.report.study_tables import problems_table
from ra_blocks.report.tables import TABLE_FORMATS, Number, Score, TextTable

if TYPE_CHECKING:
    from ra_blocks.report.sections import Section

_NAME_PIECE = re.compile(r"[^_./=,]*[_./=,]+(?:\d[\d.]*,?)?|[^_./=,]+")
"""A long name may break after any of these, which keeps its words and numbers whole."""
_FIGURE_FORMATS = ("png", "pdf", "csv")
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
        table: The table with a column for each protocol, as `paper_table` returns it. It is `None` if there
            were only searches.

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
    table: TextTable | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """A copy has no figures, since the functions that draw them cannot be pickled."""
        return vars(self) | {"sections": [replace(section, pictures=[]) for section in self.sections]}

    def _repr_html_(self) -> str:
        pieces = []
        for section in self.sections:
            headline = section.headline or section.title
            pieces += outcome_html(headline, section.sentences, section.main_tables, section.warnings)
        if table := overview(self):
            pieces.append(table.html())
        closing = [*problem_lines(self.problems), f"The whole report, with its figures, is {self.page}."]
        return html_output([*pieces, *map(html_paragraph, closing)])


def overview(report: Report) -> TextTable | None:
    """The table for a paper, if it says more than the sections' own: it has several attacks, or groups."""
    table = report.table
    if table is None:
        return None
    robust_columns = table.parts.keys() - {"Clean"}
    return table if len(robust_columns) > 1 or table.group_starts else None


def _stems(sections: Sequence["Section"], others: Sequence[TextTable]) -> dict[str, TextTable | Plot]:
    """Each table and figure under the path of its files without their suffix, such as `figures/sweep-2`."""
    tables = [*others, *(table for section in sections for table in section.tables)]
    stems = file_stems(table.name for table in tables)
    return {
        **{f"tables/{stem}": table for stem, table in zip(stems, tables, strict=True)},
        **{f"figures/{stem}": plot for stem, plot in figures_of(sections).items()},
    }


def _page(title: str, report: Report, left_out: TextTable, stems: Mapping[str, TextTable | Plot]) -> str:
    import jinja2

    files = resources.files("ra_blocks.report")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.tests["numeric"] = lambda cell: isinstance(cell, Number)
    environment.tests["score"] = lambda cell: isinstance(cell, Score)
    environment.filters["pieces"] = _NAME_PIECE.findall
    stem_of = {id(content): stem for stem, content in stems.items()}
    environment.filters["stem"] = lambda content: stem_of[id(content)]
    style, script, template = (
        (files / f"page.{end}").read_text("utf-8") for end in ("css", "js", "html.jinja")
    )
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(row[1] for row in left_out.rows).items()
    )
    return environment.from_string(template).render(
        title=title,
        sections=report.sections,
        overview=overview(report),
        left_out=left_out,
        states=states,
        style=style,
        script=script,
    )


@file_errors()
def _write_files(folder: Path, stems: Mapping[str, TextTable | Plot]) -> None:
    """Write the tables and figures. An earlier report's are removed, so that no stale one remains."""
    files = {
        f"{stem}.{end}": content
        for stem, content in stems.items()
        for end in (_FIGURE_FORMATS if isinstance(content, Plot) else TABLE_FORMATS)
    }
    earlier = set(read_text(folder / _MANIFEST).splitlines()) if (folder / _MANIFEST).is_file() else set()
    for path in (*folder.glob("tables/*"), *folder.glob("figures/*")):
        if path.relative_to(folder).as_posix() in earlier:
            path.unlink()
    write_text(folder / _MANIFEST, "\n".join(files))
    for name, content in files.items():
        content.save(folder / name)


@file_errors()
def _report_folder(only_path: Path | None, output_dir: PathLike | None) -> Path:
    """The folder to write to. It is checked first, since drawing the figures takes a while."""
    usual = only_path / "report" if only_path and only_path.is_dir() else Path("runs/report")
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
    columns: Sequence[str] | None = None,
    within: str | Sequence[str] | None = None,
    latency: int | None = None,
    gradients: bool = False,
    device: str | torch.device = "cpu",
) -> Report:
    """Compare results, runs, evaluations and searches in tables, figures and one page, as `ra report` does.

    Runs that differ only in their seed form one setting. Results share a column only if they have the same
    suite, budget and images. Failed, unfinished and damaged records are listed, and the rest are reported.

    Args:
        paths: A `Result` or a path, or a list of them. A path is a run, a sweep, a search, a file that
            `Result.save` wrote, or a folder that holds any of those. It can also be NARes's table. Each
            result that belongs to no given run is a setting of its own. To name the settings and pool their
            seeds, pass a mapping from each name to its results, as for `compare`.
        output_dir: Where to write `index.html`, `tables/` (CSV, Markdown and LaTeX) and `figures/` (PDF,
            PNG and CSV). By default it is `report` within a single given folder, and otherwise
            `runs/report`. An earlier report there is replaced.
        baseline: The name of the setting that the others are compared with. By default it is the setting
            named `baseline`, or else the first.
        names: A mapping from present names to new ones. A present name is that of a setting, a part that
            several names share such as `TRADES`, a sweep's folder, a swept key such as `method.beta`, a
            column of `tables/paper`, or the source of a transfer attack.
        settings: The settings to show, in order. An entry can also be a shared part or a folder.
        columns: The columns of `tables/paper`, in order. Their protocols always get figures.
        within: The swept keys that the rows of `tables/paper` are grouped by, as for `paper_table`.
        latency: A batch size. Each run's network is opened and timed with it, and the tables get a column.
        gradients: Open the runs' networks, and draw their input gradients and loss surfaces. It needs an
            evaluation that saved its adversarial images.
        device: Where those networks run.

    Returns:
        A `Report`, with the path of the page and the records that were left out.

    Raises:
        InputError: If a path is missing, there is nothing to report, a name matches nothing, or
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
    sources = read_sources(paths, Arrangement.parse(baseline, names, settings))
    folder = _report_folder(sources.only_path, output_dir)
    contents = Contents(sources, latency, device)
    table, sections = contents.table(columns, within), contents.sections(gradients, columns)
    if first_study := next((section for section in sections if section.protocol), None):
        first_study.warnings += contents.networks.failures
    left_out = problems_table(list(dict.fromkeys(sources.records.problems)))
    stems = _stems(sections, [each for each in (table, left_out) if each and each.rows])
    _write_files(folder, stems)
    report = Report(folder / _PAGE, sections, sources.records.problems, table)
    write_text(report.page, _page(printable(some_of(sources.names)), report, left_out, stems))
    return report
