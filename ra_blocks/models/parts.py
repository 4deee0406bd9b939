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
    """Add a stem that specs can name.

    A spec or checkpoint stores only the name. So import the module that registers it wherever the network
    is built; for the `ra` command, add `imports=[module]`.

    Args:
        name: The name to use as a spec's `stem`.
        build: A class or function that is called as `build(spec)` and returns the stem. The stem maps
            normalised images (N, spec.in_chans, H, W) to `spec.stem_width` channels. Its integer attribute
            `reduction` is the factor by which it downsamples. If that is 2 or less, the first stage
            has stride 2.

    Raises:
        InputError: If the name is taken, or `build` is not a class or function.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from ra_blocks import RaNet, get_spec, register_stem
        >>> def unshuffle_stem(spec):
        ...     stem = nn.Sequential(nn.PixelUnshuffle(4), nn.Conv2d(16 * spec.in_chans, spec.stem_width, 1))
        ...     stem.reduction = 4
        ...     return stem
        >>> register_stem("unshuffle", unshuffle_stem)
        >>> model = RaNet(get_spec("ra_wrn_tiny").replace(stem="unshuffle"))
        >>> model.stem(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 8, 8, 8])
    """
    if name in STEMS:
        raise InputError(f"A stem named {name!r} exists already. Choose another name.")
    check_factory("build", build)
    STEMS[name] = build


def register_block(name: str, build: BlockBuilder, *, preactivation: bool = False) -> None:
    """Add a block that specs can name.

    A spec or checkpoint stores only the name. So import the module that registers it wherever the network
    is built; for the `ra` command, add `imports=[module]`.

    `RaNet` draws new weights for every `Conv2d` and `Linear` in the block. To initialise them otherwise,
    give the block a method `init_weights()`, which is called afterwards.

    Args:
        name: The name to use as a spec's `block`.
        build: A class or function that is called as `build(spec, in_channels, width, stride, drop_path)`
            and returns the block. The block takes (N, in_channels, H, W), downsamples by `stride`, and
            states its number of output channels in the attribute `out_channels`.
        preactivation: Whether the block normalises and activates its own input. If so, a built-in stem
            has no BatchNorm or activation, and the network has them after its last block instead.

    Raises:
        InputError: If the name is taken, or `build` is not a class or function.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from ra_blocks import RaNet, get_spec, register_block
        >>> def plain_block(spec, in_channels, width, stride, drop_path):
        ...     block = nn.Sequential(nn.Conv2d(in_channels, width, 3, stride, 1), nn.SiLU())
        ...     block.out_channels = width
        ...     return block
        >>> register_block("plain_conv", plain_block)
        >>> model = RaNet(get_spec("ra_wrn_tiny").replace(block="plain_conv"))
        >>> model.forward_features(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 64, 8, 8])
    """
    if name in BLOCKS:
        raise InputError(f"A block named {name!r} exists already. Choose another name.")
    check_factory("build", build)
    BLOCKS[name] = BlockKind(build, preactivation)
