"""What a method watches for as it trains: a wrong head, code that goes unused, and overflows in float16."""

import logging

import torch
from lightning import Trainer
from torch import Tensor, nn

from ra_blocks.attacks.classifier import as_logits, auxiliary_logits, check_logits, forward_logits, top_class
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import materialize, untouched
from ra_blocks.core.passes import uncounted

logger = logging.getLogger("ra_blocks")

AFTER_DIVERGENCE = "Earlier checkpoints are intact. Lower optimizer.lr or set trainer.gradient_clip_val."
RUNNING_STATISTICS = ("running_mean", "running_var")
MOST_IN_A_ROW = 16
"""So many overflows in a row mean that the run has diverged."""


def _weights_behind(output: Tensor, weights: list[nn.Parameter]) -> set[nn.Parameter]:
    if not (output.requires_grad and weights):
        return set()
    gradients = torch.autograd.grad(output.sum(), weights, retain_graph=True, allow_unused=True)
    return {weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None}


def _derived_outputs(model: nn.Module, images: Tensor) -> set[int]:
    """The places of the further outputs that have no weights of their own, as probabilities have none."""
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with untouched(model):
        for weight in weights:
            weight.requires_grad_(True)
        output = model(images.clone())
        main = _weights_behind(as_logits(output), weights)
        heads = enumerate(auxiliary_logits(output))
        return {place for place, head in heads if _weights_behind(head, weights) <= main}


class HeadCheck:
    """Refuses a head with too few outputs at the first batch, and warns of too many after the first epoch."""

    def __init__(self) -> None:
        self._outputs = 0
        self._highest_label: Tensor | None = None
        self._has_reported = False
        self._derived: set[int] = set()

    def check_batch(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        if self._has_reported:
            return
        if not self._outputs:
            with uncounted():
                materialize(model, images)
                with untouched(model):
                    output = model(images.clone())
                self._outputs = check_logits(as_logits(output), labels)
                if auxiliary_logits(output):  # Those that come in train mode only are heads.
                    self._derived = _derived_outputs(model, images)
        highest = top_class(labels).max()
        self._highest_label = highest if self._highest_label is None else highest.maximum(self._highest_label)

    def auxiliary_heads(self, output: object) -> list[Tensor]:
        return [head for place, head in enumerate(auxiliary_logits(output)) if place not in self._derived]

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


def check_forward(method: nn.Module, network: nn.Module, images: Tensor) -> None:
    """Refuse a `forward` that classifies otherwise than `network`. One that adds a softmax, say, passes."""
    with uncounted(), untouched(method), torch.no_grad():
        with untouched(method):  # So that a random network draws the same numbers again.
            logits = forward_logits(network, images)
        try:
            scores = method(images.clone())
        except Exception:  # It is meant for other input, or for another time than training.
            return
    if isinstance(scores, Tensor) and scores.shape == logits.shape:
        order, shift = logits.argsort(dim=1), 1e-3 * scores.abs().max()
        if (scores.gather(1, order).diff() < -shift).any():
            raise InputError(
                f"{type(method).__name__}.forward ranks the classes otherwise than its network, which is "
                "what training and validation call. Move that code into the network."
            )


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
