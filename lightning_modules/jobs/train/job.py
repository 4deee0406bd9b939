"""One training job, from its config to its result. Sweeps, searches and dry runs all come through here."""

import functools
import gc
import pickle
from contextlib import nullcontext

import torch

from lightning_modules.jobs.config.targets import import_modules
from lightning_modules.jobs.summary import show_result
from lightning_modules.jobs.train.continuity import listed
from lightning_modules.jobs.train.folder import check_folder, claim_folder
from lightning_modules.jobs.train.training import Job, Training
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import say, warn
from lightning_modules.runtime.processes import from_first
from ra_blocks import Result
from ra_blocks.core.folders import RunFolder


def run_job(job: Job, *, brief: bool = False) -> None:
    """Train, or go on from the last checkpoint, or show the result that is there already."""
    training, folder = Training(job), job.folder
    placement, in_sweep = training.placement, job.sweep is not None
    check_folder(folder, training.record, job.command, in_sweep=in_sweep)
    with nullcontext() if placement.rank else claim_folder(folder, training.record, in_sweep=in_sweep):
        is_finished = from_first(placement, folder.result.exists)
        if not (brief or is_finished):
            training.announce()
        if is_finished:
            say(f"{folder.path} is finished already.")
            if training.earlier and (changed := training.earlier.adjustments(training.record)):
                warn(f"It stays as it was trained, so these changes have no effect: {listed(changed)}.")
            for warning in Result.load(folder.result).warnings:
                warn(warning)
        elif placement.must_spawn:
            training.prepare_folder()
            # As bytes, since tensors would be sent through /dev/shm, which containers keep small.
            sent = pickle.dumps(training.run_data) if training.run_data.files else None
            del training  # Each process builds its own.
            release_memory()
            processes.spawn(functools.partial(_run_in_process, job, sent), placement.world_size)
        else:
            from_first(placement, training.prepare_folder)
            training.run()
    if not (brief or placement.rank):
        for path in (folder.result, *map(folder.evaluation, job.config.eval.further)):
            if path.exists():
                show_result(Result.load(path), job.config.eval.split)
        files = (RunFolder.result, RunFolder.metrics, RunFolder.config, RunFolder.best, RunFolder.last)
        say(f"Run: {folder.path}\n  {', '.join(files)}")


def release_memory() -> None:
    """Free what a job has left behind. A trainer and its module refer to each other, so it would linger."""
    gc.collect()
    torch.cuda.empty_cache()


def _run_in_process(job: Job, data: bytes | None) -> None:
    import_modules(job.config.imports)
    Training(job, None if data is None else pickle.loads(data), is_prepared=True).run()
