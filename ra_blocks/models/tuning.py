"""Faster forms of a `RaNet` that compute the same function, up to rounding."""

import copy

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ra_blocks.layers.blocks import BasicBlock, Bottleneck
from ra_blocks.layers.stems import ConvStem, PatchifyStem

_NARROWEST_SHARED_NORM = 32
NARROWEST_STRIDED_INPUT = 16

_FOLDS: dict[type, tuple[tuple[str, str], ...]] = {
    BasicBlock: (("conv1", "norm2"),),
    Bottleneck: (("conv1", "norm1"), ("conv2", "norm2"), ("conv3", "norm3"), ("shortcut.0", "shortcut.1")),
    ConvStem: (("conv", "norm"),),
    PatchifyStem: (("conv", "norm"),),
}
"""Each convolution whose output goes only into a BatchNorm."""


def is_stock(model: nn.Module) -> bool:
    """Whether only known layers run. Others' code may call `view`, which channels-last tensors refuse."""
    return all(
        type(module).__module__.startswith(("ra_blocks.", "torch.nn.modules.", "timm.layers."))
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        for module in model.modules()
    )


def allows_channels_last(model: nn.Module, device: torch.device) -> bool:
    """On a CPU, torch 2.14.1 corrupts the heap in the gradient of a narrow, strided 1×1 convolution.

    It was seen below 8 input channels with AVX2. The limit of 16 allows for AVX-512's wider vectors.
    """
    return device.type != "cpu" or not any(
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1) != layer.stride
        and layer.in_channels < NARROWEST_STRIDED_INPUT * layer.groups
        for layer in model.modules()
    )


def prefers_channels_last(model: nn.Module, device: torch.device) -> bool:
    """On several CPU threads, a narrow BatchNorm's backward pass loses more than the convolutions win."""
    if device.type != "cpu":
        return device.type == "cuda"
    widths = [module.num_features for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    is_wide = all(width >= _NARROWEST_SHARED_NORM for width in widths)
    return allows_channels_last(model, device) and (is_wide or torch.get_num_threads() == 1)


def folded_copy(model: nn.Module) -> nn.Module | None:
    """An eval-mode copy with BatchNorm folded into convolutions, or `None` for a network that was altered."""
    if not is_stock(model):
        return None
    twin = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(twin.modules()):
        layers = dict(module.named_modules()) if type(module) in _FOLDS else {}
        for conv_name, norm_name in _FOLDS.get(type(module), ()):
            conv, norm = layers.get(conv_name), layers.get(norm_name)
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.running_var is not None:
                module.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm).requires_grad_(False))
                module.set_submodule(norm_name, nn.Identity())
    if prefers_channels_last(twin, next(twin.parameters()).device):
        twin.to(memory_format=torch.channels_last)
    return twin
