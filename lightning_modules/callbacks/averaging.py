"""An exponential moving average of the weights."""

import copy
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import nn

from lightning_modules.methods import Method
from ra_blocks.arguments import check_number
from ra_blocks.models.loading import HEADER


class WeightAveraging(Callback):
    """Keeps a moving average of the weights, which validation scores and `load_model` returns.

    It follows Wang et al. (2023). The average is a copy of the weights during the warm-up, and t updates
    after that its decay is min(decay, (1 + t)/(10 + t)). BatchNorm statistics are the live network's.
    Lightning's callback of this name has neither rule.

    Args:
        decay: The share of the average that is kept at each update.
        warmup: The fraction of the run before averaging starts.

    Example:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import WeightAveraging
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), WeightAveraging(decay=0.9)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> torch.equal(method.scored_model.head.fc.weight, method.model.head.fc.weight)
        False
    """

    def __init__(self, decay: float = 0.995, warmup: float = 0.025) -> None:
        self.decay = check_number("averaging.decay", decay, 0, 1)
        self.warmup = check_number("averaging.warmup", warmup, 0, 1)
        self.average: nn.Module | None = None
        self._averaged_updates = 0
        self._saved_weights: dict[str, torch.Tensor] | None = None
        self._step_before = 0

    def on_fit_start(self, trainer: Trainer, pl_module: Method) -> None:
        self.average = average = copy.deepcopy(pl_module.model).eval().requires_grad_(False)
        if self._saved_weights is not None:
            average.load_state_dict(self._saved_weights)
            self._saved_weights = None
        pl_module.score_with(average)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Method, batch: object, batch_idx: int
    ) -> None:
        self._step_before = trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Method, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self.average is None or trainer.global_step == self._step_before:
            return
        epoch, epochs = pl_module.position(batch_idx)
        decay = 0.0
        if epoch / epochs >= self.warmup or epochs == float("inf"):
            decay = min(self.decay, (1 + self._averaged_updates) / (10 + self._averaged_updates))
            self._averaged_updates += 1
        torch._foreach_lerp_(list(self.average.parameters()), list(pl_module.model.parameters()), 1 - decay)
        for kept, live in zip(self.average.buffers(), pl_module.model.buffers(), strict=True):
            kept.copy_(live)

    def state_dict(self) -> dict[str, Any]:
        return {"averaged_updates": self._averaged_updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averaged_updates = state_dict["averaged_updates"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Method, checkpoint: dict[str, Any]) -> None:
        self._saved_weights = checkpoint.get(HEADER, {}).get("weights")
