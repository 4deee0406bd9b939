"""Robust and worst-class accuracy as torchmetrics, and their use over a validation or test epoch."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import Statistics, as_labels, top_class
from ra_blocks.attacks.objectives import is_correct
from ra_blocks.evaluation.evaluator import score_batch

__all__ = ["RobustAccuracy", "WorstClassAccuracy"]


def _verdicts(target: Tensor, *predictions: Tensor | None) -> Tensor:
    """Whether each image is correct in every one of `predictions` that is given."""
    each = [is_correct(p, target) if p.dim() == 2 else p == target for p in predictions if p is not None]
    return torch.stack(each).all(0)


class RobustAccuracy(Metric):
    """The share of images that are correct under attack, and also before it where that is given.

    An attack can turn a wrong answer into the right one, so without the clean predictions the accuracy can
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


def log_agreed(module: LightningModule, values: Mapping[str, Tensor], *, prog_bar: bool = False) -> None:
    """Log `values` that every process has alike. Their maximum keeps them exact, where a mean would round."""
    module.log_dict(values, prog_bar=prog_bar, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)


def _own_images(loader: object) -> float:
    """How many images this process gets, without the repeats that a DistributedSampler pads them with."""
    batches = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(batches, "sampler", None), getattr(loader, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return math.inf


class ValidationMetrics:
    """Accuracy under attack over a validation or test epoch, with every image counted once.

    A `Method` and `RobustValidation` both validate through it: `update` for each batch, and then `log`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.robust_ceiling = 1.0
        """Caps the first loader's robust accuracy. `CollapseGuard` sets it to a stronger attack's."""
        self._metrics: list[dict[str, Metric]] = []
        self._remaining: list[float] = []
        """How many more images of each loader are to be counted."""

    @property
    def has_batches(self) -> bool:
        """Whether there are any that have not been logged."""
        return bool(self._metrics)

    def _begin_epoch(self, trainer: Trainer) -> None:
        self.reset()
        kinds = {"clean": RobustAccuracy, "robust": RobustAccuracy, "worst_class": WorstClassAccuracy}
        loaders = CombinedLoader(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
        for loader in loaders.flattened:
            self._metrics.append(
                {name: kind().to(trainer.strategy.root_device) for name, kind in kinds.items()}
            )
            self._remaining.append(_own_images(loader))

    def update(
        self,
        trainer: Trainer,
        batch: tuple[Tensor, Tensor],
        batch_index: int,
        loader: int,
        *,
        model: nn.Module,
        attack: Attack,
        statistics: Statistics | None,
        seed: int,
    ) -> None:
        """Attack the images and labels of `batch`, which come as the loader of that number gives them."""
        if not self.has_batches or (batch_index, loader) == (0, 0):
            self._begin_epoch(trainer)
        images, given = batch
        count = int(min(len(images), self._remaining[loader]))
        self._remaining[loader] -= count
        clean = robust = labels = top_class(as_labels(given))[:count]
        if count:  # The last batch of a process can be empty.
            verdicts = score_batch(
                model,
                images[:count],
                given[:count],
                [attack],
                statistics=statistics,
                seed=seed,
                batch_size=count,
                bfloat16=trainer.precision == "bf16-mixed",
            )
            clean, robust = (labels.where(is_right, -1) for is_right in verdicts)
        for name, metric in self._metrics[loader].items():
            metric.update(clean if name == "clean" else robust, labels)

    def log(self, module: LightningModule, names: Mapping[str, str], *, prog_bar: bool = False) -> None:
        """Log and reset. With the `names` `{"robust": "fgsm"}`, it logs `val_fgsm_accuracy`, say.

        The keys are `clean`, `robust` and `worst_class`. With several loaders, each name has Lightning's
        suffix, and the first loader's are also logged without it.
        """
        split = "test" if module.trainer.testing else "val"
        values: dict[str, Tensor] = {}
        for loader, metrics in enumerate(self._metrics):
            if not metrics["clean"].update_called:
                continue
            suffixes = [""] if loader == 0 else []
            if len(self._metrics) > 1:
                suffixes.append(f"/dataloader_idx_{loader}")
            for kind, name in names.items():
                value = metrics[kind].compute()
                value = value.clamp(max=self.robust_ceiling) if (kind, loader) == ("robust", 0) else value
                values |= {f"{split}_{name}_accuracy{suffix}": value for suffix in suffixes}
        log_agreed(module, values, prog_bar=prog_bar)
        self.reset()
