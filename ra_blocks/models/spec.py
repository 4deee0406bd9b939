"""The one description of a network, and how to add stems and blocks that it can name."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch

from ra_blocks.core.arguments import (
    check_bool,
    check_choice,
    check_int,
    check_list,
    check_mapping,
    check_number,
    check_options,
    check_size,
    keywords_of,
)
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.migrations import migrate_spec
from ra_blocks.core.registry import check_factory
from ra_blocks.core.text import read_json, write_json
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.blocks import (
    PADDINGS,
)
from ra_blocks.layers.normalization import NORM_LAYERS, check_statistics, fit_statistics
from ra_blocks.models.parts import (
    BLOCKS,
    STEMS,
    WITHOUT_GROUPS,
    BlockBuilder,
    BlockKind,
    StemBuilder,
    build_stem,
)

FORMAT_VERSION = 1
MAX_STAGES, MAX_DEPTH, MAX_WIDTH = 16, 1000, 32768


def _frozen(name: str, value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(_frozen(name, item) for item in value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    raise InputError(
        f"{name} must be a number, text, true, false, null or a list of those, since a spec is saved as "
        f"JSON. It is {value!r}."
    )


def plain(value: object) -> Any:
    """`value` as JSON would hold it, with lists and dictionaries in place of tuples and `PartArgs`."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


class PartArgs(dict[str, Any]):
    """A dictionary that cannot change and can be hashed, like the rest of a spec."""

    @classmethod
    def parse(cls, field: str, values: object) -> "PartArgs":
        given = check_mapping(field, {} if values is None else values)
        return cls({str(key): _frozen(f"{field}.{key}", given[key]) for key in sorted(given, key=str)})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A spec is frozen. Use spec.replace(block_args={...}) to make another.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


OPTIONAL_FIELDS = {
    "block_args": PartArgs(),
    "stem_args": PartArgs(),
    "norm_layer": "batch",
    "first_stride": None,
    "final_norm": True,
}
"""Fields that are saved only where they differ from these defaults, so that older descriptions stay equal."""


def _stages(depths: object, widths: object) -> tuple[tuple[int, ...], tuple[int, ...]]:
    blocks = tuple(check_int("Each of depths", d, high=MAX_DEPTH) for d in check_list("depths", depths))
    channels = tuple(check_int("Each of widths", w, high=MAX_WIDTH) for w in check_list("widths", widths))
    if len(blocks) != len(channels) or not 1 <= len(blocks) <= MAX_STAGES:
        raise InputError(
            f"depths {list(blocks)} and widths {list(channels)} need one entry each "
            f"for 1 to {MAX_STAGES} stages."
        )
    return blocks, channels


def _check_registered(field: str, name: object, known: Collection[str]) -> None:
    try:
        check_choice(field, name, known)
    except InputError as error:
        raise InputError(
            f"{error} For your own, import the module that registers it (imports=MODULE)."
        ) from None


def wd_ratio(depths: Sequence[int], widths: Sequence[int]) -> float:
    """The width-to-depth (WD) ratio: the mean of width / depth over every stage but the last.

    Peng et al. (2023) recommend a ratio from 7.5 to 13.5.

    Args:
        depths: The number of blocks in each stage. There must be at least two stages.
        widths: The width of each stage. For bottlenecks, this is the number of channels in each group.

    Returns:
        The ratio.

    Examples:
        >>> from ra_blocks import wd_ratio
        >>> round(wd_ratio(depths=[5, 8, 13, 1], widths=[36, 72, 140, 270]), 2)  # Ra ResNet-50.
        8.99
    """
    depths, widths = _stages(depths, widths)
    if len(depths) < 2:
        raise InputError("The WD ratio leaves out the last stage, so it needs at least 2 stages.")
    return sum(w / d for d, w in zip(depths[:-1], widths[:-1], strict=True)) / (len(depths) - 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class NetworkSpec:
    """The description of a network, from which `RaNet` builds it.

    A spec is frozen, is validated when it is made, and can be saved as JSON. Lists are stored as tuples.
    The defaults are those of a Ra WRN, except that the input is not normalised and `bn_momentum` is
    PyTorch's usual 0.1.

    Attributes:
        depths: The number of blocks in each of 1 to 16 stages. Every stage after the first downsamples by
            2. For the first, see `first_stride`.
        widths: The width of each stage: the output channels of a basic block, or the channels in each
            group of a bottleneck.
        block: `"basic"` (pre-activation), `"raw_shortcut"` (Wong et al.'s form of that), `"post_activation"`
            (ResNet-18's), `"bottleneck"`, `"robust_res"` (RobustResNet's), `"inverted"` (MobileNet's), or a
            name given to `register_block`.
        block_args: The block's own options, such as `{"kernel": 5}`. They are the keywords of the function
            that was registered, and their values are numbers, text, booleans, `None` or lists.
        groups: The number of groups in a bottleneck's 3×3 convolution.
        expansion: The factor by which a bottleneck's last convolution multiplies the channels.
        first_norm: Whether BatchNorm follows a bottleneck's first convolution. With basic blocks, this
            field, `groups` and `expansion` must keep their defaults.
        stem: `"cifar"` (3×3, stride 1), `"resnet"` (7×7, stride 2, then max pooling), `"postponed"` (the
            same without pooling), `"patchify"` (4×4 patches), or a name given to `register_stem`.
        stem_width: The number of channels that the stem outputs.
        stem_kernel: The stem's kernel or patch size. `None` keeps the stem's own.
        stem_stride: The stem's stride. `None` keeps the stem's own.
        stem_args: The stem's own options, in the same form as `block_args`. `"patchify"` has `padded`.
        final_norm: Whether a norm layer and an activation follow the last pre-activation block.
        first_stride: The stride of the first stage, 1 or 2. With `None`, it is 2 after a stem that
            downsamples by 2, or a built-in one that does not downsample, and otherwise 1. After `"cifar"`,
            `None` always means 1.
        stem_activation: The stem's activation. A built-in stem has none in front of pre-activation blocks.
        activation: The blocks' activation: `"relu"`, `"gelu"`, `"silu"`, `"prelu"`, `"psilu"`, `"pssilu"`,
            or a name given to `register_activation`.
        omit_activations: The activations to leave out of every block, counted from 1. A basic block has
            two and a bottleneck has three.
        se_ratio: The reduction r of squeeze and excitation (SE). `None` leaves SE out.
        se_residual: Whether to add a skip connection around SE.
        se_activation: The activation between the two layers of SE.
        padding: Where a block's strided 3×3 convolution pads: `"right_bottom"`, or `"symmetric"` for all
            sides.
        norm_layer: `"batch"`, `"group"`, `"layer"`, or a name given to `register_norm_layer`.
        bn_momentum: The momentum of BatchNorm's running statistics.
        mean: What the network subtracts from its pixels: one value for each channel, or one for all.
        std: What it then divides them by, in the same form.
        in_chans: The number of channels in the images.
        num_classes: The number of classes. 0 leaves the classifier out.
        input_size: The images' (height, width), or one side for both. MACs are counted at this size, but
            the network accepts others.

    Raises:
        InputError: If a field is invalid. The message names the field and what it allows.

    Examples:
        >>> from ra_blocks import NetworkSpec
        >>> spec = NetworkSpec(depths=[2, 3, 1], widths=[16, 32, 64], stem_width=16)
        >>> ablation = spec.replace(se_ratio=None)
        >>> spec.se_ratio, ablation.se_ratio, ablation.depths
        (4, None, (2, 3, 1))
        >>> ablation.save("spec.json")
        >>> NetworkSpec.load("spec.json") == ablation
        True
    """

    depths: tuple[int, ...]
    widths: tuple[int, ...]
    block: str = "basic"
    groups: int = 1
    expansion: int = 4
    first_norm: bool = True
    stem: str = "cifar"
    stem_width: int = 96
    stem_kernel: int | None = None
    stem_stride: int | None = None
    stem_activation: str = "relu"
    activation: str = "silu"
    omit_activations: tuple[int, ...] = ()
    se_ratio: float | None = 4
    se_residual: bool = False
    se_activation: str = "relu"
    padding: str = "right_bottom"
    bn_momentum: float = 0.1
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    in_chans: int = 3
    num_classes: int = 10
    input_size: tuple[int, int] = (32, 32)
    block_args: Mapping[str, Any] = PartArgs()
    stem_args: Mapping[str, Any] = PartArgs()
    norm_layer: str = "batch"
    first_stride: int | None = None
    final_norm: bool = True

    def __repr__(self) -> str:
        return f"NetworkSpec({', '.join(f'{field}={getattr(self, field)!r}' for field in self.to_dict())})"

    def __post_init__(self) -> None:
        def store(field: str, value: object) -> None:
            object.__setattr__(self, field, value)

        depths, widths = _stages(self.depths, self.widths)
        store("depths", depths)
        store("widths", widths)
        _check_registered("block", self.block, BLOCKS)
        _check_registered("stem", self.stem, STEMS)
        _check_registered("norm_layer", self.norm_layer, NORM_LAYERS)
        for field in ("block_args", "stem_args"):
            store(field, PartArgs.parse(field, getattr(self, field)))
        _check_part_args(self)
        if self.first_stride is not None:
            store("first_stride", check_int("first_stride", self.first_stride, 1, 2))
        check_choice("padding", self.padding, PADDINGS)
        for field in ("activation", "stem_activation", "se_activation"):
            _check_registered(field, getattr(self, field), ACTIVATIONS)
        for field in ("first_norm", "se_residual", "final_norm"):
            store(field, check_bool(field, getattr(self, field)))
        for field in ("groups", "expansion", "stem_width", "in_chans"):
            store(field, check_int(field, getattr(self, field), high=MAX_WIDTH))
        for field in ("stem_kernel", "stem_stride"):
            if getattr(self, field) is not None:
                store(field, check_int(field, getattr(self, field), high=64))
        store("num_classes", check_int("num_classes", self.num_classes, 0, 10**7))
        store("input_size", check_size("input_size", self.input_size))
        store("bn_momentum", check_number("bn_momentum", self.bn_momentum, 0, 1))

        if self.se_ratio is not None:
            ratio = check_number("se_ratio (the reduction r, such as 4; null for no SE)", self.se_ratio, 1)
            store("se_ratio", int(ratio) if ratio.is_integer() else ratio)
        last = BLOCKS[self.block].activations
        omitted = check_list("omit_activations", self.omit_activations)
        store("omit_activations", tuple(sorted({check_int("omit_activations", i, 1, last) for i in omitted})))
        if self.block in WITHOUT_GROUPS and (self.groups, self.expansion, self.first_norm) != (1, 4, True):
            raise InputError(
                "groups, expansion and first_norm shape a bottleneck, and would do nothing with "
                f"block={self.block!r}. Leave them at 1, 4 and true."
            )

        for field in ("mean", "std"):
            store(field, check_statistics(field, getattr(self, field), self.in_chans))

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with some fields changed.

        Args:
            **changes: The new values, by field name. Another `in_chans` averages `mean` and `std` over the
                channels, and `block="basic"` resets `groups`, `expansion` and `first_norm`, unless
                those fields are given too. Another block or stem drops the options of the old one.
        """
        content = self.to_dict()
        if "in_chans" in changes:
            channels = check_int("in_chans", changes["in_chans"], high=MAX_WIDTH)
            content |= {
                "mean": fit_statistics(self.mean, channels),
                "std": fit_statistics(self.std, channels),
            }
        for part in ("block", "stem"):
            if changes.get(part, content[part]) != content[part]:
                content.pop(f"{part}_args", None)
        if changes.get("block") in WITHOUT_GROUPS:
            content |= {"groups": 1, "expansion": 4, "first_norm": True}
        return self.from_dict(content | changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in a dictionary that JSON can hold, with lists in place of tuples.

        `block_args`, `stem_args`, `norm_layer`, `first_stride` and `final_norm` are left out while they have
        their defaults, except that a spec with a registered stem always has `first_stride`.
        """
        stated = () if self.stem in STEMS.built_in else ("first_stride",)
        return {
            field: plain(value)
            for field, value in vars(self).items()
            if field not in OPTIONAL_FIELDS or value != OPTIONAL_FIELDS[field] or field in stated
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Make a spec from a dictionary, such as `to_dict` returns.

        Args:
            content: Values by field name. `depths` and `widths` are required, and unknown keys are refused.
        """
        if not isinstance(content, Mapping):
            raise InputError(f"A spec must be a dictionary of its fields, not {content!r}.")
        for field in content:
            check_choice("spec field", field, FIELDS)
        if "depths" not in content or "widths" not in content:
            raise InputError("A spec needs depths and widths.")
        return cls(**content)

    def save(self, path: PathLike) -> None:
        """Write the spec as JSON, with a format version.

        Args:
            path: The file to write or replace. Missing folders are created.
        """
        write_json(path, {"format_version": FORMAT_VERSION, **self.to_dict()})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a spec from a JSON file.

        Args:
            path: A file that `save` wrote, or one written by hand. Fields left out take their defaults.
        """
        # Files typed by hand have no version, and mean the first.
        written = read_json(path)
        content = {"format_version": 1} | written
        check_format(path, content, FORMAT_VERSION)
        del content["format_version"]
        try:
            return cls.from_dict(_migrated(content) if "format_version" in written else content)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _migrated(content: Mapping[str, Any]) -> dict[str, Any]:
    spec = NetworkSpec.from_dict(content)

    def registered_stem_reduction() -> int | None:
        with torch.device("meta"):
            return None if spec.stem in STEMS.built_in else build_stem(spec).reduction

    return migrate_spec(content, registered_stem_reduction)


def saved_spec(content: Mapping[str, Any]) -> NetworkSpec:
    """The spec that a checkpoint, an export or a result holds as `content`."""
    return NetworkSpec.from_dict(_migrated(content))


FIELDS = tuple(field.name for field in dataclasses.fields(NetworkSpec))
DATA_FIELDS = ("in_chans", "num_classes", "input_size")
DESIGN_FIELDS = tuple(field for field in FIELDS if field not in DATA_FIELDS)


@functools.lru_cache(maxsize=64)
def _check_keywords(field: str, build: Callable[..., object], positional: int, keys: tuple[str, ...]) -> None:
    check_options(field, build, keys, keywords_of(build)[:positional], are_keys=True)


def _check_part_args(spec: NetworkSpec) -> None:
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
