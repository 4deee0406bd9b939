"""A faster copy of a `RaNet` that computes the same function in eval mode, up to rounding."""

import copy
from typing import TypeGuard, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ra_blocks.layers.blocks import BasicBlock, Bottleneck
from ra_blocks.layers.squeeze_excite import SqueezeExcite
from ra_blocks.layers.stems import ConvStem, PatchifyStem
from ra_blocks.speed.channels_last import is_stock, prefers_channels_last

Network = TypeVar("Network", bound=nn.Module)

_FOLDS: dict[type, tuple[tuple[str, str], ...]] = {
    BasicBlock: (("conv1", "norm2"),),
    Bottleneck: (("conv1", "norm1"), ("conv2", "norm2"), ("conv3", "norm3"), ("shortcut.0", "shortcut.1")),
    ConvStem: (("conv", "norm"),),
    PatchifyStem: (("conv", "norm"),),
}
"""Each convolution whose output goes only into a BatchNorm."""


def is_foldable(norm: nn.Module | None) -> TypeGuard[nn.BatchNorm2d]:
    return type(norm) is nn.BatchNorm2d and norm.affine and norm.running_var is not None


def scale_and_shift(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """What a BatchNorm in eval mode multiplies each channel by, and then adds to it."""
    mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


def folded_weights(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that computes `norm(conv(x))` in eval mode."""
    scale, shift = scale_and_shift(norm)
    return conv.weight * scale.view(-1, 1, 1, 1), shift if conv.bias is None else shift + conv.bias * scale


class _OnOnePixel(nn.Module):
    """A 1×1 convolution of channel means as a matrix product, which costs far less to call."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, means: Tensor) -> Tensor:
        return F.linear(means.flatten(1), self.weight.flatten(1), self.bias)[:, :, None, None]


def folded_copy(model: Network) -> Network | None:
    """An eval-mode copy with BatchNorm folded into convolutions, or `None` for a network that was altered."""
    if not is_stock(model):
        return None
    folded = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(folded.modules()):
        layers = dict(module.named_modules()) if type(module) in _FOLDS else {}
        for conv_name, norm_name in _FOLDS.get(type(module), ()):
            conv, norm = layers.get(conv_name), layers.get(norm_name)
            if type(conv) is nn.Conv2d and is_foldable(norm):
                conv.weight, conv.bias = (
                    nn.Parameter(t, requires_grad=False) for t in folded_weights(conv, norm)
                )
                module.set_submodule(norm_name, nn.Identity())
        for name, conv in module.named_children() if type(module) is SqueezeExcite else ():
            if type(conv) is nn.Conv2d and (conv.kernel_size, conv.groups) == ((1, 1), 1):
                module.set_submodule(name, _OnOnePixel(conv).eval())
    if prefers_channels_last(folded, next(folded.parameters()).device):
        folded.to(memory_format=torch.channels_last)
    return folded
