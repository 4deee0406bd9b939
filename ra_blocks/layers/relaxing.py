"""Activations that start as a trained network's own, and turn into a smooth one as it is fine-tuned."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_choice, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.layers.activations import create_activation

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


def settle(model: nn.Module, *_: object) -> None:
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
            # Reading the buffer back, as `settle` does, would make the host wait for a GPU at every step.
            _settle_site(parent, name, site, is_done=fraction == 1)
