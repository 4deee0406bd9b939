"""Projected gradient descent (Madry et al. 2018) and its single-step forms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ra_blocks.attacks import noise
from ra_blocks.attacks.attack import AimableAttack, Attack, Outcome, worst_of
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.norms import get_norm, parse_pixels
from ra_blocks.attacks.objectives import (
    Objective,
    cross_entropy,
    cw_margin,
    input_gradient,
    is_correct,
    kl_divergence,
    logits_of,
)
from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.errors import InputError

LOSSES: dict[str, Objective] = {"ce": cross_entropy, "kl": kl_divergence, "cw": cw_margin}
_NUDGE = 1e-3


@dataclass(frozen=True, kw_only=True)
class PGD(AimableAttack):
    """Projected gradient descent (Madry et al. 2018): fixed steps, each projected back into the budget.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        target, mask: The class to drive the images to, and the pixels that may change. See `Attack`.
        steps: The gradient steps of each run.
        step_size: In pixel units. The default is eps/4, or 2·eps/steps where that could not cross the ball.
        restarts: Runs in all. Later ones go only to the images that are still classified correctly.
        loss: `"ce"`, `"kl"` (from the clean prediction, as in TRADES) or `"cw"` (the margin).
        start: `"uniform"` in the ball, `"unclipped"` (the same, but not held to [0, 1]), `"gaussian"` or
            `"clean"`.
        start_std: The deviation of a Gaussian start.
        early_stop: Return an image as soon as it is misclassified, as evaluation wants.
            Otherwise return the last step, as training wants.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import PGD
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> attacked = PGD("8/255", steps=10)(model, images, labels := model(images).argmax(1))
        >>> round((attacked - images).abs().max().item() * 255)
        8
    """

    steps: int = 20
    step_size: float | None = None
    restarts: int = 1
    loss: str = "ce"
    start: str = "uniform"
    start_std: float = 0.001
    early_stop: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("steps", self.steps)
        check_int("restarts", self.restarts)
        check_choice("loss", self.loss, LOSSES)
        check_choice("start", self.start, ("uniform", "unclipped", "gaussian", "clean"))
        if self.loss == "kl" and self.start == "clean":
            raise InputError("The KL loss has no gradient at the clean image. Use start='gaussian'.")
        object.__setattr__(self, "start_std", parse_pixels("start_std", self.start_std))
        if self.start == "unclipped" and self.early_stop:
            raise InputError(
                "With early_stop, an unclipped start could come back outside [0, 1]. Use 'uniform'."
            )
        if self.step_size is not None:
            object.__setattr__(self, "step_size", parse_step_size(self.step_size, self.eps, self.norm))

    @property
    def takes_soft_labels(self) -> bool:
        return self.loss != "cw"

    @property
    def step(self) -> float:
        """`step_size`, or its default. That is never stored, so a copy with another `eps` gets its own."""
        return max(self.eps / 4, 2 * self.eps / self.steps) if self.step_size is None else self.step_size

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"step_size": self.step}

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        # What the loss compares the logits with.
        reference = logits_of(model, images) if self.loss == "kl" else labels
        if self.loss == "kl" and torch.is_autocast_enabled(images.device.type):
            # In 16 bits, the start's logits often round to the clean ones, where the gradient is zero.
            reference = reference + _NUDGE * noise.gaussian(reference, generator)

        def run(_: Tensor, rows: Tensor) -> Outcome:
            return self._run(
                model, images[rows], labels[rows], reference[rows], noise.select(generator, rows)
            )

        return worst_of(self.restarts, len(images), run, images.device)

    def _start(self, clean: Tensor, generator: Generators) -> Tensor:
        if self.start == "clean":
            return clean
        if self.start == "gaussian":
            return self.threat.start_near(clean, self.start_std, generator)
        if self.start == "unclipped":
            return clean + self.threat.geometry.random_start(self.eps, clean, generator)
        return self.random_start(clean, generator)

    def _run(
        self, model: nn.Module, clean: Tensor, labels: Tensor, reference: Tensor, generator: Generators
    ) -> Outcome:
        threat, objective = self.threat, LOSSES[self.loss]
        point = self._start(clean, generator)
        rows = torch.arange(len(clean), device=clean.device)
        fooled = torch.ones_like(rows, dtype=torch.bool)  # It stays so for the images that stop early.
        outcome = Outcome(point.clone(), torch.zeros(len(clean), device=clean.device), fooled)
        for _ in range(self.steps):
            logits, _, gradient = input_gradient(model, point, objective, reference)
            if self.early_stop and len(correct := is_correct(logits, labels).nonzero()[:, 0]) < len(rows):
                outcome.images[rows] = point  # Those that go on are written again.
                rows, point, gradient, clean, labels, reference = (
                    tensor[correct] for tensor in (rows, point, gradient, clean, labels, reference)
                )
                if len(rows) == 0:
                    return outcome
            point = threat.project(point.add(threat.direction(gradient, clean), alpha=self.step), clean)
        outcome.images[rows] = point
        if self.restarts > 1:  # Only comparing runs needs the logits of the last step.
            logits = logits_of(model, point)
            outcome.loss[rows] = objective(logits, reference)
            outcome.fooled[rows] = ~is_correct(logits, labels)
        return outcome


def parse_step_size(value: object, eps: float, norm: str) -> float:
    step = parse_pixels("step_size", value)
    if (step == 0 and eps > 0) or (step >= get_norm(norm).step_limit and step > 2 * eps):
        hint = f" Did you mean {step:g}/255?" if step else ""
        raise InputError(f"step_size={value} is no usable step for pixels in [0, 1].{hint}")
    return step


@dataclass(frozen=True)
class FGSM(AimableAttack):
    """The fast gradient sign method (Goodfellow et al. 2015): one step of the whole budget.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        target, mask: The class to drive the images to, and the pixels that may change. See `Attack`.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import FGSM
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> attacked = FGSM("8/255")(model, images, labels := model(images).argmax(1))
        >>> round((attacked - images).abs().max().item() * 255)
        8
    """

    @property
    def takes_soft_labels(self) -> bool:
        return True

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        gradient = input_gradient(model, images, cross_entropy, labels).gradient
        return self.threat.project(images + self.eps * self.threat.direction(gradient, images), images)


@dataclass(frozen=True, kw_only=True)
class NoisyFGSM(Attack):
    """N-FGSM's training perturbation (de Jorge et al. 2022). It is never projected, so it exceeds `eps`.

    Attributes:
        noise_ratio: The uniform noise's half-width, in multiples of `eps`.
    """

    step_size: float
    noise_ratio: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("noise_ratio", self.noise_ratio)
        object.__setattr__(self, "step_size", parse_step_size(self.step_size, self.eps, self.norm))

    @property
    def takes_soft_labels(self) -> bool:
        return True

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        change = self.threat.geometry.random_start(self.eps, images, generator)
        noisy = (images + self.noise_ratio * change).clamp(0, 1)
        gradient = input_gradient(model, noisy, cross_entropy, labels).gradient
        return (noisy + self.step_size * self.threat.direction(gradient, noisy)).clamp(0, 1)
