"""Where a run stands, in epochs."""

import math

from lightning import Trainer


def position(trainer: Trainer, batch_index: int) -> tuple[float, float]:
    """The epochs behind the update that this batch belongs to, and the epochs in the run.

    The second is infinite for a run with no end. A `batch_index` past the epoch's last stands for the
    first batch of the next.
    """
    max_epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
    if math.isinf(trainer.num_training_batches):
        if trainer.max_steps > 0:
            return (max_epochs or 1) * trainer.global_step / trainer.max_steps, max_epochs or 1
        return trainer.current_epoch, max_epochs or math.inf
    updates = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    is_over = batch_index >= trainer.num_training_batches
    done = trainer.current_epoch + (
        1 if is_over else batch_index // trainer.accumulate_grad_batches / updates
    )
    limits = [max_epochs, trainer.max_steps > 0 and trainer.max_steps / updates]
    epochs = min((limit for limit in limits if limit), default=math.inf)
    if epochs == limits[1]:
        ended, steps = getattr(trainer.lightning_module, "_resumed_after", (0, 0))
        done -= max(ended - steps / updates, 0)  # In an extended run, max_steps has cut an epoch short.
    return done, epochs
