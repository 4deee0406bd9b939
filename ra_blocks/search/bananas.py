"""BANANAS (White et al. 2021), with NARes's settings."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ra_blocks.core.arguments import check_int
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.predictors import Ensemble
from ra_blocks.search.space import Space, Vector

_PARENTS = 10


class Bananas(Algorithm):
    """BANANAS (White et al. 2021): Bayesian optimisation with an ensemble of five neural predictors.

    Each round trains the predictors on all networks measured so far, and predicts the value of mutants of the
    best ones. It samples a value for each mutant from the predictions' mean and spread (Thompson sampling),
    and asks for those with the highest samples. The defaults are NARes's.

    Args:
        space: The networks to choose from.
        initial: How many random networks are measured first.
        candidates: How many new mutants of the ten best networks are predicted in each round.
        per_round: How many of those are asked for.
        epochs: How long the predictors train. They start from scratch in every round.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import Bananas, nares_space
        >>> algorithm = Bananas(nares_space(), epochs=20, queries=40)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # A stand-in for validation accuracy, which peaks at 81.
        >>> values = list(algorithm.values.values())
        >>> len(values), max(values[10:]) > max(values[:10])  # It improves on its random start.
        (40, True)
    """

    def __init__(
        self,
        space: Space,
        *,
        initial: int = 10,
        candidates: int = 100,
        per_round: int = 10,
        epochs: int = 500,
        queries: int = 500,
        seed: int = 0,
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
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
        """Yield `initial` random networks, and then `per_round` mutants after each training."""
        yield from self.random_networks(self.initial)
        while True:
            if not (mutants := self._mutants()):
                yield from self.random_networks(1)
                continue
            generator = torch.Generator().manual_seed(self.rng.getrandbits(63))
            known = self._encoded(list(self.values))
            ensemble = Ensemble(known.shape[1], generator)
            ensemble.fit(known, torch.tensor(self.targets()), self.epochs, generator)
            predictions = ensemble.predict(self._encoded(mutants))
            samples = torch.normal(predictions.mean(0), predictions.std(0), generator=generator)
            yield from (mutants[i] for i in samples.argsort(descending=True, stable=True)[: self.per_round])
