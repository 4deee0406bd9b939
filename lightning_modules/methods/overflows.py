"""Getting past a step whose float16 activations overflowed, as the gradient scaler does for gradients."""

import torch
from torch import Tensor, nn

RUNNING_STATISTICS = ("running_mean", "running_var")
MOST_IN_A_ROW = 16
"""So many overflows in a row mean that the run has diverged."""


class Overflows:
    """Keeps an overflow out of the running statistics and the logs, without making the host wait.

    The gradient scaler skips that step's update, since its gradients are not finite.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(RUNNING_STATISTICS)]
        self._statistics = [buffer.data for buffer in statistics if buffer.dim() == 1]
        self._last_finite = torch.cat(self._statistics) if self._statistics else None
        self._in_a_row = torch.zeros((), device=device)

    def recover(self, loss: Tensor) -> Tensor:
        """Put back the running statistics that overflowed, and return whether to leave `loss` uncounted."""
        if self._last_finite is not None:
            now = torch.cat(self._statistics)
            self._last_finite = torch.where(now.isfinite(), now, self._last_finite)
            torch._foreach_copy_(self._statistics, self._last_finite.split(list(map(len, self._statistics))))
        has_overflowed = ~loss.isfinite()
        self._in_a_row = (self._in_a_row + 1) * has_overflowed
        return has_overflowed & (self._in_a_row < MOST_IN_A_ROW)
