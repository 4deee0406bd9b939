"""The analyses of NARes's appendix, as plain numbers. `ra_blocks.report` draws them."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.evaluation.corruptions import ALL_TYPES, GROUPS
from ra_blocks.search.benchmark import headline_metrics
from ra_blocks.search.table import Table


def pareto_front(costs: Sequence[float], values: Sequence[float]) -> list[int]:
    """The indices, cheapest first, of the points that no other beats at the same cost or less."""
    front: list[int] = []
    for index in sorted(range(len(costs)), key=lambda i: (costs[i], -values[i])):
        if not front or values[index] > values[front[-1]]:
            front.append(index)
    return front


def _plain(values: Any) -> Any:
    """Nested lists, with `None` for what is missing."""
    return np.ma.masked_invalid(np.round(values, 6)).tolist()


def _boxes(table: Table, values: np.ndarray) -> dict[str, list[dict[str, Any]]]:
    boxes: dict[str, list[dict[str, Any]]] = {}
    for position, (name, choices) in enumerate(table.space.choices.items()):
        taken = np.array([choices.index(vector[position]) for vector in table.vectors])
        for index, choice in enumerate(choices):
            if (group := values[(taken == index) & ~np.isnan(values)]).size:
                box = dict(
                    zip(
                        ("low", "q1", "median", "q3", "high"),
                        np.quantile(group, [0, 0.25, 0.5, 0.75, 1]).tolist(),
                        strict=True,
                    )
                )
                boxes.setdefault(name, []).append(
                    {"value": choice, "count": group.size, "mean": float(group.mean()), **box}
                )
    return {name: entry for name, entry in boxes.items() if len(entry) > 1}


def _spearman(columns: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Each pair over the networks that have both."""
    from scipy.stats import spearmanr

    matrix = np.full((len(columns),) * 2, np.nan)
    for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(columns.values()), 2):
        both = ~np.isnan(first + second)
        if both.sum() >= 3 and np.ptp(first[both]) and np.ptp(second[both]):
            matrix[i, j] = matrix[j, i] = spearmanr(first[both], second[both]).statistic
    return {"metrics": list(columns), "matrix": _plain(matrix)}


def analyse(table: Table) -> dict[str, Any]:
    """Everything that the appendix plots, for any table. Missing values are left out, and counted.

    Returns:
        `points`: each network's parameters, MACs and accuracies. `boxes`: for each of those and each entry
        of the vector, the quartiles at each value. `spearman`: matrices of rank correlations.
        `best_epochs`: [epoch, networks] pairs. `corruptions`: mean accuracy by type and severity.
    """
    accuracies = {metric: table.columns[metric] for metric in headline_metrics(table)}
    shown = {name: table.columns[name] for name in ("params", "macs")} | accuracies
    matrices = {"accuracies": _spearman(accuracies)}
    if smoothness := {m: v for m, v in table.columns.items() if m.endswith(("_stable", "_lipschitz"))}:
        attacked = {m: v for m, v in accuracies.items() if m.endswith(("pgd20", "cw40"))}
        matrices["stability"] = _spearman(attacked | smoothness)
    by_type = {}
    if (corrupted := table.corruptions.get("accuracy")) is not None:
        groups = {
            g: corrupted[:, [ALL_TYPES.index(n) for n in names]].mean((1, 2)) for g, names in GROUPS.items()
        }
        matrices["corruptions"] = _spearman(
            groups | {m: v for m, v in accuracies.items() if m.startswith("test_")}
        )
        means = np.ma.masked_invalid(corrupted).mean(0).filled(np.nan)
        by_type = dict(zip(ALL_TYPES, _plain(means), strict=True))
    epochs = table.columns.get("best_epoch", np.array([]))
    return {
        "table": table.name,
        "networks": len(table),
        "missing": {
            m: count for m, values in table.columns.items() if (count := int(np.isnan(values).sum()))
        },
        "points": {name: _plain(values) for name, values in shown.items()},
        "boxes": {name: _boxes(table, values) for name, values in shown.items()},
        "spearman": matrices,
        "best_epochs": sorted(
            map(list, Counter(epochs[~np.isnan(epochs)].round().astype(int).tolist()).items())
        ),
        "corruptions": by_type,
    }
