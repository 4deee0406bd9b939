"""What a run needs to stop anywhere and go on as if it had not."""

import signal
import threading
import time
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_modules.callbacks.checkpoints import BestAndLast
from lightning_modules.methods import Method
from lightning_modules.methods.method import TRAIN_METRICS
from lightning_modules.runtime.signals import STOP_SIGNALS, Interrupted, is_preemption
from ra_blocks.arguments import check_int, check_number
from ra_blocks.records.folders import LAST_CHECKPOINT
from ra_blocks.seeds import derive_seed


class Resumable(Checkpoint):
    """Seed every step, save within epochs, and save and stop on SIGTERM or Ctrl-C.

    List it after `checkpoints`. A second Ctrl-C stops without waiting for the step to end.
    """

    def __init__(
        self, checkpoints: BestAndLast, *, every_steps: int | None = None, every_minutes: float | None = None
    ) -> None:
        self.checkpoints = checkpoints
        self.every_steps = every_steps and check_int("saving.every_steps", every_steps)
        self.every_minutes = every_minutes and check_number("saving.every_minutes", every_minutes)
        self._signal, self._signalled_at, self._saved_at = 0, 0.0, time.monotonic()
        self._partial_sums: dict[str, list[float]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        # These replace Lightning's handler, which calls a collective at whatever moment it fires.
        # Lightning puts the earlier ones back when it is done.
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._note_signal)
        for name, (total, count) in self._partial_sums.items() if trainer.is_global_zero else ():
            pl_module.running_mean(name).mean_value += total
            pl_module.running_mean(name).weight += count

    def _note_signal(self, number: int, _: object) -> None:
        # A launcher passes on the Ctrl-C that the terminal has just sent; that is not a second one.
        if number == signal.SIGINT and self._signal and time.monotonic() - self._signalled_at > 1:
            raise Interrupted(number)
        self._signal, self._signalled_at = number, time.monotonic()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Method, batch: object, batch_idx: int
    ) -> None:
        """Dropout draws from the global state, so make that a function of the step."""
        seed = derive_seed(pl_module.seed, "step", trainer.current_epoch, batch_idx, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Method, outputs: object, batch: object, batch_idx: int
    ) -> None:
        done = batch_idx + 1
        ends_epoch = done == trainer.num_training_batches or trainer.global_step == trainer.max_steps
        if ends_epoch or done % trainer.accumulate_grad_batches:
            return
        overdue = bool(self.every_minutes and time.monotonic() - self._saved_at > 60 * self.every_minutes)
        stop, save = self._agree(trainer, overdue)
        if stop or save or (self.every_steps and trainer.global_step % self.every_steps == 0):
            self.checkpoints.save(trainer, LAST_CHECKPOINT)
        self._stop_on(stop)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        self._stop_on(self._agree(trainer, False)[0])

    def _agree(self, trainer: Trainer, overdue: bool) -> list[int]:
        """Every process must save and stop at the same step."""
        if trainer.world_size == 1:
            return [self._signal, overdue]
        votes = torch.tensor([self._signal, overdue], device=trainer.strategy.root_device)
        return trainer.strategy.reduce(votes, reduce_op="max").tolist()

    def _stop_on(self, number: int) -> None:
        if is_preemption(number):
            self._signal = 0
        elif number:
            raise Interrupted(number)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Method, checkpoint: dict[str, Any]) -> None:
        self._saved_at = time.monotonic()
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        if trainer.max_steps > 0 and epochs["current"]["processed"] == epochs["current"]["started"]:
            # With max_steps, Lightning would end this epoch a second time on resuming. Mark it as over.
            for counts in epochs.values():
                counts["completed"] = counts["processed"]
            batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}
        checkpoint["partial_sums"] = {}
        for name in TRAIN_METRICS:
            sums = torch.stack([pl_module.running_mean(name).mean_value, pl_module.running_mean(name).weight])
            checkpoint["partial_sums"][name] = trainer.strategy.reduce(sums, reduce_op="sum").tolist()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Method, checkpoint: dict[str, Any]) -> None:
        self._partial_sums = checkpoint["partial_sums"]
