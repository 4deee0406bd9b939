"""What a run needs to stop anywhere and go on as if it had not."""

import math
import signal
import threading
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_modules.callbacks.checkpoints import BestAndLast
from lightning_modules.data import ImageData
from lightning_modules.data.image_files import Failures
from lightning_modules.methods import Method
from lightning_modules.methods.method import TRAIN_METRICS
from lightning_modules.runtime import lightning_internals as internals
from lightning_modules.runtime.processes import from_each_process
from lightning_modules.runtime.signals import Interrupted, is_preemption, requeue_signals, stop_signals
from ra_blocks.core.arguments import check_int, check_number
from ra_blocks.core.errors import ResumableError, UnreadableImageError
from ra_blocks.core.folders import LAST_CHECKPOINT, RunFolder
from ra_blocks.core.migrations import migrate_resuming_state
from ra_blocks.core.seeds import derive_seed

SECONDS_BETWEEN_VOTES, MOST_STEPS_BETWEEN_VOTES = 3, 100
SECONDS_TO_END_VALIDATION = 60
"""Half of the notice that submitit asks Slurm for."""


class Resumable(Checkpoint):
    """Seed every step, save within epochs, and save and stop on SIGTERM, Ctrl-C or an unreadable image.

    List it after `checkpoints`. A second Ctrl-C stops without waiting for the step to end.

    Args:
        accumulated: The accumulation steps of a checkpoint that does not state them.
    """

    def __init__(
        self,
        checkpoints: BestAndLast,
        accumulated: int | None = None,
        /,
        *,
        every_steps: int | None = None,
        every_minutes: float | None = None,
    ) -> None:
        self.checkpoints, self.accumulated = checkpoints, accumulated
        self.every_steps = every_steps and check_int("saving.every_steps", every_steps)
        self.every_minutes = every_minutes and check_number("saving.every_minutes", every_minutes)
        self._signal, self._signalled_at, self._saved_at = 0, 0.0, time.monotonic()
        self._is_preempted = False
        self._partial_sums: dict[str, list[float]] = {}
        self._unreadable: Failures = {}
        self._next_vote, self._last_vote = 0, (0, 0.0)
        self.skipped: set[str] = set()
        """The image files that any process had skipped by the last save."""

    def setup(self, trainer: Trainer, pl_module: Method, stage: str) -> None:
        if isinstance(data := trainer.datamodule, ImageData):  # type: ignore[attr-defined]
            # The error waits until all processes are between two updates, where they can save.
            data.on_unreadable = self._unreadable.update

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        # These replace Lightning's handler, which calls a collective at whatever moment it fires.
        # Lightning puts the earlier ones back when it is done.
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                signal.signal(number, self._note_signal)
        internals.skip_sigterm_broadcast(trainer)
        if trainer.is_global_zero:  # The saved sums are those of all processes.
            for name, (total, count) in self._partial_sums.items():
                pl_module.running_mean(name).mean_value += total
                pl_module.running_mean(name).weight += count

    def _note_signal(self, number: int, _: object) -> None:
        # A launcher passes on the Ctrl-C that the terminal has just sent; that is not a second one.
        if number == signal.SIGINT and self._signal and time.monotonic() - self._signalled_at > 1:
            raise Interrupted(number)
        if is_preemption(number):  # It asks for a save, and must not hide the signal to requeue.
            self._is_preempted = True
        else:
            self._signal, self._signalled_at = number, time.monotonic()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Method, batch: object, batch_idx: int
    ) -> None:
        """Dropout draws from the global state, so make that a function of the step."""
        seed = derive_seed(pl_module.seed, "step", trainer.current_epoch, batch_idx, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif pl_module.device.type == "mps":
            torch.mps.manual_seed(seed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Method, outputs: object, batch: object, batch_idx: int
    ) -> None:
        done = batch_idx + 1
        ends_epoch = done == trainer.num_training_batches or trainer.global_step == trainer.max_steps
        if ends_epoch or done % trainer.accumulate_grad_batches:
            return
        stop, save, unreadable = 0, False, Failures()
        if trainer.world_size == 1 or trainer.global_step >= self._next_vote:
            stop, save, unreadable = self._agree(trainer)
        if stop or save or unreadable or (self.every_steps and trainer.global_step % self.every_steps == 0):
            self.checkpoints.save(trainer, LAST_CHECKPOINT)
        self._stop_on(stop, unreadable)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        """Stop unsaved rather than run into the time limit, after which the job would not be requeued."""
        is_late = time.monotonic() - self._signalled_at > SECONDS_TO_END_VALIDATION
        if is_late and self._signal in requeue_signals():
            raise Interrupted(self._signal)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        stop, _, unreadable = self._agree(trainer)
        self._stop_on(stop, unreadable)

    def _agree(self, trainer: Trainer) -> tuple[int, bool, Failures]:
        """The signal to stop on, whether a save is due, and the unreadable files, over all processes.

        All must save and stop at the same step, so they vote every few seconds, without using the device.
        """
        now, step = time.monotonic(), trainer.global_step
        overdue = self._is_preempted or now - self._saved_at > 60 * (self.every_minutes or math.inf)
        if trainer.world_size == 1:
            return self._signal, overdue, self._unreadable
        rate = (step - self._last_vote[0]) / (now - self._last_vote[1]) if self._next_vote else 0
        signals, overdues, failures, rates = zip(
            *from_each_process(trainer, (self._signal, overdue, self._unreadable, rate)), strict=True
        )
        steps = min(int(min(rates) * SECONDS_BETWEEN_VOTES), MOST_STEPS_BETWEEN_VOTES)
        self._next_vote, self._last_vote = step + max(steps, 1), (step, now)
        return max(signals), any(overdues), {path: why for part in failures for path, why in part.items()}

    def _stop_on(self, number: int, unreadable: Failures) -> None:
        if unreadable:
            raise ResumableError(
                f"{UnreadableImageError(unreadable)} Or set data.skip_unreadable=true. The run is saved, "
                "and the same command then goes on."
            )
        if number:
            raise Interrupted(number)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Method, checkpoint: dict[str, Any]) -> None:
        self._saved_at, self._is_preempted = time.monotonic(), False
        if trainer.max_steps > 0:
            internals.mark_finished_epoch(checkpoint)
        own: set[str] = getattr(trainer.datamodule, "skipped", set())  # type: ignore[attr-defined]
        self.skipped = self.skipped.union(*from_each_process(trainer, own))
        checkpoint |= {"accumulated": trainer.accumulate_grad_batches, "skipped_files": sorted(self.skipped)}
        checkpoint["partial_sums"] = {}
        for name in TRAIN_METRICS:
            sums = torch.stack([pl_module.running_mean(name).mean_value, pl_module.running_mean(name).weight])
            checkpoint["partial_sums"][name] = trainer.strategy.reduce(sums, reduce_op="sum").tolist()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Method, checkpoint: dict[str, Any]) -> None:
        now = trainer.accumulate_grad_batches
        saved = migrate_resuming_state(checkpoint, self.accumulated or now)
        self._partial_sums, self.skipped = saved["partial_sums"], set(saved["skipped_files"])
        if saved["accumulated"] != now:
            internals.recount_batches(checkpoint, accumulated=saved["accumulated"], accumulating=now)


class FolderGoneError(ResumableError):
    """Nothing may be written to the folder, not even that the run failed."""


class StaysPut(Callback):
    """Stops the run if its folder is gone, after each epoch and before each checkpoint."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def check(self) -> None:
        """Call it before a write, which would make a moved or removed folder anew."""
        if not self.folder.config.is_file():
            raise FolderGoneError(
                f"{self.folder.path} was moved or removed while the run was going. Move it back, or set "
                "output_dir to where it is now. The run then goes on from its last checkpoint."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.check()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.on_train_epoch_end(trainer, pl_module)
