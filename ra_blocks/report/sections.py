"""The parts of a report: one section for each study, search and table."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import SearchFolder
from ra_blocks.core.text import printable
from ra_blocks.design.allocator import WD_RANGE
from ra_blocks.evaluation.result import SUSPECT_MARK
from ra_blocks.records.reading import Run
from ra_blocks.records.search_files import (
    Analyses,
    LiveSearchLog,
    TableSearchLog,
    read_analyses,
    read_search_log,
)
from ra_blocks.report.comparison import explanation, headline, warnings_of
from ra_blocks.report.curves import curves_table
from ra_blocks.report.figures import FIGURES, OF_TRAINING
from ra_blocks.report.plots import Plot
from ra_blocks.report.results import Results
from ra_blocks.report.searches import (
    analysis_figures,
    benchmark_table,
    search_curves,
    trial_figures,
    trials_table,
)
from ra_blocks.report.significance import FEWEST_NETWORKS, best_wd_range
from ra_blocks.report.study import Study
from ra_blocks.report.study_tables import (
    differences_table,
    overfitting_tables,
    published_table,
    results_table,
)
from ra_blocks.report.swept_keys import is_network_key
from ra_blocks.report.tables import TextTable, number
from ra_blocks.report.wording import counted, data_name
from ra_blocks.search.analysis import analyse
from ra_blocks.search.nares_table import read_nares_table
from ra_blocks.search.sources import table_of_runs, training_keys

_MAIN_TABLES = ("results", "differences", "curves", "published", "wd-range", "benchmark", "trials")


@dataclass
class Section:
    """One part of the page.

    Attributes:
        headline, sentences: The outcome in words. The analyses of a table have none.
        protocol: What all of the section's numbers were measured under.
        provenance: For each number, its name, the command that repeats it, and where it came from.
        slug: What ends the name of a file, if an earlier section has one of that name.
    """

    title: str
    headline: str = ""
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: list[TextTable] = field(default_factory=list)
    pictures: list[Plot] = field(default_factory=list)
    protocol: dict[str, str] = field(default_factory=dict)
    provenance: list[tuple[str, str, str]] = field(default_factory=list)
    slug: str = ""

    @property
    def main_tables(self) -> list[TextTable]:
        """The tables that the terminal and a notebook show. The page has all of them."""
        return [table for table in self.tables if table.name in _MAIN_TABLES]


def _provenance(study: Study) -> list[tuple[str, str, str]]:
    entries = []
    for row in (row for setting in study.settings for row in setting.seeds):
        protocol, mark = row.result.protocol, SUSPECT_MARK * row.is_suspect
        name = f"{row.name}, seed {protocol['seed']}: {row.clean:.2%} clean, {row.robust:.2%}{mark} robust"
        versions = ", ".join(f"{package} {version}" for package, version in protocol["versions"].items())
        source = row.path or "a Result in memory"
        details = f"{source}; weights {row.weights[:12]}; {protocol['hardware']}; {versions}"
        entries.append(
            (printable(name), printable(row.result.context.get("command", "")), printable(details))
        )
    return entries


def _protocol(study: Study) -> dict[str, str]:
    protocol, first = study.protocol, study.first.result
    entries = {
        "suite": protocol.suite,
        "budget": "none" if protocol.eps is None else f"{protocol.norm} {protocol.eps!r}",
        "images": f"{protocol.samples:,} of the {protocol.split} split",
        "images' SHA-256": first.protocol["images_sha256"],
        **{attack["name"]: json.dumps(attack["settings"]) for attack in first.attacks},
    }
    return {printable(name): printable(value) for name, value in entries.items()}


def _study_sections(studies: Sequence[Study], requested: Mapping[Study, Sequence[Plot]]) -> list[Section]:
    sections, seen = [], set[Run]()
    for study in studies:
        runs = {run for setting in study.settings for run in setting.runs}
        is_new = not runs <= seen  # What is said of training is the same under every protocol.
        seen |= runs
        tables = [
            results_table(study),
            differences_table(study),
            curves_table(study),
            *(overfitting_tables(study) if is_new else ()),
        ]
        plots = [figure(study) for figure in FIGURES if is_new or figure not in OF_TRAINING]
        section = Section(
            study.title,
            headline(study),
            explanation(study),
            warnings_of(study, studies),
            [table for table in tables if table.rows],
            [*filter(None, plots), *requested.get(study, ())],
            _protocol(study),
            _provenance(study),
            study.slug,
        )
        sections.append(section)
    return sections


def _published_sections(studies: Sequence[Study]) -> list[Section]:
    table, title = published_table(studies), "Beside the published figures"
    return [Section(title, title, tables=[table])] if table.rows else []


def _wd_range_sections(studies: Sequence[Study]) -> list[Section]:
    """The best WD range, if only networks were swept. Each protocol that has all of them is one budget."""
    attacked = [study for study in studies if study.protocol.eps is not None]
    if not attacked or not all(map(is_network_key, attacked[0].keys)):
        return []
    suspect = {s.name for study in attacked for s in study.settings if s.is_suspect}
    ratios = {s.name: s.wd_ratio for s in attacked[0].settings if s.wd_ratio and s.name not in suspect}
    if len(set(ratios.values())) < FEWEST_NETWORKS:
        return []
    accuracies = {}
    for study in attacked:
        means = {setting.name: setting.robust for setting in study.settings}
        if means.keys() >= ratios.keys() and study.protocol.split == attacked[0].protocol.split:
            accuracies[study.title] = [means[name] for name in ratios]
    found = best_wd_range(list(ratios.values()), accuracies)
    spans = found.by_budget | ({"all of them": found.span} if found.span else {})
    table = TextTable(
        "wd-range",
        f"The WD ratios of the {found.top} most accurate of {found.networks} networks."
        + " Those with a suspect accuracy are left out." * bool(suspect),
        ["under", "lowest", "highest"],
        [[name, *(number(end, ".1f") for end in span)] for name, span in spans.items()],
    )
    paper = "Robust Principles found {} to {} on ImageNet, over three budgets.".format(*WD_RANGE)
    return [Section("The best WD range", "The best WD range", [str(found), paper], tables=[table])]


def _analysis_section(analyses: Analyses) -> Section:
    title = printable(f"Analyses of {analyses['table']}, {analyses['networks']:,} networks")
    return Section(title, pictures=analysis_figures(analyses))


def _table_search_section(log: TableSearchLog) -> Section:
    table, settings = benchmark_table(log), log["settings"]
    row = table.rows[list(log["optima"]).index(settings["objective"])]
    found = "; ".join(f"{name} {cell}" for name, cell in zip(table.header[1:], row[1:], strict=True))
    return Section(
        printable(f"Search in {log['table']}"),
        printable(f"{counted(len(log['runs']), 'search', 'searches')} of {log['table']}"),
        [printable(f"The best {settings['objective']} after {settings['queries']} queries: {found}.")],
        tables=[table],
        pictures=[search_curves(log)] if log["runs"] else [],
    )


def _mark_unfair_trials(folder: Path, log: LiveSearchLog, runs: Sequence[Run]) -> None:
    """An earlier release's log calls trials finished that are suspect, or were scored by a weaker `fast`."""
    objective, run_at = log["settings"]["objective"], {run.folder: run for run in runs}
    finished = [t for t in log["trials"] if t["status"] == "finished" and folder / t["folder"] in run_at]
    own = [run_at[folder / trial["folder"]] for trial in finished]
    is_mixed = objective == "val_fast" and len({run.result.outdated for run in own}) > 1
    for trial, run in zip(finished, own, strict=True):
        results = [run.result, *(result for _, result in run.evaluations if result.suite == run.result.suite)]
        logged = [result for result in results if result.robust_accuracy == trial["value"]]
        if objective != "val_clean" and run.result.is_suspect and not run.result.outdated:
            trial["status"] = "suspect"
        elif is_mixed and all(result.outdated for result in logged):
            trial["status"] = "outdated"


def _live_search_section(folder: Path, log: LiveSearchLog, studies: Sequence[Study]) -> Section:
    own = (s for s in studies if s.protocol.split == "val" and folder in (s.first.path or Path()).parents)
    setup = next((f" Measured {study.conditions}.{study.training}" for study in own), "")
    objective = printable(log["settings"]["objective"])
    finished = [trial for trial in log["trials"] if trial["status"] == "finished"]
    outcome = "No trial has finished"
    if best := max(finished, key=lambda trial: trial["value"] or 0, default=None):
        outcome = f"Trial {best['number']} did best, with {objective} {best['value']:.2%}"
    return Section(
        printable(f"Search {folder.resolve().name}"),
        outcome,
        [
            f"{len(log['trials'])} of {log['queries']} trials have run, "
            f"and {len(finished)} of them to the end.",
            "Each has one seed, so training noise is unknown. "
            "The best of many validation scores is optimistic: "
            f"train {SearchFolder.best} with several seeds, and report its test accuracy.",
        ],
        tables=[replace(table := trials_table(log), caption=table.caption + setup)],
        pictures=[replace(plot, caption=plot.caption + setup) for plot in trial_figures(log)],
    )


def _search_section(folder: Path, log: TableSearchLog | LiveSearchLog, studies: Sequence[Study]) -> Section:
    if log["settings"]["kind"] == "table":
        section = _table_search_section(cast(TableSearchLog, log))
    else:
        section = _live_search_section(folder, cast(LiveSearchLog, log), studies)
    section.provenance = [(printable(folder), printable(log["command"]), "")]
    return section


def _analyses_of_runs(runs: Sequence[Run]) -> list[Analyses]:
    """The analyses of each group of three or more networks that were trained alike."""
    keys, alike, analyses = training_keys(runs), defaultdict(list), []
    for run in runs:
        alike[", ".join(f"{key}={run.config.get(key)}" for key in keys)].append(run)
    for training, group in alike.items():
        with suppress(InputError):
            data = group[0].result.context.get("data")
            name = f"the runs on {data_name(data['name'])}" if data else "the runs"
            table = table_of_runs(group, f"{name} with {training}" if training else name)
            if len(table) >= 3:
                analyses.append(analyse(table))
    return analyses


def build_sections(
    results: Results, studies: Sequence[Study], requested: Mapping[Study, Sequence[Plot]]
) -> list[Section]:
    """The sections in the page's order. Files that turn out to be damaged are added to `records.problems`.

    Only reading is guarded. What was read has been checked, so an error in using it is a bug.

    Args:
        requested: Further figures, which the user asked for.
    """
    records, logs, analyses, tables = results.records, {}, [], []
    for search in map(SearchFolder, records.searches):
        with records.reading(search.log):
            logs[search.path] = read_search_log(search.log)
        with records.reading(search.analyses):
            if search.analyses.exists():
                analyses.append(read_analyses(search.analyses))
    for folder, log in logs.items():
        if log["settings"]["kind"] == "live":
            _mark_unfair_trials(folder, cast(LiveSearchLog, log), records.runs)
    for path in results.table_files:
        with records.reading(path):
            tables.append(read_nares_table(path))
    analyses += map(analyse, tables)
    if records.searches or all(run.config.get("model.kind") == "nares" for run in records.runs):
        analyses += _analyses_of_runs(records.runs)
    return [
        *(_search_section(folder, log, studies) for folder, log in logs.items()),
        *_study_sections(studies, requested),
        *_published_sections(studies),
        *_wd_range_sections(studies),
        *map(_analysis_section, analyses),
    ]
