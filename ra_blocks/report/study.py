"""A study is the view of the table of results under one protocol. Only its settings can be compared."""

import functools
import json
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import some_of
from ra_blocks.core.text import printable
from ra_blocks.evaluation.latency import Latency
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Protocol, Result, attack_label
from ra_blocks.records.reading import Run
from ra_blocks.report.results import Results, Row, rows_of
from ra_blocks.report.significance import Difference, estimate_difference
from ra_blocks.report.swept_keys import key_values, shown_key

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Kind = Literal["clean", "robust"]

_SPELLINGS = {
    r"\bautoattack\b": "AutoAttack",
    r"\baa[- ]compact\b": "AA-compact",
    r"\bpgd-?(\d+)\b": r"PGD-\1",
    r"\bcw(\d+)\b": r"PGD-CW-\1",
    r"\bpgd-cw\b": "PGD-CW",
    r"\bpgd\b": "PGD",
    r"\bfgsm\b": "FGSM",
    r"\btransfer\b": "Transfer",
    r"\bnares\b": "NARes",
    r"\bfast 0 1\b": "fast 0.1",
}


@dataclass(frozen=True, eq=False)
class Setting:
    """One setting under one protocol: the mean or the first known value of each column of its seeds.

    Attributes:
        rows: All of its results, with the repeats last.
        style: The index of its colour, marker and dashes, which is the same under every protocol.
    """

    id: int
    rows: list[Row]
    style: int
    name: str
    labels: Mapping[str, str]
    line: Mapping[str, str]
    place: int
    is_baseline: bool
    is_suspect: bool
    robust: float
    robust_sd: float | None
    clean: float
    clean_sd: float | None
    params: int | None
    macs: int | None
    wd_ratio: float | None
    structure: str | None
    passes: float | None
    seconds: float | None
    latency: Latency | None

    @functools.cached_property
    def seeds(self) -> list[Row]:
        return [row for row in self.rows if not row.is_repeat]

    @functools.cached_property
    def runs(self) -> list[Run]:
        return [row.run for row in self.seeds if row.run]

    @property
    def mark(self) -> str:
        """What follows its robust accuracies. It is empty unless a seed's result is suspect."""
        return SUSPECT_MARK if self.is_suspect else ""

    @property
    def milliseconds(self) -> float | None:
        return self.latency.milliseconds if self.latency else None

    def accuracies(self, kind: Kind = "robust") -> list[float]:
        return [getattr(row, kind) for row in self.seeds]

    def verdicts(self) -> np.ndarray:
        """Each image's score from 0 to 1, as an array of (seeds, images)."""
        return np.stack([row.result.scores().numpy() for row in self.seeds])

    def values(self, keys: Iterable[str]) -> dict[str, object]:
        return key_values(self.runs, keys)


def _deviation(values: "Series") -> float:
    return statistics.stdev(values) if len(values) > 1 else np.nan


def _settings_of(table: "DataFrame", styles: Mapping[int, int]) -> list[Setting]:
    firsts = "name labels line place is_baseline params macs wd_ratio structure latency"
    table = table.astype({"is_repeat": bool, "is_suspect": bool})
    seeds = table[~table["is_repeat"]].astype({"passes": float, "seconds": float})
    summary = seeds.groupby("setting", sort=False).agg(
        robust=("robust", statistics.fmean),
        robust_sd=("robust", _deviation),
        clean=("clean", statistics.fmean),
        clean_sd=("clean", _deviation),
        passes=("passes", "mean"),
        seconds=("seconds", "mean"),
        is_suspect=("is_suspect", "any"),
        **{column: (column, "first") for column in firsts.split()},
    )
    rows: dict[int, list[Row]] = {setting: [] for setting in summary.index}
    for row in rows_of(table.sort_values("is_repeat", kind="stable")):
        rows[row.setting].append(row)
    known = summary.astype(object).where(summary.notna(), None).to_dict("index")
    return [Setting(setting, rows[setting], styles[setting], **values) for setting, values in known.items()]


@dataclass(frozen=True, eq=False)
class Study:
    """The settings that were evaluated under one protocol, and the `results` that they are a part of."""

    settings: list[Setting]
    results: Results

    @property
    def first(self) -> Row:
        """Any of its results, for what they all share."""
        return self.settings[0].rows[0]

    @property
    def protocol(self) -> Protocol:
        return self.first.protocol

    @property
    def keys(self) -> list[str]:
        return self.results.keys

    def key_name(self, key: str) -> str:
        return self.results.key_names.get(key, shown_key(key))

    @functools.cached_property
    def baseline(self) -> Setting:
        return next((setting for setting in self.settings if setting.is_baseline), self.settings[0])

    @functools.cached_property
    def ranked(self) -> list[Setting]:
        return sorted(self.settings, key=lambda setting: -setting.robust)

    @functools.cached_property
    def differences(self) -> dict[Setting, Difference]:
        """Each other setting's difference from the baseline."""
        base = self.baseline.verdicts()
        return {s: estimate_difference(s.verdicts(), base) for s in self.settings if s is not self.baseline}

    @property
    def white_box(self) -> list[Setting]:
        """The settings whose mean under a transfer attack includes its source."""
        return [s for s in self.settings if any(r.weights == self.first.source_weights for r in s.seeds)]

    @property
    def attack(self) -> str:
        return printable(attack_label(self.first.result))

    @property
    def measure(self) -> str:
        """What its accuracies are called, at the start of a sentence."""
        return "Accuracy under corruption" if self.protocol.suite == "corruptions" else "Robust accuracy"

    @property
    def short_measure(self) -> str:
        """The same, for text that goes on to name the attack or the corruptions."""
        return self.measure.removesuffix(" under corruption")

    @property
    def title(self) -> str:
        _, norm, eps, split, samples, *_ = self.protocol
        threat = "" if eps is None else f", {norm} eps {format_eps(eps)}"
        source = f" from {self.first.source}" if self.first.source else ""
        return printable(f"{self.attack}{source}{threat}, {samples:,} {split} images")

    @functools.cached_property
    def footnote(self) -> str:
        """The sentence that ends a caption if any accuracy is suspect. Otherwise it is empty."""
        return f" {SUSPECT_NOTE}" if any(setting.is_suspect for setting in self.settings) else ""


def studies_of(results: Results) -> list[Study]:
    """A study for each protocol. That with the most settings leads, and in a tie that with more images."""
    tables = [table for _, table in results.table.groupby("study")]
    tables.sort(key=lambda table: (-table["setting"].nunique(), -table["protocol"].iloc[0].samples))
    order = dict.fromkeys(setting for table in tables for setting in table["setting"])
    styles = {setting: style for style, setting in enumerate(order)}
    return [Study(_settings_of(table, styles), results) for table in tables]


def all_settings(studies: Iterable[Study]) -> list[Setting]:
    """The settings of every study. One that was evaluated under several protocols occurs once for each."""
    return [setting for study in studies for setting in study.settings]


def _attack_changes(first: Protocol, second: Protocol) -> str:
    """The first few settings in which the attacks of one suite differ."""
    ours, theirs = (json.loads(protocol.attacks)[0] for protocol in (first, second))
    changes = {
        f"{key} {one.get(key)} against {other.get(key)}": None
        for one, other in zip(ours, theirs, strict=False)
        for key in one | other
        if one.get(key) != other.get(key)
    }
    return f"the attacks ({some_of(list(changes))})" if changes else "the suite's options"


def protocol_changes(first: Protocol, second: Protocol) -> list[str]:
    """What differs, in words. The attacks are named only if the suite and the budget do not explain them."""
    changes = []
    if first.suite != second.suite:
        changes.append(f"the suite ({first.suite} against {second.suite})")
    if first.eps is not None and second.eps is not None:
        if first.norm != second.norm:
            changes.append(f"the norm ({first.norm} against {second.norm})")
        if first.eps != second.eps:
            shown = [format_eps(first.eps), format_eps(second.eps)]
            one, other = (first.eps, second.eps) if shown[0] == shown[1] else shown
            changes.append(f"eps ({one} against {other})")
    if not changes and first.attacks != second.attacks:
        changes.append(_attack_changes(first, second))
    if first.split != second.split and "given" not in (first.split, second.split):
        changes.append(f"the split ({first.split} against {second.split})")
    if first.samples != second.samples:
        changes.append(f"the number of images ({first.samples:,} against {second.samples:,})")
    elif first.images != second.images:
        changes.append("the images or their labels (the same number, but other ones or in another order)")
    return changes or ["the name of the split"]


def attack_name(name: str) -> str:
    """`PGD-20` for `pgd-20`, as a paper writes it. A name that we do not know stays as it is."""
    for pattern, spelling in _SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return name


def class_names(result: Result, labels: Iterable[int]) -> list[str]:
    """The names of these classes, or their numbers if the result has no names."""
    names = result.context["data"]["classes"] if "data" in result.context else []
    is_named = len(names) == result.protocol["classes"]
    return [printable(names[label] if is_named and 0 <= label < len(names) else label) for label in labels]


def listed(names: Sequence[str], limit: int = 6) -> str:
    """The first few names. If any has a comma in it, each is quoted, so that one can tell where it ends."""
    has_comma = any("," in name for name in names)
    return some_of([f"“{name}”" for name in names] if has_comma else names, limit)


def counted(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as `1 seed` or `1,000 images`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def seed_counts(counts: Sequence[int]) -> str:
    """`3 seeds`, or `1 to 3 seeds` where the counts differ."""
    fewest, most = min(counts), max(counts)
    return counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"


def latency_note(settings: Iterable[Setting]) -> str:
    """The sentence for a caption that says how latency was measured. It is empty if none was."""
    latency = next((setting.latency for setting in settings if setting.latency), None)
    if latency is None:
        return ""
    return (
        f" Latency is the median time of a float32 forward pass for a batch of {latency.batch_size}, "
        f"on {latency.hardware}."
    )
