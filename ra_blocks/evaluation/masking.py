"""Signs that a robust accuracy is too good to be true (Athalye et al. 2018; Carlini et al. 2019)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ra_blocks.attacks.adapters import Square
from ra_blocks.attacks.objectives import (
    climb,
    cross_entropy,
    is_correct,
    look,
    margin,
    rivals,
    targeted_margin,
)
from ra_blocks.attacks.softmax_head import BeforeSoftmax, are_probabilities
from ra_blocks.attacks.threat import Threat, format_eps
from ra_blocks.evaluation.referee import Referee
from ra_blocks.evaluation.suites import Setting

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
    setting: Setting,
    *,
    checks: str,
    follows_cross_entropy: bool,
) -> list[str]:
    """Probe the images left standing. No verdict changes, so that a suite's figure stays that suite's.

    Args:
        load: Gives the images and labels of some rows.
    """
    rows = standing.nonzero()[:, 0]
    if checks == "none" or len(rows) == 0 or setting.threat.eps == 0:
        return []
    effort = _effort(checks, len(rows))
    by_margin = rows[clean_margin[rows].argsort(descending=True, stable=True)]
    spread = by_margin[torch.linspace(0, len(rows) - 1, min(effort.images, len(rows))).long()]
    found: list[str | None] = []
    images, labels = load(spread[: setting.batch_size])

    outputs = look(model, images)
    if any(_differ(outputs, look(model, images)) for _ in range(effort.repeats)):
        found.append(
            "Random outputs: the same images gave different logits in eval mode. These attacks assume a "
            "deterministic model, so the figure is not reliable."
        )
    climbed = model
    if are_probabilities(outputs):
        climbed = BeforeSoftmax(model)
        weakened = (
            " It weakens these attacks." if follows_cross_entropy else " `fast` attacks what goes into it."
        )
        found.append(f"Softmax head: the outputs are probabilities.{weakened} Return logits instead.")
    found.append(
        _vanishing(model if follows_cross_entropy else climbed, images, labels, follows_cross_entropy)
    )
    found.append(_unbounded(climbed, images, labels, setting.threat.norm, effort.unbounded_steps))
    found.append(_black_box(model, *load(by_margin[: effort.black_box_images]), setting, effort.queries))
    return [warning for warning in found if warning]


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).nan_to_num().abs().max() > 1e-4 * first.nan_to_num(0, 0, 0).abs().max())


def _vanishing(model: nn.Module, images: Tensor, labels: Tensor, follows_cross_entropy: bool) -> str | None:
    logits, loss, gradient = climb(model, images, cross_entropy if follows_cross_entropy else margin, labels)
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
    threat = Threat(1.0 if norm == "Linf" else math.sqrt(images[0].numel()), norm)
    point, count, targets = images, len(images), rivals(look(model, images), labels, 3)
    for step in range(steps):
        # The nearest rival can be a dead end, so three take turns.
        target = targets[:, step * targets.shape[1] // steps]
        logits, _, gradient = climb(model, point, targeted_margin, labels, target)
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
    model: nn.Module, images: Tensor, labels: Tensor, setting: Setting, queries: int
) -> str | None:
    if images.dim() != 4 or min(images.shape[2:]) < 5:  # Square's windows need room.
        return None
    referee = Referee(model, images, labels, seed=setting.seed, batch_size=setting.batch_size)
    referee.challenge("square", Square(**vars(setting.threat), queries=queries))
    if not (broken := int((~referee.standing).sum())):
        return None
    return (
        "Black box: "
        f"{queries} gradient-free queries at eps {format_eps(setting.threat.eps)} broke {broken} of "
        f"{len(labels)} images that the suite left standing, so the figure is too high. Try suite=autoattack."
    )
