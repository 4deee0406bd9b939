"""One training job, from its config to `result.json`."""

import dataclasses
import functools
import gc
import shutil
from contextlib import nullcontext

from lightning_modules.jobs import networks
from lightning_modules.jobs.preparation import Job, Parts, build_callbacks, prepare
from lightning_modules.jobs.scoring import run_context, score
from lightning_modules.jobs.summary import show_result, show_splits
from lightning_modules.jobs.tracking import tracking
from lightning_modules.jobs.trainer import build_trainer
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import say, warn
from lightning_modules.runtime.progress_line import format_duration
from ra_blocks.attacks.threat import format_eps
from ra_blocks.evaluation.result import Result
from ra_blocks.models.loading import load_model


def run_job(job: Job, *, brief: bool = False) -> None:
    """Train, or go on from the last checkpoint, or show the result that is there already."""
    parts = prepare(job)
    placement, folder = parts.placement, job.folder
    folder.check(parts.record)
    with nullcontext() if placement.rank else folder.claim(parts.record):
        if not (brief or folder.result.exists()):
            _announce(job, parts)
        if folder.result.exists():
            say(f"{folder.path} is finished already.")
        elif placement.must_spawn:
            del parts
            gc.collect()
            processes.spawn(functools.partial(_work, job), placement.world_size)
        else:
            _work(job, parts)
    if not (brief or placement.rank):
        show_result(Result.load(folder.result), job.config["eval"]["split"])
        say(f"Run: {folder.path}")
        say("  result.json, metrics.csv, config.yaml, checkpoints/best.ckpt, checkpoints/last.ckpt")


def _announce(job: Job, parts: Parts) -> None:
    config, method, placement = job.config, parts.method, parts.placement
    for warning in job.warnings:
        warn(warning)
    show_splits(parts.data.splits, len(parts.data.classes), parts.data.notes)
    if len(parts.data.val_split) < 20:
        say("  On so few validation images, the best epoch is close to a guess. Raise data.val_size.")
    if pool := parts.data.generated:
        say(f"  {parts.data.generated_share:.0%} of each batch comes from {len(pool):,} generated images")
    parameters = sum(p.numel() for p in method.model.parameters())
    say(f"Model: {networks.model_name(config['model'])}, {parameters:,} parameters")
    say(
        f"Method: {type(method).__name__}, {method.norm} eps {format_eps(method.eps)}, "
        f"batch {parts.data.batch_size} on {placement.world_size} × {placement.accelerator}"
    )
    if config["logger"]["name"] == "wandb":
        say(f"wandb: {job.folder.path / 'wandb'}")
    if (job.folder.checkpoints / "last.ckpt").is_file():
        say(f"Going on from {job.folder.checkpoints / 'last.ckpt'}")


def _work(job: Job, parts: Parts | None = None) -> None:
    """What each process does."""
    parts = parts or prepare(job)
    is_first = not parts.placement.rank
    with tracking(parts.record, job.folder.path, job.sweep, enabled=is_first) as tracker:
        callbacks = build_callbacks(job, parts.method, parts.data)
        callbacks["history"].listeners += [callbacks["progress"].show_epoch, tracker.log_epoch]
        trainer = build_trainer(job.config["trainer"], parts.placement, list(callbacks.values()))
        last = job.folder.checkpoints / "last.ckpt"
        trainer.fit(parts.method, parts.data, ckpt_path=last if last.is_file() else None)

        model = load_model(job.folder.path, into=parts.method.model).to(parts.placement.device)
        result = score(job, model, parts)
        if is_first:
            guard = callbacks.get("collapse")
            collapse = [guard.message] if guard and guard.message else []
            context = run_context(job, parts, trainer, callbacks)
            result = dataclasses.replace(result, context=context, warnings=collapse + result.warnings)
            result.save(job.folder.result)
            shutil.rmtree(job.folder.progress, ignore_errors=True)
            tracker.log_result(result, model, parts.data.splits[context["split"]], parts.data.classes)
            training = context["training"]
            say(
                f"Trained in {format_duration(training['seconds'])}. Epoch {training['best_epoch'] + 1} "
                f"was best by {parts.method.monitor}."
            )
        trainer.strategy.barrier()
