"""Networks as plain data, so that a checkpoint can rebuild its own without running code.

A description's `kind` is `spec` for a `RaNet`, `timm` for a `TimmClassifier`, `timm_network` for a network
straight from timm, or `custom` for one that only its author's code can build. `retrofit` lists any edits.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import DropPath
from timm.models import get_model_args
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ra_blocks.attacks.classifier import Statistics
from ra_blocks.core.arguments import check_size
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import device_of, kept_random_state
from ra_blocks.layers.normalization import fit_statistics
from ra_blocks.models.edits import apply_edits, authors_class, edits_of
from ra_blocks.models.network import RaNet
from ra_blocks.models.parts import BLOCKS, STEMS
from ra_blocks.models.spec import OPTIONAL_FIELDS, plain, saved_spec
from ra_blocks.models.timm_classifier import TimmClassifier, check_timm_name
from ra_blocks.models.tracing import noted_image_shape, outputs_of, probe_images, same_outputs, stated_size
from ra_blocks.models.weights import named_as, uncompiled, uncompiled_name

# Arguments of `timm.create_model` that would make it open other files.
LOADING_ARGS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}

_IDLE_IN_EVAL = (nn.Identity, nn.modules.dropout._DropoutNd, DropPath)
_FIELDS_NOT_IN_SHAPES = (
    *("block", "stem", "stem_stride", "stem_activation", "activation", "omit_activations"),
    *("se_residual", "se_activation", "padding", "mean", "std"),
    *OPTIONAL_FIELDS,
)


def _as_custom(model: nn.Module) -> dict[str, Any]:
    return {"kind": "custom", "class": type(model).__qualname__}


def _retrofit_of(model: nn.Module) -> dict[str, Any]:
    return {"retrofit": edits} if (edits := edits_of(model)) else {}


def _of_ours(model: RaNet) -> dict[str, Any]:
    pooling = getattr(getattr(model.head, "global_pool", None), "pool_type", "avg")
    return {"kind": "spec", "spec": model.spec.to_dict(), "global_pool": pooling} | _retrofit_of(model)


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


def _likely_description(model: nn.Module) -> dict[str, Any]:
    """`describe_as_built`, or a guess for a subclass of `RaNet` and for a network straight from timm."""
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


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules, by the names that they have without `torch.compile`. Its wrappers are left out."""
    found = model.named_modules(remove_duplicate=False)
    return {uncompiled_name(f"{name}.")[:-1]: layer for name, layer in found}


def _kind(layer: nn.Module) -> str:
    if isinstance(layer, _IDLE_IN_EVAL):
        return "Identity"
    return authors_class(layer).__qualname__.replace("SyncBatchNorm", "BatchNorm2d").replace("2dAct", "Act2d")


def weightless_layers(model: nn.Module) -> dict[str, int]:
    """How many there are of each activation, pooling and other layer that a state dict does not show."""
    leaves = [layer for layer in _layers(model).values() if not (layer._modules or layer._parameters)]
    counts = Counter(
        _kind(layer) for layer in leaves if type(layer).__module__.startswith(("torch.", "timm."))
    )
    return {kind: counts[kind] for kind in sorted(counts) if kind != "Identity"}


def described_layers(description: Mapping[str, Any]) -> dict[str, int] | None:
    """`weightless_layers` of the described network, where that is known."""
    if needs_code(description):
        return description.get("layers")
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return weightless_layers(builder(description)())


def _layer_kinds(model: nn.Module) -> dict[str, str]:
    return {name: kind for name, layer in _layers(model).items() if (kind := _kind(layer)) != "Identity"}


def _probe(description: Mapping[str, Any], model: nn.Module) -> tuple[Tensor, list[Tensor]]:
    """Images that the network takes, and its outputs. Small ones come first, as each save pays for them."""
    fields = description.get("spec") or {**description["args"], **description}
    channels, size = (
        fields["in_chans"],
        check_size("input_size", fields.get("img_size") or fields["input_size"]),
    )
    stated = (channels, *size)
    for shape in ((channels, *(min(side, 64) for side in size)), noted_image_shape(model) or stated):
        with suppress(AssertionError, RuntimeError, ValueError):
            return (images := probe_images(model, shape, count=2)), outputs_of(model, images)
    return (images := probe_images(model, stated, count=2)), outputs_of(model, images)


class _Uninitialised(TorchFunctionMode):
    """Draws no weights for a network whose own are about to be replaced. That is most of building one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and func.__name__.endswith(("normal_", "uniform_")):
            return tensor
        return func(*args, **kwargs)


@torch.inference_mode(False)
def _is_equivalent(description: Mapping[str, Any], model: nn.Module) -> bool:
    """Whether the network that `description` builds, given the weights of `model`, computes the same.

    Outputs alone would not tell ReLU from ReLU6 while all values stay below 6, so the layers' classes must
    agree too.
    """
    with torch.autocast(device_of(model).type, enabled=False):
        images, outputs = _probe(description, model)
    with kept_random_state(images.device), _Uninitialised():
        rebuilt = builder(description)().to(images.dtype)
    # On the very same tensors, in the same memory layout, both run the same kernels and round alike.
    rebuilt.load_state_dict(named_as(rebuilt, model.state_dict()), assign=True)
    if _layer_kinds(rebuilt) != _layer_kinds(model):
        return False
    with torch.autocast(images.device.type, enabled=False):
        return same_outputs(outputs, outputs_of(rebuilt.to(images.device), images), 1e-5)


def describe(model: nn.Module) -> dict[str, Any]:
    """Describe a network. Unless the description is seen to rebuild it, it is described as custom."""
    model = uncompiled(model)
    with suppress(Exception):  # Whatever stops the rebuilding must not stop the saving.
        description = _likely_description(model)
        if description["kind"] != "custom" and _is_equivalent(description, model):
            return json.loads(json.dumps(description))
    return _as_custom(model) | {"layers": weightless_layers(model)}


def needs_code(description: Mapping[str, Any]) -> bool:
    """Whether only its author's code can build the network."""
    return description["kind"] == "custom" or "subclass" in description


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
        model = TimmClassifier(name, pretrained=False, **data, **args)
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


def _settings(description: Mapping[str, Any]) -> dict[str, Any]:
    """What decides a network's function and does not show in its tensors' shapes."""
    if description["kind"] == "spec":
        spec = saved_spec(description["spec"])
        fields = {field: plain(getattr(spec, field)) for field in _FIELDS_NOT_IN_SHAPES}
        return fields | {"global_pool": description.get("global_pool", "avg")}
    return {key: description[key] for key in ("mean", "std") if key in description}


def differences(stated: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """How two networks of one kind differ, in ways that loading one's weights into the other would miss."""
    if stated.get("kind") != own["kind"]:
        return []

    def is_same(key: str, first: Any, second: Any) -> bool:
        if key in ("mean", "std"):
            return np.allclose(fit_statistics(first, len(second)), second, rtol=0, atol=1e-6)
        return bool(first == second)

    mine = _settings(own)
    return [
        f"{key}={value}, not {mine[key]}"
        for key, value in _settings(stated).items()
        if not is_same(key, value, mine[key])
    ]
