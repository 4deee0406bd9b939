"""Warnings for code and settings that a `Method` would otherwise ignore in silence."""

import logging
import math
from typing import TYPE_CHECKING

from ra_blocks.core.arguments import some_of

if TYPE_CHECKING:
    from lightning_modules.methods.method import Method

logger = logging.getLogger("ra_blocks")


def _ignored(method: "Method", base: type["Method"]) -> list[str]:
    name, trainer, found = type(method).__name__, method.trainer, []
    if type(method).forward is not base.forward and type(method).training_step is base.training_step:
        found.append(
            f"Training and validation call the network, not {name}.forward. Move that code into the network."
        )
    if "loss" in dict(method.named_children()):
        found.append(
            f"{name} has a module called loss, which is not used. Override the method loss() to call it."
        )
    follows_epochs = method.eps_warmup_epochs or (method.is_scheduled and (trainer.max_epochs or -1) > 0)
    if math.isinf(trainer.num_training_batches) and follows_epochs:
        found.append(
            "The loader has no length, so the schedule and the warm-up cannot tell how far the run is. "
            "Set limit_train_batches to the number of batches in an epoch."
        )
    return found


def _untrained(method: "Method") -> list[str]:
    updated = {
        p for optimizer in method.trainer.optimizers for g in optimizer.param_groups for p in g["params"]
    }
    left = [name for name, p in method.named_parameters() if p.grad is not None and p not in updated]
    if not (left and method.uses_chosen_optimizer):
        return []
    return [
        f"These get gradients and are not trained: {some_of(left)}. The optimiser has only the network's "
        "parameters that were trainable at the start. To train others, override configure_optimizers."
    ]


def warn_of_mistakes(method: "Method", base: type["Method"], shown: set[str]) -> None:
    """Call it after an epoch. It adds each warning to `shown`, and repeats none that is there."""
    for warning in (*_ignored(method, base), *_untrained(method)):
        if warning not in shown and method.trainer.is_global_zero:
            logger.warning("%s", warning)
        shown.add(warning)
