"""A search space: named choices, and the network that each combination of them stands for."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.errors import InputError
from ra_blocks.models.spec import NetworkSpec

Vector = tuple[Any, ...]
"""One value for each entry of a space."""

MAX_LISTED = 20_000
"""A space of up to this many combinations is listed, and a larger one is sampled."""

_ATTEMPTS = 20_000


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | np.ndarray) else value


class Space:
    """Vectors with one of its choices for each entry.

    Args:
        choices: The values of each entry. Entries whose values are all numbers count as ordered.
        build: From a vector to its network.
        allows: Which networks belong, such as those within a budget.
        canonical: Maps the vectors that give one network to one of them.
        members: The only vectors that belong, as in a table with gaps.
    """

    def __init__(
        self,
        choices: Mapping[str, Sequence[Any]],
        build: Callable[[Vector], NetworkSpec],
        *,
        allows: Callable[[NetworkSpec], bool] | None = None,
        canonical: Callable[[Vector], Vector] = tuple,
        members: Iterable[Vector] | None = None,
    ) -> None:
        self.choices: dict[str, tuple[Any, ...]] = {name: frozen(values) for name, values in choices.items()}
        for name, values in self.choices.items():
            if not isinstance(values, tuple) or not values or len(set(values)) < len(values):
                raise InputError(f"{name} needs a list of different values, not {choices[name]!r}.")
        self._build, self._allows, self._canonical = build, allows, canonical
        self._members = None if members is None else dict.fromkeys(members)
        self._verdicts: dict[Vector, bool] = {}

    def only(self, members: Iterable[Vector]) -> "Space":
        return Space(self.choices, self._build, canonical=self._canonical, members=members)

    def __contains__(self, vector: Vector) -> bool:
        vector = vector if isinstance(vector, tuple) else frozen(vector)
        if self._members is not None:
            return vector in self._members
        if vector not in self._verdicts:
            self._verdicts[vector] = (
                len(vector) == len(self.choices)
                and all(v in values for v, values in zip(vector, self.choices.values(), strict=True))
                and self._canonical(vector) == vector
                and (self._allows is None or self._allows(self._build(vector)))
            )
        return self._verdicts[vector]

    def __iter__(self) -> Iterator[Vector]:
        if self._members is not None:
            return iter(self._members)
        return filter(self.__contains__, itertools.product(*self.choices.values()))

    @functools.cached_property
    def listed(self) -> list[Vector] | None:
        """Every vector, or `None` where there are too many."""
        is_small = self._members is not None or math.prod(map(len, self.choices.values())) <= MAX_LISTED
        return list(self) if is_small else None

    def spec(self, vector: Sequence[Any]) -> NetworkSpec:
        if frozen(vector) not in self:
            options = "; ".join(f"{name} in {list(values)}" for name, values in self.choices.items())
            raise InputError(f"{list(vector)} is not in this space, or is over its budget. It has {options}.")
        return self._build(frozen(vector))

    def sample(self, rng: random.Random) -> Vector:
        """A random network. In a space too large to list, each number of stages is offered equally often."""
        if self.listed:
            return rng.choice(self.listed)
        for _ in range(_ATTEMPTS if self.listed is None else 0):
            if (vector := self._canonical(tuple(map(rng.choice, self.choices.values())))) in self:
                return vector
        raise InputError(
            "Found no network of this space within its budget. Raise it, or add smaller choices."
        )

    def _changed(self, vector: Vector, position: int, value: Any) -> Vector:
        return self._canonical((*vector[:position], value, *vector[position + 1 :]))

    def neighbours(self, vector: Sequence[Any]) -> list[Vector]:
        """The networks that differ in one entry."""
        vector = frozen(vector)
        near = (self._changed(vector, i, v) for i, values in enumerate(self.choices.values()) for v in values)
        return [other for other in dict.fromkeys(near) if other != vector and other in self]

    def mutate(self, vector: Sequence[Any], rng: random.Random) -> Vector:
        """Another value in one random entry; a random network where `vector` has no neighbour."""
        vector, choices = tuple(vector), list(self.choices.values())
        for _ in range(20 if choices else 0):
            position = rng.randrange(len(choices))
            other = self._changed(vector, position, rng.choice(choices[position]))
            if other != vector and other in self:
                return other
        return rng.choice(self.neighbours(vector) or [self.sample(rng)])

    def encode(self, vectors: Sequence[Vector], *, ordered: bool = False) -> np.ndarray:
        """One-hot rows. With `ordered`, an entry of numbers is one column instead: its rank, from 0 to 1."""
        blocks = [np.zeros((len(vectors), 0))]
        for position, values in enumerate(self.choices.values()):
            ranked = ordered and all(type(value) in (int, float) for value in values)
            index = {value: i for i, value in enumerate(sorted(values) if ranked else values)}
            found = np.array([index[vector[position]] for vector in vectors], dtype=int)
            blocks.append(found[:, None] / max(len(values) - 1, 1) if ranked else np.eye(len(values))[found])
        return np.hstack(blocks)
