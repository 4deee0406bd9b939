"""Random search, local search and regularized evolution, with NARes's settings."""

import operator
from collections import deque
from collections.abc import Iterator

from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.space import Space, Vector


class RandomSearch(Algorithm):
    """Draw networks at random, without repeats. It is the baseline that other algorithms must beat.

    Args:
        space: The networks to choose from.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import RandomSearch, nares_space
        >>> algorithm = RandomSearch(nares_space(), queries=100)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # A stand-in for validation accuracy, which peaks at 81.
        >>> len(algorithm.values), sum(algorithm.best)
        (100, 69)
    """

    def propose(self) -> Iterator[Vector]:
        """Yield random networks."""
        while True:
            yield self.space.sample(self.rng)


class LocalSearch(Algorithm):
    """Move to the first better neighbour until there is none, and then restart.

    A neighbour differs in one entry of the vector.

    Args:
        space: The networks to choose from.
        initial: How many random networks are measured at each start. The search moves on from their best.
        accept: `"better"`, or `"different"` for the search in NARes's code. That moves to the first new
            neighbour whose value differs, even if it is worse, and so is close to a random walk.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import LocalSearch, nares_space
        >>> algorithm = LocalSearch(nares_space(), queries=100)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # A stand-in for validation accuracy, which peaks at 81.
        >>> len(algorithm.values), sum(algorithm.best)
        (100, 81)
    """

    def __init__(
        self, space: Space, *, initial: int = 10, queries: int = 500, seed: int = 0, accept: str = "better"
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
        self.initial = check_int("initial", initial)
        self.accept = check_choice("accept", accept, ("better", "different"))

    def propose(self) -> Iterator[Vector]:
        """Yield `initial` random networks, then neighbours of the current best, and start again."""
        moves = operator.gt if self.accept == "better" else operator.ne
        while True:
            yield from self.random_networks(self.initial)
            current = max(list(self.values)[-self.initial :], key=self.values.__getitem__)
            untried = self._shuffled_neighbours(current)
            while untried:
                yield (other := untried.pop())
                if moves(self.values[other], self.values[current]):
                    current, untried = other, self._shuffled_neighbours(other)

    def _shuffled_neighbours(self, vector: Vector) -> list[Vector]:
        neighbours = self.space.neighbours(vector)
        if self.accept == "different":
            neighbours = [neighbour for neighbour in neighbours if neighbour not in self.values]
        self.rng.shuffle(neighbours)
        return neighbours


class RegularizedEvolution(Algorithm):
    """Regularized evolution (Real et al. 2019): mutate a tournament's winner, and drop the oldest network.

    The defaults are NARes's.

    Args:
        space: The networks to choose from.
        population: How many of the latest networks can become parents. The first ones are random.
        tournament: How many of those are drawn at each step, with replacement. The best of them is mutated
            in one entry.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import RegularizedEvolution, nares_space
        >>> algorithm = RegularizedEvolution(nares_space(), queries=250)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # A stand-in for validation accuracy, which peaks at 81.
        >>> len(algorithm.values), sum(algorithm.best)
        (250, 81)
    """

    def __init__(
        self, space: Space, *, population: int = 30, tournament: int = 10, queries: int = 500, seed: int = 0
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
        self.population = check_int("population", population)
        self.tournament = check_int("tournament", tournament, 1, population)

    def propose(self) -> Iterator[Vector]:
        """Yield a random population, and then one mutant at a time."""
        yield from self.random_networks(self.population)
        alive = deque(self.values, maxlen=self.population)
        while True:
            parent = max(self.rng.choices(alive, k=self.tournament), key=self.values.__getitem__)
            yield (child := self.space.mutate(parent, self.rng))
            alive.append(child)
