"""Robust and worst-class accuracy as torchmetrics, which are exact over batches and processes."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ra_blocks.attacks.classifier import as_labels, top_class
from ra_blocks.attacks.objectives import is_correct


def _verdicts(target: Tensor, *predictions: Tensor | None) -> Tensor:
    """Whether each image is correct in every one of `predictions` that is given."""
    each = [is_correct(p, target) if p.dim() == 2 else p == target for p in predictions if p is not None]
    return torch.stack(each).all(0)


class RobustAccuracy(Metric):
    """The share of images that are correct under attack, and also before it where that is given.

    An attack can turn a wrong answer into the right one, so without the clean predictions the figure can
    be too high. NaN logits count as wrong.

    Args:
        **kwargs: Those of `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from lightning_modules.metrics import RobustAccuracy
        >>> labels, clean, attacked = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 0], [0, 1, 0, 1]])
        >>> RobustAccuracy()(attacked, labels, clean_preds=clean)
        tensor(0.5000)
    """

    higher_is_better = True
    is_differentiable = full_state_update = False
    correct: Tensor
    total: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("correct", "total"):
            self.add_state(name, torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, clean_preds: Tensor | None = None) -> None:
        """Count a batch.

        Args:
            preds: For the attacked images, logits of shape (N, classes) or classes of shape (N,).
            target: The labels. A mixed one counts as its largest class.
            clean_preds: The same as `preds`, for the clean images.
        """
        self.correct += _verdicts(top_class(as_labels(target)), preds, clean_preds).sum()
        self.total += len(target)

    def compute(self) -> Tensor:
        """The accuracy over all batches and processes."""
        return self.correct / self.total


class WorstClassAccuracy(Metric):
    """The lowest accuracy of any class that has images. It takes what `RobustAccuracy` takes.

    Args:
        **kwargs: Those of `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from lightning_modules.metrics import WorstClassAccuracy
        >>> labels, attacked = torch.tensor([[0, 1, 1, 1], [0, 1, 0, 0]])
        >>> WorstClassAccuracy()(attacked, labels)
        tensor(0.3333)
    """

    higher_is_better = True
    is_differentiable = full_state_update = False
    labels: list[Tensor]
    verdicts: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("labels", "verdicts"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, preds: Tensor, target: Tensor, clean_preds: Tensor | None = None) -> None:
        """Count a batch. `preds`, `target` and `clean_preds` are as for `RobustAccuracy.update`."""
        self.labels.append(labels := top_class(as_labels(target)))
        self.verdicts.append(_verdicts(labels, preds, clean_preds).long())

    def compute(self) -> Tensor:
        """That accuracy over all batches and processes."""
        _, classes, sizes = dim_zero_cat(self.labels).unique(return_inverse=True, return_counts=True)
        return (torch.zeros_like(sizes).index_add_(0, classes, dim_zero_cat(self.verdicts)) / sizes).min()


__all__ = ["RobustAccuracy", "WorstClassAccuracy"]
