"""BANANAS (White et al. 2021), with NARes's settings."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ra_blocks.arguments import check_int
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.predictors import Ensemble
from ra_blocks.search.space import Space, Vector

_PARENTS = 10


class Bananas(Algorithm):
    """Each round trains an ensemble of predictors, and queries the mutants that it draws highest.

    Args:
        initial: Random networks to start from.
        candidates: New mutants of the ten best networks to judge in each round.
        per_round: How many of those to query.
        epochs: Each predictor's training, from scratch in every round.
    """

    def __init__(
        self,
        space: Space,
        *,
        initial: int = 10,
        candidates: int = 100,
        per_round: int = 10,
        epochs: int = 500,
        **options: Any,
    ) -> None:
        super().__init__(space, **options)
        self.initial, self.epochs = check_int("initial", initial), check_int("epochs", epochs)
        self.candidates = check_int("candidates", candidates)
        self.per_round = check_int("per_round", per_round, 1, candidates)

    def _mutants(self) -> list[Vector]:
        ranked, found = self.ranked(), dict[Vector, None]()
        for attempt in range(50 * self.candidates):
            # Once the best have few new neighbours left, reach further down the ranking.
            parent = self.rng.choice(ranked[: _PARENTS * (1 + attempt // (5 * self.candidates))])
            if (child := self.space.mutate(parent, self.rng)) not in self.values:
                found[child] = None
            if len(found) == self.candidates:
                break
        return list(found)

    def _encoded(self, vectors: list[Vector]) -> Tensor:
        return torch.from_numpy(self.space.encode(vectors)).float()

    def propose(self) -> Iterator[Vector]:
        yield from self.random_networks(self.initial)
        while True:
            if not (mutants := self._mutants()):
                yield from self.random_networks(1)
                continue
            generator = torch.Generator().manual_seed(self.rng.getrandbits(63))
            known = self._encoded(list(self.values))
            ensemble = Ensemble(known.shape[1], generator)
            ensemble.fit(known, torch.tensor(self.targets()), self.epochs, generator)
            guesses = ensemble.predict(self._encoded(mutants))
            draws = torch.normal(guesses.mean(0), guesses.std(0), generator=generator)
            yield from (mutants[i] for i in draws.argsort(descending=True, stable=True)[: self.per_round])
