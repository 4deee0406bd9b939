"""Suites of what the caller brings: attacks, or a source model to transfer from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ra_blocks.attacks import PGD, Attack
from ra_blocks.attacks.attack import changed
from ra_blocks.attacks.eot import ExpectedMargin
from ra_blocks.attacks.guard import device_of, untouched
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.threat import Threat, parse_eps
from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.inputs import count_classes
from ra_blocks.evaluation.models import pixel_module
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.result_parts import Request
from ra_blocks.evaluation.suite import Conditions, Suite


@dataclass(frozen=True)
class GivenAttacks(Suite):
    """What `suite=` makes of an `Attack`, or of a list of them."""

    given: Sequence[Attack]

    def __post_init__(self) -> None:
        if not self.given or not all(isinstance(attack, Attack) for attack in self.given):
            kinds = ", ".join(type(attack).__name__ for attack in self.given) or "an empty list"
            raise InputError(
                f"suite takes a name, a Suite, an Attack or a list of Attacks, not {kinds}. For an attack "
                "of your own, subclass ra_blocks.attacks.Attack. For normalised images, pass mean= and std=."
            )

    def threat(self, eps: object, norm: str) -> Threat:
        """The attacks' budget, which must be the evaluation's where that has one."""
        threats = [attack.threat for attack in self.given]
        threats += [] if eps is None else [Threat(parse_eps(eps, norm), norm)]
        if len(set(threats)) > 1:
            listed = ", ".join(f"{threat.norm} {threat.eps:g}" for threat in dict.fromkeys(threats))
            raise InputError(
                f"One evaluation has one budget, and this one has {listed}. Give every attack the same, and "
                "leave eps out."
            )
        return threats[0]

    @property
    def names(self) -> list[str]:
        kinds = [type(attack).__name__ for attack in self.given]
        return [
            f"{kind}-{kinds[: index + 1].count(kind)}" if kinds.count(kind) > 1 else kind
            for index, kind in enumerate(kinds)
        ]

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        attacks = [changed(attack, eps=conditions.threat.eps, batchnorm="eval") for attack in self.given]
        return dict(zip(self.names, attacks, strict=True))

    def _options(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True, kw_only=True)
class _Transferred(Attack):
    """Runs `attack` on `source`, and never calls the model under evaluation."""

    averages_draws = True

    attack: Attack
    source: nn.Module
    classes: int

    def settings(self) -> dict[str, Any]:
        return self.attack.settings() | {"source_sha256": weights_hash(self.source)}

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        source, device = self.source, device_of(self.source)
        with untouched(source):
            if (classes := count_classes(source, images[:1].to(device), labels.new_zeros(1))) != self.classes:
                raise InputError(f"The source has {classes} classes, and the model {self.classes}.")
        attacked = self.attack(source, images.to(device), labels.to(device), generator=generator)
        return attacked.to(images.device)


def _is_its_own_source(request: Request) -> bool:
    """Two models that show no weights have one hash, and need not be the same."""
    own = request["weights_sha256"]
    return request["options"].get("source_sha256") == own != weights_hash(nn.Identity())


@dataclass(frozen=True)
class TransferSuite(Suite):
    """PGD on a source model, with the cross-entropy and then the margin. It is run to its last step.

    Attributes:
        source: A module that takes the same images as the model.
    """

    is_probed = False
    passes_per_image = 3

    source: Any = None
    steps: int = 50

    def __post_init__(self) -> None:
        check_int("steps", self.steps)
        if self.source is None:
            raise InputError("The transfer suite needs source=MODEL. In `ra eval`, set transfer.source=RUN.")
        if not isinstance(self.source, nn.Module):
            raise InputError(
                f"source must be a module, not a {type(self.source).__name__}. "
                "Open a checkpoint with ra_blocks.load_model(path)."
            )

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        threat, source = vars(conditions.threat), pixel_module(self.source, statistics=conditions.statistics)
        attacks = {
            "transfer-ce": PGD(**threat, steps=self.steps),
            "transfer-margin": ExpectedMargin(**threat, steps=self.steps, draws=1),
        }
        return {
            name: _Transferred(**threat, attack=attack, source=source, classes=conditions.classes)
            for name, attack in attacks.items()
        }

    def _options(self) -> dict[str, Any]:
        return {"source_sha256": weights_hash(self.source), "steps": self.steps}

    def _cautions(self, request: Request) -> list[str]:
        warning = (
            "Not a transfer: the source has the same weights as the model, so this is a white-box figure. "
            "Choose a source that was trained separately."
        )
        return [warning] if _is_its_own_source(request) else []

    @classmethod
    def remarks(cls, result: Result) -> list[str]:
        if _is_its_own_source(result.protocol):
            return ["The attack was made on these very weights, and not on another model."]
        return ["The attack was made on another model. An attack on this model itself would break more."]
