"""Counting the passes that training makes through a network."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_is_counting = ContextVar("is_counting", default=True)


@contextmanager
def uncounted() -> Iterator[None]:
    """For passes that check the network, and do not train it."""
    token = _is_counting.set(False)
    try:
        yield
    finally:
        _is_counting.reset(token)


class PassCounter:
    """Counts images through a network: forward, backward through its layers, and backward to its weights.

    It watches the calls and the gradients themselves, so it needs to know nothing of the method. An attack's
    step counts 2 for each image, and an update counts 3.
    """

    def __init__(self) -> None:
        self.passes = 0
        self._hooks = ExitStack()
        self._last_output: object = None

    def watch(self, networks: Iterable[nn.Module]) -> None:
        """Count until `stop`. One network may wrap another."""
        self.stop()
        for network in dict.fromkeys(networks):
            # Under a key that never changes, since torch.compile would compile again for each new one.
            network._forward_hooks[id(self)] = self._count_forward
            self._hooks.callback(network._forward_hooks.pop, id(self), None)

    def stop(self) -> None:
        self._hooks.close()
        self._last_output = None

    def _count_forward(self, network: nn.Module, _: object, output: object) -> None:
        if torch.compiler.is_compiling():  # The module around the compiled one counts.
            return
        if output is self._last_output or not _is_counting.get():
            return
        self._last_output = output
        outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.dim()]
        if outputs:
            self.passes += len(outputs[0])
            self._watch_backward([t for t in outputs if t.requires_grad], network, len(outputs[0]))

    def _watch_backward(self, outputs: list[Tensor], network: nn.Module, images: int) -> None:
        through_layers: set[int] = set()
        to_weights: set[int] = set()

        def count_layers(_: Tensor) -> None:
            if (backward := torch._C._current_graph_task_id()) not in through_layers:
                through_layers.add(backward)
                self.passes += images

        def count_weights(_: Tensor) -> None:
            if (backward := torch._C._current_graph_task_id()) in through_layers - to_weights:
                to_weights.add(backward)
                self.passes += images

        # The first weights can be unused, and so can the last, as those of an auxiliary head are.
        weights = [p for p in network.parameters() if p.requires_grad] if outputs else []
        for output in outputs:
            output.register_hook(count_layers)
        for weight in weights[:1] + weights[-1:]:
            self._hooks.enter_context(weight.register_hook(count_weights))
