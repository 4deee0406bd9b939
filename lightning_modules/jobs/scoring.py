"""What goes into a run's `result.json`."""

import dataclasses
import functools
from typing import Any

import torch
from lightning import Trainer

from lightning_modules.jobs import building, networks
from lightning_modules.jobs.naming import digest
from lightning_modules.jobs.preparation import Job, Parts
from lightning_modules.runtime.console import console
from lightning_modules.runtime.progress_line import ProgressLine
from ra_blocks.evaluation.evaluate import evaluate
from ra_blocks.evaluation.provenance import hardware
from ra_blocks.evaluation.result import Result, to_digits
from ra_blocks.models.cost import cost
from ra_blocks.models.descriptions import describe, structure
from ra_blocks.models.network import RaNet


def score(job: Job, model: torch.nn.Module, parts: Parts) -> Result:
    """The configured suite on its split, with PGD-20 beside it."""
    options = dict(job.config["eval"])
    split = options.pop("split")
    images = parts.data.splits[split]
    options |= {"seed": job.config["seed"], "distributed": parts.placement.world_size > 1}
    options["samples"] = options["samples"] and min(options["samples"], len(images))
    changeable = digest(options | {"distributed": None}, parts.record["found"]["data"][split])

    def run(suite: str, checks: str) -> Result:
        line, options["suite"] = ProgressLine(console), suite
        try:
            return evaluate(
                model,
                images,
                images.labels,
                **options,
                checks=checks,
                progress_dir=job.folder.progress / f"{suite}-{changeable}",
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


def run_context(job: Job, parts: Parts, trainer: Trainer, callbacks: dict[str, Any]) -> dict[str, Any]:
    model, rows, best = parts.method.model, callbacks["history"].rows, callbacks["checkpoints"].best_epoch
    size = (
        dataclasses.asdict(cost(model.spec)) | {"structure": structure(model)}
        if isinstance(model, RaNet)
        else {}
    )
    return {
        "command": job.command,
        "split": job.config["eval"]["split"],
        "data": building.data_context(
            job.config["data"], parts.data.splits[job.config["eval"]["split"]], parts.data.classes
        ),
        "model": {
            "name": networks.model_name(job.config["model"]),
            "params": sum(p.numel() for p in model.parameters()),
            **size,
            **describe(model),
            **networks.model_source(job.config["model"]),
        },
        "training": {
            "method": type(parts.method).__name__,
            "eps": parts.method.eps,
            "norm": parts.method.norm,
            "seed": job.config["seed"],
            "epochs": len(rows),
            "stopped_early": "pruning" in callbacks and callbacks["pruning"].is_behind(parts.method.monitor),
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
