"""Squeeze and excitation."""

from torch import Tensor, nn

from ra_blocks.arguments import check_int, check_number
from ra_blocks.layers.activations import Activation, create_activation


def hidden_width(channels: int, ratio: float) -> int:
    return max(1, round(channels / ratio))


class SqueezeExcite(nn.Module):
    """Gate each channel by a two-layer network of the channel means.

    Args:
        ratio: The reduction r. The hidden width is `channels / r`, rounded, and at least 1.
        hidden_channels: The hidden width itself, in place of `ratio`.
        residual: Add a skip connection around the gate (Huang et al. 2023).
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
