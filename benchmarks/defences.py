"""Layers that hide a network's gradients. Each has a twin with a backward pass written by hand (BPDA)."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

Twins = tuple[nn.Module, nn.Module]
"""The defended model, and one with the same outputs that an attacker who knows the defence would write."""


class Step(nn.Module):
    """`function` as a layer. With `straight_through`, its backward pass is the identity's."""

    def __init__(self, function: Callable[[Tensor], Tensor], straight_through: bool = False) -> None:
        super().__init__()
        self.function, self.straight_through = function, straight_through

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x.detach()) + (x - x.detach()) if self.straight_through else self.function(x)


def preprocessed(model: nn.Module, function: Callable[[Tensor], Tensor]) -> Twins:
    return nn.Sequential(Step(function), model).eval(), nn.Sequential(Step(function, True), model).eval()


def eight_bits(images: Tensor) -> Tensor:
    return (images * 255).round() / 255


def mean_sparse(model: nn.Module, images: Tensor, threshold: float = 0.25) -> Twins:
    """MeanSparse (Amini et al. 2024): what enters an activation near its channel's mean becomes that mean.

    Args:
        images: They give the means and the standard deviations.
        threshold: How near, in standard deviations.
    """
    seen: dict[str, Tensor] = {}
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.ReLU | nn.SiLU)}
    hooks = [
        layer.register_forward_pre_hook(lambda _, given, name=name: seen.update({name: given[0].clone()}))  # type: ignore[misc]
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        model.eval()(images)
    for hook in hooks:
        hook.remove()

    def flattening(features: Tensor) -> Callable[[Tensor], Tensor]:
        std, mean = torch.std_mean(features, [0, *range(2, features.dim())], keepdim=True)
        return lambda x: torch.where((x - mean).abs() < threshold * std, mean, x)

    defended, twin = copy.deepcopy(model), copy.deepcopy(model)
    for network in (defended, twin):
        for name, features in seen.items():
            step = Step(flattening(features), straight_through=network is twin)
            network.set_submodule(name, nn.Sequential(step, layers[name]))
    # As a plain module, since a faster copy of the network would have to give way anyway.
    return nn.Sequential(defended).eval(), nn.Sequential(twin).eval()


def with_input_noise(model: nn.Module, std: float) -> nn.Module:
    return nn.Sequential(Step(lambda x: x + std * torch.randn_like(x)), model).eval()
