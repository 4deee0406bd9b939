"""Strict loading: weights go into a network whole or not at all."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError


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


def uncompiled_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def named_as(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`weights` under `model`'s names, whichever of the two has parts that `torch.compile` wrapped."""
    own = {uncompiled_name(name): name for name in model.state_dict()}
    renamed = OrderedDict((own.get(uncompiled_name(name), name), tensor) for name, tensor in weights.items())
    vars(renamed).update(getattr(weights, "__dict__", {}))  # The layers' versions.
    return renamed


def sample_weights(model: nn.Module) -> Tensor:
    """A few values of each parameter: enough to tell whether other weights have been loaded since."""
    values = [p.detach().flatten()[:8].cpu().real.double() for p in model.parameters() if not is_lazy(p)]
    return torch.cat([torch.zeros(0, dtype=torch.float64), *values]).nan_to_num()
