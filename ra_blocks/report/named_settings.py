"""Studies of settings that the user named and filled, where no config says which results belong together."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import some_of
from ra_blocks.evaluation.result import Protocol, protocol_of
from ra_blocks.records.reading import Run
from ra_blocks.report.settings import Measurement, Setting, Study
from ra_blocks.report.varied import distinguishing_keys, labels_of, shown_key
from ra_blocks.report.wording import listed

Listed = Sequence[Sequence[Measurement]]
"""The measurements of one name, with an inner list for each result or path that was listed under it."""


def _runs_of(measurements: Iterable[Measurement]) -> list[Run]:
    return list(dict.fromkeys(measurement.run for measurement in measurements if measurement.run))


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


def _by_protocol(named: Mapping[str, Listed]) -> dict[Protocol, dict[str, list[tuple[int, Measurement]]]]:
    """Each protocol's measurements by name, each with the place in its list of the item that it came from.

    `evaluate` is not told which split its images are. Its result joins those that name a split for the very
    same images.
    """
    entries = [
        (name, place, measurement)
        for name, items in named.items()
        for place, item in enumerate(items)
        for measurement in item
    ]
    protocols = [protocol_of(measurement.result) for *_, measurement in entries]
    splits = {p.images: p.split for p in reversed(protocols) if p.split != "given"}
    grouped: dict[Protocol, dict[str, list[tuple[int, Measurement]]]] = {}
    for (name, place, measurement), protocol in zip(entries, protocols, strict=True):
        if protocol.split == "given":
            protocol = protocol._replace(split=splits.get(protocol.images, "given"))
        grouped.setdefault(protocol, {}).setdefault(name, []).append((place, measurement))
    return grouped


def _setting(name: str, measurements: Sequence[Measurement], keys: Sequence[str]) -> Setting:
    """A measurement is a repeat if an earlier one has its weights, or was trained with its seed."""
    setting, seen = Setting(name, name), set[str | int]()
    for measurement in measurements:
        marks: set[str | int] = {measurement.weights}
        if training := measurement.training:
            marks.add(training["seed"])
        (setting.repeats if marks & seen else setting.measurements).append(measurement)
        seen |= marks
    setting.labels = labels_of(setting.runs[0], keys) if setting.runs else {}
    return setting


def _unlike_seeds(measurements: Sequence[Measurement]) -> list[str]:
    """What differs among results that were listed as seeds of one setting, as far as it was recorded."""
    keys, confounded = distinguishing_keys(_runs_of(measurements))
    if keys:
        return list(map(shown_key, keys + confounded))
    values = defaultdict(set)
    for measurement in measurements:
        model, training = measurement.result.context.get("model", {}), measurement.training
        recorded: dict[str, object] = {"network": model.get("spec"), "parameters": model.get("params")}
        if training:
            recorded |= {key: training.get(key) for key in ("method", "eps", "norm", "batch_size")}
        for key, value in recorded.items():
            if value is not None:
                values[key].add(json.dumps(value, sort_keys=True, default=str))
    return [key for key, found in values.items() if len(found) > 1]


def _listing_notes(members: Mapping[str, Sequence[tuple[int, Measurement]]]) -> Iterator[str]:
    """Warnings about weights that were listed twice, and about seeds that are not alike."""
    owners: dict[str, dict[str, None]] = defaultdict(dict)
    for name, entries in members.items():
        places = defaultdict(set)
        for place, measurement in entries:
            places[measurement.weights].add(place)
            owners[measurement.weights][name] = None
        if any(len(found) > 1 for found in places.values()):
            yield f"{name}: The same weights are listed more than once, and count as one seed."
        if unlike := _unlike_seeds([measurement for _, measurement in entries]):
            yield f"{name}: Its results are pooled as seeds, but differ in {listed(unlike)}."
    for names in dict.fromkeys(tuple(names) for names in owners.values() if len(names) > 1):
        yield f"{listed(names)}: The same weights are listed under each of these names."


def absences(study: Study, studies: Sequence[Study]) -> list[str]:
    """Warnings that name the settings which `study` lacks, and say how their closest protocol differs."""
    present, closest = {setting.name for setting in study.settings}, dict[str, list[str]]()
    for other in studies:
        changes = protocol_changes(other.protocol, study.protocol)
        for setting in other.settings:
            if setting.name not in present:
                closest[setting.name] = min(closest.get(setting.name, changes), changes, key=len)
    concerned = defaultdict(list)
    for name, changes in closest.items():
        concerned[" and ".join(changes)].append(name)
    here = listed([setting.name for setting in study.settings], 3)
    return [
        f"{listed(names)}: Not compared with {here}, because of {reason}."
        for reason, names in concerned.items()
    ]


def named_studies(named: Mapping[str, Listed]) -> list[Study]:
    """One study for each protocol."""
    measurements = [m for items in named.values() for item in items for m in item]
    keys, confounded = distinguishing_keys(_runs_of(measurements))
    if not all(any(m.run for item in items for m in item) for items in named.values()):
        keys, confounded = [], keys + confounded  # The configs describe only some of the settings.
    studies = []
    for protocol, members in _by_protocol(named).items():
        settings = [_setting(name, [m for _, m in entries], keys) for name, entries in members.items()]
        studies.append(Study(protocol, settings, keys, confounded, list(_listing_notes(members))))
    return studies
