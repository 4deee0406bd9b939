"""The data and the method that a config names."""

import dataclasses
import inspect
import logging
import re
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hydra.utils import get_object
from torch import nn

from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Phase, Split, Splits
from lightning_modules.data.cifar10_1 import read_cifar10_1
from lightning_modules.jobs.config import Config
from lightning_modules.methods import Method, Optimizer
from ra_blocks.arguments import check_number
from ra_blocks.attacks import PGD
from ra_blocks.attacks.threat import parse_eps
from ra_blocks.errors import InputError

_AUGMENTATION_KEYS = tuple(field.name for field in dataclasses.fields(Augmentation))
_BATCHING_KEYS = (
    "batch_size",
    "workers",
    "drop_last",
    "val_size",
    "train_size",
    "split_seed",
    "generated_share",
)
_SHARED_KEYS = (*_AUGMENTATION_KEYS, *_BATCHING_KEYS, "cifar10_1", "phases", "generated")
TRAINING_KEYS = frozenset(_SHARED_KEYS) - {"val_size", "split_seed", "cifar10_1"}
"""The data keys that have no bearing on an evaluation."""


def call(function: Callable[..., Any], group: str, *args: Any, **options: Any) -> Any:
    try:
        return function(*args, **options)
    except TypeError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        culprit = str(error).partition("(")[0].removesuffix(".__init__")
        # A constructor hands its options on to its parents. No other call in it is the config's doing.
        if frames and culprit not in [parent.__qualname__ for parent in getattr(function, "__mro__", ())]:
            raise
        if match := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise InputError(f"Unknown key '{group}.{match[1]}'.") from None
        if match := re.search(r"missing \d+ required .*arguments?: (.*)", str(error)):
            raise InputError(f"{group} needs {match[1]}.") from None
        raise


def _target(config: Mapping[str, Any], group: str) -> tuple[Any, Config]:
    options = dict(config)
    if "_target_" not in options:
        raise InputError(f"The {group} config names no _target_.")
    name = options.pop("_target_")
    logging.getLogger("hydra.utils").disabled = True  # It logs what it is about to raise.
    try:
        return get_object(name), options
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot import {group}._target_={name}: {error.__cause__ or error}.") from None


def data_name(config: Config) -> str:
    """A name without paths, fit for a model card."""
    name = str(config["_target_"]).rpartition(".")[2].removeprefix("read_")
    return f"{name} {Path(str(config['root'])).absolute().name}" if name in ("folder", "image_list") else name


def data_context(config: Config, split: Split, classes: list[str]) -> Config:
    return {"name": data_name(config), "origin": split.origin, "classes": classes}


def read_splits(config: Config) -> Splits:
    reader, options = _target(config, "data")
    accepted = inspect.signature(reader).parameters
    options = {key: value for key, value in options.items() if key not in _SHARED_KEYS or key in accepted}
    if "root" in options and options["root"] is None:
        raise InputError("data.root is not set. Add data.root=DIR.")
    splits = call(reader, "data", **options)
    if not isinstance(splits, Splits):
        raise InputError(f"{config['_target_']} must return Splits, not a {type(splits).__name__}.")
    if config["cifar10_1"] is not None:
        val = read_cifar10_1(config["cifar10_1"], download=config.get("download", False))
        if len(splits.classes) != 10:
            raise InputError(
                f"CIFAR-10.1 cannot validate {len(splits.classes)} classes. Set data.cifar10_1=null."
            )
        splits = dataclasses.replace(splits, val=val)
    return splits


def build_data(config: Config, seed: int) -> ImageData:
    augmentation = Augmentation(**{key: config[key] for key in _AUGMENTATION_KEYS})
    phases = [call(Phase, "data.phases", **phase) for phase in config["phases"] or ()]
    generated = None if config["generated"] is None else GeneratedPool(config["generated"])
    options = {key: config[key] for key in _BATCHING_KEYS}
    return ImageData(
        read_splits(config),
        augmentation=augmentation,
        phases=phases,
        generated=generated,
        seed=seed,
        **options,
    )


def build_method(config: Config, model: nn.Module) -> Method:
    eps, norm, validation = (
        parse_eps(config["eps"], config["norm"]),
        config["norm"],
        dict(config["validation"]),
    )
    ratio = validation.pop("step_ratio")
    step = None if ratio is None else check_number("validation.step_ratio", ratio, 1e-6) * eps
    schedule, schedule_options = _target(config["schedule"], "schedule")
    method, options = _target(config["method"], "method")
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(
            f"method._target_={config['method']['_target_']} is no subclass of lightning_modules.Method."
        )
    return call(
        method,
        "method",
        model,
        eps=eps,
        norm=norm,
        seed=config["seed"],
        optimizer=call(Optimizer, "optimizer", **config["optimizer"]),
        schedule=call(schedule, "schedule", **schedule_options),
        validation_attack=call(
            PGD, "validation", eps, norm=norm, step_size=step, early_stop=True, **validation
        ),
        **options,
    )
