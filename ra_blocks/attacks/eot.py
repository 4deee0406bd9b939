"""Attacks on a random model: the expectation over its draws (EOT; Athalye et al. 2018)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.bpda import Approximated, BeforeHead, saturating_head
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.objectives import input_gradient, likeliest_targets, logits_of, margin, targeted_margin


class _MeanOfDraws(torch.autograd.Function):
    """The backward pass makes draws of its own, one at a time, so that memory does not grow with them."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, model: nn.Module, draws: int) -> Tensor:
        ctx.save_for_backward(images)
        ctx.model, ctx.draws = model, draws
        return torch.stack([logits_of(model, images) for _ in range(draws)]).mean(0)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor, None, None]:
        images = ctx.saved_tensors[0].detach().requires_grad_()
        total = torch.zeros_like(images)
        for _ in range(ctx.draws):
            with torch.enable_grad():
                logits = forward_logits(ctx.model, images).float()
            if logits.requires_grad:
                total += torch.autograd.grad(logits, images, grad_logits, materialize_grads=True)[0]
        return total / ctx.draws, None, None


class Averaged(nn.Module):
    """A random model's mean logits and mean gradient over `draws` calls, for an attack that knows no EOT."""

    def __init__(self, model: nn.Module, draws: int) -> None:
        super().__init__()
        self.model, self.draws, self.training = model, draws, model.training

    def forward(self, images: Tensor) -> Tensor:
        return _MeanOfDraws.apply(images, self.model, self.draws)


@dataclass(frozen=True, kw_only=True)
class ExpectedMargin(Attack):
    """The attack that `fast` uses on a random model: an ascent on the mean margin of several draws.

    It never stops early, since one misclassified draw may be luck. Its steps shrink and have momentum, which
    averages over further draws.

    Attributes:
        target: Which wrong class to aim at, where 0 is the likeliest. `None` takes the best of each draw.
        bpda: Take gradients through rounding and masks. Where there are none, the attack is left out.
    """

    averages_draws = True

    draws: int
    steps: int = 20
    target: int | None = None
    bpda: bool = False

    @property
    def _is_optional(self) -> bool:  # type: ignore[override]
        return self.bpda  # It runs the user's code in a way that it was not written for.

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        model = BeforeHead(model) if saturating_head(model, images[:1]) else model
        if self.bpda:
            model = approximated = Approximated(model)
            input_gradient(approximated, images[:1], margin, labels[:1])
            if not approximated.obstacles:
                return images
        goal: tuple[Any, ...] = margin, labels
        if self.target is not None:
            ranked = likeliest_targets(
                logits_of(Averaged(model, self.draws), images), labels, self.target + 1
            )
            goal = targeted_margin, labels, ranked[:, -1]
        point, velocity = images, torch.zeros_like(images)
        for step in range(self.steps):
            velocity = velocity * (0.8 * step / self.steps)
            for _ in range(self.draws):
                velocity += input_gradient(model, point, *goal).gradient.nan_to_num(0.0)
            direction = self.threat.direction(self.threat.geometry.usable_gradient(velocity, point), images)
            point = self.threat.project(point + 1.5 * self.eps * (1 - step / self.steps) * direction, images)
        return point
