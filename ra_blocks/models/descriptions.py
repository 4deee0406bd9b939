"""Networks as plain data, so that a checkpoint can rebuild its own without running code."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import timm
import torch
from timm.models import get_model_args
from torch import nn

from ra_blocks.attacks.classifier import Statistics
from ra_blocks.attacks.guard import device_of, kept_random_state
from ra_blocks.core.errors import InputError
from ra_blocks.models.edits import apply_edits, edits_of
from ra_blocks.models.network import RaNet
from ra_blocks.models.parts import BLOCKS, STEMS
from ra_blocks.models.sameness import fingerprint, gives_same_outputs, layer_kinds, weightless_layers
from ra_blocks.models.spec import saved_spec
from ra_blocks.models.timm_classifier import TimmClassifier, check_timm_name
from ra_blocks.models.tracing import stated_size
from ra_blocks.models.weights import load_weights, named_as

# Arguments of `timm.create_model` that would make it open other files.
LOADING_ARGS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}

_PROVEN: set[tuple[str, str | None]] = set()
"""Descriptions that rebuilt a network, each with its fingerprint, so that a run checks this only once."""


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _as_custom(model: nn.Module) -> dict[str, Any]:
    return {"kind": "custom", "class": type(model).__qualname__}


def claim(model: nn.Module) -> dict[str, Any]:
    """The description of what the network was built as. Its layers may have been changed since."""
    model = uncompiled(model)
    if type(model) is RaNet:
        return _of_ours(model)
    if type(model) is TimmClassifier:
        args = {k: v for k, v in model.description["args"].items() if k not in LOADING_ARGS}
        args["num_classes"] = model.network.num_classes
        return {"kind": "timm", **model.description, "args": args} | _retrofit_of(model.network)
    return _as_custom(model)


def _retrofit_of(model: nn.Module) -> dict[str, Any]:
    return {"retrofit": edits} if (edits := edits_of(model)) else {}


def _of_ours(model: RaNet) -> dict[str, Any]:
    pooling = getattr(getattr(model.head, "global_pool", None), "pool_type", "avg")
    return {"kind": "spec", "spec": model.spec.to_dict(), "global_pool": pooling} | _retrofit_of(model)


def _candidate(model: nn.Module) -> dict[str, Any]:
    """The claim, or a guess for a subclass of `RaNet` and for a network straight from timm."""
    if isinstance(model, RaNet) and type(model) is not RaNet:
        return _of_ours(model) | {"subclass": type(model).__qualname__}
    config = getattr(model, "pretrained_cfg", {}) if hasattr(model, "get_classifier") else {}
    name = config.get("architecture")
    if type(model) is RaNet or name is None or not timm.is_model(name):
        return claim(model)
    args, size = get_model_args(model), stated_size(model) or (224, 224)
    args.setdefault("in_chans", 3)
    if tag := config.get("tag"):
        name = f"{name}.{tag}"
    described = {"kind": "timm_network", "name": name, "args": args, "input_size": list(size)}
    return described | _retrofit_of(model)


def _rebuilds(description: dict[str, Any], model: nn.Module) -> bool:
    text, checksum = json.dumps(description), fingerprint(model)
    if (text, checksum) in _PROVEN:
        return True
    with kept_random_state(device_of(model)), torch.inference_mode(False):
        twin = builder(description)()
        load_weights(twin, named_as(twin, model.state_dict()))
    if checksum is not None and fingerprint(twin) == checksum:
        _PROVEN.add((text, checksum))
        return True
    data = description["spec"] if "spec" in description else {**description["args"], **description}
    shape = (data["in_chans"], *data["input_size"])
    return layer_kinds(twin) == layer_kinds(model) and gives_same_outputs(model, twin, shape)


def describe(model: nn.Module) -> dict[str, Any]:
    """Describe a network. Unless the description is seen to rebuild it, it is described as custom."""
    model = uncompiled(model)
    with suppress(Exception):  # Whatever stops the rebuilding must not stop the saving.
        description = _candidate(model)
        if description["kind"] != "custom" and _rebuilds(description, model):
            return json.loads(json.dumps(description))
    return _as_custom(model) | {"layers": weightless_layers(model)}


def is_plain_spec(description: Mapping[str, Any]) -> bool:
    """Whether the description's spec says all about the network."""
    return "spec" in description and not description.keys() & {"retrofit", "subclass"}


def structure(model: RaNet) -> str:
    """A checksum of the network's layers.

    Two specs have the same checksum if they build the same layers, as when two SE ratios round to one width.
    """
    spec = model.spec
    # What registered parts make of a spec need not show when they are printed.
    is_built_in = spec.stem in STEMS.built_in and spec.block in BLOCKS.built_in
    layers = repr((model, is_built_in or spec)).replace("SyncBatchNorm", "BatchNorm2d")
    return hashlib.sha256(layers.encode()).hexdigest()[:12]


def _subclass(name: str) -> type[RaNet]:
    """The latest subclass of `RaNet` that the program defined by that name. Nothing is imported for it."""
    found: list[type[RaNet]] = RaNet.__subclasses__()
    for kind in found:  # The list grows, so that subclasses of subclasses are visited too.
        found += kind.__subclasses__()
    if named := [kind for kind in found if kind.__qualname__ == name]:
        return named[-1]
    raise InputError(
        f"its network is a {name}, a subclass of RaNet. Import the module that defines it (imports=MODULE), "
        "or pass the network as load_model(path, into=model)"
    )


def builder(description: Mapping[str, Any], **overrides: Any) -> Callable[..., nn.Module]:
    """Read a description, and return a function that builds its network with fresh weights.

    Building is a step of its own because it can run the user's registered parts, whose errors must not be
    taken for a damaged description. `overrides` replace spec fields, or a timm model's statistics.
    """
    kind, edits = description["kind"], description.get("retrofit", [])
    if kind == "spec":
        spec = saved_spec(description["spec"]).replace(**overrides)
        build = _subclass(description["subclass"]) if "subclass" in description else RaNet
        pooling = {} if (name := description.get("global_pool", "avg")) == "avg" else {"global_pool": name}
        return lambda **rates: apply_edits(build(spec, **pooling, **rates), edits)
    if kind not in ("timm", "timm_network"):
        raise InputError(
            f"its network is a {description.get('class')}, whose code is not in the file or whose layers "
            "were edited. Add model=python model.file=FILE.py to `ra eval`, or pass it as "
            "load_model(path, into=model)"
        )
    statistics = ("mean", "std") if kind == "timm" else ()
    if refused := sorted((LOADING_ARGS & set(description["args"])) | (set(overrides) - set(statistics))):
        raise InputError(f"a saved timm model does not take {', '.join(refused)}")
    data = {key: description[key] for key in ("input_size", *statistics)} | overrides
    name, args = check_timm_name(description["name"]), dict(description["args"])

    def build_from_timm() -> nn.Module:
        model = TimmClassifier(name, **data, **args)
        apply_edits(model.network, edits)
        return model if kind == "timm" else model.network

    return build_from_timm


def statistics_behind(description: Mapping[str, Any], loader: Statistics | None) -> dict[str, list[float]]:
    """The `mean` and `std` that combine the loader's normalisation with the described network's own."""
    own = description.get("spec", description)
    if loader is None or "mean" not in own:
        return {}
    mean, std = (np.asarray(own[key]) * loader.std for key in ("mean", "std"))
    return {"mean": (mean + loader.mean).tolist(), "std": std.tolist()}
