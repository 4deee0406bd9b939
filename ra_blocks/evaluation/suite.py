"""What a suite is: the attacks that meet the images, and how their results are read."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import Statistics
from ra_blocks.attacks.norms import Threat
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.schema import PlainMetrics, Request

Columns = dict[str, Tensor]
"""Per-image values by name. `standing/NAME` is the verdict after the attack NAME."""

COMPARISON = "pgd-20"
"""The entry of a run's `Result.metrics` that holds PGD-20 beside the suite's own figure."""


@dataclass(frozen=True)
class Conditions:
    """What one evaluation tells its suite.

    Attributes:
        draws: How often a random model is called for each gradient and score. `None` for any other model.
        statistics: How the caller's images were normalised, if they were.
    """

    threat: Threat
    classes: int
    batch_size: int
    seed: int
    draws: int | None = None
    checks: str = "quick"
    statistics: Statistics | None = None


class Figure(NamedTuple):
    """One line of a result's summary. A mean over several forms of each image has no interval."""

    label: str
    accuracy: float
    has_interval: bool = True


def metric_name(attack: str) -> str:
    """An attack's name as search tables spell it, such as `cw40` for `pgd-cw-40`."""
    return attack.replace("pgd-cw-", "cw").replace("pgd-", "pgd").replace("-", "_")


@dataclass(frozen=True)
class Suite:
    """A sequence of attacks. Each one attacks the images that the earlier ones did not break.

    Subclass it and override `attacks`. Pass an instance as `evaluate(suite=...)`, or call `register_suite`
    to choose it by name. If the subclass is a frozen dataclass, its fields are its options, and the result
    records them. Whatever an attack returns is projected into the budget and scored again.

    Attributes:
        has_budget: Whether it needs `eps` and `norm`.
        follows_cross_entropy: Whether a vanishing cross-entropy gradient or a softmax head weakens it.
        is_probed: Whether its figure claims to be a worst case, and so is probed for false robustness.
        allows_stand_in: Whether gradients may come from a faster copy of the model.
        looks_past_masking: Whether it has BPDA and a black-box search, so that the probes need not.
        pools_images: Whether it fills its batches from all of a chunk, which is then larger on a GPU.
        includes_pgd: Whether it runs PGD-20 itself. If not, a training run adds that for comparison.
        passes_per_image: A rough cost for `--dry-run`, where half of the images stand.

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
    passes_per_image: ClassVar[int] = 0
    metrics_layout: ClassVar[Any] = PlainMetrics
    """The type that a saved result's metrics are checked against before the methods below read them."""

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

    def run(self, referee: Evaluator, conditions: Conditions, indices: Tensor) -> Columns:
        """Attack one chunk of images. `indices` says which of all the images they are."""
        columns = {}
        for name, attack in self.attacks(conditions).items():
            if attack.threat != conditions.threat:
                raise InputError(
                    f"The attack {name} has the budget {attack.norm} {attack.eps:g}, which is not the "
                    "evaluation's. Take its eps and norm from conditions.threat."
                )
            self._challenge(referee, name, attack)
            columns[f"standing/{name}"] = referee.verdicts()
        return columns

    def _challenge(self, referee: Evaluator, name: str, attack: Attack) -> None:
        referee.challenge(name, attack)

    def _options(self) -> dict[str, Any]:
        """What the record holds of its fields."""
        return dataclasses.asdict(self)

    def _shares(self, columns: Columns) -> Tensor | None:
        """Each image's score, where the headline is a mean and no worst case."""
        return None

    def _cautions(self, request: Request) -> list[str]:
        """Warnings that follow from what it was asked to evaluate."""
        return []

    def _findings(self, metrics: dict[str, Any]) -> list[str]:
        """Warnings that follow from what its attacks found."""
        return []

    def metrics(self, columns: Columns) -> dict[str, Any]:
        """`Result.metrics`, from the columns of all chunks."""
        return {}

    # The rest read a result, which may come from a file, so they need no instance.

    @classmethod
    def headline(cls, result: Result) -> str:
        """What the robust accuracy was measured under."""
        return result.attacks[0]["name"] if len(result.attacks) == 1 else result.suite

    @classmethod
    def beside(cls, result: Result) -> dict[str, float]:
        """The accuracies that tables show next to the headline."""
        comparison = result.metrics.get(COMPARISON, {}).get("robust_accuracy")
        return {} if comparison is None else {COMPARISON: comparison}

    @classmethod
    def summary(cls, result: Result) -> list[Figure]:
        """What the terminal shows below the clean accuracy."""
        earlier = [Figure(f"after {a['name']}", a["robust_accuracy"]) for a in result.attacks[:-1]]
        beside = [Figure(f"{name}, for comparison", value) for name, value in cls.beside(result).items()]
        return [*(earlier or beside), Figure(f"robust ({cls.headline(result)})", result.robust_accuracy)]

    @classmethod
    def details(cls, result: Result) -> list[list[str]]:
        """A further table for the terminal, header first."""
        return []

    @classmethod
    def remarks(cls, result: Result) -> list[str]:
        """Further lines for a model card."""
        return []

    @classmethod
    def table_metrics(cls, result: Result) -> dict[str, float]:
        """The figures under the names that search tables use."""
        figures = {result.suite: result.robust_accuracy} | cls.beside(result)
        return {metric_name(name): value for name, value in figures.items()}

    @classmethod
    def variant(cls, result: Result) -> object:
        """What else, besides the attacks' settings, keeps two results out of one column."""
        return None
