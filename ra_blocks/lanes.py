"""What sets a GPU apart from a CPU: it runs beside the host, and a small batch leaves most of it idle."""

from typing import Any

import torch
from torch import Tensor

NARROW_DEVICES = ("cpu",)


def has_idle_lanes(device: torch.device) -> bool:
    """Whether a full batch costs about as much as one image, and asking for a value makes the host wait."""
    return device.type not in NARROW_DEVICES


def sent_to(like: Tensor, values: Any) -> Tensor:
    """`values` on the device of `like`, without making the host wait."""
    return torch.as_tensor(values).to(like.device, non_blocking=like.is_cuda)
