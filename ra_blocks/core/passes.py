"""Counting the passes through a network: the measure of what training and evaluation cost."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_WATCHED_WEIGHTS = 8
_is_counting = ContextVar("is_counting", default=True)


@contextmanager
def uncounted() -> Iterator[None]:
    """For passes that check the network, and do not train it."""
    token = _is_counting.set(False)
    try:
        yield
    finally:
        _is_counting.reset(token)


def _names_to_watch(network: nn.Module) -> list[str]:
    """Parameters from all over the network. One is not enough: it could be unused, as in a spare head."""
    parameters = dict(network.named_parameters())
    names = [name for name, parameter in parameters.items() if parameter.requires_grad] or list(parameters)
    return names[:: len(names) // _WATCHED_WEIGHTS + 1]


class PassCounter:
    """Counts images through a network: forward, backward through its layers, and backward to its weights.

    It watches the calls and the gradients themselves, so it needs to know nothing of the method. An attack's
    step counts 2 for each image, and an update counts 3.
    """

    def __init__(self, *networks: nn.Module) -> None:
        self.networks = networks
        """One of them may wrap another."""
        self.teachers: Sequence[nn.Module] | None = None
        """If set, these count too where they are given images, and so do copies that are made meanwhile."""
        self.passes = 0
        self.has_reached_weights = False
        """Whether any pass since `start` went back to the weights."""
        self._hooks = ExitStack()
        self._watched: dict[nn.Module, list[str]] = {}
        """The watched weights of each network. They go by name, since AWP swaps the tensors for a pass."""
        self._last_output: object = None
        # A plain function, so that a copy of the network does not copy this counter too.
        self._hook = lambda network, inputs, output: self._count_forward(network, inputs, output)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self.stop()
        networks = dict.fromkeys([*self.networks, *(self.teachers or ())])
        self._watched = {network: _names_to_watch(network) for network in networks}
        self.has_reached_weights = False
        for network in self._watched:
            # Under a key that never changes, since torch.compile would compile again for each new one.
            network._forward_hooks[id(self)] = self._hook
            self._hooks.callback(network._forward_hooks.pop, id(self), None)

    def stop(self) -> None:
        self._hooks.close()
        self._watched, self._last_output = {}, None

    def _count_forward(self, network: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        if torch.compiler.is_compiling():  # The module around the compiled one counts.
            return
        if not self._watched or output is self._last_output or not _is_counting.get():
            return
        has_images = any(isinstance(each, Tensor) and each.dim() >= 4 for each in inputs)
        if network not in self.networks and not (self.teachers is not None and has_images):
            return
        self._last_output = output
        if outputs := [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.dim()]:
            weights = (attrgetter(name)(network) for name in self._watched.get(network, ()))
            self.count(outputs, weights)

    def count(self, batches: Sequence[Tensor], weights: Iterable[Tensor] = ()) -> None:
        """Count a forward pass now, and later each backward pass that belongs to it.

        Args:
            batches: The pass's outputs, or its input. A backward pass counts if it reaches any of them.
            weights: It counts again if it goes on to any of these.
        """
        images, differentiable = len(batches[0]), [batch for batch in batches if batch.requires_grad]
        self.passes += images
        through_layers: set[int] = set()
        to_weights: set[int] = set()

        def count_layers(gradient: Tensor | None) -> None:
            if gradient is not None and (backward := torch._C._current_graph_task_id()) not in through_layers:
                through_layers.add(backward)
                self.passes += images

        def count_weights(_: Tensor) -> None:
            if (backward := torch._C._current_graph_task_id()) in through_layers - to_weights:
                to_weights.add(backward)
                self.has_reached_weights = True
                self.passes += images

        for batch in differentiable:
            batch.register_hook(count_layers)
        for weight in weights if differentiable else ():
            if weight.requires_grad:
                self._hooks.enter_context(weight.register_hook(count_weights))
