"""The spec that comes closest to a residual network that somebody else built."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ra_blocks.core.errors import InputError
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.normalize import Normalize
from ra_blocks.models.anatomy import Anatomy
from ra_blocks.models.presets import IMAGENET_STATISTICS
from ra_blocks.models.spec import NetworkSpec


def _normalisation(model: nn.Module) -> Mapping[str, Any]:
    """The `mean` and `std` that the network applies to pixels itself, or else that it expects a loader to."""
    for layer in model.modules():
        if isinstance(layer, Normalize):
            return {"mean": layer._mean, "std": layer._std}
    is_from_torchvision = type(model).__module__.startswith("torchvision.")
    return getattr(model, "pretrained_cfg", IMAGENET_STATISTICS if is_from_torchvision else {})


def nearest_spec(anatomy: Anatomy) -> NetworkSpec:
    """The spec most like a traced network. It is exact for torchvision's ResNets, ResNeXts and wide ones."""
    trace = anatomy.trace
    blocks = [residual for residual in anatomy.residuals if residual.convs]
    if len(anatomy.stages) < 2 or 2 * len(blocks) < len(anatomy.residuals):
        raise InputError(
            f"A {type(trace.model).__name__} has no stages of convolutional residual blocks to redesign. "
            "To apply the other principles to it, use ra_blocks.retrofit."
        )
    last, (_, channels, *size) = anatomy.stages[-1][-1], trace.images.shape
    fields: dict[str, Any] = {"block": "basic"}
    if last.is_bottleneck:
        expansion = max(round(last.shape[0] / (last.width * last.groups)), 1)
        fields = {"block": "bottleneck", "groups": last.groups, "expansion": expansion}
    elif any(user.kink or user.function in ("silu", "gelu") for user in blocks[0].total.users):
        fields = {"block": "post_activation"}
    stated = _normalisation(trace.model)
    fields |= {key: stated[key] for key in ("mean", "std") if len(stated.get(key, ())) in (1, channels)}
    logits = trace.outputs[0] if trace.outputs else trace.images
    return NetworkSpec(
        depths=anatomy.depths,
        widths=anatomy.widths,
        stem=anatomy.stem_kind,
        stem_width=anatomy.stem_width,
        activation=next((name for name in anatomy.activations if name in ACTIVATIONS), "relu"),
        se_ratio=anatomy.se_ratio,
        padding="symmetric",
        in_chans=channels,
        num_classes=logits.shape[1] if logits.dim() == 2 else 0,
        input_size=(size[0], size[1]),
        **fields,
    )
