"""Where the channels-last layout is safe, and where it is faster."""

import torch
from torch import nn

NARROWEST_SHARED_NORM = 32
NARROWEST_STRIDED_INPUT = 16


def is_stock(model: nn.Module) -> bool:
    """Whether the model consists only of PyTorch's, timm's and our own layers, without hooks or patches.

    Other code may call `view`, which fails on channels-last tensors.
    """
    return all(
        type(module).__module__.startswith(("ra_blocks.", "torch.nn.modules.", "timm.layers."))
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        for module in model.modules()
    )


def allows_channels_last(model: nn.Module, device: torch.device) -> bool:
    """Whether the model can run safely in the channels-last layout on this device.

    On a CPU, torch 2.14.1 corrupts the heap in the gradient of a narrow, strided 1×1 convolution.
    It was seen below 8 input channels with AVX2. The limit of 16 allows for AVX-512's wider vectors.
    """
    return device.type != "cpu" or not any(
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < NARROWEST_STRIDED_INPUT * layer.groups
        for layer in model.modules()
    )


def prefers_channels_last(model: nn.Module, device: torch.device) -> bool:
    """Whether the channels-last layout is both safe and faster for the model on this device.

    On several CPU threads, it slows a narrow BatchNorm's backward pass by more than it speeds up the
    convolutions.
    """
    if device.type != "cpu":
        return device.type == "cuda"
    widths = [module.num_features for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    is_wide = all(width >= NARROWEST_SHARED_NORM for width in widths)
    return allows_channels_last(model, device) and (is_wide or torch.get_num_threads() == 1)
