"""What the user asks of the settings: their names, which are shown and in what order, and the baseline."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ra_blocks.core.arguments import check_list, check_mapping, suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.report.grouping import in_order
from ra_blocks.report.settings import Setting, Study, all_settings, joined
from ra_blocks.report.transfer import name_sources
from ra_blocks.report.varied import (
    LENGTH_KEYS,
    SPEC_SUFFIX,
    comparable_value,
    distinguishing_keys,
    key_spellings,
    labels_of,
    plain_name,
    short_key,
)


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
    keys, _ = distinguishing_keys(runs, ignoring=[*LENGTH_KEYS, "variant"])
    lines: dict[Hashable, dict[str, str]] = {}
    uses = Counter[str]()
    for setting in settings:
        if not setting.runs:
            continue
        run = setting.runs[0]
        values = tuple(comparable_value(run, key) for key in keys)
        if values not in lines:
            labels = labels_of(run, keys) or {"": plain_name(run)}
            name = joined(labels)
            uses[name] += 1
            if uses[name] > 1:  # Different values can read the same, as two files with one name do.
                labels["number"] = f"no. {uses[name]}"
            lines[values] = labels
        setting.line = dict(lines[values])


def _aliases(setting: Setting) -> list[str]:
    """Its value alone, its name with the whole key, and the folders of its runs."""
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
            return [setting for setting in all_settings(studies) if setting.identity in identities]
    return []


def _sharing(settings: Iterable[Setting], name: str) -> list[Setting]:
    """The settings that have `name` as their line's name, or as one part of their own."""

    def parts(setting: Setting) -> list[str]:
        labels = [*setting.labels.values(), *setting.line.values()]
        return [joined(setting.line), *labels, *(f"model.{label}" for label in labels)]

    return [setting for setting in settings if name in parts(setting)]


def _in_folder(settings: Iterable[Setting], name: str) -> list[Setting]:
    """The settings whose runs all lie under a folder with this name or path."""
    folder = Path(name).absolute()

    def holds(path: Path) -> bool:
        return any(parent == folder or parent.name == name for parent in path.absolute().parents)

    return [setting for setting in settings if setting.runs and all(holds(r.folder) for r in setting.runs)]


def _lookup(studies: Sequence[Study], name: str) -> list[Setting]:
    """The settings that `name` stands for.

    In order of precedence, it is a whole name, a part of names, a setting's other spelling, or a folder.
    """
    every = all_settings(studies)
    is_whole_name = any(name in (setting.name, setting.given_name) for setting in every)
    shared = [] if is_whole_name else _sharing(every, name)
    return shared or _one_setting(studies, name) or _in_folder(every, name)


def _relabelled(label_sets: Sequence[dict[str, str]], old: str, new: str) -> list[dict[str, str]]:
    """The labels with `new` in place of `old`.

    If `old` is not a label, `new` replaces all the labels that the sets share. If they share none, it is put
    in front of them.
    """
    first = label_sets[0]
    shared = [key for key in first if all(labels.get(key) == first[key] for labels in label_sets)]
    replaced = [key for key in shared if old in (first[key], f"model.{first[key]}")] or shared
    if not replaced:
        return [{f"named {old}": new} | labels for labels in label_sets]
    changes = dict.fromkeys(replaced, "") | {replaced[0]: new}
    return [labels | changes for labels in label_sets]


def _names_one_setting(group: Sequence[Setting], name: str) -> bool:
    """Whether `name`, which stands for `group`, means a whole setting and not a part of its name."""
    if len({setting.identity for setting in group}) > 1:
        return False
    return any(name == setting.given_name for setting in group) or not _sharing(group, name)


def _rename_part(group: Sequence[Setting], old: str, new: str) -> None:
    """Rename what the settings share, which is a part of their names or else their folder."""
    is_folder = not _sharing(group, old)
    labels = _relabelled([setting.labels for setting in group], old, new)
    lines = _relabelled([setting.line for setting in group], old, new)
    lengths = {s.identity: tuple(comparable_value(s.runs[0], key) for key in LENGTH_KEYS) for s in group}
    if is_folder and len(set(lengths.values())) == len(lengths):
        lines = [{"": new} for _ in group]  # A folder with one setting for each length is one line.
    for setting, own_labels, line in zip(group, labels, lines, strict=True):
        setting.labels, setting.line = own_labels, line


def _rename_key(studies: Sequence[Study], key: str, new: str) -> None:
    prefix = f"{short_key(key)}="
    for study in studies:
        study.key_names[key] = new
    for setting in all_settings(studies):
        for labels in (setting.labels, setting.line):
            if labels.get(key, "").startswith(prefix):
                labels[key] = f"{new}={labels[key].removeprefix(prefix)}"


def _apply_names(studies: Sequence[Study], names: Mapping[str, str]) -> dict[str, str]:
    """Rename settings, lines and keys in place. Returns the entries that name none of those."""
    made_of_labels = [setting for setting in all_settings(studies) if setting.name == joined(setting.labels)]
    varied = [key for study in studies for key in (*study.keys, *study.confounded)]
    keys = {spelling: key for key in varied for spelling in key_spellings(key)}
    # Every name is looked up before any is changed, so that two names can be swapped.
    groups = {old: group for old in names if (group := _lookup(studies, old))}
    whole_names: dict[Setting, str] = {}
    for old, group in groups.items():
        if _names_one_setting(group, old):
            whole_names |= dict.fromkeys(group, names[old])
        else:
            _rename_part(group, old, names[old])
    for old, new in names.items():
        if old in keys and old not in groups:
            _rename_key(studies, keys[old], new)
    for setting in made_of_labels:
        setting.name = joined(setting.labels)
    for setting, name in whole_names.items():
        setting.name = name
    for study in studies:
        ((name, uses),) = Counter(setting.name for setting in study.settings).most_common(1)
        if uses > 1:
            raise InputError(f"names would call {uses} settings {name!r}. Give each a name of its own.")
    return {old: new for old, new in names.items() if old not in groups and old not in keys}


def known_names(studies: Sequence[Study]) -> list[str]:
    """The settings' names before renaming, for the suggestion in an error."""
    return list(dict.fromkeys(setting.given_name for setting in all_settings(studies)))


def _still_varied(keys: Sequence[str], settings: Sequence[Setting]) -> list[str]:
    runs = [run for setting in settings for run in setting.runs]
    return [key for key in keys if len({comparable_value(run, key) for run in runs}) > 1]


def _chosen(studies: Sequence[Study], names: Sequence[str]) -> list[Study]:
    """The studies with only the settings that `names` stand for, in that order."""
    places: dict[Hashable, int] = {}
    for name in names:
        if not (group := _lookup(studies, name)):
            hint = suggestion(name, known_names(studies))
            raise InputError(f"settings has {name!r}, which is not a setting. {hint}")
        for setting in group:
            setting.place = places.setdefault(setting.identity, len(places))
    chosen = []
    for study in studies:
        kept = sorted((s for s in study.settings if s.identity in places), key=lambda s: places[s.identity])
        if kept:
            keys, confounded = _still_varied(study.keys, kept), _still_varied(study.confounded, kept)
            chosen.append(replace(study, settings=kept, keys=keys, confounded=confounded))
    return chosen


def _baselines(studies: Sequence[Study], name: str) -> list[Setting]:
    """The baseline, as each study has it. Of the settings that share `name` as a part, it is the first."""
    if found := _one_setting(studies, name):
        return found
    every = all_settings(studies)
    if shared := _sharing(every, name):
        return [setting for setting in every if setting.identity == shared[0].identity]
    raise InputError(f"baseline={name} names no one setting. {suggestion(name, known_names(studies))}")


def _assign_styles(studies: Sequence[Study]) -> None:
    styles: dict[Hashable, int] = {}
    for setting in all_settings(studies):
        setting.style = styles.setdefault(setting.identity, len(styles))


def arranged(studies: Sequence[Study], asked: Arrangement) -> tuple[list[Study], dict[str, str]]:
    """The studies as the user wants them, and the entries of `asked.names` that are left for columns."""
    _assign_lines(all_settings(studies))
    unused = name_sources(studies, _apply_names(studies, asked.names))
    if asked.settings is not None:
        studies = _chosen(studies, asked.settings)
    if asked.baseline is None:
        baselines = _one_setting(studies, "baseline")
    else:
        baselines = _baselines(studies, asked.baseline)
    for setting in baselines:
        setting.is_baseline = True
    studies = in_order(studies)
    _assign_styles(studies)
    return studies, unused
