"""One training job, from its config to its result. Single runs, sweeps and searches all call `train`."""

import dataclasses
import functools
import gc
import math
import pickle
import shlex
import shutil
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import cast

import torch
from lightning import Callback
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_modules.callbacks.history import StopIfBehind
from lightning_modules.data.splits import NamedSplit
from lightning_modules.jobs.build import Job, build
from lightning_modules.jobs.config import Score, TrainConfig
from lightning_modules.jobs.networks import RANDOM_WEIGHTS
from lightning_modules.jobs.overrides import digest
from lightning_modules.jobs.run_folder import check_folder, claim
from lightning_modules.jobs.scoring import count_parameters, progress_folder, score, show_result, show_splits
from lightning_modules.jobs.sections import Values, import_modules
from lightning_modules.jobs.tracking import tracking
from lightning_modules.methods import Method
from lightning_modules.methods.optimizers import make_optimizer
from lightning_modules.runtime.console import format_duration, say, warn, without_repeats
from lightning_modules.runtime.processes import from_first, spawn
from ra_blocks import RaNet, Result, cost, load_model
from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError, memory_errors
from ra_blocks.core.folders import RunFolder
from ra_blocks.design.retrofit import changes_in
from ra_blocks.evaluation.provenance import hardware
from ra_blocks.evaluation.result import to_digits
from ra_blocks.evaluation.schema import COMPARISON, Context, ModelRecord, TrainingRecord
from ra_blocks.models.descriptions import describe, is_plain_spec, structure
from ra_blocks.records.configs import list_changes


def train(config: TrainConfig, callbacks: Sequence[Callback] = (), *, brief: bool = False) -> Result:
    """Train and score, or go on from the last checkpoint, or return the result that is there already.

    Args:
        callbacks: Further ones, such as that with which a search stops a weak trial.
        brief: Show the epochs alone, without the data, the network and the tables of the result.
    """
    job = build(config, callbacks)
    run, placement = config.folder, job.placement
    check_folder(config, job.record, job.previous)
    with nullcontext() if placement.rank else claim(config, job.record):
        if from_first(placement, run.result.exists):
            _say_finished(job)
        else:
            if not brief:
                _announce(job)
            from_first(placement, functools.partial(_prepare_folder, job))
            if placement.must_spawn:
                # As bytes, since tensors would be sent through /dev/shm, which containers keep small.
                data = pickle.dumps(job.run_data if job.run_data.files else None)
                del job  # Each process builds its own.
                release_memory()
                spawn(functools.partial(_in_process, config, callbacks, data), placement.world_size)
            else:
                _fit_and_score(job)
    if not (brief or placement.rank):
        _show_results(config)
    return from_first(placement, lambda: Result.load(run.result))


def release_memory() -> None:
    """Free what a job has left behind. A trainer and its module refer to each other, so it would linger."""
    gc.collect()
    torch.cuda.empty_cache()


def _prepare_folder(job: Job) -> None:
    job.run_data.save_files(job.config.folder.files)
    if job.previous:
        job.previous.put_checkpoints_into(job.config.folder)


def _in_process(config: TrainConfig, callbacks: Sequence[Callback], data: bytes) -> None:
    import_modules(config.imports)
    _fit_and_score(build(config, callbacks, pickle.loads(data)))


def _fit_and_score(job: Job) -> None:
    """What each process does. The first one writes the result."""
    config, run, is_first = job.config, job.config.folder, not job.placement.rank
    with tracking(config.logger, job.record, run, config.sweep, job.trainer.loggers, is_first) as tracker:
        job.callbacks.history.listeners.append(tracker.log_epoch)
        try:
            with _advice_on_memory(job):
                job.trainer.fit(job.method, job.data, ckpt_path=run.last if run.last.is_file() else None)
        except MisconfigurationException as error:
            raise InputError(f"Lightning refused to go on: {error}") from error

        from_first(job.placement, job.callbacks.folder_check.check)  # The others wait for its checkpoint.
        load_model(run.path, into=job.model)
        with without_repeats():
            result = _with_pgd_beside(job, _score(job, config.eval.main))
            further = {name: _score(job, each) for name, each in config.eval.further.items()}

        if is_first:
            result = _save_results(job, result, further)
            tracker.log_result(result, job.model, job.data.splits[config.eval.split], job.data.classes)
            training = result.context["training"]
            say(
                f"Trained in {format_duration(training['seconds'])}, with validation. "
                f"Epoch {training['best_epoch'] + 1} was best by {training['monitor']}."
            )
        from_first(job.placement, lambda: None)


def _advice_on_memory(job: Job) -> AbstractContextManager[None]:
    """If memory runs out, name the overrides that make the same updates from smaller micro-batches."""
    config, data = job.config, job.data
    each = math.gcd(data.batch_size, *(phase.batch_size for phase in data.phases)) // job.placement.world_size
    now = config.trainer.accumulate_grad_batches
    parts = next((count for count in range(2 * now, each + 1, now) if each % count == 0), None)
    if parts is None:
        remedy = "Even the smallest step does not fit. Use a device with more memory, or a smaller model."
        return memory_errors(remedy, can_divide=False)
    overrides = [
        f"trainer.accumulate_grad_batches={parts}",
        *(f"trainer.{key}={n * parts // now}" for key, n in config.trainer.limits.items() if type(n) is int),
        *["speed.compile=true"] * (config.speed.get("compile") == "cuda_graphs"),
        f"output_dir={config.sweep or config.folder.path}",
    ]
    return memory_errors(f"Add {shlex.join(overrides)} to go on with each batch divided into smaller parts.")


def _score(job: Job, chosen: Score, checks: str = "quick") -> Result:
    config = job.config
    images = NamedSplit.of(job.data.splits[config.eval.split], job.data.classes)
    arguments = {
        "suite": chosen.suite,
        "eps": chosen.eps,
        "norm": chosen.norm,
        "samples": chosen.samples and min(chosen.samples, len(images)),
        "seed": config.seed,
        **chosen.options,
    }
    # These may change until the run is scored, so each choice of them has its own finished chunks.
    choice = digest(arguments, job.record["found"]["data"][config.eval.split], len(images))
    return score(
        job.model,
        images,
        job.placement,
        "eval.batch_size",
        **arguments,
        batch_size=config.eval.batch_size,
        checks=checks,
        progress_dir=progress_folder(config.folder.progress / f"{chosen.suite}-{choice}", chosen.suite),
    )


def _with_pgd_beside(job: Job, result: Result) -> Result:
    """PGD-20 is what most papers report."""
    main = job.config.eval.main
    if main.build().includes_pgd:
        return result
    pgd = _score(job, main.model_copy(update={"suite": "pgd", "options": {}}), checks="none")
    comparison = {
        "robust_accuracy": pgd.robust_accuracy,
        "robust": to_digits(pgd.robust),
        "settings": pgd.attacks[0]["settings"],
    }
    return dataclasses.replace(result, metrics=result.metrics | {COMPARISON: comparison})


def _save_results(job: Job, result: Result, further: dict[str, Result]) -> Result:
    """`result.json` is written last, since it marks a finished run."""
    config, run, guard = job.config, job.config.folder, job.callbacks.guard
    job.callbacks.folder_check.check()
    context: Context = {
        "command": str(config.command),
        "overrides": list(config.command.overrides),
        "split": config.eval.split,
        "data": config.data.record(job.data.splits[config.eval.split], job.data.classes),
        "model": _model_record(job),
    }
    for name, other in further.items():
        dataclasses.replace(other, context={**context, "subject": config.model.label}).save(
            run.evaluation(name)
        )
    skipped = job.callbacks.resumable.skipped | job.data.skipped
    result = dataclasses.replace(
        result,
        context={**context, "training": _training_record(job, skipped)},
        warnings=[
            *([guard.message] if guard and guard.message and not guard.recover else []),
            *result.warnings,
        ],
    )
    result.save(run.result)
    shutil.rmtree(run.progress, ignore_errors=True)
    if not (skipped or job.data.seen):
        run.files.unlink(missing_ok=True)
    return result


def _model_record(job: Job) -> ModelRecord:
    model, described = job.model, describe(job.model)
    record = {"name": job.config.model.label, "params": count_parameters(model)}
    if isinstance(model, RaNet):
        record["structure"] = structure(model)
    if isinstance(model, RaNet) and is_plain_spec(described):
        record |= dataclasses.asdict(cost(model.spec))
    else:
        with suppress(InputError):  # A TorchScript module hides its layers.
            record |= dataclasses.asdict(cost(model, input_size=job.data.test_split.image_shape))
    return cast(ModelRecord, record | described | job.config.model.source())


def _training_record(job: Job, skipped: Collection[str]) -> TrainingRecord:
    method, callbacks, trainer = job.method, job.callbacks, job.config.trainer
    rows, best, processes = callbacks.history.rows, callbacks.checkpoints.best_epoch, job.placement.world_size
    events = [
        f"After step {event['step']}: {event['note']}" for event in job.record["found"].get("events", ())
    ]
    events += callbacks.guard.events if callbacks.guard else []
    pruning = [callback for callback in callbacks.in_order if isinstance(callback, StopIfBehind)]
    return {
        "method": type(method).__name__,
        "eps": method.eps,
        "norm": method.norm,
        "seed": job.config.seed,
        "epochs": len(rows),
        "stopped_early": any(callback.is_behind(method.monitor) for callback in pruning),
        "monitor": method.monitor,
        "best_epoch": best,
        "best_row": next(row for row in rows if row["epoch"] == best),
        "seconds": rows[-1]["seconds"],
        "training_seconds": callbacks.cost.seconds and round(callbacks.cost.seconds, 2),
        "passes": callbacks.cost.passes,
        "batch_size": job.data.batch_size,
        "per_device_batch_size": job.data.batch_size // (processes * trainer.accumulate_grad_batches),
        "processes": processes,
        "hardware": hardware(job.placement.device),
        "precision": str(trainer.precision),
        "events": [*events, _leaves_out(skipped, len(skipped))] if skipped else events,
    }


def _leaves_out(files: Collection[str], shown: int = 3) -> str:
    names = sorted(f"{Path(file).parent.name}/{Path(file).name}" for file in files)
    return f"The run leaves out {len(files)} missing or unreadable image file(s): {some_of(names, shown)}."


def _announce(job: Job) -> None:
    config, data, method, previous = job.config, job.data, job.method, job.previous
    for warning in [*job.placement.warnings, *([_leaves_out(data.skipped)] if data.skipped else [])]:
        warn(warning)
    for event in previous.events(job.record) if previous else ():
        (say if "changes" in event else warn)(event["note"])  # The user made the changes.
    show_splits(data.splits, len(data.classes), data.notes)
    if len(data.val_split) < 20:
        say("  So few validation images cannot tell which epoch is best. Raise data.val_size.")
    if pool := data.generated:
        say(f"  {data.generated_share:.0%} of each batch comes from {len(pool):,} generated images")
    say(f"Augmentation: {data.augmentation.describe()}")
    weights = config.initial_weights
    size = f"Model: {config.model.label}, {count_parameters(job.model):,} parameters"
    say(f"{size}. {job.adapted}" if job.adapted else f"{size}, starting from {weights}")
    if report := getattr(job.model, "retrofit_report", None):
        is_asked = bool(config.model.retrofit)
        say(str(report) if is_asked and weights != RANDOM_WEIGHTS else changes_in(report))
        if not is_asked:
            say("  model.retrofit=false keeps the network as it is.")
    say(
        f"Method: {type(method).__name__}, {method.norm} eps {format_eps(method.eps)}, "
        f"batch {data.batch_size} on {job.placement.world_size} × {job.placement.accelerator}"
        + (f" in {precision}" if "16" in (precision := str(config.trainer.precision)) else "")
    )
    if not previous and (warmup := method.warmup_in(job.planned_epochs)):
        say(f"  The budget rises over {warmup:.3g} epoch(s)")
    if method.awp_gamma:
        say(f"  AWP starts after {method.awp_start_epoch} epoch(s)")
    say(_optimizer_lines(job))
    if config.is_former:
        say("An earlier release began this work, so it keeps that release's defaults.")
    if config.logger.name == "wandb":
        say(f"wandb: {config.folder.wandb}")
    if previous and previous.checkpoint:
        say(f"Going on from {previous.checkpoint}")


def _section_line(section: Values | None) -> str:
    """Its name or class, and the settings that are switched on."""
    settings = {key: value for key, value in (section or {}).items() if value and key != "_partial_"}
    name = str(settings.pop("_target_", "") or settings.pop("name", "")).rpartition(".")[2]
    listed = [key if value is True else f"{key} {value}" for key, value in settings.items()]
    return ", ".join(filter(None, [name, *listed]))


def _optimizer_lines(job: Job) -> str:
    section = job.config.optimizer
    if type(job.method).configure_optimizers is not Method.configure_optimizers:
        return f"Optimiser and schedule: from {type(job.method).__name__}.configure_optimizers"
    if section.get("lr") is None or section.get("name") not in (None, "sgd", "adamw", "muon"):
        # Only the optimiser knows its defaults, and which of the group's keys it takes.
        groups = make_optimizer(job.method.optimizer_settings, job.model, None).param_groups
        unused = {"momentum", "nesterov", "beta2"} - groups[0].keys()
        section = {key: value for key, value in section.items() if key not in unused}
        section |= {key: max(group.get(key) or 0 for group in groups) for key in ("lr", "weight_decay")}
    optimizer = _section_line(section | {"lr": str(section["lr"])})
    return f"Optimiser: {optimizer}\nSchedule: {_section_line(job.config.schedule) or 'a constant rate'}"


def _say_finished(job: Job) -> None:
    changes = job.previous.adjustments(job.record) if job.previous else {}
    without = f", so it stays as it was trained, without {list_changes(changes)}" if changes else ""
    say(f"{job.config.folder.path} is finished already{without}.")
    for warning in Result.load(job.config.folder.result).warnings:
        warn(warning)


def _show_results(config: TrainConfig) -> None:
    run = config.folder
    for path in filter(Path.exists, (run.result, *map(run.evaluation, config.eval.further))):
        show_result(Result.load(path), config.eval.split)
    files = (RunFolder.result, RunFolder.metrics, RunFolder.config, RunFolder.best, RunFolder.last)
    say(f"Run: {run.path}\n  {', '.join(files)}")
