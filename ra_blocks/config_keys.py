"""The dotted keys of a run's config, and which of them decide a result."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

NEUTRAL_KEYS = (
    "output_dir",
    "logger",
    "saving",
    "recipe",
    "cluster",
    "hydra",
    "speed",
    "data.workers",
    "data.download",
    "eval.batch_size",
)
"""Config keys that decide nothing about a result."""

LOCATION_KEYS = (
    "data.root",
    "data.generated",
    "data.cifar10_1",
    "data.url",
    "data.checksum",
    "model.path",
    "model.file",
    "init_from",
)
"""Paths whose content a run's config also records, under `found`."""

LIST_KEYS = ("data.train_list", "data.test_list")
"""Such paths too, but a report names settings by them."""

ADDED_KEYS: dict[str, Any] = {}
"""Keys that some runs are older than, with the values that describe those runs."""


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith((f"{prefix}.", f"{prefix}/")) for prefix in prefixes)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def changes(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str] = ()) -> list[str]:
    """Each key outside `free` that differs, as `key (before → now)`."""
    before, now = flatten(before), flatten(now)
    changed = [key for key in now | before if before.get(key) != now.get(key) and not is_under(key, free)]
    return [f"{key} ({before.get(key)!r} → {now.get(key)!r})" for key in changed]
