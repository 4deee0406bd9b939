"""The first layers of a network. Each stem has `out_channels` and `reduction`."""

from torch import Tensor, nn

from ra_blocks.core.arguments import check_bool, check_int
from ra_blocks.layers.activations import Activation, create_activation
from ra_blocks.layers.normalization import NormLayer, create_norm


class ConvStem(nn.Module):
    """A stem of one padded convolution, BatchNorm and an activation. The defaults are the Ra ResNets'.

    It maps (N, in_channels, H, W) to (N, out_channels, ceil(H / reduction), ceil(W / reduction)) if the
    kernel size is odd. The attribute `reduction` is `stride`, or twice that with `pool`.

    Args:
        in_channels: The number of channels in the images.
        out_channels: The number of output channels.
        kernel_size: The side of the convolution's kernel.
        stride: The stride of the convolution.
        pool: Whether to end with ResNet's 3×3 max pooling of stride 2. The Ra ResNets leave it out, and
            postpone that downsampling to the first stage.
        norm: Whether to apply BatchNorm. Pass `False` in front of pre-activation blocks.
        activation: The name of an activation, or a class or function that makes one. Pass `None` in front
            of pre-activation blocks.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import ConvStem
        >>> images = torch.rand(2, 3, 32, 32)
        >>> ConvStem()(images).shape
        torch.Size([2, 96, 16, 16])
        >>> ConvStem(3, 64, pool=True)(images).shape  # The stem of the original ResNet.
        torch.Size([2, 64, 8, 8])
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 96,
        *,
        kernel_size: int = 7,
        stride: int = 2,
        pool: bool = False,
        norm: bool = True,
        activation: Activation | None = "relu",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
    ) -> None:
        super().__init__()
        check_int("in_channels", in_channels)
        self.out_channels = check_int("out_channels", out_channels)
        self.reduction = check_int("stride", stride) * (2 if pool else 1)
        padding = (check_int("kernel_size", kernel_size) - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.norm = create_norm(norm_layer, out_channels, bn_momentum) if norm else nn.Identity()
        self.act = create_activation(activation)
        self.pool = nn.MaxPool2d(3, 2, 1) if pool else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.act(self.norm(self.conv(x))))


class PostponedStem(ConvStem):
    """The stem of the Ra ResNets: ResNet's strided convolution, wider and without the max pooling.

    It maps (N, in_channels, H, W) to (N, out_channels, ceil(H / 2), ceil(W / 2)). The downsampling that the
    pooling did is postponed, so give the first block after it a stride of 2.

    Args:
        in_channels: The number of channels in the images.
        out_channels: The number of output channels.
        kernel_size: The side of the convolution's kernel.
        norm: Whether to apply BatchNorm. Pass `False` in front of pre-activation blocks.
        activation: The name of an activation, or a class or function that makes one. Pass `None` in front
            of pre-activation blocks.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import Bottleneck, PostponedStem
        >>> start = torch.nn.Sequential(PostponedStem(), Bottleneck(96, 36, stride=2))
        >>> start(torch.rand(2, 3, 64, 64)).shape
        torch.Size([2, 288, 16, 16])
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 96,
        *,
        kernel_size: int = 7,
        norm: bool = True,
        activation: Activation | None = "relu",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size=kernel_size,
            norm=norm,
            activation=activation,
            norm_layer=norm_layer,
            bn_momentum=bn_momentum,
        )


class PatchifyStem(ConvStem):
    """A stem that embeds square patches with a convolution, then BatchNorm and an activation.

    It maps (N, in_channels, H, W) to (N, out_channels, H', W'), where H' is
    `(H - patch_size) // stride + 1`, and likewise for W'. The attribute `reduction` is the stride.

    Args:
        in_channels: The number of channels in the images.
        out_channels: The number of output channels.
        patch_size: The side of each patch, in pixels.
        stride: The distance between patches. `None` means `patch_size`; a smaller value makes them overlap.
        padded: Whether to pad each side by `(patch_size - 1) // 2`, as the code of Robust Principles does.
            H then counts that padding.
        norm: Whether to apply BatchNorm. Pass `False` in front of pre-activation blocks.
        activation: The name of an activation, or a class or function that makes one. Pass `None` in front
            of pre-activation blocks.
        norm_layer: The name of a normalisation layer, such as `"group"`, or a function of the channels.
        bn_momentum: The momentum of BatchNorm's running statistics.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import PatchifyStem
        >>> images = torch.rand(2, 3, 32, 32)
        >>> PatchifyStem()(images).shape
        torch.Size([2, 96, 8, 8])
        >>> PatchifyStem(stride=2)(images).shape
        torch.Size([2, 96, 15, 15])
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 96,
        *,
        patch_size: int = 4,
        stride: int | None = None,
        padded: bool = False,
        norm: bool = True,
        activation: Activation | None = "relu",
        norm_layer: NormLayer = "batch",
        bn_momentum: float = 0.1,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size=check_int("patch_size", patch_size),
            stride=patch_size if stride is None else stride,
            norm=norm,
            activation=activation,
            norm_layer=norm_layer,
            bn_momentum=bn_momentum,
        )
        if not check_bool("padded", padded):
            self.conv.padding = (0, 0)
