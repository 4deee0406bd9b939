"""`ra search` without a table: every query is a training run, scored on the validation split."""

import math
import shlex
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, cast

from lightning_modules.callbacks.history import StopIfBehind, best_by_epoch
from lightning_modules.data.splits import NamedSplit
from lightning_modules.jobs.build import Job, build
from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.config import Score, TrainConfig
from lightning_modules.jobs.defaults import LENGTHS
from lightning_modules.jobs.networks import INHERIT, SpecModel, parse_model, with_spec
from lightning_modules.jobs.overrides import Command, key_of, only, without
from lightning_modules.jobs.scoring import show_splits
from lightning_modules.jobs.search import SearchConfig, SearchLog, open_log, training_so_far, write_fronts
from lightning_modules.jobs.sections import Values
from lightning_modules.jobs.sweep import JobFailed, attempt
from lightning_modules.jobs.train import release_memory, train
from lightning_modules.runtime.console import say, show_table
from ra_blocks import NetworkSpec, Result, cost, evaluate, load_model
from ra_blocks.core.errors import InputError, MissingFileError, ResumableError
from ra_blocks.core.folders import RunFolder, SearchFolder
from ra_blocks.evaluation.result import metric_name
from ra_blocks.evaluation.suites import PGDSuite
from ra_blocks.models.spec import DATA_FIELDS
from ra_blocks.records.configs import Role, flatten, is_under, keys_with
from ra_blocks.records.reading import read_history
from ra_blocks.records.search_files import LiveSearchLog
from ra_blocks.report.searches import trials_table
from ra_blocks.search import Space, edge_space, nares_space, ra_space
from ra_blocks.search.algorithms import create_algorithm
from ra_blocks.search.sources import metrics_of
from ra_blocks.search.spaces import Vector, frozen, read_space
from ra_blocks.search.table import check_objective

_FAILURES_TO_GIVE_UP = 5
_TRIALS_BEFORE_STOPPING = 3


def run_live_search(config: SearchConfig, command: Command) -> None:
    if taken := only(config.training, "eval.split", "ablation", "variant", "init_from", "cluster"):
        raise InputError(
            f"{taken[0]} does not go with a search, which trains its own networks and scores on val."
        )
    folder, config_dir = config.folder, command.config_dir
    typed, begun = [*config.training, f"seed={config.seed}", "eval.split=val"], training_so_far(folder)
    recipe = load_config("train", typed, config_dir)["recipe"] or {}
    lengths = LENGTHS if only(config.training, *LENGTHS) else ()
    cheaper = without(recipe.get("in_searches") or (), *map(key_of, config.training), *lengths)
    training = _train_config([*cheaper, *typed], config_dir, folder)
    chosen = []
    if training.trainer.precision == "auto":  # Chosen once, for all trials.
        precision = training.trainer.precision_on(training.trainer.place(), begun.get("trainer.precision"))
        chosen, training = [f"trainer.precision={precision}"], training.with_trainer(precision=precision)
    objective = _objective(config.objective, training.eval.main)

    job = build(training)  # What is wrong here would fail every trial.
    if job.placement.rank is not None:
        raise InputError(
            "Start `ra search` once, without torchrun or srun. trainer.devices=N starts the rest."
        )
    base = training.network_spec(job.data.val_split.image_shape, len(job.data.classes))
    space = _space(config, with_spec(training.model), base, is_new=not begun)
    fixed = [o for o in config.training if key_of(o) in (f"model.{entry}" for entry in space.choices)]
    if fixed and not begun:
        raise InputError(
            f"{fixed[0]} would be ignored, since space={config.space} varies that. "
            "Leave it out, or give space= a YAML file that does not list it among its choices."
        )
    settings = _settings(config, job, space, objective, begun)
    show_splits(
        {name: job.data.splits[name] for name in ("train", "val")}, len(job.data.classes), job.data.notes
    )
    overrides = _without_model([*cheaper, *typed, *chosen], config_dir)
    with open_log(folder, settings, "trials", command=str(command), queries=config.queries) as log:
        job.run_data.save_files(folder.files)
        trials = Trials(log, space, overrides, config_dir, job.method.monitor, _epochs(job))
        _review_trials(log, job)
        del job
        _search(config, trials)

    summary = trials_table(cast(LiveSearchLog, log.content))
    say()
    show_table(summary.header, summary.rows)
    if not folder.best.exists():
        raise InputError(f"No trial has an accuracy that can be trusted. `ra report {folder.path}` says why.")
    say(f"\n{summary.caption}\nWrote {folder.best} and {folder.front}")
    kept = [override for override in without(overrides, "eval.split") if override not in (*cheaper, *chosen)]
    say(f"Train and test the best with: {Command('train', [*kept, f'model.path={folder.best}'], config_dir)}")
    say(f"See the search with: {shlex.join(['ra', 'report', str(folder.path)])}")


def _train_config(overrides: Sequence[str], config_dir: str | None, search: SearchFolder) -> TrainConfig:
    values = load_config("train", overrides, config_dir)
    if not only(overrides, "output_dir"):  # It stands for all trials, and is only built.
        values["output_dir"] = str(search.path)
    return TrainConfig.of(values, Command("train", overrides, config_dir), search.path)


def _settings(config: SearchConfig, job: Job, space: Space, objective: str, begun: Values) -> Values:
    """What must stay the same for the search to go on. `begun` is the training of its earlier trials."""
    free = (*keys_with(Role.NEUTRAL | Role.LOCATION), "found.data.test")
    training = {key: value for key, value in flatten(job.record).items() if not is_under(key, free)}
    if job.run_data.lacks_files:
        training |= {key: begun[key] for key in ("found.data.train", "found.data.val") if key in begun}
    first = create_algorithm(config.algorithm[0], space, queries=1, seed=0, **config.options).ask()
    return {
        "kind": "live",
        "objective": objective,
        "space": {"choices": space.choices, "example": first and space.spec(first).to_dict()},
        "training": training,
        **{key: getattr(config, key) for key in ("algorithm", "options", "seed", "params", "macs", "prune")},
    }


def _epochs(job: Job) -> int:
    steps, epochs = job.config.trainer.max_steps, job.config.trainer.epochs
    return (
        min(epochs, math.ceil(steps * job.data.batch_size / len(job.data.train_split)))
        if steps > 0
        else epochs
    )


def _space(config: SearchConfig, model: SpecModel, base: NetworkSpec, is_new: bool) -> Space:
    """Fields set under `model.` hold for every network, unless the space varies them."""
    if model.has_budget or model.retrofit:
        raise InputError(
            "A search's space decides its networks. In place of model.params, model.macs or model.retrofit, "
            "limit it with params= or macs=."
        )
    budget = {key: getattr(config, key) for key in ("params", "macs")}
    fields = {field: getattr(base, field) for field in (*DATA_FIELDS, *model.own_fields())}
    if config.space in ("ra", "edge"):
        return (ra_space if config.space == "ra" else edge_space)(base, **budget)
    if config.space == "nares":
        if fields.keys() & {"depths", "widths"} or model.base_width != 16:
            raise InputError("space=nares sets the depths and widths. For others, declare a space in YAML.")
        return nares_space(**budget, **fields)
    if not Path(str(config.space)).expanduser().exists():
        raise MissingFileError(
            f"space={config.space} is neither ra, edge, nares nor a YAML file that exists."
        )
    return read_space(str(config.space), base, config.params, config.macs, fields, is_new)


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


@dataclass(frozen=True)
class Trials:
    """Runs the next trial of `log`. `monitor` and `epochs` are those of each trial's training."""

    log: SearchLog
    space: Space
    overrides: list[str]
    config_dir: str | None
    monitor: str
    epochs: int

    def _floors(self) -> dict[int, float]:
        """The median rule: after a third of the epochs, a trial must match the median of the earlier ones."""
        reached = defaultdict(list)
        for trial in self.log.content["trials"]:
            path = RunFolder(self.log.folder.path / trial["folder"]).metrics
            if trial["status"] == "finished" and path.is_file():
                for epoch, best in best_by_epoch(read_history(path), self.monitor).items():
                    reached[epoch].append(best)
        return {
            epoch: statistics.median(values)
            for epoch, values in reached.items()
            if len(values) >= _TRIALS_BEFORE_STOPPING and self.epochs / 3 <= epoch + 1 < self.epochs
        }

    def _train(self, spec: NetworkSpec, run: RunFolder) -> Result:
        spec.save(run.spec)
        overrides = [*self.overrides, f"model.path={run.spec}", f"output_dir={run.path}"]
        floors = self._floors() if self.log.content["settings"]["prune"] else None
        config = _train_config(overrides, self.config_dir, self.log.folder)
        return train(config, [StopIfBehind(floors)] if floors else [], brief=True)

    def _holds_another(self, folder: str, spec: NetworkSpec) -> bool:
        begun = RunFolder(self.log.folder.path / folder).spec
        return begun.exists() and NetworkSpec.load(begun) != spec

    def run(self, vector: Vector) -> Values:
        number, spec = len(self.log.content["trials"]) + 1, self.space.spec(vector)
        size, folder = cost(spec), f"{SearchFolder.trials}/{number:03}"
        # On another machine, rounding can lead a predictor to another network than the one that was cut off.
        while self._holds_another(folder, spec):
            folder += "b"
        trial = {
            "number": number,
            "folder": folder,
            "vector": vector,
            "params": size.params,
            "macs": size.macs,
        }
        say(
            f"\nTrial {number}: depths {list(spec.depths)}, widths {list(spec.widths)}, "
            f"{size.params:,} parameters"
        )
        run = RunFolder(self.log.folder.path / folder)
        try:
            result = attempt(f"trial {number}", lambda: self._train(spec, run), _ends_the_search)
        except JobFailed as failure:
            return trial | {"status": "failed", "value": None, "error": failure.args[1]}
        release_memory()
        objective, training = self.log.content["settings"]["objective"], result.context["training"]
        value, status = metrics_of(result)[objective], _status(result, objective)
        say(f"Trial {number} {status} with {objective} {value:.2%}")
        return trial | {
            "status": status,
            "value": value,
            "epochs": training["epochs"],
            "training_seconds": training.get("training_seconds"),
        }


def _status(result: Result, objective: str) -> str:
    if result.context["training"]["stopped_early"]:
        return "stopped"
    return "suspect" if result.is_suspect and objective != "val_clean" else "finished"


def _review_trials(log: SearchLog, job: Job) -> None:
    """Make the trials of earlier releases comparable with new ones.

    Those that a weaker `fast` scored are scored again, and the result joins their `evaluations`.
    """
    trials, objective = log.content["trials"], log.content["settings"]["objective"]
    runs = ((t, RunFolder(log.folder.path / t["folder"])) for t in trials if "training_seconds" not in t)
    earlier = [(trial, run, Result.load(run.result)) for trial, run in runs if run.result.is_file()]
    is_weak = sum(bool(result.outdated) for _, _, result in earlier) == len(trials)
    if is_weak and len(trials) >= log.content["queries"]:
        return  # They were all scored alike, and no new one will join them.
    for trial, run, result in earlier:
        is_weaker = result.outdated and objective == "val_fast"
        if is_weaker and not run.best.is_file():
            trial["status"] = "outdated"
            continue
        if is_weaker:
            result = _scored_again(run, result, job)
            trial["value"] = result.robust_accuracy
        trial["status"] = _status(result, objective)
    log.save()


def _scored_again(run: RunFolder, earlier: Result, job: Job) -> Result:
    if not (file := run.evaluations / "fast-val.json").is_file():
        say(f"Scoring {run.path} with today's fast, as new trials are.")
        images, scoring = job.data.splits["val"], job.config.eval
        result = evaluate(
            load_model(run.path).to(job.placement.device),
            NamedSplit.of(images, job.data.classes),
            images.labels,
            eps=scoring.main.eps,
            norm=scoring.main.norm,
            samples=earlier.samples,
            seed=job.config.seed,
            batch_size=scoring.batch_size,
            **scoring.main.options,
        )
        replace(result, context=earlier.context).save(file)
    return Result.load(file)


def _ends_the_search(error: Exception) -> bool:
    """A full disk or a cut file is no fault of the network, whose trial goes on next time."""
    return isinstance(error, OSError | ResumableError) and not isinstance(error, ChildProcessError)


def _search(config: SearchConfig, runner: Trials) -> None:
    log, trials = runner.log, runner.log.content["trials"]
    known = {frozen(trial["vector"]): trial for trial in trials}
    if known:
        say(f"Going on after {len(known)} trial(s).")
    # Built as it was at first, so that a search that is extended asks the same first questions.
    first = {"queries": trials[0]["of"] if trials else config.queries, "seed": config.seed}
    algorithm = create_algorithm(config.algorithm[0], runner.space, **first | config.options)
    algorithm.queries = config.queries
    _write_outcome(log, runner.space)
    trained = {runner.space.spec(v): trial for v, trial in reversed(known.items()) if v in runner.space}
    while len(trials) < config.queries and (vector := algorithm.ask()) is not None:
        if vector not in known and (twin := trained.get(runner.space.spec(vector))):
            algorithm.queries += 1  # Rounded widths can make two designs one network, which is trained once.
            algorithm.tell(vector, _worth(twin))
            continue
        if vector not in known:  # Otherwise the log answers, which brings the algorithm back to where it was.
            # Another release or machine may have asked for other networks than this one does.
            algorithm.values |= {v: _worth(trial) for v, trial in known.items() if v not in algorithm.values}
            trials.append(runner.run(vector) | {"of": config.queries})
            known[vector] = trained[runner.space.spec(vector)] = trials[-1]
            log.save()
            _write_outcome(log, runner.space)
            if len(known) == _FAILURES_TO_GIVE_UP and _all_failed(trials):
                break
        algorithm.tell(vector, _worth(known[vector]))
    if _all_failed(trials):
        _give_up(log)


def _worth(trial: Values) -> float:
    return -math.inf if trial["status"] in ("suspect", "failed") else trial["value"]


def _all_failed(trials: Sequence[Values]) -> bool:
    return {trial["status"] for trial in trials} == {"failed"}


def _write_outcome(log: SearchLog, space: Space) -> None:
    """Only finished trials can be the best or on the front. The others' values are not comparable."""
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
