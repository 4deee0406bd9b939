"""What a method watches for as it trains: a wrong head, code that goes unused, and overflows in float16."""

import logging
import math

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from ra_blocks.attacks.classifier import check_logits, top_class
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.arguments import some_of
from ra_blocks.core.guard import materialize, untouched
from ra_blocks.core.passes import uncounted

logger = logging.getLogger("ra_blocks")

AFTER_DIVERGENCE = "Earlier checkpoints are intact. Lower optimizer.lr or set trainer.gradient_clip_val."
RUNNING_STATISTICS = ("running_mean", "running_var")
MOST_IN_A_ROW = 16
"""So many overflows in a row mean that the run has diverged."""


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


def _untrained_parameters(module: LightningModule) -> list[str]:
    """The names of those that get gradients, and that no optimiser holds."""
    groups = (group for optimizer in module.trainer.optimizers for group in optimizer.param_groups)
    updated = {parameter for group in groups for parameter in group["params"]}
    return [name for name, p in module.named_parameters() if p.grad is not None and p not in updated]


class Mistakes:
    """Warns once of code and settings that an epoch has ignored, and that were meant to count."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()

    def warn(
        self, method: LightningModule, *, bypasses_forward: bool, needs_length: bool, built_optimizer: bool
    ) -> None:
        name, found = type(method).__name__, []
        if bypasses_forward:
            found.append(
                f"Training and validation call the network, not {name}.forward. "
                "Move that code into the network."
            )
        if "loss" in dict(method.named_children()):
            found.append(
                f"{name} has a module called loss, which is not used. Override the method loss() to call it."
            )
        if needs_length and math.isinf(method.trainer.num_training_batches):
            found.append(
                "The loader has no length, so the schedule and the warm-up cannot tell how far the run is. "
                "Set limit_train_batches to the number of batches in an epoch."
            )
        if built_optimizer and (untrained := _untrained_parameters(method)):
            found.append(
                f"These get gradients and are not trained: {some_of(untrained)}. The optimiser has only the "
                "network's parameters that were trainable at the start. To train others, override "
                "configure_optimizers."
            )
        for mistake in found:
            if mistake not in self._warned_of and method.trainer.is_global_zero:
                logger.warning("%s", mistake)
        self._warned_of.update(found)


class Overflows:
    """Keeps an overflow out of the running statistics and the logs, without making the host wait.

    The gradient scaler skips that step's update, since its gradients are not finite.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        statistics = [buffer for name, buffer in model.named_buffers() if name.endswith(RUNNING_STATISTICS)]
        self._statistics = [buffer.data for buffer in statistics if buffer.dim() == 1]
        self._last_finite = torch.cat(self._statistics) if self._statistics else None
        self._in_a_row = torch.zeros((), device=device)

    def recover(self, loss: Tensor) -> Tensor:
        """Put back the running statistics that overflowed, and return whether to leave `loss` uncounted."""
        if self._last_finite is not None:
            now = torch.cat(self._statistics)
            self._last_finite = torch.where(now.isfinite(), now, self._last_finite)
            torch._foreach_copy_(self._statistics, self._last_finite.split(list(map(len, self._statistics))))
        has_overflowed = ~loss.isfinite()
        self._in_a_row = (self._in_a_row + 1) * has_overflowed
        return has_overflowed & (self._in_a_row < MOST_IN_A_ROW)
