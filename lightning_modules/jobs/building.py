"""The objects that a config names."""

import dataclasses
import importlib
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn

from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Phase, Splits, read_cifar10_1
from lightning_modules.jobs.ablation import vary
from lightning_modules.jobs.config import Config
from lightning_modules.jobs.specs import SPEC_KINDS, build_spec
from lightning_modules.methods import Method, Optimizer
from ra_blocks.arguments import check_choice, check_number
from ra_blocks.attacks import PGD
from ra_blocks.attacks.guard import untouched
from ra_blocks.attacks.threat import parse_eps
from ra_blocks.evaluation.inputs import count_classes
from ra_blocks.files import existing_file
from ra_blocks.models.loading import read_saved_model
from ra_blocks.models.network import RaNet
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.models.weights import load_weights

logger = logging.getLogger("ra_blocks")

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


def call(function: Callable[..., Any], group: str, *args: Any, **options: Any) -> Any:
    try:
        return function(*args, **options)
    except TypeError as error:
        if match := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise ValueError(f"Unknown key '{group}.{match[1]}'.") from None
        if match := re.search(r"missing \d+ required .*arguments?: (.*)", str(error)):
            raise ValueError(f"{group} needs {match[1]}.") from None
        raise


def _target(config: Mapping[str, Any], group: str) -> tuple[Any, Config]:
    options = dict(config)
    if "_target_" not in options:
        raise ValueError(f"The {group} config names no _target_.")
    name = options.pop("_target_")
    logging.getLogger("hydra.utils").disabled = True  # It logs what it is about to raise.
    try:
        return get_object(name), options
    except (ImportError, ValueError) as error:
        raise ValueError(f"Cannot import {group}._target_={name}: {error.__cause__ or error}.") from None


def data_name(config: Config) -> str:
    """A name without paths, fit for a model card."""
    name = str(config["_target_"]).rpartition(".")[2].removeprefix("read_")
    return f"{name} {Path(str(config['root'])).absolute().name}" if name in ("folder", "image_list") else name


def read_splits(config: Config) -> Splits:
    reader, options = _target(config, "data")
    accepted = inspect.signature(reader).parameters
    options = {key: value for key, value in options.items() if key not in _SHARED_KEYS or key in accepted}
    if "root" in options and options["root"] is None:
        raise ValueError("data.root is not set. Add data.root=DIR.")
    splits = call(reader, "data", **options)
    if not isinstance(splits, Splits):
        raise ValueError(f"{config['_target_']} must return Splits, not a {type(splits).__name__}.")
    if config["cifar10_1"] is not None:
        val = read_cifar10_1(config["cifar10_1"], download=config.get("download", False))
        if len(splits.classes) != 10:
            raise ValueError(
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


def model_name(config: Config) -> str:
    return str(config.get("name") or config.get("path") or config.get("file"))


def build_timm(config: Config, *, pretrained: bool, **data: Any) -> TimmClassifier:
    if config["name"] is None:
        raise ValueError("model=timm needs model.name=NAME.")
    name = str(config["name"])
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    pretrained = pretrained if config["pretrained"] is None else config["pretrained"]
    return TimmClassifier(
        name, pretrained=pretrained, mean=config["mean"], std=config["std"], **config["args"] | data
    )


def build_from_file(config: Config) -> nn.Module:
    if config["file"] is None:
        raise ValueError("model=python needs model.file=FILE.py.")
    path = existing_file(config["file"], "model.file")
    module_spec = importlib.util.spec_from_file_location(f"ra_user_{path.stem}", path)
    if module_spec is None or module_spec.loader is None:
        raise ValueError(f"model.file={path} is not a Python file.")
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(path.resolve().parent))
    module_spec.loader.exec_module(module)
    names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
    model = call(
        getattr(module, check_choice("model.function", config["function"], names)),
        "model.args",
        **config["args"],
    )
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{config['function']}() in {path} must return an nn.Module, not a {type(model).__name__}."
        )
    return model


def network_spec(config: Config, image_shape: Sequence[int], classes: int) -> NetworkSpec:
    """The spec that a whole config trains on such data."""
    spec = build_spec(config["model"], image_shape[0])
    return vary(config, spec.replace(num_classes=classes, input_size=list(image_shape[1:])))


def build_model(config: Config, image_shape: Sequence[int], classes: int) -> nn.Module:
    model, channels, size = config["model"], image_shape[0], list(image_shape[1:])
    kind = check_choice("model.kind", model.get("kind"), (*SPEC_KINDS, "timm", "python"))
    if kind == "timm" and config["variant"] is None:
        return build_timm(model, pretrained=False, in_chans=channels, num_classes=classes, input_size=size)
    if kind == "python" and config["variant"] is None:
        return build_from_file(model)
    spec = network_spec(config, image_shape, classes)
    drop_rate = check_number("model.drop_rate", model["drop_rate"], 0, 1)
    return RaNet(spec, drop_rate=drop_rate, drop_path_rate=model["drop_path_rate"])


def start_from(model: nn.Module, path: str) -> None:
    """Load trained weights. Only a classifier for another number of classes is left as it is."""
    saved = read_saved_model(path, infer=False)
    weights, own = saved.for_network(model), model.state_dict()
    network: Any = getattr(model, "network", model)
    head = network.get_classifier() if hasattr(network, "get_classifier") else nn.Identity()
    head_tensors = set(head.parameters())
    fresh = [
        n
        for n, p in model.named_parameters()
        if p in head_tensors and n in weights and weights[n].shape != p.shape
    ]
    try:
        load_weights(model, weights | {name: own[name] for name in fresh})
    except ValueError as error:
        raise ValueError(
            f"Cannot start from {saved.path}: {error}. Choose the model that it was trained as."
        ) from None
    if fresh:
        logger.warning("%s has another number of classes, so the classifier starts fresh.", saved.path)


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
        raise ValueError(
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


def check_model(model: nn.Module, data: ImageData) -> None:
    with untouched(model):
        count_classes(model, data.val_split[torch.tensor([0])], torch.arange(len(data.classes)))
