"""A search space: named choices, and the network that each combination of them stands for."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.core.errors import InputError
from ra_blocks.models.spec import NetworkSpec

Vector = tuple[Any, ...]
"""One value for each entry of a space."""

MAX_LISTED = 20_000
"""A space of up to this many combinations is listed, and a larger one is sampled."""

_SAMPLING_ATTEMPTS = 20_000


def frozen(value: Any) -> Any:
    """`value` with its lists and arrays turned into tuples, so that it can be a key."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | np.ndarray) else value


def as_vector(values: Iterable[Any]) -> Vector:
    """A vector from any sequence of its values, such as a list that was read from JSON."""
    return values if isinstance(values, tuple) else tuple(map(frozen, values))


def _is_hashable(value: object) -> bool:
    return all(map(_is_hashable, value)) if isinstance(value, tuple) else isinstance(value, Hashable)


class Space:
    """A set of networks to search. Each is named by a vector: a tuple with one choice for each entry.

    Iterating over a space gives its vectors, and `vector in space` tests one.

    Args:
        choices: The values that each entry can take, by the entry's name. An entry whose values are all
            numbers counts as ordered.
        build: Makes the `NetworkSpec` of a vector.
        allows: Says whether a spec belongs to the space, for example because it is within a budget.
        canonical: Where several vectors give the same network, maps them all to one. Only that one belongs.
        members: The only vectors that belong, as for a table with gaps. `allows` is then not called.

    Examples:
        >>> from ra_blocks import NetworkSpec, cost
        >>> from ra_blocks.search import Space
        >>> def build(vector):
        ...     depth, width = vector
        ...     return NetworkSpec(depths=[depth, 1], widths=[width, 2 * width], stem_width=16)
        >>> choices = {"depth": [1, 2], "width": [16, 32]}
        >>> space = Space(choices, build, allows=lambda spec: cost(spec).params < 80_000)
        >>> list(space), space.spec([2, 16]).depths
        ([(1, 16), (1, 32), (2, 16)], (2, 1))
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
            if isinstance(values, tuple) and not _is_hashable(values):
                raise InputError(f"{name} needs a list of numbers, names or lists, not {choices[name]!r}.")
            if not isinstance(values, tuple) or not values or len(set(values)) < len(values):
                raise InputError(f"{name} needs a list of different values, not {choices[name]!r}.")
        self._build, self._allows, self._canonical = build, allows, canonical
        self._members = None if members is None else dict.fromkeys(members)
        self._is_member: dict[Vector, bool] = {}

    def only(self, members: Iterable[Vector]) -> "Space":
        """The same space with only the vectors in `members`."""
        return Space(self.choices, self._build, canonical=self._canonical, members=members)

    def __contains__(self, vector: Vector) -> bool:
        vector = vector if isinstance(vector, tuple) else frozen(vector)
        if self._members is not None:
            return vector in self._members
        if vector not in self._is_member:
            self._is_member[vector] = (
                len(vector) == len(self.choices)
                and all(v in values for v, values in zip(vector, self.choices.values(), strict=True))
                and self._canonical(vector) == vector
                and (self._allows is None or self._allows(self._build(vector)))
            )
        return self._is_member[vector]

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
        """The `NetworkSpec` of `vector`. A vector outside the space raises `InputError`."""
        if not isinstance(frozen(vector), tuple):
            raise InputError(
                f"A vector is a list with a value for each of {list(self.choices)}, not {vector!r}."
            )
        if frozen(vector) not in self:
            options = "; ".join(f"{name} in {list(values)}" for name, values in self.choices.items())
            raise InputError(f"{list(vector)} is not in this space, or is over its budget. It has {options}.")
        return self._build(frozen(vector))

    def sample(self, rng: random.Random) -> Vector:
        """Draw a random vector with `rng`.

        In a space of up to 20,000 combinations, all networks are equally likely. In a larger one, each entry
        is drawn on its own until the vector belongs to the space.
        """
        if self.listed:
            return rng.choice(self.listed)
        if self.listed is None:
            for _ in range(_SAMPLING_ATTEMPTS):
                if (vector := self._canonical(tuple(map(rng.choice, self.choices.values())))) in self:
                    return vector
        raise InputError(
            "Found no network of this space within its budget. Raise it, or add smaller choices."
        )

    def _with_entry(self, vector: Vector, position: int, value: Any) -> Vector:
        return self._canonical((*vector[:position], value, *vector[position + 1 :]))

    def neighbours(self, vector: Sequence[Any]) -> list[Vector]:
        """The vectors of the space that differ from `vector` in one entry."""
        vector = frozen(vector)
        near = (
            self._with_entry(vector, i, v) for i, values in enumerate(self.choices.values()) for v in values
        )
        return [other for other in dict.fromkeys(near) if other != vector and other in self]

    def mutate(self, vector: Sequence[Any], rng: random.Random) -> Vector:
        """Change one entry of `vector`, chosen with `rng`. Without a neighbour, draw a random vector."""
        vector, choices = as_vector(vector), list(self.choices.values())
        for _ in range(20 if choices else 0):
            position = rng.randrange(len(choices))
            other = self._with_entry(vector, position, rng.choice(choices[position]))
            if other != vector and other in self:
                return other
        return rng.choice(self.neighbours(vector) or [self.sample(rng)])

    def encode(self, vectors: Sequence[Vector], *, ordered: bool = False) -> np.ndarray:
        """Turn vectors into features for a predictor.

        Args:
            vectors: Vectors of this space.
            ordered: Give a numeric entry one column with its value's rank, scaled from 0 to 1. Otherwise
                it is one-hot, as all other entries are.

        Returns:
            An array of shape (len(vectors), features).
        """
        blocks = [np.zeros((len(vectors), 0))]
        for position, (name, values) in enumerate(self.choices.items()):
            ranked = ordered and all(type(value) in (int, float) for value in values)
            index = {value: i for i, value in enumerate(sorted(values) if ranked else values)}
            found = np.array([index.get(vector[position], -1) for vector in vectors], dtype=int)
            if (found < 0).any():
                unknown = vectors[int(found.argmin())]
                raise InputError(
                    f"{list(unknown)} is not in this space, whose {name} is one of {list(values)}."
                )
            blocks.append(found[:, None] / max(len(values) - 1, 1) if ranked else np.eye(len(values))[found])
        return np.hstack(blocks)
