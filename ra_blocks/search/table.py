"""A table of results for many networks, which answers a search's queries."""

import functools
import math
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.corruptions import ALL_TYPES, SEVERITIES
from ra_blocks.search.spaces import Space, Vector, frozen

Network = int | Sequence[Any]
"""An id or a vector."""


def has_word(name: str, words: str) -> bool:
    """Whether one of the `words`, with bars between them, is a word of `name`, in snake or camel case."""
    return bool(
        re.search(rf"(?<![a-z])({words})(?![a-z])", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    )


def is_minimised(metric: str) -> bool:
    return has_word(
        metric, "loss|lipschitz|err|error|r?mse|mae|ece|nll|latency|(run)?time|seconds|ms|params|macs|flops"
    )


def is_accuracy(metric: str) -> bool:
    """Whether a metric is a fraction of the images, where higher is better."""
    return metric.startswith(("train_", "val_", "test_")) and not is_minimised(metric)


def objectives(metrics: Iterable[str]) -> list[str]:
    """Those that may choose a network: not the ones of test or training images, and not its costs."""
    others = "test|train|params|macs|flops|best_epoch|seconds|suspect"
    return [metric for metric in metrics if not has_word(metric, others)]


def check_objective(objective: str, known: Sequence[str]) -> int:
    """Refuse all but `objectives`. Returns 1 for one to maximise, and −1 for one to minimise."""
    allowed = objectives(known)
    if objective not in allowed and (has_word(str(objective), "test") or str(objective).startswith("Linf_")):
        raise InputError(
            f"objective={objective} is a test metric, and test data never chooses anything. "
            f"Choose from: {', '.join(allowed)}."
        )
    return -1 if is_minimised(check_choice("objective", objective, allowed)) else 1


def mean_of(values: Sequence[ArrayLike] | np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All missing stays missing.
        return np.nanmean(np.asarray(values, dtype=float), axis=0)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Table:
    """The results of many networks, with one row for each. `open_table` reads one from files.

    Accuracies of a split, such as `val_fast`, are fractions. In the arrays, NaN marks a missing value.

    Attributes:
        name: Where the table is from. A generated table has "synthetic" in its name.
        space: A space that holds exactly the table's networks.
        ids: The number of each row's network.
        vectors: The vector of each row's network.
        columns: An array of shape (networks,) for each metric, such as `val_pgd20` or `params`.
        curves: An array of shape (networks, epochs) for each learning curve.
        corruptions: `accuracy` and `loss`, as arrays of shape (networks, 19 types, 5 severities).

    Examples:
        >>> import numpy as np
        >>> from ra_blocks import nares_spec
        >>> from ra_blocks.search import Space, Table
        >>> space = Space({"depth": [4, 5, 7]}, lambda vector: nares_spec([*vector, 8, 4, 8, 4, 8]))
        >>> columns = {"val_pgd20": np.array([0.50, 0.54, 0.52])}
        >>> table = Table(name="invented", space=space, ids=[1, 2, 3], vectors=list(space), columns=columns)
        >>> table.query(2, "val_pgd20"), table.query([7], "val_pgd20")  # By id, and by vector.
        (0.54, 0.52)
    """

    name: str
    space: Space
    ids: Sequence[int]
    vectors: Sequence[Vector]
    columns: Mapping[str, np.ndarray]
    curves: Mapping[str, np.ndarray] = field(default_factory=dict)
    corruptions: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Table({self.name}: {len(self):,} networks, {len(self.columns)} metrics)"

    @functools.cached_property
    def _rows(self) -> dict[Hashable, int]:
        return {key: row for keys in (self.ids, self.vectors) for row, key in enumerate(keys)}

    def row(self, network: Network) -> int:
        """The position in the table's arrays of a `network`, which is given by its id or its vector."""
        key = network if isinstance(network, Integral) else frozen(network)
        if not isinstance(key, Hashable) or key not in self._rows:
            raise InputError(f"{self.name} has no network {network!r}. Give an id, or a vector.")
        return self._rows[key]

    def has(self, network: Network, metric: str) -> bool:
        """Whether the table has a value of `metric` for a `network`."""
        return not math.isnan(self.columns[metric][self.row(network)])

    def _missing_value_error(self, row: int, what: str) -> InputError:
        return InputError(f"{self.name} lacks {what} for network {self.ids[row]}, {list(self.vectors[row])}.")

    def query(self, network: Network, metric: str) -> float:
        """Look up one metric of one network. A missing value raises `InputError`.

        Args:
            network: Its id or its vector.
            metric: A key of `columns`, such as `val_pgd20`.
        """
        row = self.row(network)
        if math.isnan(value := float(self.columns[check_choice("metric", metric, self.columns)][row])):
            raise self._missing_value_error(row, metric)
        return value

    def curve(self, network: Network, metric: str) -> np.ndarray:
        """Look up a learning curve.

        Args:
            network: Its id or its vector.
            metric: A key of `curves`, such as `val_pgd20`.

        Returns:
            An array of shape (epochs,) that ends at the last measured epoch. Epochs without a value are NaN.
        """
        row = self.row(network)
        values = self.curves[check_choice("learning curve", metric, self.curves)][row]
        if not (measured := np.flatnonzero(~np.isnan(values))).size:
            raise self._missing_value_error(row, f"the curve of {metric}")
        return values[: measured[-1] + 1].copy()

    def corruption(self, network: Network, name: str, severity: int, metric: str = "accuracy") -> float:
        """Look up a network's result on corrupted test images. A missing value raises `InputError`.

        Args:
            network: Its id or its vector.
            name: The corruption as CIFAR-10-C names it, such as `fog`.
            severity: From 1 to 5.
            metric: `accuracy` or `loss`.
        """
        row, kind = self.row(network), ALL_TYPES.index(check_choice("corruption", name, ALL_TYPES))
        check_choice("corruption metric", metric, ("accuracy", "loss"))
        level = check_int("severity", severity, 1, len(SEVERITIES)) - 1
        if metric not in self.corruptions or math.isnan(value := self.corruptions[metric][row, kind, level]):
            raise self._missing_value_error(row, f"the {metric} under {name} at severity {severity}")
        return float(value)

    def subspace(self, **choices: Sequence[Any]) -> "Table":
        """The part of the table whose networks keep to some choices. It can be searched and analysed.

        Args:
            **choices: The values that an entry may take, by its name. A name without its number, such as
                `D`, stands for `D1`, `D2` and so on.

        Examples:
            >>> import numpy as np
            >>> from ra_blocks import nares_spec
            >>> from ra_blocks.search import Space, Table
            >>> space = Space({"D1": [4, 5], "D2": [4, 5, 7]}, lambda d: nares_spec([d[0], 8, d[1], 8, 4, 8]))
            >>> columns = {"val_pgd20": np.linspace(0.5, 0.55, 6)}
            >>> table = Table(name="toy", space=space, ids=range(6), vectors=list(space), columns=columns)
            >>> table.subspace(D=[5, 7]).vectors
            [(5, 5), (5, 7)]
        """
        rows = self.rows_within(choices)
        limits = ", ".join(f"{name} in {list(values)}" for name, values in choices.items())
        if not rows:
            raise InputError(f"{self.name} has no network with {limits}.")
        vectors = [self.vectors[row] for row in rows]
        return Table(
            name=f"{self.name}, {limits}" if choices else self.name,
            space=self.space.only(vectors),
            ids=[self.ids[row] for row in rows],
            vectors=vectors,
            columns={key: values[rows] for key, values in self.columns.items()},
            curves={key: values[rows] for key, values in self.curves.items()},
            corruptions={key: values[rows] for key, values in self.corruptions.items()},
        )

    @functools.cached_property
    def families(self) -> dict[str, list[str]]:
        """The entries that each name stands for, with or without its number."""
        found: dict[str, list[str]] = {}
        for entry in self.space.choices:
            for name in dict.fromkeys([entry.rstrip("0123456789"), entry]):
                found.setdefault(name, []).append(entry)
        return found

    def rows_within(self, choices: Mapping[str, Sequence[Any]]) -> list[int]:
        """The rows whose entries have only the values in `choices`, such as `{"depth": [4, 5]}`."""
        allowed = []
        for name, values in choices.items():
            entries = self.families[check_choice("entry", name, self.families)]
            known = list(dict.fromkeys(value for entry in entries for value in self.space.choices[entry]))
            if not isinstance(kept := frozen(values), tuple) or any(value not in known for value in kept):
                raise InputError(f"{name} needs a list of values from {known}, not {values!r}.")
            allowed += [(list(self.space.choices).index(entry), kept) for entry in entries]
        return [row for row, v in enumerate(self.vectors) if all(v[place] in kept for place, kept in allowed)]

    @property
    def usual_objective(self) -> str:
        allowed = objectives(self.columns)
        if usual := [name for name in ("val_fast", "val_pgd20", "val_robust") if name in allowed]:
            return usual[0]
        if len(allowed) != 1:
            listed = ", ".join(allowed) or "nothing, since test data never chooses"
            raise InputError(f"Set objective= to the column to search for. {self.name} has: {listed}.")
        return allowed[0]

    def scores(self, objective: str) -> dict[Vector, float]:
        """The value that a search maximises, for each network's vector. A suspect network comes last.

        Args:
            objective: A metric that every network has, but none of test images. One to minimise is negated.
        """
        sign = check_objective(objective, list(self.columns))
        values = sign * self.columns[objective]
        if not (is_missing := np.isnan(values)).all() and "suspect" in self.columns:
            worst = np.nextafter(np.nanmin(values), -math.inf)
            values = np.where(is_missing & (self.columns["suspect"] > 0), worst, values)
        if (gaps := np.flatnonzero(np.isnan(values))).size:
            raise self._missing_value_error(
                gaps[0], f"the objective {objective} in {gaps.size} row(s), first"
            )
        return dict(zip(self.vectors, values.tolist(), strict=True))


def padded(rows: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """Stack curves of different lengths into one array, with NaN after the end of each."""
    array = np.full((len(rows), max(map(len, rows))), np.nan)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array
