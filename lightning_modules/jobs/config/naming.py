"""Folder names made from overrides, so that the same command finds the same folder."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable

from lightning_modules.jobs.config.overrides import key_of
from ra_blocks.records.keys import Role, is_under, keys_with

MAX_LENGTH = 120
_NEUTRAL_KEYS = tuple(keys_with(Role.NEUTRAL))


def folder_name(
    overrides: Iterable[str], default: str = "default", neutral: Collection[str] = _NEUTRAL_KEYS
) -> str:
    """One path component, safe in a shell, and the same in whatever order the overrides come."""
    latest = {key_of(o): o.lstrip("+") for o in overrides if not is_under(key_of(o), neutral)}
    exact = ",".join(sorted(latest.values()))
    readable = re.sub(r"(?<==)([\d.]+)/(\d+)(?=,|$)", r"\1over\2", exact)
    name = re.sub(r"[^\w.,=+-]+", "_", readable.replace("'", ""))
    # What was lost could be what tells two runs apart.
    if name != readable or len(name.encode()) > MAX_LENGTH:
        digest = hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:8]
        name = f"{name.encode()[:MAX_LENGTH].decode(errors='ignore').rstrip('_')}-{digest}"
    return name or default


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:8]
