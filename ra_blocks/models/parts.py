"""The stems and blocks that a spec can name, and how each reads the spec."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ra_blocks.core.arguments import (
    check_bool,
)
from ra_blocks.core.errors import InputError
from ra_blocks.core.registry import Registry
from ra_blocks.layers.blocks import (
    BASE_WIDTH,
    CARDINALITY,
    INVERTED_EXPANSION,
    SCALES,
    BasicBlock,
    Bottleneck,
    InvertedBlock,
    PostActivationBlock,
    RawShortcutBlock,
    RobustResBlock,
)
from ra_blocks.layers.stems import ConvStem, PatchifyStem

if TYPE_CHECKING:
    from ra_blocks.models.spec import NetworkSpec


StemBuilder = Callable[..., nn.Module]
"""Called as `build(spec, **spec.stem_args)`."""

BlockBuilder = Callable[..., nn.Module]
"""Called as `build(spec, in_channels, width, stride, drop_path, **spec.block_args)`."""


@dataclass(frozen=True)
class BlockKind:
    """How to build a block, and what the network and the spec need to know about it.

    Attributes:
        preactivation: Whether the block normalises and activates its own input.
        activations: How many it has, which bounds `omit_activations`. A registered block does not say.
    """

    build: BlockBuilder
    preactivation: bool
    activations: int = 64


class StemGeometry(NamedTuple):
    kernel: int
    stride: int
    padding: int
    pool: bool


def stem_geometry(spec: NetworkSpec) -> StemGeometry:
    """The convolution of a built-in stem, with the spec's kernel and stride where it sets them."""
    kernel = spec.stem_kernel or {"patchify": 4, "cifar": 3}.get(spec.stem, 7)
    stride = spec.stem_stride or {"patchify": kernel, "cifar": 1}.get(spec.stem, 2)
    is_padded = spec.stem != "patchify" or check_bool("padded", spec.stem_args.get("padded", False))
    padding = (kernel - 1) // 2 if is_padded else 0
    return StemGeometry(kernel, stride, padding, spec.stem == "resnet")


def first_stage_stride(spec: NetworkSpec, stem_reduction: int) -> int:
    """The first stage downsamples where that brings the total closer to ResNet's factor of 4."""
    if spec.first_stride is not None:
        return spec.first_stride
    if spec.stem not in STEMS.built_in:
        return 2 if stem_reduction == 2 else 1
    return 2 if stem_reduction <= 2 and spec.stem != "cifar" else 1


def _stem_options(spec: NetworkSpec) -> dict[str, Any]:
    preactivation = BLOCKS[spec.block].preactivation
    return {
        "stride": stem_geometry(spec).stride,
        "norm": not preactivation,
        "activation": None if preactivation else spec.stem_activation,
        "norm_layer": spec.norm_layer,
        "bn_momentum": spec.bn_momentum,
    }


def _conv_stem(spec: NetworkSpec) -> nn.Module:
    kernel, _, _, pool = stem_geometry(spec)
    return ConvStem(spec.in_chans, spec.stem_width, kernel_size=kernel, pool=pool, **_stem_options(spec))


def _patch_stem(spec: NetworkSpec, *, padded: bool = False) -> nn.Module:
    size = stem_geometry(spec).kernel
    return PatchifyStem(spec.in_chans, spec.stem_width, patch_size=size, padded=padded, **_stem_options(spec))


def _block_fields(spec: NetworkSpec, *own_fields: str) -> dict[str, Any]:
    """The fields of `spec` that every built-in block takes as keywords, and `own_fields`."""
    shared = ("activation", "omit_activations", "se_ratio", "se_activation", "norm_layer", "bn_momentum")
    return {field: getattr(spec, field) for field in (*shared, *own_fields)}


def _block_builder(block: Callable[..., nn.Module], *own_fields: str) -> BlockBuilder:
    def build(spec: NetworkSpec, in_channels: int, width: int, stride: int, drop_path: float) -> nn.Module:
        options = _block_fields(spec, "se_residual", "padding", *own_fields)
        return block(in_channels, width, stride=stride, drop_path=drop_path, **options)

    return build


def _raw_shortcut_block(
    spec: NetworkSpec,
    in_channels: int,
    width: int,
    stride: int,
    drop_path: float,
    *,
    shortcut_kernel: int = 1,
) -> nn.Module:
    block = functools.partial(RawShortcutBlock, shortcut_kernel=shortcut_kernel)
    return _block_builder(block)(spec, in_channels, width, stride, drop_path)


def _robust_res_block(
    spec: NetworkSpec,
    in_channels: int,
    width: int,
    stride: int,
    drop_path: float,
    *,
    scales: int = SCALES,
    base_width: int = BASE_WIDTH,
    cardinality: int = CARDINALITY,
) -> nn.Module:
    return RobustResBlock(
        in_channels,
        width,
        stride=stride,
        drop_path=drop_path,
        scales=scales,
        base_width=base_width,
        cardinality=cardinality,
        **_block_fields(spec),
    )


def _inverted_block(
    spec: NetworkSpec,
    in_channels: int,
    width: int,
    stride: int,
    drop_path: float,
    *,
    expansion: int = INVERTED_EXPANSION,
    kernel: int = 3,
    fused: bool = False,
) -> nn.Module:
    options = {"expansion": expansion, "kernel": kernel, "fused": fused, **_block_fields(spec, "se_residual")}
    return InvertedBlock(in_channels, width, stride=stride, drop_path=drop_path, **options)


STEMS: Registry[StemBuilder] = Registry(
    "stem", {"resnet": _conv_stem, "postponed": _conv_stem, "patchify": _patch_stem, "cifar": _conv_stem}
)
BLOCKS: Registry[BlockKind] = Registry(
    "block",
    {
        "basic": BlockKind(_block_builder(BasicBlock), preactivation=True, activations=2),
        "raw_shortcut": BlockKind(_raw_shortcut_block, preactivation=True, activations=2),
        "post_activation": BlockKind(_block_builder(PostActivationBlock), preactivation=False, activations=2),
        "bottleneck": BlockKind(
            _block_builder(Bottleneck, "groups", "expansion", "first_norm"),
            preactivation=False,
            activations=3,
        ),
        "robust_res": BlockKind(_robust_res_block, preactivation=True, activations=3),
        "inverted": BlockKind(_inverted_block, preactivation=True, activations=3),
    },
)


WITHOUT_GROUPS = tuple(name for name in BLOCKS.built_in if name != "bottleneck")


def build_stem(spec: NetworkSpec) -> Any:
    return _with_attribute(STEMS[spec.stem](spec, **spec.stem_args), "reduction", f"stem {spec.stem!r}")


def build_block(spec: NetworkSpec, in_channels: int, width: int, stride: int, drop_path: float) -> Any:
    block = BLOCKS[spec.block].build(spec, in_channels, width, stride, drop_path, **spec.block_args)
    return _with_attribute(block, "out_channels", f"block {spec.block!r}")


def _with_attribute(part: object, name: str, kind: str) -> object:
    if not hasattr(part, name):
        raise InputError(f"The {kind} must be a module with the attribute {name}, and {part!r} has none.")
    return part
