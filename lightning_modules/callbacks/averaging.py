"""An exponential moving average of the weights."""

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_modules.methods import Method
from lightning_modules.methods.moving_average import Averages, MovingAverage, average_of, drop, forget
from lightning_modules.methods.progress import position
from lightning_modules.runtime.lightning_internals import is_fitting
from ra_blocks.core.arguments import check_number
from ra_blocks.models.loading import HEADER
from ra_blocks.models.weights import named_as

_LIVE = "unaveraged_state_dict"
"""In the checkpoint of a module that is not ours, whose `load_from_checkpoint` reads `state_dict`."""


def _network_of(module: LightningModule) -> nn.Module:
    return module.model if isinstance(module, Method) else module


def _average_of(module: LightningModule) -> MovingAverage | None:
    return average_of(module, _network_of(module))


class WeightAveraging(Callback, Averages):
    """Keeps a moving average of the weights, which validation scores and `load_model` returns.

    It works on any LightningModule. The network holds the average during each validation and after the fit.
    A checkpoint has the live weights too, and a further fit goes on from those. A module of your own needs
    this callback in that fit too. Its `state_dict()` gives the average throughout, so that every checkpoint
    loads as it was validated.

    It follows Wang et al. (2023). The average is a copy of the weights during the warm-up, and t updates
    after that its decay is min(decay, (1 + t)/(10 + t)). BatchNorm statistics are the live network's.
    Lightning's callback of this name has neither rule.

    Args:
        decay: The share of the average that is kept at each update.
        warmup: The fraction of the run before averaging starts.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import WeightAveraging
        >>> from ra_blocks import load_model
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), WeightAveraging(decay=0.9)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet)
        >>> trainer.fit(method, loader, loader)
        >>> trainer.save_checkpoint("last.ckpt")
        >>> torch.equal(method.model.head.fc.weight, load_model("last.ckpt").head.fc.weight)
        True
    """

    def __init__(self, decay: float = 0.995, warmup: float = 0.025) -> None:
        self.decay = check_number("averaging.decay", decay, 0, 1)
        self.warmup = check_number("averaging.warmup", warmup, 0, 1)
        self._saved: dict[str, Tensor] | None = None
        """A checkpoint's average, until the network is on its device."""
        self._averaged_updates = 0
        self._step_before = 0

    def _start(self, module: LightningModule) -> MovingAverage:
        average, self._saved = MovingAverage(_network_of(module), self._saved), None
        average.attach(module)
        if not isinstance(module, Method):
            average.show_in_state(module)
        return average

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saved = None
        if stage == "fit":
            network, average = _network_of(pl_module), _average_of(pl_module)
            if not trainer.global_step:
                self._averaged_updates = 0
            elif average and average.is_finished:  # The same trainer goes on, and so does the average.
                self._saved = average.states(network, network)[0]
            drop(pl_module, network)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not any(map(is_lazy, _network_of(pl_module).parameters())):  # Else the first step makes them.
            self._start(pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step_before:  # The gradients are still accumulating.
            return
        epoch, epochs = position(trainer, batch_idx)
        decay = 0.0
        if epoch / epochs >= self.warmup or math.isinf(epochs):
            decay = min(self.decay, (1 + self._averaged_updates) / (10 + self._averaged_updates))
            self._averaged_updates += 1
        (_average_of(pl_module) or self._start(pl_module)).update(_network_of(pl_module), decay)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if average := _average_of(pl_module):
            average.finish(_network_of(pl_module))

    on_train_end = on_fit_end  # Modules export themselves in either. A fit with no epoch left skips this one.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if average := _average_of(pl_module):
            average.swap_in(_network_of(pl_module))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (average := _average_of(pl_module)) and not average.is_finished:
            average.swap_out(_network_of(pl_module))

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """A fit that was interrupted is over too. After an error, the device may be unable to swap."""
        if not isinstance(exception, Exception):
            self.on_fit_end(trainer, pl_module)
        elif average := _average_of(pl_module):
            average.remove_hook()
            self.on_validation_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"averaged_updates": self._averaged_updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averaged_updates = state_dict["averaged_updates"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not isinstance(pl_module, Method) and (average := _average_of(pl_module)):
            state, (averaged, live) = checkpoint["state_dict"], average.states(pl_module, pl_module)
            checkpoint[_LIVE] = state | live
            state.update(averaged)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning has just loaded `state_dict` into the module."""
        forget(pl_module)
        self._saved = checkpoint.get(HEADER, {}).get("weights")
        if _LIVE in checkpoint:
            self._saved = checkpoint["state_dict"]
            pl_module.load_state_dict(named_as(pl_module, checkpoint[_LIVE]), strict=False)
        if self._saved is not None and not is_fitting(pl_module):
            self._start(pl_module).finish(_network_of(pl_module))
