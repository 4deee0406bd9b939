"""What the user asks of the settings: their names, which are shown and in what order, and the baseline."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ra_blocks.arguments import check_list, check_mapping, suggestion
from ra_blocks.errors import InputError
from ra_blocks.records.keys import Role, keys_with
from ra_blocks.report.grouping import in_order
from ra_blocks.report.settings import Setting, Study, joined
from ra_blocks.report.varied import (
    SPEC_SUFFIX,
    comparable_value,
    distinguishing_keys,
    labels_of,
    plain_name,
    shown_key,
)

_LENGTH_KEYS = keys_with(Role.LENGTH)


def check_name(name: object, subject: str = "A setting's name") -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(f"{subject} must be one line of text, unlike {name!r:.80}. Rename it.")
    return name


def check_names(argument: str, names: object) -> list[str] | None:
    """A list of names that is not empty, or `None`."""
    if names is None:
        return None
    if not (listed := check_list(argument, names)):
        raise InputError(f"{argument} is empty. Name at least one, or leave it out to have them all.")
    return [check_name(name, f"Each entry of {argument}") for name in listed]


@dataclass(frozen=True)
class Arrangement:
    """The arguments of `write_report` with the same names."""

    baseline: str | None = None
    names: dict[str, str] = field(default_factory=dict)
    settings: list[str] | None = None

    @classmethod
    def parse(cls, baseline: str | None, names: object, settings: object) -> Self:
        pairs = {} if names is None else check_mapping("names", names)
        for name in (*pairs, *pairs.values()):
            check_name(name, "Each key and value of names")
        return cls(baseline, pairs, check_names("settings", settings))


def _assign_lines(settings: Sequence[Setting]) -> None:
    """Give one `line` to the settings that differ only in how long they trained."""
    runs = list(dict.fromkeys(run for setting in settings for run in setting.runs))
    keys, _ = distinguishing_keys(runs, ignoring=[*_LENGTH_KEYS, "variant"])
    lines, numbers = dict[Hashable, dict[str, str]](), Counter[str]()
    for setting in (setting for setting in settings if setting.runs):
        run = setting.runs[0]
        if (values := tuple(comparable_value(run, key) for key in keys)) not in lines:
            lines[values] = labels = labels_of(run, keys) or {"": plain_name(run)}
            numbers[name := joined(labels)] += 1
            labels |= {"number": f"no. {numbers[name]}"} if numbers[name] > 1 else {}
        setting.line = dict(lines[values])


def _aliases(setting: Setting) -> list[str]:
    given = setting.given_name
    return [given.rpartition("=")[2], f"model.{given}", *(run.folder.name for run in setting.runs)]


def _one_setting(studies: Sequence[Study], name: str) -> list[Setting]:
    """The setting with this name, value or run folder, as each study has it. Empty if none or several do."""
    tests: list[Callable[[Setting], bool]] = [
        lambda setting: name == setting.name,
        lambda setting: name == setting.given_name,
        lambda setting: name in _aliases(setting),
        lambda setting: name.replace(SPEC_SUFFIX, "") == setting.given_name,  # As release 0.1 called it.
    ]
    for test in tests:
        found = [list(filter(test, study.settings)) for study in studies]
        if any(found):
            identities = {each[0].identity for each in found if len(each) == 1}
            return [s for study in studies for s in study.settings if s.identity in identities]
    return []


def _sharing(settings: Iterable[Setting], name: str) -> list[Setting]:
    """The settings that have `name` as their line's name, or as one part of their own."""

    def parts(setting: Setting) -> list[str]:
        labels = [*setting.labels.values(), *setting.line.values()]
        return [joined(setting.line), *labels, *(f"model.{label}" for label in labels)]

    return [setting for setting in settings if name in parts(setting)]


def _within(settings: Iterable[Setting], name: str) -> list[Setting]:
    """The settings whose runs all lie under a folder with this name or path."""
    folder = Path(name).absolute()

    def holds(path: Path) -> bool:
        return any(parent == folder or parent.name == name for parent in path.absolute().parents)

    return [setting for setting in settings if setting.runs and all(holds(r.folder) for r in setting.runs)]


def _lookup(studies: Sequence[Study], name: str) -> list[Setting]:
    """What `name` stands for: one setting, or else those that share a label, or else a folder's."""
    every = [setting for study in studies for setting in study.settings]
    exact = any(name in (setting.name, setting.given_name) for setting in every)
    shared = [] if exact else _sharing(every, name)
    return shared or _one_setting(studies, name) or _within(every, name)


def _replace_shared(labels: Sequence[dict[str, str]], old: str, new: str) -> None:
    """Put `new` in place of the label `old`, or else of all the labels that these have in common."""
    common = [key for key, label in labels[0].items() if all(other.get(key) == label for other in labels)]
    keys = [key for key in common if old in (labels[0][key], f"model.{labels[0][key]}")] or common
    for own in labels:
        renamed = {keys[0]: new} | dict.fromkeys(keys[1:], "") if keys else {f"named {old}": new}
        merged = own | renamed if keys else renamed | own
        own.clear()
        own.update(merged)


def _rename(group: Sequence[Setting], old: str, new: str, whole_names: dict[Setting, str]) -> None:
    is_shared = bool(_sharing(group, old))
    if len({s.identity for s in group}) == 1 and (not is_shared or any(old == s.given_name for s in group)):
        whole_names |= dict.fromkeys(group, new)
        return
    _replace_shared([setting.labels for setting in group], old, new)
    _replace_shared([setting.line for setting in group], old, new)
    lengths = {s.identity: tuple(comparable_value(s.runs[0], key) for key in _LENGTH_KEYS) for s in group}
    if not is_shared and len(set(lengths.values())) == len(lengths):
        for setting in group:  # A folder with one setting for each length is one line.
            setting.line = {"": new}


def _rename_key(settings: Iterable[Setting], key: str, new: str) -> None:
    prefix = f"{shown_key(key).removeprefix('model.')}="
    for labels in (each for setting in settings for each in (setting.labels, setting.line)):
        if labels.get(key, "").startswith(prefix):
            labels[key] = f"{new}={labels[key].removeprefix(prefix)}"


def _apply_names(studies: Sequence[Study], names: Mapping[str, str]) -> dict[str, str]:
    """Rename settings, lines and keys in place. Returns the entries that name none of those."""
    every = [setting for study in studies for setting in study.settings]
    made_of_labels = [s for s in every if s.name == joined(s.labels)]
    keys = {
        alias: key
        for study in studies
        for key in (*study.keys, *study.confounded)
        for alias in (shown_key(key), shown_key(key).removeprefix("model."))
    }
    groups, whole_names = {old: _lookup(studies, old) for old in names}, dict[Setting, str]()
    for old in filter(groups.get, names):
        _rename(groups[old], old, names[old], whole_names)
    for old in (old for old in names if old in keys and not groups[old]):
        _rename_key(every, keys[old], names[old])
        for study in studies:
            study.key_names[keys[old]] = names[old]
    for setting in made_of_labels:
        setting.name = joined(setting.labels)
    for setting, name in whole_names.items():
        setting.name = name
    for study in studies:
        ((name, uses),) = Counter(setting.name for setting in study.settings).most_common(1)
        if uses > 1:
            raise InputError(f"names would call {uses} settings {name!r}. Give each a name of its own.")
    return {old: new for old, new in names.items() if not groups[old] and old not in keys}


def known_names(studies: Sequence[Study]) -> list[str]:
    """For the suggestion in an error."""
    return list(dict.fromkeys(setting.given_name for study in studies for setting in study.settings))


def _chosen(studies: Sequence[Study], names: Sequence[str]) -> list[Study]:
    places: dict[Hashable, int] = {}
    for name in names:
        if not (group := _lookup(studies, name)):
            raise InputError(
                f"settings has {name!r}, which names none. {suggestion(name, known_names(studies))}"
            )
        for setting in group:
            places.setdefault(setting.identity, len(places))
    chosen = []
    for study in studies:
        kept = sorted((s for s in study.settings if s.identity in places), key=lambda s: places[s.identity])
        runs = [run for setting in kept for run in setting.runs]
        keys, confounded = (
            [key for key in listed if len({comparable_value(run, key) for run in runs}) > 1]
            for listed in (study.keys, study.confounded)
        )
        for setting in kept:
            setting.place = places[setting.identity]
        chosen += [replace(study, settings=kept, keys=keys, confounded=confounded)] if kept else []
    return chosen


def arranged(studies: Sequence[Study], asked: Arrangement) -> tuple[list[Study], dict[str, str]]:
    """The studies as the user wants them, and the entries of `asked.names` that are left for columns."""
    _assign_lines([setting for study in studies for setting in study.settings])
    unused = _apply_names(studies, asked.names)
    if asked.settings is not None:
        studies = _chosen(studies, asked.settings)
    baselines = _one_setting(studies, asked.baseline or "baseline")
    if asked.baseline is not None and not baselines:
        hint = suggestion(asked.baseline, known_names(studies))
        raise InputError(f"baseline={asked.baseline} names no one setting. {hint}")
    for setting in baselines:
        setting.is_baseline = True
    return in_order(studies), unused
