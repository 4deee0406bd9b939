"""A report as a folder with one page, and its table for a paper and its figures on their own."""

import base64
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from ra_blocks.core.arguments import check_bool, some_of
from ra_blocks.core.errors import ForbiddenFileError, InputError, file_errors
from ra_blocks.core.files import PathLike
from ra_blocks.core.text import html_output, html_paragraph, printable, read_text, write_text
from ra_blocks.records.reading import Problem
from ra_blocks.report.comparison import outcome_html, problem_lines
from ra_blocks.report.images import gradient_figures
from ra_blocks.report.names import arranged
from ra_blocks.report.paper import protocols_table
from ra_blocks.report.plots import Plot
from ra_blocks.report.results import Given, Networks, Results, read_results
from ra_blocks.report.study import Study, studies_of
from ra_blocks.report.tables import TABLE_FORMATS, Number, Score, TextTable

if TYPE_CHECKING:
    from ra_blocks.report.sections import Section

logger = logging.getLogger("ra_blocks")

_Content = TypeVar("_Content", TextTable, Plot)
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
            `state`: `"failed"`, `"unfinished"`, `"not started"`, `"damaged"` or `"not comparable"`.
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


def _sections(
    results: Results, studies: Sequence[Study], networks: Networks, gradients: bool
) -> list["Section"]:
    from ra_blocks.report.sections import build_sections  # The searches would slow `import ra_blocks`.

    requested = {}
    if check_bool("gradients", gradients):
        requested = {study: gradient_figures(study, networks) for study in studies}
        if not any(requested.values()):
            reason = next(iter(networks.failures), "No evaluation has saved its clean images.")
            raise InputError(
                f"There are no gradients to draw. {reason} Run `ra eval checkpoint=RUN "
                "save_adversarial=true` and report that run, or call ra_blocks.plot_gradients."
            )
    return build_sections(results, studies, requested)


def _log_gaps(results: Results, networks: Networks) -> None:
    """Warn of what was left out, for a caller that gets no page."""
    for line in (*problem_lines(results.records.problems), *networks.failures):
        logger.warning("%s", line)


def _by_stem(contents: Iterable[tuple[_Content, str]]) -> dict[str, _Content]:
    """Each table or figure under its name. If that is taken, its section's slug is added, or a number."""
    found, first_slugs = dict[str, _Content](), dict[str, str]()
    for content, slug in contents:
        name = Path(content.name).name
        longer = f"{name}-{slug}" if slug and slug != first_slugs.setdefault(name, slug) else name
        stems = itertools.chain([name, longer], (f"{longer}-{number}" for number in itertools.count(2)))
        found[next(stem for stem in stems if stem not in found)] = content
    return found


def _figures_of(sections: Sequence["Section"]) -> dict[str, Plot]:
    return _by_stem((plot, section.slug) for section in sections for plot in section.pictures)


def _stems(sections: Sequence["Section"], others: Sequence[TextTable]) -> dict[str, TextTable | Plot]:
    """Each table and figure under the path of its files without their suffix, such as `figures/sweep`."""
    tables = [(table, "") for table in others] + [(t, each.slug) for each in sections for t in each.tables]
    return {
        **{f"tables/{stem}": table for stem, table in _by_stem(tables).items()},
        **{f"figures/{stem}": plot for stem, plot in _figures_of(sections).items()},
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
            column of `tables/paper`, a data set, or the source of a transfer attack.
        settings: The settings to show, in order. An entry can also be a shared part or a folder.
        columns: The columns of `tables/paper`, in order.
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
        Accuracy on 8 images under PGD-20 (...).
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
    results, networks = arranged(read_results(paths), baseline, names, settings), Networks(device)
    folder = _report_folder(results.only_path, output_dir)
    studies = studies_of(networks.timed(results, latency))
    table = protocols_table(results, studies, columns, within)
    sections = _sections(results, studies, networks, gradients)
    if first_study := next((section for section in sections if section.protocol), None):
        first_study.warnings += networks.failures
    problems = results.records.problems
    left_out = TextTable(
        "left-out",
        "These jobs and records are left out of every table and figure.",
        ["job or record", "state", "why"],
        [list(map(printable, problem)) for problem in dict.fromkeys(problems)],
    )
    stems = _stems(sections, [each for each in (table, left_out) if each and each.rows])
    _write_files(folder, stems)
    report = Report(folder / _PAGE, sections, problems, table)
    write_text(report.page, _page(printable(some_of(results.titles)), report, left_out, stems))
    return report


def paper_table(
    paths: Given,
    *,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    settings: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    within: str | Sequence[str] | None = None,
    latency: int | None = None,
    device: str | torch.device = "cpu",
) -> TextTable:
    """One table for a paper, with a row for each setting and a column for each attack, norm and budget.

    The best mean of each column is bold, and each cell has its gain over the baseline. The caption states
    the data set, the attacks, the training and the seeds. A column with other images or seeds has them in its
    heading. It is the `tables/paper` of a report, and nothing is written.

    Args:
        paths: Results, runs or sweeps, or a mapping from names to them, as for `write_report`. A run's
            folder brings the later evaluations of its best checkpoint.
        baseline: The setting that gains are measured from. By default it is the first.
        names: New names for settings, as for `write_report`, and for columns.
        settings: The rows to show, in order.
        columns: The columns to show, in order, such as `["Clean", "AutoAttack Linf 8/255"]`.
        within: A swept key, or a list of them. The rows are grouped by its value, and each group has its own
            baseline and its own bold figures. By default, a sweep over both networks and methods is grouped
            by `method`, and one over networks and data sets by `data`. Pass `[]` for no groups.
        latency: A batch size. Each run's network is opened and timed with it, for a further column.
        device: Where to time the networks.

    Returns:
        A table with `latex()`, `markdown()` and `save(path)`, where the path ends in `.tex`, `.md` or `.csv`.
        It can be printed, and a notebook shows it.

    Raises:
        InputError: If there is no result, or a name matches nothing. The message lists the names there are.

    Examples:
        >>> import torch
        >>> from ra_blocks import evaluate, paper_table
        >>> images, labels = torch.rand(16, 1, 8, 8), torch.arange(16) % 2
        >>> def results():
        ...     model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        ...     threats = [{"norm": "Linf", "eps": "2/255"}, {"norm": "L2", "eps": 0.1}]
        ...     return [evaluate(model, images, labels, suite="pgd", **threat) for threat in threats]
        >>> table = paper_table({"theirs": results(), "ours": results()})
        >>> table.header
        ['Setting', 'Clean', 'PGD-20 Linf 2/255', 'PGD-20 L2 0.1']
        >>> table.save("table.tex")
    """
    results, networks = arranged(read_results(paths), baseline, names, settings), Networks(device)
    studies = studies_of(networks.timed(results, latency))
    table = protocols_table(results, studies, columns, within)
    _log_gaps(results, networks)
    if table is None:
        raise InputError("There is no finished run or evaluation to make a table of. Name one in paths.")
    return table


def report_figures(
    paths: Given,
    *,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    settings: Sequence[str] | None = None,
    latency: int | None = None,
    gradients: bool = False,
    device: str | torch.device = "cpu",
) -> dict[str, Plot]:
    """A report's figures, for every protocol, to save one by one or to draw on axes of your own.

    Args:
        paths: Results, runs, sweeps or searches, as for `write_report`.
        baseline: The setting that differences are measured from.
        names: New names for settings, lines and swept keys, as for `write_report`.
        settings: The settings to show, in order.
        latency: A batch size. Each run's network is opened and timed with it, for the figure `latency`.
        gradients: Open the runs' networks, for the figures `gradients` and `loss-surface`.
        device: Where those networks run.

    Returns:
        Each `Plot` under the name of its files, such as `sweep` or `clean-and-robust`. The same figure for a
        further protocol ends in its attack and budget, as in `sweep-pgd-20-l2-0.5`. A figure with
        nothing to show is absent.

    Examples:
        >>> import torch
        >>> from matplotlib.figure import Figure
        >>> from ra_blocks import evaluate, report_figures
        >>> images, labels = torch.rand(16, 1, 8, 8), torch.arange(16) % 2
        >>> def result():
        ...     model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        ...     return evaluate(model, images, labels, eps=0.01, suite="pgd")
        >>> plot = report_figures({"theirs": result(), "ours": result()})["differences"]
        >>> (axes,) = plot.draw(Figure().subplots())
        >>> [row["setting"] for row in plot.data]
        ['ours']
    """
    results, networks = arranged(read_results(paths), baseline, names, settings), Networks(device)
    studies = studies_of(networks.timed(results, latency))
    protocols_table(results, studies)  # This refuses a misspelt entry of names.
    figures = _figures_of(_sections(results, studies, networks, gradients))
    _log_gaps(results, networks)
    return figures
