"""Input normalisation, kept inside the network so that attacks work in pixel units."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_list, check_number
from ra_blocks.core.errors import InputError


def fit_statistics(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Per-channel statistics for `channels` channels; their average where the count differs."""
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels


def check_statistics(name: str, values: object, channels: int) -> tuple[float, ...]:
    """A `mean` or `std` as typed: one value, or one for each channel."""
    values = check_list(name, values)
    if len(values) not in (1, channels):
        raise InputError(f"{name} {list(values)} needs 1 or in_chans={channels} values.")
    return fit_statistics([check_number(name, v, 1e-6 if name == "std" else -1e6) for v in values], channels)


class Normalize(nn.Module):
    """Input normalisation as a layer, which computes (x − mean) / std for each channel.

    Put it in front of a network that expects normalised images, so that attacks can work on pixels in
    [0, 1]. The input and the output have the shape (N, C, H, W). The statistics move with the module to
    another device, but are not saved in its state dict.

    Args:
        mean: The value to subtract: one for each channel, or a list of one for all of them.
        std: The value to divide by, in the same form.

    Examples:
        >>> import torch
        >>> from ra_blocks.layers import Normalize
        >>> normalize = Normalize(mean=[0.5, 0.5, 0.5], std=[0.5, 0.25, 0.125])
        >>> normalize(torch.ones(1, 3, 1, 1)).flatten()
        tensor([1., 2., 4.])
    """

    __jit_unused_properties__ = ("_normalises_pixels",)

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        try:
            self._mean, self._std = [float(v) for v in mean], [float(v) for v in std]
        except (TypeError, ValueError):
            raise InputError(
                f"mean and std must be lists of numbers, such as [0.5], not {mean!r} and {std!r}."
            ) from None
        lengths = {len(self._mean), len(self._std)} - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(
                f"mean {self._mean} and std {self._std} each need one value, or one per channel."
            )
        if 0 in self._std:
            raise InputError(f"std {self._std} would divide by zero. Use 1 to leave a channel unscaled.")
        self.register_buffer("mean", torch.tensor(self._mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(self._std).view(-1, 1, 1), persistent=False)

    def init_non_persistent_buffers(self) -> None:
        """Fill in the statistics again, as is needed after `to_empty`."""
        self.mean.copy_(torch.tensor(self._mean, dtype=torch.float64).view(-1, 1, 1))
        self.std.copy_(torch.tensor(self._std, dtype=torch.float64).view(-1, 1, 1))

    @property
    def _normalises_pixels(self) -> bool:
        """Evaluation asks every layer this, to warn of a second normalisation."""
        return any(self._mean) or any(value != 1 for value in self._std)

    def extra_repr(self) -> str:
        return f"mean={self._mean}, std={self._std}"

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std
