"""Networks as plain data, so that a checkpoint can rebuild its own without running code."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import nn

from ra_blocks.attacks.classifier import Statistics
from ra_blocks.errors import InputError
from ra_blocks.models.network import RaNet
from ra_blocks.models.parts import BUILT_IN_BLOCKS, BUILT_IN_STEMS
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.models.timm_classifier import TimmClassifier, check_timm_name

# Arguments of `timm.create_model` that would make it open other files.
_LOADING_ARGS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def describe(model: nn.Module) -> dict[str, Any]:
    model = uncompiled(model)
    if type(model) is RaNet:
        return {"kind": "spec", "spec": model.spec.to_dict(), "global_pool": model.head.global_pool.pool_type}
    if type(model) is TimmClassifier:
        args = {k: v for k, v in model.description["args"].items() if k not in _LOADING_ARGS}
        return {"kind": "timm", **model.description, "args": args}
    return {"kind": "custom", "class": type(model).__qualname__}


def structure(model: RaNet) -> str:
    """A checksum of the network's layers.

    Two specs have the same checksum if they build the same layers, as when two SE ratios round to one width.
    """
    spec = model.spec
    # What registered parts make of a spec need not show when they are printed.
    is_built_in = spec.stem in BUILT_IN_STEMS and spec.block in BUILT_IN_BLOCKS
    layers = repr((model, is_built_in or spec)).replace("SyncBatchNorm", "BatchNorm2d")
    return hashlib.sha256(layers.encode()).hexdigest()[:12]


def builder(description: Mapping[str, Any], **overrides: Any) -> Callable[[], nn.Module]:
    """Read a description, and return a function that builds its network with fresh weights.

    Building is a step of its own because it can run the user's registered parts, whose errors must not be
    taken for a damaged description. `overrides` replace spec fields, or a timm model's statistics.
    """
    if description["kind"] == "spec":
        spec = NetworkSpec.from_dict(description["spec"]).replace(**overrides)
        return functools.partial(RaNet, spec, global_pool=description.get("global_pool", "avg"))
    if description["kind"] == "timm":
        if refused := sorted(_LOADING_ARGS & set(description["args"]) | set(overrides) - {"mean", "std"}):
            raise InputError(f"a saved timm model does not take {', '.join(refused)}")
        data = {key: description[key] for key in ("input_size", "mean", "std")} | overrides
        return functools.partial(
            TimmClassifier, name=check_timm_name(description["name"]), **data, **description["args"]
        )
    raise InputError(
        f"its network is a {description.get('class')}, whose code is not in the file. "
        "Add model=python model.file=FILE.py to `ra eval`, or pass it as load_model(path, into=model)"
    )


def statistics_behind(description: Mapping[str, Any], loader: Statistics | None) -> dict[str, list[float]]:
    """The `mean` and `std` with which the described network does the loader's normalising and its own."""
    own = description.get("spec", description)
    if loader is None or "mean" not in own:
        return {}
    mean, std = (np.asarray(own[key]) * loader.std for key in ("mean", "std"))
    return {"mean": (mean + loader.mean).tolist(), "std": std.tolist()}
