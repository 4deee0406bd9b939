"""The block of RobustResNet (Huang et al. 2023), as its released code computes it."""

from collections.abc import Collection

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from ra_blocks.core.arguments import check_int, check_number
from ra_blocks.layers.activations import Activation
from ra_blocks.layers.blocks import block_activations, check_block
from ra_blocks.layers.norms import NormLayer, create_norm
from ra_blocks.layers.squeeze_excite import SqueezeExcite

EXPANSION = 4
SCALES, BASE_WIDTH, CARDINALITY = 8, 10, 4
"""The options of the published networks."""


def split_width(width: int, base_width: int, cardinality: int) -> int:
    """The channels of each split. A block of width 160 has `base_width` channels in each group."""
    return max(width * base_width // 160, 1) * cardinality


def gate_width(width: int, se_ratio: float) -> int:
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
        check_block(in_channels, stride, drop_path)
        self.stride, self.scales = stride, check_int("scales", scales, 2)
        self.out_channels = out = EXPANSION * check_int("width", width)
        split = split_width(width, check_int("base_width", base_width), check_int("cardinality", cardinality))

        def norm(channels: int) -> nn.Module:
            return create_norm(norm_layer, channels, bn_momentum)

        self.act1, self.act2, self.act3 = block_activations(activation, omit_activations, 3)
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
        outputs.append(self.pool(parts[-1]))
        branch = self.conv3(torch.cat(outputs, 1))
        if self.se is not None:
            branch = branch + self.se(branch)
        if self.shortcut is not None:
            x = self.shortcut(self.act1(self.norm1(x)))
        return x + self.drop_path(branch)
