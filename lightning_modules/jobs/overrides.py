"""Overrides as people type them: their keys, their combinations in a sweep, and the folder that they name."""

import functools
import hashlib
import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ra_blocks.core.errors import InputError, first_line
from ra_blocks.records.configs import Role, is_under, keys_with

_OPEN_SECTIONS = ("model.block_args.", "model.stem_args.", "model.retrofit.", "eval.options.", "eval.also.")
"""No config can list the keys under these, so they need no `+`. What takes them checks them."""
_NEUTRAL_KEYS = tuple(keys_with(Role.NEUTRAL))
_LONGEST_NAME = 120
MOST_JOBS = 20_000
"""Of one sweep. It is enough for every network of NARes."""


@dataclass(frozen=True)
class Command:
    """What was typed after `ra`. As text, it is what to type into a shell to do this again."""

    name: str
    overrides: Sequence[str] = ()
    config_dir: str | None = None
    multirun: bool = False

    def __str__(self) -> str:
        options = [*(["--config-dir", self.config_dir] if self.config_dir else []), *["-m"] * self.multirun]
        return shlex.join(["ra", self.name, *options, *self.overrides])


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def only(overrides: Iterable[str], *keys: str) -> list[str]:
    """The overrides that set one of `keys`."""
    return [override for override in overrides if key_of(override) in keys]


def without(overrides: Iterable[str], *keys: str) -> list[str]:
    """The overrides that set none of `keys`."""
    return [override for override in overrides if key_of(override) not in keys]


def quoted(text: str) -> str:
    """`text` as one literal value in Hydra's override grammar."""
    text = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return "'" + text.replace("${", "\\${") + "'"


def as_typed(value: Any) -> str:
    """Plain data in Hydra's override grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(as_typed, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = value.isidentifier() and value.isascii() and value not in ("null", "true", "false")
    return value if is_word else quoted(value)


def for_hydra(overrides: Sequence[str], *, multirun: bool = False) -> list[str]:
    """Quote paths, so that they can hold spaces, accents, commas and `=`, and add `++` in open sections."""
    result = []
    for override in overrides:
        if override.lstrip("+").startswith(_OPEN_SECTIONS):
            override = f"++{override.lstrip('+')}"
        key, equals, value = override.partition("=")
        is_syntax = value in ("", "null") or value.startswith(("'", '"', "[", "${"))
        if equals and key.lstrip("+") in keys_with(Role.PATH | Role.VERBATIM) and not is_syntax:
            is_sweep = multirun and key != "output_dir" and not os.path.exists(value)  # noqa: PTH110  Never raises.
            override = f"{key}={','.join(map(quoted, value.split(',') if is_sweep else [value]))}"
        result.append(override)
    return result


@functools.lru_cache(1024)
def _parsed(override: str) -> Override:
    """Hydra's parser is slow, and the jobs of a sweep share most of their overrides."""
    return OverridesParser.create().parse_overrides([override])[0]


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    try:
        return [_parsed(override) for override in overrides]
    except OverrideParseException as error:
        key = error.override.partition("=")[0]
        raise InputError(
            f"Cannot read {error.override!r}. Write key=value, and quote unusual text twice, "
            f"as in \"{key}='a, b'\"."
        ) from None


def typed_path(overrides: Sequence[str], key: str) -> str | None:
    """The path that the overrides give to `key`, for where it is needed before a config can be composed."""
    if not (found := parse_overrides(for_hydra(only(overrides, key)))):
        return None
    try:
        value = OmegaConf.create({key: found[-1].value()})[key]
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot read {found[-1].input_line}: {first_line(error)}.") from None
    return None if value is None else str(value)


def refuse_sweeps(overrides: Sequence[str]) -> None:
    if several := [override for override in parse_overrides(overrides) if override.is_sweep_override()]:
        raise InputError(f"{several[0].input_line} has several values. Use -m to sweep, or [a,b] for a list.")


def _count(override: Override) -> float:
    """How many values it has, without listing them."""
    if isinstance(value := override.value(), RangeSweep):
        span = cast(float, value.stop) - cast(float, value.start)
        return max(math.ceil(span / value.step), 0) if value.step else math.inf
    return len(value.list) if isinstance(value, ChoiceSweep) else 1


def _by_key(overrides: Sequence[str]) -> list[Override]:
    """Of a repeated key, the last one decides."""
    return list(
        {o.get_key_element(): o for o in parse_overrides(for_hydra(overrides, multirun=True))}.values()
    )


def _choices(override: Override) -> Iterator[str]:
    """An override for each of its values. Of an interval or a huge range, the start stands for all."""
    value = override.value()
    if isinstance(value, IntervalSweep) or (isinstance(value, RangeSweep) and _count(override) > MOST_JOBS):
        values = [str(value.start)]
    elif not override.is_sweep_override():
        values = [override.get_value_element_as_str()]
    else:
        try:
            values = list(override.sweep_string_iterator())
        except HydraException:
            raise InputError(f"Name the values of {override.input_line} one by one here.") from None
    return (f"{override.get_key_element()}={value}" for value in values)


def refuse_huge_grid(overrides: Sequence[str]) -> None:
    counts = {o.key_or_group: _count(o) for o in _by_key(overrides)}
    if (jobs := math.prod(counts.values())) > MOST_JOBS:
        swept = " × ".join(f"{count:,} of {key}" for key, count in counts.items() if count > 1)
        raise InputError(
            f"This sweep has {jobs:,} jobs ({swept}), over the limit of {MOST_JOBS:,}. Sweep fewer values."
        )


def combinations(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a multirun, in the order that Hydra runs them."""
    refuse_huge_grid(overrides)
    return [list(job) for job in itertools.product(*map(_choices, _by_key(overrides)))]


def first_job(overrides: Sequence[str]) -> list[str]:
    return [choice for override in _by_key(overrides) for choice in itertools.islice(_choices(override), 1)]


def folder_name(
    overrides: Iterable[str], default: str = "default", neutral: Collection[str] = _NEUTRAL_KEYS
) -> str:
    """One path component, safe in a shell, and the same in whatever order the overrides come."""
    latest = {key_of(o): o.lstrip("+") for o in overrides if not is_under(key_of(o), neutral)}
    exact = ",".join(sorted(latest.values()))
    readable = re.sub(r"(?<==)([\d.]+)/(\d+)(?=,|$)", r"\1over\2", exact)
    name = re.sub(r"[^\w.,=+-]+", "_", readable.replace("'", ""))
    # What was lost could be what tells two runs apart.
    if name != readable or len(name.encode()) > _LONGEST_NAME:
        checksum = hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:8]
        name = f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore').rstrip('_')}-{checksum}"
    return name or default


def digest(*parts: object) -> str:
    """A short checksum of plain data, for a name."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:8]
