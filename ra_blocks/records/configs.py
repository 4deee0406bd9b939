"""What each config key means for resuming, naming, reports and searches, and how configs are compared.

Keys are dotted, and a key stands for all that lies under it. One that is not listed decides the result.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import Flag, auto
from typing import Any, NamedTuple

from ra_blocks.core.arguments import some_of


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
    "found.defaults": Role.NEUTRAL,
    "found.shortened": Role.NEUTRAL,
    "found.code": Role.ADJUSTABLE | Role.BOOKKEEPING,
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
    "method.teacher": Role.VERBATIM | Role.LOCATION,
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
    "data.group": Role.VERBATIM,
    **{f"data.{split}_dir": Role.VERBATIM | Role.LOCATION for split in ("train", "val", "test")},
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
    "found.teacher": "method.teacher",
    "found.extended_at": "extend_from",
    "found.cached": "data.cache",
}
"""Each recorded checksum, with the key that says where its content lay."""

_NOT_IN_LAYERS = ("model.drop_rate", "model.drop_path_rate", "model.retrofit.relax_over")

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each key that differs."""


def keys_with(roles: Role) -> list[str]:
    """The keys that have any of `roles`."""
    return [key for key, own in ROLES.items() if own & roles]


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith((f"{prefix}.", f"{prefix}/")) for prefix in prefixes)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def compare_configs(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str] = ()) -> Changes:
    """What differs outside the keys `free`. A key that one config lacks counts as null there."""
    before, now = flatten(before), flatten(now)
    values = {key: (before.get(key), now.get(key)) for key in now | before if not is_under(key, free)}
    return {key: (old, new) for key, (old, new) in values.items() if old != new}


def list_changes(changes: Changes, limit: int = 8) -> str:
    def shown(key: str, old: object, new: object) -> str:
        is_checksum = is_under(key, ["found.data"])
        return f"{key} (the images have changed)" if is_checksum else f"{key} ({old!r} → {new!r})"

    return some_of([shown(key, *change) for key, change in changes.items()], limit)


class Candidate(NamedTuple):
    """`structure` is the checksum of the network's layers, and `config` is flat."""

    name: str
    structure: str
    config: Mapping[str, Any]


def duplicate_warnings(candidates: Iterable[Candidate], keys: Iterable[str]) -> list[str]:
    """A warning for each group of candidates that have the same layers and are trained alike.

    Args:
        keys: The config keys that vary. Those of the model are left out, since `structure` stands for them.
    """
    compared = [key for key in keys if not is_under(key, ("model", "variant"))]
    groups = defaultdict(list)
    for name, structure, config in candidates:
        groups[structure, repr([config.get(key) for key in (*compared, *_NOT_IN_LAYERS)])].append(name)
    return [f"These round to the same network: {'; '.join(n)}." for n in groups.values() if len(n) > 1]
