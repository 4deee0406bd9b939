"""What a report holds, before any of it is written: its paper table, its sections and its figures."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ra_blocks.core.arguments import check_bool
from ra_blocks.core.errors import InputError
from ra_blocks.report.arranging import Arrangement, check_names
from ra_blocks.report.canvas import Plot
from ra_blocks.report.networks import Networks
from ra_blocks.report.outcome import problem_lines
from ra_blocks.report.sources import Given, Sources, read_sources
from ra_blocks.report.tables import TextTable
from ra_blocks.report.transfer import white_box_warnings

if TYPE_CHECKING:
    from ra_blocks.report.sections import Section

logger = logging.getLogger("ra_blocks")


def file_stems(names: Iterable[str]) -> list[str]:
    """A file stem for each name. A name that occurs again gets a number, as in `sweep-2`."""
    numbers, stems = Counter[str](), []
    for name in (Path(name).name for name in names):
        numbers[name] += 1
        stems.append(name if numbers[name] == 1 else f"{name}-{numbers[name]}")
    return stems


def figures_of(sections: Sequence["Section"]) -> dict[str, Plot]:
    plots = [plot for section in sections for plot in section.pictures]
    return dict(zip(file_stems(plot.name for plot in plots), plots, strict=True))


class Contents:
    """Builds the parts of a report. The arguments are those of `write_report`.

    The methods import their modules late, because `ra_blocks.search` would slow down `import ra_blocks`.
    """

    def __init__(self, sources: Sources, latency: int | None, device: str | torch.device) -> None:
        self.sources, self.networks = sources, Networks(device)
        if latency is not None:
            self.networks.measure(sources.studies, latency)

    def table(self, columns: Sequence[str] | None, within: str | Sequence[str] | None) -> TextTable | None:
        """The table for a paper. Making it also checks that every entry of `names` names something."""
        from ra_blocks.report.paper import protocols_table

        chosen = check_names("columns", columns)
        return protocols_table(self.sources.studies, self.sources.other_names, chosen, within)

    def sections(
        self, gradients: bool, columns: Sequence[str] | None = None, *, draws_all: bool = False
    ) -> list["Section"]:
        from ra_blocks.report.image_figures import gradient_figures
        from ra_blocks.report.paper import chosen_studies
        from ra_blocks.report.sections import build_sections

        records, studies = self.sources.records, self.sources.studies
        requested = {}
        if check_bool("gradients", gradients):
            requested = {study: gradient_figures(study, records, self.networks) for study in studies}
            if not any(requested.values()):
                reason = next(iter(self.networks.failures), "No evaluation has saved its clean images.")
                raise InputError(
                    f"There are no gradients to draw. {reason} Run `ra eval checkpoint=RUN "
                    "save_adversarial=true` and report that run, or call ra_blocks.plot_gradients."
                )
        wanted = studies if draws_all else []
        if chosen := check_names("columns", columns):
            wanted = [*wanted, *chosen_studies(studies, self.sources.other_names, chosen)]
        return build_sections(records, self.sources.table_files, studies, requested, wanted)

    def log_gaps(self) -> None:
        """Warn of what was left out and of white-box sources, for a caller that gets no page."""
        of_sources = (warning for study in self.sources.studies for warning in white_box_warnings(study))
        for line in (*problem_lines(self.sources.records.problems), *self.networks.failures, *of_sources):
            logger.warning("%s", line)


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
    the images and seeds, and a column with other ones has them in its heading. It is the `tables/paper` of a
    report, and nothing is written.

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
    contents = Contents(read_sources(paths, Arrangement.parse(baseline, names, settings)), latency, device)
    table = contents.table(columns, within)
    contents.log_gaps()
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
        second protocol is `sweep-2`. A figure with nothing to show is absent.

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
    contents = Contents(read_sources(paths, Arrangement.parse(baseline, names, settings)), latency, device)
    contents.table(columns=None, within=None)  # This refuses a misspelt entry of names.
    figures = figures_of(contents.sections(gradients, draws_all=True))
    contents.log_gaps()
    return figures
