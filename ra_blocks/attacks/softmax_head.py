"""Get logits back from a model that ends in a softmax."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ra_blocks.attacks.classifier import as_logits

_SOFTMAXES = (torch.softmax, Tensor.softmax, F.softmax, torch.special.softmax)


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all())


class _LastSoftmax(TorchFunctionMode):
    given: Tensor | None = None
    returned: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SOFTMAXES and args:
            self.given, self.returned = args[0], result
        return result


class BeforeSoftmax(nn.Module):
    """Calls `model` as it is, and returns what went into its last softmax.

    The logarithm of the output would lose every class whose probability underflowed, so it is only
    the fallback, for outputs that were made some other way.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with _LastSoftmax() as softmax:
            outputs = as_logits(self.model(x))
        if softmax.returned is outputs and softmax.given is not None:
            return softmax.given
        return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
