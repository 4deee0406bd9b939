"""Gradients for a model that masks its own (BPDA; Athalye et al. 2018).

`Approximated` gives another backward pass to steps such as rounding, and `BeforeHead` gets the logits back
from a head that saturates. Both intercept the model's torch functions, so the model needs no change.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ra_blocks.attacks.classifier import as_logits
from ra_blocks.attacks.noise import per_image
from ra_blocks.attacks.objectives import pick
from ra_blocks.core.guard import function_name, watching

Garble = Callable[[Tensor], Tensor]

MASK_WIDTH = 0.15
"""How far around its threshold a comparison has a gradient, in standard deviations."""

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "hardshrink", "softshrink", "threshold"}
_ROUNDINGS |= {"fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"}
_COMPARISONS = {
    "gt": 1,
    "ge": 1,
    "greater": 1,
    "greater_equal": 1,
    "lt": -1,
    "le": -1,
    "less": -1,
    "less_equal": -1,
}
_CLAMPS = {"relu", "relu6", "leaky_relu", "hardtanh", "clamp", "clip", "clamp_min"}
_CASTS = {"float", "double", "half", "to", "type", "type_as"}
_LEARNED = {"conv1d", "conv2d", "convolution", "linear", "matmul", "batch_norm", "layer_norm", "group_norm"}
_BOOKKEEPING = {"grad_fn", "requires_grad", "shape", "size", "dim", "ndim", "dtype", "device"}
_EXITS = {"numpy", "array", "tolist", "item"}


def _with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach()).nan_to_num().to(value.dtype)


def _spread(x: Tensor) -> Tensor:
    """The standard deviation of each row, so that no image depends on the rest of its batch."""
    rows = x.detach().reshape(len(x), -1) if x.dim() > 1 else x.detach().reshape(1, -1)
    spread = rows.std(1, correction=0).clamp_min(1e-12)
    return per_image(spread, x) if x.dim() > 1 else spread[0]


def is_live(value: object) -> bool:
    """Whether it is a tensor that has a gradient. The weights are frozen, so it depends on the images."""
    return isinstance(value, Tensor) and value.requires_grad


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, *names: str) -> Any:
    return args[position] if len(args) > position else next((kwargs[n] for n in names if n in kwargs), None)


def _smoothed_max_pool(args: Sequence[Any], kwargs: dict[str, Any], temperature: Tensor) -> Tensor | None:
    """`max_pool2d` as a softmax-weighted mean of each window, or `None` if it may have a dilation."""
    if kwargs.get("dilation", 1) not in (1, (1, 1)) or len(args) > 4:
        return None
    x, size = args[0].contiguous(), _argument(args, kwargs, 1, "kernel_size")  # As in `RobustResBlock`.
    stride, padding = _argument(args, kwargs, 2, "stride"), _argument(args, kwargs, 3, "padding")
    window = size, stride or size, padding or 0, bool(kwargs.get("ceil_mode"))
    below_peak = x.detach() - x.detach().amax((-2, -1), keepdim=True)
    weights = (below_peak / temperature).clamp_min(-80).exp()
    return F.avg_pool2d(x * weights, *window) / F.avg_pool2d(weights, *window)


class _Approximation(TorchFunctionMode):
    """Intercepts the torch functions of one forward pass, and gives some of them another gradient.

    Attributes:
        widths: For each image, how far kinks are smoothed, in standard deviations of what goes into them.
            `None` keeps their gradients, and passes gradients straight through masks instead.
        obstacles: The functions met that have no gradient, or that cut it off.
        has_kinks: Whether there was anything to smooth.
        exits: The tensors that left torch.
        has_rejoined: Whether a layer was given something much like one of them, and so gave it a gradient.
    """

    def __init__(self, images: Tensor, widths: Tensor | None, garble: Garble | None) -> None:
        super().__init__()
        self.exits: list[Tensor] = []
        self.garble, self.has_rejoined = garble, False
        self.widths, self.count = widths, len(images)
        self.obstacles: set[str] = set()
        self.has_kinks = False
        self._cut_off = [images.clone()]
        """The images, and then each tensor whose gradient a cast, a lookup or NumPy cut off."""
        self._soft_masks: dict[int, tuple[Tensor, Tensor]] = {}
        self._entered_without_grad: Tensor | None = None
        self._was_enabled = self._is_preprocessing = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, in_place) = kwargs or {}, function_name(func)
        if name in _BOOKKEEPING or (name == "view_as" and not torch.is_grad_enabled()):
            return func(*args, **kwargs)  # As in setting up a module's backward hook, which hides nothing.
        self._is_preprocessing &= name not in _LEARNED
        live = next((value for value in args if is_live(value)), None)
        if not (is_enabled := torch.is_grad_enabled()) and live is not None:
            self.obstacles.add("no_grad or a custom backward")
            self._entered_without_grad = live if self._was_enabled else self._entered_without_grad
        if live is not None or is_enabled:
            self._was_enabled = is_enabled
        if name in ("cat", "stack"):
            with torch.enable_grad():
                return func(*args, **kwargs)
        if not any(isinstance(value, Tensor) for value in args) or name == "set_grad_enabled":
            return func(*args, **kwargs)
        with torch.enable_grad():
            if is_enabled and not in_place and name != "setitem":
                args = [self._past_custom_backward(value) for value in args]
            if (in_place or kwargs.get("inplace")) and is_live(args[0]):
                if (result := self._replace(name, func, [args[0].clone(), *args[1:]], kwargs)) is not None:
                    return args[0].copy_(result)
            elif (result := self._replace(name, func, list(args), kwargs)) is not None:
                return result
            result = func(*args, **kwargs)
            if live is not None and isinstance(result, Tensor) and not result.requires_grad:
                self._note_cut(name, live, result)
            return result

    def _note_cut(self, name: str, given: Tensor, result: Tensor) -> None:
        is_lookup = name in ("bucketize", "searchsorted", "quantize_per_tensor")
        if result.shape == given.shape and (
            is_lookup or name in _CASTS | {"long", "int", "byte", "short", "char"}
        ):
            self.obstacles.add(name if is_lookup else "a cast to integers")
            self._cut_off.append(given)

    def _past_custom_backward(self, value: Any) -> Any:
        source = self._entered_without_grad
        is_custom = is_live(value) and isinstance(value.grad_fn, BackwardCFunction)
        if not is_custom or source is None or "BackwardHook" in value.grad_fn.name():
            return value
        return _with_gradient_of(value, source) if source.shape == value.shape else value

    def _replace(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result with another gradient, or `None` to leave the call as it is."""
        x = args[0]

        def exact() -> Any:
            with torch.no_grad():
                return func(*(a.detach().clone() if is_live(a) else a for a in args), **kwargs)

        if name in ("mul", "rmul", "where", "masked_fill", "setitem") or id(x) in self._soft_masks:
            return self._masked(name, args, exact)
        if name in _COMPARISONS and any(map(is_live, args[:2])) and len(args) > 1:
            excess, mask = _COMPARISONS[name] * (x - args[1]), func(*args, **kwargs)
            self.obstacles.add("a comparison")
            self._soft_masks[id(mask)] = mask, torch.sigmoid(excess / (MASK_WIDTH * _spread(excess)))
            return mask
        if not is_live(x):
            if name in _LEARNED and (joined := self._reattached(x)) is not None:
                return func(joined, *args[1:], **kwargs)
            return None
        if name in _EXITS:
            self.obstacles.add("NumPy")
            self._cut_off.append(x)
            self.exits.append(x)
            args[0] = self.garble(x) if self.garble else x
            return exact()
        surrogate = self._past_obstacle(name, x, args, kwargs)
        if surrogate is not None:
            self.obstacles.add(name)
        else:
            surrogate = self._smoothed(name, x, args, kwargs)
        return None if surrogate is None else _with_gradient_of(exact(), surrogate)

    def _past_obstacle(self, name: str, x: Tensor, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if name in _ROUNDINGS or name in ("detach", "data"):
            return x
        if (
            name in _CLAMPS | {"clamp_max"}
            and self._is_preprocessing
            and x.numel() == self._cut_off[0].numel()
        ):
            return x  # Pixels that lie on a bound, as black and white ones do, would get no gradient.
        if name in ("floordiv", "floor_divide") or (name == "div" and kwargs.get("rounding_mode")):
            return x / args[1]
        if name in ("remainder", "mod", "fmod", "frac"):
            return x * 0  # What rounding takes off averages to a constant.
        if name in ("sin", "cos") and _spread(x).min() > 100:  # So does a fine ripple.
            return x * 0
        if name in ("sign", "sgn", "heaviside"):
            return torch.tanh(x / (2 * MASK_WIDTH * _spread(x)))
        if name in ("sigmoid", "tanh") and (spread := _spread(x)).min() > 20:  # A step in all but name.
            return getattr(torch, name)(x / (MASK_WIDTH * spread))
        if name == "softmax" and x.dim() == 2 and x.isfinite().all() and (spread := _spread(x)).median() > 20:
            return (x / spread).softmax(1)
        if name == "linear_dynamic":
            return F.linear(x, torch.ops.quantized.linear_unpack(args[1])[0].dequantize())
        return None

    def _smoothed(self, name: str, x: Tensor, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if name not in _CLAMPS and name != "max_pool2d":
            return None
        self.has_kinks = True
        if self.widths is None:
            return None
        widths = (
            per_image(self.widths, x) if x.dim() > 1 and len(x) == len(self.widths) else self.widths.mean()
        )
        scale, fixed = (widths * _spread(x)).clamp_min(1e-12), x.detach()
        if name == "max_pool2d":
            return _smoothed_max_pool(args, kwargs, scale.clamp_min(0.1 * _spread(x)))
        low, high, leak = 0.0, 6.0 if name == "relu6" else None, 0.0
        if name == "leaky_relu":
            leak = _argument(args, kwargs, 1, "negative_slope") or 0.01
        elif name not in ("relu", "relu6"):
            low, high = (
                _argument(args, kwargs, 1, "min", "min_val"),
                _argument(args, kwargs, 2, "max", "max_val"),
            )
        if is_live(low) or is_live(high):
            return None
        slope = torch.sigmoid((fixed - (-math.inf if low is None else low)) / scale)
        if high is not None:
            slope = slope * torch.sigmoid((high - fixed) / scale)
        return x * (slope if not leak else leak + (1 - leak) * slope)

    def _masked(self, name: str, args: list[Any], exact: Callable[[], Any]) -> Tensor | None:
        """A mask that depends on the image passes gradients straight through, or else is made soft."""
        if name in ("mul", "rmul") and len(args) == 2:
            x, mask = args if is_live(args[0]) and id(args[0]) not in self._soft_masks else args[::-1]
            kept = x
            other: Any = 0.0
        elif name == "where" and len(args) == 3:
            mask, kept, other = args if args[0].dtype == torch.bool else (args[1], args[0], args[2])
        elif name in ("masked_fill", "setitem") and len(args) == 3:
            other, mask, kept = args
        else:
            return self._changed_mask(name, args, exact)
        live = [value for value in (kept, other) if is_live(value)]
        if not (isinstance(mask, Tensor) and live and mask.shape == live[0].shape):
            return None
        soft = self._soft_masks.get(id(mask), (None, None))[1]
        if soft is None and (len(live) > 1 or is_live(mask) or not ((mask == 0) | (mask == 1)).all()):
            return None
        self.obstacles.add("a mask")
        if name == "setitem":
            other.data[mask] = kept.detach() if isinstance(kept, Tensor) else kept
            return other
        if soft is None or self.widths is None:
            return _with_gradient_of(exact(), sum(live[1:], live[0]) / len(live))
        return _with_gradient_of(exact(), soft * kept + (1 - soft) * other)

    def _changed_mask(self, name: str, args: list[Any], exact: Callable[[], Any]) -> Tensor | None:
        """Follow a soft mask through logic and casts."""
        soft = [self._soft_masks[id(value)][1] for value in args if id(value) in self._soft_masks]
        if name in ("invert", "logical_not") and soft:
            followed = 1 - soft[0]
        elif name in ("and", "logical_and") and len(soft) == 2:
            followed = soft[0] * soft[1]
        elif name in ("or", "logical_or") and len(soft) == 2:
            followed = soft[0] + soft[1] - soft[0] * soft[1]
        elif name in _CASTS and soft:
            followed = soft[0]
        else:
            return None
        result = exact()
        result = _with_gradient_of(result, followed) if result.is_floating_point() else result
        self._soft_masks[id(result)] = result, followed
        return result

    def _reattached(self, x: object) -> Tensor | None:
        """Join a layer's input to the latest tensor that it may be a processed form of, such as a JPEG."""
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1 and len(x) == self.count):
            return None
        if isinstance(x, nn.Parameter):
            return None
        alike = [t for t in self._cut_off if t.shape == x.shape]
        alike = alike or [t for t in self._cut_off[:1] if t.numel() == x.numel()]
        if alike:
            source = alike[-1].reshape(x.shape)
        elif x.dim() == 4 == self._cut_off[0].dim() and x.shape[1] == self._cut_off[0].shape[1]:
            source = F.interpolate(self._cut_off[0], x.shape[2:], mode="bilinear")
        else:
            return None
        self.obstacles.add("a step outside autograd")
        centred = [t.detach().flatten(1) - t.detach().flatten(1).mean(1, keepdim=True) for t in (x, source)]
        likeness = F.cosine_similarity(centred[0], centred[1])
        self.has_rejoined |= bool(likeness.abs().mean() > 0.5)
        sign = 1 - 2 * (likeness < 0).float()
        return _with_gradient_of(x, source * (per_image(sign, x) * _spread(x) / _spread(source)))


class Approximated(nn.Module):
    """`model` with a gradient through rounding, masks, casts and steps outside autograd.

    Set `widths` before a call to smooth its ReLUs and max pooling as well, with one width for each image.
    `obstacles`, `has_kinks` and `has_rejoined` say what was met so far, and `exits` what left torch in the
    last call. `garble` changes those values as they leave, which shows whether they have any effect.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.widths: Tensor | None = None
        self.obstacles: set[str] = set()
        self.exits: list[Tensor] = []
        self.has_kinks = self.has_rejoined = False
        self.garble: Garble | None = None

    def forward(self, images: Tensor) -> Any:
        if not images.requires_grad:
            return self.model(images)
        with watching(mode := _Approximation(images, self.widths, self.garble)):
            outputs = self.model(images)
        self.obstacles |= mode.obstacles
        self.has_kinks |= mode.has_kinks
        self.has_rejoined |= mode.has_rejoined
        self.exits = mode.exits
        return outputs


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
    outputs, scores = outputs.detach(), scores.detach()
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
        with torch._C.DisableTorchFunction():
            factors = others if is_uniform and name in ("mul", "rmul", "div", "truediv") else []
            flips = any(torch.as_tensor(v).detach().le(0).any() for v in factors)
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


def _outputs_and_logits(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor, str | None]:
    with watching(tail := _Tail()):
        outputs = as_logits(model(images))
    with torch._C.DisableTorchFunction():  # BPDA must not take this for the model's doing.
        return outputs, *tail.before_head(outputs)


@torch.no_grad()
def saturating_head(model: nn.Module, images: Tensor) -> str | None:
    """The name of the function that the model ends in, if that saturates. It takes one pass."""
    outputs, _, name = _outputs_and_logits(model, images.clone())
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
        outputs, logits, name = _outputs_and_logits(self.model, x)
        if name is None:
            return outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        with torch._C.DisableTorchFunction():
            answers, fixed = outputs.detach().argmax(1), logits.detach()
        shortfall = fixed.amax(1) - pick(fixed, answers) + 1e-5 * fixed.abs().amax(1)
        return logits.scatter_add(1, answers[:, None], (shortfall * (answers != fixed.argmax(1)))[:, None])
