"""Activation functions, looked up by name."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ra_blocks.arguments import check_choice
from ra_blocks.errors import InputError

Activation = str | Callable[[], nn.Module]


class PSiLU(nn.Module):
    """Parametric SiLU, x·σ(αx), with one learned α (Dai et al. 2022)."""

    def __init__(self) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.alpha)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.alpha.to(x.dtype) * x)


class PSSiLU(nn.Module):
    """Parametric shifted SiLU, x·(σ(αx) − β)/(1 − β), with one learned α and β.

    The formula uses min(|beta|, 0.99). Reflecting at zero keeps β learning, where a clamp
    would freeze it after the first step downwards.
    """

    def __init__(self) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(1))
        self.beta = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.alpha)
        nn.init.constant_(self.beta, 1e-4)

    def forward(self, x: Tensor) -> Tensor:
        beta = self.beta.abs().clamp(max=0.99).to(x.dtype)
        return x * (torch.sigmoid(self.alpha.to(x.dtype) * x) - beta) / (1 - beta)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "prelu": nn.PReLU,
    "psilu": PSiLU,
    "pssilu": PSSiLU,
}
BUILT_IN_ACTIVATIONS = tuple(ACTIVATIONS)


def check_factory(name: str, factory: object) -> None:
    """Refuse anything but a class or function. A built module is callable too, but makes no new one."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"{name} must be a class or function that makes a new module, not a {type(factory).__name__} "
            "object. Pass the class itself, as in nn.Mish rather than nn.Mish()."
        )


def register_activation(name: str, factory: Callable[[], nn.Module]) -> None:
    """Make `factory()` available to blocks and specs as `activation=name`."""
    if name in ACTIVATIONS:
        raise InputError(f"An activation named {name!r} exists already. Choose another name.")
    check_factory("factory", factory)
    ACTIVATIONS[name] = factory


def create_activation(activation: Activation | None) -> nn.Module:
    if activation is None:
        return nn.Identity()
    if callable(activation):
        check_factory("activation", activation)
        return activation()
    return ACTIVATIONS[check_choice("activation", activation, ACTIVATIONS)]()
