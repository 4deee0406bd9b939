"""Running the user's model, to attack, watch or compare it, and handing it back as it was."""

import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import is_out_of_memory

BATCHNORM_MODES = ("eval", "batch", "train")


def is_device_error(error: BaseException) -> bool:
    """Whether the device failed or ran out of memory. That is not the model's fault, so raise it again."""
    return isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or is_out_of_memory(error)


def device_of(model: nn.Module, images: Tensor | None = None) -> torch.device:
    """A model that shows no tensors, such as a frozen one, is taken to be where its `images` are."""
    tensors = itertools.chain(model.parameters(), model.buffers(), [] if images is None else [images])
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextmanager
def kept_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Seeding reaches every GPU, not only the one that the model is on.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    kind, devices = ("mps", [0]) if device.type == "mps" else ("cuda", gpus)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_globally(seed: int) -> None:
    """For code that draws from the global random states. Call it within `kept_random_state`."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def materialize(model: nn.Module, images: Tensor) -> None:
    """Give lazy layers their shapes, outside the inference mode in which they could never be trained."""
    if any(map(is_lazy, model.parameters())):
        modes = [(module, module.training) for module in model.modules()]
        with torch.inference_mode(False), torch.no_grad():
            model.eval()(images.clone())
        for module, training in modes:
            module.training = training


def _to_eval_mode(model: nn.Module) -> None:
    try:
        model.eval()
    except NotImplementedError:  # An exported module has its mode built in, and refuses to be asked.
        for module in model.modules():
            module.training = False


@contextmanager
def untouched(model: nn.Module, batchnorm: str = "eval") -> Iterator[None]:
    """Freeze the weights and allow input gradients, even under `no_grad` or inference mode.

    Modes, `requires_grad`, buffers and the global random state come back, also after an exception.
    SyncBatchNorm takes its statistics from this process alone.

    Args:
        batchnorm: `"eval"` attacks the model in eval mode. `"batch"` attacks it in train mode and
            keeps its running statistics. `"train"` lets the attack update them, as some recipes do.
    """
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    modules = list(model.modules())
    modes = [(module, module.training) for module in modules if hasattr(module, "training")]
    parameters = (parameter for module in modules for parameter in module._parameters.values())
    trainable = [each for each in parameters if each is not None and each.requires_grad and not is_lazy(each)]
    synced = [(module, module.process_group) for module in modules if isinstance(module, nn.SyncBatchNorm)]
    with torch.inference_mode(False), torch.enable_grad(), kept_random_state(device_of(model)):
        buffers = [(b, b.clone()) for b in model.buffers() if not is_lazy(b)] if batchnorm == "batch" else []
        try:
            if batchnorm == "eval":
                _to_eval_mode(model)
            elif not model.training:  # In a model that is training, layers frozen on purpose stay so.
                model.train()
            # This also keeps autocast from caching weight copies that are cut off from the graph.
            for parameter in trainable:
                parameter.requires_grad_(False)
            # Each pass would be a collective for each layer, and processes do not make equally many passes.
            for norm, _ in synced:
                norm.process_group = dist.GroupMember.NON_GROUP_MEMBER
            yield
        finally:
            for norm, group in synced:
                norm.process_group = group
            for parameter in trainable:
                parameter.requires_grad_(True)
            for module, training in modes:
                if module.training != training:
                    module.training = training
            for buffer, saved in buffers:
                buffer.data.copy_(saved)


def eagerly() -> AbstractContextManager[object]:
    """Run a compiled model's own code. Asking for a stance would import the compiler, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


is_watched: ContextVar[bool] = ContextVar("is_watched", default=False)
"""Set within `watching`, which must see the model's own calls, and not a compiled form of them."""


@contextmanager
def watching(mode: TorchFunctionMode) -> Iterator[None]:
    """Let `mode` intercept every torch function, also those of a compiled model."""
    token = is_watched.set(True)
    try:
        with eagerly(), mode:
            yield
    finally:
        is_watched.reset(token)


def function_name(function: Any) -> tuple[str, bool]:
    """One name for a function, its method, its operator and its ATen form, and whether it works in place."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "__get__":  # A property, such as `data`.
        name = getattr(function.__self__, "__name__", "")
    if name in ("__imul__", "__iadd__", "__isub__", "__idiv__", "__itruediv__", "__ifloordiv__"):
        return name[3:-2], True
    return name.strip("_").removeprefix("special_"), name.endswith("_") and not name.endswith("__")


def differ(first: Tensor, second: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether two outputs differ by more than `tolerance` times the largest of the `first`."""
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return first.shape != second.shape or bool((first - second).abs().max() > tolerance * first.abs().max())
