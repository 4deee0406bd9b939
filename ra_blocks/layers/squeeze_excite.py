"""Squeeze and excitation."""

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_int, check_number
from ra_blocks.layers.activations import Activation, Device, create_activation


def hidden_width(channels: int, ratio: float) -> int:
    return max(1, round(channels / ratio))


class SqueezeExcite(nn.Module):
    """Squeeze and excitation (SE), which multiplies each channel by a gate between 0 and 1.

    A two-layer network computes the gates from the mean of each channel. The input and the output have
    the shape (N, channels, H, W).

    Args:
        channels: The number of input and output channels.
        ratio: The reduction r. The hidden width is `channels / ratio`, rounded, and at least 1.
        hidden_channels: The hidden width itself. If it is given, `ratio` is not used.
        activation: The activation between the two layers: a name, or a class or function that makes one.
        residual: Whether to add the input to the gated output (Huang et al. 2023).
        bias: Whether the two layers have biases.
        rd_ratio: timm's name for 1 / `ratio`. This and the next two let it serve as timm's `attn_layer`
            or `se_layer`.
        rd_channels: timm's name for `hidden_channels`.
        act_layer: timm's name for `activation`.
        device: The device to create the weights on.
        dtype: Their floating-point type.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import SqueezeExcite
        >>> se = SqueezeExcite(32, ratio=8)
        >>> se.fc1.out_channels
        4
        >>> se(torch.randn(2, 32, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    def __init__(
        self,
        channels: int,
        *,
        ratio: float = 4,
        hidden_channels: int | None = None,
        activation: Activation = "relu",
        residual: bool = False,
        bias: bool = True,
        rd_ratio: float | None = None,
        rd_channels: int | None = None,
        act_layer: Activation | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("channels", channels)
        if rd_ratio is not None:
            ratio = 1 / check_number("rd_ratio", rd_ratio, 1e-6, 1)
        hidden_channels = rd_channels if hidden_channels is None else hidden_channels
        if hidden_channels is None:
            hidden_channels = hidden_width(channels, check_number("ratio", ratio, 1))
        self.residual = residual
        check_int("hidden_channels", hidden_channels)
        self.fc1 = nn.Conv2d(channels, hidden_channels, 1, bias=bias, device=device, dtype=dtype)
        self.act = create_activation(act_layer or activation).to(device=device, dtype=dtype)
        self.fc2 = nn.Conv2d(hidden_channels, channels, 1, bias=bias, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        return f"residual={self.residual}"

    def gate(self, means: Tensor) -> Tensor:
        """Each channel's factor, from the channel means of shape (N, C, 1, 1)."""
        gate = self.fc2(self.act(self.fc1(means))).sigmoid()
        return gate + 1 if self.residual else gate

    def forward(self, x: Tensor) -> Tensor:
        # The gradient of a plain mean is laid out channels-first, which slows a channels-last network down.
        return x * self.gate(x.sum(3, keepdim=True).mean(2, keepdim=True) / x.shape[3])
