"""The checkpoints that timm's training script writes."""

from typing import Any

import timm

from ra_blocks.core.tensor_files import Attributes


def trained_by_timm(arguments: object) -> dict[str, Any] | None:
    """The description of a network, from the arguments that timm's training script saves with it."""
    given = vars(arguments) if isinstance(arguments, Attributes) else {}
    name = given.get("model")
    if not (isinstance(name, str) and "crop_pct" in given and ":" not in name and timm.is_model(name)):
        return None
    shape = given.get("input_size") or [given.get("in_chans"), *[given.get("img_size")] * 2]
    options = {"num_classes": given.get("num_classes"), "global_pool": given.get("gp"), "in_chans": shape[0]}
    options |= {"bn_eps": given.get("bn_eps"), **(given.get("model_kwargs") or {})}
    return {
        "kind": "timm",
        "name": name,
        "args": {key: value for key, value in options.items() if value is not None},
        "input_size": list(shape[1:]) if shape[1] else None,
        **{key: given.get(key) and list(given[key]) for key in ("mean", "std")},
    }
