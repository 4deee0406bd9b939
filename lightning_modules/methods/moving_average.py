"""The average of a network's weights, which `WeightAveraging` updates and a `Method` scores and saves."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.guard import device_of
from ra_blocks.models.loading import HEADER
from ra_blocks.models.weights import named_as

_ATTRIBUTE = "_weight_average"
"""Where a module has its average, so that it outlasts the trainer and the callback that made it."""


class Averages:
    """The base of a callback that keeps a `MovingAverage`."""


def _entries(module: nn.Module, network: nn.Module, values: Sequence[Tensor]) -> dict[str, Tensor]:
    """`values`, one for each parameter of `network`, under every name that it has in `module`'s state."""
    parameters = list(network.parameters())
    by_identity = dict(zip(map(id, parameters), values, strict=True))
    state = module.state_dict(keep_vars=True)
    return {name: by_identity[id(held)].detach() for name, held in state.items() if id(held) in by_identity}


def _assign(network: nn.Module, values: Sequence[Tensor]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        for parameter, value in zip(network.parameters(), values, strict=True):
            parameter.copy_(value)


class MovingAverage:
    """One tensor for each parameter of a network.

    It is swapped in to be scored, which works on any module, and stays in once training is over.

    Args:
        saved: The state dict of an average to go on from. The default is to start at the live weights.
    """

    @torch.inference_mode(False)
    def __init__(self, network: nn.Module, saved: Mapping[str, Tensor] | None = None) -> None:
        self._names = [name for name, _ in network.named_parameters()]
        self._averages = [parameter.detach().clone() for parameter in network.parameters()]
        self._live: list[Tensor] | None = None
        """The network's own weights, while the average is swapped in."""
        self.is_finished = False
        self.copy: nn.Module | None = None
        """A network that holds the average, once one was asked for during training."""
        self._hook: RemovableHandle | None = None
        if saved is not None:
            saved = named_as(network, saved)
            for name, average in _entries(network, network, self._averages).items():
                average.copy_(saved[name])

    @torch.no_grad()
    def update(self, network: nn.Module, decay: float) -> None:
        if [name for name, _ in network.named_parameters()] != self._names:
            raise InputError(
                "The network's parameters have changed, as under pruning, so they have no average."
            )
        pairs = [
            (average, live)
            for average, live in zip(self._averages, network.parameters(), strict=True)
            if live.is_floating_point() or live.is_complex()
        ]
        torch._foreach_lerp_([average for average, _ in pairs], [live for _, live in pairs], 1 - decay)

    def attach(self, module: nn.Module) -> None:
        vars(module)[_ATTRIBUTE] = self

    def show_in_state(self, module: nn.Module) -> None:
        """Put the average in `module.state_dict()`, since no callback sees a checkpoint of weights alone."""
        self._hook = module.register_state_dict_post_hook(functools.partial(self._put_into_state))

    def _put_into_state(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        averages = dict(zip(module.parameters(), self._averages, strict=False))
        for name, parameter in module.named_parameters(prefix.rstrip("."), remove_duplicate=False):
            if name in state and state[name] is not parameter:  # `keep_vars` asks for the parameters.
                state[name] = averages[parameter].detach()

    def remove_hook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def finish(self, network: nn.Module) -> None:
        """Training is over, so `network` holds the average until it is trained or given other weights."""
        self.remove_hook()
        self.swap_in(network)
        self.is_finished = True

    def belongs_to(self, network: nn.Module) -> bool:
        """Whether `network` is still being trained, or still holds this average in every value."""
        if not self.is_finished:
            return True
        held = list(network.parameters())
        return len(held) == len(self._averages) and all(
            torch.equal(own, average.to(own)) for own, average in zip(held, self._averages, strict=True)
        )

    @torch.inference_mode(False)
    def swap_in(self, network: nn.Module) -> None:
        if self._live is None:
            self._live = [parameter.detach().clone() for parameter in network.parameters()]
            _assign(network, self._averages)

    def swap_out(self, network: nn.Module) -> None:
        if self._live is not None:
            _assign(network, self._live)
            self._live = None

    @torch.inference_mode(False)
    def as_network(self, network: nn.Module) -> nn.Module:
        """`network` itself while the average is swapped in, and else a frozen copy that holds the average."""
        if self._live is not None:
            return network
        if self.copy is None:
            try:
                with torch.no_grad():
                    averaged = copy.deepcopy(network).eval().requires_grad_(False)
            except (TypeError, RuntimeError) as error:  # It holds a lock, or the older weight norm.
                raise InputError(
                    f"The network cannot be copied to hold its average ({first_line(error)}). "
                    "Score it in a validation or after the fit, when it holds the average itself."
                ) from None
            _assign(averaged, self._averages)
            self.copy, self._averages = averaged, list(averaged.parameters())
        for kept, live in zip(self.copy.buffers(), network.buffers(), strict=True):
            kept.copy_(live)
        return self.copy.to(device_of(network))

    def states(self, module: nn.Module, network: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The averaged and the live weights of `network`, named as in `module`, which is or contains it."""
        live = self._live or list(network.parameters())
        return _entries(module, network, self._averages), _entries(module, network, live)

    def save_into(self, checkpoint: dict[str, Any], module: nn.Module, network: nn.Module) -> None:
        """Give a method's checkpoint the live weights as its state, and the average in its header."""
        weights = checkpoint[HEADER]["weights"] = network.state_dict()
        weights.update(self.states(network, network)[0])
        checkpoint["state_dict"].update(self.states(module, network)[1])


def average_of(module: nn.Module, network: nn.Module) -> MovingAverage | None:
    """The average that `module` has of `network`, unless that has been given other weights since."""
    average = vars(module).get(_ATTRIBUTE)
    return average if average is not None and average.belongs_to(network) else None


def drop(module: nn.Module, network: nn.Module) -> None:
    """Forget the module's average, and give `network` its live weights back."""
    if average := average_of(module, network):
        average.swap_out(network)
    forget(module)


def forget(module: nn.Module) -> None:
    """Forget the module's average, where its network has just been given other weights."""
    if average := vars(module).pop(_ATTRIBUTE, None):
        average.remove_hook()
