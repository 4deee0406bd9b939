"""Signs that a robust accuracy is too good to be true (Athalye et al. 2018; Carlini et al. 2019)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ra_blocks.attacks.adapters import Square
from ra_blocks.attacks.norms import get_norm
from ra_blocks.attacks.objectives import (
    cross_entropy,
    input_gradient,
    is_correct,
    likeliest_targets,
    logits_of,
    margin,
    targeted_margin,
)
from ra_blocks.attacks.softmax_head import BeforeSoftmax, are_probabilities
from ra_blocks.attacks.threat import Threat, format_eps
from ra_blocks.evaluation.referee import Referee
from ra_blocks.evaluation.suite import Conditions

CHECKS = ("quick", "full", "none")


@dataclass(frozen=True)
class _Effort:
    images: int
    repeats: int
    unbounded_steps: int
    black_box_images: int
    queries: int


def _effort(checks: str, standing: int) -> _Effort:
    if checks == "full":
        return _Effort(images=128, repeats=5, unbounded_steps=100, black_box_images=128, queries=1000)
    # About three passes for each image left standing, so that `fast` stays fast on a small sample.
    return _Effort(min(max(standing // 20, 4), 32), 1, 30, min(max(standing // 30, 1), 32), 40)


def false_robustness_warnings(
    model: nn.Module,
    load: Callable[[Tensor], tuple[Tensor, Tensor]],
    standing: Tensor,
    clean_margin: Tensor,
    conditions: Conditions,
    *,
    checks: str,
    follows_cross_entropy: bool,
) -> list[str]:
    """Probe the images left standing. No verdict changes, so that a suite's figure stays that suite's.

    Args:
        load: Gives the images and labels of some rows.
    """
    rows = standing.nonzero()[:, 0]
    if checks == "none" or len(rows) == 0 or conditions.threat.eps == 0:
        return []
    effort = _effort(checks, len(rows))
    by_margin = rows[clean_margin[rows].argsort(descending=True, stable=True)]
    spread = by_margin[torch.linspace(0, len(rows) - 1, min(effort.images, len(rows))).long()]
    found: list[str | None] = []
    images, labels = load(spread[: conditions.batch_size])

    outputs = logits_of(model, images)
    if any(_differ(outputs, logits_of(model, images)) for _ in range(effort.repeats)):
        found.append(
            "Random outputs: the same images gave different logits in eval mode. These attacks assume a "
            "deterministic model, so the figure is not reliable."
        )
    attacked = model
    if are_probabilities(outputs):
        attacked = BeforeSoftmax(model)
        weakened = (
            " It weakens these attacks." if follows_cross_entropy else " `fast` attacks what goes into it."
        )
        found.append(f"Softmax head: the outputs are probabilities.{weakened} Return logits instead.")
    found.append(
        _vanishing(model if follows_cross_entropy else attacked, images, labels, follows_cross_entropy)
    )
    found.append(_unbounded(attacked, images, labels, conditions.threat.norm, effort.unbounded_steps))
    found.append(_black_box(model, *load(by_margin[: effort.black_box_images]), conditions, effort.queries))
    return [warning for warning in found if warning]


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).nan_to_num().abs().max() > 1e-4 * first.nan_to_num(0, 0, 0).abs().max())


def _vanishing(model: nn.Module, images: Tensor, labels: Tensor, follows_cross_entropy: bool) -> str | None:
    logits, loss, gradient = input_gradient(
        model, images, cross_entropy if follows_cross_entropy else margin, labels
    )
    dead = ~(gradient.nan_to_num(0.0).flatten(1).abs().amax(1) > 0)
    if follows_cross_entropy and not dead.any():
        # Once the true class's probability rounds to 1, its logit drops out of the gradient.
        dead = (loss == 0) & (margin(logits, labels) < -50)
    if not dead.any():
        return None
    remedy = "Try suite=fast, which does not depend on the logits' scale." if follows_cross_entropy else ""
    return (
        "Vanishing gradients: "
        f"{int(dead.sum())} of {len(dead)} probed images give the attack no usable gradient, "
        "so the figure is probably too high. "
        f"{remedy or 'Try suite=autoattack, which has a black-box attack.'}"
    )


def _unbounded(model: nn.Module, images: Tensor, labels: Tensor, norm: str, steps: int) -> str | None:
    black_to_white = torch.ones(1, *images.shape[1:], dtype=torch.float64)
    threat = Threat(float(get_norm(norm).size(black_to_white)), norm)
    point, count, targets = images, len(images), likeliest_targets(logits_of(model, images), labels, 3)
    for step in range(steps):
        # The likeliest target can be a dead end, so three take turns.
        target = targets[:, step * targets.shape[1] // steps]
        logits, _, gradient = input_gradient(model, point, targeted_margin, labels, target)
        point = (point + threat.eps / 16 * threat.direction(gradient)).clamp(0, 1)
        correct = is_correct(logits, labels)
        point, labels, targets = point[correct], labels[correct], targets[correct]
        if len(labels) == 0:
            return None
    return (
        "Unbounded budget: "
        f"{len(labels)} of {count} probed images survive {steps} gradient steps with no limit "
        "on the change. The gradients mislead the attack, or the model ignores its input."
    )


def _black_box(
    model: nn.Module, images: Tensor, labels: Tensor, conditions: Conditions, queries: int
) -> str | None:
    if images.dim() != 4 or min(images.shape[2:]) < 5:  # Square's windows need room.
        return None
    if conditions.threat.norm not in Square.norms:
        return None
    referee = Referee(model, images, labels, seed=conditions.seed, batch_size=conditions.batch_size)
    referee.challenge("square", Square(**vars(conditions.threat), queries=queries))
    if not (broken := int((~referee.standing).sum())):
        return None
    return (
        "Black box: "
        f"{queries} gradient-free queries at eps {format_eps(conditions.threat.eps)} broke {broken} of "
        f"{len(labels)} images that the suite left standing, so the figure is too high. Try suite=autoattack."
    )
