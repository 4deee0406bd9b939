"""Relaxes a retrofitted network's activations as it trains."""

import math

from lightning import Callback, LightningModule, Trainer

from lightning_modules.methods.schedules import position
from ra_blocks.core.arguments import check_number
from ra_blocks.models.edits import DEFAULT_SPAN, relax, relaxation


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
