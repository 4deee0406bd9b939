"""Normalisation layers by name, and the input normalisation that lets attacks work in pixel units."""

import math
from collections.abc import Callable, Sequence

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from ra_blocks.core.arguments import check_choice, check_list, check_number
from ra_blocks.core.errors import InputError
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


def fit_statistics(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Per-channel statistics for `channels` channels; their average where the count differs."""
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels


def check_statistics(name: str, values: object, channels: int) -> tuple[float, ...]:
    """A `mean` or `std` as typed: one value, or one for each channel."""
    values = check_list(name, values)
    if len(values) not in (1, channels):
        raise InputError(f"{name} {list(values)} needs 1 or in_chans={channels} values.")
    return fit_statistics([check_number(name, v, 1e-6 if name == "std" else -1e6) for v in values], channels)


class Normalize(nn.Module):
    """Input normalisation as a layer, which computes (x − mean) / std for each channel.

    Put it in front of a network that expects normalised images, so that attacks can work on pixels in
    [0, 1]. The input and the output have the shape (N, C, H, W). The statistics move with the module to
    another device, but are not saved in its state dict.

    Args:
        mean: The value to subtract: one for each channel, or a list of one for all of them.
        std: The value to divide by, in the same form.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import Normalize
        >>> normalize = Normalize(mean=[0.5, 0.5, 0.5], std=[0.5, 0.25, 0.125])
        >>> normalize(torch.ones(1, 3, 1, 1)).flatten()
        tensor([1., 2., 4.])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        try:
            self._mean, self._std = [float(v) for v in mean], [float(v) for v in std]
        except (TypeError, ValueError):
            raise InputError(
                f"mean and std must be lists of numbers, such as [0.5], not {mean!r} and {std!r}."
            ) from None
        lengths = {len(self._mean), len(self._std)} - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(
                f"mean {self._mean} and std {self._std} each need one value, or one per channel."
            )
        if 0 in self._std:
            raise InputError(f"std {self._std} would divide by zero. Use 1 to leave a channel unscaled.")
        self.register_buffer("mean", torch.tensor(self._mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(self._std).view(-1, 1, 1), persistent=False)

    def init_non_persistent_buffers(self) -> None:
        """Fill in the statistics again, as is needed after `to_empty`."""
        self.mean.copy_(torch.tensor(self._mean, dtype=torch.float64).view(-1, 1, 1))
        self.std.copy_(torch.tensor(self._std, dtype=torch.float64).view(-1, 1, 1))

    def extra_repr(self) -> str:
        return f"mean={self._mean}, std={self._std}"

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std
