"""The command that goes on with a run whose config has changed under it, as when a recipe is corrected."""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.overrides import key_of, quoted
from ra_blocks.records.keys import Role, changed_keys, flatten, is_under, keys_with

_SPEC = "found.network.spec."


def _typed(value: object) -> str:
    """`value` in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_typed, value)) + "]"
    if isinstance(value, str):
        return (
            value
            if value.isidentifier() and value.isascii() and value not in ("null", "true", "false")
            else quoted(value)
        )
    return json.dumps(value)


def restoring_command(
    command: str, folder: Path, before: Values, now: Values, free: Collection[str]
) -> str | None:
    """`command` with the overrides that give the config `before`. `None` where no override could."""
    old, overrides = flatten(before), {}
    for key in changed_keys(before, now, free):
        key = next((known for known in old if is_under(key, [known])), key)  # A section that was null.
        if key.startswith(_SPEC) and key not in old and before.get("variant") is not None:
            field = key.removeprefix(_SPEC).partition(".")[0]
            overrides[key] = f"~ablation.variants.{before['variant']}.{field}"
        elif is_under(key, ["found", "ablation", *keys_with(Role.CHOICE)]):
            return None
        else:
            overrides[key] = f"++{key}={_typed(old[key])}" if key in old else f"~{key}"
    kept = [word for word in shlex.split(command) if not is_under(key_of(word), [*overrides, "output_dir"])]
    return shlex.join([*kept, *dict.fromkeys(overrides.values()), f"output_dir={folder}"]) if kept else None
