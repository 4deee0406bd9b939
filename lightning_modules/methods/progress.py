"""How far a run has come, and the callback that relaxes a retrofitted network's activations by that."""

import math

from lightning import Callback, LightningModule, Trainer

from ra_blocks.core.arguments import check_number
from ra_blocks.models.edits import DEFAULT_SPAN, relax, relaxation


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


class Relax(Callback):
    """Moves the activations that `ra_blocks.retrofit` replaced from the old function to the smooth one.

    Our methods add it themselves. Add it to change `over`, or for a LightningModule of your own. It never
    moves an activation back, so a network that has relaxed already stays as it is.

    Args:
        over: The fraction of the run at whose end the activations are smooth. For a run without an end, it
            is a fraction of one epoch.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import Relax
        >>> from ra_blocks import retrofit
        >>> model = retrofit(timm.create_model("test_resnet"), verbose=False)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 32, 32), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[Relax(0.5)], **quiet).fit(FastAT(model), loader)
        >>> model.act1
        SiLU()
    """

    def __init__(self, over: float = DEFAULT_SPAN) -> None:
        self.over = check_number("relax_over", over, 1e-6, 1)
        self._reached = 1.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reached = 1.0 if (reached := relaxation(pl_module)) is None else reached

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._reached < 1:
            epoch, epochs = position(trainer, batch_idx + 1)
            if (fraction := epoch / (epochs if epochs < math.inf else 1) / self.over) > self._reached:
                relax(pl_module, fraction)
                self._reached = fraction
