"""A table of our own finished runs."""

import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.evaluation.fast_suite import is_first_protocol
from ra_blocks.evaluation.protocol import protocol_of
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.result_parts import CorruptionMetrics
from ra_blocks.models.descriptions import is_plain_spec
from ra_blocks.models.spec import NetworkSpec, saved_spec
from ra_blocks.records.checking import has_type
from ra_blocks.records.reading import Run, varied_keys
from ra_blocks.search.spaces import space_of
from ra_blocks.search.table import Table, padded

logger = logging.getLogger("ra_blocks")

_CURVES = {
    "train_loss": "train_loss",
    "train_accuracy": "train_accuracy",
    "val_clean_accuracy": "val_clean",
    "val_robust_accuracy": "val_robust",
}


def metrics_of(result: Result) -> dict[str, float]:
    """A result's figures, under the names that tables use."""
    figures = {"clean": result.clean_accuracy} | suite_of(result).table_metrics(result)
    return {f"{result.context.get('split', 'test')}_{name}": value for name, value in figures.items()}


def _corruption_result(run: Run) -> Result | None:
    """Of the evaluations of the run's best checkpoint on corruptions, the one with most types and images."""
    found = [
        r for _, r in run.evaluations if has_type(CorruptionMetrics, r.metrics) and run.is_best_checkpoint(r)
    ]
    return max(found, key=lambda r: (len(r.metrics["by_type_and_severity"]), r.samples), default=None)


def _row(run: Run, is_mixed: bool) -> dict[str, ArrayLike]:
    """A run's figures. If the table mixes two releases' `fast`, release 0.1's gets a column of its own."""
    model, training = run.result.context["model"], run.result.context["training"]
    row: dict[str, ArrayLike] = {
        ours: training["best_row"].get(theirs, math.nan) for theirs, ours in _CURVES.items()
    }
    row |= {"params": model["params"], "macs": model["macs"], **metrics_of(run.result)}
    row |= {"best_epoch": training["best_epoch"], "seconds": training["seconds"]}
    if is_mixed and is_first_protocol(run.result):
        row = {f"{key}_0_1" if key.endswith("_fast") else key: value for key, value in row.items()}
    if (later := _corruption_result(run)) is not None:
        by_type = later.metrics["by_type_and_severity"]
        row = {**metrics_of(later), **row, "corruptions": [by_type.get(n, [math.nan] * 5) for n in ALL_TYPES]}
    return row


def _spec(run: Run) -> NetworkSpec:
    try:
        return saved_spec(run.result.context["model"]["spec"])
    except InputError as error:
        raise InputError(f"{RunFolder(run.folder).result}: {error}") from None


def _mean(values: Sequence[ArrayLike] | np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All missing stays missing.
        return np.nanmean(np.asarray(values, dtype=float), axis=0)


def training_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys in which the runs differ, apart from those that choose the network."""
    return [
        key
        for key in varied_keys(runs)
        if key.partition(".")[0] not in ("model", "variant", "ablation") or key.startswith("model.drop_")
    ]


def table_of_runs(runs: Sequence[Run], name: str) -> Table:
    """One row for each network, with the mean over its seeds. The runs must differ in nothing else.

    Trials that were stopped early are left out.
    """
    if not (runs := [run for run in runs if not run.result.context["training"].get("stopped_early")]):
        raise InputError(f"{name} holds no table and no finished run.")
    if without_spec := [run for run in runs if not is_plain_spec(run.result.context["model"])]:
        raise InputError(
            f"{without_spec[0].folder} trained a network without a spec, which a table cannot hold."
        )
    others = training_keys(runs)
    older = [run.result for run in runs if is_first_protocol(run.result)]
    newer = [run.result for run in runs if not is_first_protocol(run.result)]
    columns = [older, newer, [r for run in runs if (r := _corruption_result(run)) is not None]]
    conditions = {protocol_of(run.result)._replace(attacks="") for run in runs}
    if others or len(conditions) > 1 or any(len(set(map(protocol_of, results))) > 1 for results in columns):
        raise InputError(
            f"The runs in {name} differ in {', '.join(others[:5]) or 'their evaluation'}, "
            "and a table compares networks that were trained and scored alike."
        )
    if suspect := [run.folder.name for run in runs if run.result.is_suspect]:
        logger.warning("The robust figures of %s are suspect. `ra report` says why.", some_of(suspect))
    seeds: dict[NetworkSpec, list[Run]] = defaultdict(list)
    for run in runs:
        seeds[_spec(run)].append(run)
    space, vectors = space_of(list(seeds))
    rows = [[_row(run, is_mixed=bool(older and newer)) for run in group] for group in seeds.values()]

    def column(key: str, missing: ArrayLike = math.nan) -> np.ndarray:
        return np.array([_mean([row.get(key, missing) for row in group]) for group in rows])

    def curve(group: list[Run], key: str) -> np.ndarray:
        return _mean(padded([[epoch.get(key, math.nan) for epoch in run.history] for run in group]))

    keys = {key for group in rows for row in group for key in row}
    gaps = np.full((len(ALL_TYPES), 5), np.nan)
    return Table(
        name=name,
        space=space,
        ids=range(1, len(vectors) + 1),
        vectors=vectors,
        columns={key: column(key) for key in sorted(keys - {"corruptions"})},
        curves={ours: padded([curve(g, theirs) for g in seeds.values()]) for theirs, ours in _CURVES.items()},
        corruptions={"accuracy": column("corruptions", gaps)} if "corruptions" in keys else {},
    )
