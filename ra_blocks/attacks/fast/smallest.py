"""The smallest change that misclassifies each image, from which accuracy at every budget can be read."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.bpda import Approximated
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.fast import PROTOCOL, Fast, StageLog, run_stages, with_logits
from ra_blocks.attacks.fast.choices import count_levers
from ra_blocks.attacks.fast.gradient import TARGETS
from ra_blocks.attacks.fast.margins import MarginSearch, projected_step
from ra_blocks.attacks.noise import Generators, image_seeds, per_image
from ra_blocks.attacks.norms import NarrowedThreat
from ra_blocks.attacks.objectives import (
    input_gradient,
    is_correct,
    likeliest_targets,
    logits_of,
    margin,
    targeted_margin,
)
from ra_blocks.core.seeds import seeded_generator


class Round(NamedTuple):
    """Steps that shrink from `first` to `last` radii, for the pairs within `slack` of their image's best."""

    steps: int
    first: float
    last: float
    slack: float


SLACK = 0.7
"""Targets are tried if a linear model puts them no more than this share further off than the nearest."""
ROUNDS = (Round(1, 1.0, 1.0, 0.4), Round(8, 0.9, 0.4, 0.15), Round(16, 0.4, 0.01, 0.04))
STRIDE = 6
"""Short steps follow the gradient itself, so many times as far. Its sign alone would zigzag along a ridge."""
OVERSHOOT = 3e-4
"""Each step aims past the boundary by this share of the clean margin."""
SECANTS, LANDINGS = 7, 7
ROUGH = 0.3
"""An image is rough if the logarithm of its distance is this far from a linear model's.

All are, if the median image is half as far.
"""


class Restart(NamedTuple):
    """An ascent from a random point for each of the best few `targets` so far."""

    targets: int
    steps: int


RESTARTS = (Restart(9, 5), Restart(3, 15), Restart(2, 20), Restart(1, 40))
SHRINK = 0.15
CHECK_BELOW, CHECKS = 0.85, 6
"""On a model that hides its gradients, all of `fast` tries this share of each distance, so many times."""


class _Pairs(NamedTuple):
    """A row for each image and target: the latest point, and the radius at which the margin should close."""

    image: Tensor
    target: Tensor
    point: Tensor
    radius: Tensor

    def rows(self, rows: Tensor) -> "_Pairs":
        return _Pairs(*(column[rows] for column in self))

    @staticmethod
    def join(parts: list["_Pairs"]) -> "_Pairs":
        return _Pairs(*map(torch.cat, zip(*parts, strict=True)))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first.flatten(1), second.flatten(1))


class _Shrinking:
    """Holds the smallest misclassified change of each image so far, as `distance` and `nearest`."""

    def __init__(self, search: MarginSearch, seeds: list[int]) -> None:
        self.search, self.seeds = search, seeds
        self.images, self.labels, self.threat = search.images, search.labels, search.threat
        self.nearest, self.distance = search.images.clone(), torch.where(search.robust, torch.inf, 0.0)
        self.model, self.is_masked, self.has_kinks = search.model, False, False
        with suppress(Exception):  # `run_stages` meets the same error, and reports it.
            approximated = Approximated(search.model)
            self.is_masked = bool(
                count_levers(approximated, self.images, search.batch_size) or approximated.obstacles
            )
            self.model = approximated if approximated.obstacles else search.model
            self.has_kinks = approximated.has_kinks

    def _batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.search.batch_size) if len(rows) else ()

    def _keep(self, image: Tensor, point: Tensor, is_broken: Tensor) -> None:
        size = torch.where(is_broken, self.threat.size(point - self.images[image]), torch.inf)
        is_nearer = size < self.distance[image]
        self.distance.scatter_reduce_(0, image, size, "amin")
        self.search.keep(self.nearest, image, point, is_nearer & (size == self.distance[image]))

    def _is_broken(self, image: Tensor, logits: Tensor) -> Tensor:
        """By enough to stay so in a batch of another size, which rounds otherwise."""
        labels, least = self.labels[image], 4e-6 * self.search.logits[image].nan_to_num(0, 0, 0).abs().amax(1)
        return ~is_correct(logits, labels) & ~(margin(logits, labels) < least)

    def estimates(self, targets: Tensor) -> Tensor:
        """Each target's distance if the model were linear, from one forward and a backward pass for each."""
        found = torch.full(targets.shape, torch.inf, device=targets.device)
        for image in self._batches(self.search.robust.nonzero()[:, 0]):
            clean = self.images[image]
            logits = forward_logits(self.model, point := clean.clone().requires_grad_()).float()
            for rank in range(targets.shape[1] if logits.requires_grad else 0):
                lead = targeted_margin(logits, self.labels[image], targets[image, rank])
                (gradient,) = torch.autograd.grad(
                    lead.sum(), point, retain_graph=True, materialize_grads=True
                )
                gradient = self.threat.geometry.usable_gradient(gradient, clean)
                found[image, rank] = -lead.detach() / _dot(gradient, self.threat.direction(gradient, clean))
        return found.nan_to_num(torch.inf, torch.inf, torch.inf).clamp_min(1e-12)

    def _goal(self, image: Tensor, target: Tensor) -> Tensor:
        logits = self.search.logits[image]
        gap = -targeted_margin(logits, self.labels[image], target)
        return OVERSHOOT * gap + 6e-6 * logits.nan_to_num(0, 0, 0).abs().amax(1)

    def _jump(self, image: Tensor, target: Tensor, scale: Tensor) -> _Pairs:
        """To where a linear model has its nearest point within [0, 1]. Secants on the `scale` find that."""
        clean = self.images[image]
        _, lead, gradient = input_gradient(self.model, clean, targeted_margin, self.labels[image], target)
        gradient, needed = (
            self.threat.geometry.usable_gradient(gradient, clean),
            self._goal(image, target) - lead,
        )
        before = gained_before = torch.zeros_like(scale)
        for _ in range(SECANTS):
            threat = NarrowedThreat.each(self.threat, scale)
            point = threat.direction(gradient, clean).mul_(threat.budgets(clean)).add_(clean).clamp_(0, 1)
            gained = _dot(gradient, point - clean)
            further = ((needed - gained) * (scale - before) / (gained - gained_before)).nan_to_num(0, 0, 0)
            before, gained_before, scale = scale, gained, (scale + further).clamp(scale / 2, 2 * scale)
        radius = self.threat.size(point - clean).clamp(1e-12, self.threat.eps)
        return _Pairs(image, target, NarrowedThreat.each(self.threat, radius).project(point, clean), radius)

    def begin(self, targets: Tensor, estimates: Tensor) -> None:
        is_near = estimates <= (1 + SLACK) * estimates.amin(1, keepdim=True)
        image, rank = (self.search.robust[:, None] & is_near & estimates.isfinite()).nonzero().T
        columns = image, targets[image, rank], estimates[image, rank].clamp(max=self.threat.eps)
        rows = torch.arange(len(image), device=image.device)
        if parts := [self._jump(*(column[batch] for column in columns)) for batch in self._batches(rows)]:
            self.descend(_Pairs.join(parts), ROUNDS)

    def _step(self, pairs: _Pairs, size: float, overshoot: float) -> tuple[_Pairs, Tensor]:
        """A projected step, and Newton's step on the radius. Also returns which points were misclassified."""
        image, target, point, radius = pairs
        clean, labels, threat = (
            self.images[image],
            self.labels[image],
            NarrowedThreat.each(self.threat, radius),
        )
        logits, lead, gradient = input_gradient(self.model, point, targeted_margin, labels, target)
        self._keep(image, point, is_broken := self._is_broken(image, logits))
        usable = threat.geometry.usable_gradient(gradient, point)
        direction = threat.direction(usable, clean)
        if size < 1:
            scale = STRIDE * (_dot(direction, direction) / _dot(usable, usable)).sqrt()
            direction = (usable * per_image(scale, usable)).nan_to_num_(0, 0, 0)
        moved = threat.project(
            direction.mul_(per_image(size * radius, point)).add_(point).clamp_(0, 1), clean
        )
        shortfall = overshoot * self._goal(image, target) - lead - _dot(gradient, moved - point)
        change = moved - clean
        # Pixels that have reached 0 or 1 do not grow with the radius.
        slope = _dot(gradient, change * (moved * (1 - moved)).sign_()).maximum(
            0.2 * _dot(gradient, change).abs()
        )
        factor = (1 + shortfall / slope).nan_to_num(2.0).clamp(0.5, 2).minimum(1.5 * self.threat.eps / radius)
        point = change.mul_(per_image(factor, change)).add_(clean).clamp_(0, 1)
        return _Pairs(image, target, point, radius * factor), is_broken

    def descend(self, pairs: _Pairs, rounds: tuple[Round, ...]) -> None:
        for steps, first, last, slack in rounds:
            best = self.distance.clamp(max=self.threat.eps).scatter_reduce(
                0, pairs.image, pairs.radius, "amin"
            )
            rows = (pairs.radius <= (1 + slack) * best[pairs.image]).nonzero()[:, 0]
            parts = [pairs.rows(batch) for batch in self._batches(rows)]
            if not parts:
                return
            for size in torch.linspace(first, last, steps).tolist():
                parts = [self._step(part, size, 1)[0] for part in parts]
            pairs = _Pairs.join(parts)
        for attempt in range(LANDINGS):  # Aim ever further past the boundary, until it is crossed.
            rows = (pairs.radius < (1 - OVERSHOOT) * self.distance[pairs.image]).nonzero()[:, 0]
            if not (
                steps_ := [self._step(pairs.rows(batch), 0.01, 3.0**attempt) for batch in self._batches(rows)]
            ):
                return
            left = [part.rows(~is_broken) for part, is_broken in steps_]
            pairs = _Pairs.join(left)

    def _ascend(self, image: Tensor, target: Tensor, restart: Restart) -> Tensor:
        """Just within the image's distance, which shrinks with each success. Returns the highest margin."""
        clean, labels = self.images[image], self.labels[image]
        highest = torch.full_like(self.distance[image], -torch.inf)
        keys = torch.stack([image, target], 1).tolist()
        generators = [seeded_generator(self.seeds[row], goal, restart.steps) for row, goal in keys]
        radius = self.distance[image].clamp(max=self.threat.eps)
        point = NarrowedThreat.each(self.threat, radius).start_on_edge(clean, generators)
        for left in torch.linspace(1, 0, restart.steps + 1).tolist():
            logits, lead, gradient = input_gradient(self.model, point, targeted_margin, labels, target)
            self._keep(image, point, is_broken := self._is_broken(image, logits))
            highest = highest.fmax(lead) if left < 0.5 else highest
            radius = radius * torch.where(is_broken, 0.99 - SHRINK * left, 1.01 + SHRINK * left / 2)
            radius = radius.minimum(0.995 * self.distance[image]).clamp(max=self.threat.eps)
            point = projected_step(NarrowedThreat.each(self.threat, radius), clean, point, gradient, 2 * left)
        return highest

    def restart(self, image: Tensor, targets: Tensor) -> None:
        """For images whose gradients say little of what lies further out."""
        targets = targets[image]
        for each in RESTARTS if len(image) else ():
            targets = targets[:, : each.targets]
            pairs = image.expand_as(targets.T).flatten(), targets.T.flatten()
            batches = zip(*(column.split(self.search.batch_size) for column in pairs), strict=True)
            leads = (
                torch.cat([self._ascend(own, target, each) for own, target in batches]).view_as(targets.T).T
            )
            targets = targets.gather(1, leads.argsort(dim=1, descending=True, stable=True))

    def _bisect(self, image: Tensor) -> None:
        """Along the line from each clean image to its nearest point. It needs no gradient."""
        for batch in self._batches(image):
            clean, change = self.images[batch], self.nearest[batch] - self.images[batch]
            low = torch.zeros_like(self.distance[batch])
            for halving in range(1, 8):
                point = clean + per_image(low + 0.5**halving, clean) * change
                self._keep(
                    batch, point, is_broken := self._is_broken(batch, logits_of(self.search.model, point))
                )
                low += 0.5**halving * ~is_broken

    def check(self, is_doubted: Tensor, radii: Tensor, log: StageLog) -> Tensor:
        """Run all of `fast` within `radii`, and shrink what it finds. Returns which images it broke."""
        image, is_broken = is_doubted.nonzero()[:, 0], torch.zeros_like(is_doubted)
        search = self.search.subset(image)
        search.threat = NarrowedThreat.each(self.threat, radii[image])
        run_stages(search, [self.seeds[row] for row in image.tolist()], log)
        for record in (log.passes, log.broken):
            record |= {
                stage: own.new_zeros(len(radii)).index_put((image,), own) for stage, own in record.items()
            }
        if len(rows := (~search.robust).nonzero()[:, 0]):
            image, point = image[rows], search.adversarial[rows]
            is_broken[image] = True
            self._keep(image, point, is_broken[image])
            self._bisect(image)
            target = likeliest_targets(search.progress[rows], self.labels[image], 1)[:, 0]
            self.descend(_Pairs(image, target, self.nearest[image], self.distance[image]), ROUNDS[-1:])
        return is_broken


@dataclass(frozen=True, kw_only=True)
class Smallest(Attack):
    """Returns the nearest misclassified point that it finds within `eps`, and else the clean image.

    It estimates the distance to each likely class, and for the nearest ones alternates a step on the margin
    with Newton's step on the radius. Where the network is far from linear, it starts again from random
    points. Where it hides its gradients, all of `fast` tries to do better, again and again.

    Attributes:
        budget: The one that is reported. `fast` also tries the images that end a little above it.
        log: Is told what the stages of `fast` did at that budget.
    """

    makes_own_batches = True

    budget: float
    batch_size: int = 128
    clean_outputs: Tensor | None = None
    log: StageLog | None = None

    def settings(self) -> dict[str, object]:
        own = {k: v for k, v in super().settings().items() if k not in ("clean_outputs", "log")}
        return own | {
            "rounds": [" ".join(map(str, each)) for each in ROUNDS],
            "protocol": PROTOCOL,
            "attack": "Smallest",
        }

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        model, logits = with_logits(model, images, self.batch_size, self.clean_outputs)
        search = MarginSearch(model, images, labels, logits, self.threat, self.batch_size)
        found = _Shrinking(search, image_seeds(generator, len(images)))
        log = self.log or StageLog()
        targets = likeliest_targets(logits, labels, TARGETS)
        estimates = found.estimates(targets)
        linear = estimates.amin(1)
        found.begin(targets, estimates)
        # Beyond the limit, a distance and its estimate agree by default. The other images then speak for it.
        roughness = (found.distance.clamp(max=self.eps) / linear.clamp(max=self.eps)).log().abs()
        usual = roughness[search.robust & (found.distance.minimum(linear) < self.eps)].cpu().nanmedian()
        is_smooth = linear.isfinite() & bool(usual <= ROUGH / 2) & (not found.is_masked)
        roughness = roughness.where(is_smooth, torch.inf)
        found.restart((search.robust & (roughness > ROUGH)).nonzero()[:, 0], targets)
        is_close = found.distance.clamp(max=self.eps) <= self.budget * (1.05 + roughness)
        if self.budget:
            found.check((found.distance > self.budget) & is_close, torch.full_like(linear, self.budget), log)
        doubted = search.robust & (found.is_masked | linear.isinf() & (not found.has_kinks))
        for _ in range(CHECKS):
            doubted = found.check(
                doubted, (CHECK_BELOW * found.distance).clamp(max=self.eps), later := StageLog()
            )
            log.failed |= later.failed
        is_within = per_image(found.distance <= self.eps * (1 + 1e-6), images)
        return torch.where(is_within, found.nearest, images)


Smallest.__name__ = Fast.__name__  # An attack's noise is keyed on its name, and so is that of `fast`.
