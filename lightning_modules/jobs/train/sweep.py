"""A Hydra multirun in which each job has its own folder and fails alone."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_modules.jobs.config import Values, composing, load_config
from lightning_modules.jobs.config.ablations import expand
from lightning_modules.jobs.config.logger import LoggerConfig
from lightning_modules.jobs.config.naming import folder_name
from lightning_modules.jobs.config.overrides import command_line, only, quote_paths, quoted, without
from lightning_modules.jobs.config.own_folder import search_path
from lightning_modules.jobs.config.recipes import recipe_warnings
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.folder import check_writable, mark_failed
from lightning_modules.jobs.train.job import release_memory, run_job
from lightning_modules.jobs.train.tracking import tracking
from lightning_modules.jobs.train.training import Job
from lightning_modules.runtime.console import is_first_process, report_error, say, set_up_output, warn
from lightning_modules.runtime.locks import free_slots
from lightning_modules.runtime.processes import leave_at_once, tied_to_peers
from lightning_modules.runtime.signals import requeueing_once_saved
from ra_blocks import Result
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import FORMAT_VERSION, RunFolder, SweepFolder
from ra_blocks.core.text import write_json
from ra_blocks.records.reading import find_records, read_config


class JobFailed(Exception):
    """Tells Hydra's launcher of a failure that has been reported already."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """`fixed` has the keys that all jobs share. `jobs` is empty under a sweeper that is no grid."""

    folder: Path
    overrides: list[str]
    fixed: set[str]
    jobs: dict[str, list[str]]


def _job_name(sweep: Path, overrides: Sequence[str], fixed: set[str]) -> str:
    """Whatever is swept is in the name, even if it decides nothing, or two jobs would share a folder.

    A job keeps the folder that it had before the sweep was given more seeds.
    """
    name, unseeded = (
        folder_name(without(overrides, *left), "job", ["output_dir", "hydra", "cluster"])
        for left in (fixed, fixed | {"seed"})
    )
    with suppress(InputError):
        if (
            not (sweep / name).exists()
            and f"seed={read_config(RunFolder(sweep / unseeded).config).get('seed')}" in overrides
        ):
            return unseeded
    return name


def _experiments_folder(job: Sequence[str], config_dir: str | None) -> str | None:
    """The experiment's `output_dir`. If possible, the job's other overrides have no part in it."""
    try:
        config = load_config("train", only(job, "experiment"), config_dir)
    except InputError:
        config = load_config("train", job, config_dir)
    return config["output_dir"]


def plan_sweep(typed: Sequence[str], config_dir: str | None) -> Plan:
    overrides = quote_paths(expand(typed, config_dir, multirun=True), multirun=True)
    parsed = composing.parse_overrides(overrides)
    deciding = [o for o in only(overrides, "imports", "experiment") if "glob(" not in o]
    for job in composing.combinations(deciding) or [[]]:
        composing.import_parts("train", job, config_dir)
    last = {override.key_or_group: override for override in parsed}  # Of a repeated key, it decides.
    fixed = {key for key, override in last.items() if not override.is_sweep_override()}
    given = [str(o.value()) for o in parsed if o.key_or_group == "output_dir" and o.value() is not None]
    if not given and "glob(" not in str(overrides) and only(overrides, "experiment"):
        given = list(filter(None, [_experiments_folder(composing.first_job(overrides), config_dir)]))
    folder = Path(given[-1] if given else f"runs/sweep,{folder_name(typed)}").expanduser()
    check_writable(folder)
    if RunFolder(folder).config.exists():
        raise InputError(f"{folder} holds a single run. Choose another output_dir for the sweep.")
    sweeper = composing.sweeper_config(overrides, config_dir)
    if "direction" in sweeper and "hydra.sweeper.direction" not in fixed:
        overrides.append("hydra.sweeper.direction=maximize")  # Jobs return an accuracy, and Optuna minimises.
    is_basic = sweeper._target_.endswith("BasicSweeper")
    if is_basic and (interval := next((o for o in parsed if o.is_interval_sweep()), None)):
        raise InputError(
            f"{interval.input_line} needs a sweeper that draws values. Add hydra/sweeper=optuna."
        )
    is_listed = is_basic and "glob(" not in str(overrides)
    jobs = (
        composing.combinations([*(f"{k}={v}" for k, v in (sweeper.params or {}).items()), *overrides])
        if is_listed
        else []
    )
    return Plan(folder, overrides, fixed, {_job_name(folder, job, fixed): job for job in jobs})


def _run_one(composed: DictConfig, sweep: Path, fixed: set[str], config_dir: str | None) -> float | None:
    """Returns the validation score of the best epoch, for a sweeper to maximise. Never a test score."""
    state = HydraConfig.get()
    overrides = list(state.overrides.task)
    folder = RunFolder(sweep / _job_name(sweep, overrides, fixed))
    typed = without(overrides, "output_dir")
    set_up_output()
    say(f"\n== {folder.path.name}")
    values: Values = {}
    try:
        with composing.clear_errors("train", overrides):
            values = composing.resolved(composed, overrides) | {"output_dir": str(folder.path)}
        command = command_line("train", [*typed, f"output_dir={folder.path}"], config_dir)
        job = Job(TrainConfig.parse(values), folder, command, sweep)
        placement = job.config.trainer.place()
        side_by_side = "joblib" in state.launcher._target_.lower()
        if side_by_side and placement.accelerator == "cuda" and isinstance(placement.devices, int):
            with free_slots(sweep, torch.cuda.device_count(), placement.devices) as gpus:
                run_job(dataclasses.replace(job, gpus=gpus))
        else:
            run_job(job)
    except Exception as error:
        if not folder.config.exists() and is_first_process():  # It was refused before it could mark itself.
            mark_failed(folder, error)
            with suppress(Exception), tracking(LoggerConfig.parse(values["logger"]), values, folder, sweep):
                raise
        report_error(error, f"error in {folder.path.name}")
        if dist.is_initialized() and folder.config.exists():
            leave_at_once()  # The other ranks may still be inside this job.
    else:
        return None if placement.rank else Result.load(folder.result).validation_accuracy
    # Out here, the error no longer holds the failed step's tensors, which the next job may need room for.
    release_memory()
    raise JobFailed(folder.path.name)


def _name_the_best(sweep: Path) -> None:
    """For a sweeper that searches. Its own report goes to a log that `ra` does not show."""
    runs = sorted(find_records([sweep]).runs, key=lambda run: RunFolder(run.folder).result.stat().st_mtime_ns)
    scores = {run.folder: score for run in runs if (score := run.result.validation_accuracy) is not None}
    if scores:
        best = max(scores, key=scores.__getitem__)  # Of equals the earliest, as the sweeper takes it.
        say(f"\nBest of {len(scores)} trials, with {scores[best]:.2%} on validation: {best}")


def run_sweep(typed: Sequence[str], config_dir: str | None) -> Path:
    """Returns the sweep's folder."""
    plan = plan_sweep(typed, config_dir)
    sweep, fixed = plan.folder, plan.fixed
    # The jobs are listed so that a report can name those that never started.
    listing = {"command": command_line("train", ["-m", *typed], config_dir), "jobs": list(plan.jobs)}
    write_json(SweepFolder(sweep).jobs, {"format_version": FORMAT_VERSION, **listing})
    for warning in recipe_warnings(plan.jobs.values(), config_dir):
        warn(warning)
    overrides = [
        *plan.overrides,
        *search_path(config_dir),
        f"hydra.sweep.dir={quoted(str(sweep))}",
    ]

    def task(composed: DictConfig) -> float | None:
        with requeueing_once_saved(), tied_to_peers():  # Under submitit, the processes begin here.
            return _run_one(composed, sweep, fixed, config_dir)

    arguments, sys.argv = sys.argv, [sys.argv[0], "--multirun", *overrides]
    usual = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand errors to us, where Hydra would print a traceback.
    try:
        with composing.clear_errors("train", overrides), composing.apart_from_callers_hydra():
            hydra.main(f"pkg://{composing.MODULE}", "train", version_base="1.3")(task)()
    except JobFailed as first:
        failed = sorted({path.parent.name for path in sweep.glob(f"*/{RunFolder.failure}")} | {str(first)})
        outcome = f"The other jobs of {sweep} ran" if plan.jobs else f"The sweep {sweep} has ended"
        raise InputError(f"{outcome}, and these failed: {'; '.join(failed)}") from None
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = arguments, usual
    if "hydra.sweeper.direction=maximize" in plan.overrides:
        _name_the_best(sweep)
    say(f"\nSweep: {sweep}\nCompare its runs with: {shlex.join(['ra', 'report', str(sweep)])}")
    return sweep
