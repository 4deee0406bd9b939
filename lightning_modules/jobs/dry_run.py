"""`ra train --dry-run`: the jobs that a command would run, their sizes, and how long they might take."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from lightning_modules.data import ImageData, Split, Splits
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.jobs.build import Job, build, build_method
from lightning_modules.jobs.compose import compose_run, load_config
from lightning_modules.jobs.config import TrainConfig
from lightning_modules.jobs.datasets import DataConfig, RunData
from lightning_modules.jobs.networks import SpecModel
from lightning_modules.jobs.overrides import Command
from lightning_modules.jobs.run_folder import check_folder, check_writable
from lightning_modules.jobs.sections import call
from lightning_modules.jobs.sweep import plan_sweep
from lightning_modules.methods import Method
from lightning_modules.runtime.console import format_duration, say, show_table, warn
from ra_blocks import Cost, RaNet, cost
from ra_blocks.attacks.objectives import input_gradient
from ra_blocks.core.arguments import check_options, check_size
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.core.passes import PassCounter
from ra_blocks.evaluation.provenance import hardware
from ra_blocks.models.cost import measure
from ra_blocks.models.descriptions import structure
from ra_blocks.records.configs import Candidate, Role, duplicate_warnings, flatten, is_under, keys_with

_TIMING_SECONDS = 15


def dry_run(command: Command) -> None:
    """Build each job as its run would, so that what would stop the run stops here. Nothing is written."""
    configs = _configs(command)
    rows, total, stopwatch, candidates = [], 0.0, _Stopwatch(), []
    for name, job in _built(configs):
        size, placement = _size(job), job.placement
        if isinstance(job.model, RaNet):
            candidates.append(Candidate(name, structure(job.model), flatten(job.config.values)))
        devices = placement.world_size if placement.accelerator == "cuda" else 1
        seconds = stopwatch.seconds(job, max(size.macs, 1)) * _passes(job) / devices
        total += seconds
        ratio = f"{size.wd_ratio:.1f}" if size.wd_ratio else "–"
        rows.append([name, f"{size.params:,}", f"{size.macs:,}", ratio, format_duration(seconds)])
    machine = hardware(placement.device)
    show_table(["job", "parameters", "MACs", "WD ratio", "estimated time"], rows)
    say(f"\n{len(rows)} job(s), about {format_duration(total)} one after another on {machine}.")
    say("That is a rough estimate, from timing a few float32 passes here. Nothing was run or written.")
    keys = {key for each in candidates for key in each.config if not is_under(key, keys_with(Role.NEUTRAL))}
    for line in duplicate_warnings(candidates, keys):
        say(line)


def _configs(command: Command) -> dict[str, TrainConfig]:
    if not command.multirun:
        config = TrainConfig.of(compose_run(command), command)
        return {str(config.output_dir): config}
    plan, configs = plan_sweep(command), {}
    if not plan.jobs:
        raise InputError("This sweeper chooses its jobs as it goes, so they cannot be listed.")
    for name, overrides in plan.jobs.items():
        values = load_config("train", overrides, command.config_dir) | {"output_dir": str(plan.folder / name)}
        configs[name] = TrainConfig.of(values, Command("train", overrides, command.config_dir), plan.folder)
    return configs


def _built(configs: Mapping[str, TrainConfig]) -> Iterator[tuple[str, Job]]:
    read_for = None
    for name, config in configs.items():
        if config.data != read_for:
            read_for, (data, is_real) = config.data, _data_or_placeholder(config.data)
        # Earlier work decides how a folder is divided.
        follows = config.folder.has_work or config.extend_from or config.init_from
        job = build(config, run_data=None if is_real and follows else RunData(data))
        if is_real:
            check_folder(config, job.record, job.previous)
        else:  # A placeholder's checksums would differ from those of any run.
            check_writable(config.folder.path)
        if type(job.method).configure_optimizers is Method.configure_optimizers:
            job.method.configure_optimizers()  # An override may need the trainer.
        yield name, job


class _Published(NamedTuple):
    side: int
    classes: int
    train: int
    test: int
    channels: int = 3


_PUBLISHED = {
    "cifar10": _Published(32, 10, 50_000, 10_000),
    "cifar100": _Published(32, 100, 50_000, 10_000),
    "mnist": _Published(28, 10, 60_000, 10_000, channels=1),
    "svhn": _Published(32, 10, 73_257, 26_032),
    "tiny_imagenet": _Published(64, 200, 100_000, 10_000),
    "imagenet": _Published(224, 1000, 1_281_167, 50_000),
}


class _BlankFiles(ImageFiles):
    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.zeros(1, dtype=torch.uint8).expand(len(rows), *self.shape[1:])


def _blank_splits(config: DataConfig) -> Splits:
    published, options = _PUBLISHED[config.name], config.options
    check_options("data", config.reader, config.reader_options(), are_keys=True)
    decoding = {"size": published.side, "channels": published.channels} | {
        k: options[k] for k in ("size", "resize", "interpolation") if k in options
    }

    def split(count: int) -> Split:
        images = call(_BlankFiles, "data", decoding, [""])
        return Split(
            images, torch.arange(count) % published.classes, rows=torch.zeros(count, dtype=torch.long)
        )

    test, val = split(published.test), None
    if options.get("halve_val"):
        test, val = test.divide(len(test) // 2, 0)
    classes = [str(label) for label in range(published.classes)]
    return Splits(classes=classes, train=split(published.train), val=val, test=test)


def _data_or_placeholder(config: DataConfig) -> tuple[ImageData, bool]:
    """The data, and whether it is real. Nothing is downloaded.

    A published set may be absent where the job would download it, or where `data.root` was not set.
    """
    if config.name not in _PUBLISHED:
        return config.build(0), True
    options = config.options
    try:
        return (config.with_options(download=False) if options.get("download") else config).build(0), True
    except MissingFileError as error:
        usual_root = load_config("train", [f"data={config.name}"])["data"]["root"]
        if not options.get("download") and options.get("root") != usual_root:
            raise
        data = config.with_options(generated=None).build(0, _blank_splits(config))
        if options.get("download"):
            say("The data is not here, so this plan takes its published sizes. A run would download it.")
        else:
            warn(f"The data is not here, so this plan takes its published sizes. A run would stop: {error}")
        return data, False


def _size(job: Job) -> Cost:
    model, shape = job.model, job.data.test_split.image_shape
    if isinstance(job.config.model, SpecModel) and not job.config.model.retrofit:
        return cost(cast(RaNet, model).spec)
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return Cost(*measure(model, torch.zeros(1, *shape))[:2], None)
    return cost(model, input_size=shape)


def _method_passes(job: Job) -> int:
    """Forward and backward passes for each training image, counted on a linear network."""
    shape, classes = job.data.test_split.image_shape, len(job.data.classes)
    network = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))
    method = build_method(job.config, network)
    images, labels = torch.full((1, *shape), 0.5), torch.zeros(1, dtype=torch.long)
    with PassCounter(network) as counter:
        adversarial = method.perturb(images, labels, method.eps, torch.Generator())
        attack = counter.passes
        method.loss(network, images, adversarial, labels)
    return attack + 3 * (counter.passes - attack) * (2 if method.awp_gamma else 1)


def _passes(job: Job) -> float:
    """Those of training, validation and scoring, at the full image size."""
    config, trainer, data = job.config, job.config.trainer, job.data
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
    epochs: float = trainer.epochs
    if trainer.max_steps > 0:
        epochs = min(epochs, trainer.max_steps * data.batch_size / images)
    scored = len(data.splits[config.eval.split])
    validated = epochs / trainer.check_val_every_n_epoch * len(data.val_split)
    return (
        epochs * images * _method_passes(job) * (area + 1 - done)
        + validated * (2 + config.validation.get("steps", 20))
        + sum(
            min(each.samples or scored, scored) * each.build().passes_per_image for each in config.eval.scores
        )
    )


class _Stopwatch:
    """Seconds for one pass of one image. Once its time is up, it scales the nearest timed network by MACs."""

    def __init__(self) -> None:
        self._timed: dict[int, float] = {}
        self._spent = 0.0

    def seconds(self, job: Job, macs: int) -> float:
        if macs not in self._timed and self._spent < _TIMING_SECONDS:
            device, data = job.placement.device, job.data
            model = job.model.train().to(device).requires_grad_(False)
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
