"""Squeeze and excitation."""

from torch import Tensor, nn

from ra_blocks.arguments import check_int, check_number
from ra_blocks.layers.activations import Activation, create_activation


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
    ) -> None:
        super().__init__()
        check_int("channels", channels)
        if hidden_channels is None:
            hidden_channels = hidden_width(channels, check_number("ratio", ratio, 1))
        self.residual = residual
        self.fc1 = nn.Conv2d(channels, check_int("hidden_channels", hidden_channels), 1)
        self.act = create_activation(activation)
        self.fc2 = nn.Conv2d(hidden_channels, channels, 1)

    def extra_repr(self) -> str:
        return f"residual={self.residual}"

    def gate(self, means: Tensor) -> Tensor:
        """Each channel's factor, from the channel means of shape (N, C, 1, 1)."""
        gate = self.fc2(self.act(self.fc1(means))).sigmoid()
        return gate + 1 if self.residual else gate

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True))
