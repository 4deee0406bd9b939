"""The schemas of a search's `search.json` and `analyses.json`. Reading also checks that the parts agree."""

from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

from annotated_types import Interval, Len, MinLen
from typing_extensions import TypedDict

from ra_blocks.core.checking import Accuracy, Count, Finite, checked, damaged
from ra_blocks.core.migrations import migrate_analyses
from ra_blocks.evaluation.corruptions import SEVERITIES
from ra_blocks.records.reading import read_record

COSTS = ("params", "macs")
"""The metrics that every trial and every row of a table has."""


class BestNetwork(TypedDict):
    id: int
    vector: list[Any]


class SearchOutcome(TypedDict):
    """What one search of a table found.

    Attributes:
        queries: How many networks it asked for.
        improvements: A [query, value] pair for each new best value. Queries count from 1.
        metrics: Those of the best network, with `None` where the table lacks one.
    """

    queries: Annotated[int, Interval(ge=1, le=10**6)]
    improvements: Annotated[list[Annotated[list[Finite], Len(2, 2)]], MinLen(1)]
    best: BestNetwork
    metrics: dict[str, Finite | None]


class SearchRun(SearchOutcome):
    algorithm: str
    seed: int
    seconds: float


class TableSearchSettings(TypedDict):
    kind: Literal["table"]
    objective: str
    queries: int


class TableSearchLog(TypedDict):
    """The log of searches against a table. `optima` has each metric's best value in the whole table."""

    settings: TableSearchSettings
    command: str
    table: str
    optima: dict[str, Finite]
    runs: list[SearchRun]


class Trial(TypedDict):
    """One training run of a live search.

    Attributes:
        folder: Relative to the search's folder.
        status: Only a `finished` trial can be the best. An `outdated` one was scored by a weaker attack
            than the others, and has no checkpoint to score again.
        value: The objective, or `None` for a failed trial, which has an `error` instead.
        of: The number of queries that the search had when this trial ran.
    """

    number: Count
    folder: str
    vector: list[Any]
    params: Count
    macs: Count
    status: Literal["finished", "stopped", "failed", "suspect", "outdated"]
    value: Accuracy | None
    of: int
    epochs: NotRequired[Count]
    training_seconds: NotRequired[float | None]
    error: NotRequired[str]


class SpaceRecord(TypedDict):
    choices: dict[str, list[Any]]


class LiveSearchSettings(TypedDict):
    kind: Literal["live"]
    objective: str
    space: SpaceRecord


class LiveSearchLog(TypedDict):
    """The log of a search that trains each network."""

    settings: LiveSearchSettings
    command: str
    queries: int
    trials: list[Trial]


class Box(TypedDict):
    """The distribution of a metric over the `count` networks that have `value` in one entry."""

    value: Any
    count: int
    mean: Finite
    low: Finite
    q1: Finite
    median: Finite
    q3: Finite
    high: Finite


class Correlations(TypedDict):
    """A square matrix, with a row and a column for each of `metrics`."""

    metrics: list[str]
    matrix: list[list[Finite | None]]


BySeverity = Annotated[list[Finite | None], Len(len(SEVERITIES), len(SEVERITIES))]


class Analyses(TypedDict):
    """What `ra_blocks.search.analyse` returns. Its docstring describes each key."""

    table: str
    networks: Annotated[int, Interval(ge=1)]
    missing: dict[str, int]
    points: dict[str, list[Finite | None]]
    boxes: dict[str, dict[str, Annotated[list[Box], MinLen(1)]]]
    spearman: dict[str, Correlations]
    best_epochs: list[Annotated[list[Count], Len(2, 2)]]
    corruptions: dict[str, BySeverity]
    subspaces: dict[str, list[Count]]
    curves: dict[str, dict[str, list[Finite | None]]]
    corruption_spearman: dict[str, Annotated[dict[str, BySeverity], MinLen(1)]]


def _check_table_search(log: TableSearchLog, path: Path) -> TableSearchLog:
    if log["settings"]["objective"] not in log["optima"]:
        raise damaged(path, "optima lacks the objective")
    for index, run in enumerate(log["runs"]):
        if not run["metrics"].keys() >= log["optima"].keys():
            raise damaged(path, f"runs.{index}.metrics lacks a metric that optima has")
        queries = [query for query, _ in run["improvements"]]
        are_counted = all(type(query) is int and 1 <= query <= run["queries"] for query in queries)
        if queries[0] != 1 or not are_counted:
            raise damaged(path, f"runs.{index}.improvements must have queries from 1 to {run['queries']}")
    return log


def _check_live_search(log: LiveSearchLog, path: Path) -> LiveSearchLog:
    for index, trial in enumerate(log["trials"]):
        if trial["value"] is None and trial["status"] != "failed":
            raise damaged(path, f"trials.{index} is {trial['status']} and has no value")
    return log


def read_search_log(path: Path) -> TableSearchLog | LiveSearchLog:
    content = read_record(path)
    if isinstance(settings := content.get("settings"), dict) and settings.get("kind") == "table":
        return _check_table_search(checked(TableSearchLog, content, path), path)
    return _check_live_search(checked(LiveSearchLog, content, path), path)


def read_analyses(path: Path) -> Analyses:
    analyses = checked(Analyses, migrate_analyses(read_record(path)), path)
    for cost in COSTS:
        checked(list[Finite], analyses["points"].get(cost), path, f"points.{cost}")
    for metric, values in analyses["points"].items():
        if len(values) != analyses["networks"]:
            raise damaged(path, f"points.{metric} does not have a value for each network")
        if metric not in analyses["boxes"]:
            raise damaged(path, f"it lacks boxes.{metric}")
    for name, correlations in analyses["spearman"].items():
        size = len(correlations["metrics"])
        if [len(row) for row in correlations["matrix"]] != [size] * size:
            raise damaged(path, f"spearman.{name}.matrix does not have a row and a column for each metric")
    for name, rows in analyses["subspaces"].items():
        if max(rows, default=0) >= analyses["networks"]:
            raise damaged(path, f"subspaces.{name} names a network that the table lacks")
    return analyses
