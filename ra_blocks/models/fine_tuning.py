"""Start a network from weights that were trained for other classes, channels or image sizes.

The steps are those of timm's `load_pretrained`. That stops checking the tensors once the classes differ, and
so would take a ResNet-34 for a ResNet-18. Here, whatever was not adapted must fit.
"""

import copy
import inspect
import re
import sys
from contextlib import suppress
from typing import Any

import timm
import torch
from timm.models import adapt_input_conv, model_entrypoint
from torch import nn
from torch.nn.parameter import is_lazy

from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.models.descriptions import describe_as_built, differences
from ra_blocks.models.edits import edits_of
from ra_blocks.models.loading import SavedModel, converted_for, read_saved_model
from ra_blocks.models.network import RaNet
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.models.weights import (
    MisfitError,
    Weights,
    is_trained,
    load_weights,
    named_as,
    prefixed_as,
    uncompiled,
    unprefixed,
)

_FILTERS = ("checkpoint_filter_fn", "checkpoint_filter_fn_classifier", "_filter_torchvision_pretrained")
FRESH = "the classifier starts fresh"
_PRETRAINING_PART = re.compile(r"aux|head|projec|predict|decoder|mask_token|fc$|classifier", re.IGNORECASE)


def _converted_by_timm(network: Any, weights: Weights, saved: SavedModel) -> Weights:
    """`weights` after the function with which timm renames and resizes this family's checkpoints."""
    name = getattr(network, "pretrained_cfg", {}).get("architecture", "")
    family = vars(sys.modules[model_entrypoint(name).__module__]) if timm.is_model(name) else {}
    convert = next((family[key] for key in _FILTERS if key in family), None)
    if convert is None:
        return weights
    view = copy.copy(network)  # timm reads from this the grid that position embeddings were trained on.
    view.pretrained_model_args = {"img_size": saved.header.get("model", {}).get("input_size")}
    accepted = inspect.signature(convert).parameters
    arguments = (dict(weights), view)[: len(accepted)]
    options = {"adapt_layer_scale": True} if "adapt_layer_scale" in accepted else {}
    # It fails in any of these ways on another architecture's tensors, which the strict load then names.
    with suppress(AssertionError, AttributeError, LookupError, RuntimeError, ValueError):
        return convert(*arguments, **options)
    return weights


def _end_layers(network: nn.Module, key: str) -> list[str]:
    """The names of the `first_conv` or the `classifier`, as timm's config has them or by their place."""
    if named := getattr(network, "pretrained_cfg", {}).get(key):
        listed = [named] if isinstance(named, str) else list(named)
        # A retrofit can have moved them.
        if present := [name for name in listed if f"{name}.weight" in network.state_dict()]:
            return present
    layers = [name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return layers[:1] if key == "first_conv" else layers[-1:]


def _classifiers(model: nn.Module) -> list[Any]:
    network = model.network if type(model) is TimmClassifier else model
    layers: Any = map(network.get_submodule, _end_layers(network, "classifier"))
    return [layer for layer in layers if not is_lazy(layer.weight)]


def _is_new(layer: Any) -> bool:
    """PyTorch's new weights fill a range exactly, timm gives a new bias one value, and we start at zero."""
    reach = float(layer.weight.detach().abs().max()) * layer.weight[0].numel() ** 0.5
    is_level = layer.bias is not None and len(layer.bias) > 1 and layer.bias.amin() == layer.bias.amax()
    return reach == 0 or 0.9 < reach <= 1 or bool(is_level)


def has_new_classifier(model: nn.Module) -> bool:
    """Whether the network is trained, and its last layer is not."""
    return is_trained(model) and any(map(_is_new, _classifiers(model)))


def zero_classifier(model: nn.Module) -> None:
    """A new last layer with random weights would send noise into the trained ones in the first updates."""
    for layer in _classifiers(model):
        nn.init.zeros_(layer.weight)


def _adapt_channels(network: nn.Module, weights: Weights) -> list[str]:
    own, adapted = network.state_dict(), []
    for layer in _end_layers(network, "first_conv"):
        wanted, found = own.get(name := f"{layer}.weight"), weights.get(name)
        if wanted is None or found is None or is_lazy(wanted) or not wanted.dim() == found.dim() == 4:
            continue
        if wanted.shape != found.shape and wanted[:, 0].shape == found[:, 0].shape:
            # A stem that moves space to depth has several inputs for each channel.
            channels = getattr(network, "in_chans", wanted.shape[1])
            before = max(found.shape[1] * channels // wanted.shape[1], 1)
            with suppress(NotImplementedError):
                weights[name] = adapt_input_conv(channels, found, before)
                adapted.append(f"{layer} goes from {before} to {channels} input channel(s)")
    return adapted


def _adapt_classes(network: nn.Module, weights: Weights) -> list[str]:
    own, adapted, fresh = network.state_dict(), [], []
    offset = getattr(network, "pretrained_cfg", {}).get("label_offset", 0)
    if getattr(network, "num_classes", None) == 0:  # A backbone of timm's.
        spare = [
            name for name in weights if name not in own and _PRETRAINING_PART.match(name.partition(".")[0])
        ]
        for name in spare:
            del weights[name]
        return [f"{some_of(spare)} left out"] if spare else []
    for layer in _end_layers(network, "classifier"):
        wanted, found = own.get(name := f"{layer}.weight"), weights.get(name)
        if wanted is None or is_lazy(wanted) or (found is not None and found.shape == wanted.shape):
            continue
        names = [key for key in own if key.startswith(f"{layer}.")]
        if found is not None and offset and found[offset:].shape == wanted.shape:
            weights |= {key: weights[key][offset:] for key in names if key in weights}
            adapted.append(f"{layer} loses the background class")
        else:
            weights |= {key: own[key] for key in names}
            fresh.append(layer)
    if not fresh:
        return adapted
    parts = {name.partition(".")[0] for name in own}
    spare = [
        name
        for name in weights
        if ((part := name.partition(".")[0]) not in parts and _PRETRAINING_PART.match(part))
        or (name not in own and name.startswith(tuple(f"{layer}." for layer in fresh)))
    ]
    for name in spare:
        del weights[name]
    return [*adapted, FRESH, *([f"{some_of(spare)} left out"] if spare else [])]


def _load_adapted(network: nn.Module, given: Weights, saved: SavedModel) -> list[str]:
    own = network.state_dict()
    if not own.keys() & given.keys():
        given = named_as(network, prefixed_as(own, unprefixed(given)))
    with suppress(MisfitError):
        load_weights(network, given)
        return []
    weights, adapted = copy.copy(_converted_by_timm(network, given, saved)), []
    if weights.keys() != given.keys():
        adapted.append("the tensors have timm's names")
    kept = [name for name in weights if name in given and isinstance(given[name], torch.Tensor)]
    if resized := [name for name in kept if weights[name].shape != given[name].shape]:
        adapted.append(f"{some_of(resized)} resized")
    adapted += _adapt_channels(network, weights) + _adapt_classes(network, weights)
    load_weights(network, weights)
    return adapted


def start_from(model: nn.Module, path: PathLike | SavedModel) -> str:
    """Fill a network with trained weights to fine-tune, as `init_from=` does.

    It adapts what timm adapts in pretrained weights: a missing classifier or one for other classes, the
    number of input channels, position embeddings for another image size, and older names of tensors. Unlike
    `load_model`, it accepts a network that has other activations or another normalisation.

    Args:
        model: The network, which is changed in place.
        path: Anything that `load_model` reads.

    Returns:
        One line that says what was adapted.

    Raises:
        InputError: If the weights are those of another architecture. The network is then left as it was.

    Examples:
        >>> from ra_blocks import RaNet, start_from
        >>> line = start_from(RaNet("ra_wrn_mini", num_classes=3), "ra_wrn_mini.cifar10")
        >>> line.partition(" Adapted: ")[2]
        'the classifier starts fresh.'
    """
    saved = path if isinstance(path, SavedModel) else read_saved_model(path, infer=False)
    model = uncompiled(model)
    network = model.network if type(model) is TimmClassifier else model
    converted = converted_for(model, saved)
    weights = converted_for(network, saved).weights if type(network) is RaNet else converted.weights
    try:
        with torch.random.fork_rng(devices=[]):
            adapted = _load_adapted(network, named_as(network, weights), saved)
    except MisfitError as error:
        retrofit = ", with its model.retrofit" if saved.header.get("retrofitted") else ""
        if not retrofit and any(map(edits_of, model.modules())):
            retrofit = ", and call start_from before retrofit"
        raise InputError(
            f"Cannot start from {saved.path}: {error}. Choose the model that it was trained as{retrofit}."
        ) from None
    line = f"Starting from {saved.path}." + (f" Adapted: {'; '.join(adapted)}." if adapted else "")
    with suppress(InputError):  # They may have been trained with a part that is not registered here.
        if changed := differences(converted.header["model"], describe_as_built(model)):
            line += f" The weights were trained with {'; '.join(changed)}."
    return line
