"""Normalisation layers, looked up by name."""

import math
from collections.abc import Callable

from timm.layers import LayerNorm2d
from torch import nn

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.registry import Registry, check_factory

NormLayer = str | Callable[[int], nn.Module]


def _group_norm(channels: int) -> nn.Module:
    """Up to 32 groups, as many as divide the channels."""
    return nn.GroupNorm(math.gcd(channels, 32), channels)


NORM_LAYERS: Registry[Callable[[int], nn.Module]] = Registry(
    "norm layer", {"batch": nn.BatchNorm2d, "group": _group_norm, "layer": LayerNorm2d}
)


def register_norm_layer(name: str, factory: Callable[[int], nn.Module]) -> None:
    """Add a normalisation layer that blocks, stems and specs can name.

    A spec or checkpoint stores only the name. So import the module that registers it wherever the network
    is built; for the `ra` command, add `imports=[module]`.

    Args:
        name: The name to use as `norm_layer`. Registering it again replaces the layer.
        factory: A class or function that takes the number of channels and returns a new module.

    Raises:
        InputError: If the name is one of ours, or `factory` is not a class or function.

    Examples:
        >>> from torch import nn
        >>> from ra_blocks import BasicBlock, register_norm_layer
        >>> register_norm_layer("instance", lambda channels: nn.InstanceNorm2d(channels, affine=True))
        >>> type(BasicBlock(8, 8, norm_layer="instance").norm1).__name__
        'InstanceNorm2d'
    """
    check_factory("factory", factory)
    NORM_LAYERS.add(name, factory)


def create_norm(norm_layer: NormLayer, channels: int, bn_momentum: float = 0.1) -> nn.Module:
    """Build a normalisation layer, for a block of your own that follows its spec.

    Args:
        norm_layer: `"batch"`, `"group"`, `"layer"`, a registered name, or a function of the channels.
        channels: The number of channels in its input (N, channels, H, W).
        bn_momentum: The momentum of the running statistics, for `"batch"` alone.

    Examples:
        >>> from ra_blocks.layers import create_norm
        >>> create_norm("group", 48).num_groups
        16
    """
    if norm_layer == "batch":
        return nn.BatchNorm2d(channels, momentum=bn_momentum)
    if callable(norm_layer):
        check_factory("norm_layer", norm_layer)
        return norm_layer(channels)
    return NORM_LAYERS[check_choice("norm_layer", norm_layer, NORM_LAYERS)](channels)
