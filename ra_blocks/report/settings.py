"""Runs that differ only in their seed form a setting, and settings with one protocol form a study."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ra_blocks.arguments import suggestion
from ra_blocks.attacks.threat import format_eps
from ra_blocks.errors import InputError
from ra_blocks.evaluation.protocol import Protocol, protocol_of
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.evaluation.result import SUSPECT_MARK, SUSPECT_NOTE, Result
from ra_blocks.evaluation.result_parts import ModelRecord, TrainingRecord
from ra_blocks.io.text import printable
from ra_blocks.models.cost import cost
from ra_blocks.models.descriptions import is_plain_spec
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.folders import RunFolder, SearchFolder
from ra_blocks.records.keys import FOUND_AT, Role, keys_with
from ra_blocks.records.reading import Records, Run, varied_keys
from ra_blocks.records.twins import Candidate, twin_warnings
from ra_blocks.report.difference import Difference, estimate_difference

_CHOICE_KEYS = keys_with(Role.CHOICE)
_NETWORK = "network"
"""A stand-in key for the network itself, which can differ where the configs do not."""


class Measurement(NamedTuple):
    """A result, its file, and the run whose best checkpoint it scored. It may lack both of those.

    Attributes:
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


@dataclass(eq=False)
class Setting:
    """The results of runs that differ only in their seed.

    Attributes:
        measurements: The first result of each training seed. Only these count in means and intervals.
        repeats: Any further results of those seeds.
    """

    name: str
    measurements: list[Measurement] = field(default_factory=list)
    repeats: list[Measurement] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return [m.run for m in self.measurements if m.run]

    @property
    def trainings(self) -> list[TrainingRecord]:
        return [m.training for m in self.measurements if m.training]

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

    def verdicts(self, kind: Literal["clean", "robust"] = "robust") -> np.ndarray:
        """Each image's score from 0 to 1, as an array of (seeds, images)."""
        return np.stack([m.result.scores(kind).numpy() for m in self.measurements])

    @property
    def mark(self) -> str:
        """What follows its robust figures, where any seed's is suspect."""
        return SUSPECT_MARK * any(m.result.is_suspect for m in self.measurements)

    def accuracies(self, kind: Literal["clean", "robust"] = "robust") -> list[float]:
        return [getattr(m.result, f"{kind}_accuracy") for m in self.measurements]

    @functools.cached_property
    def mean(self) -> float:
        return float(np.mean(self.accuracies()))


@dataclass(eq=False)
class Study:
    """The settings that were evaluated under one protocol, and so can be compared.

    Attributes:
        keys: The config keys that tell the settings apart.
        confounded: Other keys that changed together with those.
        notes: Warnings about how the user grouped the results.
    """

    protocol: Protocol
    settings: list[Setting]
    baseline: Setting
    keys: list[str]
    confounded: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def attack(self) -> str:
        result = self.settings[0].measurements[0].result
        return printable(suite_of(result).headline(result))

    @property
    def title(self) -> str:
        _, norm, eps, split, samples, *_ = self.protocol
        threat = "" if eps is None else f", {norm} eps {format_eps(eps)}"
        return printable(f"{self.attack}{threat}, {samples:,} {split} images")

    @property
    def footnote(self) -> str:
        """For the end of a caption."""
        return f" {SUSPECT_NOTE}" * any(setting.mark for setting in self.settings)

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


def _comparable_value(run: Run, key: str) -> str:
    if key == _NETWORK:
        described = {
            k: v
            for k, v in run.result.context["model"].items()
            if k in ("spec", "args", "class", "file_sha256", "retrofit")
        }
        return json.dumps(described, sort_keys=True)
    return repr(run.config.get(key))


def distinguishing_keys(runs: Sequence[Run]) -> tuple[list[str], list[str]]:
    """The keys that tell the settings apart, and the other keys that changed together with them.

    Each key is tried in turn, and is kept if it splits a group of runs that the earlier keys left together.
    Keys that only follow from choosing a config group, such as a method's defaults, are in neither list.
    """
    varied = sorted(
        varied_keys(runs), key=lambda k: _CHOICE_KEYS.index(k) if k in _CHOICE_KEYS else len(_CHOICE_KEYS)
    )
    distinguishing, confounded, groups = list[str](), list[str](), [0] * len(runs)
    for key in (*varied, _NETWORK):
        numbers: dict[tuple[int, str], int] = {}
        finer = [
            numbers.setdefault((g, _comparable_value(run, key)), len(numbers))
            for g, run in zip(groups, runs, strict=True)
        ]
        chosen_groups = {k.partition(".")[0] for k in distinguishing if k in _CHOICE_KEYS}
        if len(numbers) > len(set(groups)):
            distinguishing.append(key)
        elif key != _NETWORK and key.partition(".")[0] not in chosen_groups:
            confounded.append(key)
        groups = finer
    # A key that only changes rounding counts where two runs differ in nothing else.
    cells = [(group, repr(run.config.get("seed"))) for group, run in zip(groups, runs, strict=True)]
    for key in keys_with(Role.ROUNDING):
        if len({(cell, _comparable_value(run, key)) for cell, run in zip(cells, runs, strict=True)}) > len(
            set(cells)
        ):
            distinguishing.append(key)
    return distinguishing, confounded


def shown_key(key: str) -> str:
    return FOUND_AT.get(key, key.removesuffix("._target_").removesuffix(".name"))


def _label(run: Run, key: str) -> str:
    if key == _NETWORK:
        path = Path(str(run.config.get("model.path") or run.config.get("model.file") or run.folder))
        return f"trial {path.parent.name}" if path.parent.parent.name == SearchFolder.trials else path.name
    value = run.config.get(FOUND_AT.get(key, key))
    if key in _CHOICE_KEYS:
        return str(value).rpartition(".")[2] if key.endswith("_target_") else str(value or "no variant")
    text = Path(value).name if key in FOUND_AT and isinstance(value, str) else value
    text = text if isinstance(text, str) else json.dumps(text, separators=(",", ":"), default=str)
    return f"{shown_key(key).removeprefix('model.')}={text}"


def _fingerprint(result: Result) -> Hashable:
    """What copies of one evaluation share, whatever context each was given."""
    verdicts = result.robust.numpy().tobytes()
    return result.protocol["weights_sha256"], protocol_of(result)._replace(split=""), verdicts, result.seconds


def measurements_of(records: Records) -> list[Measurement]:
    """Every result. An evaluation counts for the run whose best checkpoint it scored, wherever it is.

    A result of `records.saved` is dropped if it is a copy of an earlier one.
    """
    owners = {run.result.protocol["weights_sha256"]: run for run in reversed(records.runs)}

    def later(path: Path | None, result: Result, name: str, run: Run | None = None) -> Measurement:
        run = run or owners.get(result.protocol["weights_sha256"])
        return Measurement(path, result, run if run and run.is_best_checkpoint(result) else None, name)

    found = [Measurement(RunFolder(run.folder).result, run.result, run) for run in records.runs]
    for run in records.runs:
        found += [later(path, r, _evaluation_name(path, r), run) for path, r in run.evaluations]
    found += [later(path, r, _evaluation_name(path, r)) for path, r in records.evaluations]
    known = {_fingerprint(m.result) for m in found} if records.saved else set()
    for name, path, result in records.saved:
        if (fingerprint := _fingerprint(result)) not in known:
            known.add(fingerprint)
            found.append(later(path, result, name))
    return found


def _evaluation_name(path: Path, result: Result) -> str:
    """The name of an evaluation without a run: the folder that the user chose, or what was evaluated."""
    path = path.absolute()
    if path.parent.name == RunFolder.evaluations and "subject" in result.context:
        return str(result.context["subject"])
    return path.parent.name if path.name == RunFolder.result else path.stem


def _run_name(run: Run, keys: Sequence[str]) -> str:
    alone = run.config.get("variant") or Path(str(run.result.context["model"].get("name"))).name
    return ", ".join(_label(run, key) for key in keys) or str(alone)


def _group_by_setting(measurements: Sequence[Measurement], keys: Sequence[str]) -> list[Setting]:
    settings, seen = dict[Hashable, Setting](), set[Hashable]()
    for measurement in measurements:
        run = measurement.run
        identity = tuple(_comparable_value(run, key) for key in keys) if run else measurement.result
        if identity not in settings:
            settings[identity] = Setting(printable(_run_name(run, keys) if run else measurement.name))
        source = (identity, repr(run.config.get("seed")) if run else None)
        (settings[identity].repeats if source in seen else settings[identity].measurements).append(
            measurement
        )
        seen.add(source)
    names, numbers = Counter(setting.name for setting in settings.values()), Counter[str]()
    for setting in settings.values():
        if names[setting.name] > 1:
            numbers[setting.name] += 1
            setting.name += f" ({numbers[setting.name]})"
    return list(settings.values())


def _find_setting(settings: Sequence[Setting], name: str) -> Setting | None:
    """The one setting with this name, value or run folder. `None` if there are none or several."""

    def aliases(setting: Setting) -> list[str]:
        return [
            setting.name.rpartition("=")[2],
            f"model.{setting.name}",
            *(r.folder.name for r in setting.runs),
        ]

    found = [s for s in settings if s.name == name] or [s for s in settings if name in aliases(s)]
    return found[0] if len(found) == 1 else None


def studies_of(
    records: Records, baseline: str | None = None, leading: Collection[Result] = ()
) -> list[Study]:
    """One study for each protocol, the largest first. The baseline is the first setting, unless named.

    Args:
        leading: Results of `records.saved` whose settings come before those of the runs.
    """
    keys, confounded = distinguishing_keys(records.runs)
    by_protocol = defaultdict(list)
    for measurement in sorted(measurements_of(records), key=lambda m: m.result not in leading):
        by_protocol[protocol_of(measurement.result)].append(measurement)
    grouped = {protocol: _group_by_setting(group, keys) for protocol, group in by_protocol.items()}
    if baseline is not None and not any(_find_setting(settings, baseline) for settings in grouped.values()):
        names = {setting.name: None for settings in grouped.values() for setting in settings}
        raise InputError(f"baseline={baseline} names no one setting. {suggestion(baseline, names)}")
    studies = [
        Study(
            protocol,
            settings,
            _find_setting(settings, baseline or "baseline") or settings[0],
            keys,
            confounded,
        )
        for protocol, settings in grouped.items()
    ]
    return sorted(studies, key=lambda study: -len(study.settings))
