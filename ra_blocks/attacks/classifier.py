"""What a classifier takes and gives: pixels in [0, 1], logits and labels, however others pack them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_number
from ra_blocks.core.devices import sent_to
from ra_blocks.core.errors import InputError

Network = Callable[[Tensor], Any]
ChannelValues = float | Sequence[float] | Tensor

PIXEL_TOLERANCE = 1e-5

ABSORBED = "_absorbed_statistics"
"""The attribute of a loaded network whose own normalisation has taken over that of its loader."""


def as_logits(output: object) -> Tensor:
    """The logits within what a network returned, where there can be no doubt about which they are."""
    if isinstance(output, Tensor):
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return named
    if isinstance(output, Mapping):
        entries = output
    else:
        entries = dict(enumerate(output)) if isinstance(output, Sequence) else {}
    matrices = {
        key: v
        for key, v in entries.items()
        if isinstance(v, Tensor) and v.dim() == 2 and v.is_floating_point()
    }
    if len(matrices) == 1:
        return next(iter(matrices.values()))
    if 0 in matrices and all(matrix.shape == matrices[0].shape for matrix in matrices.values()):
        warnings.warn(
            "The network returns several sets of logits. The first is used, and auxiliary heads are not "
            "trained. To choose, pass ra_blocks.Classifier(network, output=0).",
            stacklevel=1,
        )
        return matrices[0]
    choice = repr(next(iter(matrices))) if matrices else "lambda output: ..."
    shapes = ", ".join(f"{key!r}: {list(matrix.shape)}" for key, matrix in matrices.items())
    raise InputError(
        f"The network returns a {type(output).__name__}{f' ({shapes})' if shapes else ''}, and it is "
        f"unclear where the logits are. Name them, as in ra_blocks.Classifier(network, output={choice})."
    )


def forward_logits(model: Network, images: Tensor) -> Tensor:
    """One forward pass. The model gets a copy of `images`, which it may change in place."""
    return as_logits(model(images.clone()))


@dataclass(frozen=True)
class Statistics:
    """The mean and deviation of each channel, with which a loader normalises its images."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def parse(cls, mean: ChannelValues | None, std: ChannelValues | None) -> Self | None:
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise InputError("Pass both mean and std, as the loader's Normalize has them.")

        def checked(name: str, values: ChannelValues, low: float) -> tuple[float, ...]:
            listed = (
                values
                if isinstance(values, Sequence)
                else torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
            )
            return tuple(check_number(name, value, low) for value in listed)

        return cls(checked("mean", mean, -1e6), checked("std", std, 1e-6))

    def matches(self, other: Self) -> bool:
        """Whether both normalise alike, give or take rounding. One value stands for every channel."""
        pairs = (self.mean, other.mean), (self.std, other.std)
        return all(
            (len(a) == len(b) or 1 in (len(a), len(b))) and torch.allclose(torch.tensor(a), torch.tensor(b))
            for a, b in pairs
        )

    def _as_tensors(self, images: Tensor) -> list[Tensor]:
        if not {len(self.mean), len(self.std)} <= {1, images.shape[1]}:
            raise InputError(
                f"mean={list(self.mean)} and std={list(self.std)} need one value, or one for each of the "
                f"{images.shape[1]} channels."
            )
        shape = (-1, *[1] * (images.dim() - 2))
        return [
            sent_to(images, torch.tensor(v, dtype=images.dtype).view(shape)) for v in (self.mean, self.std)
        ]

    def normalize(self, pixels: Tensor) -> Tensor:
        mean, std = self._as_tensors(pixels)
        return (pixels - mean) / std

    def to_pixels(self, images: Tensor) -> Tensor:
        mean, std = self._as_tensors(images)
        return images * std + mean


def check_pixels(images: Tensor, undone: Statistics | None = None) -> None:
    """Refuse anything but floats in [0, 1], give or take rounding.

    Args:
        undone: The normalisation that was taken off these images, if one was.
    """
    if not images.is_floating_point():
        raise InputError(f"Images must be floats in [0, 1], not {images.dtype}. Pass images.float() / 255.")
    low, high = (float(v) for v in torch.aminmax(images.detach()))
    if not (low >= -PIXEL_TOLERANCE and high <= 1 + PIXEL_TOLERANCE):
        if undone:
            remedy = (
                f"That is after undoing mean={list(undone.mean)} and std={list(undone.std)}. "
                "Are those the loader's, and are its images in [0, 1] before it normalises?"
            )
        elif low < -PIXEL_TOLERANCE:
            remedy = (
                "They look standardised. Pass the loader's mean= and std= to the method or to evaluate, "
                "use attack.normalized(mean, std), or normalise inside the model."
            )
        else:
            remedy = "Divide 0–255 pixels by 255." if high > 1 else "Remove the NaN pixels."
        raise InputError(f"Images must lie in [0, 1], and these span [{low:.3g}, {high:.3g}]. {remedy}")


class Classifier(nn.Module):
    """Adapts a network whose input or output is not what attacks expect.

    It maps pixels of shape (N, C, H, W) in [0, 1] to logits of shape (N, classes), and shares the network's
    weights. You seldom need `output`: an attribute or key called `logits`, the only matrix in a tuple or
    dictionary, and the first of several heads are found without it.

    Args:
        network: Any `nn.Module`.
        mean: What is subtracted from each channel before the network sees it.
        std: What each channel is then divided by.
        output: Where the logits are in what the network returns: a position, a key or attribute, or a
            function that gives them.

    Examples:
        >>> import torch
        >>> from ra_blocks import Classifier
        >>> class WithFeatures(torch.nn.Linear):
        ...     def forward(self, images):
        ...         return images.flatten(1), super().forward(images.flatten(1))
        >>> model = Classifier(WithFeatures(64, 10), mean=[0.3], std=[0.4], output=1)
        >>> model(torch.rand(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        mean: ChannelValues | None = None,
        std: ChannelValues | None = None,
        output: int | str | Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.statistics, self.output = network, Statistics.parse(mean, std), output
        self.training = getattr(network, "training", False)  # A frozen module has no mode.

    @property
    def _normalises_pixels(self) -> bool:
        """Evaluation asks every layer this, to warn of a second normalisation."""
        return self.statistics is not None

    def forward(self, images: Tensor) -> Any:
        output = self.network(self.statistics.normalize(images) if self.statistics else images)
        if callable(self.output):
            return self.output(output)
        if self.output is None or isinstance(output, Tensor):  # Auxiliary heads run in train mode only.
            return output
        is_attribute = isinstance(self.output, str) and not isinstance(output, Mapping)
        return getattr(output, str(self.output)) if is_attribute else output[self.output]


def on_pixels(network: nn.Module, statistics: Statistics | None) -> nn.Module:
    """`network` behind the normalisation that it expects, if it expects one."""
    return Classifier(network, mean=statistics.mean, std=statistics.std) if statistics else network


def as_labels(labels: object) -> Tensor:
    """Integers of any width, or a column of them, as int64. One-hot or mixed labels as floats."""
    if not isinstance(labels, Tensor):
        raise InputError(f"Labels must be a tensor of class numbers, not a {type(labels).__name__}.")
    labels = labels.as_subclass(Tensor).detach()
    if labels.dim() == 1 or labels.shape[1:] == (1,):
        return labels.flatten().long()
    if labels.dim() != 2:
        raise InputError(f"Labels must have the shape (N,) or (N, classes), not {list(labels.shape)}.")
    return labels.float()


def is_soft(labels: Tensor) -> bool:
    return labels.dim() == 2


def top_class(labels: Tensor) -> Tensor:
    """The class that counts as correct: for a mixed label, the one with the largest share."""
    return labels.argmax(1) if is_soft(labels) else labels


def check_label_values(labels: Tensor) -> None:
    """Refuse what `as_labels` would misread. It makes the host wait for a GPU."""
    if labels.dim() == 2 and labels.shape[1] > 1:
        if not ((labels >= 0).all() and ((labels.float().sum(1) - 1).abs() < 0.01).all()):
            raise InputError(
                "Labels of shape (N, classes) must be shares that sum to 1 for each image. "
                "Images with several independent labels are not supported."
            )
    elif labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise InputError("Labels of shape (N,) must be whole class numbers, and some of these are fractions.")


def class_numbers(labels: Tensor, needed_by: str) -> Tensor:
    """For what has no meaning on a mixture of classes. One-hot labels are accepted."""
    if is_soft(labels) and not (labels.amax(1) > 1 - 1e-6).all():
        raise InputError(
            f"{needed_by} needs one class for each image, and these labels are mixed. Pass labels.argmax(1)."
        )
    return top_class(labels)


def check_logits(logits: Tensor, labels: Tensor) -> int:
    """Check class numbers or shares against a model's logits. Returns the number of classes."""
    if logits.dim() != 2 or logits.shape[1] < 2:
        adapter = "torch.cat([0 * z, z], 1)" if logits.shape[1:] == (1,) else "z.flatten(1)"
        raise InputError(
            f"The model must return logits (N, classes) for two classes or more, not shape "
            f"{list(logits.shape)}. Wrap it: ra_blocks.Classifier(model, output=lambda z: {adapter})."
        )
    classes = logits.shape[1]
    if is_soft(labels):
        if labels.shape[1] != classes:
            raise InputError(
                f"The labels have shares for {labels.shape[1]} classes, and the model has {classes}."
            )
    elif labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"Labels run from {int(labels.min())} to {int(labels.max())}, "
            f"and the model has {classes} classes. "
            f"Number them from 0 to {classes - 1}, in the model's order."
        )
    return classes
