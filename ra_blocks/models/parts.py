"""The stems and blocks that a spec can name, and how each reads the spec."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ra_blocks.core.arguments import check_bool, check_options, keywords_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.registry import Registry, check_factory
from ra_blocks.layers.blocks import BasicBlock, Bottleneck, PostActivationBlock, RawShortcutBlock
from ra_blocks.layers.robust_res_block import BASE_WIDTH, CARDINALITY, SCALES, RobustResBlock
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
    },
)


def build_stem(spec: NetworkSpec) -> Any:
    return _with_attribute(STEMS[spec.stem](spec, **spec.stem_args), "reduction", f"stem {spec.stem!r}")


def build_block(spec: NetworkSpec, in_channels: int, width: int, stride: int, drop_path: float) -> Any:
    block = BLOCKS[spec.block].build(spec, in_channels, width, stride, drop_path, **spec.block_args)
    return _with_attribute(block, "out_channels", f"block {spec.block!r}")


def _with_attribute(part: object, name: str, kind: str) -> object:
    if not hasattr(part, name):
        raise InputError(f"The {kind} must be a module with the attribute {name}, and {part!r} has none.")
    return part


@functools.lru_cache(maxsize=64)
def _check_keywords(field: str, build: Callable[..., object], positional: int, keys: tuple[str, ...]) -> None:
    check_options(field, build, keys, keywords_of(build)[:positional], are_keys=True)


def check_part_args(spec: NetworkSpec) -> None:
    """Refuse options that the block or stem does not take."""
    for part, build, positional in (("block", BLOCKS[spec.block].build, 5), ("stem", STEMS[spec.stem], 1)):
        if keys := tuple(getattr(spec, f"{part}_args")):
            try:
                _check_keywords(f"{part}_args", build, positional, keys)
            except InputError as error:
                raise InputError(f"For the {part} {getattr(spec, part)!r}: {error}") from None


def register_stem(name: str, build: StemBuilder) -> None:
    """Add a stem that specs can name.

    A spec or checkpoint stores only the name. So import the module that registers it wherever the network
    is built; for the `ra` command, add `imports=[module]`.

    Args:
        name: The name to use as a spec's `stem`. Registering it again replaces the stem.
        build: A class or function that is called as `build(spec)` and returns the stem. The stem maps
            normalised images (N, spec.in_chans, H, W) to `spec.stem_width` channels. Its integer attribute
            `reduction` is the factor by which it downsamples. If that is 2, the first stage has
            stride 2. Any further keywords are the stem's own options, which a spec sets in `stem_args`.

    Raises:
        InputError: If the name is one of ours, or `build` is not a class or function.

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
    check_factory("build", build)
    STEMS.add(name, build)


def register_block(name: str, build: BlockBuilder, *, preactivation: bool = False) -> None:
    """Add a block that specs can name.

    A spec or checkpoint stores only the name. So import the module that registers it wherever the network
    is built; for the `ra` command, add `imports=[module]`.

    `RaNet` draws new weights for every `Conv2d` and `Linear` in the block. To initialise them otherwise,
    give the block a method `init_weights()`, which is called afterwards.

    Args:
        name: The name to use as a spec's `block`. Registering it again replaces the block.
        build: A class or function that is called as `build(spec, in_channels, width, stride, drop_path)`
            and returns the block. The block takes (N, in_channels, H, W), downsamples by `stride`, and
            states its number of output channels in the attribute `out_channels`. Any further keywords are
            the block's own options, which a spec sets in `block_args`.
        preactivation: Whether the block normalises and activates its own input. If so, a built-in stem
            has no BatchNorm or activation, and the network has them after its last block instead.

    Raises:
        InputError: If the name is one of ours, or `build` is not a class or function.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from ra_blocks import RaNet, get_spec, register_block
        >>> def plain_block(spec, in_channels, width, stride, drop_path, kernel=3):
        ...     block = nn.Sequential(nn.Conv2d(in_channels, width, kernel, stride, kernel // 2), nn.SiLU())
        ...     block.out_channels = width
        ...     return block
        >>> register_block("plain_conv", plain_block)
        >>> model = RaNet(get_spec("ra_wrn_tiny").replace(block="plain_conv", block_args={"kernel": 5}))
        >>> model.forward_features(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 64, 8, 8])
    """
    check_factory("build", build)
    BLOCKS.add(name, BlockKind(build, preactivation))
