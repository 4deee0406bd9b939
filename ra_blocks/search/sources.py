"""Where tables come from: the package, a CSV file, a folder of runs, or a file or download of NARes's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ra_blocks.core.checking import has_type
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import (
    PathLike,
    cache_folder,
    download_file,
    existing_file,
)
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.migrations import migrate_fast_columns
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.evaluation.result import Result, protocol_of, table_metrics
from ra_blocks.evaluation.schema import CorruptionMetrics
from ra_blocks.models.descriptions import is_plain_spec
from ra_blocks.models.spec import NetworkSpec, saved_spec
from ra_blocks.records.reading import Run, find_records, varied_keys
from ra_blocks.search.csv_table import read_csv_table, sprint_table
from ra_blocks.search.nares_table import NARES_ARCHIVE, NARES_FILE, NARES_URL, read_nares_table
from ra_blocks.search.spaces import space_of
from ra_blocks.search.table import Table, mean_of, padded

# The name in a table of each column of a run's metrics.csv.
_RUN_CURVES = {
    "train_loss": "train_loss",
    "train_accuracy": "train_accuracy",
    "val_clean_accuracy": "val_clean",
    "val_robust_accuracy": "val_robust",
}


def metrics_of(result: Result) -> dict[str, float]:
    """A result's values, under the names that tables use."""
    values = {"clean": result.clean_accuracy} | table_metrics(result)
    return {f"{result.context.get('split', 'test')}_{name}": value for name, value in values.items()}


def _corruption_result(run: Run) -> Result | None:
    """Of the evaluations of the run's best checkpoint on corruptions, the one with most types and images."""
    found = [
        r for _, r in run.evaluations if has_type(CorruptionMetrics, r.metrics) and run.is_best_checkpoint(r)
    ]
    return max(found, key=lambda r: (len(r.metrics["by_type_and_severity"]), r.samples), default=None)


def _run_row(run: Run, is_mixed: bool) -> dict[str, ArrayLike]:
    """A run's values. In a table that `is_mixed`, an outdated attack gets columns of its own.

    A suspect run has no robust accuracy.
    """
    model, training = run.result.context["model"], run.result.context["training"]
    row: dict[str, ArrayLike] = {
        ours: training["best_row"].get(theirs, math.nan) for theirs, ours in _RUN_CURVES.items()
    }
    row |= {"params": model["params"], "macs": model["macs"], **metrics_of(run.result)}
    row |= {"best_epoch": training["best_epoch"], "seconds": training.get("training_seconds") or math.nan}
    if run.result.is_suspect:
        attacked = [key for key in row if key.startswith(("val_", "test_")) and not key.endswith("_clean")]
        row |= dict.fromkeys(attacked, math.nan) | {"suspect": 1.0}
    if is_mixed and run.result.outdated:
        row = migrate_fast_columns(row)
        conditions = protocol_of(run.result)._replace(attacks="")
        for _, again in run.evaluations:  # A search that goes on scores its older trials again.
            is_alike = protocol_of(again)._replace(attacks="") == conditions
            if is_alike and run.is_best_checkpoint(again) and not (again.outdated or again.is_suspect):
                row |= metrics_of(again)
    if (later := _corruption_result(run)) is not None:
        by_type = later.metrics["by_type_and_severity"]
        row = {**metrics_of(later), **row, "corruptions": [by_type.get(n, [math.nan] * 5) for n in ALL_TYPES]}
    return row


def _spec(run: Run) -> NetworkSpec:
    try:
        return saved_spec(run.result.context["model"]["spec"])
    except InputError as error:
        raise InputError(f"{RunFolder(run.folder).result}: {error}") from None


def training_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys in which the runs differ, apart from those that choose the network."""
    return [
        key
        for key in varied_keys(runs)
        if key.partition(".")[0] not in ("model", "variant", "ablation") or key.startswith("model.drop_")
    ]


def _check_comparable(runs: Sequence[Run], name: str) -> None:
    if without_spec := [run for run in runs if not is_plain_spec(run.result.context["model"])]:
        raise InputError(
            f"{without_spec[0].folder} trained a network without a spec, which a table cannot hold."
        )
    others = training_keys(runs)
    older = [run.result for run in runs if run.result.outdated]
    newer = [run.result for run in runs if not run.result.outdated]
    columns = [older, newer, [r for run in runs if (r := _corruption_result(run)) is not None]]
    conditions = {protocol_of(run.result)._replace(attacks="") for run in runs}
    if others or len(conditions) > 1 or any(len(set(map(protocol_of, results))) > 1 for results in columns):
        raise InputError(
            f"The runs in {name} differ in {', '.join(others[:5]) or 'their evaluation'}, "
            "and a table compares networks that were trained and scored alike."
        )


def table_of_runs(runs: Sequence[Run], name: str) -> Table:
    """One row for each network, with the mean over its seeds. The runs must differ in nothing else.

    Trials that were stopped early are left out, and so are repeats of a seed.
    """
    if not (runs := [run for run in runs if not run.result.context["training"].get("stopped_early")]):
        raise InputError(f"{name} holds no table and no finished run.")
    _check_comparable(runs, name)
    seeds: dict[NetworkSpec, list[Run]] = defaultdict(list)
    for run in runs:
        group = seeds[_spec(run)]
        if all(
            (r.config["seed"], r.result.outdated) != (run.config["seed"], run.result.outdated) for r in group
        ):
            group.append(run)
    space, vectors = space_of(list(seeds))
    is_mixed = len({run.result.outdated for run in runs}) > 1
    rows = [[_run_row(run, is_mixed) for run in group] for group in seeds.values()]

    def column(key: str, missing: ArrayLike = math.nan) -> np.ndarray:
        return np.array([mean_of([row.get(key, missing) for row in group]) for group in rows])

    def curve(group: list[Run], key: str) -> np.ndarray:
        return mean_of(padded([[epoch.get(key, math.nan) for epoch in run.history] for run in group]))

    keys = {key for group in rows for row in group for key in row}
    gaps = np.full((len(ALL_TYPES), 5), np.nan)
    return Table(
        name=name,
        space=space,
        ids=range(1, len(vectors) + 1),
        vectors=vectors,
        columns={key: column(key) for key in sorted(keys - {"corruptions"})},
        curves={
            ours: padded([curve(g, theirs) for g in seeds.values()]) for theirs, ours in _RUN_CURVES.items()
        },
        corruptions={"accuracy": column("corruptions", gaps)} if "corruptions" in keys else {},
    )


@file_errors()
def _table_file(path: Path) -> Path | None:
    """The file of NARes's table that `path` is or holds."""
    if path.is_file() or path.suffix == ".jsonl":
        return existing_file(path, "The table")
    return next((path / name for name in (NARES_FILE, NARES_ARCHIVE) if (path / name).is_file()), None)


def open_table(
    path: PathLike = "nares",
    *,
    download: bool = False,
    url: str | None = None,
    choices: Sequence[str] | None = None,
) -> Table:
    """Open a table of results: ours, NARes's, any CSV file, or one that is made from your finished runs.

    NARes's file is parsed once, and is then read from a cache in `$RA_BLOCKS_CACHE`. Runs must differ only in
    their network and seed, and each network's seeds are averaged.

    Args:
        path: `"sprint"` for the table in the package, a CSV file, or a folder of runs. For NARes's table, it
            is `cifar10.jsonl`, its archive, a folder with either, or `"nares"` for the copy in the cache.
        download: Whether to fetch the archive if `path` has no table.
        url: Where to fetch it from. By default it is the authors' release.
        choices: The columns of a CSV file that describe the networks. By default, those of text, and those
            with a few numbers that come many times. All other numbers are scores.

    Returns:
        A `Table`. docs/search.md lists the names of its metrics.

    Examples:
        >>> import pathlib
        >>> from ra_blocks.search import open_table
        >>> _ = pathlib.Path("mine.csv").write_text("block,val_pgd20\\nbasic,50.5\\ninverted,48")
        >>> open_table("mine.csv").query(["basic"], "val_pgd20")
        0.505
        >>> list(open_table("sprint").columns)
        ['params', 'macs', 'val_clean', 'val_fast']
    """
    if Path(path).suffix.lower() in (".csv", ".tsv"):
        return read_csv_table(existing_file(path, "The table"), choices)
    if choices is not None:
        raise InputError(f"choices names the columns of a CSV file, which {path} is not.")
    if str(path) == "sprint":  # A folder of that name is ./sprint.
        return sprint_table()
    is_cached = str(path) == "nares" and not Path(path).exists()
    path = cache_folder() / "nares" if is_cached else Path(path).expanduser()
    if found := _table_file(path):
        return read_nares_table(found)
    if download:
        archive = download_file(
            url or NARES_URL, path if path.suffix == ".txz" else path / NARES_ARCHIVE, None
        )
        try:
            return read_nares_table(archive)
        except InputError as error:
            with file_errors():
                kept = archive.replace(archive.with_name(f"{archive.name}.unreadable"))
            raise InputError(f"{error} The download was moved to {kept}.") from None
    if not path.is_dir():
        raise MissingFileError(
            f"There is no table at {path}. Name sprint, a CSV file, a folder of runs, {NARES_FILE} or "
            f"{NARES_ARCHIVE}, or add download=true."
        )
    records = find_records([path])
    if damaged := [problem for problem in records.problems if problem.state == "damaged"]:
        raise InputError(damaged[0].message)
    return table_of_runs(records.runs, str(path))
