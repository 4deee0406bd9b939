"""What each config key means for resuming, naming, reports and searches. It is said here and nowhere else.

Keys are dotted, and a key stands for all that lies under it. One that is not listed decides the result.
"""

import copy
from collections.abc import Collection, Iterable, Mapping
from enum import Flag, auto
from typing import Any


class Role(Flag):
    NEUTRAL = auto()
    """It decides nothing about a result, so it may change when a run resumes."""
    ROUNDING = auto()
    """It changes only the rounding. A report tells runs apart by it where they differ in nothing else."""
    ADJUSTABLE = auto()
    """It bears on a result, and may change when a run resumes all the same. The run records that it did."""
    PATH = auto()
    """Its value is taken as typed, whatever Hydra's grammar makes of it, and is made an absolute path."""
    VERBATIM = auto()
    """Its value is taken as typed, and recorded so."""
    LOCATION = auto()
    """It says where something lies. What was there is recorded under `found`, so it may move."""
    LISTING = auto()
    """A file that chooses images. It may move too, but reports and searches tell settings apart by it."""
    SCORING = auto()
    """It bears on the final score alone, so it may change until the run is scored."""
    BOOKKEEPING = auto()
    """Runs that differ only in it belong to one setting of a report."""
    TRAINING_ONLY = auto()
    """A data key that has no bearing on an evaluation."""
    CHOICE = auto()
    """It tells the choices of a config group apart. Reports prefer these for names, in the order below."""
    PLACEMENT = auto()
    """It says how a batch is shared out. A report tells runs apart by it only as it does for `ROUNDING`."""
    LENGTH = auto()
    """It says how long a run trains. A figure joins the settings that differ only in it by one line."""


_TRAINING_ONLY = (
    "batch_size drop_last train_size generated_share phases short_side "
    "crop_padding pad_mode flip rotation resized_crop color_jitter lighting "
    "rand_augment idbh mixup cutmix transforms"
)
_PLACEMENT = "accelerator devices num_nodes accumulate_grad_batches"

ROLES: dict[str, Role] = {
    "variant": Role.CHOICE,
    "data._target_": Role.CHOICE,
    "model.name": Role.CHOICE,
    "method._target_": Role.CHOICE,
    "optimizer.name": Role.CHOICE,
    "optimizer._target_": Role.CHOICE,
    "schedule._target_": Role.CHOICE,
    "output_dir": Role.NEUTRAL | Role.PATH,
    "logger": Role.NEUTRAL,
    "saving": Role.NEUTRAL,
    "recipe": Role.NEUTRAL,
    "cluster": Role.NEUTRAL,
    "hydra": Role.NEUTRAL,
    "speed": Role.NEUTRAL,
    "speed.channels_last": Role.ROUNDING,
    "speed.compile": Role.ROUNDING,
    **{f"trainer.{key}": Role.ADJUSTABLE | Role.PLACEMENT for key in _PLACEMENT.split()},
    "trainer.precision": Role.ADJUSTABLE,
    "found.cached": Role.ADJUSTABLE,
    "trainer.max_steps": Role.LENGTH,
    "trainer.max_epochs": Role.LENGTH,
    "trainer.check_val_every_n_epoch": Role.LENGTH,
    "found.extended_at": Role.LENGTH,
    "found.events": Role.NEUTRAL,
    "found.sampled": Role.NEUTRAL,
    "seed": Role.BOOKKEEPING,
    "scale": Role.BOOKKEEPING,
    "found.network": Role.BOOKKEEPING,
    "eval": Role.SCORING,
    "eval.batch_size": Role.NEUTRAL,
    "found.data.test": Role.SCORING,
    "init_from": Role.LOCATION | Role.PATH,
    "extend_from": Role.LOCATION | Role.PATH,
    "data.cache": Role.LOCATION | Role.PATH | Role.TRAINING_ONLY,
    "data.skip_unreadable": Role.NEUTRAL | Role.TRAINING_ONLY,
    "model.path": Role.LOCATION | Role.PATH,
    "model.file": Role.LOCATION | Role.PATH,
    "data.root": Role.LOCATION | Role.PATH,
    "data.generated": Role.LOCATION | Role.PATH | Role.TRAINING_ONLY,
    "data.cifar10_1": Role.LOCATION | Role.PATH,
    "data.url": Role.LOCATION,
    "data.checksum": Role.LOCATION,
    "data.train_list": Role.LISTING | Role.PATH,
    "data.test_list": Role.LISTING | Role.PATH,
    "data.labels": Role.VERBATIM,  # It can be relative to data.root.
    "data.download": Role.NEUTRAL,
    "data.workers": Role.NEUTRAL | Role.TRAINING_ONLY,
    **{f"data.{key}": Role.TRAINING_ONLY for key in _TRAINING_ONLY.split()},
    # Of `ra eval` and `ra search`.
    **dict.fromkeys(
        ("checkpoint", "corruptions.root", "transfer.source", "table", "space", "url"), Role.VERBATIM
    ),
}

FOUND_AT = {
    "found.data.train": "data.root",
    "found.data.val": "data.cifar10_1",
    "found.data.generated": "data.generated",
    "found.initial_weights": "init_from",
    "found.extended_at": "extend_from",
    "found.cached": "data.cache",
}
"""Each recorded checksum, with the key that says where its content lay."""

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
"""Keys that some runs are older than, with the values that describe those runs."""


def keys_with(roles: Role) -> list[str]:
    """The keys that have any of `roles`."""
    return [key for key, own in ROLES.items() if own & roles]


def with_added_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A recorded config, nested or flat, with the keys that are newer than it."""
    config, known = copy.deepcopy(dict(config)), flatten(config)
    for key, value in ADDED_KEYS.items():
        if not any(is_under(old, [key]) for old in known):
            group, _, name = key.rpartition(".")
            if isinstance(section := config.get(group), dict):
                section[name] = value
            else:
                config[key] = value
    return config


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith((f"{prefix}.", f"{prefix}/")) for prefix in prefixes)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str] = ()) -> list[str]:
    before, now = flatten(before), flatten(now)
    return [key for key in now | before if before.get(key) != now.get(key) and not is_under(key, free)]


def changes(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str] = ()) -> list[str]:
    """Each key outside `free` that differs, as `key (before → now)`."""
    before, now = flatten(before), flatten(now)
    return [f"{key} ({before.get(key)!r} → {now.get(key)!r})" for key in changed_keys(before, now, free)]
