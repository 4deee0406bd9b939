"""Muon (Jordan et al. 2024) for convolutional networks, with AdamW for what it does not suit."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ra_blocks.core.arguments import check_number

_STEPS, _COEFFICIENTS = 5, [(3.4445, -4.775, 2.0315)]  # Of the authors' Newton-Schulz iteration.
_NARROWEST = 8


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


def with_orthogonal_groups(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Each parameter group, divided into the weights for Muon and those for AdamW."""
    if not (hidden := _hidden_weights(model)):
        logging.getLogger("ra_blocks").warning(
            "The network has no hidden layer for Muon, so AdamW trains it."
        )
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
                    self._step_adamw(others, group)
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

    def _step_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state.update(step=torch.zeros((), device="cpu"))
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        means, squares, steps = (
            [self.state[p][key] for p in weights] for key in ("exp_avg", "exp_avg_sq", "step")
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
            lr=group["lr"] * group["adamw_lr_scale"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
