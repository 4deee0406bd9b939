"""The parts of a report: one section for each study, search and table."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import SearchFolder, adversarial_folder
from ra_blocks.core.text import printable
from ra_blocks.design.allocator import WD_RANGE
from ra_blocks.evaluation.result import SUSPECT_MARK
from ra_blocks.records.reading import Records, Run
from ra_blocks.records.search_files import (
    Analyses,
    LiveSearchLog,
    TableSearchLog,
    read_analyses,
    read_search_log,
)
from ra_blocks.report import answer, image_figures, search_figures, study_figures, study_tables, sweep_figures
from ra_blocks.report.analysis_figures import analysis_figures
from ra_blocks.report.canvas import Plot
from ra_blocks.report.published import published_table
from ra_blocks.report.search_tables import benchmark_table, scored_trials, trials_table
from ra_blocks.report.settings import Study
from ra_blocks.report.tables import Number, TextTable
from ra_blocks.report.varied import is_network_key
from ra_blocks.report.wd_range import FEWEST_NETWORKS, best_wd_range
from ra_blocks.report.wording import counted, listed
from ra_blocks.search.analysis import analyse
from ra_blocks.search.table import read_nares_table, table_of_runs, training_keys

STUDIES_WITH_FIGURES = 4
_MAIN_TABLES = ("results", "differences", "published", "wd-range", "benchmark", "trials")


@dataclass
class Section:
    """One part of the page.

    Attributes:
        headline, sentences: The outcome in words. The analyses of a table have none.
        protocol: What all of the section's numbers were measured under.
        provenance: For each number, its name, the command that repeats it, and where it came from.
    """

    title: str
    headline: str = ""
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tables: list[TextTable] = field(default_factory=list)
    pictures: list[Plot] = field(default_factory=list)
    protocol: dict[str, str] = field(default_factory=dict)
    provenance: list[tuple[str, str, str]] = field(default_factory=list)

    @property
    def main_tables(self) -> list[TextTable]:
        """The tables that the terminal and a notebook show. The page has all of them."""
        return [table for table in self.tables if table.name in _MAIN_TABLES]


def _provenance(study: Study) -> list[tuple[str, str, str]]:
    rows = []
    for setting in study.settings:
        for path, result, *_ in setting.measurements:
            protocol, mark = result.protocol, SUSPECT_MARK if result.is_suspect else ""
            accuracies = f"{result.clean_accuracy:.2%} clean, {result.robust_accuracy:.2%}{mark} robust"
            versions = ", ".join(f"{name} {version}" for name, version in protocol["versions"].items())
            source = path or "a Result in memory"
            details = (
                f"{source}; weights {protocol['weights_sha256'][:12]}; {protocol['hardware']}; {versions}"
            )
            name = f"{setting.name}, seed {protocol['seed']}: {accuracies}"
            rows.append((printable(name), printable(result.context.get("command", "")), printable(details)))
    return rows


def _protocol(study: Study) -> dict[str, str]:
    protocol, first = study.protocol, study.settings[0].measurements[0].result
    entries = {
        "suite": protocol.suite,
        "budget": "none" if protocol.eps is None else f"{protocol.norm} {protocol.eps!r}",
        "images": f"{protocol.samples:,} of the {protocol.split} split",
        "images' SHA-256": first.protocol["images_sha256"],
        **{attack["name"]: json.dumps(attack["settings"]) for attack in first.attacks},
    }
    return {printable(name): printable(value) for name, value in entries.items()}


def _study_section(study: Study, pictures: Sequence[Plot]) -> Section:
    tables = [
        study_tables.results_table(study),
        study_tables.differences_table(study),
        *study_tables.overfitting_tables(study),
    ]
    return Section(
        study.title,
        answer.headline(study),
        answer.explanation(study),
        answer.warnings_of(study),
        [table for table in tables if table.rows],
        list(pictures),
        protocol=_protocol(study),
        provenance=_provenance(study),
    )


def _study_figures(study: Study, records: Records) -> list[Plot]:
    pictures = [
        sweep_figures.against_passes(study),
        sweep_figures.against_swept(study),
        study_figures.differences(study),
        sweep_figures.against_clean(study),
        study_figures.wd_ratio(study),
        study_figures.error_distributions(study),
        *study_figures.against_costs(study),
        study_figures.training_curves(study),
        study_figures.training_loss(study),
        image_figures.corruption_examples(study),
        study_figures.budgets(study),
        study_figures.per_class(study),
        image_figures.attacked_images(study, records),
    ]
    return [picture for picture in pictures if picture]


def _has_extras(study: Study) -> bool:
    """Whether an evaluation was given `budgets` or `save_adversarial`."""
    measurements = (m for setting in study.settings for m in setting.all_measurements)
    return any(m.result.curve or (m.path and adversarial_folder(m.path).is_dir()) for m in measurements)


def _study_sections(
    records: Records,
    studies: Sequence[Study],
    requested: Mapping[Study, Sequence[Plot]],
    wanted: Sequence[Study],
) -> list[Section]:
    """Drawing is slow, so only the `wanted` studies and the first few of each kind get their figures."""
    to_publish = [study for study in studies if study.protocol.suite == "autoattack"]
    kinds = studies, to_publish, list(filter(_has_extras, studies))
    drawn = {*wanted, *(study for kind in kinds for study in kind[:STUDIES_WITH_FIGURES])}
    sections, shown = {}, list[Plot]()
    for study in studies:
        plots = [*(_study_figures(study, records) if study in drawn else ()), *requested.get(study, ())]
        # The training curves are the same under every protocol.
        sections[study] = _study_section(study, [plot for plot in plots if plot not in shown])
        shown += sections[study].pictures
    if left_out := [study for study in studies if study not in drawn]:
        sections[left_out[0]].warnings.append(
            f"To save time, no figures were drawn for {listed([study.title for study in left_out])}. "
            "Name a protocol's column in columns=[...] to get its figures, or call ra_blocks.report_figures."
        )
    return list(sections.values())


def _published_sections(studies: Sequence[Study]) -> list[Section]:
    table, title = published_table(studies), "Beside the published figures"
    return [Section(title, title, tables=[table])] if table.rows else []


def _wd_range_sections(studies: Sequence[Study]) -> list[Section]:
    """The best WD range, if only networks were swept. Each protocol that has all of them is one budget."""
    attacked = [study for study in studies if study.protocol.eps is not None]
    if not attacked or not all(map(is_network_key, attacked[0].keys)):
        return []
    ratios = {s.name: ratio for s in attacked[0].settings if (ratio := s.model.get("wd_ratio"))}
    if len(set(ratios.values())) < FEWEST_NETWORKS:
        return []
    accuracies, footnote = {}, ""
    for study in attacked:
        means = {setting.name: setting.mean for setting in study.settings}
        if means.keys() >= ratios.keys() and study.protocol.split == attacked[0].protocol.split:
            accuracies[study.title] = [means[name] for name in ratios]
            footnote = footnote or study.footnote
    found = best_wd_range(list(ratios.values()), accuracies)
    spans = found.by_budget | ({"all of them": found.span} if found.span else {})
    table = TextTable(
        "wd-range",
        f"The WD ratios of the {found.top} most accurate of {found.networks} networks.{footnote}",
        ["under", "lowest", "highest"],
        [[name, *(Number(f"{end:.1f}", end) for end in span)] for name, span in spans.items()],
    )
    paper = "Robust Principles found {} to {} on ImageNet, over three budgets.".format(*WD_RANGE)
    return [Section("The best WD range", "The best WD range", [str(found), paper], tables=[table])]


def _analysis_section(analyses: Analyses) -> Section:
    gaps = [
        printable(f"{metric} is missing for {count:,} networks, which are left out of its figures.")
        for metric, count in analyses["missing"].items()
    ]
    title = printable(f"Analyses of {analyses['table']}, {analyses['networks']:,} networks")
    return Section(title, warnings=gaps, pictures=analysis_figures(analyses))


def _table_search_section(log: TableSearchLog) -> Section:
    table, settings = benchmark_table(log), log["settings"]
    row = table.rows[list(log["optima"]).index(settings["objective"])]
    found = "; ".join(f"{name} {cell}" for name, cell in zip(table.header[1:], row[1:], strict=True))
    return Section(
        printable(f"Search in {log['table']}"),
        printable(f"{counted(len(log['runs']), 'search', 'searches')} of {log['table']}"),
        [printable(f"The best {settings['objective']} after {settings['queries']} queries: {found}.")],
        tables=[table],
        pictures=[search_figures.search_curves(log)] if log["runs"] else [],
    )


def _live_search_section(folder: Path, log: LiveSearchLog) -> Section:
    objective = printable(log["settings"]["objective"])
    finished = scored_trials(log, "finished")
    best = max(finished, key=lambda scored: scored.value, default=None)
    headline = "No trial has finished"
    if best:
        headline = f"Trial {best.trial['number']} did best, with {objective} {best.value:.2%}"
    return Section(
        printable(f"Search {folder.resolve().name}"),
        headline,
        [
            f"{len(log['trials'])} of {log['queries']} trials have run, "
            f"and {len(finished)} of them to the end.",
            "Each has one seed, so training noise is unknown. "
            "The best of many validation scores is optimistic: "
            f"train {SearchFolder.best} with several seeds, and report its test accuracy.",
        ],
        tables=[trials_table(log)],
        pictures=search_figures.trial_figures(log),
    )


def _search_section(folder: Path, log: TableSearchLog | LiveSearchLog) -> Section:
    if log["settings"]["kind"] == "table":
        section = _table_search_section(cast(TableSearchLog, log))
    else:
        section = _live_search_section(folder, cast(LiveSearchLog, log))
    section.provenance = [(printable(folder), printable(log["command"]), "")]
    return section


def _analyses_of_runs(runs: Sequence[Run]) -> list[Analyses]:
    """The analyses of each group of three or more networks that were trained alike."""
    keys, alike, analyses = training_keys(runs), defaultdict(list), []
    for run in runs:
        alike[", ".join(f"{key}={run.config.get(key)}" for key in keys)].append(run)
    for training, group in alike.items():
        with suppress(InputError):
            table = table_of_runs(group, f"the runs with {training}" if training else "these runs")
            if len(table) >= 3:
                analyses.append(analyse(table))
    return analyses


def build_sections(
    records: Records,
    table_files: Sequence[Path],
    studies: Sequence[Study],
    requested: Mapping[Study, Sequence[Plot]],
    wanted: Sequence[Study],
) -> list[Section]:
    """The sections in the page's order. Files that turn out to be damaged are added to `records.problems`.

    Only reading is guarded. What was read has been checked, so an error in using it is a bug.

    Args:
        requested: Figures that the user asked for, which a study gets even where it gets no others.
        wanted: Studies that get their figures, however many studies there are.
    """
    logs, analyses, tables = {}, [], []
    for search in map(SearchFolder, records.searches):
        with records.reading(search.log):
            logs[search.path] = read_search_log(search.log)
        with records.reading(search.analyses):
            if search.analyses.exists():
                analyses.append(read_analyses(search.analyses))
    for path in table_files:
        with records.reading(path):
            tables.append(read_nares_table(path))
    analyses += map(analyse, tables)
    if records.searches or all(run.config.get("model.kind") == "nares" for run in records.runs):
        analyses += _analyses_of_runs(records.runs)
    return [
        *(_search_section(folder, log) for folder, log in logs.items()),
        *_study_sections(records, studies, requested, wanted),
        *_published_sections(studies),
        *_wd_range_sections(studies),
        *map(_analysis_section, analyses),
    ]
