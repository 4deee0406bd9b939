"""The parts of a report: one section for each study, search and table."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ra_blocks.io.text import printable
from ra_blocks.records.folders import SearchFolder
from ra_blocks.records.reading import Problem, Records, read_record
from ra_blocks.report import answer, search_figures, study_figures, study_tables
from ra_blocks.report.drawing import Picture
from ra_blocks.report.search_tables import benchmark_table, trials_table
from ra_blocks.report.settings import Study, studies_of
from ra_blocks.report.tables import TextTable
from ra_blocks.search.analysis import analyse
from ra_blocks.search.nares_table import read_nares_table
from ra_blocks.search.run_table import table_of_runs

STUDIES_WITH_FIGURES = 4


@dataclass
class Section:
    """`provenance` has a name, a command and a description for each number."""

    title: str
    headline: str = ""
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: list[TextTable] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    protocol: dict[str, str] = field(default_factory=dict)
    provenance: list[tuple[str, str, str]] = field(default_factory=list)


@contextmanager
def _surviving(path: Path, problems: list[Problem]) -> Iterator[None]:
    """A record with the wrong things in it can fail anywhere in its section. The others must not."""
    try:
        yield
    except (ValueError, OSError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = str(error) if str(path) in str(error) else f"{path} is not as `ra` wrote it ({error!r})."
        problems.append(Problem(path, "damaged", cause))


def _provenance(study: Study) -> list[tuple[str, str, str]]:
    rows = []
    for setting in study.settings:
        for path, result, _ in setting.measurements:
            protocol, accuracies = (
                result.protocol,
                f"{result.clean_accuracy:.2%} clean, {result.robust_accuracy:.2%} robust",
            )
            versions = ", ".join(
                f"{name} {version}" for name, version in protocol.get("versions", {}).items()
            )
            details = (
                f"{path}; weights {protocol['weights_sha256'][:12]}; {protocol.get('hardware')}; {versions}"
            )
            name = f"{setting.name}, seed {protocol.get('seed')}: {accuracies}"
            rows.append((printable(name), printable(result.context.get("command", "")), printable(details)))
    return rows


def _study_section(study: Study, problems: list[Problem], *, with_figures: bool) -> Section:
    first = study.settings[0].measurements[0]
    tables = [
        study_tables.results_table(study),
        study_tables.differences_table(study),
        *study_tables.overfitting_tables(study),
    ]
    section = Section(
        study.title,
        answer.headline(study),
        answer.explanation(study),
        answer.warnings_of(study),
        [table for table in tables if table.rows],
        protocol={
            "suite": study.protocol.suite,
            "budget": "none"
            if study.protocol.eps is None
            else f"{study.protocol.norm} {study.protocol.eps!r}",
            "images": f"{study.protocol.samples:,} of the {study.protocol.split} split",
            "images' SHA-256": str(first.result.protocol["images_sha256"]),
            **{str(a["name"]): json.dumps(a["settings"]) for a in first.result.attacks},
        },
        provenance=_provenance(study),
    )
    if not with_figures:
        section.warnings.append(
            f"Only {STUDIES_WITH_FIGURES} protocols get figures. Report these runs alone for theirs."
        )
        return section
    makers: list[Callable[[Study], Picture | None]] = [
        study_figures.differences,
        study_figures.wd_ratio,
        study_figures.error_distributions,
        lambda study: study_figures.against_cost(study, "params", "parameters"),
        lambda study: study_figures.against_cost(study, "macs", "MACs"),
        study_figures.training_curves,
        study_figures.budgets,
        study_figures.per_class,
    ]
    for make in makers:
        with _surviving(first.path, problems):
            section.pictures += filter(None, [make(study)])
    for setting in study.ranked:
        for measurement in (*setting.measurements, *setting.repeats):
            with _surviving(measurement.path, problems):
                if attacked := study_figures.attacked_images(setting.name, measurement):
                    section.pictures.append(attacked)
                    return section
    return section


def _analysis_section(analyses: Mapping[str, Any]) -> Section:
    gaps = [
        f"{metric} is missing for {count:,} networks, which are left out of its figures."
        for metric, count in analyses["missing"].items()
    ]
    title = printable(f"Analyses of {analyses['table']}, {analyses['networks']:,} networks")
    return Section(title, warnings=gaps, pictures=search_figures.analysis_figures(analyses))


def _search_section(folder: Path, log: Mapping[str, Any]) -> Section:
    objective, provenance = log["settings"]["objective"], [(printable(folder), printable(log["command"]), "")]
    if log["settings"]["kind"] == "table":
        table = benchmark_table(log)
        row = next(row for row in table.rows if row[0].endswith("†"))
        found = "; ".join(f"{name} {cell}" for name, cell in zip(table.header[1:], row[1:], strict=True))
        return Section(
            printable(f"Search in {log['table']}"),
            printable(f"{len(log['runs']):,} search(es) of {log['table']}"),
            [f"The best {objective} after {log['settings']['queries']} queries: {found}."],
            tables=[table],
            pictures=[search_figures.search_curves(log)] if log["runs"] else [],
            provenance=provenance,
        )
    finished = [trial for trial in log["trials"] if trial["status"] == "finished"]
    best = max(finished, key=lambda trial: trial["value"], default=None)
    return Section(
        printable(f"Search {folder.resolve().name}"),
        f"Trial {best['number']} did best, with {objective} {best['value']:.2%}"
        if best
        else "No trial has finished",
        [
            f"{len(log['trials'])} of {log['queries']} trials have run, "
            f"and {len(finished)} of them to the end.",
            "Each has one seed, so training noise is unknown. "
            "The best of many validation scores is optimistic: "
            "train best.json with several seeds, and report its test accuracy.",
        ],
        tables=[trials_table(log)],
        pictures=search_figures.trial_figures(log),
        provenance=provenance,
    )


def build_sections(records: Records, tables: Sequence[Path], baseline: str | None) -> list[Section]:
    """Records that turn out to be damaged are added to `records.problems`."""
    sections, analyses, problems = [], [], records.problems
    for folder in records.searches:
        with _surviving(SearchFolder(folder).log, problems):
            sections.append(_search_section(folder, read_record(SearchFolder(folder).log)))
        if (path := SearchFolder(folder).analyses).exists():
            with _surviving(path, problems):
                analyses.append(_analysis_section(read_record(path)))
    for index, study in enumerate(studies_of(records, baseline)):
        with _surviving(study.settings[0].measurements[0].path, problems):
            sections.append(_study_section(study, problems, with_figures=index < STUDIES_WITH_FIGURES))
    for path in tables:
        with _surviving(path, problems):
            analyses.append(_analysis_section(analyse(read_nares_table(path))))
    if records.searches or all(run.config.get("model.kind") == "nares" for run in records.runs):
        with suppress(ValueError, LookupError):  # These runs form no table.
            if len(table := table_of_runs(records.runs, "these runs")) >= 3:
                analyses.append(_analysis_section(analyse(table)))
    return sections + analyses
