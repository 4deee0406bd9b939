"""The table of a paper: a row for each setting, and a column for each protocol."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ra_blocks.arguments import suggestion
from ra_blocks.attacks.threat import format_eps
from ra_blocks.errors import InputError
from ra_blocks.evaluation.protocol import Protocol
from ra_blocks.evaluation.result import SUSPECT_NOTE
from ra_blocks.io.text import printable
from ra_blocks.report.arranging import known_names
from ra_blocks.report.metric_names import attack_name
from ra_blocks.report.named_settings import protocol_changes
from ra_blocks.report.settings import Setting, Study, latency_note
from ra_blocks.report.study_tables import latency_cell
from ra_blocks.report.tables import MISSING, Heading, Number, Score, TextTable, mean_and_spread, signed

_PARTS = ("mean", "sd", "gain", "seeds")


@dataclass
class _Accuracies:
    """One column of accuracies.

    Attributes:
        lines: Its heading: the attack, the threat, and whatever else tells it from another column.
        seeds: For each setting's identity, the accuracy of each seed.
        marks: Likewise, what follows a suspect figure.
        remark: For the caption, how it differs from a column with the same attack and threat.
    """

    lines: list[str]
    protocol: Protocol
    seeds: dict[Hashable, list[float]]
    marks: dict[Hashable, str] = field(default_factory=dict)
    remark: str = ""

    @property
    def name(self) -> str:
        return " ".join(self.lines)


def _of_study(study: Study, kind: Literal["clean", "robust"]) -> dict[Hashable, list[float]]:
    return {setting.identity: setting.accuracies(kind) for setting in study.settings}


def _clean_column(studies: Sequence[Study]) -> _Accuracies:
    """On the set of images that most settings were scored on, and of those on the largest."""
    by_images: dict[Hashable, _Accuracies] = {}
    for study in studies:
        column = by_images.setdefault(study.protocol.images, _Accuracies(["Clean"], study.protocol, {}))
        for identity, values in _of_study(study, "clean").items():
            column.seeds[identity] = max(column.seeds.get(identity, []), values, key=len)
    return max(by_images.values(), key=lambda column: (len(column.seeds), column.protocol.samples))


def _robust_columns(study: Study) -> Iterator[_Accuracies]:
    """The study's own column, and one for each further budget that its evaluations were given."""
    protocol, marks = study.protocol, {setting.identity: setting.mark for setting in study.settings}

    def lines(eps: float | None) -> list[str]:
        threat = [] if eps is None else [printable(f"{protocol.norm} {format_eps(eps)}")]
        return [attack_name(study.attack), *threat]

    yield _Accuracies(lines(protocol.eps), protocol, _of_study(study, "robust"), marks)
    curves: dict[float, dict[Hashable, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for setting in study.settings:
        counted = {m.weights for m in setting.measurements}
        for m in (m for m in (*setting.measurements, *setting.repeats) if m.weights in counted):
            for point in (point for point in m.result.curve if point["eps"] != protocol.eps):
                curves[point["eps"]][setting.identity].setdefault(m.weights, point["robust_accuracy"])
    for eps, found in sorted(curves.items()):
        seeds = {identity: list(by_weights.values()) for identity, by_weights in found.items()}
        yield _Accuracies(lines(eps), protocol, seeds, marks)


def _accuracy_columns(studies: Sequence[Study]) -> list[_Accuracies]:
    """Columns that would have the same heading are numbered, since their protocols differ."""
    columns = [_clean_column(studies), *(column for study in studies for column in _robust_columns(study))]
    alike = defaultdict(list)
    for column in columns:
        alike[column.name].append(column)
    for first, *others in alike.values():
        for number, column in enumerate(others, 2):
            changes = " and ".join(protocol_changes(column.protocol, first.protocol))
            is_same_budget = column.protocol.eps == first.protocol.eps
            column.remark = (
                f"differs from the first in {changes}" if is_same_budget else "is another evaluation"
            )
            column.lines[-1] += f" ({number})"
    return columns


def _scores(column: _Accuracies, rows: Sequence[Setting], baseline: Setting) -> list[str]:
    means = {identity: statistics.fmean(values) for identity, values in column.seeds.items()}
    best = f"{100 * max(means.values()):.2f}"
    has_best = len({f"{100 * mean:.2f}" for mean in means.values()}) > 1

    def score(identity: Hashable) -> Score:
        cell = mean_and_spread(column.seeds[identity])
        has_gain = identity != baseline.identity and baseline.identity in means
        gain = means[identity] - means[baseline.identity] if has_gain else None
        text = cell + column.marks.get(identity, "") + ("" if gain is None else f" ({signed(gain)})")
        found = Score(text, *cell.values, None if gain is None else 100 * gain, len(column.seeds[identity]))
        found.is_best = has_best and cell.partition(" ")[0] == best
        return found

    return [score(row.identity) if row.identity in means else MISSING for row in rows]


def _short_count(value: float | None) -> Number:
    """A count to three digits, such as 25.6M."""
    if value is None:
        return MISSING
    rounded = float(f"{value:.3g}")
    scale, unit = next(
        ((s, u) for s, u in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")) if rounded >= s), (1, "")
    )
    return Number(f"{rounded / scale:.3g}{unit}", value)


def _cost_columns(rows: Sequence[Setting]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {
        "Parameters": [_short_count(row.model.get("params")) for row in rows],
        "MACs": [_short_count(row.model.get("macs")) for row in rows],
        Heading("Latency", "(ms)"): [latency_cell(row) for row in rows],
        Heading("Training", "passes"): [_short_count(row.passes) for row in rows],
    }
    return {name: cells for name, cells in columns.items() if any(cell is not MISSING for cell in cells)}


def _conditions(columns: Mapping[str, _Accuracies]) -> list[str]:
    """Sentences with each column's images and seeds."""
    groups = defaultdict(list)
    for title, column in columns.items():
        fewest, *_, most = sorted(2 * [len(values) for values in column.seeds.values()])
        seeds = f"{fewest} to {most} seeds" if fewest < most else f"{most} seed{'s' * (most > 1)}"
        groups[f"{column.protocol.samples:,} {column.protocol.split} images, {seeds}"].append(title)
    usual = max(groups, key=lambda text: len(groups[text]))
    exceptions = [f"{', '.join(titles)}: {text}." for text, titles in groups.items() if text != usual]
    remarks = [f"{title} {column.remark}." for title, column in columns.items() if column.remark]
    return [f"Accuracy (%) on {usual}.", *exceptions, *remarks]


def _caption(columns: Mapping[str, _Accuracies], rows: Sequence[Setting], baseline: Setting) -> str:
    if not columns:
        return "The cost of each setting."
    sentences = _conditions(columns)
    if any(len(values) > 1 for column in columns.values() for values in column.seeds.values()):
        sentences.append("Mean ± standard deviation over seeds.")
    if len(rows) > 1:
        sentences.append(f"In brackets is the gain over {baseline.name}, in points.")
    if any(column.marks.get(identity) for column in columns.values() for identity in column.seeds):
        sentences.append(SUSPECT_NOTE)
    return " ".join(sentences)


def _titles(known: Sequence[str], names: Mapping[str, str], chosen: Sequence[str] | None) -> dict[str, str]:
    """The columns to show, each with its heading. A column is chosen by either of the two."""
    titles = {name: names.get(name, name) for name in known}
    ((title, uses),) = Counter(["Setting", *titles.values()]).most_common(1)
    if uses > 1:
        raise InputError(f"names would call {uses} columns {title!r}. Give each a name of its own.")
    lookup = {name: name for name in known} | {title: name for name, title in titles.items()}
    for name in chosen or ():
        if name not in lookup:
            raise InputError(f"columns has {name!r}, which is no column. {suggestion(name, known)}")
    return titles if chosen is None else {lookup[name]: titles[lookup[name]] for name in chosen}


def protocols_table(
    studies: Sequence[Study], names: Mapping[str, str], chosen: Sequence[str] | None
) -> TextTable | None:
    """It is `None` where there are no studies.

    Args:
        names: New headings, under the present ones.
        chosen: The columns to show, in order. By default there are all.
    """
    first_seen = {s.identity: s for study in reversed(studies) for s in study.settings}
    order = dict.fromkeys(setting.identity for study in studies for setting in study.settings)
    rows = sorted((first_seen[identity] for identity in order), key=lambda setting: setting.place)
    accuracies = {column.name: column for column in _accuracy_columns(studies)} if studies else {}
    costs = _cost_columns(rows)
    known = [*(Heading(*column.lines) for column in accuracies.values()), *costs]
    for name in (name for name in names if name not in known):
        hint = suggestion(name, [*known_names(studies), *known])
        raise InputError(f"names has {name!r}, which is no setting, folder, swept key or column. {hint}")
    titles = _titles(known, names, chosen)
    if not studies:
        return None
    baseline = next((s for study in studies for s in study.settings if s.is_baseline), rows[0])
    baseline = first_seen[baseline.identity]
    cells = [costs[name] if name in costs else _scores(accuracies[name], rows, baseline) for name in titles]
    shown = {title: accuracies[name] for name, title in titles.items() if name in accuracies}
    caption = _caption(shown, rows, baseline) + latency_note(rows) * ("Latency (ms)" in titles)
    keys = list(dict.fromkeys(key for study in studies for key in study.keys))

    def beside(row: Setting) -> dict[str, object]:
        suspect = [t for t, c in shown.items() if row.identity in c.seeds and c.marks.get(row.identity)]
        return row.values(keys) | ({"suspect": "; ".join(suspect)} if SUSPECT_NOTE in caption else {})

    return TextTable(
        "paper",
        printable(caption),
        ["Setting", *titles.values()],
        [[row.name, *own] for row, *own in zip(rows, *cells, strict=True)],
        dict.fromkeys(shown, _PARTS),
        list(map(beside, rows)),
    )
