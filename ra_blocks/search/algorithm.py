"""The ask-and-tell interface of every search algorithm."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import InputError
from ra_blocks.search.space import Space, Vector, as_vector

_MAX_REPEATS = 2000
"""After this many proposals in a row that were all seen before, a random unseen network is asked for."""


class Algorithm(ABC):
    """The base class of search algorithms. Call `ask` for a network, measure it, and `tell` its value.

    Higher values are better. A network is a vector: a tuple with one value for each entry of the space. No
    network is asked for twice, and the same seed and values give the same sequence of networks.

    To write your own, subclass this and write `propose`. It can use `self.space`, `self.values`, which maps
    each network told so far to its value, and `self.rng`, a `random.Random`.

    Args:
        space: The networks to choose from.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import Algorithm, nares_space
        >>> class MutateTheBest(Algorithm):
        ...     def propose(self):
        ...         yield from self.random_networks(5)
        ...         while True:
        ...             yield self.space.mutate(self.ranked()[0], self.rng)
        >>> algorithm = MutateTheBest(nares_space(), queries=60)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # A stand-in for validation accuracy.
        >>> algorithm.best
        (11, 16, 11, 16, 11, 16)
    """

    def __init__(self, space: Space, *, queries: int = 500, seed: int = 0) -> None:
        if not isinstance(space, Space):
            raise InputError(
                f"space must be a Space, such as table.space or nares_space(), not {space!r:.80}."
            )
        self.space, self.queries = space, check_int("queries", queries)
        self.rng = random.Random(check_int("seed", seed, 0))
        self.values: dict[Vector, float] = {}
        """The value of each network that was told, in order. A failed network has −inf."""
        self._proposals = self.propose()
        self._pending: Vector | None = None

    @abstractmethod
    def propose(self) -> Iterator[Vector]:
        """Yield the networks to measure, without end.

        When the generator resumes, the value of the network that it yielded is in `self.values`. It may
        yield a network again, which uses no query.
        """

    def ask(self) -> Vector | None:
        """The next network to measure, or `None` once the queries or the space are used up.

        It returns the same network until `tell` is given its value.
        """
        limit = min(self.queries, len(self.space.listed)) if self.space.listed else self.queries
        if self._pending is None and len(self.values) < limit:
            for vector in map(as_vector, itertools.islice(self._proposals, _MAX_REPEATS)):
                if vector not in self.values:
                    self._pending = vector
                    break
            else:
                self._pending = self._random_unseen()
        return self._pending

    def _random_unseen(self) -> Vector | None:
        pool = self.space.listed or [self.space.sample(self.rng) for _ in range(_MAX_REPEATS)]
        unseen = [vector for vector in pool if vector not in self.values]
        return self.rng.choice(unseen) if unseen else None

    def tell(self, vector: Sequence[Any], value: float | None) -> None:
        """Record the value of the network that `ask` returned last.

        Args:
            vector: That network.
            value: Its score, where higher is better. `None` or NaN marks a network that failed.
        """
        if self._pending is None or as_vector(vector) != self._pending:
            raise InputError(f"tell() answers the last ask(), which did not give {list(vector)}.")
        self.values[self._pending] = -math.inf if value is None or not math.isfinite(value) else float(value)
        self._pending = None

    def ranked(self) -> list[Vector]:
        """The networks told so far, best first. Of two with equal values, the earlier comes first."""
        return sorted(self.values, key=self.values.__getitem__, reverse=True)

    @property
    def best(self) -> Vector | None:
        """The best network so far, or `None` until one has succeeded."""
        return next((vector for vector in self.ranked() if self.values[vector] > -math.inf), None)

    def random_networks(self, count: int) -> Iterator[Vector]:
        """Yield random networks until `count` new ones have been told. Use it in `propose`."""
        goal = len(self.values) + count
        while len(self.values) < goal:
            yield self.space.sample(self.rng)

    def targets(self) -> list[float]:
        """The values told so far, standardised to mean 0 and variance 1 for a predictor to learn.

        They are in the order of `self.values`. A failed network gets the value of the worst that succeeded.
        """
        worst = min((value for value in self.values.values() if value > -math.inf), default=0.0)
        values = [max(value, worst) for value in self.values.values()]
        mean = math.fsum(values) / len(values)
        spread = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values))
        return [(value - mean) / (spread or 1) for value in values]
