"""Random search, local search and regularized evolution, with NARes's settings."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ra_blocks.arguments import check_int
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.space import Space, Vector


class RandomSearch(Algorithm):
    """Uniform, without repeats."""

    def propose(self) -> Iterator[Vector]:
        while True:
            yield self.space.sample(self.rng)


class LocalSearch(Algorithm):
    """From the best of `initial` random networks, move to the first better neighbour; restart at a peak."""

    def __init__(self, space: Space, *, initial: int = 10, **options: Any) -> None:
        super().__init__(space, **options)
        self.initial = check_int("initial", initial)

    def propose(self) -> Iterator[Vector]:
        while True:
            yield from self.random_networks(self.initial)
            current = max(list(self.values)[-self.initial :], key=self.values.__getitem__)
            waiting = self._around(current)
            while waiting:
                yield (other := waiting.pop())
                if self.values[other] > self.values[current]:
                    current, waiting = other, self._around(other)

    def _around(self, vector: Vector) -> list[Vector]:
        neighbours = self.space.neighbours(vector)
        self.rng.shuffle(neighbours)
        return neighbours


class RegularizedEvolution(Algorithm):
    """Mutate the winner of a tournament, and drop the oldest network (Real et al. 2019)."""

    def __init__(self, space: Space, *, population: int = 30, tournament: int = 10, **options: Any) -> None:
        super().__init__(space, **options)
        self.population = check_int("population", population)
        self.tournament = check_int("tournament", tournament, 1, population)

    def propose(self) -> Iterator[Vector]:
        yield from self.random_networks(self.population)
        alive = deque(self.values, maxlen=self.population)
        while True:
            parent = max(self.rng.sample(alive, self.tournament), key=self.values.__getitem__)
            yield (child := self.space.mutate(parent, self.rng))
            alive.append(child)
