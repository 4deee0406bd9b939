"""Searches against a table, and their summary over seeds in the form of NARes's Table 6."""

import inspect
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.records.search_files import SearchOutcome, SearchRun
from ra_blocks.search.algorithms import ALGORITHMS, Algorithm, create_algorithm
from ra_blocks.search.spaces import Space, Vector
from ra_blocks.search.table import Table, is_accuracy, is_minimised

_PAPER_ORDER = ("clean", "fgsm", "pgd20", "cw40", "aa_compact", "corruption")


def share_options(names: Sequence[str], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Give each algorithm the options that it takes. One that none takes goes to all, and they refuse it."""
    kinds = {name: ALGORITHMS[check_choice("algorithm", name, ALGORITHMS)] for name in names}
    shares: dict[str, dict[str, Any]] = {name: {} for name in names}
    for option, value in options.items():
        takers = [name for name in names if option in inspect.signature(kinds[name]).parameters]
        for name in takers or names:
            shares[name][option] = value
    return shares


def drive(algorithm: Algorithm, scores: Mapping[Vector, float]) -> Algorithm:
    """Run `algorithm` to its end, answering from `scores`."""
    while (vector := algorithm.ask()) is not None:
        if vector not in scores:
            raise InputError(f"The table has no network {list(vector)}. Build the algorithm on table.space.")
        algorithm.tell(vector, scores[vector])
    return algorithm


def search_table(table: Table, algorithm: Algorithm, objective: str | None = None) -> Vector:
    """Run a search whose every query is answered from a table, so that nothing is trained.

    Args:
        table: The results to look up, as from `open_table`.
        algorithm: A new algorithm on `table.space`. Afterwards, its `values` has every query.
        objective: A validation metric. Accuracies are maximised, and losses and Lipschitz constants are
            minimised. By default it is the first of `val_fast`, `val_pgd20` and `val_robust` in the table.

    Returns:
        The vector of the best network that the search found.

    Examples:
        >>> import numpy as np
        >>> from ra_blocks import nares_spec
        >>> from ra_blocks.search import RandomSearch, Space, Table, search_table
        >>> space = Space({"depth": [4, 5, 7]}, lambda vector: nares_spec([*vector, 8, 4, 8, 4, 8]))
        >>> columns = {"val_pgd20": np.array([0.50, 0.54, 0.52])}
        >>> table = Table(name="invented", space=space, ids=[1, 2, 3], vectors=list(space), columns=columns)
        >>> search_table(table, RandomSearch(table.space))
        (5,)
    """
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm must be an object such as RandomSearch(table.space), not {algorithm!r}.")
    return drive(algorithm, table.scores(objective or table.usual_objective)).ranked()[0]


def timed_runs(
    name: str, space: Space, scores: Mapping[Vector, float], seeds: Sequence[int], **settings: Any
) -> list[tuple[dict[Vector, float], float]]:
    """Run one search for each seed. Returns the values that each was told, in order, and its seconds."""
    outcomes = []
    for seed in seeds:
        started = time.perf_counter()
        values = drive(create_algorithm(name, space, seed=seed, **settings), scores).values
        outcomes.append((values, time.perf_counter() - started))
    return outcomes


def headline_metrics(table: Table, objective: str | None = None) -> list[str]:
    """The table's accuracies and the objective, in the order of NARes's Table 6."""

    def sort_key(metric: str) -> tuple[bool, int]:
        split, _, attack = metric.partition("_")
        return split == "test", _PAPER_ORDER.index(attack) if attack in _PAPER_ORDER else len(_PAPER_ORDER)

    chosen = [m for m in table.columns if is_accuracy(m) and not m.endswith(("_stable", "train_accuracy"))]
    if objective and objective not in chosen:
        chosen.append(objective)
    return sorted((m for m in chosen if not np.isnan(table.columns[m]).all()), key=sort_key)


def describe_run(
    table: Table, objective: str, told: Mapping[Vector, float], metrics: Sequence[str]
) -> SearchOutcome:
    """Summarise a search for the log. `told` has the score of each network that it asked for, in order."""
    improvements, best, highest = [], next(iter(told)), -math.inf
    for query, (vector, score) in enumerate(told.items(), 1):
        if score > highest and table.has(vector, objective):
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
    """Each metric's best value in the whole table. They need not belong to one network."""
    return {m: float((np.nanmin if is_minimised(m) else np.nanmax)(table.columns[m])) for m in metrics}


def best_so_far(runs: Sequence[SearchRun]) -> np.ndarray:
    """The best value after each query, as an array of (runs, queries)."""
    curves = np.full((len(runs), max(run["queries"] for run in runs)), np.nan)
    for curve, run in zip(curves, runs, strict=True):
        for query, value in run["improvements"]:
            curve[query - 1 :] = value
    return curves
