"""The tables of a search's log."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ra_blocks.core.text import printable
from ra_blocks.records.search_files import LiveSearchLog, SearchRun, TableSearchLog, Trial
from ra_blocks.report.tables import MEAN_AND_SD, MISSING, Number, TextTable, count, mean_and_spread
from ra_blocks.search.table import is_accuracy


def runs_by_algorithm(log: TableSearchLog) -> dict[str, list[SearchRun]]:
    grouped = defaultdict(list)
    for run in log["runs"]:
        grouped[printable(run["algorithm"])].append(run)
    return grouped


def _metric_cell(runs: Sequence[SearchRun], metric: str, scale: float) -> Number:
    """The mean over the runs. If some of them lack the metric, it says how many have it."""
    values = [value for run in runs if (value := run["metrics"][metric]) is not None]
    cell = mean_and_spread(values, scale)
    return cell.marked(f" (of {len(values)})") if 0 < len(values) < len(runs) else cell


def benchmark_table(log: TableSearchLog) -> TextTable:
    """NARes's Table 6: every metric of the network that each algorithm chose."""
    objective, algorithms = log["settings"]["objective"], runs_by_algorithm(log)
    rows: list[list[str]] = []
    for metric, optimum in log["optima"].items():
        scale = 100 if is_accuracy(metric) else 1
        name = printable(f"{metric} †" if metric == objective else metric)
        cells = [_metric_cell(runs, metric, scale) for runs in algorithms.values()]
        rows.append([name, mean_and_spread([optimum], scale), *cells])
    rows.append(["seeds", MISSING, *(count(len(runs)) for runs in algorithms.values())])
    caption = (
        f"{log['table']}: "
        f"the best network found in up to {log['settings']['queries']} queries by the objective (†). "
        "Mean ± standard deviation over seeds, with accuracies in per cent. Each optimum is the table's best."
    )
    header = ["metric", "optimum", *algorithms]
    return TextTable("benchmark", printable(caption), header, rows, dict.fromkeys(algorithms, MEAN_AND_SD))


class ScoredTrial(NamedTuple):
    trial: Trial
    value: float


def scored_trials(log: LiveSearchLog, status: Literal["finished", "stopped"]) -> list[ScoredTrial]:
    """The trials with this status, each with its value of the objective."""
    return [
        ScoredTrial(trial, trial["value"])
        for trial in log["trials"]
        if trial["status"] == status and trial["value"] is not None
    ]


def trials_table(log: LiveSearchLog) -> TextTable:
    objective, names = log["settings"]["objective"], list(log["settings"]["space"]["choices"])

    def choices(trial: Trial) -> str:
        return " ".join(
            v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for v in trial["vector"]
        )

    rows = [
        [
            count(trial["number"]),
            printable(trial["status"]),
            MISSING if trial["value"] is None else mean_and_spread([trial["value"]]),
            *map(count, (trial["params"], trial["macs"], trial.get("epochs"))),
            printable(choices(trial)),
        ]
        for trial in log["trials"]
    ]
    caption = f"Trials in order, scored on the validation split. A vector lists {', '.join(names)}."
    header = ["trial", "status", printable(f"{objective} %"), "parameters", "MACs", "epochs", "vector"]
    return TextTable("trials", printable(caption), header, rows)
