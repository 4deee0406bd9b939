"""`ra search` without a table: every query is a training run, scored on the validation split."""

import math
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, cast

from lightning_modules.jobs.config import load_config
from lightning_modules.jobs.config.ablations import with_spec
from lightning_modules.jobs.config.model import INHERIT, SpecModel, parse_model
from lightning_modules.jobs.config.overrides import command_line, key_of, only, without
from lightning_modules.jobs.config.scoring import Score
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.search.config import SearchConfig
from lightning_modules.jobs.search.log import SearchLog, open_log, training_so_far, write_fronts
from lightning_modules.jobs.search.trials import Trials
from lightning_modules.jobs.summary import show_splits
from lightning_modules.jobs.train.training import Job, Training
from lightning_modules.runtime.console import console, say, show_table
from ra_blocks import NetworkSpec
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.result import metric_name
from ra_blocks.evaluation.suites import PGDSuite
from ra_blocks.models.spec import DATA_FIELDS
from ra_blocks.records.keys import Role, flatten, is_under, keys_with
from ra_blocks.records.search_files import LiveSearchLog
from ra_blocks.report.search_tables import trials_table
from ra_blocks.search import Space, load_space, nares_space, ra_space
from ra_blocks.search.algorithms import create_algorithm
from ra_blocks.search.spaces import frozen
from ra_blocks.search.table import check_objective

_FAILURES_TO_GIVE_UP = 5


def _space(config: SearchConfig, model: SpecModel, base: NetworkSpec) -> Space:
    """Fields set under `model.` hold for every network, unless the space varies them."""
    if model.has_budget or model.retrofit:
        raise InputError(
            "A search's space decides its networks. In place of model.params, model.macs or model.retrofit, "
            "limit it with params= or macs=."
        )
    budget = {key: getattr(config, key) for key in ("params", "macs")}
    fields = {field: getattr(base, field) for field in (*DATA_FIELDS, *model.own_fields())}
    if config.space == "ra":
        return ra_space(base, **budget)
    if config.space == "nares":
        if fields.keys() & {"depths", "widths"} or model.base_width != 16:
            raise InputError("space=nares sets the depths and widths. For others, declare a space in YAML.")
        return nares_space(**budget, **fields)
    if not Path(str(config.space)).expanduser().exists():
        raise MissingFileError(f"space={config.space} is neither ra, nares nor a YAML file that exists.")
    return load_space(str(config.space), base=base, **budget, **fields)


def _without_model(overrides: Sequence[str], config_dir: str | None) -> list[str]:
    """The overrides under which a spec file decides the whole network, whatever an experiment sets."""
    kept = [o for o in overrides if not is_under(key_of(o), ["model"]) or key_of(o).startswith("model.drop_")]
    left = load_config("train", [*kept, "model=spec"], config_dir)["model"]
    return [
        *kept,
        "model=spec",
        *(f"model.{field}={INHERIT}" for field in with_spec(parse_model(left)).fields),
    ]


def _objective(chosen: str | None, score: Score) -> str:
    suite = score.build()
    attacks = [suite.name] if isinstance(suite, PGDSuite) else [score.suite, "pgd-20"]
    names = [f"val_{metric_name(name)}" for name in (*attacks, "clean")]
    check_objective(chosen or names[0], names)
    return chosen or names[0]


def _write_outcome(log: SearchLog, space: Space) -> None:
    """Stopped trials are scored on fewer epochs, so they are never the best or on the front."""
    finished = [trial for trial in log.content["trials"] if trial["status"] == "finished"]
    if not finished:
        return
    space.spec(max(finished, key=lambda trial: trial["value"])["vector"]).save(log.folder.best)
    rows = [
        {
            "trial": trial["number"],
            **{cost: trial[cost] for cost in ("params", "macs")},
            log.content["settings"]["objective"]: trial["value"],
            "spec": f"{trial['folder']}/{RunFolder.spec}",
        }
        for trial in finished
    ]
    write_fronts(log.folder, rows, [trial["value"] for trial in finished])


def _give_up(log: SearchLog) -> NoReturn:
    count, last = len(log.content["trials"]), log.content["trials"][-1]["error"]
    if (trials := log.folder.trials).exists():  # Their checkpoints would refuse a mended config.
        trials.rename(tempfile.mkdtemp(prefix="failed-", dir=log.folder.path))
    log.content["trials"] = []
    log.save()
    raise InputError(f"The first {count} trial(s) all failed, the last with: {last} Fix that, and run again.")


def _search(config: SearchConfig, runner: Trials) -> None:
    log, trials = runner.log, runner.log.content["trials"]
    known = {frozen(trial["vector"]): trial["value"] for trial in trials}
    if known:
        say(f"Going on after {len(known)} trial(s).")
    # Built as it was at first, so that a search that is extended asks the same first questions.
    first = {"queries": trials[0]["of"] if trials else config.queries, "seed": config.seed}
    algorithm = create_algorithm(config.algorithm[0], runner.space, **first | config.options)
    algorithm.queries = config.queries
    _write_outcome(log, runner.space)
    while len(trials) < config.queries and (vector := algorithm.ask()) is not None:
        if vector not in known:  # Otherwise the log answers, which brings the algorithm back to where it was.
            trials.append(runner.run(vector) | {"of": config.queries})
            known[vector] = trials[-1]["value"]
            log.save()
            _write_outcome(log, runner.space)
            if len(known) == _FAILURES_TO_GIVE_UP and set(known.values()) == {None}:
                break
        algorithm.tell(vector, known[vector])
    if set(known.values()) == {None}:
        _give_up(log)


def run_live_search(
    config: SearchConfig, overrides: Sequence[str], config_dir: str | None, command: str
) -> None:
    if taken := only(overrides, "eval.split", "ablation", "variant", "init_from", "cluster"):
        raise InputError(
            f"{taken[0]} does not go with a search, which trains its own networks and scores on val."
        )
    folder = config.folder
    shared = [*overrides, f"seed={config.seed}", "eval.split=val"]
    recipe = load_config("train", shared, config_dir)["recipe"] or {}
    own = without(recipe.get("in_searches") or (), *map(key_of, overrides))
    shared = [*own, *shared]
    trainer = TrainConfig.parse(load_config("train", shared, config_dir)).trainer
    begun = training_so_far(folder)
    if trainer.precision == "auto":  # Chosen once, for all trials.
        precision = trainer.precision_on(trainer.place(), begun.get("trainer.precision"))
        own.append(f"trainer.precision={precision}")
        shared.append(own[-1])
    training = TrainConfig.parse(load_config("train", shared, config_dir))
    objective = _objective(config.objective, training.eval.main)
    # What is wrong here would fail every trial.
    parts = Training(Job(training, RunFolder(folder.path), files=folder.files))
    if parts.placement.rank is not None:
        raise InputError(
            "Start `ra search` once, without torchrun or srun. trainer.devices=N starts the rest."
        )
    space = _space(
        config,
        with_spec(training.model),
        training.network_spec(parts.data.val_split.image_shape, len(parts.data.classes)),
    )
    first = create_algorithm(config.algorithm[0], space, queries=1, seed=0, **config.options).ask()
    show_splits(
        {name: parts.data.splits[name] for name in ("train", "val")},
        len(parts.data.classes),
        parts.data.notes,
    )

    free = (*keys_with(Role.NEUTRAL | Role.LOCATION), "found.data.test")
    recorded = {key: value for key, value in flatten(parts.record).items() if not is_under(key, free)}
    if parts.run_data.lacks_files:
        recorded |= {key: begun[key] for key in ("found.data.train", "found.data.val") if key in begun}
    settings = {
        "kind": "live",
        "objective": objective,
        "space": {"choices": space.choices, "example": first and space.spec(first).to_dict()},
        "training": recorded,
        **{key: getattr(config, key) for key in ("algorithm", "options", "seed", "params", "macs", "prune")},
    }
    kept = _without_model(shared, config_dir)
    steps, epochs = training.trainer.max_steps, training.trainer.max_epochs
    if steps > 0:
        epochs = min(epochs, math.ceil(steps * parts.data.batch_size / len(parts.data.train_split)))
    monitor = parts.method.monitor
    with open_log(folder, settings, "trials", command=command, queries=config.queries) as log:
        parts.run_data.save_files(folder.files)
        del parts
        _search(config, Trials(log, space, kept, config_dir, monitor, epochs))
    summary = trials_table(cast(LiveSearchLog, log.content))
    console.print()
    show_table(summary.header, summary.rows)
    winner = [*(o for o in without(kept, "eval.split") if o not in own), f"model.path={folder.best}"]
    say(f"\n{summary.caption}\nWrote {folder.best} and {folder.front}")
    say(f"Train and test the best with: {command_line('train', winner, config_dir)}")
    say(f"See the search with: {shlex.join(['ra', 'report', str(folder.path)])}")
