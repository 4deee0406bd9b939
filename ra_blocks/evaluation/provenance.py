"""What a number depends on besides its attack: weights, versions, hardware and passes."""

import hashlib
import platform
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor, nn

from ra_blocks.attacks.classifier import as_logits, forward_logits
from ra_blocks.attacks.guard import is_watched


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


def weights_hash(model: nn.Module) -> str:
    """SHA-256 of the values of every parameter and buffer, whatever they are named or wrapped in."""
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers(), *_packed_weights(model)):
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("ra-blocks", "torch", "timm", "pyautoattack", "torchattacks"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    threads = torch.get_num_threads()
    return f"{name or platform.machine()} ({device.type}, {threads} thread{'s' * (threads != 1)})"


class Counted(nn.Module):
    """Calls `model`, and counts one pass per image for each forward and each backward.

    Passes that take a gradient go through `stand_in`, where there is one. Verdicts never take one.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0
        self.stand_in: nn.Module | None = None
        self.training = False

    def _count(self, batch: Tensor) -> None:
        self.passes += len(batch)

    def _count_backward(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        self._count(gradient)
        return gradient.contiguous()  # Other libraries' attacks call `view` on it.

    def forward(self, images: Tensor) -> Tensor:
        self._count(images)
        if images.requires_grad and torch.is_grad_enabled():
            images = images.view_as(images)  # The hook must not outlive this pass on the caller's tensor.
            images.register_hook(self._count_backward)
            if self.stand_in is not None and not is_watched.get():
                return as_logits(self.stand_in(images))
        return forward_logits(self.model, images)
