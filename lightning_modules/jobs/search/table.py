"""`ra search` against a table: one search, or the benchmark of many."""

import hashlib
import shlex
import time
from collections.abc import Mapping
from typing import cast

import joblib

from lightning_modules.jobs.search.config import SearchConfig
from lightning_modules.jobs.search.log import SearchLog, open_log, write_fronts
from lightning_modules.runtime.console import ProgressLine, console, say, show_table
from ra_blocks.core.folders import FORMAT_VERSION, SearchFolder
from ra_blocks.core.text import write_csv, write_json
from ra_blocks.records.search_files import TableSearchLog
from ra_blocks.report.search_tables import benchmark_table
from ra_blocks.search import Table, analyse, benchmark, open_table
from ra_blocks.search.spaces import Vector

_SECONDS_BETWEEN_SAVES = 10


def _write_front(folder: SearchFolder, table: Table, objective: str, told: Mapping[Vector, float]) -> None:
    rows = [
        {
            "id": table.ids[table.row(vector)],
            **dict(zip(table.space.choices, vector, strict=True)),
            **{metric: table.query(vector, metric) for metric in ("params", "macs", objective)},
        }
        for vector in told
    ]
    write_fronts(folder, rows, list(told.values()))


def _run_missing(config: SearchConfig, table: Table, scores: Mapping[Vector, float], log: SearchLog) -> None:
    runs, metrics = log.content["runs"], list(log.content["optima"])
    objective = log.content["settings"]["objective"]
    done, tasks = {(run["algorithm"], run["seed"]) for run in runs}, []
    for name in config.algorithm:
        seeds = [s for s in range(config.seed, config.seed + config.seeds) if (name, s) not in done]
        size = 1 if name in ("bananas", "gp") else 50
        tasks += [(name, seeds[start : start + size]) for start in range(0, len(seeds), size)]
    options = benchmark.share_options(config.algorithm, config.options)
    outcomes = joblib.Parallel(config.workers, return_as="generator")(
        joblib.delayed(benchmark.timed_runs)(
            name, table.space, scores, seeds, queries=config.queries, **options[name]
        )
        for name, seeds in tasks
    )
    line, saved_at = ProgressLine(console), time.monotonic()
    try:
        for count, ((name, seeds), outcome) in enumerate(zip(tasks, outcomes, strict=True), 1):
            for seed, (told, seconds) in zip(seeds, outcome, strict=True):
                run = benchmark.describe_run(table, objective, told, metrics)
                if not runs:
                    _write_front(log.folder, table, objective, told)
                runs.append({"algorithm": name, "seed": seed, "seconds": round(seconds, 4), **run})
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                log.save()
                saved_at = time.monotonic()
            line.update(name, count / len(tasks))
    finally:
        line.close()
        log.save()


def run_table_search(config: SearchConfig, command: str) -> None:
    table = open_table(str(config.table), download=config.download, url=config.url)
    table = table.subspace(**config.within) if config.within else table
    objective, folder = str(config.objective or table.usual_objective), config.folder
    scores = table.scores(objective)
    for name, options in benchmark.share_options(config.algorithm, config.options).items():
        benchmark.create_algorithm(name, table.space, queries=config.queries, seed=0, **options)
    say(f"Table: {table.name}, {len(table):,} networks")
    settings = {
        "kind": "table",
        "objective": objective,
        "table_sha256": hashlib.sha256(repr(scores).encode()).hexdigest(),
        **{key: getattr(config, key) for key in ("queries", "options")},
    }
    optima = benchmark.optima(table, benchmark.headline_metrics(table, objective))
    with open_log(folder, settings, "runs", command=command, table=table.name, optima=optima) as log:
        _run_missing(config, table, scores, log)
        write_json(folder.analyses, {"format_version": FORMAT_VERSION, **analyse(table)})
        best = max(
            (table.vectors[table.row(r["best"]["id"])] for r in log.content["runs"]), key=scores.__getitem__
        )
        table.space.spec(best).save(folder.best)
        summary = benchmark_table(cast(TableSearchLog, log.content))
        write_csv(folder.benchmark, summary.for_csv())
    say()
    show_table(summary.header, summary.rows)
    say(f"\n{summary.caption}")
    say(f"Best: network {table.ids[table.row(best)]}, {list(best)}, in {folder.best}")
    say(f"See the curves and analyses with: {shlex.join(['ra', 'report', str(folder.path)])}")
