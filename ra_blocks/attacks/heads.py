"""Get logits back from a model that ends in a softmax, a sigmoid or another function that saturates."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ra_blocks.attacks.classifier import as_logits
from ra_blocks.attacks.guard import function_name, watching
from ra_blocks.attacks.objectives import pick

_SATURATING = {
    *("softmax", "sigmoid", "expit", "log_sigmoid", "tanh", "atan", "arctan", "erf", "softsign", "exp"),
    *("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "hardsigmoid", "relu", "relu6", "softplus"),
    *("round", "floor", "ceil", "sign"),
}
_RANKING = {"argmax", "max", "amax", "topk", "argsort", "sort"}
_ORDER_KEEPING = {
    *("mul", "rmul", "div", "truediv", "add", "radd", "sub", "log", "log1p", "log_softmax", "sqrt"),
    *("float", "double", "half", "to", "clone", "contiguous", "detach"),
}


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all())


def _is_answer_to(outputs: Tensor, scores: Tensor) -> bool:
    """Whether `outputs` say which of `scores` is highest, and no more."""
    if outputs is scores or outputs.shape != scores.shape:
        return False
    is_top = outputs > outputs.amin(1, keepdim=True)
    return len(outputs.unique()) == 2 and bool(pick(is_top, scores.argmax(1)).all())


class _Tail(TorchFunctionMode):
    """Notes each step from one matrix to another of its shape that keeps the order within a row."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[int, tuple[str, Tensor, Tensor]] = {}
        """Each step's name, input and output, by the `id` of its output."""
        self.ranked: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, in_place) = kwargs or {}, function_name(func)
        given = args[0] if args else kwargs.get("input")
        if name in _RANKING and isinstance(given, Tensor) and given.dim() == 2:
            self.ranked = given
        if not (isinstance(given, Tensor) and given.dim() == 2 and name in _SATURATING | _ORDER_KEEPING):
            return func(*args, **kwargs)
        if in_place or kwargs.get("inplace"):
            earlier, given = self.steps.pop(id(given), None), given.clone()
            if earlier:  # The copy takes the place of the tensor that is about to be overwritten.
                self.steps[id(given)] = earlier[0], earlier[1], given
        result = func(*args, **kwargs)
        others = [value for value in args[1:] if isinstance(value, Tensor | int | float)]
        is_uniform = all(not isinstance(v, Tensor) or v.dim() == 0 or v.shape[-1] == 1 for v in others)
        flips = name in ("mul", "rmul", "div", "truediv") and any(
            torch.as_tensor(v).le(0).any() for v in others
        )
        if isinstance(result, Tensor) and result is not given and is_uniform and not flips:
            self.steps[id(result)] = name, given, result
        return result

    def before_head(self, outputs: Tensor) -> tuple[Tensor, str | None]:
        """What went into the first saturating function of the run of steps that ends in `outputs`."""
        found: tuple[Tensor, str | None] = outputs, None
        if (scores := self.ranked) is not None and _is_answer_to(outputs, scores):
            found, outputs = (scores, "argmax"), scores
        while id(outputs) in self.steps:
            name, outputs, _ = self.steps[id(outputs)]
            found = (outputs, name) if name in _SATURATING else found
        return found


def _run(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor, str | None]:
    with watching(tail := _Tail()):
        outputs = as_logits(model(images))
    return outputs, *tail.before_head(outputs)


@torch.no_grad()
def saturating_head(model: nn.Module, images: Tensor) -> str | None:
    """The name of the function that the model ends in, if that saturates. It takes one pass."""
    outputs, _, name = _run(model, images.clone())
    return name or ("softmax" if are_probabilities(outputs) else None)


class BeforeHead(nn.Module):
    """Calls `model` as it is, and returns what went into its saturating head.

    The logarithm of a softmax would lose every class whose probability underflowed, so it is only the
    fallback, for a head that cannot be seen. A head can also tie classes that the logits tell apart, so the
    model's own answer is raised just above the others.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        outputs, logits, name = _run(self.model, x)
        if name is None:
            return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        with torch._C.DisableTorchFunction():  # BPDA must not take this for the model's doing.
            answers, fixed = outputs.argmax(1), logits.detach()
        shortfall = fixed.amax(1) - pick(fixed, answers) + 1e-5 * fixed.abs().amax(1)
        return logits.scatter_add(1, answers[:, None], (shortfall * (answers != fixed.argmax(1)))[:, None])
