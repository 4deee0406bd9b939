"""Getting the most from a device: the memory layout, the C allocator and torch.compile."""

import ctypes
import logging
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ra_blocks.core.errors import InputError, first_line

HOST_DEVICES = ("cpu",)


def is_accelerator(device: torch.device) -> bool:
    """Whether a full batch costs about as much as one image, and asking for a value makes the host wait."""
    return device.type not in HOST_DEVICES


def sent_to(like: Tensor, values: Any) -> Tensor:
    """`values` on the device of `like`, without making the host wait."""
    return torch.as_tensor(values).to(like.device, non_blocking=like.is_cuda)


NARROWEST_SHARED_NORM = 32
NARROWEST_STRIDED_INPUT = 16


def is_stock(model: nn.Module) -> bool:
    """Whether the model consists only of PyTorch's, timm's and our own modules, without hooks or patches.

    Other code may call `view`, which fails on channels-last tensors.
    """
    return all(
        type(module).__module__.startswith(("ra_blocks.", "torch.nn.modules.", "timm."))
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


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> bool:
    """Make glibc keep the memory of freed tensors for reuse, which speeds up small networks on a CPU.

    By default glibc hands that memory back to the system after each pass, and then takes a page fault for
    every 4 KB of the next pass. The new setting lasts for the rest of the process, whose memory use then
    stays near its peak. The `ra` command calls this itself; importing the library does not.

    Returns:
        Whether the setting was made. It is not made without glibc, as on macOS and Windows, or if the
        environment has your own `MALLOC_*` or `GLIBC_TUNABLES` settings.

    Examples:
        Call it once at the start of a script. The result depends on the system.

        >>> from ra_blocks import keep_freed_memory
        >>> is_active = keep_freed_memory()
        >>> keep_freed_memory() == is_active  # A second call changes nothing.
        True
    """
    if platform.libc_ver()[0] != "glibc" or any(
        name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ
    ):
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_MMAP_THRESHOLD, 32 * 2**20) and mallopt(_TRIM_THRESHOLD, 2**31 - 1))


logger = logging.getLogger("ra_blocks")

MODES = {True: "default", "cuda_graphs": "reduce-overhead"}


def check_compile(name: str, value: object) -> bool | str:
    if not (isinstance(value, bool) or value == "cuda_graphs"):
        raise InputError(f"{name} must be true, false or cuda_graphs, not {value!r}.")
    return value if isinstance(value, bool) else str(value)


class Compiled(nn.Module):
    """Runs `model` compiled, and leaves it and its state dict as they are.

    Where compiling fails, as it does without a C++ compiler, it says so once and runs `model` itself.

    Args:
        batch_size: For an attack in eval mode, whose batches shrink. Only this size is compiled: batches of
            over three quarters of it are padded, and smaller ones run uncompiled.
    """

    def __init__(self, model: nn.Module, mode: bool | str = True, batch_size: int | None = None) -> None:
        super().__init__()
        self.model, self.batch_size, self.training = model, batch_size, model.training

        def run(images: Tensor) -> Tensor:
            return model(images)

        # The limit on graphs is counted for each code object, and a process can compile many networks.
        run.__code__ = run.__code__.replace()
        self._compiled: Callable[[Tensor], Tensor] | None = torch.compile(
            run, mode=MODES[mode], dynamic=False
        )

    def forward(self, images: Tensor) -> Tensor:
        count, size = len(images), self.batch_size or len(images)
        if self._compiled is None or not 0.75 * size < count <= size:
            return self.model(images)
        padded = images if count == size else torch.cat([images, images[: size - count].detach()])
        if padded.requires_grad:  # A CUDA graph overwrites its outputs and gradients on the next pass.
            padded = padded.view_as(padded)
            padded.register_hook(Tensor.clone)
        try:
            # Splitting the graph for DDP would also split the attack's passes, which share no gradients.
            with torch._dynamo.config.patch(optimize_ddp=False):
                return self._compiled(padded)[:count].clone()
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = first_line(getattr(error, "inner_exception", error))
            logger.warning("Could not compile the network, so it runs uncompiled (%s).", reason)
            self._compiled = None
        return self.model(images)
