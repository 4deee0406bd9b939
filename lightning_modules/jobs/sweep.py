"""A Hydra multirun in which each job has its own folder and fails alone."""

import dataclasses
import gc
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
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from lightning_modules.jobs import config as configs
from lightning_modules.jobs.ablation import expand
from lightning_modules.jobs.config_folder import search_path
from lightning_modules.jobs.naming import folder_name
from lightning_modules.jobs.overrides import command_line, key_of, quote_paths, quoted
from lightning_modules.jobs.preparation import Job
from lightning_modules.jobs.recipes import surprises
from lightning_modules.jobs.run_folder import RunFolder
from lightning_modules.jobs.tracking import tracking
from lightning_modules.jobs.training import run_job
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import console, report_error, say, set_up_output, warn
from lightning_modules.runtime.locks import free_slot
from ra_blocks.errors import InputError
from ra_blocks.io.text import write_json
from ra_blocks.records.folders import FORMAT_VERSION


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
        folder_name(
            [o for o in overrides if key_of(o) not in left], "job", ["output_dir", "hydra", "cluster"]
        )
        for left in (fixed, fixed | {"seed"})
    )
    with suppress(ValueError, OSError):
        if (
            not (sweep / name).exists()
            and f"seed={RunFolder(sweep / unseeded).read_config().get('seed')}" in overrides
        ):
            return unseeded
    return name


def _experiments_folder(job: Sequence[str], config_dir: str | None) -> str | None:
    """Where it can be, as the experiment alone names it, so that other swept values find the same folder."""
    try:
        config = configs.load_config("train", [o for o in job if key_of(o) == "experiment"], config_dir)
    except ValueError:
        config = configs.load_config("train", job, config_dir)
    return config["output_dir"]


def plan_sweep(typed: Sequence[str], config_dir: str | None) -> Plan:
    overrides = quote_paths(expand(typed, config_dir, multirun=True), multirun=True)
    with configs.clear_errors("train", overrides):
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    fixed = {override.key_or_group for override in parsed if not override.is_sweep_override()}
    given = [str(o.value()) for o in parsed if o.key_or_group == "output_dir" and o.value() is not None]
    if not given and "glob(" not in str(overrides) and any(key_of(o) == "experiment" for o in overrides):
        given = list(filter(None, [_experiments_folder(configs.combinations(overrides)[0], config_dir)]))
    folder = Path(given[-1] if given else f"runs/sweep,{folder_name(typed)}").expanduser()
    is_grid = not any(o.is_interval_sweep() or "glob(" in str(o.input_line) for o in parsed)
    more = configs.sweeper_parameters(overrides, config_dir) if is_grid else None
    jobs = [] if more is None else configs.combinations([*more, *overrides])
    return Plan(folder, overrides, fixed, {_job_name(folder, job, fixed): job for job in jobs})


def _list_jobs(plan: Plan, command: str) -> None:
    """So that a report can name the jobs that never started."""
    path = plan.folder / "sweep.json"
    if RunFolder(plan.folder).config.exists():
        raise InputError(f"{plan.folder} holds a single run. Choose another output_dir for the sweep.")
    write_json(path, {"format_version": FORMAT_VERSION, "command": command, "jobs": list(plan.jobs)})


def _run_one(composed: DictConfig, sweep: Path, fixed: set[str], config_dir: str | None) -> None:
    state = HydraConfig.get()
    overrides = list(state.overrides.task)
    folder = RunFolder(sweep / _job_name(sweep, overrides, fixed))
    typed = [o for o in overrides if key_of(o) != "output_dir"]
    set_up_output()
    say(f"\n== {folder.path.name}")
    config: configs.Config = {}
    try:
        with configs.clear_errors("train", overrides):
            config = configs.resolved(composed) | {"output_dir": str(folder.path)}
        command = command_line("train", [*typed, f"output_dir={folder.path}"], config_dir)
        job = Job(config, folder, command, sweep)
        placement = processes.place(config["trainer"])
        side_by_side = "joblib" in state.launcher._target_.lower()
        if side_by_side and placement.accelerator == "cuda" and placement.devices == 1:
            with free_slot(sweep, torch.cuda.device_count()) as gpu:
                run_job(dataclasses.replace(job, gpu=gpu))
        else:
            run_job(job)
    except Exception as error:
        if not folder.config.exists() and not console.quiet:  # It was refused before it could mark itself.
            folder.mark_failed(error)
            with suppress(Exception), tracking(config, folder.path, sweep):
                raise
        report_error(error, f"error in {folder.path.name}")
        if dist.is_initialized() and folder.config.exists():
            sys.exit(1)  # The other ranks are still inside this job, and only their launcher can end them.
    else:
        return
    # Out here, the error no longer holds the failed step's tensors, which the next job may need room for.
    gc.collect()
    torch.cuda.empty_cache()
    raise JobFailed(folder.path.name)


def run_sweep(typed: Sequence[str], config_dir: str | None) -> None:
    configs.register_models()
    plan = plan_sweep(typed, config_dir)
    sweep, fixed = plan.folder, plan.fixed
    _list_jobs(plan, command_line("train", ["-m", *typed], config_dir))
    for warning in surprises(plan.jobs.values(), config_dir):
        warn(warning)
    overrides = [
        *plan.overrides,
        *search_path(config_dir),
        f"hydra.sweep.dir={quoted(str(sweep))}",
    ]

    def task(composed: DictConfig) -> None:
        _run_one(composed, sweep, fixed, config_dir)

    arguments, sys.argv = sys.argv, [sys.argv[0], "--multirun", *overrides]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand errors to us, where Hydra would print a traceback.
    try:
        with configs.clear_errors("train", overrides):
            hydra.main(f"pkg://{configs.MODULE}", "train", version_base="1.3")(task)()
    except JobFailed as first:
        failed = sorted({path.parent.name for path in sweep.glob("*/failure.json")} | {str(first)})
        raise InputError(f"The other jobs of {sweep} ran, and these failed: {'; '.join(failed)}") from None
    finally:
        sys.argv = arguments
    say(f"\nSweep: {sweep}\nCompare its runs with: {shlex.join(['ra', 'report', str(sweep)])}")
