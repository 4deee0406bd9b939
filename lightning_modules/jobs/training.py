"""One training job, from its config to `result.json`."""

import copy
import dataclasses
import functools
import gc
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from lightning_modules.callbacks import BestAndLast, CollapseGuard, WeightAveraging
from lightning_modules.callbacks.history import History
from lightning_modules.callbacks.progress import ProgressLine, TrainingProgress, format_duration
from lightning_modules.callbacks.resumable import Resumable
from lightning_modules.data import ImageData
from lightning_modules.jobs import building, processes
from lightning_modules.jobs.config import PATH_KEYS, Config
from lightning_modules.jobs.console import console, say
from lightning_modules.jobs.imports import import_modules
from lightning_modules.jobs.run_folder import RunFolder
from lightning_modules.jobs.summary import show_result, show_splits
from lightning_modules.jobs.tracking import tracking
from lightning_modules.jobs.trainer import build_trainer, check_trainer
from lightning_modules.methods import Method
from lightning_modules.methods.single_step import SingleStep
from ra_blocks.arguments import check_choice, check_int
from ra_blocks.attacks.threat import format_eps, parse_eps
from ra_blocks.evaluation.evaluate import evaluate
from ra_blocks.evaluation.provenance import hardware, weights_hash
from ra_blocks.evaluation.result import Result, to_digits
from ra_blocks.models.cost import cost
from ra_blocks.models.descriptions import describe
from ra_blocks.models.loading import load_model, weights_file
from ra_blocks.models.network import RaNet

FINAL_SUITES = ("fast", "pgd", "aa-compact", "autoattack", "nares")


@dataclass(frozen=True)
class Job:
    """`command` is what the user typed, for the record."""

    config: Config
    folder: RunFolder
    command: str = ""
    sweep: Path | None = None
    gpu: int | None = None


@dataclass(frozen=True)
class _Parts:
    data: ImageData
    method: Method
    placement: processes.Placement
    record: Config
    """The config as the folder keeps it: with whole paths, and with what was found at them."""


def _check_settings(config: Config) -> None:
    """Everything that can be refused before the data is read."""
    if config["init_from"] is not None:
        weights_file(config["init_from"])
    check_int("seed", config["seed"], 0, 2**32 - 1)
    parse_eps(config["eps"], config["norm"])
    final = config["eval"]
    for key in final:
        check_choice("eval key", key, ("suite", "eps", "norm", "samples", "batch_size"))
    parse_eps(final["eps"], final["norm"], "eval.eps")
    if config["norm"] == "L2" and config["eps"] == "8/255":
        raise ValueError("eps=8/255 is the default for Linf. With norm=L2, set eps too, as in eps=0.5.")
    if final["norm"] != config["norm"] and final["eps"] == config["eps"]:
        raise ValueError(
            f"eps is an {config['norm']} budget. With eval.norm={final['norm']}, set eval.eps too."
        )
    check_choice("eval.suite", final["suite"], FINAL_SUITES)
    check_int("eval.batch_size", final["batch_size"])
    check_int("eval.samples", 1 if final["samples"] is None else final["samples"])


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return value if value is None else str(Path(str(value)).expanduser().absolute())


def _prepare(job: Job) -> _Parts:
    config = job.config
    import_modules(config["imports"])
    _check_settings(config)
    placement = processes.place(config["trainer"])
    if job.gpu is not None:
        placement = dataclasses.replace(placement, devices=[job.gpu])
    check_trainer(config["trainer"], placement)
    data = building.build_data(config["data"], config["seed"])
    data.check_batches(placement.world_size * config["trainer"]["accumulate_grad_batches"])

    torch.manual_seed(config["seed"])
    model = building.build_model(config["model"], data.test_split.image_shape, len(data.classes))
    if config["init_from"] is not None:
        building.start_from(model, config["init_from"])
    building.check_model(model, data)
    method = building.build_method(config, model.train())
    _callbacks(job, method, data)

    record = copy.deepcopy(config)
    for group, _, key in (path.rpartition(".") for path in PATH_KEYS - {"checkpoint", "data.labels"}):
        section = record.get(group, {}) if group else record
        if key in section:
            section[key] = _absolute(section[key])
    record["trainer"] |= {"devices": placement.local_size, "num_nodes": placement.num_nodes}
    record["found"] = {
        "data": data.fingerprints(),
        "network": describe(model) if config["model"]["kind"] != "preset" else None,
        "initial_weights": weights_hash(model) if config["init_from"] is not None else None,
    }
    return _Parts(data, method, placement, record)


def _callbacks(job: Job, method: Method, data: ImageData) -> dict[str, Any]:
    """In the order that they must run."""
    config, callbacks = job.config, dict[str, Callback]()
    if config["averaging"]["decay"] is not None:
        callbacks["averaging"] = building.call(WeightAveraging, "averaging", **config["averaging"])
    if isinstance(method, SingleStep) and config["collapse_drop"] is not None:
        callbacks["collapse"] = CollapseGuard(config["collapse_drop"])
    checkpoints = BestAndLast(
        job.folder.checkpoints, {"classes": data.classes, "image_shape": list(data.test_split.image_shape)}
    )
    return callbacks | {
        "progress": TrainingProgress(console),
        "history": History(job.folder.metrics),
        "checkpoints": checkpoints,
        "resumable": building.call(Resumable, "checkpoint", checkpoints, **config["checkpoint"]),
    }


def run_job(job: Job) -> None:
    """Train, or go on from the last checkpoint, or show the result that is there already."""
    try:
        parts = _prepare(job)
    except Exception as error:
        # A sweep lists its failures in their folders; a single mistyped command leaves nothing behind.
        if job.sweep is not None and not job.folder.config.exists() and not console.quiet:
            job.folder.mark_failed(error)
            with tracking(job.config, job.folder.path, job.sweep):
                raise
        raise
    placement, folder = parts.placement, job.folder
    folder.check(parts.record)
    with nullcontext() if placement.rank else folder.claim(parts.record):
        if folder.result.exists():
            say(f"{folder.path} is finished already.")
        elif placement.must_spawn:
            _announce(job, parts)
            del parts
            gc.collect()
            processes.spawn(functools.partial(_work, job), placement.world_size)
        else:
            _announce(job, parts)
            _work(job, parts)
    if not placement.rank:
        show_result(Result.load(folder.result))
        say(f"Run: {folder.path}")
        say("  result.json, metrics.csv, config.yaml, checkpoints/best.ckpt, checkpoints/last.ckpt")


def _announce(job: Job, parts: _Parts) -> None:
    config, method, placement = job.config, parts.method, parts.placement
    show_splits(parts.data.splits, len(parts.data.classes), parts.data.notes)
    if pool := parts.data.generated:
        say(f"  {parts.data.generated_share:.0%} of each batch comes from {len(pool):,} generated images")
    parameters = sum(p.numel() for p in method.model.parameters())
    say(f"Model: {_model_name(config['model'])}, {parameters:,} parameters")
    say(
        f"Method: {type(method).__name__}, {method.norm} eps {format_eps(method.eps)}, "
        f"batch {parts.data.batch_size} on {placement.world_size} × {placement.accelerator}"
    )
    if (job.folder.checkpoints / "last.ckpt").is_file():
        say(f"Going on from {job.folder.checkpoints / 'last.ckpt'}")


def _model_name(config: Config) -> str:
    return str(config.get("name") or config.get("path") or config.get("file"))


def _work(job: Job, parts: _Parts | None = None) -> None:
    """What each process does."""
    parts = parts or _prepare(job)
    is_first = not parts.placement.rank
    with tracking(parts.record, job.folder.path, job.sweep, enabled=is_first) as tracker:
        callbacks = _callbacks(job, parts.method, parts.data)
        callbacks["history"].listeners += [callbacks["progress"].show_epoch, tracker.log_epoch]
        trainer = build_trainer(job.config["trainer"], parts.placement, list(callbacks.values()))
        last = job.folder.checkpoints / "last.ckpt"
        trainer.fit(parts.method, parts.data, ckpt_path=last if last.is_file() else None)

        model = load_model(job.folder.path, into=parts.method.model).to(parts.placement.device)
        result = _score(job, model, parts)
        if is_first:
            collapse = (
                [callbacks["collapse"].message] if getattr(callbacks.get("collapse"), "message", None) else []
            )
            context = _context(job, parts, trainer, callbacks)
            result = dataclasses.replace(result, context=context, warnings=collapse + result.warnings)
            tracker.log_result(result, model, parts.data.test_split, parts.data.classes)
            result.save(job.folder.result)
            shutil.rmtree(job.folder.path / ".progress", ignore_errors=True)
            training = context["training"]
            say(
                f"Trained in {format_duration(training['seconds'])}. Epoch {training['best_epoch'] + 1} "
                f"was best by {parts.method.monitor}."
            )
        trainer.strategy.barrier()


def _score(job: Job, model: torch.nn.Module, parts: _Parts) -> Result:
    """The configured suite on the test split, with PGD-20 beside it."""
    test, options = parts.data.test_split, dict(job.config["eval"])
    options |= {"seed": job.config["seed"], "distributed": parts.placement.world_size > 1}
    options["samples"] = options["samples"] and min(options["samples"], len(test))

    def run(suite: str, checks: str) -> Result:
        line, options["suite"] = ProgressLine(console), suite
        try:
            return evaluate(
                model,
                test,
                test.labels,
                **options,
                checks=checks,
                progress_dir=job.folder.path
                / ".progress"
                / f"{suite}-{options['batch_size']}-{parts.record['found']['data']['test']}",
                on_progress=functools.partial(line.update, f"scoring with {suite}"),
            )
        finally:
            line.close()

    result = run(options["suite"], "quick")
    if result.suite in ("pgd", "nares"):
        return result
    pgd = run("pgd", "none")
    beside = {
        "robust_accuracy": pgd.robust_accuracy,
        "robust": to_digits(pgd.robust),
        "settings": pgd.attacks[0]["settings"],
    }
    return dataclasses.replace(result, metrics=result.metrics | {"pgd-20": beside})


def _context(job: Job, parts: _Parts, trainer: Trainer, callbacks: dict[str, Any]) -> dict[str, Any]:
    model, rows, best = parts.method.model, callbacks["history"].rows, callbacks["checkpoints"].best_epoch
    size = dataclasses.asdict(cost(model.spec)) if isinstance(model, RaNet) else {}
    return {
        "command": job.command,
        "split": "test",
        "data": {
            "name": building.data_name(job.config["data"]),
            "origin": parts.data.test_split.origin,
            "classes": parts.data.classes,
        },
        "model": {
            "name": _model_name(job.config["model"]),
            "params": sum(p.numel() for p in model.parameters()),
            **size,
            **describe(model),
        },
        "training": {
            "method": type(parts.method).__name__,
            "eps": parts.method.eps,
            "norm": parts.method.norm,
            "seed": job.config["seed"],
            "epochs": len(rows),
            "best_epoch": best,
            "best_row": next(row for row in rows if row["epoch"] == best),
            "seconds": rows[-1]["seconds"],
            "batch_size": parts.data.batch_size,
            "per_device_batch_size": parts.data.batch_size
            // (trainer.world_size * trainer.accumulate_grad_batches),
            "processes": trainer.world_size,
            "hardware": hardware(parts.placement.device),
        },
    }
