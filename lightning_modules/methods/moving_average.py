"""The average of a network's weights, which `WeightAveraging` updates and a `Method` scores and saves."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.guard import device_of
from ra_blocks.models.loading import FORMAT_VERSION, HEADER
from ra_blocks.models.weights import named_as, sample_weights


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
    """One tensor for each parameter of a network. It is swapped in to be scored, which works on any module.

    Args:
        saved: The state dict of an average to go on from. The default is to start at the live weights.
    """

    @torch.inference_mode(False)
    def __init__(self, network: nn.Module, saved: Mapping[str, Tensor] | None = None) -> None:
        self._names = [name for name, _ in network.named_parameters()]
        self._averages = [parameter.detach().clone() for parameter in network.parameters()]
        self._live: list[Tensor] | None = None
        """The network's own weights, while the average is swapped in."""
        self._final_sample: Tensor | None = None
        self._copy: nn.Module | None = None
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

    def finish(self, network: nn.Module) -> None:
        """Training is over. From now on, the average holds only until `network` is given other weights."""
        self._final_sample = sample_weights(network)

    def belongs_to(self, network: nn.Module) -> bool:
        if self._final_sample is None or self._live is not None:
            return True
        return torch.equal(self._final_sample, sample_weights(network))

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
        if self._copy is None:
            try:
                with torch.no_grad():
                    averaged = copy.deepcopy(network).eval().requires_grad_(False)
            except (TypeError, RuntimeError) as error:  # It holds a lock, or the older weight norm.
                raise InputError(
                    f"The network cannot be copied to hold its average ({first_line(error)}). "
                    "Score it under a trainer that has WeightAveraging, or call "
                    "ra_blocks.load_model(checkpoint, into=network)."
                ) from None
            _assign(averaged, self._averages)
            self._copy, self._averages = averaged, list(averaged.parameters())
        for kept, live in zip(self._copy.buffers(), network.buffers(), strict=True):
            kept.copy_(live)
        return self._copy.to(device_of(network))

    def save_into(self, checkpoint: dict[str, Any], module: nn.Module, network: nn.Module) -> None:
        """Put the average into the header of a checkpoint of `module`, which is or contains `network`."""
        weights = network.state_dict()
        weights.update(_entries(network, network, self._averages))
        checkpoint.setdefault(HEADER, {"format_version": FORMAT_VERSION})["weights"] = weights
        if self._live is not None:  # It is saved in the middle of a validation.
            checkpoint["state_dict"].update(_entries(module, network, self._live))
