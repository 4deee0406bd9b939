"""What is known of many networks, behind one interface."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from ra_blocks.arguments import check_choice, check_int
from ra_blocks.errors import InputError
from ra_blocks.evaluation.corruptions import ALL_TYPES, SEVERITIES
from ra_blocks.search.space import Space, Vector, frozen

Network = int | Sequence[Any]
"""An id or a vector."""


def is_accuracy(metric: str) -> bool:
    """Whether a metric is a share of images, of which more is better."""
    return metric.startswith(("train_", "val_", "test_")) and not metric.endswith(("_loss", "_lipschitz"))


def check_objective(objective: str, known: Sequence[str]) -> int:
    """1 where a search raises this metric, and −1 where it lowers it."""
    allowed = [metric for metric in known if metric.startswith("val_")]
    if str(objective).startswith(("test", "Linf_")):
        raise InputError(
            f"objective={objective} is a test metric, and test data never chooses anything. "
            f"Choose from: {', '.join(allowed)}."
        )
    return 1 if is_accuracy(check_choice("objective", objective, allowed)) else -1


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Table:
    """One row for each network. Accuracies are fractions. In the arrays, NaN marks a missing value.

    Attributes:
        name: Where the table is from. A generated one says "synthetic".
        space: Its networks, and no others.
        columns: An array for each metric.
        curves: An array of (networks, epochs) for each learning curve.
        corruptions: `accuracy` and `loss`, as arrays of (networks, 19 types, 5 severities).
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
    def _rows(self) -> dict[Any, int]:
        return {key: row for keys in (self.ids, self.vectors) for row, key in enumerate(keys)}

    def row(self, network: Network) -> int:
        key = network if isinstance(network, Integral) else frozen(network)
        if key not in self._rows:
            raise InputError(f"{self.name} has no network {network!r}. Give an id, or a vector.")
        return self._rows[key]

    def _lacks(self, row: int, what: str) -> InputError:
        return InputError(f"{self.name} lacks {what} for network {self.ids[row]}, {list(self.vectors[row])}.")

    def query(self, network: Network, metric: str) -> float:
        """One metric of the network with this id or vector. A missing value is an error."""
        row = self.row(network)
        if math.isnan(value := float(self.columns[check_choice("metric", metric, self.columns)][row])):
            raise self._lacks(row, metric)
        return value

    def curve(self, network: Network, metric: str) -> np.ndarray:
        """A metric at each epoch, with NaN for an epoch in which it was not measured."""
        row = self.row(network)
        values = self.curves[check_choice("learning curve", metric, self.curves)][row]
        if not (measured := np.flatnonzero(~np.isnan(values))).size:
            raise self._lacks(row, f"the curve of {metric}")
        return values[: measured[-1] + 1].copy()

    def corruption(self, network: Network, name: str, severity: int, metric: str = "accuracy") -> float:
        row, kind = self.row(network), ALL_TYPES.index(check_choice("corruption", name, ALL_TYPES))
        check_choice("corruption metric", metric, ("accuracy", "loss"))
        level = check_int("severity", severity, 1, len(SEVERITIES)) - 1
        if metric not in self.corruptions or math.isnan(value := self.corruptions[metric][row, kind, level]):
            raise self._lacks(row, f"the {metric} under {name} at severity {severity}")
        return float(value)

    @property
    def usual_objective(self) -> str:
        return next(
            (name for name in ("val_fast", "val_pgd20", "val_robust") if name in self.columns), "val_pgd20"
        )

    def scores(self, objective: str) -> dict[Vector, float]:
        """What a search maximises, for every network. It must be a validation metric without gaps."""
        sign = check_objective(objective, list(self.columns))
        if (gaps := np.flatnonzero(np.isnan(self.columns[objective]))).size:
            raise self._lacks(gaps[0], f"the objective {objective} in {gaps.size} row(s), first")
        return dict(zip(self.vectors, (sign * self.columns[objective]).tolist(), strict=True))


def padded(rows: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """Curves of any lengths as one array."""
    array = np.full((len(rows), max(map(len, rows))), np.nan)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array
