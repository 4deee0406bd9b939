"""Which config keys tell runs apart, and what reports call those keys and their values."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ra_blocks.attacks.norms import parse_pixels
from ra_blocks.core.arguments import parse_count
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import SearchFolder
from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import Result
from ra_blocks.records.configs import FOUND_AT, Role, is_under, keys_with
from ra_blocks.records.reading import Run, varied_keys

_CHOICE_KEYS = keys_with(Role.CHOICE)
LENGTH_KEYS = keys_with(Role.LENGTH)
_SPEC_SUFFIX = ".json"
_NETWORK = "network"
"""A placeholder key for the network itself, which can differ where the configs do not."""


def network_description(result: Result) -> str:
    """What a result records of its network, apart from the weights."""
    model = result.context.get("model", {})
    described = {k: v for k, v in model.items() if k in ("spec", "args", "class", "file_sha256", "retrofit")}
    return json.dumps(described, sort_keys=True)


def comparable_value(run: Run, key: str) -> str:
    return network_description(run.result) if key == _NETWORK else repr(run.config.get(key))


def is_network_key(key: str) -> bool:
    return is_under(key, ["model", "variant", _NETWORK])


def numbered(values: Iterable[Hashable]) -> list[int]:
    """A number for each value. Equal values share one, and the numbers count up from 0."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def still_varied(runs: Sequence[Run], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({comparable_value(run, key) for run in runs}) > 1]


def _split_groups(groups: Sequence[int], runs: Sequence[Run], key: str) -> list[int]:
    """The number of each run's group, once `key` has split the `groups` that they are in."""
    return numbered((group, comparable_value(run, key)) for group, run in zip(groups, runs, strict=True))


def distinguishing_keys(runs: Sequence[Run], ignoring: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """The keys that tell the settings apart, and the other keys that changed together with them.

    Each key is tried in turn, and is kept if it splits a group of runs that the earlier keys left together.
    Keys that only follow from choosing a config group, such as a method's defaults, are in neither list.

    Args:
        ignoring: Keys to pass over.
    """
    varied = sorted(
        (key for key in varied_keys(runs) if key not in ignoring),
        key=lambda k: _CHOICE_KEYS.index(k) if k in _CHOICE_KEYS else len(_CHOICE_KEYS),
    )
    distinguishing, confounded, groups = list[str](), list[str](), [0] * len(runs)
    for key in (*varied, _NETWORK):
        finer = _split_groups(groups, runs, key)
        chosen_groups = {k.partition(".")[0] for k in distinguishing if k in _CHOICE_KEYS}
        if len(set(finer)) > len(set(groups)):
            distinguishing.append(key)
        elif key != _NETWORK and key.partition(".")[0] not in chosen_groups:
            confounded.append(key)
        groups = finer
    # A key that only changes rounding or the sharing of a batch counts where two runs differ in nothing else.
    for key in ("seed", *ignoring):
        groups = _split_groups(groups, runs, key)
    for key in keys_with(Role.ROUNDING | Role.PLACEMENT):
        finer = _split_groups(groups, runs, key)
        if len(set(finer)) > len(set(groups)):
            distinguishing.append(key)
        groups = finer
    return distinguishing, confounded


def shown_key(key: str) -> str:
    return printable(FOUND_AT.get(key, key.removesuffix("._target_").removesuffix(".name")))


def short_key(key: str) -> str:
    """The key as it stands in a setting's name, such as `activation` for `model.activation`."""
    return shown_key(key).removeprefix("model.")


def key_spellings(key: str) -> list[str]:
    """The ways in which a user may write the key."""
    return [shown_key(key), short_key(key)]


def shown_value(run: Run, key: str) -> str:
    """The run's value of `key`, as short text."""
    value = run.config.get(FOUND_AT.get(key, key))
    if key == _NETWORK:
        path = Path(str(run.config.get("model.path") or run.config.get("model.file") or run.folder))
        value = f"trial {path.parent.name}" if path.parent.parent.name == SearchFolder.trials else path.name
    elif key in _CHOICE_KEYS:
        value = str(value).rpartition(".")[2] if key.endswith("_target_") else str(value or "no variant")
    elif key in FOUND_AT and isinstance(value, str):
        value = Path(value).name
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    return printable(text.removesuffix(_SPEC_SUFFIX) if key in (_NETWORK, "model.name") else text)


def numeric_value(run: Run, key: str) -> float | None:
    """The run's value of `key` if it is a number, which may have been typed as `8/255` or `26M`."""
    value = None if key in _CHOICE_KEYS else run.config.get(key)
    if isinstance(value, str):
        with suppress(InputError):
            value = parse_pixels(key, value) if "/" in value else parse_count(key, value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e100:
        return None
    return None if key in LENGTH_KEYS and value < 0 else value  # Lightning's -1 stands for no limit.


def key_values(runs: Sequence[Run], keys: Iterable[str]) -> dict[str, object]:
    """The columns of a CSV for these keys. A value is `None` where the runs of one setting disagree."""

    def value(key: str) -> object:
        if len({shown_value(run, key) for run in runs}) != 1:
            return None
        number = numeric_value(runs[0], key)
        return shown_value(runs[0], key) if number is None else number

    return {shown_key(key): value(key) for key in keys}


def joined(labels: Mapping[str, str]) -> str:
    """The name that is made of these labels, such as `TRADES, method.beta=6`."""
    return ", ".join(filter(None, labels.values()))


def labels_of(run: Run, keys: Sequence[str]) -> dict[str, str]:
    """For each key, its part of a setting's name, such as `TRADES` or `method.beta=6`."""

    def prefix(key: str) -> str:
        return "" if key in (_NETWORK, *_CHOICE_KEYS) else f"{short_key(key)}="

    return {key: prefix(key) + shown_value(run, key) for key in keys}


def plain_name(run: Run) -> str:
    """What to call a run that no key tells from the others."""
    network = Path(str(run.result.context["model"].get("name"))).name.removesuffix(_SPEC_SUFFIX)
    return printable(run.config.get("variant") or network)


def line_labels(runs: Sequence[Run]) -> dict[Run, dict[str, str]]:
    """For each run, the labels that it shares with those that differ only in how long they trained."""
    keys, _ = distinguishing_keys(runs, ignoring=[*LENGTH_KEYS, "variant"])
    values = {run: tuple(comparable_value(run, key) for key in keys) for run in runs}
    lines: dict[Hashable, dict[str, str]] = {}
    uses = Counter[str]()
    for run in runs:
        if values[run] not in lines:
            labels = lines[values[run]] = labels_of(run, keys) or {"": plain_name(run)}
            uses[name := joined(labels)] += 1
            if uses[name] > 1:  # Different values can read the same, as two files with one name do.
                labels["number"] = f"no. {uses[name]}"
    return {run: lines[values[run]] for run in runs}
