"""What a number depends on besides its attack: weights, versions, hardware and passes."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor, nn

from ra_blocks.attacks.classifier import as_logits, forward_logits


def weights_hash(model: nn.Module) -> str:
    """SHA-256 of the values of every parameter and buffer, whatever they are named or wrapped in."""
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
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
    return f"{name or platform.machine()} ({device.type}, {torch.get_num_threads()} threads)"


class Counted(nn.Module):
    """Calls `model`, and counts one pass per image for each forward and each backward.

    Passes that take a gradient go through `stand_in`, where there is one. Verdicts never take one.
    """

    def __init__(self, model: nn.Module, stand_in: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.stand_in, self.passes = model, stand_in, 0
        self.training = model.training

    def _count(self, batch: Tensor) -> None:
        self.passes += len(batch)

    def forward(self, images: Tensor) -> Tensor:
        self._count(images)
        if images.requires_grad and torch.is_grad_enabled():
            images = images.view_as(images)  # The hook must not outlive this pass on the caller's tensor.
            images.register_hook(self._count)
            if self.stand_in is not None:
                return as_logits(self.stand_in(images))
        return forward_logits(self.model, images)
