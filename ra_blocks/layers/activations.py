"""Activation functions, looked up by name."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.registry import Registry, check_factory

Activation = str | Callable[[], nn.Module]
Device = torch.device | str | None


class PSiLU(nn.Module):
    """Parametric SiLU (Dai et al. 2022), which computes x·σ(αx) for each element.

    One learned α is shared by all channels. It starts at 1, where this is SiLU. The input can have any
    shape, and the output has the same one.

    Args:
        inplace: Not used. timm passes it to every `act_layer`.
        device: The device to create the parameters on.
        dtype: Their floating-point type.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import PSiLU
        >>> PSiLU()(torch.tensor([-1.0, 0.0, 2.0])).detach()
        tensor([-0.2689,  0.0000,  1.7616])
    """

    def __init__(
        self, inplace: bool = False, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Set α back to its initial value of 1."""
        nn.init.ones_(self.alpha)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.alpha.to(x.dtype) * x)


class PSSiLU(nn.Module):
    """Parametric shifted SiLU, which computes x·(σ(αx) − β)/(1 − β) for each element.

    One learned α and one learned β are shared by all channels. They start at 1 and 0.0001, where this is
    almost SiLU. The input can have any shape, and the output has the same one.

    The formula uses min(|beta|, 0.99) as β. The absolute value lets β keep learning, whereas a clamp at
    zero would freeze it after its first step below zero.

    Args:
        inplace: Not used. timm passes it to every `act_layer`.
        device: The device to create the parameters on.
        dtype: Their floating-point type.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import PSSiLU
        >>> activation = PSSiLU()
        >>> [name for name, _ in activation.named_parameters()]
        ['alpha', 'beta']
        >>> activation(torch.tensor([-1.0, 0.0, 2.0])).detach()
        tensor([-0.2689,  0.0000,  1.7616])
    """

    def __init__(
        self, inplace: bool = False, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.beta = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set α and β back to their initial values of 1 and 0.0001."""
        nn.init.ones_(self.alpha)
        nn.init.constant_(self.beta, 1e-4)

    def forward(self, x: Tensor) -> Tensor:
        beta = self.beta.abs().clamp(max=0.99).to(x.dtype)
        return x * (torch.sigmoid(self.alpha.to(x.dtype) * x) - beta) * (1 - beta).reciprocal()


ACTIVATIONS: Registry[Callable[[], nn.Module]] = Registry(
    "activation",
    {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "prelu": nn.PReLU, "psilu": PSiLU, "pssilu": PSSiLU},
)


def register_activation(name: str, factory: Callable[[], nn.Module]) -> None:
    """Add an activation function that blocks and specs can name.

    A spec or checkpoint stores only the name. So import the module that registers it wherever the network
    is built; for the `ra` command, add `imports=[module]`.

    Args:
        name: The name to use as `activation`, `stem_activation` or `se_activation`. Registering it
            again replaces the activation.
        factory: A class or function that takes no arguments and returns a new module. It is called once
            for each activation in a network.

    Raises:
        InputError: If the name is one of ours, or `factory` is not a class or function.

    Examples:
        >>> from torch import nn
        >>> from ra_blocks import BasicBlock, register_activation
        >>> register_activation("leaky", lambda: nn.LeakyReLU(0.1))
        >>> BasicBlock(8, 8, activation="leaky").act1
        LeakyReLU(negative_slope=0.1)
    """
    check_factory("factory", factory)
    ACTIVATIONS.add(name, factory)


def create_activation(activation: Activation | None) -> nn.Module:
    """Build an activation, for a block of your own that follows its spec.

    Args:
        activation: A built-in or registered name, a class or function that makes one, or `None` for none.

    Examples:
        >>> from ra_blocks.layers import create_activation
        >>> create_activation("silu")
        SiLU()
    """
    if activation is None:
        return nn.Identity()
    if callable(activation):
        check_factory("activation", activation)
        return activation()
    return ACTIVATIONS[check_choice("activation", activation, ACTIVATIONS)]()
