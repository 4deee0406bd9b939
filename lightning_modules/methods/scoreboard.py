"""Accuracy under attack over a validation or test epoch, with every image counted once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_modules.metrics import RobustAccuracy, WorstClassAccuracy
from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import (
    Statistics,
    as_labels,
    check_label_values,
    check_logits,
    check_pixels,
    on_pixels,
    top_class,
)
from ra_blocks.attacks.guard import untouched
from ra_blocks.evaluation.evaluator import Evaluator, full_precision


def _own_images(loader: object) -> float:
    """How many images this process gets, without the repeats that a DistributedSampler pads them with."""
    batches = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(batches, "sampler", None), getattr(loader, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return math.inf


def materialize(model: nn.Module, images: Tensor) -> None:
    """Give lazy layers their shapes, outside the inference mode in which they could never be trained."""
    if any(map(is_lazy, model.parameters())):
        modes = [(module, module.training) for module in model.modules()]
        with torch.inference_mode(False), torch.no_grad():
            model.eval()(images.clone())
        for module, training in modes:
            module.training = training


@contextmanager
def refereed(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    statistics: Statistics | None,
    *,
    seed: int,
    batch_size: int,
) -> Iterator[Evaluator]:
    """A referee for images as a loader gives them, with the network in eval mode and in float32."""
    if images.is_floating_point():
        images = images.to(torch.promote_types(images.dtype, torch.float32))
    pixels = statistics.to_pixels(images) if statistics else images
    check_pixels(pixels, statistics)
    materialize(model := on_pixels(model, statistics), pixels)
    with untouched(model), full_precision(pixels.device):
        yield Evaluator(model, pixels.clamp(0, 1), labels.clone(), seed=seed, batch_size=batch_size)


@dataclass
class _Tally:
    """The metrics of one loader, and how many more of its images are to be counted."""

    remaining: float
    clean: Metric
    robust: Metric
    worst_class: Metric


class Scoreboard:
    """The figures of the validation or test epoch that `trainer` is in."""

    def __init__(self, trainer: Trainer) -> None:
        self.split = "test" if trainer.testing else "val"
        loaders = CombinedLoader(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
        kinds, device = (RobustAccuracy, RobustAccuracy, WorstClassAccuracy), trainer.strategy.root_device
        self.robust_ceiling = 1.0
        """Caps the first loader's robust accuracy. `CollapseGuard` sets it to a stronger attack's figure."""
        self._tallies = [
            _Tally(_own_images(loader), *(kind().to(device) for kind in kinds))
            for loader in loaders.flattened
        ]

    def add(
        self,
        loader: int,
        batch: tuple[Tensor, Tensor],
        *,
        model: nn.Module,
        attack: Attack,
        statistics: Statistics | None,
        seed: int,
    ) -> None:
        tally, (images, given) = self._tallies[loader], batch
        count = int(min(len(images), tally.remaining))
        tally.remaining -= count
        clean = robust = labels = top_class(as_labels(given))[:count]
        if count:  # The last batch of a process can be empty.
            check_label_values(given)
            with refereed(model, images[:count], labels, statistics, seed=seed, batch_size=count) as referee:
                check_logits(referee.logits, as_labels(given))
                referee.challenge("validation", attack)
            clean, robust = (labels.where(verdicts, -1) for verdicts in (referee.clean, referee.standing))
        tally.clean.update(clean, labels)
        tally.robust.update(robust, labels)
        tally.worst_class.update(robust, labels)

    def figures(self, **names: str) -> dict[str, Tensor]:
        """The figures to log. With `robust="robust_accuracy"`, they hold `val_robust_accuracy`, say.

        The keywords are `clean`, `robust` and `worst_class`. With several loaders, each name has Lightning's
        suffix, and the first loader's are also there without it.
        """
        found: dict[str, Tensor] = {}
        for index, tally in enumerate(self._tallies):
            if not tally.clean.update_called:
                continue
            suffixes = [""] if index == 0 else []
            if len(self._tallies) > 1:
                suffixes.append(f"/dataloader_idx_{index}")
            for kind, name in names.items():
                value = getattr(tally, kind).compute()
                value = value.clamp(max=self.robust_ceiling) if (kind, index) == ("robust", 0) else value
                found |= {f"{self.split}_{name}{suffix}": value for suffix in suffixes}
        return found
