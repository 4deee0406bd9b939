"""Whether two networks with the same weights compute the same function."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch
from timm.layers import DropPath
from torch import nn

from ra_blocks.attacks.classifier import ABSORBED
from ra_blocks.attacks.guard import untouched
from ra_blocks.layers.rerouting import authors_class
from ra_blocks.models.edits import EDITS
from ra_blocks.models.tracing import probe_images, tensors_in
from ra_blocks.models.weights import uncompiled_name

_IDLE_IN_EVAL = (nn.Identity, nn.modules.dropout._DropoutNd, DropPath)
_TRAINING_SETTINGS = {"training", "momentum", "drop_rate", "drop_path_rate", "grad_checkpointing"}
_OWN_ATTRIBUTES = {*vars(nn.Module()), "retrofit_report", ABSORBED, EDITS, "pretrained_cfg", "default_cfg"}


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules, by the names that they have without `torch.compile`. Its wrappers are left out."""
    found = model.named_modules(remove_duplicate=False)
    return {uncompiled_name(f"{name}.")[:-1]: layer for name, layer in found}


def _kind(layer: nn.Module) -> str:
    if isinstance(layer, _IDLE_IN_EVAL):
        return "Identity"
    return authors_class(layer).__qualname__.replace("SyncBatchNorm", "BatchNorm2d").replace("2dAct", "Act2d")


def layer_kinds(model: nn.Module) -> dict[str, str]:
    return {name: kind for name, layer in _layers(model).items() if (kind := _kind(layer)) != "Identity"}


def weightless_layers(model: nn.Module) -> dict[str, int]:
    """How many there are of each activation, pooling and other layer that a state dict does not show."""
    leaves = [layer for layer in _layers(model).values() if not (layer._modules or layer._parameters)]
    counts = Counter(
        _kind(layer) for layer in leaves if type(layer).__module__.startswith(("torch.", "timm."))
    )
    return {kind: counts[kind] for kind in sorted(counts) if kind != "Identity"}


def _setting(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.detach().cpu().double().numpy().tobytes()).hexdigest()
    is_plain = value is None or isinstance(value, int | float | str)
    return value if is_plain else getattr(value, "__qualname__", type(value).__qualname__)


def fingerprint(model: nn.Module) -> str | None:
    """A checksum of the layers and their settings, without the weights. It is `None` if a layer has hooks."""
    parts = []
    for name, layer in _layers(model).items():
        if layer._forward_hooks or layer._forward_pre_hooks:
            return None
        if not isinstance(layer, _IDLE_IN_EVAL):
            settings = vars(layer) | {
                key: layer._buffers.get(key) for key in layer._non_persistent_buffers_set
            }
            keys = sorted(settings.keys() - _OWN_ATTRIBUTES - _TRAINING_SETTINGS)
            shapes = [None if p is None else tuple(p.shape) for p in layer._parameters.values()]
            parts.append((name, _kind(layer), shapes, [(key, _setting(settings[key])) for key in keys]))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def gives_same_outputs(model: nn.Module, twin: nn.Module, image_shape: Sequence[int]) -> bool:
    images = probe_images(model, image_shape, count=2)
    twin.to(images.device, images.dtype)
    with (
        untouched(model),
        untouched(twin),
        torch.no_grad(),
        torch.autocast(images.device.type, enabled=False),
    ):
        outputs, wanted = tensors_in(twin(images.clone())), tensors_in(model(images.clone()))
    tolerance = max(1e-5, 8 * torch.finfo(images.dtype).eps)
    return [t.shape for t in outputs] == [t.shape for t in wanted] and all(
        (found - expected).abs().max() <= tolerance * expected.abs().max()
        for found, expected in zip(outputs, wanted, strict=True)
    )
