"""One evaluation job, from its config to a record."""

import dataclasses
import functools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_modules.data import Split, Splits
from lightning_modules.jobs import building, networks
from lightning_modules.jobs.config import Config
from lightning_modules.jobs.evaluation_setup import in_model_order, load_network, load_split
from lightning_modules.jobs.imports import import_modules
from lightning_modules.jobs.naming import digest
from lightning_modules.jobs.run_folder import RunFolder
from lightning_modules.jobs.summary import show_result, show_splits
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import console, say, warn
from lightning_modules.runtime.locks import exclusive
from lightning_modules.runtime.progress_line import ProgressLine
from ra_blocks.attacks.threat import format_eps, parse_eps
from ra_blocks.errors import InputError
from ra_blocks.evaluation.evaluate import evaluate
from ra_blocks.evaluation.inputs import count_classes
from ra_blocks.evaluation.plots import plot_curves
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.registry import create_suite
from ra_blocks.evaluation.result import Result
from ra_blocks.models.descriptions import describe
from ra_blocks.models.loading import weights_file

_SETTINGS = (
    "suite",
    "eps",
    "norm",
    "seed",
    "budgets",
    "samples",
    "sampling",
    "sampling_seed",
    "checks",
    "batch_size",
)
_SUITE_OPTIONS = ("steps", "step_size", "restarts", "loss", "attack", "attack_args")


def _arguments(config: Config) -> dict[str, Any]:
    """The keywords of `evaluate`, checked as far as they can be without the data."""
    options = {key: config[key] for key in _SUITE_OPTIONS} | config["corruptions"]
    options = {key: value for key, value in options.items() if value is not None}
    create_suite(config["suite"], options)
    arguments = {key: config[key] for key in _SETTINGS} | options
    if config["suite"] == "corruptions":
        return arguments | {"eps": None}
    if isinstance(config["eps"], list):
        raise InputError("eps is one budget. List the others as budgets=[2/255,4/255].")
    if config["eps"] is None:
        data = "" if "_target_" in config["data"] else ", and name the data, as in data=cifar10"
        raise InputError(
            f"These weights come without a run folder, so set the budget too, as in eps=8/255{data}."
        )
    return arguments | {"eps": parse_eps(config["eps"], config["norm"])}


@dataclasses.dataclass(frozen=True)
class _Plan:
    model: nn.Module
    split: Split
    splits: Splits
    warnings: list[str]
    arguments: dict[str, Any]
    identity: str
    record: Path
    progress: Path


def _plan(config: Config) -> _Plan:
    import_modules(config["imports"])
    model, expected = load_network(config)
    arguments = _arguments(config)
    warnings: list[str] = []
    split, splits = load_split(config, expected, warnings.append)
    outputs = count_classes(model.cpu(), split[torch.tensor([0])], torch.zeros(1))
    split = in_model_order(split, splits.classes, expected.get("classes"), outputs, warnings.append)

    # The progress folder is named for the request alone, so that changed weights meet it and are refused.
    weights = config["checkpoint"] and weights_file(str(config["checkpoint"])).resolve()
    data = {key: value for key, value in config["data"].items() if key not in building.TRAINING_KEYS}
    asked = (data, *(config[key] for key in ("split", "save_adversarial", "model")))
    request = digest(arguments, *asked, weights.name if config["run"] else weights)
    identity = digest(
        request, weights_hash(model), networks.model_source(config["model"]), split.fingerprint()
    )
    if config["output_dir"] is not None:
        folder = Path(str(config["output_dir"])).expanduser()
        if RunFolder(folder).config.exists():
            raise InputError(f"{folder} is a run folder, whose result.json is its own. Leave output_dir out.")
        return _Plan(
            model, split, splits, warnings, arguments, identity, folder / "result.json", folder / ".progress"
        )
    folder = Path(config["run"] or "runs") / "evaluations"
    threat = (
        []
        if arguments["eps"] is None
        else [config["norm"], format_eps(arguments["eps"]).replace("/", "over")]
    )
    record = folder / ("-".join([config["suite"], *threat, identity]) + ".json")
    return _Plan(model, split, splits, warnings, arguments, identity, record, folder / f".progress-{request}")


def _is_done(plan: _Plan) -> bool:
    if plan.record.exists() and Result.load(plan.record).context.get("identity") != plan.identity:
        raise InputError(f"{plan.record} holds another measurement. Choose another output_dir.")
    return plan.record.exists()


def _adversarial_dir(plan: _Plan) -> Path:
    return plan.record.with_name(f"{plan.record.stem}-adversarial")


def _subject(config: Config) -> str:
    return str(config["checkpoint"] or networks.model_name(config["model"]))


def _parameters(plan: _Plan) -> int:
    return sum(p.numel() for p in plan.model.parameters())


def _untrained(config: Config, result: Result) -> list[str]:
    if config["checkpoint"] is not None or result.clean_accuracy > min(2 / result.protocol["classes"], 0.6):
        return []
    return [
        f"Clean accuracy is near chance. Does {_subject(config)} load its weights, or need checkpoint=FILE?"
    ]


def _work(config: Config, command: str, plan: _Plan | None = None) -> None:
    plan, placement = plan or _plan(config), processes.place(config["trainer"])
    if placement.world_size > 1 and not dist.is_initialized():
        # The processes meet only to merge their records, however long their shares took.
        dist.init_process_group("gloo", timeout=timedelta(days=30))
    if placement.device.type == "cuda":  # For a network that names no device of its own.
        torch.cuda.set_device(placement.device)
    line = ProgressLine(console)
    try:
        result = evaluate(
            plan.model.to(placement.device),
            plan.split,
            plan.split.labels,
            compile=config["compile"],
            progress_dir=plan.progress,
            adversarial_dir=_adversarial_dir(plan) if config["save_adversarial"] else None,
            distributed=placement.world_size > 1,
            on_progress=functools.partial(line.update, config["suite"]),
            **plan.arguments,
        )
    finally:
        line.close()
    if not placement.rank:
        context = {
            "command": command,
            "identity": plan.identity,
            "split": config["split"],
            "data": building.data_context(config["data"], plan.split, plan.splits.classes),
            "model": describe(plan.model)
            | networks.model_source(config["model"])
            | {"params": _parameters(plan)},
            "subject": _subject(config),
        }
        if result.curve:
            plot_curves({config["suite"]: result}, plan.record.with_suffix(".png"))
        for warning in (untrained := _untrained(config, result)):
            warn(warning)
        warnings = plan.warnings + untrained + result.warnings
        dataclasses.replace(result, context=context, warnings=warnings).save(plan.record)


@contextmanager
def _holding(plan: _Plan) -> Iterator[None]:
    """Hold the progress folder, and remove it afterwards unless it has chunks that are still needed."""
    with ExitStack() as after, exclusive(plan.progress):
        try:
            yield
        finally:
            if plan.record.exists() or not any(plan.progress.glob("chunk-*")):
                after.callback(shutil.rmtree, plan.progress, ignore_errors=True)


def run_evaluation(config: Config, command: str) -> None:
    """Evaluate, or go on from the finished chunks, or show the record that is there already."""
    placement, plan = processes.place(config["trainer"]), _plan(config)
    show_splits({config["split"]: plan.split}, len(plan.split.labels.unique()), plan.splits.notes)
    say(f"Model: {_subject(config)}, {_parameters(plan):,} parameters")
    for warning in plan.warnings:
        warn(warning)
    if _is_done(plan):
        say("This was measured already.")
    else:
        with nullcontext() if placement.rank else _holding(plan):
            if placement.must_spawn:
                processes.spawn(functools.partial(_work, config, command), placement.world_size)
            else:
                _work(config, command, plan)
    if not placement.rank:
        result = Result.load(plan.record)
        show_result(result, config["split"])
        say(f"{result.passes:,} passes in {result.seconds:.1f} s")
        for path in (plan.record, plan.record.with_suffix(".png"), _adversarial_dir(plan)):
            if path.exists():
                say(f"Wrote {path}")
