"""State dicts: what training scripts put around them, and loading them whole or not at all."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ra_blocks.core.arguments import check_choice, some_of
from ra_blocks.core.errors import InputError

Weights = dict[str, Tensor]

AVERAGED_OR_LIVE = ("averaged", "live")
_USUAL = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(^|_)(ema|swa|wa|avg|average|averaged)(_|$)", re.IGNORECASE)
_LOADED = "_has_loaded_weights"
_WRAPPER = re.compile(r"(module|model|_orig_mod|net|network|basic_net|basic_model|\d+)\.")
_STATISTICS = (("mean", "std"), ("new_mean", "new_std"), ("mu", "sigma"), ("mu", "std"), ("mean", "sigma"))


def _is_state_dict(value: object) -> bool:
    """Whether `value` maps names to tensors, apart from the layers' extra state, which can be anything."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return False
    tensors = {name for name, entry in value.items() if isinstance(entry, Tensor)}
    return bool(tensors) and all(n in tensors or "." in n or n == "_extra_state" for n in value)


def weight_sets(content: Mapping[str, Any]) -> dict[str, Weights]:
    """The file's state dicts by their entries, the usual names first. A bare one has the name ''."""
    if _is_state_dict(content):
        return {"": content}  # type: ignore[dict-item]
    names = dict.fromkeys([*(name for name in _USUAL if name in content), *content])
    found = {str(name): content[name] for name in names if _is_state_dict(content[name])}
    if not found:
        raise InputError(f"it holds no state dict, only the entries {list(content)[:6]}")
    return found


def choose_set(sets: Mapping[str, Weights], wanted: str, path: object) -> Weights:
    """The set that is `wanted`: by its name, or as the averaged or the live weights."""
    if check_choice("weights", wanted, (*AVERAGED_OR_LIVE, *filter(None, sets))) not in AVERAGED_OR_LIVE:
        return sets[wanted]
    # DM-Improves-AT keeps its average under the usual name, and calls the live weights unaveraged.
    live = [name for name in sets if name.startswith("unaveraged")]
    averaged = [name for name in sets if name not in live and (live or _AVERAGED.search(name))]
    live = live or [name for name in sets if name not in averaged]
    first, *others = (averaged or live) if wanted == "averaged" else (live or averaged)
    chosen = unprefixed(sets[first])

    def is_rival(other: Weights) -> bool:
        """A set of other tensors beside the usual entry belongs to a loss or an optimiser."""
        if other.keys() != chosen.keys():
            return first not in _USUAL and 2 * len(other) > len(chosen)
        return not all(torch.equal(t, other[name]) for name, t in chosen.items() if isinstance(t, Tensor))

    if rivals := [name for name in others if is_rival(unprefixed(sets[name]))]:
        names = " or ".join(f"{path}:{name}" for name in (first, *rivals))
        raise InputError(f"it holds several sets of weights. Name one, as {names}")
    return sets[first]


def _renamed(weights: Mapping[str, Tensor], rename: Callable[[str], str | None]) -> Weights:
    """`weights` under other names, and without those for which `rename` gives `None`."""
    found = OrderedDict(
        (new, tensor) for name, tensor in weights.items() if (new := rename(name)) is not None
    )
    # A state dict has its layers' versions as an attribute. Some layers convert what older versions saved.
    if versions := getattr(weights, "_metadata", None):
        prefixes = ((rename(f"{layer}.".removeprefix(".")), version) for layer, version in versions.items())
        vars(found)["_metadata"] = {
            prefix[:-1]: version for prefix, version in prefixes if prefix is not None
        }
    return found


def _without(weights: Weights, names: set[str]) -> Weights:
    return _renamed(weights, lambda name: None if name in names else name)


def with_prefix(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    return _renamed(weights, lambda name: prefix + name)


def under_prefix(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    """The tensors whose names start with `prefix`, without it."""
    return _renamed(weights, lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None)


def unprefixed(weights: Weights) -> Weights:
    """`weights` without the prefixes that wrappers, such as `DataParallel`, gave to all their names."""
    if any(name.startswith("module.") for name in weights):  # `AveragedModel` counts its updates.
        weights = _without(weights, {"n_averaged"})
    while wrapper := _WRAPPER.match(next(iter(weights), "")):
        if not all(name.startswith(wrapper[0]) for name in weights):
            break
        weights = under_prefix(wrapper[0], weights)
    return weights


def prefixed_as(own: Weights, weights: Weights) -> Weights:
    """`weights` with the wrappers' prefixes that all of a network's `own` tensors have."""
    return with_prefix(next(iter(own), "").removesuffix(next(iter(unprefixed(own)), "")), weights)


def split_statistics(weights: Weights) -> tuple[Weights, dict[str, list[float]]]:
    """The network's own tensors, and the `mean` and `std` of a normalising layer in front of it."""
    # MadryLab's robustness keeps a second copy of both inside its attacker.
    if any(name.startswith("attacker.model.") for name in weights):
        weights = _without(weights, {name for name in weights if name.startswith("attacker.")})
    for name, mean in weights.items():
        for mean_name, std_name in _STATISTICS:
            layer, _, last = name.rpartition(".")
            other = f"{layer}.{std_name}".removeprefix(".")
            if last == mean_name and other in weights and mean.numel() == weights[other].numel() <= 4:
                stored = {"mean": mean.flatten().tolist(), "std": weights[other].flatten().tolist()}
                return unprefixed(_without(weights, {name, other})), stored
    return unprefixed(weights), {}


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def named_as(model: nn.Module, weights: Mapping[str, Tensor]) -> Weights:
    """`weights` under `model`'s names, whichever of the two has parts that `torch.compile` wrapped."""
    own = {uncompiled_name(name): name for name in model.state_dict()}
    return _renamed(weights, lambda name: own.get(uncompiled_name(name), name))


class MisfitError(InputError):
    """The weights are not those of this network."""


def check_fit(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Raise unless `weights` holds exactly the tensors of `model`, which may be on the meta device."""
    expected = model.state_dict()
    faults = {
        "missing": [name for name in expected if name not in weights],
        "unexpected": [name for name in weights if name not in expected],
        "wrong shape": [
            f"{name} is {list(weights[name].shape)} for {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights
            and isinstance(tensor, Tensor)
            and not is_lazy(tensor)
            and weights[name].shape != tensor.shape
        ],
    }
    if found := [f"{fault}: {some_of(names)}" for fault, names in faults.items() if names]:
        raise MisfitError(f"the weights do not fit the network ({'; '.join(found)})")


def note_trained(model: nn.Module) -> None:
    vars(model)[_LOADED] = True


def is_trained(model: nn.Module) -> bool:
    """Whether a network starts from trained weights: we loaded them, or its norm layers have learned.

    A new norm layer has one value for all channels in its bias, or in its weight if it has no bias.
    """
    held = [
        [p for name, p in module.named_parameters(recurse=False) if name in ("weight", "bias")]
        for module in model.modules()
        if "Norm" in type(module).__name__
    ]
    shown = [own[-1] for own in held if own and not is_lazy(own[0]) and own[0].dim() == 1]
    learned = sum(not each.is_meta and bool(each.amin() < each.amax()) for each in shown)
    return 2 * learned > len(shown) or any(_LOADED in vars(module) for module in model.modules())


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load whatever PyTorch's strict loading accepts, and otherwise leave the model as it was."""
    before = model.state_dict()
    try:
        check_fit(model, weights)
    except MisfitError as misfit:
        # Layers can convert what their older versions saved, and only trying tells.
        before.update({n: t.clone() for n, t in before.items() if isinstance(t, Tensor) and not is_lazy(t)})
        try:
            model.load_state_dict(weights)
        except Exception:
            model.load_state_dict(before)
            raise misfit from None
    else:
        # Without the layers' versions, which a state dict keeps as an attribute, it would count as old.
        versioned = OrderedDict(weights)
        vars(versioned).update(getattr(weights, "__dict__", None) or vars(before))
        model.load_state_dict(versioned)
    note_trained(model)
