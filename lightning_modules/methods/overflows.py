"""Getting past a step whose float16 activations overflowed, as the gradient scaler does for gradients."""

import torch
from torch import Tensor, nn

MOST_IN_A_ROW = 16


class Overflows:
    """It never makes the host wait. The scaler itself skips the update, whose gradients are not finite."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        statistics = [
            b for name, b in model.named_buffers() if name.endswith(("running_mean", "running_var"))
        ]
        self._statistics = [buffer.data for buffer in statistics if buffer.dim() == 1]
        self._sound = torch.cat(self._statistics) if self._statistics else None
        self._in_a_row = torch.zeros((), device=device)

    def excuse(self, loss: Tensor) -> Tensor:
        """Put back the running statistics that overflowed, and return whether to leave `loss` uncounted."""
        if self._sound is not None:
            now = torch.cat(self._statistics)
            self._sound = torch.where(now.isfinite(), now, self._sound)
            torch._foreach_copy_(self._statistics, self._sound.split(list(map(len, self._statistics))))
        has_overflowed = ~loss.isfinite()
        self._in_a_row = (self._in_a_row + 1) * has_overflowed
        return has_overflowed & (self._in_a_row < MOST_IN_A_ROW)
