"""From what was typed after `ra eval` to its jobs: one, one for each run of a sweep, or a multirun's."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from lightning_modules.jobs.config.composing import combinations, parse_overrides, refuse_sweeps
from lightning_modules.jobs.config.naming import folder_name
from lightning_modules.jobs.config.overrides import command_line, only, quote_paths, quoted, without
from lightning_modules.jobs.config.targets import import_modules
from lightning_modules.jobs.evaluate.config import EvalConfig, load_eval_config, value_of
from lightning_modules.jobs.evaluate.job import run_evaluation
from lightning_modules.runtime.console import report_error, say, warn
from lightning_modules.runtime.processes import tied_to_peers
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder, SearchFolder, SweepFolder
from ra_blocks.models.spec import saved_spec
from ra_blocks.records.reading import Run, find_records


def _path(overrides: Sequence[str], key: str) -> Path | None:
    value = value_of(overrides, key)
    return None if value is None else Path(value).expanduser()


def _runs_in(folder: Path | None) -> list[Run] | None:
    """The finished runs of a sweep or a live search, or `None` for anything else."""
    if folder is None or not (SweepFolder(folder).jobs.is_file() or SearchFolder(folder).log.is_file()):
        return None
    records = find_records([folder])
    for problem in records.problems:
        if not RunFolder(problem.path).result.exists() and problem.path.name != RunFolder.evaluations:
            warn(f"Left out, {problem.state}: {problem.path}")
    if not records.runs:
        raise InputError(f"{folder} holds no finished run. Run its command again to finish them.")
    return records.runs


def _check_parts(run: Run, overrides: Sequence[str], config_dir: str | None) -> None:
    """Refuse a run whose parts are not registered now, and not after the runs before it are evaluated."""
    if not isinstance(spec := run.result.context["model"].get("spec"), dict):
        return
    with suppress(InputError):  # Most runs need no imports, and so no config yet.
        saved_spec(spec)
        return
    config = load_eval_config(overrides, config_dir)
    import_modules(config["imports"])
    try:
        if config["model"]["kind"] == "saved":
            saved_spec(spec)
    except InputError as error:
        raise InputError(f"Nothing was evaluated, because {run.folder} cannot be built: {error}") from None


def plan_evaluations(
    typed: Sequence[str], config_dir: str | None = None, *, multirun: bool
) -> dict[str, list[str]]:
    """Each job's overrides, under a name that tells it from the others. A lone job has no name."""
    if launcher := next((o for o in typed if o.startswith(("cluster=", "hydra/"))), None):
        raise InputError(
            f"`ra eval` runs its jobs in turn, and takes no {launcher}. For more GPUs, set trainer.devices."
        )
    parsed = parse_overrides(quote_paths(typed, multirun=multirun))
    if not multirun:
        refuse_sweeps(parsed)
    swept = {override.key_or_group for override in parsed if override.is_sweep_override()}
    jobs = {}
    for overrides in combinations(typed) if swept else [list(typed)]:
        varied = folder_name(only(overrides, *swept), "", ())
        runs = _runs_in(_path(overrides, "checkpoint"))
        if runs is None:
            jobs[varied] = overrides
        for run in runs or ():
            name = f"{run.folder.name},{varied}" if varied else run.folder.name
            jobs[name] = [f"checkpoint={quoted(str(run.folder))}", *without(overrides, "checkpoint")]
            _check_parts(run, jobs[name], config_dir)
    for name, overrides in jobs.items():
        if name and (folder := _path(overrides, "output_dir")):
            jobs[name] = [*without(overrides, "output_dir"), f"output_dir={quoted(str(folder / name))}"]
    return jobs


@tied_to_peers()
def run_evaluations(typed: Sequence[str], config_dir: str | None, *, multirun: bool) -> list[Path]:
    """Returns the records. Of several jobs, one that fails leaves the others to run."""
    jobs, records, failed = plan_evaluations(typed, config_dir, multirun=multirun), [], []
    for name, overrides in jobs.items():
        if name:
            say(f"\n== {name}")
        try:
            config = EvalConfig.parse(load_eval_config(overrides, config_dir))
            records.append(run_evaluation(config, command_line("eval", overrides, config_dir)))
        except Exception as error:
            if len(jobs) == 1 or dist.is_initialized():  # The other ranks are still inside this job.
                raise
            report_error(error, f"error in {name}")
            failed.append(name)
    if failed:
        raise InputError(f"{len(records)} evaluation(s) ran, and these failed: {'; '.join(failed)}")
    if len(records) > 1:
        place = os.path.commonpath([record.absolute().parent for record in records])
        say(f"\nCompare them with: {shlex.join(['ra', 'report', os.path.relpath(place)])}")
    return records
