"""Searches against a table, and their summary over seeds in the form of NARes's Table 6."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.arguments import check_choice, check_options
from ra_blocks.errors import InputError
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.bananas import Bananas
from ra_blocks.search.baselines import LocalSearch, RandomSearch, RegularizedEvolution
from ra_blocks.search.gaussian_process import GaussianProcess
from ra_blocks.search.space import Space, Vector
from ra_blocks.search.table import Table, is_accuracy

ALGORITHMS: dict[str, type[Algorithm]] = {
    "random": RandomSearch,
    "local": LocalSearch,
    "evolution": RegularizedEvolution,
    "bananas": Bananas,
    "gp": GaussianProcess,
}
_PAPER_ORDER = ("clean", "fgsm", "pgd20", "cw40", "aa_compact", "corruption")

SearchRun = dict[str, Any]
"""`algorithm`, `seed`, `seconds`, `queries`, `improvements` as [query, value], `best`, and its `metrics`."""


def create_algorithm(name: str, space: Space, *, queries: int, seed: int, **options: Any) -> Algorithm:
    kind = ALGORITHMS[check_choice("algorithm", name, ALGORITHMS)]
    check_options(name, kind, options, supplied=("space", "queries", "seed"))
    return kind(space, queries=queries, seed=seed, **options)


def drive(algorithm: Algorithm, scores: Mapping[Vector, float]) -> Algorithm:
    while (vector := algorithm.ask()) is not None:
        if vector not in scores:
            raise InputError(f"The table has no network {list(vector)}. Build the algorithm on table.space.")
        algorithm.tell(vector, scores[vector])
    return algorithm


def search_table(table: Table, algorithm: Algorithm, objective: str | None = None) -> Vector:
    """Answer every question of `algorithm` from the table, and return the best network that it found.

    The objective defaults to the first that the table has of `val_fast`, `val_pgd20` and `val_robust`.
    """
    return drive(algorithm, table.scores(objective or table.usual_objective)).ranked()[0]


def timed_runs(
    name: str, space: Space, scores: Mapping[Vector, float], seeds: Sequence[int], **settings: Any
) -> list[tuple[dict[Vector, float], float]]:
    """What each seed was told, in order, and the seconds that it took."""
    outcomes = []
    for seed in seeds:
        started = time.perf_counter()
        values = drive(create_algorithm(name, space, seed=seed, **settings), scores).values
        outcomes.append((values, time.perf_counter() - started))
    return outcomes


def headline_metrics(table: Table, objective: str | None = None) -> list[str]:
    """The accuracies that Table 6 has rows for, in its order, and any others of their kind."""

    def place(metric: str) -> tuple[bool, int]:
        split, _, attack = metric.partition("_")
        return split == "test", _PAPER_ORDER.index(attack) if attack in _PAPER_ORDER else len(_PAPER_ORDER)

    chosen = [m for m in table.columns if is_accuracy(m) and not m.endswith(("_stable", "train_accuracy"))]
    return sorted(
        {m: None for m in (*chosen, objective) if m and not np.isnan(table.columns[m]).all()}, key=place
    )


def describe_run(
    table: Table, objective: str, told: Mapping[Vector, float], metrics: Sequence[str]
) -> SearchRun:
    improvements, best, highest = [], next(iter(told)), -math.inf
    for query, (vector, score) in enumerate(told.items(), 1):
        if score > highest:
            best, highest = vector, score
            improvements.append([query, table.query(vector, objective)])
    row = table.row(best)
    values = {metric: float(table.columns[metric][row]) for metric in metrics}
    return {
        "queries": len(told),
        "improvements": improvements,
        "best": {"id": table.ids[row], "vector": list(best)},
        "metrics": {metric: None if math.isnan(value) else value for metric, value in values.items()},
    }


def optima(table: Table, metrics: Sequence[str]) -> dict[str, float]:
    """Each metric's best value in the whole table, each perhaps of another network."""
    return {m: float((np.nanmax if is_accuracy(m) else np.nanmin)(table.columns[m])) for m in metrics}


def best_so_far(runs: Sequence[SearchRun]) -> np.ndarray:
    """The best value after each query, as an array of (runs, queries)."""
    curves = np.full((len(runs), max(run["queries"] for run in runs)), np.nan)
    for curve, run in zip(curves, runs, strict=True):
        for query, value in run["improvements"]:
            curve[query - 1 :] = value
    return curves
