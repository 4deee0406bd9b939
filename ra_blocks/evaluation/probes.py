"""Signs that a robust accuracy is too good to be true (Athalye et al. 2018; Carlini et al. 2019)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ra_blocks.attacks.adapters import Square
from ra_blocks.attacks.aims import aimed
from ra_blocks.attacks.bpda import Approximated, BeforeHead, Garble, saturating_head
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.fast import LoggedFast, StageLog
from ra_blocks.attacks.fast.black_box import Queries
from ra_blocks.attacks.fast.choices import MOST_LEVERS, count_levers
from ra_blocks.attacks.noise import gaussian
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
from ra_blocks.core.guard import differ, seed_globally
from ra_blocks.evaluation.chunks import Plan
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.inputs import Sample
from ra_blocks.evaluation.result import class_name, share
from ra_blocks.evaluation.schema import CodedWarning
from ra_blocks.evaluation.suite import Columns, Conditions, Suite

CHECKS = ("quick", "full", "none")
SMOOTHING = 0.25
_CHOICE_IMAGES = 128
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
    return majority + _false_robustness(
        plan, (columns["robust"] > 0.5) & (columns["clean"] > 0.5), columns["margin"]
    )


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
    smoothed, levers = Approximated(logit_view), 0
    with suppress(Exception):  # The plain gradients are then all that any suite had.
        smoothed.widths = images.new_full((1,), SMOOTHING)
        levers = count_levers(smoothed, images, len(images))
        logit_view = smoothed if suite.looks_past_masking or not smoothed.obstacles else logit_view
    found.append(_too_many_choices(levers, conditions))
    with probe("a part outside torch"):
        found.append(_outside_torch(smoothed, images) if "NumPy" in smoothed.obstacles else None)
    with probe("vanishing gradients"):
        found.append(_vanishing(model, logit_view, images, labels, suite))
    with probe("an unbounded budget"):
        found.append(_unbounded(logit_view, images, labels, conditions.threat.norm, effort.unbounded_steps))
    if not (suite.looks_past_masking or conditions.draws):
        own, target, mask = next(plan.aim[by_margin].groups(len(by_margin), plan.device))

        def closest(count: int) -> Evaluator:
            images, labels = plan.load(by_margin[own][:count])
            network, labels = aimed(model, images, labels, target)
            evaluator = Evaluator(
                network, images, labels, seed=conditions.seed, batch_size=conditions.batch_size
            )
            evaluator.mask = mask
            return evaluator

        with probe("masked gradients"):
            if smoothed.obstacles or levers:
                # The margin does not tell which images are close to a choice.
                found.append(_bpda(closest(_CHOICE_IMAGES if levers else effort.bpda_images), conditions))
        with probe("a black-box attack"):
            found.append(_black_box(closest(effort.black_box_images), conditions, effort.queries))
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


def _too_many_choices(levers: int, conditions: Conditions) -> CodedWarning | None:
    if levers <= (0 if conditions.draws else MOST_LEVERS):
        return None
    return CodedWarning(
        "hard_choices",
        "Hard choices: the model chooses by an argmax, a top-k or a threshold, which gradients do not see. "
        f"Not all of its {levers:,} alternatives can be attacked, so the accuracy may be too high.",
    )


def _outside_torch(model: Approximated, images: Tensor) -> CodedWarning | None:
    """Values may leave torch to be logged, or to come back as a processed image, which BPDA gets past."""

    def logits(garble: Garble | None) -> Tensor:
        model.garble = garble
        seed_globally(0)
        try:
            return forward_logits(model, images.clone().requires_grad_()).detach()
        finally:
            model.garble = None

    def acts(garble: Garble) -> bool:
        with suppress(Exception):  # The values may be out of the range that the code takes.
            return differ(plain, logits(garble))
        return False

    plain, noise = logits(None), torch.Generator().manual_seed(0)
    garbles: list[Garble] = [
        lambda x: 0.9 * x.flatten().roll(1).view_as(x),
        lambda x: 100 * x + 1,
        lambda x: -100 * x,
    ]
    garbles += [
        lambda x: 100 * gaussian(x.flatten(), noise).view_as(x)
    ] * 4  # For a detector that seldom fires.
    if model.has_rejoined or not any(map(acts, garbles)):
        return None
    return CodedWarning(
        "outside_torch",
        "Outside torch: a part of the answer is computed in NumPy or Python, where no gradient reaches, "
        "so the accuracy may be too high. Write that part in torch.",
    )


def _bpda(evaluator: Evaluator, conditions: Conditions) -> CodedWarning | None:
    log = StageLog()
    attack = LoggedFast(
        **vars(conditions.threat), batch_size=conditions.batch_size, log=log, last_stage="choices"
    )
    evaluator.run("fast", attack)
    if not (
        broken := sum(int(log.broken[stage].sum()) for stage in ("bpda", "choices") if stage in log.broken)
    ):
        return None
    return CodedWarning(
        "masked_gradients",
        f"Masked gradients: an approximate backward pass (BPDA) or a changed hard choice broke {broken} of "
        f"{len(evaluator.labels)} images that the suite did not break, so the accuracy is too high. "
        "Try suite=fast, which counts them.",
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


def _black_box(evaluator: Evaluator, conditions: Conditions, queries: int) -> CodedWarning | None:
    threat, images, labels = conditions.threat, evaluator.images, evaluator.labels
    # On a GPU, the reference's Square attack would make the host wait ten times for each query.
    suits = Square.suits(images, threat.norm) and evaluator.mask is None and not is_accelerator(images.device)
    kind = Square if suits else Queries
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
