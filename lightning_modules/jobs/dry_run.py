"""`ra train --dry-run`: the jobs that a command would run, their sizes, and how long they might take."""

import contextlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from lightning_modules.jobs import building, networks
from lightning_modules.jobs.config import Config
from lightning_modules.jobs.imports import import_modules
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import say, show_table
from lightning_modules.runtime.progress_line import format_duration
from ra_blocks import RaNet, cost
from ra_blocks.arguments import check_size
from ra_blocks.evaluation.provenance import Counted, hardware
from ra_blocks.models.cost import measure
from ra_blocks.models.descriptions import structure

_TIMING_SECONDS = 15
_SUITE_PASSES = {"fast": 80, "pgd": 25, "aa-compact": 1100, "nares": 1250, "autoattack": 8000}
"""Roughly, for each image, where half of them stand. PGD-20 beside the suite is included."""


class _Data(NamedTuple):
    shape: tuple[int, ...]
    classes: int
    train: int
    val: int
    test: int


_PUBLISHED = {
    "cifar10": _Data((3, 32, 32), 10, 49_000, 1000, 10_000),
    "cifar100": _Data((3, 32, 32), 100, 49_000, 1000, 10_000),
    "tiny_imagenet": _Data((3, 64, 64), 200, 100_000, 5000, 5000),
    "imagenet": _Data((3, 224, 224), 1000, 1_276_042, 5125, 50_000),
}


def _survey(config: Config) -> _Data:
    """Published sets are not opened, so that a sweep can be planned before they are fetched."""
    if known := _PUBLISHED.get(building.data_name(config)):
        size = check_size("data.size", config.get("size") or known.shape[1:])
        return known._replace(shape=(3, *size), train=config["train_size"] or known.train)
    splits = building.read_splits(config).with_validation(config["val_size"], config["split_seed"])
    train, val, test = (len(split) for split in splits.present().values())
    return _Data(splits.test.image_shape, len(splits.classes), config["train_size"] or train, val, test)


def _method_passes(config: Config, data: _Data) -> int:
    """Forward and backward passes for each training image, counted on a stand-in network."""
    stand_in = Counted(nn.Sequential(nn.Flatten(), nn.Linear(math.prod(data.shape), data.classes)))
    method = building.build_method(config, stand_in)
    images, labels = torch.full((1, *data.shape), 0.5), torch.zeros(1, dtype=torch.long)
    adversarial = method.perturb(images, labels, method.eps, torch.Generator())
    attack = stand_in.passes
    method.loss(stand_in, images, adversarial, labels)
    return attack + 3 * (stand_in.passes - attack) * (2 if method.awp_gamma else 1)


def _passes(config: Config, data: _Data) -> float:
    trainer, section = config["trainer"], config["data"]
    area, done = 0.0, 0.0  # Early phases train on smaller crops.
    for phase in sorted(section["phases"] or (), key=lambda phase: phase["until"]):
        area += (phase["until"] - done) * phase["size"] ** 2 / math.prod(data.shape[1:])
        done = phase["until"]
    limit = trainer["limit_train_batches"] or 1.0
    images = min(data.train, limit * (section["batch_size"] if isinstance(limit, int) else data.train))
    epochs = trainer["max_epochs"]
    if trainer["max_steps"] > 0:
        epochs = min(epochs, trainer["max_steps"] * section["batch_size"] / images)
    validation = epochs / trainer["check_val_every_n_epoch"] * data.val * (2 + config["validation"]["steps"])
    scored = min(config["eval"]["samples"] or math.inf, getattr(data, config["eval"]["split"], 0))
    training = epochs * images * _method_passes(config, data) * (area + 1 - done)
    return training + validation + scored * _SUITE_PASSES.get(config["eval"]["suite"], 0)


class _Stopwatch:
    """Seconds for one pass of one image. Once its time is up, it scales the nearest timed network by MACs."""

    def __init__(self) -> None:
        self._timed: dict[int, float] = {}
        self._started = time.monotonic()

    def seconds(self, config: Config, data: _Data, macs: int, device: torch.device) -> float:
        if macs not in self._timed and (
            not self._timed or time.monotonic() - self._started < _TIMING_SECONDS
        ):
            model = networks.build_model(config, data.shape, data.classes).to(device).requires_grad_(False)
            count = min(
                config["data"]["batch_size"], max(int((2e11 if device.type == "cuda" else 2e9) / macs), 2)
            )
            images, times = torch.rand(count, *data.shape, device=device, requires_grad=True), []
            for _ in range(3):
                started = time.perf_counter()
                float(torch.autograd.grad(model(images).sum(), images)[0].sum())
                times.append(time.perf_counter() - started)
            self._timed[macs] = min(times) / count / 2
        nearest = min(self._timed, key=lambda other: abs(math.log(other / macs)))
        return self._timed[nearest] * macs / nearest


def show_plan(jobs: Mapping[str, Config]) -> None:
    """Nothing is written."""
    rows, total, stopwatch, surveys = [], 0.0, _Stopwatch(), dict[str, _Data]()
    twins: dict[str, list[str]] = defaultdict(list)
    for name, config in jobs.items():
        import_modules(config["imports"])
        key = json.dumps(config["data"])
        data = surveys[key] = surveys.get(key) or _survey(config["data"])
        is_ours = config["model"].get("kind") not in ("timm", "python")
        with torch.device("meta") if is_ours else contextlib.nullcontext():
            model = networks.build_model(config, data.shape, data.classes)
        if isinstance(model, RaNet):
            params, macs, ratio = vars(cost(model.spec)).values()
            rest = {key: value for key, value in config.items() if key not in ("model", "variant")}
            rates = [config["model"].get(rate) for rate in ("drop_rate", "drop_path_rate")]
            twins[json.dumps([structure(model), rest, rates])].append(name)
        else:
            (params, macs, _), ratio = measure(model.eval(), torch.zeros(1, *data.shape)), None
        placement = processes.place(config["trainer"])
        devices = placement.world_size if placement.accelerator == "cuda" else 1
        seconds = (
            stopwatch.seconds(config, data, max(macs, 1), placement.device) * _passes(config, data) / devices
        )
        total += seconds
        rows.append(
            [name, f"{params:,}", f"{macs:,}", f"{ratio:.1f}" if ratio else "–", format_duration(seconds)]
        )
    show_table(["job", "parameters", "MACs", "WD ratio", "estimated time"], rows)
    say(
        f"\n{len(jobs)} job(s), "
        f"about {format_duration(total)} one after another on {hardware(placement.device)}."
    )
    say("That is a rough estimate, from timing a few float32 passes here. Nothing was run or written.")
    for names in twins.values():
        if len(names) > 1:
            say(f"These round to the same network: {'; '.join(names)}")
