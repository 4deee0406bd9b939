"""Labels as loaders give them: class numbers of shape (N,), or shares of shape (N, classes)."""

import torch
from torch import Tensor

from ra_blocks.core.errors import InputError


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
