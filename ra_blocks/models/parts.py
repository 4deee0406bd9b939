"""The stems and blocks that a spec can name, and how each reads the spec."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ra_blocks.errors import InputError
from ra_blocks.layers.activations import check_factory
from ra_blocks.layers.blocks import BasicBlock, Bottleneck
from ra_blocks.layers.stems import ConvStem, PatchifyStem

if TYPE_CHECKING:
    from ra_blocks.models.spec import NetworkSpec

StemBuilder = Callable[["NetworkSpec"], nn.Module]
BlockBuilder = Callable[["NetworkSpec", int, int, int, float], nn.Module]


@dataclass(frozen=True)
class BlockKind:
    build: BlockBuilder
    preactivation: bool


class StemGeometry(NamedTuple):
    kernel: int
    stride: int
    padding: int
    pool: bool


BUILT_IN_STEMS = ("resnet", "postponed", "patchify", "cifar")
BUILT_IN_BLOCKS = ("basic", "bottleneck")


def stem_geometry(spec: NetworkSpec) -> StemGeometry:
    """The convolution of a built-in stem, with the spec's kernel and stride where it sets them."""
    kernel = spec.stem_kernel or {"patchify": 4, "cifar": 3}.get(spec.stem, 7)
    stride = spec.stem_stride or {"patchify": kernel, "cifar": 1}.get(spec.stem, 2)
    padding = 0 if spec.stem == "patchify" else (kernel - 1) // 2
    return StemGeometry(kernel, stride, padding, spec.stem == "resnet")


def first_stage_stride(spec: NetworkSpec, stem_reduction: int) -> int:
    """The first stage downsamples where that brings the total closer to ResNet's factor of 4."""
    return 2 if stem_reduction <= 2 and spec.stem != "cifar" else 1


def _built_in_stem(spec: NetworkSpec) -> nn.Module:
    kernel, stride, _, pool = stem_geometry(spec)
    bare = BLOCKS[spec.block].preactivation
    options: dict[str, Any] = {
        "stride": stride,
        "norm": not bare,
        "activation": None if bare else spec.stem_activation,
        "bn_momentum": spec.bn_momentum,
    }
    if spec.stem == "patchify":
        return PatchifyStem(spec.in_chans, spec.stem_width, patch_size=kernel, **options)
    return ConvStem(spec.in_chans, spec.stem_width, kernel_size=kernel, pool=pool, **options)


def _block_builder(block: Callable[..., nn.Module], *own_fields: str) -> BlockBuilder:
    shared = ("activation", "omit_activations", "se_ratio", "se_residual", "se_activation", "padding")

    def build(spec: NetworkSpec, in_channels: int, width: int, stride: int, drop_path: float) -> nn.Module:
        options = {field: getattr(spec, field) for field in (*shared, "bn_momentum", *own_fields)}
        return block(in_channels, width, stride=stride, drop_path=drop_path, **options)

    return build


STEMS: dict[str, StemBuilder] = dict.fromkeys(BUILT_IN_STEMS, _built_in_stem)
BLOCKS: dict[str, BlockKind] = {
    "basic": BlockKind(_block_builder(BasicBlock), preactivation=True),
    "bottleneck": BlockKind(
        _block_builder(Bottleneck, "groups", "expansion", "first_norm"), preactivation=False
    ),
}


def register_stem(name: str, build: StemBuilder) -> None:
    """Make `build(spec)` available as `stem=name`.

    The module maps `spec.in_chans` to `spec.stem_width` channels and has an integer `reduction`.
    """
    if name in STEMS:
        raise InputError(f"A stem named {name!r} exists already. Choose another name.")
    check_factory("build", build)
    STEMS[name] = build


def register_block(name: str, build: BlockBuilder, *, preactivation: bool = False) -> None:
    """Make `build(spec, in_channels, width, stride, drop_path)` available as `block=name`.

    The module has an integer `out_channels`. A network of `preactivation` blocks gets a bare
    stem and a last BatchNorm and activation. `RaNet` draws the weights of every `Conv2d` and `Linear`
    anew, and then calls the `init_weights()` of a block or stem that has one.
    """
    if name in BLOCKS:
        raise InputError(f"A block named {name!r} exists already. Choose another name.")
    check_factory("build", build)
    BLOCKS[name] = BlockKind(build, preactivation)
