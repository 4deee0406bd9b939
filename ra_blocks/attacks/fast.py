"""Our own attack: AutoAttack's verdicts on ordinary networks, at a small share of its passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.arguments import check_int
from ra_blocks.attacks import noise
from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.margin_search import MarginSearch, Pairs
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.objectives import likeliest_targets, logits_of
from ra_blocks.attacks.softmax_head import BeforeSoftmax, are_probabilities


class Round(NamedTuple):
    """An ascent of `steps` steps, for the pairs that could still close their margin."""

    steps: int
    slack: float
    nonlinearity_weight: float

    def admits(self, progress: Tensor, nonlinearity: Tensor) -> Tensor:
        # A pair that went nowhere has told us nothing: its gradient may be flat or misleading.
        return (progress * (1 + self.nonlinearity_weight * nonlinearity) + self.slack >= 1) | ~(progress > 0)


TARGETS = 9
FLOOR = 0.25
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


@dataclass(frozen=True, kw_only=True)
class Fast(Attack):
    """The attack of the `fast` suite. It looks for any misclassified point, and spends little on sure cases.

    It raises the margin of each of the nine likeliest wrong classes over the true one, and gives further
    steps only to the (image, target) pairs that could still close it. Every threshold is a share of the
    pair's clean margin, so neither the logits' scale nor the other images matter. It is not meant for
    training, since it returns an image that it cannot break unchanged.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        batch_size: It takes any number of images, and calls the model on this many at a time.
        clean_outputs: The model's outputs (N, classes) for the clean images, which spare it one pass.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import Fast
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> attacked = Fast(0.3)(model, images, labels := model(images).argmax(1))
        >>> int((model(attacked).argmax(1) == labels).sum())  # Still correct.
        0
    """

    makes_own_batches = True

    batch_size: int = 128
    clean_outputs: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("batch_size", self.batch_size)

    def settings(self) -> dict[str, object]:
        return {name: value for name, value in super().settings().items() if name != "clean_outputs"} | {
            "targets": TARGETS,
            "spread": SPREAD,
            "rounds": [" ".join(map(str, r)) for r in (OPENING, *ROUNDS)],
        }

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        def outputs(model: nn.Module) -> Tensor:
            return torch.cat([logits_of(model, batch) for batch in images.split(self.batch_size)])

        logits = outputs(model) if self.clean_outputs is None else self.clean_outputs
        if are_probabilities(logits):
            model = BeforeSoftmax(model)
            logits = outputs(model)
        search = MarginSearch(model, images, labels, logits, self.threat, self.batch_size)
        if not search.standing.any():
            return images

        pairs, nonlinearity = self._open(search, likeliest_targets(logits, labels, TARGETS))
        seeds = [noise.draw_seed(noise.select(generator, row)) for row in torch.arange(len(images))[:, None]]
        worst = torch.ones_like(pairs.progress)
        for attempt, round_ in enumerate(ROUNDS):
            stays = search.standing[pairs.image] & round_.admits(pairs.progress, nonlinearity[pairs.image])
            if attempt >= 2:  # Where restarts end alike, another would too.
                stays &= pairs.progress + SPREAD * (pairs.progress - worst) + 0.002 >= 1
            pairs, worst = pairs[stays], worst[stays]
            if len(pairs) == 0:
                break
            reached = search.ascend(search.random_starts(pairs, seeds, attempt), round_.steps)
            pairs.progress, worst = torch.fmax(pairs.progress, reached), torch.fmin(worst, reached)
        return search.adversarial

    def _open(self, search: MarginSearch, targets: Tensor) -> tuple[Pairs, Tensor]:
        """A short ascent for each image's likeliest target, and for the others where one step shows promise.

        Also returns each image's nonlinearity: by what share a step differs from the linear forecast, or an
        ascent from a step. It is near 0 where the network is near linear, and one step then says almost all.
        """
        nonlinearity = torch.zeros(len(targets), device=targets.device)

        def probe(rank: int) -> Iterator[tuple[Pairs, Tensor]]:
            standing = search.standing.nonzero()[:, 0]
            for rows in standing.split(self.batch_size) if len(standing) else ():
                pairs, forecast = search.probe(rows, targets[rows, rank])
                best_case = torch.fmax(pairs.progress, forecast)
                _raise_to(nonlinearity, rows, (pairs.progress - forecast).abs() / best_case.clamp_min(FLOOR))
                yield pairs, best_case

        def ascend(pairs: Pairs) -> Pairs:
            progress = torch.fmax(pairs.first, search.ascend(pairs, OPENING.steps))
            pairs = Pairs(pairs.image, pairs.target, pairs.first, progress)
            _raise_to(
                nonlinearity, pairs.image, (pairs.progress - pairs.first) / pairs.progress.clamp_min(FLOOR)
            )
            return pairs

        opened = Pairs.join([pairs for pairs, _ in probe(0)])
        likeliest, promising = ascend(opened), [opened[:0]]
        for rank in range(1, targets.shape[1]):
            promising += [
                pairs[OPENING.admits(best_case, nonlinearity[pairs.image])]
                for pairs, best_case in probe(rank)
            ]
        return Pairs.join([likeliest, ascend(Pairs.join(promising))]), nonlinearity


def _raise_to(nonlinearity: Tensor, images: Tensor, values: Tensor) -> None:
    nonlinearity.scatter_reduce_(0, images, values.nan_to_num(1.0).clamp(max=1), "amax")
