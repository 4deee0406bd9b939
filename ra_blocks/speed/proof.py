"""A faster pass must show that it computes what the model does, before it is used."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ra_blocks.attacks.guard import is_device_error, untouched

OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 2e-2
"""Rounding can put a unit on the other side of a ReLU's kink, which changes the gradient by more."""


def agrees(shortcut: nn.Module, model: nn.Module, images: Tensor, batchnorm: str = "eval") -> bool:
    """Whether both give these images the same logits and gradients, from the same random state.

    An error counts as a difference. A shortcut that hands small batches to the model itself has a method
    `lean`, which is its own pass at any size. That method is what is compared.
    """

    def outcome(run: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        with untouched(model, batchnorm):
            point = images.clone().requires_grad_()
            logits = run(point.clone())
            weights = torch.arange(logits.numel()).to(logits).view_as(logits).cos()
            return logits.detach(), torch.autograd.grad(logits, point, weights)[0]

    try:
        pairs = zip(outcome(getattr(shortcut, "lean", shortcut)), outcome(model), strict=True)
        return all(
            ours.shape == real.shape and (ours - real).norm() <= tolerance * real.norm()
            for (ours, real), tolerance in zip(pairs, (OUTPUT_TOLERANCE, GRADIENT_TOLERANCE), strict=True)
        )
    except Exception as error:
        if is_device_error(error):
            raise
        return False
