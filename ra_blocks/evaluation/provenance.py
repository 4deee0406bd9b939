"""What a number depends on besides its attack: weights, versions and hardware."""

import hashlib
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor, nn


def _packed_weights(model: nn.Module) -> Iterator[Tensor]:
    """The weights of quantised layers and frozen modules, which are neither parameters nor buffers."""
    for module in model.modules():
        found: Iterable[object] = ()
        if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
            found = module.code_with_constants[1].const_mapping.values()
        elif type(module).__module__.startswith("torch.ao.nn.") and hasattr(module, "_weight_bias"):
            found = module._weight_bias()  # type: ignore[operator]
        yield from (
            t.dequantize() if t.is_quantized else t.to_dense() for t in found if isinstance(t, Tensor)
        )


def weights_hash(model: nn.Module, *, buffers: bool = True) -> str:
    """SHA-256 of the values of every parameter and buffer, whatever they are named or wrapped in."""
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *(model.buffers() if buffers else ()), *_packed_weights(model)):
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("ra-blocks", "torch", "timm", "pyautoattack", "torchattacks"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    threads = torch.get_num_threads()
    return f"{name or platform.machine()} ({device.type}, {threads} thread{'s' * (threads != 1)})"
