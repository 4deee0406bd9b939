"""`ra train --dry-run`: the jobs that a command would run, their sizes, and how long they might take."""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import torch
from torch import nn

from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.model import SpecModel
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.absent_data import data_for_plan
from lightning_modules.jobs.train.folder import check_folder, check_writable
from lightning_modules.jobs.train.reading import RunData
from lightning_modules.jobs.train.training import Job, Training
from lightning_modules.methods import Method
from lightning_modules.runtime.console import format_duration, say, show_table, warn
from ra_blocks import Cost, RaNet, cost
from ra_blocks.attacks.objectives import input_gradient
from ra_blocks.core.arguments import check_size
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.provenance import hardware
from ra_blocks.evaluation.wrappers import Counted
from ra_blocks.models.cost import measure
from ra_blocks.models.descriptions import structure
from ra_blocks.records.keys import Role, flatten, is_under, keys_with
from ra_blocks.records.twins import Candidate, twin_warnings

_TIMING_SECONDS = 15


def _checked(jobs: Mapping[str, Values], in_sweep: bool) -> Iterator[tuple[str, Training]]:
    """Each job as its run would build it, so that what would stop the run stops here."""
    read_for = None
    for name, values in jobs.items():
        config, folder = TrainConfig.parse(values), RunFolder(Path(values["output_dir"]))
        if config.data != read_for:
            read_for, (data, is_real) = config.data, data_for_plan(config.data)
        training = Training(Job(config, folder), RunData(data), is_real=is_real)
        if is_real:
            check_folder(folder, training.record, in_sweep=in_sweep)
        else:  # A stand-in's checksums would differ from those of any run.
            check_writable(folder.path)
        if type(training.method).configure_optimizers is Method.configure_optimizers:
            training.method.configure_optimizers()  # An override may need the trainer.
        yield name, training


def _size(training: Training) -> Cost:
    model, shape = training.model, training.data.test_split.image_shape
    if isinstance(training.config.model, SpecModel) and not training.config.model.retrofit:
        return cost(cast(RaNet, model).spec)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return Cost(*measure(model, torch.zeros(1, *shape))[:2], None)
    return cost(model, input_size=shape)


def _method_passes(training: Training) -> int:
    """Forward and backward passes for each training image, counted on a linear network."""
    shape, classes = training.data.test_split.image_shape, len(training.data.classes)
    counted = Counted(nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes)))
    method = training.config.build_method(counted)
    images, labels = torch.full((1, *shape), 0.5), torch.zeros(1, dtype=torch.long)
    adversarial = method.perturb(images, labels, method.eps, torch.Generator())
    attack = counted.passes
    method.loss(counted, images, adversarial, labels)
    return attack + 3 * (counted.passes - attack) * (2 if method.awp_gamma else 1)


def _passes(training: Training) -> float:
    """Those of training, validation and scoring, at the full image size."""
    config, trainer, data = training.config, training.config.trainer, training.data
    area, done = 0.0, 0.0  # Early phases train on smaller crops.
    for phase in data.phases:
        area += (
            (phase.until - done)
            * math.prod(check_size("size", phase.size))
            / math.prod(data.test_split.image_shape[1:])
        )
        done = phase.until
    limit, available = trainer.limit_train_batches or 1.0, len(data.train_split)
    images = min(available, limit * (data.batch_size if isinstance(limit, int) else available))
    epochs: float = trainer.max_epochs
    if trainer.max_steps > 0:
        epochs = min(epochs, trainer.max_steps * data.batch_size / images)
    validated = epochs / trainer.check_val_every_n_epoch * len(data.val_split)
    return (
        epochs * images * _method_passes(training) * (area + 1 - done)
        + validated * (2 + config.validation.get("steps", 20))
        + training.scoring.passes()
    )


class _Stopwatch:
    """Seconds for one pass of one image. Once its time is up, it scales the nearest timed network by MACs."""

    def __init__(self) -> None:
        self._timed: dict[int, float] = {}
        self._spent = 0.0

    def seconds(self, training: Training, macs: int) -> float:
        if macs not in self._timed and self._spent < _TIMING_SECONDS:
            device, data = training.placement.device, training.data
            model = training.model.train().to(device).requires_grad_(False)
            count = min(data.batch_size, max(int((2e11 if device.type == "cuda" else 2e9) / macs), 2))
            images = torch.rand(count, *data.test_split.image_shape, device=device, requires_grad=True)
            times = []
            for _ in range(3):
                started = time.perf_counter()
                float(input_gradient(model, images, lambda logits: logits.sum(1))[2].sum())
                times.append(time.perf_counter() - started)
            self._timed[macs], self._spent = min(times) / count / 2, self._spent + sum(times)
        nearest = min(self._timed, key=lambda other: abs(math.log(other / macs)))
        return self._timed[nearest] * macs / nearest


def show_plan(jobs: Mapping[str, Values], *, in_sweep: bool = False) -> None:
    """Nothing is written."""
    rows, total, stopwatch, candidates = [], 0.0, _Stopwatch(), []
    cautions: list[str] = []
    for name, training in _checked(jobs, in_sweep):
        cautions += training.start_warnings
        size, placement = _size(training), training.placement
        if isinstance(training.model, RaNet):
            candidates.append(Candidate(name, structure(training.model), flatten(training.config.values)))
        devices = placement.world_size if placement.accelerator == "cuda" else 1
        seconds = stopwatch.seconds(training, max(size.macs, 1)) * _passes(training) / devices
        total += seconds
        ratio = f"{size.wd_ratio:.1f}" if size.wd_ratio else "–"
        rows.append([name, f"{size.params:,}", f"{size.macs:,}", ratio, format_duration(seconds)])
    show_table(["job", "parameters", "MACs", "WD ratio", "estimated time"], rows)
    machine = hardware(placement.device)
    say(f"\n{len(jobs)} job(s), about {format_duration(total)} one after another on {machine}.")
    say("That is a rough estimate, from timing a few float32 passes here. Nothing was run or written.")
    for caution in dict.fromkeys(cautions):
        warn(caution)
    keys = {key for candidate in candidates for key in candidate.config}
    for warning in twin_warnings(
        candidates, (key for key in keys if not is_under(key, keys_with(Role.NEUTRAL)))
    ):
        say(warning)
