"""The ask-and-tell interface of every search algorithm."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ra_blocks.arguments import check_int
from ra_blocks.errors import InputError
from ra_blocks.search.space import Space, Vector

_PATIENCE = 2000


class Algorithm(ABC):
    """`ask` for a network, measure it, and `tell` the value, of which more is better.

    A subclass writes `propose`. The same seed and values give the same questions.

    Args:
        queries: How many different networks may be asked for. Repeats are answered from `values`.
    """

    def __init__(self, space: Space, *, queries: int = 500, seed: int = 0) -> None:
        self.space, self.queries = space, check_int("queries", queries)
        self.rng = random.Random(check_int("seed", seed, 0))
        self.values: dict[Vector, float] = {}
        """What was told, in order. A failed network has −inf."""
        self._proposals = self.propose()
        self._pending: Vector | None = None

    @abstractmethod
    def propose(self) -> Iterator[Vector]:
        """Yield networks without end. After each `yield`, that network is in `self.values`."""

    def ask(self) -> Vector | None:
        """The next network, the same one until it is told, or `None` once the budget or space is used up."""
        limit = min(self.queries, len(self.space.listed or ()) or self.queries)
        if self._pending is None and len(self.values) < limit:
            for _, vector in zip(range(_PATIENCE), self._proposals, strict=False):
                if vector not in self.values:
                    self._pending = vector
                    break
            else:  # It is going round in circles.
                self._pending = self._any_unseen()
        return self._pending

    def _any_unseen(self) -> Vector | None:
        pool = self.space.listed or [self.space.sample(self.rng) for _ in range(_PATIENCE)]
        unseen = [vector for vector in pool if vector not in self.values]
        return self.rng.choice(unseen) if unseen else None

    def tell(self, vector: Sequence[Any], value: float | None) -> None:
        """Answer the last `ask`. `None` or NaN marks a network that failed."""
        if self._pending is None or tuple(vector) != self._pending:
            raise InputError(f"tell() answers the last ask(), which did not give {list(vector)}.")
        self.values[self._pending] = -math.inf if value is None or not math.isfinite(value) else float(value)
        self._pending = None

    def ranked(self) -> list[Vector]:
        """The networks told so far, best first, and the earlier of two equals."""
        return sorted(self.values, key=self.values.__getitem__, reverse=True)

    @property
    def best(self) -> Vector | None:
        """The best network so far that did not fail."""
        return next((vector for vector in self.ranked() if self.values[vector] > -math.inf), None)

    def random_networks(self, count: int) -> Iterator[Vector]:
        """Yield `count` networks that were never asked for."""
        goal = len(self.values) + count
        while len(self.values) < goal:
            yield self.space.sample(self.rng)

    def targets(self) -> list[float]:
        """`values` for a predictor to learn: standardised, with failures as bad as the worst success."""
        floor = min((value for value in self.values.values() if value > -math.inf), default=0.0)
        values = [max(value, floor) for value in self.values.values()]
        mean = math.fsum(values) / len(values)
        spread = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values))
        return [(value - mean) / (spread or 1) for value in values]
