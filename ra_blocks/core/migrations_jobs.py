"""The configs of runs and searches that earlier releases recorded, in today's keys."""

import copy
from collections.abc import Mapping
from typing import Any

ADDED_KEYS: dict[str, Any] = {
    "callbacks": None,
    "optimizer.layer_decay": None,
    "optimizer.args": None,
    "data.rotation": 0,
    **dict.fromkeys(("data.rand_augment", "data.idbh", "data.transforms")),
    **dict.fromkeys(("data.mixup", "data.cutmix"), 0.0),
    "collapse.samples": 64,  # It can only stop a run that has collapsed.
    "data.short_side": None,
    "data.cache": None,
    "data.skip_unreadable": False,
    "extend_from": None,
    "eval.options": None,
    "eval.also": None,
    **{f"model.{key}": None for key in ("block_args", "stem_args", "norm_layer", "first_stride")},
    **{f"model.{key}": None for key in ("params", "macs", "multiple", "retrofit", "final_norm")},
}
"""Config keys that some runs are older than, with the values that describe those runs."""


def with_added_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config, or a search's flat one, with the newer keys and without those that are gone."""
    config = copy.deepcopy(dict(config))
    _drop_escalate(config)
    for key, value in ADDED_KEYS.items():
        group, _, name = key.rpartition(".")
        if isinstance(section := config.get(group), dict):
            section.setdefault(name, value)
        elif not any(f"{old}.".startswith(f"{key}.") for old in config):
            config[key] = value
    return config


def _drop_escalate(config: dict[str, Any]) -> None:
    """Release 0.2 could ask for the `fast` of 0.1. A result that was measured so says that itself."""
    config.pop("eval.options.fast.escalate", None)
    match config:
        case {"eval": {"options": {"fast": {"escalate": _} as fast} as options} as scoring}:
            del fast["escalate"]
            scoring["options"] = {suite: own for suite, own in options.items() if own} or None


def first_accumulation(config: Mapping[str, Any]) -> int:
    """The accumulation steps that a run began with, which the checkpoints of release 0.1 do not state."""
    key = "accumulate_grad_batches"
    events = config.get("found", {}).get("events") or ()
    changes = (event.get("changes", {}).get(f"trainer.{key}") for event in events)
    return next((change[0] for change in changes if change), config.get("trainer", {}).get(key, 1))


def without_added_keys(group: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """A section without the newer keys that it leaves as they were. Its checksum names stored results."""
    return {key: value for key, value in section.items() if value != ADDED_KEYS.get(f"{group}.{key}", ...)}
