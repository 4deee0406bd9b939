"""The table for a paper: a row for each setting, and a column for each protocol."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import SUSPECT_NOTE, curve_label
from ra_blocks.report.names import check_names
from ra_blocks.report.results import Results
from ra_blocks.report.study import Setting, Study, all_settings, latency_note, protocol_changes
from ra_blocks.report.study_tables import latency_cell
from ra_blocks.report.swept_keys import is_network_key, joined, key_spellings, shown_key
from ra_blocks.report.tables import (
    MISSING,
    SPREAD_NOTE,
    Heading,
    Number,
    Score,
    TextTable,
    heading_lines,
    mean_and_spread,
    signed,
)
from ra_blocks.report.wording import (
    attack_name,
    attack_phrase,
    counted,
    data_name,
    images_phrase,
    joined_with,
    seed_counts,
    threats,
    training_note,
)

_CSV_PARTS = ("mean", "sd", "gain", "seeds", "images")
_UNITS = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}
_LATENCY = Heading("Latency", "(ms)")
_NOTE = re.compile(r" \([^()]*[a-zA-Z][^()]*\)$")
"""The end of a heading as it is shown, which may have been copied into `columns`."""
_USUAL_GROUPS = ("data._target_", "method._target_")
"""Networks are compared within each data set and method, as in Table 2 of Robust Principles."""


class _Group(NamedTuple):
    """Rows that have their own baseline and their own bold cells."""

    rows: list[Setting]
    baseline: Setting


@dataclass
class _Column:
    """One column of accuracies.

    Attributes:
        accuracies: For each setting's id, the accuracy of each seed.
        study: The study that it shows. The clean column draws on all that have this one's images.
        remark: For the caption, how it differs from an earlier column with the same heading.
    """

    accuracies: dict[int, list[float]]
    study: Study
    eps: float | None = None
    is_clean: bool = False
    remark: str = ""
    attack: str = ""

    def __post_init__(self) -> None:
        self.marks = {
            s.id: s.mark for s in self.study.settings if s.id in self.accuracies and not self.is_clean
        }
        self.images = self.study.protocol.samples, self.study.protocol.split, self.study.data

    @property
    def seeds(self) -> tuple[int, int]:
        counts = list(map(len, self.accuracies.values()))
        return min(counts), max(counts)


def _clean_column(studies: Sequence[Study]) -> _Column:
    """Clean accuracy on the set of images that the most settings share. Of two such sets, the larger wins."""
    by_images: dict[Hashable, _Column] = {}
    for study in studies:
        column = by_images.setdefault(study.protocol.images, _Column({}, study, is_clean=True))
        for setting in study.settings:
            if len(setting.seeds) > len(column.accuracies.get(setting.id, [])):
                column.accuracies[setting.id] = setting.accuracies("clean")
    return max(by_images.values(), key=lambda column: (len(column.accuracies), column.images[0]))


def _robust_columns(study: Study) -> Iterator[tuple[Heading, _Column]]:
    """The study's own column and one for each further budget of its evaluations, from the smallest up."""
    budgets: dict[float | None, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    attacks: dict[float | None, str] = {}
    for setting in study.settings:
        seeds, seen = {row.weights for row in setting.seeds}, set()
        for row in setting.rows:
            for point in row.result.curve:
                if row.weights in seeds and (row.weights, point["eps"]) not in seen:
                    seen.add((row.weights, point["eps"]))
                    attacks[point["eps"]] = printable(curve_label(row.result))
                    budgets[point["eps"]][setting.id].append(point["robust_accuracy"])
    budgets[study.protocol.eps] = {setting.id: setting.accuracies() for setting in study.settings}
    for eps in sorted(budgets, key=lambda eps: eps or 0):
        budget = [] if eps is None else [printable(f"{study.protocol.norm} {format_eps(eps)}")]
        attack = study.attack if eps == study.protocol.eps else attacks[eps]
        yield Heading(attack_name(attack), *budget), _Column(dict(budgets[eps]), study, eps, attack=attack)


def _remark(study: Study, first: Study) -> str:
    """How a column differs from the first with its heading, apart from a source, which the caption names."""
    protocol = study.protocol
    if protocol.eps != first.protocol.eps:
        return "is another evaluation"
    if source := study.first.source_weights:
        protocol = protocol._replace(attacks=protocol.attacks.replace(source, first.first.source_weights))
    if protocol == first.protocol:
        return ""
    return f"differs from the first in {' and '.join(protocol_changes(protocol, first.protocol))}"


def _accuracy_columns(studies: Sequence[Study]) -> dict[str, _Column]:
    """Each column under its heading. Columns that would share a heading are numbered."""
    columns: dict[str, _Column] = {"Clean": _clean_column(studies)} if studies else {}
    uses = Counter(list(columns))
    for heading, column in (each for study in studies for each in _robust_columns(study)):
        uses[heading] += 1
        if uses[heading] > 1:
            column.remark = _remark(column.study, columns[heading].study)
            heading = Heading(*heading.lines[:-1], f"{heading.lines[-1]} ({uses[heading]})")
        columns[heading] = column
    return columns


def _scores(column: _Column, group: _Group) -> list[str]:
    """The cells of one group. None of them is bold where all read the same, and no suspect one is."""
    seeds = {row: column.accuracies[row.id] for row in group.rows if row.id in column.accuracies}
    means = {row: statistics.fmean(accuracies) for row, accuracies in seeds.items()}
    rounded = {row: round(100 * mean, 2) for row, mean in means.items() if not column.marks.get(row.id)}
    best = max(rounded.values()) if len(set(rounded.values())) > 1 else None

    def score(row: Setting) -> Score:
        cell, gain = mean_and_spread(seeds[row]), None
        text = cell + column.marks.get(row.id, "")
        if row is not group.baseline and group.baseline in means:
            difference = means[row] - means[group.baseline]
            text, gain = f"{text} ({signed(difference)})", 100 * difference
        found = Score(text, *cell.values, gain, len(seeds[row]), column.images[0])
        found.is_best = row in rounded and rounded[row] == best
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
    """The cells under each heading. A column that no row has a value for is left out."""
    columns: dict[str, list[str]] = {
        "Parameters": [_short_count(row.params) for row in rows],
        "MACs": [_short_count(row.macs) for row in rows],
        _LATENCY: [latency_cell(row) for row in rows],
        Heading("Training", "passes"): [_short_count(row.passes) for row in rows],
    }
    return {name: cells for name, cells in columns.items() if any(cell is not MISSING for cell in cells)}


def _split(rows: Sequence[Setting], keys: Sequence[str]) -> list[list[Setting]]:
    """The rows that share their values of `keys`, in the order in which those values first occur."""
    parts = defaultdict(list)
    for row in rows:
        parts[tuple(row.values(keys).values())].append(row)
    return list(parts.values())


def _grouping_keys(results: Results, rows: Sequence[Setting], within: object) -> list[str]:
    """The config keys that `within` names, or the usual ones if it is `None` and networks were swept."""
    if within is None:
        usual = [key for key in results.keys if key in _USUAL_GROUPS]
        compares_networks = any(map(is_network_key, results.keys))
        return usual if compares_networks and all(len(part) > 1 for part in _split(rows, usual)) else []
    if within in ([], ()):
        return []
    known = {name: key for key in results.keys for name in key_spellings(key)}
    known |= {name: key for key, name in results.key_names.items() if key in results.keys}
    names = check_names("within", [within] if isinstance(within, str) else within) or []
    for name in names:
        if name not in known:
            hint = suggestion(name, list(known)) if known else "These results record none, so leave it out."
            raise InputError(f"within has {name!r}, which is not a swept key. {hint}")
    return list(dict.fromkeys(known[name] for name in names))


def _groups(rows: Sequence[Setting], within: Sequence[str], swept: Sequence[str]) -> list[_Group]:
    """A group for each value of the keys `within`.

    A group's baseline is the row that equals the report's in the other `swept` keys, or else its first row.
    """
    others = [key for key in swept if key not in within]

    def baseline_of(part: list[Setting]) -> Setting:
        baseline = next((row for row in rows if row.is_baseline), rows[0])
        if baseline in part:
            return baseline
        return next((row for row in part if row.values(others) == baseline.values(others)), part[0])

    return [_Group(part, baseline_of(part)) for part in _split(rows, within)]


def _conditions(columns: Mapping[str, _Column]) -> tuple[str, dict[str, str]]:
    """A sentence on the images and seeds that most columns have, and for each column a note on its own.

    Of two that are equally common, the larger counts as the usual one.
    """
    if not columns:
        return "The cost of each setting.", {}
    _, split, data = images = max(statistics.multimode(column.images for column in columns.values()))
    seeds = max(statistics.multimode(column.seeds for column in columns.values()))

    def note(column: _Column) -> str:
        own = counted(column.images[0], "image" if column.images[1] == split else f"{column.images[1]} image")
        parts = [data_name(column.study.data)] * (column.study.data not in ("", data))
        parts += [own] * (column.images[:2] != images[:2]) + [seed_counts(column.seeds)] * (
            column.seeds != seeds
        )
        return printable(", ".join(parts))

    notes = {title: note(column) for title, column in columns.items()}
    unless = ", except where a heading says otherwise" if any(notes.values()) else ""
    return f"Accuracy (%) on {images_phrase(*images)} with {seed_counts(seeds)}{unless}.", notes


def _gain_sentence(groups: Sequence[_Group], within: Mapping[str, str]) -> str:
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


def _explanations(
    columns: Mapping[str, _Column], groups: Sequence[_Group], within: Mapping[str, str]
) -> Iterator[str]:
    """The caption's sentences after the first."""
    budgets: dict[str, list[tuple[str | None, float]]] = {}
    for column in (column for column in columns.values() if not column.is_clean):
        own = budgets.setdefault(attack_phrase(column.attack), [])
        own += [] if column.eps is None else [(column.study.protocol.norm, column.eps)]
    if attacks := [f"{name} ({threats(own)})" if own else name for name, own in budgets.items()]:
        yield f"Robustness is measured under {joined_with('and', attacks, 12)}."
    if note := training_note(seed.training for group in groups for row in group.rows for seed in row.seeds):
        yield note.strip()
    if any(column.seeds[1] > 1 for column in columns.values()):
        yield SPREAD_NOTE
    if columns and any(len(group.rows) > 1 for group in groups):
        yield _gain_sentence(groups, within)
    for title, column in columns.items():
        if column.remark:
            yield f"The column {title} {column.remark}."
        if (source := column.study.first.source) and not column.is_clean:
            yield f"For {title}, the attack was made on {source}."
    if any(mark for column in columns.values() for mark in column.marks.values()):
        yield SUSPECT_NOTE


def _titles(results: Results, known: Sequence[str], columns: object) -> dict[str, str]:
    """For each column that is shown, its title after renaming. `columns` may have the old or the new one."""
    for name in results.column_names:
        if name not in known:
            hint = suggestion(name, [*dict.fromkeys(results.table["name"]), *known])
            raise InputError(
                f"names has {name!r}, which is not a setting, folder, key, column or data set. {hint}"
            )
    titles = {heading: results.column_names.get(heading, heading) for heading in known}
    ((title, uses),) = Counter(["Setting", *titles.values()]).most_common(1)
    if uses > 1:
        raise InputError(f"names would call {uses} columns {title!r}. Give each a name of its own.")
    if not (chosen := check_names("columns", columns)):
        return titles
    headings = {heading: heading for heading in known} | {title: heading for heading, title in titles.items()}
    chosen = [name if name in headings else _NOTE.sub("", name) for name in chosen]
    for name in chosen:
        if name not in headings:
            raise InputError(f"columns has {name!r}, which is not a column. {suggestion(name, known)}")
    return {headings[name]: titles[headings[name]] for name in chosen}


def protocols_table(
    results: Results, studies: Sequence[Study], columns: object = None, within: object = None
) -> TextTable | None:
    """The table, which is `None` if there are no studies.

    `columns` and `within` are those of `paper_table`. An entry of its `names` that names nothing is refused
    here, since the columns are the last thing that it could name.
    """
    first: dict[int, Setting] = {}
    for setting in all_settings(studies):
        first.setdefault(setting.id, setting)
    rows = sorted(first.values(), key=lambda setting: setting.place)
    keys = _grouping_keys(results, rows, within)
    groups = _groups(rows, keys, results.keys)
    rows = [row for group in groups for row in group.rows]

    accuracies, costs = _accuracy_columns(studies), _cost_columns(rows)
    titles = _titles(results, [*accuracies, *costs], columns)
    if not studies:
        return None
    shown = {title: accuracies[heading] for heading, title in titles.items() if heading in accuracies}
    conditions, notes = _conditions(shown)
    key_names = {key: results.key_names.get(key, shown_key(key)) for key in keys}
    caption = " ".join([conditions, *_explanations(shown, groups, key_names)])
    csv_only = [row.values(results.keys) for row in rows]
    if SUSPECT_NOTE in caption:
        for row, values in zip(rows, csv_only, strict=True):
            values["suspect"] = "; ".join(
                title for title, column in shown.items() if column.marks.get(row.id)
            )

    def cells(heading: str) -> list[str]:
        return costs.get(heading) or [c for group in groups for c in _scores(accuracies[heading], group)]

    return TextTable(
        "paper",
        printable(caption + (latency_note(rows) if _LATENCY in titles else "")),
        [
            "Setting",
            *(Heading(*heading_lines(title), note=notes.get(title, "")) for title in titles.values()),
        ],
        [[row.name, *own] for row, *own in zip(rows, *map(cells, titles), strict=True)],
        dict.fromkeys(shown, _CSV_PARTS),
        csv_only,
        group_starts=[rows.index(group.rows[0]) for group in groups[1:]],
    )
