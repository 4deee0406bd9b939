"""What training costs, in passes and in seconds."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_modules.methods import Method
from lightning_modules.methods.moving_average import average_of
from lightning_modules.methods.teachers import held_networks
from lightning_modules.runtime.lightning_internals import is_fitting
from lightning_modules.runtime.processes import from_each_process
from ra_blocks.core.errors import InputError
from ra_blocks.core.passes import PassCounter

_KEY = "training_cost"


class TrainingCost(Callback):
    """Counts the passes and the seconds of training alone, without validation.

    A pass is one image through the network once: forward, backward through the layers, or backward to the
    weights. Natural training makes 3 for each image, single-step training 5, and PGD-10 training 23. They are
    counted as they happen, so a method of your own is counted too, with any teacher that it holds. The
    counts carry over when a run resumes.

    Args:
        network: The name of the network within a LightningModule of your own, such as `"net"`.

    Attributes:
        passes: Over all processes, as of the last checkpoint or the end of training. It is `None` for a
            run that was begun without this callback, and where a loss came from calls of the network's parts
            and not of the network itself.
        seconds: The wall time, with that of loading the data. It is `None` for a run begun without this
            callback.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import TrainingCost
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), TrainingCost()
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> callback.passes  # Two epochs of 8 images, at 5 passes each.
        80
    """

    def __init__(self, network: str = "model") -> None:
        self.network = network
        self.passes: int | None = 0
        self.seconds: float | None = 0.0
        self._counter = PassCounter()
        self._started: float | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.network not in (names := [name for name, _ in pl_module.named_modules() if name]):
            own = [name for name in names if "." not in name]
            raise InputError(
                f"The module has no network named {self.network!r}. Pass one of {own} as network=."
            )

    def _start_clock(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.monotonic()

    on_train_start = on_train_epoch_start = _start_clock

    def _stop_clock(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._started is not None and self.seconds is not None:
            if pl_module.device.type == "cuda":
                torch.cuda.synchronize(pl_module.device)
            self.seconds += time.monotonic() - self._started
        self._started = None

    on_validation_start = on_train_epoch_end = _stop_clock

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._started is None:  # After a validation or a save within the epoch.
            self._start_clock(trainer, pl_module)
        network = pl_module.get_submodule(self.network)
        wrapper = pl_module.training_network if isinstance(pl_module, Method) else network
        average = average_of(pl_module, network)
        self._counter.networks = network, wrapper
        copies = [average.copy] if average and average.copy is not None else []
        self._counter.teachers = [*held_networks(pl_module, network), *copies]
        self._counter.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        """The hooks are removed after each step, since a network with hooks would be saved as edited."""
        self._counter.stop()
        has_loss = isinstance(outputs, Mapping) and outputs.get("loss") is not None
        if has_loss and not self._counter.has_reached_weights:
            self.passes = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._counter.stop()

    def _add_up(self, trainer: Trainer) -> None:
        """Move each process's count into `passes`. The total is unknown if any process's count is."""
        counts: list[Any] = from_each_process(trainer, None if self.passes is None else self._counter.passes)
        self._counter.passes = 0
        self.passes = None if None in counts else sum(counts, self.passes or 0)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_clock(trainer, pl_module)
        self._add_up(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._stop_clock(trainer, pl_module)
        if trainer.training or trainer.validating:  # After training, one process may save by itself.
            self._add_up(trainer)
        checkpoint[_KEY] = {"passes": self.passes, "seconds": self.seconds}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if is_fitting(pl_module):
            saved = checkpoint.get(_KEY, {})
            self.passes, self.seconds, self._counter.passes = saved.get("passes"), saved.get("seconds"), 0
