"""The stages with gradients. Steps go to the (image, target) pairs whose margin could still reach zero."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ra_blocks.attacks.bpda import Approximated
from ra_blocks.attacks.fast.margins import MarginSearch, Pairs, Restart, Restarts


class Round(NamedTuple):
    """An ascent of `steps` steps, for the pairs that could still close their margin.

    A pair is admitted if its progress comes within `slack` of 1. The progress is first scaled up by its
    image's nonlinearity times `nonlinearity_weight`, since a nonlinear image is harder to forecast.
    """

    steps: int
    slack: float
    nonlinearity_weight: float

    def admits(self, progress: Tensor, nonlinearity: Tensor) -> Tensor:
        # A pair that went nowhere has told us nothing: its gradient may be flat or misleading.
        return (progress * (1 + self.nonlinearity_weight * nonlinearity) + self.slack >= 1) | ~(progress > 0)


TARGETS = 9
PROGRESS_FLOOR = 0.25
"""Progress below this is too small to divide by when judging the nonlinearity."""
SPREAD = 2.0
"""A further restart must close a pair's margin within this many times the spread of the earlier ones."""

# After the opening, every round starts from a new random point. Shallow ReLU networks have many local
# maxima and need the many short rounds; deep ones have rough gradients and need the long ones.
OPENING = Round(steps=3, slack=0.15, nonlinearity_weight=1.6)
ROUNDS = (
    Round(steps=8, slack=0.05, nonlinearity_weight=0.5),
    Round(steps=16, slack=0.03, nonlinearity_weight=0.2),
    *[Round(steps=10, slack=0.03, nonlinearity_weight=0.12)] * 4,
    Round(steps=80, slack=0.025, nonlinearity_weight=0.07),
    *[Round(steps=12, slack=0.02, nonlinearity_weight=0.04)] * 10,
    Round(steps=80, slack=0.01, nonlinearity_weight=0.04),
)


class SmoothedRound(NamedTuple):
    """An ascent whose ReLUs are smoothed over `width` standard deviations at first, and over none at last."""

    steps: int
    width: float
    nonlinearity_weight: float


# The first two test whether smoothing helps. Where the network is near linear, they admit only the pairs
# that are closest to success.
SMOOTHED_ROUNDS = (
    SmoothedRound(steps=12, width=0.25, nonlinearity_weight=2.5),
    SmoothedRound(steps=20, width=0.15, nonlinearity_weight=1.6),
    *[SmoothedRound(20, width, 1.0) for width in (0.3, 0.1, 0.2)],
    *[SmoothedRound(40, width, 0.6) for width in (0.15, 0.3, 0.07, 0.2)],
    *[SmoothedRound(40, width, 0.3) for width in (0.1, 0.4, 0.2, 0.05) * 2],
    *[SmoothedRound(100, width, 0.15) for width in (0.15, 0.05, 0.3, 0.1)],
)
WORTHWHILE_GAIN = 0.02
"""An image gets the later rounds if those two gained this much of its margin, or if it is `ROUGH`."""
ROUGH = 0.5
"""Above this nonlinearity, a search may gain nothing for a long time and still succeed in the end."""


def _open(search: MarginSearch, targets: Tensor) -> tuple[Pairs, Tensor]:
    """A short ascent for each image's likeliest target, and for the others where one step shows promise.

    Also returns each image's nonlinearity: by what share a step differs from the linear forecast, or an
    ascent from a step. It is near 0 where the network is near linear, and one step then says almost all.
    """
    nonlinearity = torch.zeros(len(targets), device=targets.device)

    def probe(rank: int) -> Iterator[tuple[Pairs, Tensor]]:
        robust = search.robust.nonzero()[:, 0]
        for rows in robust.split(search.batch_size) if len(robust) else ():
            pairs, forecast = search.probe(rows, targets[rows, rank])
            best_case = torch.fmax(pairs.progress, forecast)
            _raise_to(
                nonlinearity, rows, (pairs.progress - forecast).abs() / best_case.clamp_min(PROGRESS_FLOOR)
            )
            yield pairs, best_case

    def ascend(pairs: Pairs) -> Pairs:
        progress = torch.fmax(pairs.first, search.ascend(pairs, [OPENING.steps] * len(pairs)))
        pairs = Pairs(pairs.image, pairs.target, pairs.first, progress)
        _raise_to(
            nonlinearity,
            pairs.image,
            (pairs.progress - pairs.first) / pairs.progress.clamp_min(PROGRESS_FLOOR),
        )
        return pairs

    opened = Pairs.join([pairs for pairs, _ in probe(0)])
    likeliest, promising = ascend(opened), [opened[:0]]
    for rank in range(1, targets.shape[1]):
        promising += [
            pairs[OPENING.admits(best_case, nonlinearity[pairs.image])] for pairs, best_case in probe(rank)
        ]
    return Pairs.join([likeliest, ascend(Pairs.join(promising))]), nonlinearity


def _raise_to(nonlinearity: Tensor, images: Tensor, values: Tensor) -> None:
    """Keep the largest of `values` for each image, up to 1."""
    nonlinearity.scatter_reduce_(0, images, values.nan_to_num(1.0).clamp(max=1), "amax")


def ascend_in_rounds(search: MarginSearch, targets: Tensor, seeds: list[int]) -> Tensor:
    """The opening and the rounds, with whatever gradients `search.model` has. Returns the nonlinearity."""
    pairs, nonlinearity = _open(search, targets)
    worst = torch.ones_like(pairs.progress)
    restarts = Restarts(search, seeds, [Restart(attempt, each.steps) for attempt, each in enumerate(ROUNDS)])
    for attempt, round_ in enumerate(ROUNDS):
        stays = search.robust[pairs.image] & round_.admits(pairs.progress, nonlinearity[pairs.image])
        if attempt >= 2:  # Where restarts end alike, another would too.
            stays &= pairs.progress + SPREAD * (pairs.progress - worst) + 0.002 >= 1
        rows = stays.nonzero()[:, 0]
        pairs, worst = pairs[rows], worst[rows]
        if len(pairs) == 0:
            break
        reached = restarts.run(pairs, attempt)
        pairs.progress, worst = torch.fmax(pairs.progress, reached), torch.fmin(worst, reached)
    return nonlinearity


def roughness(nonlinearity: Tensor) -> Tensor:
    """The nonlinearity for the later stages. It is damped below `ROUGH`, where plain gradients suffice."""
    return nonlinearity * (nonlinearity / ROUGH).clamp(max=1) ** 2


def ascend_smoothed(
    search: MarginSearch, model: Approximated, targets: Tensor, nonlinearity: Tensor, seeds: list[int]
) -> None:
    """Restart the pairs closest to success. Smoothing leads past inactive ReLUs and past local maxima."""
    before = search.best.clone()
    plan = [Restart(len(ROUNDS) + n, each.steps, each.width) for n, each in enumerate(SMOOTHED_ROUNDS)]
    restarts = Restarts(search, seeds, plan, lambda widths: setattr(model, "widths", widths))
    for attempt, (_, _, weight) in enumerate(SMOOTHED_ROUNDS):
        progress = search.progress.gather(1, targets)
        stays = progress * (1 + weight * nonlinearity[:, None]) + 0.01 >= 1
        if attempt == 0:  # An image without any gradient may have one once its ReLUs are smoothed.
            stays[:, 0] |= before <= 0
        if attempt >= 2:
            stays &= ((search.best - before >= WORTHWHILE_GAIN) | (nonlinearity >= ROUGH))[:, None]
        image, rank = (stays & search.robust[:, None]).nonzero().T
        if len(image) == 0:
            return
        pairs = Pairs(image, targets[image, rank], progress[image, rank], progress[image, rank])
        restarts.run(pairs, attempt)
