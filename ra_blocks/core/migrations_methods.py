"""What older checkpoints say of their method and their callbacks, in today's terms."""

import math
from collections.abc import Mapping
from typing import Any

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


def migrate_best_checkpoint_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 kept no clean accuracy of the best epoch. With an infinite one, a tie changes nothing."""
    return {"best_clean": math.inf, **state}


def migrate_resuming_state(checkpoint: Mapping[str, Any], accumulated: int) -> dict[str, Any]:
    """Release 0.1 skipped no files, and only its run's config says how many batches it `accumulated`."""
    return {"accumulated": accumulated, "skipped_files": [], **checkpoint}
