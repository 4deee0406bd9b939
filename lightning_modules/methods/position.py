"""Where a run stands, in epochs."""

import math

from lightning import Trainer


class KnowsEarlierEpochs:
    """The base of a callback that knows how far a run had come before it was resumed.

    Where `max_steps` cut an epoch short and the run was then extended, the epoch's number overstates the
    work that was done. `position` corrects for that if the trainer has such a callback.
    """

    earlier_epochs = earlier_steps = 0


def _epochs_cut_off(trainer: Trainer, updates_per_epoch: int) -> float:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, KnowsEarlierEpochs):
            return max(callback.earlier_epochs - callback.earlier_steps / updates_per_epoch, 0)
    return 0


def position(trainer: Trainer, batch_index: int) -> tuple[float, float]:
    """The epochs that were done before this batch's update, and the epochs in the whole run.

    Both can be fractional, and the second is infinite for a run with no end. A `batch_index` past the
    epoch's last stands for the first batch of the next.
    """
    max_epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
    if math.isinf(trainer.num_training_batches):
        if trainer.max_steps > 0:
            return (max_epochs or 1) * trainer.global_step / trainer.max_steps, max_epochs or 1
        return trainer.current_epoch, max_epochs or math.inf
    updates = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    is_over = batch_index >= trainer.num_training_batches
    share = 1 if is_over else batch_index // trainer.accumulate_grad_batches / updates
    done, epochs = trainer.current_epoch + share, max_epochs or math.inf
    if trainer.max_steps > 0 and trainer.max_steps / updates <= epochs:
        return done - _epochs_cut_off(trainer, updates), trainer.max_steps / updates
    return done, epochs
