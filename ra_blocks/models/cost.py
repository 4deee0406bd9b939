"""Parameters and multiply-accumulates of a spec, without allocating weights."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ra_blocks.errors import InputError
from ra_blocks.layers.activations import create_activation
from ra_blocks.layers.squeeze_excite import hidden_width
from ra_blocks.models.parts import BLOCKS, BUILT_IN_STEMS, STEMS, first_stage_stride, stem_geometry
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import NetworkSpec, wd_ratio

Shape = tuple[int, int, int]


class Part(NamedTuple):
    """What a stem or stage costs, and the (channels, height, width) that it outputs."""

    params: int
    macs: int
    shape: Shape


@dataclass(frozen=True)
class Cost:
    """The size of a network, as `cost` returns it.

    Attributes:
        params: The number of parameters.
        macs: The multiply-accumulate operations of the convolutions and linear layers, for one image of
            the spec's `input_size`.
        wd_ratio: The mean of width / depth over every stage but the last. It is `None` for a single stage.

    Examples:
        >>> from ra_blocks import cost
        >>> cost("resnet50")
        Cost(params=25557032, macs=4089184256, wd_ratio=32.0)
    """

    params: int
    macs: int
    wd_ratio: float | None


def cost(network: NetworkSpec | str) -> Cost:
    """Count the parameters and multiply-accumulates (MACs) of a network, without allocating its weights.

    Built-in parts are counted by formula. A registered block or stem is built and run on the meta device.

    Args:
        network: A `NetworkSpec`, or the name of a preset or registered spec.

    Returns:
        A `Cost` with the parameters, the MACs for one image and the WD ratio.

    Examples:
        >>> from ra_blocks import cost
        >>> size = cost("ra_resnet50")
        >>> size.params, round(size.macs / 1e9, 2), round(size.wd_ratio, 2)
        (26143228, 6.17, 8.99)
    """
    spec = get_spec(network)
    ratio = wd_ratio(spec.depths, spec.widths) if len(spec.depths) > 1 else None
    return Cost(*totals(spec, spec.depths, spec.widths), ratio)


def totals(spec: NetworkSpec, depths: tuple[int, ...], widths: tuple[int, ...]) -> tuple[int, int]:
    """The parameters and MACs of `spec` with these depths and widths. It is cheap enough for a search."""
    listed = parts(spec, depths, widths)
    return sum(part.params for part in listed), sum(part.macs for part in listed)


def parts(spec: NetworkSpec, depths: tuple[int, ...], widths: tuple[int, ...]) -> list[Part]:
    """The cost of the stem, of each stage and of the head, in that order."""
    stem, reduction = _stem(spec)
    block = _FORMULAS.get(spec.block, _registered_block)
    listed = [stem]
    for index, (depth, width) in enumerate(zip(depths, widths, strict=True)):
        first = block(spec, listed[-1].shape, width, 2 if index else first_stage_stride(spec, reduction))
        rest = block(spec, first.shape, width, 1)
        listed.append(
            Part(first.params + (depth - 1) * rest.params, first.macs + (depth - 1) * rest.macs, first.shape)
        )
    features, classes = listed[-1].shape[0], spec.num_classes
    norm = 2 * features + _activation_params(spec.activation) if BLOCKS[spec.block].preactivation else 0
    return [*listed, Part(norm + (features + 1) * classes, features * classes, (classes, 1, 1))]


def measure(module: nn.Module, images: Tensor) -> Part:
    """Count on a built module, by running one image through it."""
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        output = module(images[:1])
    macs = counter.get_total_flops() // 2
    channels, height, width = (*output.shape[1:], 1, 1)[:3]
    return Part(sum(p.numel() for p in module.parameters()), macs, (channels, height, width))


@functools.cache
def _activation_params(name: str) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in create_activation(name).parameters())


@functools.lru_cache(maxsize=64)
def _stem(spec: NetworkSpec) -> tuple[Part, int]:
    if spec.stem not in BUILT_IN_STEMS:
        with torch.device("meta"):
            module = STEMS[spec.stem](spec).eval()
            return measure(module, torch.empty(1, spec.in_chans, *spec.input_size)), cast(
                int, module.reduction
            )
    kernel, stride, padding, pool = stem_geometry(spec)
    height, width = ((side + 2 * padding - kernel) // stride + 1 for side in spec.input_size)
    if min(height, width) < 1:
        raise InputError(f"The stem's {kernel} px kernel is larger than the {spec.input_size} input.")
    weights = kernel**2 * spec.in_chans * spec.stem_width
    bare = BLOCKS[spec.block].preactivation
    norm = 0 if bare else 2 * spec.stem_width + _activation_params(spec.stem_activation)
    shape = _strided((spec.stem_width, height, width), spec.stem_width, 2 if pool else 1)
    return Part(weights + norm, weights * height * width, shape), stride * (2 if pool else 1)


def _strided(shape: Shape, channels: int, stride: int) -> Shape:
    return channels, math.ceil(shape[1] / stride), math.ceil(shape[2] / stride)


def _squeeze_excite(spec: NetworkSpec, channels: int, basis: int) -> tuple[int, int]:
    if spec.se_ratio is None:
        return 0, 0
    hidden = hidden_width(basis, spec.se_ratio)
    weights = 2 * channels * hidden
    return weights + channels + hidden + _activation_params(spec.se_activation), weights


def _block_activations(spec: NetworkSpec, count: int) -> int:
    return (count - len(spec.omit_activations)) * _activation_params(spec.activation)


def _basic(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    channels, out = shape[0], _strided(shape, width, stride)
    weights = 9 * width * (channels + width) + (channels * width if out != shape or stride > 1 else 0)
    se_params, se_macs = _squeeze_excite(spec, width, width)
    params = weights + 2 * (channels + width) + se_params + _block_activations(spec, 2)
    return Part(params, weights * out[1] * out[2] + se_macs, out)


def _bottleneck(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    channels, inner = shape[0], width * spec.groups
    out = _strided(shape, inner * spec.expansion, stride)
    projects = out != shape or stride > 1
    before_stride = channels * inner
    after_stride = 9 * inner * width + inner * out[0] + projects * channels * out[0]
    norms = 2 * ((1 + spec.first_norm) * inner + (1 + projects) * out[0])
    se_params, se_macs = _squeeze_excite(spec, inner, channels)
    params = before_stride + after_stride + norms + se_params + _block_activations(spec, 3)
    return Part(params, before_stride * shape[1] * shape[2] + after_stride * out[1] * out[2] + se_macs, out)


@functools.lru_cache(maxsize=4096)
def _registered_block(spec: NetworkSpec, shape: Shape, width: int, stride: int) -> Part:
    with torch.device("meta"):
        return measure(
            BLOCKS[spec.block].build(spec, shape[0], width, stride, 0.0).eval(), torch.empty(1, *shape)
        )


_FORMULAS: dict[str, Callable[[NetworkSpec, Shape, int, int], Part]] = {
    "basic": _basic,
    "bottleneck": _bottleneck,
}
