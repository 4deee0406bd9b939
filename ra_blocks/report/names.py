"""The user's `names`, `settings` and `baseline`, applied to the table of results.

All three find settings in one way. A word stands for the setting of that name, or else for those that have
it as a part of their names, or else for those in a folder of that name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ra_blocks.core.arguments import check_list, check_mapping, suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.report.results import Results, Row, check_name, comparable, rows_of, runs_of, table_of
from ra_blocks.report.swept_keys import (
    LENGTH_KEYS,
    comparable_value,
    joined,
    key_spellings,
    short_key,
    still_varied,
)

Labels = Mapping[str, str]


def check_names(argument: str, names: object) -> list[str] | None:
    """A list of names that is not empty, or `None`."""
    if names is None:
        return None
    if not (listed := check_list(argument, names)):
        raise InputError(f"{argument} is empty. Name at least one, or leave it out to have them all.")
    return [check_name(name, f"Each entry of {argument}") for name in listed]


def _spells(word: str, label: str) -> bool:
    """The label `activation=relu` can also be written `model.activation=relu` or `relu`."""
    return word in (label, f"model.{label}", label.rpartition("=")[2])


def _is_part(word: str, row: Row) -> bool:
    labels = (*row.labels.values(), *row.line.values())
    return word == joined(row.line) or any(_spells(word, label) for label in labels)


def _in_folder(word: str, rows: Sequence[Row]) -> list[int]:
    """The settings that have a run in a folder called `word`, or that have all of their runs under one."""
    folder, paths = Path(word).absolute(), dict[int, list[Path]]()
    for row in rows:
        if row.run:
            paths.setdefault(row.setting, []).append(row.run.folder.absolute())

    def is_meant(path: Path) -> bool:
        return path == folder or path.name == word

    return [
        setting
        for setting, own in paths.items()
        if any(map(is_meant, own)) or all(any(map(is_meant, path.parents)) for path in own)
    ]


def _settings_called(word: str, rows: Sequence[Row]) -> list[int]:
    named = [row for row in rows if row.name == word] or [row for row in rows if _is_part(word, row)]
    return list(dict.fromkeys(row.setting for row in named)) or _in_folder(word, rows)


def _relabelled(label_sets: Sequence[Labels], word: str, new: str) -> list[Labels]:
    """The labels with `new` in place of `word`.

    If `word` is not a label, `new` replaces all the labels that the sets share. If they share none, it is put
    in front of them.
    """
    if any(_spells(word, label) for labels in label_sets for label in labels.values()):
        return [{k: new if _spells(word, v) else v for k, v in labels.items()} for labels in label_sets]
    shared = [key for key, label in label_sets[0].items() if all(s.get(key) == label for s in label_sets)]
    if not shared:
        return [{f"named {word}": new, **labels} for labels in label_sets]
    return [{**labels, **dict.fromkeys(shared, ""), shared[0]: new} for labels in label_sets]


def _with_part_renamed(rows: Sequence[Row], settings: Sequence[int], word: str, new: str) -> list[Row]:
    """Rename what these settings share, which is a part of their names or else their folder."""
    group = [row for row in rows if row.setting in settings]
    labels = iter(_relabelled([row.labels for row in group], word, new))
    lines = iter(_relabelled([row.line for row in group], word, new))
    lengths = {r.setting: tuple(comparable_value(r.run, key) for key in LENGTH_KEYS) for r in group if r.run}
    if len(set(lengths.values())) == len(lengths) and not any(_is_part(word, row) for row in group):
        lines = ({"": new} for _ in group)  # A folder with one setting for each length is one line.
    return [r._replace(labels=next(labels), line=next(lines)) if r.setting in settings else r for r in rows]


def _with_keys_renamed(labels: Labels, key_names: Mapping[str, str]) -> Labels:
    def renamed(key: str, label: str) -> str:
        is_renamed = key in key_names and label.startswith(f"{short_key(key)}=")
        return key_names[key] + label.removeprefix(short_key(key)) if is_renamed else label

    return {key: renamed(key, label) for key, label in labels.items()}


def _renamed(results: Results, names: Mapping[str, str]) -> Results:
    """Rename settings, lines and keys. The entries of `names` that are left become `column_names`."""
    rows = before = rows_of(results.table)
    keys = {word: key for key in (*results.keys, *results.confounded) for word in key_spellings(key)}
    whole_names, key_names, left = dict[int, str](), {}, {}
    for word, new in names.items():
        # Each word is looked up among the old names, so that two names can be swapped.
        if settings := _settings_called(word, before):
            group = [row for row in before if row.setting in settings]
            parts = {part for row in group for part in (joined(row.line), *row.labels.values())}
            is_label = word in parts or word.removeprefix("model.") in parts
            if len(settings) == 1 and (not is_label or any(word == row.name for row in group)):
                whole_names[settings[0]] = new
            else:
                rows = _with_part_renamed(rows, settings, word, new)
        elif word in keys:
            key_names[keys[word]] = new
        else:
            left[word] = new

    def finished(row: Row, old: Row) -> Row:
        labels, line = (_with_keys_renamed(each, key_names) for each in (row.labels, row.line))
        name = joined(labels) if old.name == joined(old.labels) else old.name
        return row._replace(name=whole_names.get(row.setting, name), labels=labels, line=line)

    table = table_of(list(map(finished, rows, before)))
    for (_, name), uses in table.groupby(["study", "name"])["setting"].nunique().items():
        if uses > 1:
            raise InputError(f"names would call {uses} settings {name!r}. Give each a name of its own.")
    return replace(results, table=table, key_names=key_names, column_names=left)


def _with_sources_named(results: Results) -> Results:
    """Apply `names` to data sets and to the sources of transfer attacks.

    Otherwise a source is called by its setting, or else as it was typed, or else by its hash.
    """
    rows, names = rows_of(results.table), results.column_names
    known = {row.source_weights: f"network {row.source_weights[:8]}" for row in rows if row.source_weights}
    known |= {row.source_weights: row.source for row in reversed(rows) if row.source}
    for row in reversed(rows):
        if row.weights in known:
            known[row.weights] = row.name + (f" (seed {row.training['seed']})" if row.training else "")
    sources = [known.get(row.source_weights, "") for row in rows]
    old = {"source": sources, "data": [row.data for row in rows]}
    table = results.table.assign(**{column: [names.get(v, v) for v in own] for column, own in old.items()})
    left = {name: new for name, new in names.items() if name not in (*sources, *old["data"])}
    return replace(results, table=table, column_names=left)


def arranged(
    results: Results, baseline: str | None, names: object = None, settings: object = None
) -> Results:
    """The results as the user wants them. The other arguments are those of `write_report`."""
    pairs = {} if names is None else check_mapping("names", names)
    for name in (*pairs, *pairs.values()):
        check_name(name, "Each key and value of names")
    old_rows = rows_of(results.table)
    results = _with_sources_named(_renamed(results, pairs))
    rows, known = rows_of(results.table), list(dict.fromkeys(row.name for row in old_rows))

    def called(word: str) -> list[int]:
        """`settings` and `baseline` take the new name or the old one, and a whole name before all else."""
        whole = [row.setting for row in rows if row.name == word]
        whole = whole or [row.setting for row in old_rows if row.name == word]
        return list(dict.fromkeys(whole)) or _settings_called(word, rows) or _settings_called(word, old_rows)

    if words := check_names("settings", settings):
        for word in words:
            if not called(word):
                raise InputError(f"settings has {word!r}, which is not a setting. {suggestion(word, known)}")
        order = dict.fromkeys(setting for word in words for setting in called(word))
        places = {setting: place for place, setting in enumerate(order)}
        chosen = [row._replace(place=places[row.setting]) for row in rows if row.setting in places]
        keys, confounded = (still_varied(runs_of(chosen), own) for own in (results.keys, results.confounded))
        table = table_of(sorted(chosen, key=lambda row: row.place))
        results = replace(results, table=table, keys=keys, confounded=confounded)

    shown = set(results.table["setting"])
    baselines = [s for s in called("baseline" if baseline is None else str(baseline)) if s in shown]
    if baseline is None and len(baselines) > 1:
        baselines = []
    is_unreadable = results.is_named and baseline in results.titles and baseline not in known
    if baseline is not None and not baselines and not is_unreadable:  # Those files are listed as left out.
        hint = suggestion(baseline, list(dict.fromkeys(results.table["name"])))
        raise InputError(f"Unknown baseline {baseline!r}. {hint}")
    is_baseline = results.table["setting"].isin(baselines[:1])
    return comparable(replace(results, table=results.table.assign(is_baseline=is_baseline)))
