"""The settings that the adversarial methods share."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from lightning_modules.methods.awp import Network
from lightning_modules.methods.method import Method
from ra_blocks.attacks import PGD, Attack
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.norms import parse_pixels
from ra_blocks.attacks.pgd import parse_step_size
from ra_blocks.core.arguments import check_number


class AttackBased(Method):
    """A method whose adversary takes gradient steps.

    Args:
        step_size: The step in pixel units. Unless it is set, the step follows `eps`.
        step_ratio: The step in multiples of `eps`. `None` takes the attack's default.
        batchnorm: The network's mode under attack: `"eval"`, `"batch"` (batch statistics, running
            ones kept) or `"train"` (running statistics updated).
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        batchnorm: str,
        step_size: float | str | None = None,
        step_ratio: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.batchnorm = batchnorm
        self.step_ratio = None if step_ratio is None else check_number("step_ratio", step_ratio, 1e-6)
        if step_size is not None:
            # Held as a ratio, so that it shrinks with the budget during a warm-up.
            self.step_ratio = parse_step_size(step_size, self.eps, self.norm) / (self.eps or 1)

    def step_at(self, eps: float) -> float | None:
        return None if self.step_ratio is None else self.step_ratio * eps


class MultiStep(AttackBased):
    """A method whose adversary is PGD, under any norm.

    Args:
        steps: The number of gradient steps of the training attack.
        start: Where the training attack starts: `"uniform"` in the ball, `"gaussian"` or `"clean"`.
        start_std: The deviation of a Gaussian start, in pixel units.
    """

    attack_loss = "ce"

    def __init__(
        self, model: nn.Module, *, start: str, steps: int = 10, start_std: float | str = 0.001, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.steps, self.start, self.start_std = steps, start, parse_pixels("start_std", start_std)
        self.pgd(self.eps)  # Refuse bad settings now, not at the first batch.

    def pgd(self, eps: float) -> PGD:
        return PGD(
            eps,
            norm=self.norm,
            batchnorm=self.batchnorm,
            steps=self.steps,
            step_size=self.step_at(eps),
            loss=self.attack_loss,
            start=self.start,
            start_std=self.start_std,
        )

    def adversary(self, eps: float) -> Attack:
        return self.pgd(eps)


class Regularized(MultiStep):
    """A method whose loss also sees the clean logits, and weighs their divergence by `beta`."""

    formula: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: float,
        start: str = "gaussian",
        batchnorm: str = "eval",
        **options: Any,
    ) -> None:
        super().__init__(model, start=start, batchnorm=batchnorm, **options)
        self.beta = check_number("beta", beta)

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        clean, logits = forward_logits(model, images), forward_logits(model, adversarial)
        loss = type(self).formula(clean, logits, labels, beta=self.beta, label_smoothing=self.label_smoothing)
        return loss, logits
