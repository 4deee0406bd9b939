"""The network that a config names, and its starting weights."""

import hashlib
import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_modules.data import ImageData
from lightning_modules.jobs.ablation import vary
from lightning_modules.jobs.building import call
from lightning_modules.jobs.config import Config
from lightning_modules.jobs.specs import SPEC_KINDS, build_spec
from ra_blocks.arguments import check_choice, check_number
from ra_blocks.attacks.guard import untouched
from ra_blocks.errors import InputError
from ra_blocks.evaluation.inputs import count_classes
from ra_blocks.io.files import existing_file
from ra_blocks.models.loading import read_saved_model
from ra_blocks.models.network import RaNet
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.models.weights import load_weights

logger = logging.getLogger("ra_blocks")


def model_name(config: Config) -> str:
    return str(config.get("name") or config.get("path") or config.get("file"))


def model_source(config: Config) -> Config:
    """A checksum of a model's Python file, since the same path can hold another network tomorrow."""
    if config["kind"] != "python":
        return {}
    return {"file_sha256": hashlib.sha256(existing_file(config["file"]).read_bytes()).hexdigest()}


def build_timm(config: Config, *, pretrained: bool, **data: Any) -> TimmClassifier:
    if config["name"] is None:
        raise InputError("model=timm needs model.name=NAME.")
    name = str(config["name"])
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    pretrained = pretrained if config["pretrained"] is None else config["pretrained"]
    return TimmClassifier(
        name, pretrained=pretrained, mean=config["mean"], std=config["std"], **config["args"] | data
    )


def build_from_file(config: Config) -> nn.Module:
    if config["file"] is None:
        raise InputError("model=python needs model.file=FILE.py.")
    path = existing_file(config["file"], "model.file")
    module_spec = importlib.util.spec_from_file_location(f"ra_user_{path.stem}", path)
    if module_spec is None or module_spec.loader is None:
        raise InputError(f"model.file={path} is not a Python file.")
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
        raise InputError(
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
        raise InputError(
            f"Cannot start from {saved.path}: {error}. Choose the model that it was trained as."
        ) from None
    if fresh:
        logger.warning("%s has another number of classes, so the classifier starts fresh.", saved.path)


def check_model(model: nn.Module, data: ImageData) -> None:
    with untouched(model):
        count_classes(model, data.val_split[torch.tensor([0])], torch.arange(len(data.classes)))
