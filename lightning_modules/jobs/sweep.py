"""Several jobs from one command, of which each fails alone. For `ra train -m`, Hydra's launchers run them."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_modules.jobs import compose
from lightning_modules.jobs.config import LoggerConfig, TrainConfig
from lightning_modules.jobs.overrides import (
    Command,
    combinations,
    first_job,
    folder_name,
    for_hydra,
    only,
    parse_overrides,
    quoted,
    refuse_huge_grid,
    without,
)
from lightning_modules.jobs.run_folder import check_writable, mark_failed
from lightning_modules.jobs.sections import Values
from lightning_modules.jobs.tracking import tracking
from lightning_modules.jobs.train import release_memory, train
from lightning_modules.runtime.console import is_first_process, report_error, say, set_up_output
from lightning_modules.runtime.locks import free_slots
from lightning_modules.runtime.processes import leave_at_once, tied_to_peers
from lightning_modules.runtime.signals import requeueing_once_saved
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import FORMAT_VERSION, RunFolder, SweepFolder
from ra_blocks.core.text import write_json
from ra_blocks.records.reading import find_records, read_config

T = TypeVar("T")

_MAXIMISE = "hydra.sweeper.direction=maximize"


class JobFailed(Exception):
    """A failure that has been reported already. Its arguments are the job's name and the error's message."""


def attempt(name: str, job: Callable[[], T], ends_all: Callable[[Exception], bool] = lambda _: False) -> T:
    """Run one job of many. Unless its error `ends_all`, report that, and raise `JobFailed` in its place."""
    try:
        return job()
    except Exception as error:
        if ends_all(error):
            raise
        report_error(error, f"error in {name}")
        message = str(error)
    # Out here, the error no longer holds the failed step's tensors, which the next job may need room for.
    release_memory()
    raise JobFailed(name, message)


@dataclasses.dataclass(frozen=True)
class Plan:
    """`fixed` has the keys that all jobs share. `jobs` is empty under a sweeper that is no grid."""

    folder: Path
    overrides: list[str]
    fixed: set[str]
    jobs: dict[str, list[str]]


def plan_sweep(command: Command) -> Plan:
    """Planning writes nothing."""
    config_dir = command.config_dir
    overrides = for_hydra(
        compose.expand_ablation(command.overrides, config_dir, multirun=True), multirun=True
    )
    parsed, has_glob = parse_overrides(overrides), "glob(" in str(overrides)
    importing = [override for override in only(overrides, "imports", "experiment") if "glob(" not in override]
    for job in filter(None, combinations(importing)):
        compose.import_parts("train", job, config_dir)
    last = {override.key_or_group: override for override in parsed}  # Of a repeated key, it decides.
    fixed = {key for key, override in last.items() if not override.is_sweep_override()}

    given = last["output_dir"].value() if "output_dir" in last else None
    if given is None and "experiment" in last and not has_glob:
        given = _experiments_folder(first_job(overrides), config_dir)
    folder = Path(
        f"runs/sweep,{folder_name(command.overrides)}" if given is None else str(given)
    ).expanduser()
    check_writable(folder)
    if RunFolder(folder).config.exists():
        raise InputError(f"{folder} holds a single run. Choose another output_dir for the sweep.")

    sweeper = compose.sweeper_config(overrides, config_dir)
    if "direction" in sweeper and "hydra.sweeper.direction" not in fixed:
        overrides.append(_MAXIMISE)  # Jobs return an accuracy, and Optuna minimises.
    is_grid = sweeper._target_.endswith("BasicSweeper")
    if is_grid and (interval := next((o for o in parsed if o.is_interval_sweep()), None)):
        raise InputError(
            f"{interval.input_line} needs a sweeper that draws values. Add hydra/sweeper=optuna."
        )
    in_config = [f"{key}={values}" for key, values in (sweeper.get("params") or {}).items()]
    if is_grid:
        refuse_huge_grid([*in_config, *overrides])
    jobs = combinations([*in_config, *overrides]) if is_grid and not has_glob else []
    return Plan(folder, overrides, fixed, {_job_name(folder, job, fixed): job for job in jobs})


def _experiments_folder(job: Sequence[str], config_dir: str | None) -> str | None:
    """The experiment's `output_dir`. If possible, the job's other overrides have no part in it."""
    try:
        values = compose.load_config("train", only(job, "experiment"), config_dir)
    except InputError:
        values = compose.load_config("train", job, config_dir)
    return values["output_dir"] or None


def _job_name(sweep: Path, overrides: Sequence[str], fixed: set[str]) -> str:
    """Whatever is swept is in the name, even if it decides nothing, or two jobs would share a folder.

    A job keeps the folder that it had before the sweep was given more seeds.
    """
    name, unseeded = (
        folder_name(without(overrides, *left_out), "job", ["output_dir", "hydra", "cluster"])
        for left_out in (fixed, fixed | {"seed"})
    )
    if not (sweep / name).exists():
        with suppress(InputError):
            if f"seed={read_config(RunFolder(sweep / unseeded).config).get('seed')}" in overrides:
                return unseeded
    return name


def run_sweep(command: Command) -> Path:
    """Returns the sweep's folder."""
    plan = plan_sweep(command)
    sweep, fixed, config_dir = plan.folder, plan.fixed, command.config_dir
    # The jobs are listed so that a report can name those that never started.
    listing = {"format_version": FORMAT_VERSION, "command": str(command), "jobs": list(plan.jobs)}
    write_json(SweepFolder(sweep).jobs, listing)

    failures: set[str] = set()  # A job whose folder holds another run leaves no mark there.

    def task(composed: DictConfig) -> float | None:
        with requeueing_once_saved(), tied_to_peers():  # Under submitit, the processes begin here.
            set_up_output()
            name = _job_name(sweep, list(HydraConfig.get().overrides.task), fixed)
            say(f"\n== {name}")
            try:
                return attempt(name, lambda: _train_job(composed, RunFolder(sweep / name), config_dir))
            except JobFailed:
                failures.add(name)
                raise

    overrides = [*plan.overrides, *compose.search_path(config_dir), f"hydra.sweep.dir={quoted(str(sweep))}"]
    try:
        _multirun(task, overrides)
    except JobFailed as first:
        marked = (path.parent.name for path in sweep.glob(f"*/{RunFolder.failure}"))  # By other processes.
        failed = sorted({*failures, *marked, first.args[0]})
        outcome = f"The other jobs of {sweep} ran" if plan.jobs else f"The sweep {sweep} has ended"
        raise InputError(f"{outcome}, and these failed: {'; '.join(failed)}") from None
    if _MAXIMISE in plan.overrides:
        _name_the_best(sweep)
    say(f"\nSweep: {sweep}\nCompare its runs with: {shlex.join(['ra', 'report', str(sweep)])}")
    return sweep


def _multirun(task: Callable[[DictConfig], object], overrides: Sequence[str]) -> None:
    """Hydra offers its sweepers and launchers only through `hydra.main`, which reads the command line."""
    arguments, sys.argv = sys.argv, [sys.argv[0], "--multirun", *overrides]
    usual = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand errors to us, where Hydra would print a traceback.
    try:
        with compose.clear_errors("train", overrides), compose.apart_from_callers_hydra():
            hydra.main(f"pkg://{compose.CONF}", "train", version_base="1.3")(task)()
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = arguments, usual


def _train_job(composed: DictConfig, run: RunFolder, config_dir: str | None) -> float | None:
    """Returns the validation score of the best epoch, for a sweeper to maximise. Never a test score."""
    state, sweep = HydraConfig.get(), run.path.parent
    overrides = list(state.overrides.task)
    command = Command("train", [*without(overrides, "output_dir"), f"output_dir={run.path}"], config_dir)
    values: Values = {}
    try:
        with compose.clear_errors("train", overrides):
            values = compose.resolved(composed, overrides) | {"output_dir": str(run.path)}
        config = TrainConfig.of(values, command, sweep)
        placement, side_by_side = config.trainer.place(), "joblib" in state.launcher._target_.lower()
        with ExitStack() as held:
            if side_by_side and placement.accelerator == "cuda" and isinstance(placement.devices, int):
                gpus = held.enter_context(free_slots(sweep, torch.cuda.device_count(), placement.devices))
                config = config.with_trainer(devices=gpus)
            return train(config).validation_accuracy
    except Exception as error:
        if run.config.exists() and dist.is_initialized():  # The other ranks may still be inside this job.
            report_error(error, f"error in {run.path.name}")
            leave_at_once()
        if not run.config.exists() and is_first_process():  # It was refused before it could mark itself.
            mark_failed(run, error)
            with suppress(Exception), tracking(LoggerConfig.parse(values["logger"]), values, run, sweep):
                raise
        raise


def _name_the_best(sweep: Path) -> None:
    """For a sweeper that searches. Its own report goes to a log that `ra` does not show."""
    runs = sorted(find_records([sweep]).runs, key=lambda run: RunFolder(run.folder).result.stat().st_mtime_ns)
    scores = {run.folder: score for run in runs if (score := run.result.validation_accuracy) is not None}
    if scores:
        best = max(scores, key=scores.__getitem__)  # Of equals the earliest, as the sweeper takes it.
        say(f"\nBest of {len(scores)} trials, with {scores[best]:.2%} on validation: {best}")
