"""Changes to a network's layers as plain data, so that a checkpoint can make them again.

`retrofit` decides on the edits by tracing. Loading only repeats them, and so cannot decide otherwise.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ra_blocks.attacks.guard import device_of
from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.layers.activations import create_activation
from ra_blocks.layers.relaxing import Change, RelaxingActivation, settle
from ra_blocks.layers.rerouting import reroute
from ra_blocks.layers.squeeze_excite import IdentitySqueezeExcite, SqueezeExcite
from ra_blocks.layers.stems import OverlappingPatches

Edit = dict[str, Any]
"""`do` names the change, `at` is the name of a module, and the other keys are the change's own."""

EDITS = "retrofit_edits"
"""The attribute in which a network keeps the edits that were made to it."""


class Followed(nn.Sequential):
    """One of a network's layers, under the name `layer`, and a new one after it.

    It also loads a state dict from before the edit, in which the old layer's tensors lack that name.
    """

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.get_submodule("layer").state_dict():
            if prefix + name in state_dict:
                state_dict[f"{prefix}layer.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _placed(layer: nn.Module, model: nn.Module) -> nn.Module:
    """`layer` with the device, floating-point type and mode of `model`."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    return layer.to(device=device_of(model), dtype=dtype).train(model.training)


def _put(model: nn.Module, at: str, layer: nn.Module) -> None:
    parent, _, name = at.rpartition(".")
    setattr(model.get_submodule(parent), name, _placed(layer, model))


def _follow(model: nn.Module, at: str, name: str, layer: nn.Module) -> None:
    old, (parent, _, key) = model.get_submodule(at), at.rpartition(".")
    both = Followed(OrderedDict({"layer": old, name: _placed(layer, model)}))
    both.training = model.training
    setattr(model.get_submodule(parent), key, both)


def _activation(model: nn.Module, at: str, *, gradual: bool, is_call: bool, **change: Any) -> None:
    wanted = Change(**change)
    layer = RelaxingActivation(wanted) if gradual or wanted.inplace else create_activation(wanted.new)
    if isinstance(layer, RelaxingActivation) and not gradual:
        layer.relaxed.fill_(1)
    if is_call:
        reroute(model.get_submodule(at), wanted.old, wanted.slope, _placed(layer, model))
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
    "shortcut": _shortcut,
    "move_pool": _move_pool,
    "overlap_patches": _overlap_patches,
    "halve_reduction": _halve_reduction,
}


def edits_of(model: nn.Module) -> list[Edit]:
    return [dict(edit) for edit in vars(model).get(EDITS, ())]


def apply_edits(model: nn.Module, edits: Iterable[Mapping[str, Any]]) -> nn.Module:
    """Change `model` in place, and return it."""
    for edit in edits:
        try:
            options = {key: value for key, value in edit.items() if key != "do"}
            _CHANGES[check_choice("edit", edit.get("do"), _CHANGES)](model, **options)
        except (AttributeError, TypeError) as error:
            raise InputError(f"the retrofit's edit {edit} does not fit the network ({error})") from error
        if EDITS not in vars(model):
            model.register_load_state_dict_post_hook(settle)
        vars(model)[EDITS] = [*edits_of(model), dict(edit)]
    return model
