"""Auto-PGD (Croce and Hein 2020): momentum, and a step that halves when progress stalls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ra_blocks.attacks import noise
from ra_blocks.attacks.attack import AimableAttack, Outcome, worst_of
from ra_blocks.attacks.noise import Generators, per_image
from ra_blocks.attacks.norms import parse_pixels
from ra_blocks.attacks.objectives import (
    Objective,
    cross_entropy,
    input_gradient,
    is_correct,
    likeliest_targets,
    logits_of,
    targeted_dlr,
)
from ra_blocks.core.arguments import check_choice, check_int


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which progress is judged, each with the length of its window."""
    window, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    found, step = {}, window
    while step <= steps:
        found[step] = window
        window = max(window - shrink, shortest)
        step += window
    return found


class _RunState:
    """The per-image state of a run. Every attribute has one row for each image still attacked."""

    def __init__(
        self, clean: Tensor, loss_args: list[Tensor], start: Tensor, loss: Tensor, gradient: Tensor
    ) -> None:
        self.rows = torch.arange(len(clean), device=clean.device)
        self.clean, self.labels, self.targets = clean, loss_args[0], loss_args[-1]
        self.point = self.previous = self.best = start
        self.gradient = self.best_gradient = gradient
        self.best_loss = self.loss_at_checkpoint = loss
        # As in the reference, the first step's loss is compared with 0, not with the start's.
        self.last_loss = torch.zeros_like(loss)
        self.rises = torch.zeros_like(loss)
        self.step = torch.full_like(loss, 2.0)
        self.halved = torch.ones_like(loss, dtype=torch.bool)

    def keep(self, mask: Tensor) -> None:
        vars(self).update({name: value[mask] for name, value in vars(self).items()})

    def record(self, loss: Tensor) -> None:
        self.rises = self.rises + (loss > self.last_loss)
        self.last_loss = loss
        improved = loss > self.best_loss
        self.best_loss = torch.where(improved, loss, self.best_loss)
        self.best = torch.where(per_image(improved, self.best), self.point, self.best)
        self.best_gradient = torch.where(per_image(improved, self.best), self.gradient, self.best_gradient)

    def halve_where_stalled(self, window: int) -> None:
        stuck = ~self.halved & (self.best_loss <= self.loss_at_checkpoint)
        self.halved = (self.rises <= 0.75 * window) | stuck
        self.rises, self.loss_at_checkpoint = torch.zeros_like(self.rises), self.best_loss
        self.step = torch.where(self.halved, self.step / 2, self.step)
        self.point = torch.where(per_image(self.halved, self.best), self.best, self.point)
        self.gradient = torch.where(per_image(self.halved, self.best), self.best_gradient, self.gradient)


@dataclass(frozen=True, kw_only=True)
class APGD(AimableAttack):
    """Auto-PGD (Croce and Hein 2020): PGD with momentum, and a step that halves when progress stalls.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        target, mask: The class to drive the images to, and the pixels that may change. See `Attack`.
        steps: The gradient steps of each run.
        restarts: Runs for each target. Later ones go only to images that are still classified correctly.
        loss: `"ce"`, or `"targeted"` for one run against each of the likeliest wrong classes. That is the
            targeted DLR loss, or the plain margin below four classes.
        targets: How many wrong classes the targeted loss tries.
        start: `"random"` on the edge of the ball, `"gaussian"` or `"clean"`.
        early_stop: Return an image as soon as it is misclassified, as evaluation wants.
            Otherwise return the point of highest loss, as training wants.
        batch_size: Fill a smaller batch up to this size with further targets and restarts, in eval mode.
        start_std: The deviation of a Gaussian start.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import APGD
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> attacked = APGD(0.3, steps=10)(model, images, labels := model(images).argmax(1))
        >>> int((model(attacked).argmax(1) == labels).sum())  # Still correct.
        0
    """

    steps: int = 100
    restarts: int = 1
    loss: str = "ce"
    targets: int = 9
    start: str = "random"
    early_stop: bool = True
    batch_size: int | None = None
    start_std: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("steps", "restarts", "targets"):
            check_int(name, getattr(self, name))
        if self.batch_size is not None:
            check_int("batch_size", self.batch_size)
        check_choice("loss", self.loss, ("ce", "targeted"))
        check_choice("start", self.start, ("random", "gaussian", "clean"))
        object.__setattr__(self, "start_std", parse_pixels("start_std", self.start_std))

    @property
    def takes_soft_labels(self) -> bool:
        return self.loss == "ce"

    def settings(self) -> dict[str, Any]:
        """Without `start_std` where it does nothing, so that it cannot tell two protocols apart."""
        return {k: v for k, v in super().settings().items() if k != "start_std" or self.start == "gaussian"}

    def _start(self, clean: Tensor, generator: Generators) -> Tensor:
        if self.start == "gaussian":
            return self.threat.start_near(clean, self.start_std, generator)
        return self.threat.start_on_edge(clean, generator) if self.start == "random" else clean

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        targets = (
            likeliest_targets(logits_of(model, images), labels, self.targets)
            if self.loss == "targeted"
            else None
        )
        ranks = 1 if targets is None else targets.shape[1]

        def run(index: Tensor, rows: Tensor) -> Outcome:
            loss_args = [labels[rows]] if targets is None else [labels[rows], targets[rows, index % ranks]]
            objective: Objective = cross_entropy if targets is None else targeted_dlr
            return self._run(model, images[rows], objective, loss_args, noise.select(generator, rows))

        batch_size = self.batch_size if self.batch_size and self.batchnorm == "eval" else 0
        return worst_of(self.restarts * ranks, len(images), run, images.device, batch_size)

    def _run(
        self,
        model: nn.Module,
        clean: Tensor,
        objective: Objective,
        loss_args: list[Tensor],
        generator: Generators,
    ) -> Outcome:
        threat, windows = self.threat, checkpoints(self.steps)
        start = self._start(clean, generator)
        logits, loss, gradient = input_gradient(model, start, objective, *loss_args)
        state = _RunState(clean, loss_args, start, loss, gradient)
        outcome = Outcome(start.clone(), loss.clone(), torch.zeros_like(state.halved))

        for step in range(1, self.steps + 2):
            if self.early_stop and not (correct := is_correct(logits, state.labels)).all():
                outcome.images[state.rows[~correct]] = state.point[~correct]
                outcome.fooled[state.rows[~correct]] = True
                state.keep(correct)
            if len(state.rows) == 0 or step > self.steps:
                break
            if step - 1 in windows:
                state.halve_where_stalled(windows[step - 1])

            stride = per_image(state.step * self.eps, clean) * threat.direction(state.gradient, state.clean)
            point = threat.project(state.point + stride, state.clean)
            if step > 1:
                blend = state.point + 0.75 * (point - state.point) + 0.25 * (state.point - state.previous)
                point = threat.project(blend, state.clean)
            state.previous, state.point = state.point, point

            loss_args = [state.labels, state.targets][: len(loss_args)]
            if step < self.steps:
                logits, loss, state.gradient = input_gradient(model, point, objective, *loss_args)
            else:
                logits = logits_of(model, point)
                loss = objective(logits, *loss_args)
            state.record(loss)

        outcome.images[state.rows] = state.best
        outcome.loss[state.rows] = state.best_loss
        return outcome
