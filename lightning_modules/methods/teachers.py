"""The networks that a method holds beside the one that it trains."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning import LightningModule
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_modules.methods.optimizers import optimized
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.provenance import weights_hash

_KEY = "teachers"


def held_networks(holder: nn.Module, network: nn.Module) -> Iterator[nn.Module]:
    """The modules of `holder`, also within lists, that have weights of their own and none of `network`'s."""
    for module in holder.children():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield from held_networks(module, network)
        elif module is not network and (own := set(module.parameters())):
            yield from [module] if own.isdisjoint(network.parameters()) else []


def _is_copied_from(module: nn.Module, network: nn.Module) -> bool:
    first = next(module.parameters()).cpu()
    others = (p for p in network.parameters() if not is_lazy(p) and p.shape == first.shape)
    return any(torch.equal(first, other.cpu()) for other in others)


class Teachers:
    """Keeps a method's teachers out of its checkpoints.

    A teacher is a module that the user's code will supply again, and that is still as it was supplied. So
    one that is trained, follows the network, copies it or has random weights stays in the checkpoint.
    """

    def __init__(self, arguments: Iterable[object]) -> None:
        self._given = {id(value) for value in arguments if isinstance(value, nn.Module)}
        self._random_state = torch.get_rng_state()
        self._supplied: dict[str, str] = {}
        self._expected: dict[str, str] = {}

    def give(self, module: nn.Module) -> None:
        """Count `module` among the method's arguments, since one of them names it."""
        self._given.add(id(module))

    def note(self, name: str, module: nn.Module, network: nn.Module) -> None:
        """Call it when the method is given `module` as its attribute `name`."""
        weights = list(module.parameters())
        if not weights or any(is_lazy(weight) or weight.is_meta for weight in weights):
            return
        is_loaded = torch.equal(torch.get_rng_state(), self._random_state)
        if id(module) in self._given or (is_loaded and not _is_copied_from(module, network)):
            self._supplied[name] = weights_hash(module)

    def leave_out(self, checkpoint: dict[str, Any], method: LightningModule, network: nn.Module) -> None:
        trained = {*network.parameters(), *optimized(method.trainer.optimizers)}
        for name, module in method.named_children():
            is_apart = name in self._supplied and trained.isdisjoint(module.parameters())
            if is_apart and weights_hash(module) == self._supplied[name]:
                checkpoint.setdefault(_KEY, {})[name] = self._supplied[name]
                for key in module.state_dict(prefix=f"{name}."):
                    checkpoint["state_dict"].pop(key, None)

    def fill_in(self, checkpoint: dict[str, Any], method: LightningModule) -> None:
        """Complete the state dict with the teachers that `method` holds now."""
        self._expected = checkpoint.get(_KEY, {})
        for name, module in method.named_children():
            if name in self._expected:
                checkpoint["state_dict"].update(module.state_dict(prefix=f"{name}."))

    def check(self, method: LightningModule) -> None:
        """Refuse to train on with another teacher. Scoring needs none, so loading lets it pass."""
        for name, checksum in self._expected.items():
            if hasattr(method, name) and weights_hash(getattr(method, name)) != checksum:
                raise InputError(
                    f"The checkpoint was trained with other weights in {name}, which it does not hold. "
                    "Supply those again, or build a new method around ra_blocks.load_model(path)."
                )
        self._expected = {}
