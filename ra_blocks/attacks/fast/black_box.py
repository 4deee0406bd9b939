"""The stage without gradients: a search after the Square attack (Andriushchenko et al. 2020)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.fast.gradient import ROUGH
from ra_blocks.attacks.fast.margins import Findings, MarginSearch
from ra_blocks.attacks.noise import Generators, image_seeds, per_image
from ra_blocks.attacks.norms import Threat
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.devices import sent_to
from ra_blocks.core.seeds import seeded_generator

LARGEST_SHARE = 0.3
"""Of the image's area. Each window's side is drawn from there down to one pixel, evenly on a log scale."""


class Round(NamedTuple):
    """Queries for the images that would break if they gained `patience` times the last round's gain.

    A nonlinear image that is close already goes on without any gain, by its `nonlinearity_weight`.
    """

    queries: int
    patience: float
    nonlinearity_weight: float


# Every image gets the first round, which tests whether queries help.
ROUNDS = (
    Round(6, 0, 0),
    Round(30, 30, 0.6),
    Round(150, 12, 0.4),
    Round(600, 6, 0.25),
    Round(2000, 4, 0.1),
    Round(2200, 2, 0),
)
TELLING_GAIN = 0.1
"""Gradients have failed on an image where a few queries add this share to their progress."""
LEAST_GAIN = 0.002
"""Of the clean margin. Less counts as none."""


def _as_maps(images: Tensor) -> Tensor:
    """Other inputs are searched as rows of pixels."""
    return images if images.dim() == 4 else images.reshape(len(images), 1, 1, -1)


def _window(draws: Tensor, height: int, width: int) -> Tensor:
    """Masks (N, 1, H, W) from three uniform numbers for each."""
    largest = math.sqrt(LARGEST_SHARE * height * width) if height > 1 else LARGEST_SHARE * width
    side = (largest + 1) ** draws[:, 0]
    inside = []
    for length, position in ((height, draws[:, 1]), (width, draws[:, 2])):
        extent = side.floor().clamp(1, length)
        start = (position * (length - extent + 1)).floor()
        offset = torch.arange(length, device=draws.device) - start[:, None]
        inside.append((offset >= 0) & (offset < extent[:, None]))
    return inside[0][:, None, :, None] & inside[1][:, None, None, :]


def _proposal(threat: Threat, clean: Tensor, point: Tensor, draws: Tensor) -> Tensor:
    """`point` with one window set to a constant change for each channel."""
    change, budgets = _as_maps(point - clean), threat.budgets(draws[:, 0])
    window = _window(draws, *change.shape[2:])
    patch = (window * (2 * draws[:, 3:, None, None].round() - 1)).expand_as(change)
    # As large as the window's share of a change that is spread evenly over the image, or twice that.
    even = budgets / threat.size(torch.ones_like(clean[:1]))
    alone = budgets / threat.size(patch.reshape(clean.shape))
    amount = per_image(torch.minimum(2 * even, alone), change)
    is_same = ((patch * change).clamp_min(0) > 0).sum((1, 2, 3)) >= (patch != 0).sum((1, 2, 3))
    patch = torch.where(per_image(is_same, patch), -patch, patch)
    return threat.project(clean + torch.where(window, amount * patch, change).view_as(clean), clean)


def _search(search: MarginSearch, rows: Tensor, queries: int, seeds: list[int], attempt: int) -> None:
    """Go on from the best point of each of these images, and keep each change that raises its progress.

    Most queries change nothing. So where a batch has room, an image's next few are made at once, and those
    after the first that gains are thrown away.
    """
    channels = _as_maps(search.images).shape[1]
    for batch in rows.split(search.batch_size) if len(rows) else ():
        generators = [seeded_generator(seeds[row], "square", attempt) for row in batch.tolist()]
        draws = sent_to(
            batch, torch.stack([torch.rand(queries, 3 + channels, generator=g) for g in generators])
        )
        made = torch.zeros_like(batch)
        while len(going := (search.robust[batch] & (made < queries)).nonzero()[:, 0]):
            ahead = min(search.batch_size // len(going), queries) if search.fills_batches else 1
            numbers = (made[going, None] + torch.arange(ahead, device=batch.device)).clamp(max=queries - 1)
            image = batch[going, None].expand_as(numbers).flatten()
            drawn = draws[going[:, None], numbers].flatten(0, 1)
            point = _proposal(search.threat[image], search.images[image], search.best_point[image], drawn)
            found = search.assess(image, point, logits_of(search.model, point))
            ends = (found.broken | (found.progress.amax(1) > search.best[image])).view_as(numbers)
            last = (ends.cumsum(1) == 0).sum(1).clamp(max=ahead - 1)
            count = numbers.gather(1, last[:, None])[:, 0] + 1 - made[going]
            kept = torch.arange(len(going), device=batch.device) * ahead + last
            search.record(batch[going], Findings(*(column[kept] for column in found))._replace(passes=count))
            made[going] += count


def search_in_rounds(search: MarginSearch, nonlinearity: Tensor, seeds: list[int]) -> None:
    """Probe every image that is still robust, and go on where queries gain what the gradients could not."""
    by_gradients, probed = search.best.clone(), search.robust.clone()
    going, gain = probed, torch.zeros_like(by_gradients)
    for attempt, (queries, patience, weight) in enumerate(ROUNDS):
        if attempt:
            gradients_failed = search.best > (1 + TELLING_GAIN) * by_gradients + LEAST_GAIN
            going = search.best * (1 + weight * nonlinearity) + patience * gain >= 1
            if attempt <= 2:
                # Early queries can miss by chance, so a failure on many images counts for all of them.
                is_common = 4 * (gradients_failed & probed).sum() > probed.sum()
                going |= gradients_failed | is_common
                going |= (attempt == 1) & (by_gradients <= 0)
            else:
                going |= gradients_failed & (search.best + 3 * patience * gain >= 1)
                # Where queries have gained nothing, only a very nonlinear image gets one more round.
                is_rough = (attempt == 3) & (nonlinearity >= ROUGH)
                going &= (search.best > by_gradients + LEAST_GAIN) | is_rough
        before = search.best.clone()
        _search(search, (going & search.robust).nonzero()[:, 0], queries, seeds, attempt)
        gain = search.best - before


@dataclass(frozen=True, kw_only=True)
class Queries(Attack):
    """The black-box search as an attack, from the clean images. It takes any size of image, and any norm."""

    queries: int

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        search = MarginSearch(model, images, labels, logits_of(model, images), self.threat, len(images))
        _search(search, search.robust.nonzero()[:, 0], self.queries, image_seeds(generator, len(images)), 0)
        return search.adversarial
