"""The analyses of NARes's appendix, as plain numbers. `ra_blocks.report` draws them."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.corruptions import ALL_TYPES, GROUPS
from ra_blocks.records.search_files import COSTS, Analyses, Box, Correlations
from ra_blocks.search.benchmark import headline_metrics
from ra_blocks.search.table import Table

_SMOOTHNESS = ("val_pgd20_stable", "val_pgd20_lipschitz", "test_cw40_stable", "test_cw40_lipschitz")
_CURVES = ("train_loss", "val_loss", "val_clean", "val_pgd20", "val_cw40", "val_robust")
_BESIDE_CORRUPTIONS = ("test_clean", "test_pgd20", "test_cw40")


def pareto_front(costs: Sequence[float], values: Sequence[float]) -> list[int]:
    """The indices, cheapest first, of the points that no other beats at the same cost or less."""
    front: list[int] = []
    for index in sorted(range(len(costs)), key=lambda i: (costs[i], -values[i])):
        if not front or values[index] > values[front[-1]]:
            front.append(index)
    return front


def _to_lists(values: np.ndarray) -> list[Any]:
    """An array as nested lists for JSON, rounded, and with `None` for NaN."""
    return np.ma.masked_invalid(np.round(values, 6)).tolist()


def _boxes(table: Table, values: np.ndarray) -> dict[str, list[Box]]:
    """For each entry that varies, the distribution of `values` at each of its choices."""
    boxes: dict[str, list[Box]] = {}
    for position, (name, choices) in enumerate(table.space.choices.items()):
        taken = np.array([choices.index(vector[position]) for vector in table.vectors])
        for index, choice in enumerate(choices):
            if (group := values[(taken == index) & ~np.isnan(values)]).size:
                low, q1, median, q3, high = np.quantile(group, [0, 0.25, 0.5, 0.75, 1]).tolist()
                box = Box(
                    value=choice,
                    count=group.size,
                    mean=float(group.mean()),
                    low=low,
                    q1=q1,
                    median=median,
                    q3=q3,
                    high=high,
                )
                boxes.setdefault(name, []).append(box)
    return {name: entry for name, entry in boxes.items() if len(entry) > 1}


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's rank correlation, over the networks that have both values."""
    from scipy.stats import spearmanr

    both = ~np.isnan(first + second)
    is_defined = both.sum() >= 3 and np.ptp(first[both]) and np.ptp(second[both])
    return spearmanr(first[both], second[both]).statistic if is_defined else np.nan


def _spearman(columns: Mapping[str, np.ndarray]) -> Correlations:
    matrix = np.full((len(columns),) * 2, np.nan)
    for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(columns.values()), 2):
        matrix[i, j] = matrix[j, i] = _rank_correlation(first, second)
    return {"metrics": list(columns), "matrix": _to_lists(matrix)}


def _corruption_spearman(table: Table) -> dict[str, dict[str, list[float | None]]]:
    if (corrupted := table.corruptions.get("accuracy")) is None:
        return {}
    found = {}
    for metric in [metric for metric in _BESIDE_CORRUPTIONS if metric in table.columns]:
        matrix = np.apply_along_axis(_rank_correlation, 0, corrupted, table.columns[metric])
        if not np.isnan(matrix).all():
            found[metric] = dict(zip(ALL_TYPES, _to_lists(matrix), strict=True))
    return found


def _subspaces(table: Table) -> dict[str, list[int]]:
    """For depths and for widths, the rows in which no stage takes the smallest choice."""
    found = {}
    for name in [name for name in ("D", "W", "depth", "width") if name in table.families]:
        values = {v for entry in table.families[name] for v in table.space.choices[entry] if v is not None}
        if len(values) > 1 and len(rows := table.rows_within({name: sorted(values)[1:]})) >= 3:
            found[f"{name} above {min(values)}"] = rows
    return found


def _curves(table: Table) -> dict[str, dict[str, list[float | None]]]:
    """The learning curves of the networks with the fewest and the most MACs."""
    rows = dict.fromkeys(np.argsort(table.columns["macs"], kind="stable")[[0, -1]].tolist())
    shown = [metric for metric in _CURVES if metric in table.curves]
    return {
        f"network {table.ids[r]}": {m: _to_lists(table.curves[m][r]) for m in shown} for r in rows if shown
    }


def analyse(table: Table) -> Analyses:
    """Compute the statistics behind the analyses in NARes's appendix, for any table.

    Missing values are left out of each statistic, and are counted. `write_report` draws the figures.

    Args:
        table: The results to analyse. Its columns must include `params` and `macs`.

    Returns:
        A dictionary that can be saved as JSON, where `None` stands for a missing value. Its keys are:

        - `table` and `networks`: the table's name and its number of rows.
        - `missing`: for each metric with gaps, how many networks lack it.
        - `points`: for `params`, `macs`, each accuracy, and the stable accuracy and Lipschitz constant of
          `val_pgd20` and `test_cw40`, a list with a value for each network.
        - `boxes`: for each of those metrics and each entry of the vector, a list with the `count`, `mean`,
          `low`, `q1`, `median`, `q3` and `high` at each `value` of that entry.
        - `spearman`: rank correlations as `metrics` and a square `matrix`, for the `accuracies` and, where
          the table has them, for `stability` and `corruptions`.
        - `best_epochs`: [epoch, networks] pairs. Epochs count from 0.
        - `corruptions`: for each type, the mean accuracy at each of the five severities.
        - `corruption_spearman`: for each of three test accuracies and each type, their rank correlation at
          each severity.
        - `subspaces`: the positions in `points` of the networks without the smallest depth, and of those
          without the smallest width.
        - `curves`: the learning curves of the networks with the fewest and the most MACs.

    Examples:
        >>> import numpy as np
        >>> from ra_blocks import nares_spec
        >>> from ra_blocks.search import Space, Table, analyse
        >>> space = Space({"depth": [4, 5, 7]}, lambda vector: nares_spec([*vector, 8, 4, 8, 4, 8]))
        >>> columns = {"params": np.array([23e6, 24e6, 25e6]), "macs": np.array([3.4e9, 3.7e9, 4.3e9])}
        >>> columns |= {"val_clean": np.array([0.8, 0.7, 0.9]), "val_pgd20": np.array([0.50, 0.52, 0.54])}
        >>> table = Table(name="invented", space=space, ids=[1, 2, 3], vectors=list(space), columns=columns)
        >>> analyse(table)["spearman"]["accuracies"]
        {'metrics': ['val_clean', 'val_pgd20'], 'matrix': [[1.0, 0.5], [0.5, 1.0]]}
    """
    if absent := [cost for cost in COSTS if cost not in table.columns]:
        raise InputError(
            f"{table.name} cannot be analysed without {absent[0]}. Add it to the table's columns."
        )
    accuracies = {metric: table.columns[metric] for metric in headline_metrics(table)}
    shown = {name: table.columns[name] for name in COSTS} | accuracies
    shown |= {metric: table.columns[metric] for metric in _SMOOTHNESS if metric in table.columns}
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
        by_type = dict(zip(ALL_TYPES, _to_lists(means), strict=True))
    epochs = table.columns.get("best_epoch", np.array([]))
    epoch_counts = Counter(epochs[~np.isnan(epochs)].round().astype(int).tolist())
    return {
        "table": table.name,
        "networks": len(table),
        "missing": {
            m: count for m, values in table.columns.items() if (count := int(np.isnan(values).sum()))
        },
        "points": {name: _to_lists(values) for name, values in shown.items()},
        "boxes": {name: _boxes(table, values) for name, values in shown.items()},
        "spearman": matrices,
        "best_epochs": [[epoch, count] for epoch, count in sorted(epoch_counts.items())],
        "corruptions": by_type,
        "subspaces": _subspaces(table),
        "curves": _curves(table),
        "corruption_spearman": _corruption_spearman(table),
    }
