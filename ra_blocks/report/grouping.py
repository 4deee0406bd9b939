"""From the records that were found to settings and studies, as the runs' configs group them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from pathlib import Path

from ra_blocks.core.folders import RunFolder
from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import Result, protocol_of
from ra_blocks.records.reading import Records, Run
from ra_blocks.report.settings import Measurement, Setting, Study, joined
from ra_blocks.report.varied import (
    comparable_value,
    distinguishing_keys,
    labels_of,
    network_description,
    plain_name,
)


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


def _network(measurement: Measurement) -> str:
    """What the results of one network share under every protocol."""
    return measurement.weights + network_description(measurement.result)


def _group_by_setting(
    measurements: Sequence[Measurement], keys: Sequence[str], ambiguous: Collection[str]
) -> list[Setting]:
    """Put the measurements of one protocol into settings.

    A run's identity is its value of each of `keys`. A result without a run is a setting of its own, and its
    identity is its network. If that network is `ambiguous`, the result's name is part of its identity too.
    """
    settings: dict[Hashable, Setting] = {}
    seeds_seen = set()
    for measurement in measurements:
        identity: Hashable
        if run := measurement.run:
            identity = tuple(comparable_value(run, key) for key in keys)
            if identity not in settings:
                labels = labels_of(run, keys)
                settings[identity] = Setting(joined(labels) or plain_name(run), identity, labels=labels)
        else:
            network = _network(measurement)
            identity = f"{network} {measurement.name}" if network in ambiguous else network
            while identity in settings:
                identity = (identity, "again")
            settings[identity] = Setting(printable(measurement.name), identity)
        seed = (identity, comparable_value(run, "seed") if run else None)
        if seed in seeds_seen:
            settings[identity].repeats.append(measurement)
        else:
            settings[identity].measurements.append(measurement)
        seeds_seen.add(seed)
    names, numbers = Counter(setting.name for setting in settings.values()), Counter[str]()
    for setting in settings.values():
        if names[setting.name] > 1:
            numbers[setting.name] += 1
            setting.name = setting.given_name = f"{setting.name} ({numbers[setting.name]})"
    return list(settings.values())


def in_order(studies: Iterable[Study]) -> list[Study]:
    """The study with the most settings first, and among equals the one with the most images."""
    return sorted(studies, key=lambda study: (-len(study.settings), -study.protocol.samples))


def studies_of(records: Records, leading: Collection[Result] = ()) -> list[Study]:
    """One study for each protocol.

    Args:
        leading: Results of `records.saved` whose settings come before those of the runs.
    """
    keys, confounded = distinguishing_keys(records.runs)
    by_protocol = defaultdict(list)
    for measurement in sorted(measurements_of(records), key=lambda m: m.result not in leading):
        by_protocol[protocol_of(measurement.result)].append(measurement)
    # Two results of one protocol with the same weights may be of different code around those weights.
    uses = Counter(
        (protocol, _network(m)) for protocol, group in by_protocol.items() for m in group if not m.run
    )
    ambiguous = {network for (_, network), count in uses.items() if count > 1}
    return [
        Study(protocol, _group_by_setting(group, keys, ambiguous), keys, confounded)
        for protocol, group in by_protocol.items()
    ]
