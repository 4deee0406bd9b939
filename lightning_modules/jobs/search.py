"""`ra search`: its config, its log, and the search in a table, which needs no Lightning."""

import hashlib
import json
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self, cast

import joblib
import numpy as np
from pydantic import Field

from lightning_modules.jobs.compose import load_config, refuse_misspelt
from lightning_modules.jobs.overrides import Command, folder_name, key_of, without
from lightning_modules.jobs.sections import Positive, Section, Text, Values
from lightning_modules.runtime.console import ProgressLine, console, say, show_table
from lightning_modules.runtime.locks import exclusive
from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import FORMAT_VERSION, SearchFolder
from ra_blocks.core.migrations import with_added_keys
from ra_blocks.core.text import write_csv, write_json
from ra_blocks.records.configs import Role, compare_configs, is_under, keys_with, list_changes
from ra_blocks.records.reading import read_record
from ra_blocks.records.search_files import COSTS, TableSearchLog, read_search_log
from ra_blocks.report.searches import benchmark_table
from ra_blocks.search import Table, analyse, benchmark, open_table
from ra_blocks.search.algorithms import ALGORITHMS
from ra_blocks.search.analysis import pareto_front
from ra_blocks.search.spaces import Vector
from ra_blocks.search.table import is_minimised

_TABLE_KEYS = ("download", "url", "seeds", "workers")
_LIVE_KEYS = ("space", "params", "macs", "prune")
_FREE = [
    f"training.{key}"
    for key in keys_with(Role.NEUTRAL | Role.LOCATION | Role.ADJUSTABLE)
    if key != "trainer.precision"  # Trials in different precisions would not be ranked fairly.
]
_SECONDS_BETWEEN_SAVES = 10


class SearchConfig(Section):
    """`conf/search.yaml` says what each key does. `training` has the overrides that are for the trials."""

    table: Text | None
    download: bool
    url: Text | None
    choices: list[Text] | None
    within: Values
    space: Text
    params: Any
    macs: Any
    prune: bool
    algorithm: list[str]
    options: Values
    objective: Text | None
    queries: Annotated[Positive, Field(le=1_000_000)]
    seed: Annotated[int, Field(strict=True, ge=0)]
    seeds: Annotated[Positive, Field(le=20_000)]
    workers: Positive
    output_dir: str
    training: list[str] = Field(exclude=True)

    @classmethod
    def of(cls, command: Command) -> Self:
        keys = [key for key in cls.model_fields if key != "training"]
        own = [override for override in command.overrides if is_under(key_of(override), keys)]
        training = [override for override in command.overrides if override not in own]
        refuse_misspelt(map(key_of, training), keys, likeness=0.8)
        listed = [re.sub(r"^algorithm=\[?(.*?)]?$", r"algorithm=[\1]", override) for override in own]
        values = load_config("search", listed, command.config_dir)

        is_live = values["table"] is None
        misplaced = (*_TABLE_KEYS, "within", "choices") if is_live else _LIVE_KEYS
        if unused := [o for o in own if is_under(key_of(o), misplaced)] + ([] if is_live else training):
            raise InputError(f"{unused[0]} is for a search {'with' if is_live else 'without'} table=.")
        names = values["algorithm"] if isinstance(values["algorithm"], list) else [values["algorithm"]]
        names = list(ALGORITHMS) if names == ["all"] else names or [""]
        values["algorithm"] = list(dict.fromkeys(check_choice("algorithm", n, ALGORITHMS) for n in names))
        if is_live and len(names) > 1:
            raise InputError("A live search runs one algorithm. Compare several against a table.")
        if values["queries"] is None:
            values["queries"] = 20 if is_live else 500
        growing = (
            ("queries",) if is_live else _TABLE_KEYS
        )  # These extend a search, in the folder that it has.
        folder = values["output_dir"] or f"runs/search,{folder_name(without(command.overrides, *growing))}"
        return cls.parse(values | {"output_dir": str(Path(str(folder)).expanduser()), "training": training})

    @property
    def folder(self) -> SearchFolder:
        return SearchFolder(Path(self.output_dir))


class SearchLog:
    """The settings and what has been run so far. Its file is rewritten whole."""

    def __init__(self, folder: SearchFolder, content: Values) -> None:
        self.folder, self.content = folder, content

    def save(self) -> None:
        write_json(self.folder.log, {"format_version": FORMAT_VERSION, **self.content})


def _read(folder: SearchFolder) -> Values:
    """The log as it was written, which is empty for a new search."""
    if not folder.log.exists():
        return {}
    read_search_log(folder.log)  # It refuses a damaged one.
    return read_record(folder.log)


def training_so_far(folder: SearchFolder) -> Values:
    """The flat training config of the trials that a search has run, if it has run any."""
    content = _read(folder)
    return content["settings"].get("training", {}) if content.get("trials") else {}


@contextmanager
def open_log(folder: SearchFolder, settings: Values, entries: str, **details: Any) -> Iterator[SearchLog]:
    """Hold a search's folder. The list `entries` carries over from a search with the same `settings`."""
    path, settings = folder.log, json.loads(json.dumps(settings))
    if (
        not path.exists()
        and folder.path.is_dir()
        and any(not p.name.startswith(".") for p in folder.path.iterdir())
    ):
        raise InputError(f"{folder.path} holds other files. Choose another output_dir for the search.")
    with exclusive(folder.path):
        earlier = _read(folder)
        before = earlier.get("settings") or {}
        if isinstance(before.get("training"), dict):
            before = before | {"training": with_added_keys(before["training"])}
        changes = compare_configs(before, settings, _FREE)
        if changes and (earlier.get("trials") or earlier.get("runs")):
            raise InputError(
                f"{folder.path} holds a search with another {list_changes(changes, 3)}. "
                "Choose another output_dir."
            )
        log = SearchLog(folder, {"settings": settings, **details, entries: earlier.get(entries) or []})
        log.save()
        yield log


def write_fronts(folder: SearchFolder, networks: Sequence[Values], scores: Sequence[float]) -> None:
    """Write the networks that none beats at their parameters, then at their MACs. Each has both."""
    rows = [
        [cost, *networks[index].values()]
        for cost in ("params", "macs")
        for index in pareto_front([network[cost] for network in networks], scores)
    ]
    write_csv(folder.front, [["front_of", *networks[0]], *rows])


def _has_costs(table: Table) -> bool:
    return all(cost in table.columns and not np.isnan(table.columns[cost]).any() for cost in COSTS)


def _write_front(folder: SearchFolder, table: Table, objective: str, told: Mapping[Vector, float]) -> None:
    told = {vector: score for vector, score in told.items() if table.has(vector, objective)}
    rows = [
        {
            "id": table.ids[table.row(vector)],
            **dict(zip(table.space.choices, vector, strict=True)),
            **{metric: table.query(vector, metric) for metric in ("params", "macs", objective)},
        }
        for vector in told
    ]
    if rows:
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
                if not runs and _has_costs(table):
                    _write_front(log.folder, table, objective, told)
                runs.append({"algorithm": name, "seed": seed, "seconds": round(seconds, 4), **run})
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                log.save()
                saved_at = time.monotonic()
            line.update(name, count / len(tasks))
    finally:
        line.close()
        log.save()


def run_table_search(config: SearchConfig, command: Command) -> None:
    table = open_table(str(config.table), download=config.download, url=config.url, choices=config.choices)
    table = table.subspace(**config.within) if config.within else table
    objective, folder = str(config.objective or table.usual_objective), config.folder
    scores = table.scores(objective)
    for name, options in benchmark.share_options(config.algorithm, config.options).items():
        benchmark.create_algorithm(name, table.space, queries=config.queries, seed=0, **options)
    say(f"Table: {table.name}, {len(table):,} networks that differ in {', '.join(table.space.choices)}")
    say(f"Objective: the {'lowest' if is_minimised(objective) else 'highest'} {objective}")
    settings = {
        "kind": "table",
        "objective": objective,
        "table_sha256": hashlib.sha256(repr(scores).encode()).hexdigest(),
        **{key: getattr(config, key) for key in ("queries", "options")},
    }
    optima = benchmark.optima(table, benchmark.headline_metrics(table, objective))
    with open_log(folder, settings, "runs", command=str(command), table=table.name, optima=optima) as log:
        _run_missing(config, table, scores, log)
        if _has_costs(table):
            write_json(folder.analyses, {"format_version": FORMAT_VERSION, **analyse(table)})
        best = max(
            (table.vectors[table.row(r["best"]["id"])] for r in log.content["runs"]), key=scores.__getitem__
        )
        if table.space.has_specs:
            table.space.spec(best).save(folder.best)
        summary = benchmark_table(cast(TableSearchLog, log.content))
        write_csv(folder.benchmark, summary.for_csv())
    say()
    show_table(summary.header, summary.rows)
    say(f"\n{summary.caption}")
    say(
        f"Best: network {table.ids[table.row(best)]}, {list(best)}"
        + f", in {folder.best}" * table.space.has_specs
    )
    say(f"See the curves and analyses with: {shlex.join(['ra', 'report', str(folder.path)])}")
