"""Networks as plain data, so that a checkpoint can rebuild its own without running code."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import DropPath
from timm.models import get_model_args
from torch import nn

from ra_blocks.attacks.classifier import ABSORBED, Statistics
from ra_blocks.attacks.guard import device_of, kept_random_state, untouched
from ra_blocks.core.errors import InputError
from ra_blocks.models.edits import EDITS, apply_edits, authors_class, edits_of
from ra_blocks.models.network import RaNet
from ra_blocks.models.spec import BLOCKS, STEMS, saved_spec
from ra_blocks.models.timm_classifier import TimmClassifier, check_timm_name
from ra_blocks.models.tracing import probe_images, stated_size, tensors_in
from ra_blocks.models.weights import load_weights, named_as, uncompiled_name

# Arguments of `timm.create_model` that would make it open other files.
LOADING_ARGS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}

_PROVEN: set[tuple[str, str | None]] = set()
"""Descriptions that rebuilt a network, each with its fingerprint, so that a run checks this only once."""


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _as_custom(model: nn.Module) -> dict[str, Any]:
    return {"kind": "custom", "class": type(model).__qualname__}


def describe_as_built(model: nn.Module) -> dict[str, Any]:
    """The description of what the network was built as. Its layers may have been changed since."""
    model = uncompiled(model)
    if type(model) is RaNet:
        return _of_ours(model)
    if type(model) is TimmClassifier:
        args = {k: v for k, v in model.description["args"].items() if k not in LOADING_ARGS}
        args["num_classes"] = model.network.num_classes
        return {"kind": "timm", **model.description, "args": args} | _retrofit_of(model.network)
    return _as_custom(model)


claim = describe_as_built


def _retrofit_of(model: nn.Module) -> dict[str, Any]:
    return {"retrofit": edits} if (edits := edits_of(model)) else {}


def _of_ours(model: RaNet) -> dict[str, Any]:
    pooling = getattr(getattr(model.head, "global_pool", None), "pool_type", "avg")
    return {"kind": "spec", "spec": model.spec.to_dict(), "global_pool": pooling} | _retrofit_of(model)


def _candidate(model: nn.Module) -> dict[str, Any]:
    """What the network was built as, or a guess for a subclass of `RaNet` and for a network straight from timm."""
    if isinstance(model, RaNet) and type(model) is not RaNet:
        return _of_ours(model) | {"subclass": type(model).__qualname__}
    config = getattr(model, "pretrained_cfg", {}) if hasattr(model, "get_classifier") else {}
    name = config.get("architecture")
    if type(model) is RaNet or name is None or not timm.is_model(name):
        return describe_as_built(model)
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


_IDLE_IN_EVAL = (nn.Identity, nn.modules.dropout._DropoutNd, DropPath)
_TRAINING_SETTINGS = {"training", "momentum", "drop_rate", "drop_path_rate", "grad_checkpointing"}
_OWN_ATTRIBUTES = {*vars(nn.Module()), "retrofit_report", ABSORBED, EDITS, "pretrained_cfg", "default_cfg"}


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules, by the names that they have without `torch.compile`. Its wrappers are left out."""
    found = model.named_modules(remove_duplicate=False)
    return {uncompiled_name(f"{name}.")[:-1]: layer for name, layer in found}


def _kind(layer: nn.Module) -> str:
    if isinstance(layer, _IDLE_IN_EVAL):
        return "Identity"
    return authors_class(layer).__qualname__.replace("SyncBatchNorm", "BatchNorm2d").replace("2dAct", "Act2d")


def layer_kinds(model: nn.Module) -> dict[str, str]:
    return {name: kind for name, layer in _layers(model).items() if (kind := _kind(layer)) != "Identity"}


def weightless_layers(model: nn.Module) -> dict[str, int]:
    """How many there are of each activation, pooling and other layer that a state dict does not show."""
    leaves = [layer for layer in _layers(model).values() if not (layer._modules or layer._parameters)]
    counts = Counter(
        _kind(layer) for layer in leaves if type(layer).__module__.startswith(("torch.", "timm."))
    )
    return {kind: counts[kind] for kind in sorted(counts) if kind != "Identity"}


def _setting(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.detach().cpu().double().numpy().tobytes()).hexdigest()
    is_plain = value is None or isinstance(value, int | float | str)
    return value if is_plain else getattr(value, "__qualname__", type(value).__qualname__)


def fingerprint(model: nn.Module) -> str | None:
    """A checksum of the layers and their settings, without the weights. It is `None` if a layer has hooks."""
    parts = []
    for name, layer in _layers(model).items():
        if layer._forward_hooks or layer._forward_pre_hooks:
            return None
        if not isinstance(layer, _IDLE_IN_EVAL):
            settings = vars(layer) | {
                key: layer._buffers.get(key) for key in layer._non_persistent_buffers_set
            }
            keys = sorted(settings.keys() - _OWN_ATTRIBUTES - _TRAINING_SETTINGS)
            shapes = [None if p is None else tuple(p.shape) for p in layer._parameters.values()]
            parts.append((name, _kind(layer), shapes, [(key, _setting(settings[key])) for key in keys]))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def gives_same_outputs(model: nn.Module, twin: nn.Module, image_shape: Sequence[int]) -> bool:
    images = probe_images(model, image_shape, count=2)
    twin.to(images.device, images.dtype)
    with (
        untouched(model),
        untouched(twin),
        torch.no_grad(),
        torch.autocast(images.device.type, enabled=False),
    ):
        outputs, wanted = tensors_in(twin(images.clone())), tensors_in(model(images.clone()))
    tolerance = max(1e-5, 8 * torch.finfo(images.dtype).eps)
    return [t.shape for t in outputs] == [t.shape for t in wanted] and all(
        (found - expected).abs().max() <= tolerance * expected.abs().max()
        for found, expected in zip(outputs, wanted, strict=True)
    )
