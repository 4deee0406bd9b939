"""The size of any network: by formula for a spec, and by running it for a module."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_int, suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import untouched, watching
from ra_blocks.core.registry import cached_until_registration
from ra_blocks.layers.activations import create_activation
from ra_blocks.layers.blocks import (
    BASE_WIDTH,
    CARDINALITY,
    EXPANSION,
    INVERTED_EXPANSION,
    SCALES,
    check_inverted,
    check_shortcut_kernel,
    gate_width,
    split_width,
)
from ra_blocks.layers.normalization import NORM_LAYERS, create_norm
from ra_blocks.layers.squeeze_excite import hidden_width
from ra_blocks.models.edits import EDITS
from ra_blocks.models.parts import BLOCKS, STEMS, build_block, build_stem, first_stage_stride, stem_geometry
from ra_blocks.models.presets import PRESETS, REGISTERED, SHIPPED, get_spec
from ra_blocks.models.spec import MAX_STAGES, NetworkSpec, wd_ratio
from ra_blocks.models.timm_classifier import TimmClassifier, timm_source
from ra_blocks.models.tracing import Anatomy, Unfused, noted_image_shape, stated_size, trace

Shape = tuple[int, int, int]
Network = NetworkSpec | str | nn.Module
ImageSize = int | Sequence[int] | None


@dataclass(frozen=True)
class Cost:
    """The size of a network, as `cost` returns it.

    Attributes:
        params: The number of parameters.
        macs: The multiply-accumulate operations of the convolutions, linear layers and attention, for one
            image.
        wd_ratio: The mean of width / depth over every stage but the last. It is `None` with fewer than two
            stages.

    Examples:
        >>> from ra_blocks import cost
        >>> cost("resnet50")
        Cost(params=25557032, macs=4089184256, wd_ratio=32.0)
    """

    params: int
    macs: int
    wd_ratio: float | None


# A spec, by formula. That is thousands of times as fast as building it on the meta device.


class Part(NamedTuple):
    """What a stem or stage costs, and the (channels, height, width) that it outputs."""

    params: int
    macs: int
    shape: Shape


def totals(spec: NetworkSpec, depths: tuple[int, ...], widths: tuple[int, ...]) -> tuple[int, int]:
    """The parameters and MACs of `spec` with these depths and widths. It is cheap enough for a search."""
    listed = part_costs(spec, depths, widths)
    return sum(part.params for part in listed), sum(part.macs for part in listed)


def part_costs(spec: NetworkSpec, depths: tuple[int, ...], widths: tuple[int, ...]) -> list[Part]:
    """The cost of the stem, of each stage and of the head, in that order."""
    stem, reduction = _stem(spec)
    has_formula = spec.block in _FORMULAS and spec.norm_layer in NORM_LAYERS.built_in
    block = _FORMULAS[spec.block] if has_formula else _registered_block
    listed = [stem]
    for index, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        first = block(spec, listed[-1].shape, width, 2 if index else first_stage_stride(spec, reduction))
        rest = block(spec, first.shape, width, 1)
        listed.append(
            Part(first.params + (depth - 1) * rest.params, first.macs + (depth - 1) * rest.macs, first.shape)
        )
    features, classes = listed[-1].shape[0], spec.num_classes
    has_norm = BLOCKS[spec.block].preactivation and spec.final_norm
    norm = _norm_params(spec.norm_layer, features) + _activation_params(spec.activation) if has_norm else 0
    return [*listed, Part(norm + (features + 1) * classes, features * classes, (classes, 1, 1))]


@cached_until_registration(1024)
def _norm_params(name: str, channels: int) -> int:
    if name in NORM_LAYERS.built_in:
        return 2 * channels
    with torch.device("meta"):
        return sum(p.numel() for p in create_norm(name, channels).parameters())


@cached_until_registration(64)
def _activation_params(name: str) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in create_activation(name).parameters())


@cached_until_registration(64)
def _stem(spec: NetworkSpec) -> tuple[Part, int]:
    """The stem's cost, and the factor by which it downsamples."""
    if spec.stem not in STEMS.built_in:
        with torch.device("meta"):
            module = build_stem(spec)
            return measure(module, torch.empty(1, spec.in_chans, *spec.input_size)), module.reduction
    kernel, stride, padding, pool = stem_geometry(spec)
    height, width = ((side + 2 * padding - kernel) // stride + 1 for side in spec.input_size)
    if min(height, width) < 1:
        raise InputError(f"The stem's {kernel} px kernel is larger than the {spec.input_size} input.")
    weights = kernel**2 * spec.in_chans * spec.stem_width
    norm = 0
    if not BLOCKS[spec.block].preactivation:
        norm = _norm_params(spec.norm_layer, spec.stem_width) + _activation_params(spec.stem_activation)
    shape = _strided((spec.stem_width, height, width), spec.stem_width, 2 if pool else 1)
    return Part(weights + norm, weights * height * width, shape), stride * (2 if pool else 1)


def _strided(shape: Shape, channels: int, stride: int) -> Shape:
    return channels, math.ceil(shape[1] / stride), math.ceil(shape[2] / stride)


def _projected(shape: Shape, channels: int, stride: int) -> int:
    """The channels that a block's shortcut projects to, or 0 where it is the identity."""
    return channels if stride > 1 or channels != shape[0] else 0


def _squeeze_excite(spec: NetworkSpec, channels: int, basis: int) -> tuple[int, int]:
    """The parameters and MACs of SE on `channels`, with a hidden width of `basis / se_ratio`."""
    if spec.se_ratio is None:
        return 0, 0
    hidden = hidden_width(basis, spec.se_ratio)
    weights = 2 * channels * hidden
    return weights + channels + hidden + _activation_params(spec.se_activation), weights


def _block_activations(spec: NetworkSpec, count: int) -> int:
    return (count - len(spec.omit_activations)) * _activation_params(spec.activation)


def _basic(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    channels, out = shape[0], _strided(shape, width, stride)
    weights = 9 * width * (channels + width) + channels * _projected(shape, width, stride)
    se_params, se_macs = _squeeze_excite(spec, width, width)
    params = weights + 2 * (channels + width) + se_params + _block_activations(spec, 2)
    return Part(params, weights * out[1] * out[2] + se_macs, out)


def _raw_shortcut(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    params, macs, out = _basic(spec, shape, width, stride)
    kernel = check_shortcut_kernel(spec.block_args.get("shortcut_kernel", 1))
    more = (kernel**2 - 1) * shape[0] * _projected(shape, width, stride)
    return Part(params + more, macs + more * out[1] * out[2], out)


def _post_activation(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    params, macs, out = _basic(spec, shape, width, stride)
    # Its first norm layer follows the convolution, and a projection has one too.
    return Part(params + 2 * (width - shape[0] + _projected(shape, width, stride)), macs, out)


def _robust_res(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    scales = check_int("block_args.scales", spec.block_args.get("scales", SCALES), 2)
    base_width = check_int("block_args.base_width", spec.block_args.get("base_width", BASE_WIDTH))
    groups = check_int("block_args.cardinality", spec.block_args.get("cardinality", CARDINALITY))
    split, out = split_width(width, base_width, groups), _strided(shape, EXPANSION * width, stride)
    before_stride = shape[0] * split * scales
    after_stride = (scales - 1) * 9 * split**2 // groups + split * scales * out[0]
    after_stride += shape[0] * _projected(shape, out[0], stride)
    gate = 0 if spec.se_ratio is None else 2 * out[0] * gate_width(width, spec.se_ratio)
    others = 2 * (shape[0] + split * (2 * scales - 1)) + _block_activations(spec, 3)
    if gate:
        others += 2 * out[0] + _activation_params(spec.se_activation)
    macs = before_stride * shape[1] * shape[2] + after_stride * out[1] * out[2] + gate
    return Part(before_stride + after_stride + gate + others, macs, out)


def _bottleneck(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    channels, inner = shape[0], width * spec.groups
    out = _strided(shape, inner * spec.expansion, stride)
    projected = _projected(shape, out[0], stride)
    before_stride = channels * inner
    after_stride = 9 * inner * width + inner * out[0] + channels * projected
    norms = 2 * ((2 if spec.first_norm else 1) * inner + out[0] + projected)
    se_params, se_macs = _squeeze_excite(spec, inner, channels)
    params = before_stride + after_stride + norms + se_params + _block_activations(spec, 3)
    return Part(params, before_stride * shape[1] * shape[2] + after_stride * out[1] * out[2] + se_macs, out)


def _inverted(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    options = {"expansion": INVERTED_EXPANSION, "kernel": 3, "fused": False, **spec.block_args}
    expansion, kernel, fused = check_inverted(**options)
    channels, inner, out = shape[0], shape[0] * expansion, _strided(shape, width, stride)
    widened = inner if expansion > 1 and not fused else 0
    weights = inner * (kernel**2 * (channels if fused else 1) + width)
    weights += channels * (widened + _projected(shape, width, stride))
    activations = len({1, 2 if widened else 1, 3} - set(spec.omit_activations))
    se_params, se_macs = _squeeze_excite(spec, inner, channels)
    others = 2 * (channels + widened + inner) + se_params + activations * _activation_params(spec.activation)
    return Part(weights + others, weights * out[1] * out[2] + se_macs, out)


@cached_until_registration(4096)
def _registered_block(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    with torch.device("meta"):
        return measure(build_block(spec, shape[0], width, stride, 0.0), torch.empty(1, *shape))


_FORMULAS: dict[str, Callable[[NetworkSpec, Shape, int, int], Part]] = {
    "basic": _basic,
    "raw_shortcut": _raw_shortcut,
    "post_activation": _post_activation,
    "bottleneck": _bottleneck,
    "robust_res": _robust_res,
    "inverted": _inverted,
}


# A module, by running it.


def _count_macs(module: nn.Module, images: Tensor) -> tuple[int, Any]:
    """Run `module`, and return the MACs of its convolutions and matrix products, and its output."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # The counter misses the products inside fused attention.
    with (
        untouched(module),
        sdpa_kernel(SDPBackend.MATH),
        watching(Unfused()),
        FlopCounterMode(display=False) as counter,
    ):
        output = module(images)
    return counter.get_total_flops() // 2, output


def measure(module: nn.Module, images: Tensor) -> Part:
    """Count on a built module, by running one image through it."""
    macs, output = _count_macs(module, images[:1])
    channels, height, width = (*output.shape[1:], 1, 1)[:3]
    return Part(sum(p.numel() for p in module.parameters()), macs, (channels, height, width))


def anatomy_of(module: nn.Module, input_size: ImageSize) -> Anatomy:
    traced = trace(module, input_size)
    size, noted = traced.images.shape[2:], noted_image_shape(module) or ()
    if input_size is None and size not in (stated_size(module), tuple(noted[1:])):
        try:
            trace(module, (traced.images.shape[1], 2 * size[0], 2 * size[1]))
        except InputError:
            return Anatomy(traced)  # It takes one size only, which is therefore the right one.
        raise InputError(
            "The network states no input size, and its MACs depend on that. "
            f"Pass input_size={size[0]} or another, which in `ra design` is model.input_size={size[0]}."
        )
    return Anatomy(traced)


def ratio_of(anatomy: Anatomy) -> float | None:
    return wd_ratio(anatomy.depths, anatomy.widths) if 2 <= len(anatomy.stages) <= MAX_STAGES else None


def measured_cost(anatomy: Anatomy) -> Cost:
    module = anatomy.trace.model
    return Cost(
        sum(parameter.numel() for parameter in module.parameters()),
        _count_macs(module, anatomy.trace.images.clone())[0],
        ratio_of(anatomy),
    )


def spec_or_module(network: Network, **timm_args: Any) -> NetworkSpec | nn.Module:
    """The spec of a preset's name, or the untrained model of timm or torchvision that has the name."""
    if isinstance(network, nn.Module):
        return network
    if not isinstance(network, str) or network.removeprefix("base_") in PRESETS or network in REGISTERED:
        return get_spec(network)
    if network in SHIPPED:
        return SHIPPED[network]
    network = timm_source(network) or network
    if ":" in network or timm.is_model(network):
        built: Any = TimmClassifier(network, pretrained=False, device="meta", **timm_args).network
        return (
            built.spec
            if isinstance(getattr(built, "spec", None), NetworkSpec) and not hasattr(built, EDITS)
            else built
        )
    from torchvision import models

    in_torchvision = models.list_models(models)
    if network in in_torchvision:
        with torch.random.fork_rng(devices=[]):
            return models.get_model(network, **timm_args)
    hint = suggestion(network, [*PRESETS, *REGISTERED, *timm.list_models(), *in_torchvision])
    raise InputError(
        f"Unknown model {network!r}. {hint or 'Name a preset, or a model of timm or torchvision.'}"
    )


def cost(network: Network, *, input_size: ImageSize = None) -> Cost:
    """Count the parameters and multiply-accumulates (MACs) of a network.

    A spec is counted without allocating its weights. A module is run once on one image, and left as it was.
    Its stages are the runs of residual blocks that have one output shape.

    Args:
        network: A `NetworkSpec`, any `nn.Module`, or the name of a preset, a registered spec, or a model of
            timm or torchvision.
        input_size: One side or (height, width), or for a module also (channels, height, width). `None` takes
            the size that the network states. One that states none and runs at several sizes needs it.

    Returns:
        A `Cost` with the parameters, the MACs for one image and the WD ratio.

    Examples:
        >>> import torchvision
        >>> from ra_blocks import cost
        >>> size = cost("ra_resnet50")
        >>> size.params, round(size.macs / 1e9, 2), round(size.wd_ratio, 2)
        (26143228, 6.17, 8.99)
        >>> cost(torchvision.models.resnet18())
        Cost(params=11689512, macs=1814073344, wd_ratio=74.66666666666667)
    """
    found = spec_or_module(network)
    if isinstance(found, nn.Module):
        return measured_cost(anatomy_of(found, input_size))
    spec = found if input_size is None else found.replace(input_size=input_size)
    ratio = wd_ratio(spec.depths, spec.widths) if len(spec.depths) > 1 else None
    return Cost(*totals(spec, spec.depths, spec.widths), ratio)
