"""What a suite is: the attacks that meet the images, in order."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import Statistics
from ra_blocks.attacks.norms import Threat
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.schema import CodedWarning

Columns = dict[str, Tensor]
"""Per-image values by name. Saved progress holds them under these names."""

AFTER = "standing/"
"""Begins the name of the column that has each image's score after an attack. The attack's name follows."""


@dataclass(frozen=True)
class Conditions:
    """What one evaluation tells its suite.

    Attributes:
        draws: How often a random model is called for each gradient and score. `None` for any other model.
        statistics: How the caller's images were normalised, if they were.
        limit: Up to which size each image's smallest change is sought. `None` if no curve was asked for.
    """

    threat: Threat
    classes: int
    batch_size: int
    seed: int
    draws: int | None = None
    checks: str = "quick"
    statistics: Statistics | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Suite:
    """A sequence of attacks. Each one attacks the images that the earlier ones did not break.

    Subclass it and override `attacks`. Pass an instance as `evaluate(suite=...)`, or call `register_suite`
    to choose it by name. If the subclass is a frozen dataclass, its fields are its options, and the result
    records them. Whatever an attack returns is projected into the budget and scored again.

    Attributes:
        has_budget: Whether it needs `eps` and `norm`.
        follows_cross_entropy: Whether a vanishing cross-entropy gradient or a softmax head weakens it.
        is_probed: Whether its accuracy claims to be a worst case, and so is probed for false robustness.
        allows_stand_in: Whether its gradients may come from a compiled model, with `compile=True`.
        looks_past_masking: Whether it has BPDA and a black-box search, so that the probes need not.
        pools_images: Whether it fills its batches from all of a chunk, which is then larger on a GPU.
        includes_pgd: Whether it runs PGD-20 itself. If not, a training run adds that for comparison.
        can_aim: Whether it takes a `target` and a `mask`. A published protocol does not.
        passes_per_image: A rough cost for `--dry-run`, where half of the images are robust.

    Examples:
        >>> import torch
        >>> from ra_blocks import Suite, evaluate
        >>> from ra_blocks.attacks import FGSM, PGD
        >>> class CheapFirst(Suite):
        ...     def attacks(self, conditions):
        ...         eps, norm = conditions.threat.eps, conditions.threat.norm
        ...         return {"fgsm": FGSM(eps, norm=norm), "pgd-5": PGD(eps, norm=norm, steps=5)}
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images, labels = torch.rand(8, 1, 8, 8), torch.randint(10, (8,))
        >>> result = evaluate(model, images, labels, eps=0.1, suite=CheapFirst())
        >>> result.suite, [attack["name"] for attack in result.attacks]
        ('CheapFirst', ['fgsm', 'pgd-5'])
    """

    has_budget: ClassVar[bool] = True
    follows_cross_entropy: ClassVar[bool] = True
    is_probed: ClassVar[bool] = True
    allows_stand_in: ClassVar[bool] = False
    looks_past_masking: ClassVar[bool] = False
    pools_images: ClassVar[bool] = False
    includes_pgd: ClassVar[bool] = False
    can_aim: ClassVar[bool] = True
    passes_per_image: ClassVar[int] = 0

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        """The attacks by name, in order.

        Args:
            conditions: Has `threat.eps`, `threat.norm`, the number of `classes`, `batch_size` and `seed`.
        """
        return {}

    def prepare(self, labels: Tensor, image_shape: torch.Size) -> None:
        """Refuse `labels` of shape (N,) or an `image_shape` (C, H, W) that it cannot run on."""

    def notes(self, conditions: Conditions) -> list[str]:
        """Warnings for the result, where the suite must depart from its usual form under `conditions`."""
        return []

    def run(self, evaluator: Evaluator, conditions: Conditions, indices: Tensor) -> Columns:
        """Attack the chunk that `evaluator` holds, under `conditions`. Its images are those at `indices`."""
        columns = {}
        for name, attack in self.attacks(conditions).items():
            if attack.threat != conditions.threat:
                raise InputError(
                    f"The attack {name} has the budget {attack.norm} {attack.eps:g}, which is not the "
                    "evaluation's. Take its eps and norm from conditions.threat."
                )
            evaluator.run(name, attack)
            columns[AFTER + name] = evaluator.robust_scores()
        return columns

    def metrics(self, columns: Columns) -> dict[str, Any]:
        """`Result.metrics`, from the `columns` of all chunks."""
        return {}

    def _options(self) -> dict[str, Any]:
        """What the record holds of its fields."""
        return dataclasses.asdict(self)

    def _mean_scores(self, columns: Columns) -> Tensor | None:
        """Each image's score, where the robust accuracy is a mean and no worst case."""
        return None

    def _check_model(self, model: nn.Module, image: Tensor, loader: Statistics | None) -> None:
        """Refuse a model on which its accuracy would not mean what its name says."""

    def _warnings(self, conditions: Conditions, metrics: dict[str, Any]) -> list[CodedWarning]:
        """What the suite has to say about what it was asked for, and about what it found."""
        return [CodedWarning("note", note) for note in self.notes(conditions)]
