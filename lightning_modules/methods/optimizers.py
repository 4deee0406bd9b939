"""The optimiser of a recipe, Muon (Jordan et al. 2024) for convolutions, and an AdamW for fine-tuning."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.optim import Lookahead, get_optimizer_class, list_optimizers, param_groups_layer_decay
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ra_blocks.core.arguments import check_bool, check_choice, check_mapping, check_number
from ra_blocks.core.errors import InputError

_STEPS, _COEFFICIENTS = 5, [(3.4445, -4.775, 2.0315)]  # Of the authors' Newton-Schulz iteration.
_NARROWEST = 8
_DEFAULTS = {
    "sgd": {"lr": 0.1, "weight_decay": 5e-4},
    "adamw": {"lr": 1e-3, "weight_decay": 0.05},
    "scaled_adamw": {"weight_decay": 0.05},
    "muon": {"lr": 0.04, "weight_decay": 0.05},
}
_IN_TORCH = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
}
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


def optimized(optimizers: Iterable[torch.optim.Optimizer]) -> set[nn.Parameter]:
    return {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


@contextmanager
def trainable_only(model: nn.Module, *, without: Collection[nn.Parameter]) -> Iterator[None]:
    """For the time being, freeze the parameters `without`, and no others that can have a gradient."""
    learnable = (p for p in model.parameters() if p.is_floating_point() or p.is_complex())
    changed = [p for p in learnable if p.requires_grad == (p in without)]
    for parameter in changed:
        parameter.requires_grad = not parameter.requires_grad
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad = not parameter.requires_grad


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _hidden_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those of all convolutions, linear and attention layers but the first and the last."""
    kinds = (nn.modules.conv._ConvNd, nn.Linear, nn.MultiheadAttention)
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    ends = {p for layer in layers[:1] + layers[-1:] for p in layer.parameters()}
    return {p for layer in layers for name, p in layer.named_parameters() if "bias" not in name} - ends


def _is_wide(weight: Tensor) -> bool:
    """Depthwise filters and very narrow layers have hardly any directions to even out.

    It is asked at each step, since a lazy layer has no shape when the groups are made.
    """
    return weight.dim() > 1 and min(weight.shape[:2]) >= _NARROWEST


def _with_orthogonal_groups(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Each parameter group, divided into the weights for Muon and those for AdamW."""
    hidden = _hidden_weights(model)
    return [
        group | {"params": weights, "orthogonal": is_hidden}
        for group in groups
        for is_hidden in (True, False)
        if (weights := [p for p in group["params"] if (p in hidden) == is_hidden])
    ]


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum for wide weights in groups with `orthogonal=True`.

    All other parameters are stepped by AdamW. timm's Muon always orthogonalises in bfloat16, which takes
    twenty times as long on a CPU without it.

    Args:
        adamw_lr_scale: AdamW's rate, as a multiple of `lr`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.04,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        beta2: float = 0.95,
        adamw_lr_scale: float = 0.25,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        scale = check_number("optimizer.args.adamw_lr_scale", adamw_lr_scale)
        super().__init__(params, defaults | {"beta2": beta2, "adamw_lr_scale": scale, "orthogonal": False})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                weights = [p for p in group["params"] if p.grad is not None]
                if wide := [p for p in weights if group["orthogonal"] and _is_wide(p)]:
                    self._step_muon(wide, group)
                if others := [p for p in weights if not (group["orthogonal"] and _is_wide(p))]:
                    _step_adamw(self, others, group, group["adamw_lr_scale"])
        return loss

    def _step_muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        dtype = torch.bfloat16 if weights[0].is_cuda else torch.float32
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
            direction = weight.grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
            matrix = direction.flatten(1)
            update = zeropower_via_newtonschulz(matrix, _STEPS, _COEFFICIENTS, dtype=dtype)
            rate = group["lr"] * max(matrix.shape[0] / matrix.shape[1], 1) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=rate)


class ScaledAdamW(torch.optim.Optimizer):
    """AdamW, with each weight's rate multiplied by the mean length that its filters start with, if above 1.

    Before a norm layer, a filter's length changes nothing but how far a step turns it. Trained filters differ
    tenfold in it with the recipe that made them, so no one rate of AdamW suits all trained networks.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        momentum: float = 0.9,
        beta2: float = 0.95,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "beta2": beta2, "weight_decay": weight_decay}
        )

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (p for p in group["params"] if p.grad is not None):
                    if "scale" not in (state := self.state[weight]):
                        has_filters = weight.dim() > 1 and len(weight) > 1  # A position embedding has none.
                        lengths = weight.flatten(1).norm(dim=1) if has_filters else torch.ones(1)
                        state["scale"] = max(float(lengths.mean()), 1.0)
                    decay = group["weight_decay"] / state["scale"]
                    _step_adamw(self, [weight], group | {"weight_decay": decay}, state["scale"])
        return loss


def _step_adamw(
    optimizer: torch.optim.Optimizer, weights: list[Any], group: dict[str, Any], lr_scale: float
) -> None:
    for weight in weights:
        if "step" not in (state := optimizer.state[weight]):
            state.update(step=torch.zeros((), device="cpu"))
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    means, squares, steps = (
        [optimizer.state[p][key] for p in weights] for key in ("exp_avg", "exp_avg_sq", "step")
    )
    adamw(
        weights,
        [weight.grad for weight in weights],
        means,
        squares,
        [],
        steps,
        foreach=True,
        amsgrad=False,
        beta1=group["momentum"],
        beta2=group["beta2"],
        lr=group["lr"] * lr_scale,
        weight_decay=group["weight_decay"],
        eps=1e-8,
        maximize=False,
    )


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The settings of any optimiser of torch or timm, from which a `Method` builds it.

    Args:
        name: Such as `"sgd"`, `"adamw"` or `"lamb"`. Where torch and timm share a name, it means torch's.
            `"muon"` is Muon for the hidden convolutions and linear layers, and AdamW for all else.
            `"scaled_adamw"` multiplies each weight's rate by the length of its filters, for fine-tuning.
        lr: The peak learning rate: 0.1 for SGD, 0.001 for AdamW and 0.04 for Muon, or else the optimiser's
            own default. The scaled AdamW takes 0.002 for a network with BatchNorm, and otherwise 0.0002.
        momentum: The momentum of an optimiser that takes one, or AdamW's first beta.
        nesterov: Use Nesterov's momentum in SGD or Muon.
        beta2: AdamW's second beta.
        weight_decay: 0.0005 for SGD and 0.05 for AdamW and Muon, or else the optimiser's own default.
        decay_on: What weight decay acts on. `"weights"` spares norm layers, biases and activation
            parameters, `"all_but_norms"` spares norm layers only, and `"all"` spares nothing.
        layer_decay: Multiply the rate by this for each layer further from the output, as for fine-tuning.
            The layers are those of timm's `group_matcher` where the network has one.
        args: Further arguments of the optimiser, such as `{"eps": 1e-6}`.

    Examples:
        >>> import torch
        >>> from lightning_modules import SAT
        >>> from lightning_modules.methods import Optimizer
        >>> method = SAT(torch.nn.Linear(4, 2), optimizer=Optimizer(name="adamw", lr=0.003))
        >>> [(group["lr"], group["weight_decay"]) for group in method.configure_optimizers().param_groups]
        [(0.003, 0.05), (0.003, 0.0)]
    """

    name: str = "sgd"
    lr: float = None  # type: ignore[assignment]
    momentum: float = 0.9
    nesterov: bool = False
    beta2: float = 0.95
    weight_decay: float = None  # type: ignore[assignment]
    decay_on: str = "weights"
    layer_decay: float | None = None
    args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", str(self.name).lower())
        known = sorted({*_DEFAULTS, *_IN_TORCH, *map(str, list_optimizers())})
        check_choice("optimizer", self.name.removeprefix("lookahead_"), known)
        check_choice("optimizer.decay_on", self.decay_on, ("weights", "all_but_norms", "all"))
        check_bool("optimizer.nesterov", self.nesterov)
        for name in ("lr", "weight_decay"):
            if (given := getattr(self, name)) is None:
                object.__setattr__(self, name, _DEFAULTS.get(self.name, {}).get(name))
            else:
                object.__setattr__(self, name, check_number(f"optimizer.{name}", given))
        if self.layer_decay is not None:
            check_number("optimizer.layer_decay", self.layer_decay, 1e-6, 1)
        if self.args is not None:
            object.__setattr__(self, "args", check_mapping("optimizer.args", self.args))
        for name in ("momentum", "beta2"):
            check_number(f"optimizer.{name}", getattr(self, name), 0, 1)

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        """The torch optimiser for the trainable parameters of `model`.

        Where frozen parameters would need a group of their own, it comes last and is empty.
        """
        if self.lr is None and self._kind() is ScaledAdamW:  # Only BatchNorm absorbs such long steps.
            has_batchnorm = any(isinstance(each, nn.modules.batchnorm._NormBase) for each in model.modules())
            return replace(self, lr=2e-3 if has_batchnorm else 2e-4).build(model)
        try:
            groups = self._groups(model)
            with trainable_only(model, without=()):
                settings = list(map(_settings_of, self._groups(model)))
            taken = list(map(_settings_of, groups))
            groups += [{"params": [], **each} for each in settings if each not in taken]
            optimizer = self._create(self._kind(), groups)
        except (TypeError, ValueError, AssertionError, ImportError) as error:
            raise InputError(f"Cannot build the optimiser {self.name}: {error}") from error
        for group in optimizer.param_groups:
            if "lr_scale" in group:
                group["lr"] *= group["lr_scale"]
        return optimizer

    def admit(self, optimizer: torch.optim.Optimizer, model: nn.Module, late: set[nn.Parameter]) -> None:
        """Put the `late` parameters of `model` into the groups of `optimizer` that have their settings."""
        for group in self._groups(model):
            wanted = {"weight_decay": optimizer.defaults.get("weight_decay")} | _settings_of(group)
            misfits = [sum(own.get(key) != wanted[key] for key in wanted) for own in optimizer.param_groups]
            closest = optimizer.param_groups[misfits.index(min(misfits))]
            closest["params"].extend(parameter for parameter in group["params"] if parameter in late)

    def _kind(self) -> Callable[..., torch.optim.Optimizer]:
        base = self.name.removeprefix("lookahead_")
        ours = {"muon": Muon, "scaled_adamw": ScaledAdamW}
        return ours.get(base) or _IN_TORCH.get(self.name) or get_optimizer_class(base)

    def _groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The decayed parameters and then the spared ones, for each layer's rate."""
        spares = bool(inspect.signature(self._kind()).parameters.keys() & {"weight_decay", "kwargs"})
        if self.weight_decay and not spares:
            raise InputError("it has no weight decay. Set optimizer.weight_decay=0.")
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not trainable:
            raise InputError("the network has no parameter to train. All are frozen, or it has none.")
        spared: set[nn.Parameter] = set()
        if spares and self.decay_on != "all":
            spared |= {
                p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()
            }
        if spares and self.decay_on == "weights":
            spared |= {
                p for name, p in trainable.items() if (name.endswith("bias") if is_lazy(p) else p.dim() <= 1)
            }
        decayed = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        groups = [
            {"params": [p for p in parameters if (p in spared) == is_spared], **layer, **decay}
            for parameters, layer in self._layers(model, list(trainable.values()))
            for is_spared, decay in ((False, decayed), (True, {"weight_decay": 0.0}))
        ]
        # Checkpoints of SGD and AdamW have both groups, even where one is empty.
        groups = [g for g in groups if g["params"] or (self.name in _DEFAULTS and len(groups) == 2)]
        return _with_orthogonal_groups(groups, model) if self._kind() is Muon else groups

    def _layers(
        self, model: nn.Module, trainable: list[nn.Parameter]
    ) -> list[tuple[list[nn.Parameter], dict[str, float]]]:
        if self.layer_decay is None:
            return [(trainable, {})]
        network = next((module for module in model.modules() if hasattr(module, "group_matcher")), None)
        if network is None:  # Each module with parameters of its own is a layer.
            owners = [own for module in model.modules() if (own := list(module.parameters(recurse=False)))]
            scales = {p: self.layer_decay**depth for depth, own in enumerate(reversed(owners)) for p in own}
        else:
            layers = param_groups_layer_decay(network, layer_decay=self.layer_decay)
            scales = {p: layer["lr_scale"] for layer in layers for p in layer["params"]}
        return [
            ([p for p in trainable if scales.get(p, 1.0) == scale], {"lr_scale": scale})
            for scale in sorted({*scales.values(), 1.0})
        ]

    def _create(
        self, kind: Callable[..., torch.optim.Optimizer], groups: list[dict[str, Any]]
    ) -> torch.optim.Optimizer:
        options: dict[str, Any] = ({} if self.lr is None else {"lr": self.lr}) | dict(self.args or {})
        if self.name == "adamw":
            options.setdefault("betas", (self.momentum, self.beta2))
        offered = {"momentum": self.momentum} | ({"beta2": self.beta2} if kind in (Muon, ScaledAdamW) else {})
        offered |= {"nesterov": True} if self.nesterov else {}
        takes = inspect.signature(kind).parameters
        accepted = {name: value for name, value in offered.items() if name in takes}
        optimizer = kind(groups, **accepted | options)
        return Lookahead(optimizer) if self.name.startswith("lookahead_") else optimizer


OptimizerChoice = Optimizer | Callable[[Iterable], torch.optim.Optimizer] | torch.optim.Optimizer


def check_optimizer(choice: object) -> None:
    if not (choice is None or callable(choice) or isinstance(choice, Optimizer | torch.optim.Optimizer)):
        raise InputError(f"optimizer must be an Optimizer, or a function of the parameters, not {choice!r}.")


def make_optimizer(choice: OptimizerChoice, model: nn.Module, lr: float | None) -> torch.optim.Optimizer:
    """The optimiser for `model`, with `lr` in place of its own rate where that is given."""
    if isinstance(choice, Optimizer):
        return (choice if lr is None else replace(choice, lr=lr)).build(model)
    optimizer = choice(model.parameters()) if callable(choice) else choice
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer must make a torch.optim.Optimizer, and made {optimizer!r}.")
    if lr is not None:
        for group in optimizer.param_groups:
            group["lr"] = lr
    return optimizer
