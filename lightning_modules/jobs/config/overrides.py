"""Overrides as people type them: their keys, and paths that Hydra's grammar would stumble over."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence

from ra_blocks.records.keys import Role, keys_with

_OPEN_SECTIONS = ("model.block_args.", "model.stem_args.", "model.retrofit.", "eval.options.", "eval.also.")
"""No config can list the keys under these, so they need no `+`. What takes them checks them."""


def quoted(text: str) -> str:
    """`text` as one literal value in Hydra's override grammar."""
    text = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return "'" + text.replace("${", "\\${") + "'"


def quote_paths(overrides: Sequence[str], *, multirun: bool = False) -> list[str]:
    """Let paths hold spaces, accents, commas and `=`, which Hydra's grammar would stumble over.

    It also lets keys be added to the open sections.
    """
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


def command_line(name: str, overrides: Sequence[str], config_dir: str | None) -> str:
    """What to type into a shell to do this again."""
    return shlex.join(["ra", name, *(["--config-dir", config_dir] if config_dir else []), *overrides])


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def only(overrides: Iterable[str], *keys: str) -> list[str]:
    """The overrides that set one of `keys`."""
    return [override for override in overrides if key_of(override) in keys]


def without(overrides: Iterable[str], *keys: str) -> list[str]:
    """The overrides that set none of `keys`."""
    return [override for override in overrides if key_of(override) not in keys]
