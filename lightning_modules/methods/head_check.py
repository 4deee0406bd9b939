"""Checking that a network has as many outputs as its labels have classes."""

import logging

from lightning import Trainer
from torch import Tensor, nn

from lightning_modules.methods.passes import uncounted
from lightning_modules.methods.scoreboard import materialize
from ra_blocks.attacks.classifier import check_logits, top_class
from ra_blocks.attacks.guard import untouched
from ra_blocks.attacks.objectives import logits_of

logger = logging.getLogger("ra_blocks")


class HeadCheck:
    """Refuses a head with too few outputs at the first batch, and warns of too many after the first epoch."""

    def __init__(self) -> None:
        self._outputs = 0
        self._highest_label: Tensor | None = None
        self._has_reported = False

    def check_batch(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        if self._has_reported:
            return
        if not self._outputs:
            with uncounted():
                materialize(model, images)
                with untouched(model):
                    self._outputs = check_logits(logits_of(model, images), labels)
        highest = top_class(labels).max()
        self._highest_label = highest if self._highest_label is None else highest.maximum(self._highest_label)

    def warn_of_unused_outputs(self, trainer: Trainer) -> None:
        """Without class names, it warns only if over half are unused: a short epoch can miss some classes."""
        if self._has_reported or self._highest_label is None:
            return
        self._has_reported = True
        names = getattr(trainer.datamodule, "classes", None)  # type: ignore[attr-defined]
        if isinstance(names, list):
            classes = most_outputs = len(names)
        else:
            classes = int(self._highest_label) + 1
            most_outputs = 2 * classes
        if trainer.is_global_zero and self._outputs > most_outputs:
            logger.warning(
                "The network has %d outputs, and the labels %d classes. The spare outputs are classes that "
                "an attack can aim at. Build it with num_classes=%d.",
                self._outputs,
                classes,
                classes,
            )
