"""Suites: which attacks meet the images, in which order."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ra_blocks.attacks import APGD, FGSM, PGD, Attack, TorchAttack
from ra_blocks.attacks.adapters import AUTOATTACK_STAGES, AutoAttackStage
from ra_blocks.attacks.fast import Fast
from ra_blocks.attacks.objectives import is_correct
from ra_blocks.attacks.threat import Threat
from ra_blocks.evaluation.referee import Referee

Columns = dict[str, Tensor]
"""Per-image values by name. `standing/NAME` is the verdict after the attack NAME."""


@dataclass(frozen=True)
class Setting:
    threat: Threat
    classes: int
    batch_size: int
    seed: int


@dataclass(frozen=True)
class Suite:
    """A suite's fields are its options. Each attack meets the images that the earlier ones left standing."""

    follows_cross_entropy: ClassVar[bool] = True
    """Whether a vanishing cross-entropy gradient or a softmax head weakens it."""

    has_own_attacks: ClassVar[bool] = True
    """Other people's attacks meet the user's model itself, never a faster copy."""

    def attacks(self, setting: Setting) -> dict[str, Attack]:
        return {}

    def prepare(self, labels: Tensor, image_shape: torch.Size) -> None:
        """Refuse what this suite cannot run on, before anything runs."""

    def notes(self, setting: Setting) -> list[str]:
        """Where the suite had to depart from its usual form."""
        return []

    def run(self, referee: Referee, setting: Setting, indices: Tensor) -> Columns:
        columns = {}
        for name, attack in self.attacks(setting).items():
            if isinstance(attack, Fast):
                attack = replace(attack, clean_outputs=referee.logits[referee.standing])
            referee.challenge(name, attack, whole=isinstance(attack, Fast | AutoAttackStage))
            columns[f"standing/{name}"] = referee.standing.clone()
        return columns

    def metrics(self, columns: Columns) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class PGDSuite(Suite):
    steps: int = 20
    step_size: float | None = None
    restarts: int = 1
    loss: str = "ce"

    def attacks(self, setting: Setting) -> dict[str, Attack]:
        name = f"pgd-{self.steps}" if self.loss == "ce" else f"pgd-{self.loss}-{self.steps}"
        return {name: PGD(**vars(setting.threat), **vars(self), early_stop=True)}


@dataclass(frozen=True)
class FastSuite(Suite):
    follows_cross_entropy = False

    def attacks(self, setting: Setting) -> dict[str, Attack]:
        return {"fast": Fast(**vars(setting.threat), batch_size=setting.batch_size)}


@dataclass(frozen=True)
class CompactSuite(Suite):
    def attacks(self, setting: Setting) -> dict[str, Attack]:
        return {
            "apgd-ce": APGD(**vars(setting.threat)),
            "apgd-t": APGD(**vars(setting.threat), loss="targeted", batch_size=setting.batch_size),
        }

    def notes(self, setting: Setting) -> list[str]:
        loss = ", and the plain margin in place of the DLR loss" if setting.classes < 4 else ""
        note = (
            f"Reduced for {setting.classes} classes: APGD-T has {setting.classes - 1} target(s) of 9{loss}."
        )
        return [note] if setting.classes < 10 else []


@dataclass(frozen=True)
class AutoAttackSuite(Suite):
    has_own_attacks = False

    def attacks(self, setting: Setting) -> dict[str, Attack]:
        options: dict[str, Any] = {
            "seed": setting.seed,
            "batch_size": setting.batch_size,
            "targets": min(setting.classes - 1, 9),
        }
        stages = [stage for stage in AUTOATTACK_STAGES if stage != "apgd-t" or setting.classes >= 4]
        return {stage: AutoAttackStage(**vars(setting.threat), stage=stage, **options) for stage in stages}

    def notes(self, setting: Setting) -> list[str]:
        dropped = ", and no APGD-T, whose loss needs four classes" if setting.classes < 4 else ""
        note = (
            f"Reduced for {setting.classes} classes, so this is not the standard AutoAttack: "
            f"it has {setting.classes - 1} target(s) of 9{dropped}."
        )
        return [note] if setting.classes < 10 else []

    def run(self, referee: Referee, setting: Setting, indices: Tensor) -> Columns:
        with _silenced(
            "auto-attack"
        ):  # It would repeat, for every stage and chunk, what our checks say once.
            return super().run(referee, setting, indices)


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


@dataclass(frozen=True)
class TorchAttacksSuite(Suite):
    has_own_attacks = False

    attack: str = "PGD"
    attack_args: Mapping[str, Any] = field(default_factory=dict)

    def attacks(self, setting: Setting) -> dict[str, Attack]:
        attack = TorchAttack(**vars(setting.threat), name=self.attack, args=self.attack_args)
        return {f"torchattacks.{self.attack}": attack}

    def notes(self, setting: Setting) -> list[str]:
        note = "torchattacks' AutoAttack runs a tenth of the reference's steps. Use suite=autoattack."
        return [note] if self.attack == "AutoAttack" else []


@dataclass(frozen=True)
class NaresSuite(CompactSuite):
    """NARes reports each attack alone, so each meets every image; the headline is their worst case."""

    def attacks(self, setting: Setting) -> dict[str, Attack]:
        threat, step = vars(setting.threat), setting.threat.eps / 10
        return {
            "fgsm": FGSM(**threat),
            "pgd-20": PGD(**threat, steps=20, step_size=step),
            "pgd-cw-40": PGD(**threat, steps=40, step_size=step, loss="cw"),
            **super().attacks(setting),
        }

    def run(self, referee: Referee, setting: Setting, indices: Tensor) -> Columns:
        attacks, columns = self.attacks(setting), {}
        every_row = torch.arange(len(indices), device=referee.images.device)
        for name in ("fgsm", "pgd-20", "pgd-cw-40"):
            results = [
                referee.attack_rows(name, attacks[name], rows) for rows in every_row.split(setting.batch_size)
            ]
            found, logits = (torch.cat(column) for column in zip(*results, strict=True))
            columns[f"standing/{name}"] = referee.standing.clone()
            columns[f"mean/{name}/robust_accuracy"] = is_correct(logits, referee.labels) & referee.clean
            columns[f"mean/{name}/stable_accuracy"] = is_correct(logits, referee.logits.argmax(1))
            distance = (referee.images - found + 1e-6).flatten(1).abs().amax(1)
            columns[f"mean/{name}/lipschitz"] = (referee.logits - logits).abs().sum(1) / distance

        compact = referee.clean.clone()
        for name in ("apgd-ce", "apgd-t"):
            for rows in every_row[compact].split(setting.batch_size) if compact.any() else ():
                compact[rows] = is_correct(
                    referee.attack_rows(name, attacks[name], rows)[1], referee.labels[rows]
                )
            columns[f"standing/{name}"] = referee.standing.clone()
        return columns | {"mean/aa-compact/robust_accuracy": compact}

    def metrics(self, columns: Columns) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for key, values in columns.items():
            if key.startswith("mean/"):
                _, attack, metric = key.split("/")
                mean = values.double().mean()
                metrics.setdefault(attack, {})[metric] = float(mean) if mean.isfinite() else None
        return metrics
