"""The network as a run starts with it: its initial weights, and its retrofit."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_modules.data import ImageData
from lightning_modules.jobs.config.ablations import with_spec
from lightning_modules.jobs.config.model import TimmModel
from lightning_modules.jobs.config.train import TrainConfig
from ra_blocks.attacks.guard import untouched
from ra_blocks.core.arguments import check_size
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.evaluation.wrappers import count_classes
from ra_blocks.models.loading import SavedModel, read_saved_model
from ra_blocks.models.network import RaNet
from ra_blocks.models.spec import STEMS, as_saved
from ra_blocks.models.weights import load_weights

logger = logging.getLogger("ra_blocks")


def starting_network(config: TrainConfig, checkpoint: Path | None, data: ImageData) -> nn.Module:
    """The network, once it has shown that it takes the data's images at every size.

    `checkpoint` is the one that the run goes on from.
    """
    shape, classes = data.test_split.image_shape, len(data.classes)
    sizes = [size for phase in data.phases if (size := check_size("size", phase.size)) != tuple(shape[1:])]
    model = _with_initial_weights(
        config, checkpoint, config.build_model(shape, classes, any_size=bool(sizes)), shape
    )
    with untouched(model):
        count_classes(model, data.val_split[torch.tensor([0])], torch.arange(classes))
        for size in sizes:
            try:
                model(torch.zeros(1, shape[0], *size))
            except (AssertionError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"{config.model.label} cannot take the {size[0]}×{size[1]} px images of data.phases "
                    f"({first_line(error)}). Give that phase another size, or set 'data.phases=[]'."
                ) from error
    return model


def initial_weights(config: TrainConfig) -> str:
    """What the run's first step starts from, in a few words."""
    if config.init_from is not None:
        return f"weights loaded from {config.init_from}"
    return config.model.weights(pretrained=False)


def random_start_warnings(config: TrainConfig) -> list[str]:
    """A warning for a run that looks like fine-tuning, and is not."""
    model = config.model
    if config.init_from is not None or not (isinstance(model, TimmModel) and model.may_lack_weights):
        return []
    return [
        f"{model.label} starts from RANDOM weights. To fine-tune its pretrained ones, add "
        "model.pretrained=true. To train from scratch without this warning, add model.pretrained=false."
    ]


def _with_initial_weights(
    config: TrainConfig, checkpoint: Path | None, model: nn.Module, image_shape: Sequence[int]
) -> nn.Module:
    retrofit = config.model.retrofit
    if type(model) is RaNet and model.spec.stem not in STEMS.built_in and checkpoint is not None:
        model = _as_begun(config, model, checkpoint)
    saved = None if config.init_from is None else read_saved_model(config.init_from, infer=False)
    # Weights go into the network that they were trained in: before the retrofit, unless they have had one.
    is_retrofitted = saved is not None and saved.header.get("retrofitted", False)
    if saved is not None and not is_retrofitted:
        start_from(model, saved)
    if retrofit is not None:
        model = retrofit.apply(model, tuple(image_shape))
    if saved is not None and is_retrofitted:
        start_from(model, saved)
    return model


def _as_begun(config: TrainConfig, model: RaNet, checkpoint: Path) -> RaNet:
    """A run that release 0.1 began keeps that release's first stride after a registered stem."""
    stated = read_saved_model(checkpoint, infer=False).header["model"].get("spec")
    if stated is None or model.spec.first_stride is not None:
        return model
    stride = stated["first_stride"] if "first_stride" in stated else as_saved(model.spec, {}).first_stride
    return model if stride is None else with_spec(config.model).build(model.spec.replace(first_stride=stride))


def start_from(model: nn.Module, saved: SavedModel) -> None:
    """Load trained weights. Only a classifier for another number of classes is left as it is."""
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
    except InputError as error:
        retrofit = ", with its model.retrofit" if saved.header.get("retrofitted") else ""
        raise InputError(
            f"Cannot start from {saved.path}: {error}. Choose the model that it was trained as{retrofit}."
        ) from None
    if fresh:
        logger.warning("%s has another number of classes, so the classifier starts fresh.", saved.path)
