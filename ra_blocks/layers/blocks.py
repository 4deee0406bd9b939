"""Residual blocks. Each has the attribute `out_channels`."""

from collections.abc import Collection

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from ra_blocks.core.arguments import check_bool, check_choice, check_int, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.layers.activations import Activation, create_activation
from ra_blocks.layers.normalization import NormLayer, create_norm
from ra_blocks.layers.squeeze_excite import SqueezeExcite, hidden_width

PADDINGS = ("symmetric", "right_bottom")


def _check_block(in_channels: int, stride: int, drop_path: float) -> None:
    check_int("in_channels", in_channels)
    check_int("stride", stride)
    check_number("drop_path", drop_path or 0, 0, 1)


def check_shortcut_kernel(kernel: object) -> int:
    if (side := check_int("shortcut_kernel", kernel)) not in (1, 3):
        raise InputError(f"shortcut_kernel must be 1 or 3, not {side}.")
    return side


def _padded_conv3x3(
    in_channels: int, out_channels: int, stride: int, padding: str, groups: int = 1
) -> tuple[nn.Module, nn.Conv2d]:
    asymmetric = check_choice("padding", padding, PADDINGS) == "right_bottom" and stride > 1
    # Even sizes never read the second row and column of zeros. Odd sizes need them to come
    # out as large as the shortcut.
    pad = nn.ZeroPad2d((0, 2, 0, 2)) if asymmetric else nn.Identity()
    own_padding = 0 if asymmetric else 1
    return pad, nn.Conv2d(in_channels, out_channels, 3, stride, own_padding, groups=groups, bias=False)


def _block_activations(activation: Activation, omitted: Collection[int], count: int) -> list[nn.Module]:
    if not isinstance(omitted, Collection):
        raise InputError(f"omit_activations must be a list of positions, such as [2], not {omitted!r}.")
    for position in omitted:
        check_int("Each of omit_activations", position, 1, count)
    return [create_activation(None if i in omitted else activation) for i in range(1, count + 1)]


def _squeeze_excite(
    channels: int, basis: int, ratio: float | None, activation: Activation, residual: bool
) -> nn.Module:
    if ratio is None:
        return nn.Identity()
    hidden = hidden_width(basis, check_number("se_ratio", ratio, 1))
    return SqueezeExcite(channels, hidden_channels=hidden, activation=activation, residual=residual)


class BasicBlock(nn.Module):
    """The pre-activation residual block of a wide ResNet (WRN). The defaults are those of the Ra WRNs.

    The residual branch applies BatchNorm, an activation and a 3×3 convolution twice, and then squeeze and
    excitation (SE). The shortcut is a 1×1 convolution if the shape changes. The output is not normalised,
    so end a stack of these blocks with BatchNorm and an activation.

    It maps (N, in_channels, H, W) to (N, width, ceil(H / stride), ceil(W / stride)).

    Args:
        in_channels: The number of input channels.
        width: The number of output channels, which is also stored as `out_channels`.
        stride: The stride of the first convolution and of the shortcut.
        activation: The name of an activation, such as `"gelu"`, or a class or function that makes one.
        omit_activations: Which of the two activations to leave out, counted from 1.
        se_ratio: The reduction of SE, whose hidden width is `width / se_ratio`. `None` leaves SE out.
        se_residual: Whether to add a skip connection around SE.
        se_activation: The activation between the two layers of SE.
        padding: Where a strided 3×3 convolution pads: `"right_bottom"`, or `"symmetric"` for all sides.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.
        drop_path: The probability of dropping the residual branch for an image during training.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import BasicBlock
        >>> block = BasicBlock(16, 32, stride=2)
        >>> block(torch.randn(2, 16, 8, 8)).shape
        torch.Size([2, 32, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        *,
        stride: int = 1,
        activation: Activation = "silu",
        omit_activations: Collection[int] = (),
        se_ratio: float | None = 4,
        se_residual: bool = False,
        se_activation: Activation = "relu",
        padding: str = "right_bottom",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        _check_block(in_channels, stride, drop_path)
        self.out_channels = check_int("width", width)
        act1, act2 = _block_activations(activation, omit_activations, 2)
        self.norm1 = create_norm(norm_layer, in_channels, bn_momentum)
        self.act1 = act1
        self.pad, self.conv1 = _padded_conv3x3(in_channels, width, stride, padding)
        self.norm2 = create_norm(norm_layer, width, bn_momentum)
        self.act2 = act2
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.se = _squeeze_excite(width, width, se_ratio, se_activation, se_residual)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()
        needs_projection = stride != 1 or in_channels != width
        self.shortcut: nn.Module | None = (
            nn.Conv2d(in_channels, width, 1, stride, bias=False) if needs_projection else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.act1(self.norm1(x))
        if self.shortcut is not None:
            x = self.shortcut(activated)
        branch = self.conv2(self.act2(self.norm2(self.conv1(self.pad(activated)))))
        return x + self.drop_path(self.se(branch))


class RawShortcutBlock(BasicBlock):
    """A `BasicBlock` whose projecting shortcut takes the block's input as it is, and not activated.

    This is the block of Wong et al.'s PreActResNet-18, and with a `shortcut_kernel` of 3 that of DeepMind's.

    Args:
        in_channels: The number of input channels.
        width: The number of output channels.
        stride: The stride of the first convolution and of the shortcut.
        shortcut_kernel: The side of the shortcut's convolution, 1 or 3. It pads as the branch does.
        activation: The name of an activation, such as `"gelu"`, or a class or function that makes one.
        omit_activations: Which of the two activations to leave out, counted from 1.
        se_ratio: The reduction of SE, whose hidden width is `width / se_ratio`. `None` leaves SE out.
        se_residual: Whether to add a skip connection around SE.
        se_activation: The activation between the two layers of SE.
        padding: Where a strided 3×3 convolution pads: `"right_bottom"`, or `"symmetric"` for all sides.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.
        drop_path: The probability of dropping the residual branch for an image during training.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import RawShortcutBlock
        >>> RawShortcutBlock(16, 32, stride=2)(torch.randn(2, 16, 8, 8)).shape
        torch.Size([2, 32, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        *,
        stride: int = 1,
        shortcut_kernel: int = 1,
        activation: Activation = "silu",
        omit_activations: Collection[int] = (),
        se_ratio: float | None = 4,
        se_residual: bool = False,
        se_activation: Activation = "relu",
        padding: str = "symmetric",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__(
            in_channels,
            width,
            stride=stride,
            activation=activation,
            omit_activations=omit_activations,
            se_ratio=se_ratio,
            se_residual=se_residual,
            se_activation=se_activation,
            padding=padding,
            norm_layer=norm_layer,
            bn_momentum=bn_momentum,
            drop_path=drop_path,
        )
        self.shortcut_pad: nn.Module = nn.Identity()
        if check_shortcut_kernel(shortcut_kernel) == 3 and self.shortcut is not None:
            self.shortcut_pad, self.shortcut = _padded_conv3x3(in_channels, width, stride, padding)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv1(self.pad(self.act1(self.norm1(x))))
        branch = self.conv2(self.act2(self.norm2(branch)))
        if self.shortcut is not None:
            x = self.shortcut(self.shortcut_pad(x))
        return x + self.drop_path(self.se(branch))


class PostActivationBlock(BasicBlock):
    """The residual block of ResNet-18 and ResNet-34, whose activations follow its convolutions.

    The residual branch is a 3×3 convolution, BatchNorm, an activation, another convolution, BatchNorm and
    squeeze and excitation (SE). The last activation comes after the sum with the shortcut, which is a 1×1
    convolution with BatchNorm if the shape changes. Its shapes are those of `BasicBlock`.

    Args:
        in_channels: The number of input channels.
        width: The number of output channels.
        stride: The stride of the first convolution and of the shortcut.
        activation: The name of an activation, such as `"gelu"`, or a class or function that makes one.
        omit_activations: Which of the two activations to leave out, counted from 1.
        se_ratio: The reduction of SE, whose hidden width is `width / se_ratio`. `None` leaves SE out.
        se_residual: Whether to add a skip connection around SE.
        se_activation: The activation between the two layers of SE.
        padding: Where a strided 3×3 convolution pads: `"right_bottom"`, or `"symmetric"` for all sides.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.
        drop_path: The probability of dropping the residual branch for an image during training.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import PostActivationBlock
        >>> PostActivationBlock(16, 32, stride=2)(torch.randn(2, 16, 8, 8)).shape
        torch.Size([2, 32, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        *,
        stride: int = 1,
        activation: Activation = "silu",
        omit_activations: Collection[int] = (),
        se_ratio: float | None = 4,
        se_residual: bool = False,
        se_activation: Activation = "relu",
        padding: str = "symmetric",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__(
            in_channels,
            width,
            stride=stride,
            activation=activation,
            omit_activations=omit_activations,
            se_ratio=se_ratio,
            se_residual=se_residual,
            se_activation=se_activation,
            padding=padding,
            norm_layer=norm_layer,
            bn_momentum=bn_momentum,
            drop_path=drop_path,
        )
        self.norm1 = create_norm(norm_layer, width, bn_momentum)
        if self.shortcut is not None:
            self.shortcut = nn.Sequential(self.shortcut, create_norm(norm_layer, width, bn_momentum))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.act1(self.norm1(self.conv1(self.pad(x))))
        branch = self.se(self.norm2(self.conv2(branch)))
        if self.shortcut is not None:
            x = self.shortcut(x)
        return self.act2(x + self.drop_path(branch))


class Bottleneck(nn.Module):
    """The bottleneck residual block of a ResNet. The defaults are those of the Ra ResNets.

    The residual branch is a 1×1 convolution, a grouped 3×3 convolution, squeeze and excitation (SE) and
    another 1×1 convolution. The last activation comes after the sum with the shortcut, which is a 1×1
    convolution with BatchNorm if the shape changes.

    It maps (N, in_channels, H, W) to (N, out_channels, ceil(H / stride), ceil(W / stride)), where the
    attribute `out_channels` is `width * groups * expansion`.

    Args:
        in_channels: The number of input channels.
        width: The number of channels in each group of the 3×3 convolution.
        stride: The stride of the 3×3 convolution and of the shortcut.
        groups: The number of groups in the 3×3 convolution.
        expansion: The factor by which the last convolution multiplies the channels.
        first_norm: Whether BatchNorm follows the first convolution, as it does in the original ResNet.
        activation: The name of an activation, such as `"gelu"`, or a class or function that makes one.
        omit_activations: Which of the three activations to leave out, counted from 1.
        se_ratio: The reduction of SE, whose hidden width is `in_channels / se_ratio`. `None` leaves SE out.
        se_residual: Whether to add a skip connection around SE.
        se_activation: The activation between the two layers of SE.
        padding: Where a strided 3×3 convolution pads: `"right_bottom"`, or `"symmetric"` for all sides.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.
        drop_path: The probability of dropping the residual branch for an image during training.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import Bottleneck
        >>> block = Bottleneck(32, 8, stride=2)
        >>> block.out_channels  # 8 channels in each of 2 groups, expanded 4 times.
        64
        >>> block(torch.randn(2, 32, 8, 8)).shape
        torch.Size([2, 64, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        *,
        stride: int = 1,
        groups: int = 2,
        expansion: int = 4,
        first_norm: bool = False,
        activation: Activation = "silu",
        omit_activations: Collection[int] = (),
        se_ratio: float | None = 4,
        se_residual: bool = False,
        se_activation: Activation = "relu",
        padding: str = "symmetric",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        _check_block(in_channels, stride, drop_path)
        inner = check_int("width", width) * check_int("groups", groups)
        self.out_channels = out = inner * check_int("expansion", expansion)
        act1, act2, act3 = _block_activations(activation, omit_activations, 3)
        self.conv1 = nn.Conv2d(in_channels, inner, 1, bias=False)
        self.norm1 = create_norm(norm_layer, inner, bn_momentum) if first_norm else nn.Identity()
        self.act1 = act1
        self.pad, self.conv2 = _padded_conv3x3(inner, inner, stride, padding, groups)
        self.norm2 = create_norm(norm_layer, inner, bn_momentum)
        self.act2 = act2
        self.se = _squeeze_excite(inner, in_channels, se_ratio, se_activation, se_residual)
        self.conv3 = nn.Conv2d(inner, out, 1, bias=False)
        self.norm3 = create_norm(norm_layer, out, bn_momentum)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or in_channels != out:
            self.shortcut = nn.Sequential(
                nn.Conv2d(in_channels, out, 1, stride, bias=False), create_norm(norm_layer, out, bn_momentum)
            )
        self.act3 = act3

    def forward(self, x: Tensor) -> Tensor:
        branch = self.act1(self.norm1(self.conv1(x)))
        branch = self.act2(self.norm2(self.conv2(self.pad(branch))))
        branch = self.norm3(self.conv3(self.se(branch)))
        return self.act3(self.shortcut(x) + self.drop_path(branch))


EXPANSION = 4
SCALES, BASE_WIDTH, CARDINALITY = 8, 10, 4
"""The options of the published RobustResNets (Huang et al. 2023)."""


def split_width(width: int, base_width: int, cardinality: int) -> int:
    """The channels of a `RobustResBlock`'s splits. At width 160, each group has `base_width` of them."""
    return max(width * base_width // 160, 1) * cardinality


def gate_width(width: int, se_ratio: float) -> int:
    """The hidden width of a `RobustResBlock`'s SE."""
    return max(int(EXPANSION * width // se_ratio), 1)


class RobustResBlock(nn.Module):
    """A pre-activation bottleneck with split, grouped 3×3 convolutions and a residual SE.

    A 1×1 convolution makes `scales` splits. Each but the last passes a grouped 3×3 convolution and is added
    to the next, as in Res2Net. Another 1×1 convolution joins them. The output is the sum of the shortcut,
    that branch, and the branch once more after BatchNorm and squeeze and excitation (SE). As in the authors'
    code, the first BatchNorm and activation feed a projecting shortcut alone, and the branch takes the raw
    input. Blocks without a projection keep that BatchNorm's parameters, which the published sizes count.

    It maps (N, in_channels, H, W) to (N, 4 * width, ceil(H / stride), ceil(W / stride)).

    Args:
        in_channels: The number of input channels.
        width: A quarter of the output channels.
        stride: The stride of the 3×3 convolutions and of the shortcut.
        scales: The number of splits, at least 2.
        base_width: The channels in each group of a split, for every 160 of `width`.
        cardinality: The number of groups in each 3×3 convolution.
        activation: The name of an activation, such as `"silu"`, or a class or function that makes one.
        omit_activations: Which of the three activations to leave out, counted from 1.
        se_ratio: The reduction of SE, on the output channels. `None` leaves SE and its BatchNorm out.
        se_activation: The activation between the two layers of SE.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.
        drop_path: The probability of dropping the residual branch for an image during training.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import RobustResBlock
        >>> RobustResBlock(16, 32, stride=2)(torch.randn(2, 16, 8, 8)).shape
        torch.Size([2, 128, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        *,
        stride: int = 1,
        scales: int = SCALES,
        base_width: int = BASE_WIDTH,
        cardinality: int = CARDINALITY,
        activation: Activation = "relu",
        omit_activations: Collection[int] = (),
        se_ratio: float | None = 64,
        se_activation: Activation = "relu",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        _check_block(in_channels, stride, drop_path)
        self.stride, self.scales = stride, check_int("scales", scales, 2)
        self.out_channels = out = EXPANSION * check_int("width", width)
        split = split_width(width, check_int("base_width", base_width), check_int("cardinality", cardinality))

        def norm(channels: int) -> nn.Module:
            return create_norm(norm_layer, channels, bn_momentum)

        self.act1, self.act2, self.act3 = _block_activations(activation, omit_activations, 3)
        self.norm1 = norm(in_channels)
        self.conv1, self.norm2 = nn.Conv2d(in_channels, split * scales, 1, bias=False), norm(split * scales)
        self.splits = nn.ModuleList(
            nn.Sequential(nn.Conv2d(split, split, 3, stride, 1, groups=cardinality, bias=False), norm(split))
            for _ in range(scales - 1)
        )
        self.pool = nn.AvgPool2d(3, stride, 1) if stride > 1 else nn.Identity()
        self.conv3 = nn.Conv2d(split * scales, out, 1, bias=False)
        self.se = None
        if se_ratio is not None:
            hidden = gate_width(width, check_number("se_ratio", se_ratio, 1))
            gate = SqueezeExcite(out, hidden_channels=hidden, activation=se_activation, bias=False)
            self.se = nn.Sequential(norm(out), gate)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()
        needs_projection = stride > 1 or in_channels != out
        self.shortcut = nn.Conv2d(in_channels, out, 1, stride, bias=False) if needs_projection else None
        if self.shortcut is None:  # DDP refuses trainable parameters that get no gradient.
            self.norm1.requires_grad_(False)
            self.act1.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.act2(self.norm2(self.conv1(x))).chunk(self.scales, 1)
        outputs: list[Tensor] = []
        for index, layers in enumerate(self.splits):
            part = parts[index] + outputs[-1] if index and self.stride == 1 else parts[index]
            outputs.append(self.act3(layers(part)))
        # Before June 2026, CUDA's gradient of a padded average pool is wrong in the channels-last layout.
        outputs.append(self.pool(parts[-1].contiguous()) if self.stride > 1 else parts[-1])
        branch = self.conv3(torch.cat(outputs, 1))
        if self.se is not None:
            branch = branch + self.se(branch)
        if self.shortcut is not None:
            x = self.shortcut(self.act1(self.norm1(x)))
        return x + self.drop_path(branch)


INVERTED_EXPANSION = 4


def check_inverted(expansion: object, kernel: object, fused: object) -> tuple[int, int, bool]:
    if (side := check_int("kernel", kernel, 1, 63)) % 2 == 0:
        raise InputError(f"kernel must be odd, not {side}.")
    return check_int("expansion", expansion, 1, 64), side, check_bool("fused", fused)


class InvertedBlock(nn.Module):
    """A pre-activation form of the inverted residual block of MobileNetV2 and EfficientNet.

    The residual branch widens its input with a 1×1 convolution, filters each channel by itself (a depthwise
    convolution), applies squeeze and excitation (SE), and projects with another 1×1 convolution. BatchNorm
    and an activation come before each convolution. Its shapes are those of `BasicBlock`.

    It downsamples by averaging first, since a CPU takes some forty times as long for the gradient of a
    strided depthwise convolution in bfloat16. Only a fused convolution has a stride.

    Args:
        in_channels: The number of input channels.
        width: The number of output channels.
        stride: The factor by which it downsamples.
        expansion: The factor by which the branch widens its input. With 1 and without `fused`, it has no
            first convolution, and is a depthwise separable block.
        kernel: The side of the filtering convolution, an odd number.
        fused: Whether one full convolution both widens and filters, as in EfficientNetV2.
        activation: The name of an activation, such as `"gelu"`, or a class or function that makes one.
        omit_activations: Which activations to leave out: 1 is on the input, 2 follows a widening 1×1
            convolution, and 3 follows the filter.
        se_ratio: The reduction of SE, whose hidden width is `in_channels / se_ratio`. `None` leaves SE out.
        se_residual: Whether to add a skip connection around SE.
        se_activation: The activation between the two layers of SE.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.
        drop_path: The probability of dropping the residual branch for an image during training.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import InvertedBlock
        >>> InvertedBlock(16, 32, stride=2)(torch.randn(2, 16, 8, 8)).shape
        torch.Size([2, 32, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        *,
        stride: int = 1,
        expansion: int = INVERTED_EXPANSION,
        kernel: int = 3,
        fused: bool = False,
        activation: Activation = "silu",
        omit_activations: Collection[int] = (),
        se_ratio: float | None = 4,
        se_residual: bool = False,
        se_activation: Activation = "relu",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        _check_block(in_channels, stride, drop_path)
        self.out_channels = check_int("width", width)
        inner = in_channels * check_inverted(expansion, kernel, fused)[0]
        act1, act2, act3 = _block_activations(activation, omit_activations, 3)
        self.norm1, self.act1 = create_norm(norm_layer, in_channels, bn_momentum), act1
        self.pool = nn.AvgPool2d(stride, ceil_mode=True) if stride > 1 else nn.Identity()
        self.fused, self.widen = fused, nn.Sequential()
        if expansion > 1 and not fused:
            widening = nn.Conv2d(in_channels, inner, 1, bias=False)
            self.widen.extend([widening, create_norm(norm_layer, inner, bn_momentum), act2])
        source, groups, step = (in_channels, 1, stride) if fused else (inner, inner, 1)
        self.conv1 = nn.Conv2d(source, inner, kernel, step, kernel // 2, groups=groups, bias=False)
        self.norm2, self.act2 = create_norm(norm_layer, inner, bn_momentum), act3
        self.se = _squeeze_excite(inner, in_channels, se_ratio, se_activation, se_residual)
        self.conv2 = nn.Conv2d(inner, width, 1, bias=False)
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()
        needs_projection = stride != 1 or in_channels != width
        self.shortcut = nn.Conv2d(in_channels, width, 1, bias=False) if needs_projection else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.act1(self.norm1(x))
        pooled = self.pool(activated)
        if self.shortcut is not None:
            x = self.shortcut(pooled)
        branch = self.act2(self.norm2(self.conv1(activated if self.fused else self.widen(pooled))))
        return x + self.drop_path(self.conv2(self.se(branch)))
