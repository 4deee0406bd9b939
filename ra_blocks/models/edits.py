"""The layers that a retrofit inserts, and the edits that insert them.

An edit is plain data, so that a checkpoint can list it. `design/retrofit.py` chooses the edits by tracing a
network. Loading only repeats them, and so cannot choose otherwise.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import device_of
from ra_blocks.layers.activations import Activation, create_activation
from ra_blocks.layers.normalization import create_norm
from ra_blocks.layers.squeeze_excite import SqueezeExcite

# Relaxing: an activation starts as the trained network's own, and turns into the smooth one in fine-tuning.

KINKED = ("relu", "relu6", "leaky_relu", "hardswish")
DEFAULT_SPAN = 0.3


class Change(NamedTuple):
    """The replacement of the function `old`, which is one of `KINKED`, by the activation named `new`.

    Attributes:
        slope: The slope below zero, where `old` is a leaky ReLU.
        inplace: Whether the network relies on the input being overwritten.
    """

    old: str
    new: str
    slope: float = 0.0
    inplace: bool = False


class RelaxingActivation(nn.Module):
    """The blend (1 − r)·old(x) + r·new(x), where r is the buffer `relaxed`.

    A blend starts as exactly the old function at any scale of x, and also where that is a ReLU6 or a
    hard swish. A sharpened SiLU would do neither.
    """

    relaxed: Tensor

    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change = change
        self.old, self.slope = check_choice("activation", change.old, KINKED), float(change.slope)
        self.overwrites = change.inplace
        self.new = create_activation(change.new)
        self.register_buffer("relaxed", torch.zeros(()))

    def extra_repr(self) -> str:
        return f"old={self.old}"

    def _old(self, x: Tensor) -> Tensor:
        """The old function. It calls ATen, since a rerouted module would send `F.relu` back here."""
        if self.old == "relu6":
            return torch.ops.aten.hardtanh(x, 0.0, 6.0)
        if self.old == "leaky_relu":
            return torch.ops.aten.leaky_relu(x, self.slope)
        if self.old == "hardswish":
            return torch.ops.aten.hardswish(x)
        return torch.ops.aten.relu(x)

    def forward(self, x: Tensor) -> Tensor:
        given = x.clone() if self.overwrites else x
        old = self._old(given)
        blend = torch.lerp(old, self.new(given).to(old.dtype), self.relaxed.to(old.dtype))
        return x.copy_(blend) if self.overwrites else blend


def _sites(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each activation that relaxes or has relaxed, with its parent and its name there."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if isinstance(getattr(child, "change", None), Change):
                yield parent, name, child


def _settle_site(parent: nn.Module, name: str, site: Any, *, is_done: bool) -> None:
    """Put the new activation itself at a site that is done, and the blend at one that is not.

    Both hold the buffer, so that the state dict is the same throughout. An activation with parameters stays
    in its blend, since their names would change.
    """
    is_blend = isinstance(site, RelaxingActivation)
    if is_blend and is_done and not (site.overwrites or site.new.state_dict()):
        other: Any = create_activation(site.change.new)
    elif not (is_blend or is_done):
        other = RelaxingActivation(site.change)
    else:
        return
    other.change = site.change
    other.register_buffer("relaxed", site.relaxed)
    parent.add_module(name, other.train(site.training))


def _settle_all(model: nn.Module, *_: object) -> None:
    """Give each site the layer that its buffer calls for. This is a hook for `load_state_dict`."""
    for parent, name, site in _sites(model):
        _settle_site(parent, name, site, is_done=not site.relaxed.is_meta and bool(site.relaxed >= 1))


def relaxation(model: nn.Module) -> float | None:
    """How far the least relaxed activation has come, or `None` for a network that has none that relaxes."""
    return min((float(site.relaxed) for _, _, site in _sites(model)), default=None)


def relax(model: nn.Module, fraction: float = 1.0) -> None:
    """Move a retrofitted network's activations from the old function towards the smooth one, in place.

    Our training methods call this themselves. In a loop of your own, raise `fraction` from 0 to 1 over
    about the first 30% of the steps. At 1 the network has plain `nn.SiLU` layers. The fraction is saved
    in the state dict.

    Args:
        model: What `retrofit` returned, or a module that holds it.
        fraction: 0 for the old activation, and 1 or more for the new one.

    Raises:
        InputError: If the network has no activation that relaxes.

    Examples:
        >>> import timm
        >>> from ra_blocks import relax, retrofit
        >>> model = retrofit(timm.create_model("resnet10t"), verbose=False)
        >>> for step in range(10):
        ...     relax(model, step / 3)  # Then take the training step.
        >>> model.act1
        SiLU()
    """
    fraction = min(check_number("fraction", fraction), 1.0)
    sites = list(_sites(model))
    if not sites:
        raise InputError("The network has no activation to relax. Pass what ra_blocks.retrofit returned.")
    with torch.inference_mode(False):
        for parent, name, site in sites:
            site.relaxed.fill_(fraction)
            # Reading the buffer back, as `_settle_all` does, would make each step wait for the GPU.
            _settle_site(parent, name, site, is_done=fraction == 1)


# Rerouting: functions that a module's own code calls, such as `F.relu`, are sent through layers.

_REROUTED = "rerouted"
"""The attribute of a rerouted module that holds the layers."""


def kinked_call(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, float] | None:
    """Which of `KINKED` a call of a torch function computes, and its slope below zero."""
    name = getattr(function, "__name__", "").rstrip("_")
    if name == "hardtanh":
        limits = tuple(args[1:3]) or (kwargs.get("min_val"), kwargs.get("max_val"))
        if limits == (0, 6):  # As `nn.ReLU6` calls it.
            name = "relu6"
    if name not in KINKED or not inspect.isroutine(function):
        return None
    if name != "leaky_relu":
        return name, 0.0
    return name, float(args[1] if len(args) > 1 else kwargs.get("negative_slope", 0.01))


def _layer_name(old: str, slope: float) -> str:
    return f"{old}_{slope:g}".replace(".", "_") if slope else old


class _Rerouting(TorchFunctionMode):
    def __init__(self, layers: nn.ModuleDict) -> None:
        super().__init__()
        self.layers = layers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = kinked_call(func, args, kwargs)
        if call is None or (name := _layer_name(*call)) not in self.layers:
            return func(*args, **kwargs)
        x: Tensor = args[0] if args else kwargs["input"]
        overwrites = func.__name__.endswith("_") or kwargs.get("inplace")
        return x.copy_(self.layers[name](x.clone())) if overwrites else self.layers[name](x)


def _with_rerouting(method: Callable[..., Any]) -> Callable[..., Any]:
    def rerouted(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Rerouting(getattr(self, _REROUTED)):
            return method(self, *args, **kwargs)

    # Without `__wrapped__`, TorchScript refuses this method rather than compile the old one in its place.
    functools.update_wrapper(rerouted, method)
    del rerouted.__wrapped__  # type: ignore[attr-defined]
    return rerouted


def _new_rerouted(base: Any) -> nn.Module:
    return object.__new__(_rerouted_class(base))


@functools.cache
def _rerouted_class(base: type[nn.Module]) -> type[nn.Module]:
    """A subclass of the same name, which reroutes in every method, since users also call `features(x)`."""
    written = [kind for kind in base.__mro__ if not kind.__module__.startswith(("torch.", "lightning"))]
    names = {"forward", *(name for kind in written for name in vars(kind) if not name.startswith("__"))}
    methods = {
        name: _with_rerouting(method)
        for name in names
        if inspect.isfunction(method := inspect.getattr_static(base, name))
    }
    return type(
        base.__name__,
        (base,),
        {
            **methods,
            "__qualname__": base.__qualname__,
            "__reduce_ex__": lambda self, _: (_new_rerouted, (base,), self.__getstate__()),
            "rerouted_from": base,
        },
    )


def authors_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before any rerouting."""
    return vars(type(module)).get("rerouted_from", type(module))


def _reroute(module: nn.Module, old: str, slope: float, layer: nn.Module) -> None:
    """From now on, `layer` computes the function `old` wherever a method of `module` calls it."""
    if authors_class(module) is type(module):
        module.add_module(_REROUTED, nn.ModuleDict().train(module.training))
        module.__class__ = _rerouted_class(cast(Any, type(module)))
    getattr(module, _REROUTED)[_layer_name(old, slope)] = layer


# The other new layers.


class IdentitySqueezeExcite(SqueezeExcite):
    """SE whose gates lie between 0 and 2 and start at exactly 1, so that it can join a trained network."""

    def __init__(self, channels: int, hidden_channels: int, activation: Activation) -> None:
        super().__init__(channels, hidden_channels=hidden_channels, activation=activation)
        for parameter in self.fc2.parameters():
            nn.init.zeros_(parameter)

    def gate(self, means: Tensor) -> Tensor:
        return 2 * self.fc2(self.act(self.fc1(means))).sigmoid()


class OverlappingPatches(nn.Module):
    """Strided, overlapping convolutions with the output shape of a ViT's or ConvNeXt's patch convolution.

    There is one convolution for each prime factor of the patch size. Their widths double from 48, with
    LayerNorm and an activation between them, and the last has `out_channels`.
    """

    def __init__(self, in_channels: int, out_channels: int, patch_size: int, activation: Activation) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.reduction = rest = check_int("patch_size", patch_size, 2)
        self.layers, channels, width = nn.Sequential(), in_channels, 48
        while rest > 1:
            stride = next(factor for factor in range(2, rest + 1) if rest % factor == 0)
            rest //= stride
            wide = min(width, out_channels) if rest > 1 else out_channels
            self.layers.append(nn.Conv2d(channels, wide, 2 * stride - 1, stride, stride - 1))
            if rest > 1:
                self.layers.extend([create_norm("layer", wide), create_activation(activation)])
            channels, width = wide, 2 * width

    def forward(self, x: Tensor) -> Tensor:
        # A patch convolution drops the rows and columns that fill no patch.
        height, width = x.shape[2] - x.shape[2] % self.reduction, x.shape[3] - x.shape[3] % self.reduction
        return self.layers(x[:, :, :height, :width]).contiguous()


class Followed(nn.Sequential):
    """One of a network's layers, under the name `layer`, and a new one after it.

    It also loads a state dict from before the edit, in which the old layer's tensors lack that name.
    """

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.get_submodule("layer").state_dict():
            if prefix + name in state_dict:
                state_dict[f"{prefix}layer.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)


# The edits.

Edit = dict[str, Any]
"""`do` names the change, `at` is the name of a module, and the other keys are the change's own."""

EDITS = "retrofit_edits"
"""The attribute in which a network keeps the edits that were made to it."""


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())


def _placed(layer: nn.Module, model: nn.Module) -> nn.Module:
    """`layer` with the device, floating-point type and mode of `model`."""
    return layer.to(device_of(model), dtype_of(model)).train(model.training)


def _put(model: nn.Module, at: str, layer: nn.Module) -> None:
    parent, _, name = at.rpartition(".")
    setattr(model.get_submodule(parent), name, _placed(layer, model))


def _follow(model: nn.Module, at: str, name: str, layer: nn.Module) -> None:
    old, (parent, _, key) = model.get_submodule(at), at.rpartition(".")
    both = Followed(OrderedDict({"layer": old, name: _placed(layer, model)}))
    both.training = model.training
    setattr(model.get_submodule(parent), key, both)


def _activation(
    model: nn.Module,
    at: str,
    *,
    old: str,
    new: str,
    gradual: bool,
    is_call: bool,
    slope: float = 0.0,
    inplace: bool = False,
) -> None:
    layer = (
        RelaxingActivation(Change(old, new, slope, inplace)) if gradual or inplace else create_activation(new)
    )
    if isinstance(layer, RelaxingActivation) and not gradual:
        layer.relaxed.fill_(1)
    if is_call:
        _reroute(model.get_submodule(at), old, slope, _placed(layer, model))
    else:
        _put(model, at, layer)


def _gate(model: nn.Module, at: str, *, channels: int, hidden: int, activation: str, identity: bool) -> None:
    gate = (
        IdentitySqueezeExcite(channels, hidden, activation)
        if identity
        else SqueezeExcite(channels, hidden_channels=hidden, activation=activation)
    )
    _follow(model, at, "se", gate)


def _stride(model: nn.Module, at: str) -> None:
    layer: Any = model.get_submodule(at)
    layer.stride = (2, 2) if isinstance(layer, nn.Conv2d) else 2


def _unstride(model: nn.Module, at: str) -> None:
    if isinstance(layer := model.get_submodule(at), nn.Conv2d):
        layer.stride = (1, 1)
    else:
        _put(model, at, nn.Identity())


def _shortcut(model: nn.Module, at: str, *, channels: int) -> None:
    """A strided 1×1 convolution that starts by passing each channel on."""
    conv = nn.Conv2d(channels, channels, 1, 2, bias=False)
    with torch.no_grad():
        conv.weight.copy_(torch.eye(channels)[:, :, None, None])
    _put(model, at, conv)


def _move_pool(model: nn.Module, at: str, *, behind: str | None) -> None:
    pool = model.get_submodule(at)
    _put(model, at, nn.Identity())
    if behind is not None:
        _follow(model, behind, "pool", pool)


def _overlap_patches(model: nn.Module, at: str, *, activation: str) -> None:
    conv: Any = model.get_submodule(at)
    _put(model, at, OverlappingPatches(conv.in_channels, conv.out_channels, conv.stride[0], activation))


def feature_entries(model: nn.Module) -> list[dict[str, Any]]:
    """timm's `feature_info`, in either of its forms."""
    info = getattr(model, "feature_info", [])
    return list(getattr(info, "info", info))


def _halve_reduction(model: nn.Module, at: str) -> None:
    for entry in feature_entries(model):
        if entry.get("module") == at:
            entry["reduction"] //= 2


_CHANGES: dict[str, Callable[..., None]] = {
    "activation": _activation,
    "gate": _gate,
    "stride": _stride,
    "unstride": _unstride,
    "shortcut": _shortcut,
    "move_pool": _move_pool,
    "overlap_patches": _overlap_patches,
    "halve_reduction": _halve_reduction,
}


def edits_of(model: nn.Module) -> list[Edit]:
    return [dict(edit) for edit in vars(model).get(EDITS, ())]


def unstrided(model: nn.Module) -> list[str]:
    """The layers that a retrofit for small images has stopped from downsampling. No tensor shows that."""
    return [edit["at"] for part in model.modules() for edit in edits_of(part) if edit["do"] == "unstride"]


def apply_edits(model: nn.Module, edits: Iterable[Mapping[str, Any]]) -> nn.Module:
    """Change `model` in place, and return it."""
    for edit in edits:
        try:
            options = {key: value for key, value in edit.items() if key != "do"}
            _CHANGES[check_choice("edit", edit.get("do"), _CHANGES)](model, **options)
        except (AttributeError, TypeError) as error:
            raise InputError(f"the retrofit's edit {edit} does not fit the network ({error})") from error
        if EDITS not in vars(model):
            model.register_load_state_dict_post_hook(_settle_all)
        vars(model)[EDITS] = [*edits_of(model), dict(edit)]
    return model
