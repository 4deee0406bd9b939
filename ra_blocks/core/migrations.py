"""Every older format: what earlier releases stored, in today's form. Readers apply these as they read."""

import copy
import math
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ra_blocks.core.arguments import check_mapping
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.text import read_yaml

# Configs.

ADDED_KEYS: dict[str, Any] = {
    "callbacks": None,
    "optimizer.layer_decay": None,
    "optimizer.args": None,
    "data.rotation": 0,
    **dict.fromkeys(("data.rand_augment", "data.idbh", "data.transforms")),
    **dict.fromkeys(("data.mixup", "data.cutmix"), 0.0),
    "collapse.samples": 64,
    "collapse.recover": None,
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


DEFAULTS_VERSION = 2
"""What a run records as `found.defaults`. Those of releases 0.1 and 0.2 have none."""

_CHANGED_SINCE_0_2 = ("data.flip",)
_CORRECTED_IN_RECIPES_OF_0_1 = (
    *("data.rotation", "data.pad_mode", "data.generated_share", "data.phases", "model.mean", "model.std"),
    *("optimizer.decay_on", "schedule.knots", "eval.suite", "eval.samples", "eval.options", "eval.also"),
)
_TUNED_IN_THE_SPRINT_OF_0_2 = (
    *("method.noise_ratio", "method.step_ratio", "method.eps_warmup_epochs"),
    *("optimizer.momentum", "optimizer.weight_decay"),
)


def changed_defaults(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys that had other values in `conf/` when this run began. There are none for a run of today.

    Args:
        config: As its file has it, without the added keys.
    """
    if "defaults" in check_mapping("found", config.get("found") or {}):
        return ()
    recipe = config.get("recipe")
    if "extend_from" not in config and recipe:
        return _CHANGED_SINCE_0_2 + _CORRECTED_IN_RECIPES_OF_0_1
    is_sprint = isinstance(recipe, Mapping) and "for the fewest passes" in str(recipe.get("source"))
    return _CHANGED_SINCE_0_2 + (_TUNED_IN_THE_SPRINT_OF_0_2 if is_sprint else ())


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


# Checkpoints.

_MODULES_OF_0_2 = ("lightning_modules.methods.", "ra_blocks.attacks.")


def migrate_method_settings(value: Any) -> Any:
    """Release 0.2 named an optimiser, schedule or attack by its module's path, at any depth of `value`.

    Its `Fast` also had the setting `escalate`.
    """
    if type(value) in (list, tuple):
        return type(value)(map(migrate_method_settings, value))
    if type(value) is not dict:
        return value
    if value.keys() == {"class_path", "init_args"} and str(value["class_path"]).startswith(_MODULES_OF_0_2):
        arguments = {name: item for name, item in value["init_args"].items() if name != "escalate"}
        value = {"class_path": value["class_path"].rpartition(".")[2], "init_args": arguments}
    return {key: migrate_method_settings(item) for key, item in value.items()}


def method_of_0_1(header: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Release 0.1 kept a method's settings in its run's config alone. This is their entry for the header."""
    if (run := RunFolder.of_checkpoint(checkpoint)) is None:
        return {}
    config = check_mapping(str(run.config), read_yaml(run.config, is_typed=False))
    parts = ("method", "optimizer", "schedule", "validation", "model")
    method, optimizer, schedule, attack, model = (
        dict(check_mapping(f"{part} in {run.config}", config.get(part) or {})) for part in parts
    )
    budget = {"eps": header["eps"], "norm": header["norm"]}
    ratio, target = attack.pop("step_ratio", None), str(schedule.pop("_target_", ""))
    attack |= budget | {"step_size": ratio and ratio * header["eps"], "early_stop": True}
    name = str(method.pop("_target_", "")).rpartition(".")[2]
    is_ours = target.startswith("lightning_modules.")
    ours = {"class_path": target.rpartition(".")[2], "init_args": schedule}
    arguments = {
        key: {"unsaved": value["_target_"]} if isinstance(value, dict) and "_target_" in value else value
        for key, value in method.items()
    }
    arguments |= budget | {
        "model": {"class_path": "network"},
        "seed": config.get("seed"),
        "optimizer": {"class_path": "Optimizer", "init_args": optimizer},
        "schedule": ours if is_ours else {"unsaved": target},
        "validation_attack": {"class_path": "PGD", "init_args": attack},
    }
    rates = ("drop_rate", "drop_path_rate") if header["model"]["kind"] == "spec" else ()
    drop_rates = {rate: model[rate] for rate in rates if rate in model}
    return {"method": {"class": name, "arguments": arguments, "changed": {}, "drop_rates": drop_rates}}


def migrate_training_state(checkpoint: Mapping[str, Any], key: str, header: str) -> dict[str, Any]:
    """Releases 0.1 and 0.2 trained no auxiliary head, and had no defaults for trained weights.

    In 0.2, any attribute `lr` was the rate.
    """
    is_from_0_2 = "method" in checkpoint.get(header, {}) and "hyper_parameters" in checkpoint
    former = {"auxiliary_weight": 0.0, "is_lr_assigned": is_from_0_2, "fine_tunes": False}
    return former | (checkpoint.get(key) or {})


def migrate_best_checkpoint_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 kept no clean accuracy of the best epoch. With an infinite one, a tie changes nothing."""
    return {"best_clean": math.inf, **state}


def migrate_guard_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """The guard of releases 0.1 and 0.2 stopped a run, which now goes on. It also kept the best epoch."""
    message = state["message"] and state["message"].replace(" and was stopped", "")
    return {key: value for key, value in state.items() if key != "best_epoch"} | {"message": message}


def migrate_resuming_state(checkpoint: Mapping[str, Any], accumulated: int) -> dict[str, Any]:
    """Release 0.1 skipped no files, and only its run's config says how many batches it `accumulated`."""
    return {"accumulated": accumulated, "skipped_files": [], **checkpoint}


# Networks.

PICKLED_NAMES = {
    "ra_blocks.layers.normalize.Normalize": "ra_blocks.layers.normalization.Normalize",
    "ra_blocks.layers.relaxing.Change": "ra_blocks.models.edits.Change",
    "ra_blocks.layers.relaxing.RelaxingActivation": "ra_blocks.models.edits.RelaxingActivation",
    "ra_blocks.layers.relaxing.settle": "ra_blocks.models.edits._settle_all",
    "ra_blocks.layers.rerouting._new_rerouted": "ra_blocks.models.edits._new_rerouted",
    "ra_blocks.layers.robust_res_block.RobustResBlock": "ra_blocks.layers.blocks.RobustResBlock",
    "ra_blocks.layers.squeeze_excite.IdentitySqueezeExcite": "ra_blocks.models.edits.IdentitySqueezeExcite",
    "ra_blocks.layers.stems.OverlappingPatches": "ra_blocks.models.edits.OverlappingPatches",
    "ra_blocks.models.part_args.PartArgs": "ra_blocks.models.spec.PartArgs",
}
"""What a network that was pickled whole by release 0.2 refers to, and where each of those is now."""


def migrate_spec(
    spec: Mapping[str, Any], registered_stem_reduction: Callable[[], int | None]
) -> dict[str, Any]:
    """Release 0.1 wrote no `first_stride`, and gave the first stage stride 2 after a user's stem of stride 1.

    Args:
        registered_stem_reduction: Gives the factor by which the spec's stem downsamples, or `None` for one of
            ours. Only the stem's code can tell, so it is called only where the answer matters.
    """
    if "first_stride" not in spec and registered_stem_reduction() == 1:
        return {**spec, "first_stride": 2}
    return dict(spec)


def migrate_preprocessing(header: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A checkpoint of release 0.1 does not say how its images were resized, but its run's config does."""
    run = None if "preprocessing" in header else RunFolder.of_checkpoint(checkpoint)
    if run is None:
        return dict(header)
    config = check_mapping(str(run.config), read_yaml(run.config, is_typed=False))
    data = check_mapping(f"data in {run.config}", config.get("data", {}))
    if not str(data.get("_target_")).startswith("lightning_modules.data."):
        return dict(header)
    stated = {"resize": data.get("resize"), "interpolation": data.get("interpolation", "bilinear")}
    return {**header, "preprocessing": stated}


# Results.

_CODES_BY_PREFIX = {
    "Vanishing gradients": "vanishing_gradients",
    "Unbounded budget": "unbounded_budget",
    "Black box": "black_box",
    "Masked gradients": "masked_gradients",
    "Random outputs": "masked_gradients",  # Release 0.1 attacked a random model without EOT.
    "Reduced": "reduced",
    "Not a transfer": "own_source",
}


def _warning_code(warning: str) -> str | None:
    """Releases 0.1 and 0.2 stored a warning's text alone."""
    if "It weakens these attacks." in warning:
        return "weakening_head"
    return next((code for prefix, code in _CODES_BY_PREFIX.items() if warning.startswith(prefix)), None)


def _outdated_protocol(result: Mapping[str, Any]) -> str | None:
    # `fast` had its first stage alone in release 0.1, and under `escalate=False` in 0.2.
    if result["suite"] == "fast" and any(
        attack["name"] == "fast" and "protocol" not in attack["settings"] for attack in result["attacks"]
    ):
        return "fast 0.1"
    # Release 0.1 kept no score for each image, so its headline cannot become the mean over corruptions.
    if result["suite"] == "corruptions" and "robust_shares" not in result["images"]:
        return "the worst corruption"
    return None


def migrate_result(result: Mapping[str, Any]) -> dict[str, Any]:
    """A result's content with `warning_codes`, and with `outdated` as the `Result` has it."""
    codes = {text: code for text in result["warnings"] if (code := _warning_code(text))}
    return {"warning_codes": codes, **result, "outdated": _outdated_protocol(result)}


def successor_folder(protocol: Mapping[str, Any]) -> str | None:
    """Where to keep progress beside that of release 0.1 or 0.2, if today's chunks cannot join it.

    Their AutoAttack had no DLR attack for a few classes, and they attacked each of several budgets anew.
    """
    if protocol.get("suite") == "autoattack" and not {"apgd-t", "apgd-dlr"} & set(protocol["attacks"]):
        return "all-attacks"
    has_no_distances = protocol.get("budgets") and not (protocol.get("limit") or protocol.get("random_draws"))
    return "distances" if has_no_distances else None


def migrate_chunk(chunk: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 left no attack out, and the `fast` of 0.2 had no stage for hard choices."""
    own = chunk["columns"]
    added = {
        f"{kind}/choices": own[key].new_zeros(len(own[key]))
        for kind in ("passes", "broken")
        if (key := f"{kind}/bpda") in own
    }
    return {"left_out": {}, **chunk, "columns": added | own}


def context_with_command_fields(context: Mapping[str, Any]) -> Mapping[str, Any]:
    """A result's context with `overrides` and `transfer_source`, which releases 0.1 and 0.2 did not store.

    Both stay absent if the command cannot be split into words.
    """
    if "overrides" in context or "transfer_source" in context:
        return context
    try:
        words = shlex.split(context.get("command", ""))
    except ValueError:  # The quotes of an edited command may not match.
        return context
    fields: dict[str, Any] = {"overrides": [word for word in words if "=" in word or word.startswith("~")]}
    for word in words:
        if typed := re.fullmatch(r"\+*transfer\.source=['\"]?(.+?)['\"]?", word):
            fields["transfer_source"] = typed[1]
    return {**context, **fields}


# Searches.


def migrate_analyses(analyses: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 analysed no subspaces, learning curves or correlations with corruptions."""
    return {"subspaces": {}, "curves": {}, "corruption_spearman": {}} | analyses


def migrate_fast_columns(row: dict[str, Any]) -> dict[str, Any]:
    """The row of a run that release 0.1's weaker `fast` scored, for a table that also has today's `fast`."""
    return {f"{key}_0_1" if key.endswith("_fast") else key: value for key, value in row.items()}
