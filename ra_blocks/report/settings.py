"""Runs that differ only in their seed form a setting, and settings with one protocol form a study."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import printable
from ra_blocks.evaluation.latency import Latency
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Protocol, Result
from ra_blocks.evaluation.schema import ModelRecord, TrainingRecord
from ra_blocks.evaluation.suites import suite_of
from ra_blocks.models.cost import cost
from ra_blocks.models.descriptions import is_plain_spec
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.reading import Run
from ra_blocks.records.twins import Candidate, twin_warnings
from ra_blocks.report.difference import Difference, estimate_difference
from ra_blocks.report.varied import numeric_value, shown_key, shown_value

Kind = Literal["clean", "robust"]


class Measurement(NamedTuple):
    """A result, with where it came from.

    Attributes:
        path: Its file, or `None` for a result in memory.
        run: The run whose best checkpoint it scored, if that run is known.
        name: What to call its setting, where it has no run.
    """

    path: Path | None
    result: Result
    run: Run | None
    name: str = ""

    @property
    def weights(self) -> str:
        return self.result.protocol["weights_sha256"]

    @property
    def training(self) -> TrainingRecord | None:
        """How the weights were trained, according to the run or to the result itself."""
        return (self.run.result if self.run else self.result).context.get("training")


def joined(labels: Mapping[str, str]) -> str:
    """The name that is made of these labels, such as `TRADES, method.beta=6`."""
    return ", ".join(filter(None, labels.values()))


@dataclass(eq=False)
class Setting:
    """The results of runs that differ only in their seed.

    Attributes:
        identity: A value that is equal for the same setting under every protocol.
        measurements: The first result of each training seed. Only these count in means and intervals.
        repeats: Any further results of those seeds.
        labels: For each key that tells the settings apart, its part of the name.
        line: The labels of its line in `figures/passes`. Settings that differ only in how long they trained
            share a line.
        given_name: Its name before any renaming.
        place: Its position among the settings that the user chose.
        is_baseline: Whether the user chose it as the baseline, or called it so.
        latency: The latency of its network, if the user asked for it.
        style: The index of its colour, marker and dashes, which is the same under every protocol.
    """

    name: str
    identity: Hashable
    measurements: list[Measurement] = field(default_factory=list)
    repeats: list[Measurement] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    line: dict[str, str] = field(default_factory=dict)
    given_name: str = field(init=False)
    place: int = 0
    is_baseline: bool = False
    latency: Latency | None = None
    style: int = 0

    def __post_init__(self) -> None:
        self.given_name = self.name

    @property
    def all_measurements(self) -> list[Measurement]:
        return [*self.measurements, *self.repeats]

    @property
    def runs(self) -> list[Run]:
        return [m.run for m in self.measurements if m.run]

    @property
    def trainings(self) -> list[TrainingRecord]:
        return [m.training for m in self.measurements if m.training]

    def values(self, keys: Iterable[str]) -> dict[str, object]:
        """Its value of each key, under the key's name. The value is `None` where its runs disagree."""

        def value(key: str) -> object:
            if len({shown_value(run, key) for run in self.runs}) != 1:
                return None
            number = numeric_value(self.runs[0], key)
            return shown_value(self.runs[0], key) if number is None else number

        return {shown_key(key): value(key) for key in keys}

    @property
    def passes(self) -> float | None:
        """The mean training passes of the seeds that recorded theirs."""
        known = [n for training in self.trainings if isinstance(n := training.get("passes"), int)]
        return sum(known) / len(known) if known else None

    @functools.cached_property
    def model(self) -> ModelRecord:
        """The network's `params`, `macs`, `wd_ratio` and `structure`, as far as they are known."""
        if self.runs:
            return self.runs[0].result.context["model"]
        if trained := [m for m in self.measurements if m.training]:
            return trained[0].result.context["model"]
        recorded = self.measurements[0].result.context.get("model", {})
        if is_plain_spec(recorded):
            with suppress(InputError):  # Its block or stem may not be registered in this process.
                size = cost(NetworkSpec.from_dict(recorded["spec"]))
                return {"params": size.params, "macs": size.macs, "wd_ratio": size.wd_ratio}
        return {"params": recorded["params"]} if "params" in recorded else {}

    def verdicts(self, kind: Kind = "robust") -> np.ndarray:
        """Each image's score from 0 to 1, as an array of (seeds, images)."""
        return np.stack([m.result.scores(kind).numpy() for m in self.measurements])

    @property
    def mark(self) -> str:
        """The mark that follows its robust figures if any seed's result is suspect. Otherwise it is empty."""
        return SUSPECT_MARK if any(m.result.is_suspect for m in self.measurements) else ""

    def accuracies(self, kind: Kind = "robust") -> list[float]:
        return [getattr(m.result, f"{kind}_accuracy") for m in self.measurements]

    @functools.cached_property
    def mean(self) -> float:
        """The mean robust accuracy over the seeds."""
        return float(np.mean(self.accuracies()))

    @property
    def clean_mean(self) -> float:
        return float(np.mean(self.accuracies("clean")))


@dataclass(eq=False)
class Study:
    """The settings that were evaluated under one protocol, and so can be compared.

    Attributes:
        keys: The config keys that tell the settings apart.
        confounded: Other keys that changed together with those.
        notes: Warnings about how the user grouped the results.
        key_names: What the user calls some of the keys.
        source: The name of the network that a transfer attack was made on. It is empty for other attacks.
    """

    protocol: Protocol
    settings: list[Setting]
    keys: list[str]
    confounded: list[str]
    notes: list[str] = field(default_factory=list)
    key_names: dict[str, str] = field(default_factory=dict)
    source: str = ""

    @functools.cached_property
    def baseline(self) -> Setting:
        return next((setting for setting in self.settings if setting.is_baseline), self.settings[0])

    def key_name(self, key: str) -> str:
        return self.key_names.get(key, shown_key(key))

    @property
    def attack(self) -> str:
        result = self.settings[0].measurements[0].result
        return printable(suite_of(result).headline(result))

    @property
    def source_weights(self) -> str:
        """The hash of the weights that a transfer attack was made on. It is empty for other attacks."""
        return str(self.settings[0].measurements[0].result.protocol["options"].get("source_sha256", ""))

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
        source = f" from {self.source}" if self.source else ""
        return printable(f"{self.attack}{source}{threat}, {samples:,} {split} images")

    @property
    def footnote(self) -> str:
        """The sentence that ends a caption if any figure is suspect. Otherwise it is empty."""
        return f" {SUSPECT_NOTE}" if any(setting.mark for setting in self.settings) else ""

    @functools.cached_property
    def ranked(self) -> list[Setting]:
        return sorted(self.settings, key=lambda setting: -setting.mean)

    @functools.cached_property
    def differences(self) -> dict[Setting, Difference]:
        """Each other setting's difference from the baseline."""
        base = self.baseline.verdicts()
        return {s: estimate_difference(s.verdicts(), base) for s in self.settings if s is not self.baseline}

    def twin_warnings(self) -> list[str]:
        """Warnings about settings that trained the same network in the same way."""
        candidates = [
            Candidate(setting.name, setting.model["structure"], setting.runs[0].config)
            for setting in self.settings
            if setting.runs and "structure" in setting.model
        ]
        return twin_warnings(candidates, (*self.keys, *self.confounded))


def all_settings(studies: Iterable[Study]) -> list[Setting]:
    """The settings of every study. One that was evaluated under several protocols occurs once for each."""
    return [setting for study in studies for setting in study.settings]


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
