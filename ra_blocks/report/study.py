"""A study is the view of the table of results under one protocol. Only its settings can be compared."""

import functools
import json
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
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
from ra_blocks.report.wording import KEY_NAMES, attack_phrase, images_phrase, threat, training_note

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Kind = Literal["clean", "robust"]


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

    def minus(self, other: "Setting") -> Difference:
        difference = estimate_difference(self.verdicts(), other.verdicts())
        return replace(difference, is_suspect=self.is_suspect or other.is_suspect)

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
        return self.results.key_names.get(key, KEY_NAMES.get(key, shown_key(key)))

    @functools.cached_property
    def baseline(self) -> Setting:
        return next((setting for setting in self.settings if setting.is_baseline), self.settings[0])

    @functools.cached_property
    def ranked(self) -> list[Setting]:
        """The settings from the most accurate down. Suspect ones may be overstated, so they come last."""
        return sorted(self.settings, key=lambda setting: (setting.is_suspect, -setting.robust))

    @functools.cached_property
    def differences(self) -> dict[Setting, Difference]:
        """Each other setting's difference from the baseline."""
        return {s: s.minus(self.baseline) for s in self.settings if s is not self.baseline}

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

    @property
    def slug(self) -> str:
        """The attack and the budget for a file's name, such as `pgd-20-linf-8_255`."""
        norm, eps = self.protocol.norm, self.protocol.eps
        words = self.attack if eps is None else f"{self.attack} {norm} {format_eps(eps)}"
        return re.sub(r"[^a-z\d._]+", "-", words.lower().replace("/", "_"))[:60]

    @property
    def data(self) -> str:
        return next((row.data for setting in self.settings for row in setting.rows if row.data), "")

    @property
    def images(self) -> str:
        return images_phrase(self.protocol.samples, self.protocol.split, self.data)

    @property
    def conditions(self) -> str:
        """The images, the attack and the threat model, as a caption says them after an accuracy."""
        norm, eps = self.protocol.norm, self.protocol.eps
        source = f" from {self.first.source}" if self.first.source else ""
        budget = "" if eps is None else f" ({threat(norm, eps)})"
        return f"on {self.images} under {attack_phrase(self.attack)}{source}{budget}"

    @property
    def training(self) -> str:
        return training_note(row.training for setting in self.settings for row in setting.seeds)

    @property
    def setup(self) -> str:
        """The sentences that end a caption, so that it can stand alone."""
        return f" Measured {self.conditions}.{self.training}{self.footnote}"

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


def class_names(result: Result, labels: Iterable[int]) -> list[str]:
    """The names of these classes, or their numbers if the result has no names."""
    names = result.context["data"]["classes"] if "data" in result.context else []
    is_named = len(names) == result.protocol["classes"]
    return [printable(names[label] if is_named and 0 <= label < len(names) else label) for label in labels]


def latency_note(settings: Iterable[Setting]) -> str:
    """The sentence for a caption that says how latency was measured. It is empty if none was."""
    latency = next((setting.latency for setting in settings if setting.latency), None)
    if latency is None:
        return ""
    return (
        f" Latency is the median time of a float32 forward pass for a batch of {latency.batch_size}, "
        f"on {latency.hardware}."
    )
