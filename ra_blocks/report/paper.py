"""The table for a paper: a row for each setting, and a column for each protocol."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import SUSPECT_NOTE, Protocol
from ra_blocks.report.arranging import known_names
from ra_blocks.report.metric_names import attack_name
from ra_blocks.report.named_settings import protocol_changes
from ra_blocks.report.row_groups import RowGroup, grouping_keys, row_groups, swept_keys
from ra_blocks.report.settings import Setting, Study, all_settings, joined, latency_note
from ra_blocks.report.study_tables import latency_cell
from ra_blocks.report.tables import (
    MISSING,
    Heading,
    Number,
    Score,
    TextTable,
    heading_lines,
    mean_and_spread,
    signed,
)
from ra_blocks.report.transfer import white_box_settings
from ra_blocks.report.wording import SPREAD_NOTE, counted, seed_counts

_CSV_PARTS = ("mean", "sd", "gain", "seeds", "images")
_UNITS = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}
_LATENCY = Heading("Latency", "(ms)")
_NOTE = re.compile(r" \(\d[^()]* (image|seed)s?\)$")
"""The end of a heading as it is shown, which may have been copied into `columns`."""


class _Conditions(NamedTuple):
    """The number of a column's images with their split, and its fewest and most seeds."""

    images: tuple[int, str]
    seeds: tuple[int, int]


@dataclass
class _Column:
    """One column of accuracies.

    Attributes:
        lines: The lines of its heading, which are the attack and then the norm with the budget.
        accuracies: For each setting's identity, the accuracy of each seed.
        marks: For each setting's identity, the mark that follows a suspect figure.
        remark: For the caption, how it differs from an earlier column with the same heading.
        study: The study that it shows. The clean column has none, since it draws on several.
    """

    lines: list[str]
    protocol: Protocol
    accuracies: dict[Hashable, list[float]]
    marks: dict[Hashable, str] = field(default_factory=dict)
    remark: str = ""
    study: Study | None = None

    @property
    def heading(self) -> Heading:
        return Heading(*self.lines)

    @property
    def conditions(self) -> _Conditions:
        counts = list(map(len, self.accuracies.values()))
        return _Conditions((self.protocol.samples, self.protocol.split), (min(counts), max(counts)))

    def mark(self, row: Setting) -> str:
        return self.marks.get(row.identity, "") if row.identity in self.accuracies else ""


def _clean_column(studies: Sequence[Study]) -> _Column:
    """Clean accuracy on the set of images that the most settings share. Of two such sets, the larger wins."""
    by_images: dict[Hashable, _Column] = {}
    for study in studies:
        column = by_images.setdefault(study.protocol.images, _Column(["Clean"], study.protocol, {}))
        for setting in study.settings:
            if len(setting.measurements) > len(column.accuracies.get(setting.identity, [])):
                column.accuracies[setting.identity] = setting.accuracies("clean")
    return max(by_images.values(), key=lambda column: (len(column.accuracies), column.protocol.samples))


def _accuracies_by_budget(setting: Setting) -> dict[float, list[float]]:
    """For each of the `budgets` that the setting's evaluations were given, the accuracy of each seed."""
    seeds = {measurement.weights for measurement in setting.measurements}
    found: dict[float, dict[str, float]] = defaultdict(dict)
    for measurement in setting.all_measurements:
        if measurement.weights in seeds:
            for point in measurement.result.curve:
                found[point["eps"]].setdefault(measurement.weights, point["robust_accuracy"])
    return {eps: list(by_weights.values()) for eps, by_weights in found.items()}


def _robust_columns(study: Study) -> list[_Column]:
    """The study's own column and one for each further budget of its evaluations, from the smallest up."""
    protocol = study.protocol
    marks = {setting.identity: setting.mark for setting in study.settings}

    def column(eps: float | None, accuracies: dict[Hashable, list[float]]) -> _Column:
        threat = [] if eps is None else [printable(f"{protocol.norm} {format_eps(eps)}")]
        return _Column([attack_name(study.attack), *threat], protocol, accuracies, marks, study=study)

    budgets: dict[float | None, dict[Hashable, list[float]]] = defaultdict(dict)
    for setting in study.settings:
        for eps, accuracies in _accuracies_by_budget(setting).items():
            budgets[eps][setting.identity] = accuracies
    budgets[protocol.eps] = {setting.identity: setting.accuracies() for setting in study.settings}
    return [column(eps, budgets[eps]) for eps in sorted(budgets, key=lambda eps: eps or 0)]


def _remark(column: _Column, first: _Column) -> str:
    """How `column` differs from the first with its heading, apart from a source, which the caption names."""
    protocol = column.protocol
    if protocol.eps != first.protocol.eps:
        return "is another evaluation"
    if column.study and first.study and column.study.source_weights:
        attacks = protocol.attacks.replace(column.study.source_weights, first.study.source_weights)
        protocol = protocol._replace(attacks=attacks)
    if protocol == first.protocol:
        return ""
    return f"differs from the first in {' and '.join(protocol_changes(protocol, first.protocol))}"


def _accuracy_columns(studies: Sequence[Study]) -> dict[str, _Column]:
    """Each column under its heading. Columns that would share a heading are numbered."""
    if not studies:
        return {}
    columns = [_clean_column(studies), *(column for study in studies for column in _robust_columns(study))]
    alike = defaultdict(list)
    for column in columns:
        alike[column.heading].append(column)
    for first, *others in alike.values():
        for number, column in enumerate(others, 2):
            column.lines[-1] += f" ({number})"
            column.remark = _remark(column, first)
    return {column.heading: column for column in columns}


def _scores(column: _Column, group: RowGroup) -> list[str]:
    """The cells of one group. None of them is bold where all read the same."""
    seeds = {row: column.accuracies[row.identity] for row in group.rows if row.identity in column.accuracies}
    means = {row: statistics.fmean(accuracies) for row, accuracies in seeds.items()}
    rounded = {row: round(100 * mean, 2) for row, mean in means.items()}
    best = max(rounded.values()) if len(set(rounded.values())) > 1 else None

    def score(row: Setting) -> Score:
        cell, gain = mean_and_spread(seeds[row]), None
        text = cell + column.mark(row)
        if row is not group.baseline and group.baseline in means:
            difference = means[row] - means[group.baseline]
            text, gain = f"{text} ({signed(difference)})", 100 * difference
        found = Score(text, *cell.values, gain, len(seeds[row]), column.protocol.samples)
        found.is_best = rounded[row] == best
        return found

    return [score(row) if row in seeds else MISSING for row in group.rows]


def _short_count(value: float | None) -> Number:
    """A count to three digits, such as 25.6M or 30.0k."""
    if value is None:
        return MISSING
    rounded = float(f"{value:.3g}")
    for unit, size in _UNITS.items():
        if rounded >= size:
            return Number(f"{rounded / size:#.3g}".rstrip(".") + unit, value)
    return Number(f"{rounded:.3g}", value)


def _cost_columns(rows: Sequence[Setting]) -> dict[str, list[str]]:
    """The cells under each heading. A column that no row has a figure for is left out."""
    columns: dict[str, list[str]] = {
        "Parameters": [_short_count(row.model.get("params")) for row in rows],
        "MACs": [_short_count(row.model.get("macs")) for row in rows],
        _LATENCY: [latency_cell(row) for row in rows],
        Heading("Training", "passes"): [_short_count(row.passes) for row in rows],
    }
    return {name: cells for name, cells in columns.items() if any(cell is not MISSING for cell in cells)}


def _usual_conditions(columns: Mapping[str, _Column]) -> _Conditions:
    """The images and the seeds that most columns have. Of two that are equally common, the larger wins."""
    images, seeds = zip(*(column.conditions for column in columns.values()), strict=True)
    return _Conditions(max(statistics.multimode(images)), max(statistics.multimode(seeds)))


def _notes(columns: Mapping[str, _Column]) -> dict[str, str]:
    """For each column's heading, its images and seeds as far as they are not the usual ones."""
    if not columns:
        return {}
    usual_images, usual_seeds = _usual_conditions(columns)

    def note(column: _Column) -> str:
        (samples, split), seeds = column.conditions
        images = counted(samples, "image" if split == usual_images[1] else f"{split} image")
        parts = [images] * ((samples, split) != usual_images) + [seed_counts(seeds)] * (seeds != usual_seeds)
        return printable(", ".join(parts))

    return {title: note(column) for title, column in columns.items()}


def _conditions(columns: Mapping[str, _Column]) -> str:
    (samples, split), seeds = _usual_conditions(columns)
    unless = ", except where a heading says otherwise" if any(_notes(columns).values()) else ""
    return f"Accuracy (%) on {counted(samples, f'{split} image')} with {seed_counts(seeds)}{unless}."


def _remarks(columns: Mapping[str, _Column]) -> Iterator[str]:
    """Sentences that tell columns of one heading apart, and name the source of each transfer attack."""
    for title, column in columns.items():
        if column.remark:
            yield f"The column {title} {column.remark}."
        if column.study and column.study.source:
            doubt = ", whose own figure is therefore white-box" if white_box_settings(column.study) else ""
            yield f"For {title}, the attack was made on {column.study.source}{doubt}."


def _gain_sentence(groups: Sequence[RowGroup], within: Mapping[str, str]) -> str:
    """What the gains are measured from. `within` has the name of each key that the rows are grouped by."""
    if len(groups) == 1:
        return f"In brackets is the gain over {groups[0].baseline.name}, in points."
    name, *other_names = {
        joined({key: label for key, label in group.baseline.labels.items() if key not in within})
        for group in groups
    }
    is_shared = name and not other_names and all(name in group.baseline.name for group in groups)
    baseline = name if is_shared else "the row without brackets"
    return (
        f"In brackets is the gain over {baseline} with the same {' and '.join(within.values())}, in points."
    )


def _caption(columns: Mapping[str, _Column], groups: Sequence[RowGroup], within: Mapping[str, str]) -> str:
    if not columns:
        return "The cost of each setting."
    sentences = [_conditions(columns)]
    if any(len(seeds) > 1 for column in columns.values() for seeds in column.accuracies.values()):
        sentences.append(SPREAD_NOTE)
    if any(len(group.rows) > 1 for group in groups):
        sentences.append(_gain_sentence(groups, within))
    sentences += _remarks(columns)
    if any(column.mark(row) for column in columns.values() for group in groups for row in group.rows):
        sentences.append(SUSPECT_NOTE)
    return " ".join(sentences)


def _titles(known: Sequence[str], names: Mapping[str, str], chosen: Sequence[str] | None) -> dict[str, str]:
    """For each column that is shown, its title after renaming. `chosen` may have the old or the new one."""
    titles = {heading: names.get(heading, heading) for heading in known}
    ((title, uses),) = Counter(["Setting", *titles.values()]).most_common(1)
    if uses > 1:
        raise InputError(f"names would call {uses} columns {title!r}. Give each a name of its own.")
    if chosen is None:
        return titles
    headings = {heading: heading for heading in known} | {title: heading for heading, title in titles.items()}
    chosen = [name if name in headings else _NOTE.sub("", name) for name in chosen]
    for name in chosen:
        if name not in headings:
            raise InputError(f"columns has {name!r}, which is not a column. {suggestion(name, known)}")
    return {headings[name]: titles[headings[name]] for name in chosen}


def _rows(studies: Sequence[Study]) -> list[Setting]:
    """Each setting once, as the first study that has it knows it, in the order that the user chose."""
    first: dict[Hashable, Setting] = {}
    for setting in all_settings(studies):
        first.setdefault(setting.identity, setting)
    return sorted(first.values(), key=lambda setting: setting.place)


def chosen_studies(studies: Sequence[Study], names: Mapping[str, str], chosen: Sequence[str]) -> list[Study]:
    """The studies that have a column among `chosen`. The arguments are those of `protocols_table`."""
    accuracies = _accuracy_columns(studies)
    titles = _titles([*accuracies, *_cost_columns(_rows(studies))], names, chosen)
    return [column.study for heading, column in accuracies.items() if heading in titles and column.study]


def protocols_table(
    studies: Sequence[Study], names: Mapping[str, str], chosen: Sequence[str] | None, within: object
) -> TextTable | None:
    """The table for a paper, or `None` if there are no studies.

    Args:
        names: For some headings, the titles to show instead.
        chosen: The columns to show, in order. `None` stands for all of them.
        within: The argument of `paper_table`.
    """
    rows, swept = _rows(studies), swept_keys(studies)
    keys = grouping_keys(studies, rows, within)
    chosen_baselines = {setting.identity for setting in all_settings(studies) if setting.is_baseline}
    candidates = [row for row in rows if row.identity in chosen_baselines] or rows
    groups = row_groups(rows, candidates[0], keys, swept) if rows else []
    rows = [row for group in groups for row in group.rows]

    accuracies, costs = _accuracy_columns(studies), _cost_columns(rows)
    for name in names:
        if name not in accuracies and name not in costs:
            hint = suggestion(name, [*known_names(studies), *accuracies, *costs])
            raise InputError(f"names has {name!r}, which is not a setting, folder, key or column. {hint}")
    titles = _titles([*accuracies, *costs], names, chosen)
    if not studies:
        return None

    def cells(heading: str) -> list[str]:
        if heading in costs:
            return costs[heading]
        return [cell for group in groups for cell in _scores(accuracies[heading], group)]

    shown = {title: accuracies[heading] for heading, title in titles.items() if heading in accuracies}
    caption = _caption(shown, groups, {key: studies[0].key_name(key) for key in keys})
    if _LATENCY in titles:
        caption += latency_note(rows)
    csv_only = [row.values(swept) for row in rows]
    if SUSPECT_NOTE in caption:
        for row, values in zip(rows, csv_only, strict=True):
            values["suspect"] = "; ".join(title for title, column in shown.items() if column.mark(row))
    notes = _notes(shown)
    header = [Heading(*heading_lines(title), note=notes.get(title, "")) for title in titles.values()]
    return TextTable(
        "paper",
        printable(caption),
        ["Setting", *header],
        [[row.name, *figures] for row, *figures in zip(rows, *map(cells, titles), strict=True)],
        dict.fromkeys(shown, _CSV_PARTS),
        csv_only,
        group_starts=[rows.index(group.rows[0]) for group in groups[1:]],
    )
