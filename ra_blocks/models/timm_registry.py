"""Our networks in timm's registry."""

import functools
import re
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import timm
from timm.models import (
    DefaultCfg,
    PretrainedCfg,
    build_model_with_cfg,
    register_model,
    resolve_pretrained_cfg,
)
from timm.models._features import FeatureGetterNet
from torch import nn

from ra_blocks.core.errors import InputError, first_line
from ra_blocks.models import mnist, published
from ra_blocks.models.cost import part_costs
from ra_blocks.models.descriptions import LOADING_ARGS
from ra_blocks.models.edits import EDITS, apply_edits
from ra_blocks.models.loading import EXPORTED_WEIGHTS, read_saved_model
from ra_blocks.models.nares import WRN_34_10, nares_spec
from ra_blocks.models.network import RaNet
from ra_blocks.models.presets import PRESETS, REGISTERED, SHIPPED, SHIPPED_FOLDER, get_spec, timm_name
from ra_blocks.models.spec import FIELDS, NetworkSpec, saved_spec
from ra_blocks.models.timm_classifier import check_timm_name
from ra_blocks.models.weights import MisfitError, Weights, check_fit

GENERIC = "ra_net"
"""The architecture that takes any `spec=`, so that exported networks need no name of their own."""

NARES = "nares_wrn"
"""The architecture that takes `vector=[D1, W1, D2, W2, D3, W3]`."""

RETROFITTED = "ra_retrofit"
"""The architecture that takes another as `base=` with `base_args=`, and makes `edits=` to it."""

# timm reads both names from the module of each entry point.
__all__: list[str] = []
default_cfgs: dict[str, DefaultCfg] = {}


def _data_cfg(spec: NetworkSpec) -> dict[str, Any]:
    return {
        "input_size": (spec.in_chans, *spec.input_size),
        "pool_size": part_costs(spec, spec.depths, spec.widths)[-2].shape[1:],
        "num_classes": spec.num_classes,
        # The network normalises inside, so timm's transforms must not.
        "mean": (0.0,) * spec.in_chans,
        "std": (1.0,) * spec.in_chans,
        "interpolation": "bilinear",
        "crop_pct": 0.875 if min(spec.input_size) > 128 else 1.0,
        "first_conv": "stem.body.conv",
        "classifier": "head.fc",
    }


def _construct(cfg: NetworkSpec, **options: Any) -> RaNet:
    return RaNet(cfg, **options)


def _pretrained_weights(name: str, spec: NetworkSpec, cfg: PretrainedCfg, cache_dir: str | None) -> Weights:
    """The tensors of the file that `cfg` names. timm loads loosely once the classes change, so check here."""
    from huggingface_hub import hf_hub_download

    try:
        path = cfg.file or hf_hub_download(str(cfg.hf_hub_id), str(cfg.hf_hub_filename), cache_dir=cache_dir)
    except OSError as error:
        raise InputError(
            f"Cannot fetch {cfg.hf_hub_filename} from {cfg.hf_hub_id} on Hugging Face ({first_line(error)}). "
            "Check the connection, or download the file yourself and open it with load_model(FILE)."
        ) from None
    expected = RaNet(spec, device="meta")
    weights = read_saved_model(path, infer=False).for_network(expected)
    try:
        check_fit(expected, weights)
    except MisfitError as error:
        raise InputError(f"Cannot load {path} into {name}: {error}.") from None
    return weights


def _take_spec(name: str, default: NetworkSpec, options: dict[str, Any]) -> NetworkSpec:
    """The spec that the arguments of `timm.create_model` ask for. Those arguments leave `options`."""
    if name == NARES and "vector" in options:
        spec = nares_spec(options.pop("vector"))
    elif not isinstance(given := options.pop("spec", default), Mapping):
        spec = get_spec(given)
    else:
        is_from_export = options.get("pretrained_cfg") is not None
        spec = saved_spec(given) if is_from_export else NetworkSpec.from_dict(given)
    if options.get("se_ratio") is False:  # timm drops an argument that is `None`.
        options["se_ratio"] = None
    adapted_by_timm = ("in_chans", "num_classes")
    return spec.replace(**{f: options.pop(f) for f in FIELDS if f in options and f not in adapted_by_timm})


def _create(name: str, default: NetworkSpec, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    if isinstance(tag := options.get("pretrained_cfg"), str):
        default = SHIPPED.get(f"{name}.{tag}", default)
    spec = _take_spec(name, default, options)
    overlay = dict(options.pop("pretrained_cfg_overlay", None) or {})
    if spec != default and not isinstance(options.get("pretrained_cfg"), Mapping):
        overlay = _data_cfg(spec) | overlay
    cfg = resolve_pretrained_cfg(name, options.get("pretrained_cfg"), overlay)
    if pretrained and not cfg.source and not cfg.state_dict and (cfg.file or cfg.hf_hub_filename):
        overlay["state_dict"] = _pretrained_weights(name, spec, cfg, options.get("cache_dir"))

    stride = options.pop("output_stride", None)
    if stride and stride != (own := RaNet(spec, device="meta").feature_info[-1]["reduction"]):
        raise InputError(f"{name} has no dilated form, so its output_stride is {own}, not {stride}.")
    feature_cfg = {"flatten_sequential": True, "out_indices": tuple(range(len(spec.depths) + 1))}
    model: Any = build_model_with_cfg(
        _construct,
        name,
        pretrained,
        model_cfg=spec,
        pretrained_cfg_overlay=overlay,
        feature_cfg=feature_cfg | options.pop("feature_cfg", {}),
        **options,
    )
    model.pretrained_cfg.pop("state_dict", None)
    return model


def _base(base: str, base_args: Mapping[str, Any], **options: Any) -> nn.Module:
    if refused := sorted(LOADING_ARGS & base_args.keys()):
        raise InputError(f"A retrofitted model's base_args cannot hold {', '.join(refused)}.")
    return timm.create_model(check_timm_name(base), **{**base_args, **options})


def _edited(edits: Sequence[Mapping[str, Any]], **options: Any) -> nn.Module:
    model = apply_edits(_base(**options), edits)
    vars(model)[EDITS] = []  # They are among this architecture's arguments, and must not be made twice.
    return model


def _create_retrofitted(pretrained: bool, options: dict[str, Any]) -> nn.Module:
    options = {"base": "ra_net", "base_args": {}, "edits": []} | options
    features: dict[str, Any] = {}
    if options.get("features_only"):
        usual: Any = _base(options["base"], options["base_args"], features_only=True, device="meta")
        # Hooks find the features whatever the edits have wrapped or rerouted.
        kind = "getter" if isinstance(usual, FeatureGetterNet) else "hook"
        indices = usual.out_indices if kind == "getter" else usual.feature_info.out_indices
        features = {"feature_cls": kind, "no_rewrite": True, "out_indices": indices}
    return build_model_with_cfg(_edited, RETROFITTED, pretrained, feature_cfg=features, **options)


def _register_entry_point(
    name: str,
    create: Callable[[bool, dict[str, Any]], nn.Module],
    cfgs: Mapping[str, dict[str, Any]],
) -> None:
    """`cfgs` has timm's config for each tag. The first is the default."""

    def entry_point(pretrained: bool = False, **options: Any) -> nn.Module:
        return create(pretrained, options)

    entry_point.__name__ = entry_point.__qualname__ = name
    default_cfgs[name] = DefaultCfg(deque(cfgs), {tag: PretrainedCfg(**cfg) for tag, cfg in cfgs.items()})
    with warnings.catch_warnings(action="ignore"):  # timm warns when a name is registered again.
        globals()[name] = register_model(entry_point)


def _register(name: str, spec: NetworkSpec, **weights_cfg: str) -> None:
    own = {"peng2023" if weights_cfg else "untrained": _data_cfg(spec) | weights_cfg}
    shipped, is_default = {}, False
    for full_name, trained in SHIPPED.items():
        architecture, _, tag = full_name.partition(".")
        if architecture == name:
            file = str(SHIPPED_FOLDER / full_name / EXPORTED_WEIGHTS)
            shipped[tag] = _data_cfg(trained) | {"file": file, "license": "mit"}
            # Weights that were trained on other images than the preset's are never its default.
            is_default |= trained == spec
    cfgs = shipped if is_default else own | shipped
    _register_entry_point(name, functools.partial(_create, name, spec), cfgs)


def register_spec(name: str, spec: NetworkSpec) -> None:
    """Give a spec a name that `timm.create_model`, `RaNet`, `get_spec` and `cost` accept.

    The name lasts for this process. Registering it again replaces the spec.

    Args:
        name: A new name of lower-case letters, digits and underscores that starts with a letter.
        spec: The `NetworkSpec` that the name stands for.

    Raises:
        InputError: If the name is malformed, or is already that of a preset or a timm model.

    Examples:
        >>> import timm
        >>> from ra_blocks import get_spec, register_spec
        >>> register_spec("tiny_gelu_wrn", get_spec("ra_wrn_tiny").replace(activation="gelu"))
        >>> model = timm.create_model("tiny_gelu_wrn", num_classes=3)
        >>> model.spec.activation, model.num_classes
        ('gelu', 3)
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(f"A timm name has lower-case letters, digits and underscores, unlike {name!r}.")
    if name not in REGISTERED and (timm.is_model(name) or name in globals() or name in PRESETS):
        raise InputError(f"The name {name!r} is taken. Choose another.")
    if not isinstance(spec, NetworkSpec):
        raise InputError(f"spec must be a NetworkSpec, such as get_spec returns, not {spec!r}.")
    _register(name, spec)
    REGISTERED.add(name, spec)


def register_presets() -> None:
    for preset, spec in PRESETS.items():
        file = published.HUB_FILES.get(preset)
        source = {"hf_hub_id": published.HUB_REPOSITORY, "hf_hub_filename": file} if file else {}
        _register(timm_name(preset), spec, **source)
    _register(NARES, nares_spec(WRN_34_10))
    _register(GENERIC, PRESETS["ra_wrn_tiny"])
    _register_entry_point(RETROFITTED, _create_retrofitted, {"untrained": _data_cfg(PRESETS["ra_wrn_tiny"])})
    _register_entry_point(
        mnist.NAME,
        lambda pretrained, options: build_model_with_cfg(mnist.MnistNet, mnist.NAME, pretrained, **options),
        {"untrained": mnist.DATA_CFG},
    )
