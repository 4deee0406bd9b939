"""The stage for a model that makes hard choices: a router's argmax, a top-k, a threshold or a lookup.

No gradient shows what would happen on the other side of a choice. So each value that goes into one is a
*lever*, which is pulled until the choice changes, while the margin is raised on that side.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ra_blocks.attacks.bpda import Approximated, BeforeHead, is_live
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.fast.margins import MarginSearch
from ra_blocks.attacks.noise import per_image
from ra_blocks.attacks.objectives import margin, pick

MOST_LEVERS = 32
"""For each image. A mask or a rounding of more values than this is no choice, and is left to BPDA."""
STEPS, WATCHED_IMAGES = 24, 16
LEAST_REACH = 0.3
"""A lever is pulled if a linear model could move it by this share of its distance to the choice."""

_RANKINGS = {"argmax": 1, "max": 1, "topk": 1, "argmin": -1, "min": -1}
_ORDERINGS = {"sort", "median", "kthvalue"}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_STEPS = {"round", "floor", "ceil", "sign", "bucketize", "searchsorted", "_local_scalar_dense", "_to_copy"}
_WATCHED = {*_RANKINGS, *_ORDERINGS, *_COMPARISONS, *_STEPS}
_TALLIES = {"any", "all", "sum", "nonzero", "count_nonzero"}


class _Choice(NamedTuple):
    name: str
    arguments: dict[str, Any]
    outcome: object


def _checks_range(name: str, args: Any) -> bool:
    """Whether it compares the lowest or highest of all values with an end of the range of pixels."""
    is_extreme = name in _COMPARISONS and type(args[0].grad_fn).__name__ in ("MinBackward1", "MaxBackward1")
    return is_extreme and not isinstance(args[1], Tensor) and round(args[1], 2) in (0, 1, 255)


class _Watch(TorchDispatchMode):
    """Notes the hard steps on what depends on `images`. At this level it also sees into TorchScript."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.choices: list[_Choice] = []
        self._pixels, self._most = images.numel(), MOST_LEVERS * len(images)
        self._unused: dict[int, _Choice] = {}
        """By the `id` of their outcome: rankings until their indices are used, and masks until tallied."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler, which takes seconds. The model runs eagerly anyway.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        for key in self._unused.keys() & map(id, tree_leaves(args) if self._unused else ()):
            if name in _TALLIES or self._unused[key].name not in _COMPARISONS:
                self.choices.append(self._unused.pop(key))
        if name in _WATCHED and any(map(is_live, args[:2])) and not _checks_range(name, args):
            names = [argument.name for argument in func._schema.arguments]
            arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
            self._note(_Choice(name, arguments, result[1] if isinstance(result, tuple) else result))
        return result

    def _note(self, choice: _Choice) -> None:
        """BPDA gets past a choice for each pixel, so that is none."""
        name, given, outcome = choice.name, choice.arguments["self"], choice.outcome
        if not isinstance(outcome, Tensor):
            self.choices.append(choice)
        elif name in _RANKINGS or name in _ORDERINGS:
            rankings = given.numel() // (given.shape[choice.arguments.get("dim") or -1] if given.dim() else 1)
            if not outcome.is_floating_point() and rankings < self._pixels:
                self._unused[id(outcome)] = choice
        elif outcome.numel() <= self._most:
            self.choices += [] if name == "_to_copy" and outcome.is_floating_point() else [choice]
        elif name in _COMPARISONS and outcome.numel() != self._pixels:
            self._unused[id(outcome)] = choice


def _either_way(x: Tensor) -> Tensor:
    """Where the point of change is not known, a value makes two levers that are at it already."""
    return torch.stack([x - x.detach(), x.detach() - x], -1)


def _levers_of(choice: _Choice) -> Tensor:
    """Values that change sign where the choice changes."""
    name, arguments, x = choice.name, choice.arguments, choice.arguments["self"]
    if name in _COMPARISONS:
        return x - arguments["other"]
    if name not in _RANKINGS:
        return _either_way(x - x.mean(arguments.get("dim", -1), keepdim=True) if name in _ORDERINGS else x)
    side, kept = arguments.get("dim", -1 if name == "topk" else None), arguments.get("k", 1)
    x = x * (_RANKINGS[name] if arguments.get("largest", True) else -1)
    x, side = (x.flatten(), 0) if side is None else (x, side)
    if x.shape[side] <= kept:
        return x.narrow(side, 0, 0)
    return x - x.topk(kept + 1, side).values.narrow(side, kept - 1, 2).mean(side, keepdim=True)


class Levers(nn.Module):
    """Gives the logits of `model`, and its levers of shape (N, levers). The images must have a gradient."""

    def __init__(self, model: Approximated) -> None:
        super().__init__()
        self.model, self._takes_batches = model, True
        self._has_head = any(isinstance(module, BeforeHead) for module in model.modules())

    def _call(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        with (watch := _Watch(images)):
            logits = forward_logits(self.model, images).float()

        def is_the_answer(given: Tensor) -> bool:
            return (
                self._has_head and given.shape == logits.shape and torch.allclose(given.float(), logits, 1e-3)
            )

        levers = [
            _levers_of(choice) for choice in watch.choices if not is_the_answer(choice.arguments["self"])
        ]
        return logits, levers + [
            _either_way(x) for x in self.model.exits if x.numel() <= MOST_LEVERS * len(images)
        ]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self._takes_batches or len(images) == 1:
            logits, levers = self._call(images)
            if len(images) == 1 or all(lever.shape[:1] == images.shape[:1] for lever in levers):
                rows = [lever.reshape(len(images), lever.numel() // len(images)) for lever in levers]
                return logits, torch.cat([logits[:, :0], *rows], 1)
            self._takes_batches = False  # Its code divides the batch, so a row need not be an image.
        each = [self(image) for image in images.split(1)]
        width = max(levers.shape[1] for _, levers in each)
        return torch.cat([logits for logits, _ in each]), torch.cat([_padded(own, width) for _, own in each])


def _padded(levers: Tensor, width: int) -> Tensor:
    """An image meets no choice on a path that it does not take."""
    return F.pad(levers, (0, max(width - levers.shape[1], 0)), value=-torch.inf)


def count_levers(model: Approximated, images: Tensor, batch_size: int) -> int:
    """The most that one of the first few images meets. Afterwards, `model` also says what else they met."""
    levers, batches = Levers(model), images[:WATCHED_IMAGES].split(batch_size)
    return max(levers(batch.detach().requires_grad_())[1].shape[1] for batch in batches)


def _unit_gradient(values: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `values` with length 1, and its length."""
    gradient = torch.zeros_like(point)
    if values.requires_grad:
        (gradient,) = torch.autograd.grad(values.sum(), point, retain_graph=True, materialize_grads=True)
    length = (gradient := gradient.nan_to_num(0, 0, 0)).flatten(1).norm(dim=1).clamp_min(1e-30)
    return gradient / per_image(length, gradient), length


def _pull(search: MarginSearch, model: Levers, image: Tensor, lever: Tensor, at_first: Tensor) -> None:
    """The lever's weight against the margin rises until its choice has changed, and falls from then on."""
    point, weight = search.images[image], torch.full_like(at_first, 8.0)
    for step in range(STEPS + 1):
        logits, levers = model(point := point.detach().requires_grad_())
        pulled = pick(_padded(levers, int(lever.max()) + 1), lever) * torch.where(at_first > 0, -1, 1)
        search.record(image, search.assess(image, point.detach(), logits.detach(), passes=3))
        towards, length = _unit_gradient(pulled.nan_to_num(0, 0, 0), point)
        rise, _ = _unit_gradient(margin(logits, search.labels[image]), point)
        weight = weight * torch.where(pulled >= 0, 0.7, 1.5).to(weight)
        going, point = search.robust[image], point.detach()
        if step == 0:
            moved = search.step(image, point, towards, search.threat.geometry.full_step) - point
            reach = length * (towards * moved).flatten(1).sum(1)
            going &= (reach > 0) & (reach >= LEAST_REACH * at_first.abs())
        point = search.step(image, point, per_image(weight, point) * towards + rise, 1 - step / STEPS)
        rows = going.nonzero()[:, 0]
        image, lever, at_first, point, weight = (
            each[rows] for each in (image, lever, at_first, point, weight)
        )
        if len(rows) == 0:
            return


def pull_levers(search: MarginSearch, approximated: Approximated) -> None:
    """Try each of the levers that are closest to changing a choice, for each image that is still robust."""
    model = Levers(approximated)
    for image in search.robust.nonzero()[:, 0].split(search.batch_size):
        values = model(search.images[image].requires_grad_())[1].detach()
        search.passes[image] += 1
        closest = values.abs().argsort(dim=1, stable=True)[:, :MOST_LEVERS]
        pairs = (
            image.expand_as(closest.T).flatten(),
            closest.T.flatten(),
            values.gather(1, closest).T.flatten(),
        )
        for own, lever, at_first in zip(*(column.split(search.batch_size) for column in pairs), strict=True):
            if len(rows := (search.robust[own] & at_first.isfinite()).nonzero()[:, 0]):
                _pull(search, model, own[rows], lever[rows], at_first[rows])
