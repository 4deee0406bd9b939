"""Signs that a robust accuracy is too good to be true (Athalye et al. 2018; Carlini et al. 2019)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ra_blocks.attacks.adapters import Square
from ra_blocks.attacks.bpda import Approximated, BeforeHead, saturating_head
from ra_blocks.attacks.fast import LoggedFast, StageLog
from ra_blocks.attacks.fast.black_box import Queries
from ra_blocks.attacks.norms import Threat, format_eps, get_norm
from ra_blocks.attacks.objectives import (
    cross_entropy,
    input_gradient,
    is_correct,
    likeliest_targets,
    logits_of,
    margin,
    targeted_margin,
)
from ra_blocks.core.devices import is_accelerator
from ra_blocks.core.errors import first_line
from ra_blocks.core.guard import seed_globally
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.chunks import Plan
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.inputs import Sample
from ra_blocks.evaluation.result import class_name, share
from ra_blocks.evaluation.schema import CodedWarning
from ra_blocks.evaluation.suite import Columns, Conditions, Suite

CHECKS = ("quick", "full", "none")
SMOOTHING = 0.25
_UNBOUNDED_HEADS = ("relu", "softplus", "clamp_min")
"""Heads that leave the winning logits as they are."""


@dataclass(frozen=True)
class _Effort:
    images: int
    bpda_images: int
    unbounded_steps: int
    black_box_images: int
    queries: int


def _effort(checks: str, robust: int) -> _Effort:
    if checks == "full":
        return _Effort(images=128, bpda_images=128, unbounded_steps=100, black_box_images=128, queries=1000)
    # About three passes for each robust image, so that `fast` stays fast on a small sample.
    return _Effort(
        images=min(max(robust // 20, 4), 32),
        bpda_images=16,
        unbounded_steps=30,
        black_box_images=min(max(robust // 30, 1), 32),
        queries=40,
    )


def probe_warnings(plan: Plan, columns: Columns) -> list[CodedWarning]:
    """Where the robust accuracy in `columns` means little, or may be too high."""
    seed_globally(plan.conditions.seed)
    majority = _majority(plan.sample, share(columns["clean"]), plan.conditions.classes)
    return majority + _false_robustness(plan, columns["robust"] > 0.5, columns["margin"])


def _false_robustness(plan: Plan, robust: Tensor, clean_margin: Tensor) -> list[CodedWarning]:
    """Probe the `robust` images. No verdict changes, so that a suite's accuracy stays that suite's."""
    model, conditions, suite = plan.model, plan.conditions, plan.suite
    rows = robust.nonzero()[:, 0]
    if conditions.checks == "none" or len(rows) == 0 or conditions.threat.eps == 0 or not suite.is_probed:
        return []
    effort = _effort(conditions.checks, len(rows))
    by_margin = rows[clean_margin[rows].argsort(descending=True, stable=True)]
    spread = by_margin[torch.linspace(0, len(rows) - 1, min(effort.images, len(rows))).long()]
    images, labels = plan.load(spread[: conditions.batch_size])
    found: list[CodedWarning | None] = []

    @contextmanager
    def probe(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The result is kept, even if the GPU has run out of memory.
            text = f"The probe for {name} could not run. It said: {first_line(error)}"
            found.append(CodedWarning("probe_failed", text))

    logit_view: nn.Module = model
    with probe("a saturating head"):
        if head := saturating_head(model, images[:1]):
            logit_view = BeforeHead(model)
            found.append(_head(head, suite))
    smoothed = Approximated(logit_view)
    with suppress(Exception):  # The plain gradients are then all that any suite had.
        smoothed.widths = images.new_full((1,), SMOOTHING)
        input_gradient(smoothed, images[:1], margin, labels[:1])
        logit_view = smoothed if suite.looks_past_masking or not smoothed.obstacles else logit_view
    with probe("vanishing gradients"):
        found.append(_vanishing(model, logit_view, images, labels, suite))
    with probe("an unbounded budget"):
        found.append(_unbounded(logit_view, images, labels, conditions.threat.norm, effort.unbounded_steps))
    if not (suite.looks_past_masking or conditions.draws):
        with probe("masked gradients"):
            if smoothed.obstacles:
                found.append(_bpda(model, *plan.load(by_margin[: effort.bpda_images]), conditions))
        with probe("a black-box attack"):
            closest = plan.load(by_margin[: effort.black_box_images])
            found.append(_black_box(model, *closest, conditions, effort.queries))
    return [warning for warning in found if warning]


def _majority(sample: Sample, clean_accuracy: float, classes: int) -> list[CodedWarning]:
    """Warn unless the model beats always answering the commonest class by more than a standard error."""
    labels, names = sample.labels, sample.class_names
    label = int(labels.mode().values)
    most = int((labels == label).sum()) / len(labels)
    if len(labels) < 10 or most == 1 or clean_accuracy - most > math.sqrt(most * (1 - most) / len(labels)):
        return []
    text = (
        f"Majority class: a clean accuracy of {clean_accuracy:.1%} is no better than always answering "
        f"class {class_name(label, names, classes) or label}, which holds {most:.1%} of these images."
    )
    return [CodedWarning("majority_class", text)]


def _head(name: str, suite: Suite) -> CodedWarning | None:
    if suite.looks_past_masking or name in _UNBOUNDED_HEADS:
        return None
    found = "Softmax head: the outputs are probabilities"
    found = found if name == "softmax" else f"Saturating head: the model ends in {name}"
    return CodedWarning(
        "weakening_head", f"{found}. It weakens these attacks. Return logits, or use suite=fast."
    )


def _vanishing(
    model: nn.Module, logit_view: nn.Module, images: Tensor, labels: Tensor, suite: Suite
) -> CodedWarning | None:
    """Look for images without a gradient. `logit_view` smooths ReLUs, since inactive ones are no masking."""

    def is_dead(gradient: Tensor) -> Tensor:
        return ~(gradient.nan_to_num(0.0).flatten(1).abs().amax(1) > 0)

    dead = is_dead(input_gradient(logit_view, images, margin, labels).gradient)
    if suite.follows_cross_entropy:
        logits, loss, gradient = input_gradient(model, images, cross_entropy, labels)
        # Once the true class's probability rounds to 1, its logit drops out of the gradient.
        dead |= (loss == 0) & (is_dead(gradient) | (margin(logits, labels) < -50))
        dead |= is_dead(gradient).all()
    if not dead.any():
        return None
    remedy = (
        "Only a black-box attack can break them. Try suite=autoattack, which makes more queries."
        if suite.looks_past_masking
        else "Try suite=fast, which does not depend on the logits' scale and approximates missing gradients."
    )
    return CodedWarning(
        "vanishing_gradients",
        f"Vanishing gradients: {int(dead.sum())} of {len(dead)} probed images give the attack no usable "
        f"gradient, so the accuracy is probably too high. {remedy}",
    )


def _bpda(model: nn.Module, images: Tensor, labels: Tensor, conditions: Conditions) -> CodedWarning | None:
    log = StageLog()
    attack = LoggedFast(
        **vars(conditions.threat), batch_size=conditions.batch_size, log=log, last_stage="bpda"
    )
    attack(model, images, labels, generator=seeded_generator(conditions.seed))
    if "bpda" not in log.broken or not (broken := int(log.broken["bpda"].sum())):
        return None
    return CodedWarning(
        "masked_gradients",
        f"Masked gradients: an approximate backward pass (BPDA) broke {broken} of {len(labels)} images that "
        "the suite did not break, so the accuracy is too high. Try suite=fast, which counts them.",
    )


def _unbounded(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, steps: int
) -> CodedWarning | None:
    black_to_white = torch.ones(1, *images.shape[1:], dtype=torch.float64)
    threat = Threat(float(get_norm(norm).size(black_to_white)), norm)
    point, count, targets = images, len(images), likeliest_targets(logits_of(model, images), labels, 3)
    for step in range(steps):
        # The likeliest target can be a dead end, so three take turns.
        target = targets[:, step * targets.shape[1] // steps]
        logits, _, gradient = input_gradient(model, point, targeted_margin, labels, target)
        point = (point + threat.eps / 16 * threat.direction(gradient, point)).clamp(0, 1)
        correct = is_correct(logits, labels).nonzero()[:, 0]
        point, labels, targets = point[correct], labels[correct], targets[correct]
        if len(labels) == 0:
            return None
    return CodedWarning(
        "unbounded_budget",
        "Unbounded budget: "
        f"{len(labels)} of {count} probed images survive {steps} gradient steps with no limit "
        "on the change. The gradients mislead the attack, or the model ignores its input.",
    )


def _black_box(
    model: nn.Module, images: Tensor, labels: Tensor, conditions: Conditions, queries: int
) -> CodedWarning | None:
    threat = conditions.threat
    evaluator = Evaluator(model, images, labels, seed=conditions.seed, batch_size=conditions.batch_size)
    # On a GPU, the reference's Square attack would make the host wait ten times for each query.
    kind = Square if Square.suits(images, threat.norm) and not is_accelerator(images.device) else Queries
    for rows in torch.arange(len(labels), device=labels.device).split(conditions.batch_size):
        evaluator.attack_rows("square", kind(**vars(threat), queries=queries), rows)
    if not (broken := int((~evaluator.robust).sum())):
        return None
    return CodedWarning(
        "black_box",
        "Black box: "
        f"{queries} gradient-free queries at eps {format_eps(conditions.threat.eps)} broke {broken} of "
        f"{len(labels)} images that the suite did not break, so the accuracy is too high. Try suite=fast.",
    )
