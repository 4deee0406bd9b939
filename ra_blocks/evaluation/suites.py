"""The built-in suites of attacks."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ra_blocks.attacks import APGD, FGSM, PGD, Attack, TorchAttack
from ra_blocks.attacks.adapters import AUTOATTACK_STAGES, RAND_STAGES, AutoAttackStage
from ra_blocks.attacks.objectives import is_correct
from ra_blocks.evaluation.referee import Referee
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.result_parts import AttackMetrics
from ra_blocks.evaluation.suite import Columns, Conditions, Figure, Suite, metric_name


@dataclass(frozen=True)
class PGDSuite(Suite):
    """One PGD attack. `PGD` describes the options."""

    allows_stand_in = includes_pgd = True

    steps: int = 20
    step_size: float | None = None
    restarts: int = 1
    loss: str = "ce"

    @property
    def passes_per_image(self) -> int:  # type: ignore[override]
        return self.steps * self.restarts + 5

    @property
    def name(self) -> str:
        return f"pgd-{self.steps}" if self.loss == "ce" else f"pgd-{self.loss}-{self.steps}"

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        return {self.name: PGD(**vars(conditions.threat), **vars(self), early_stop=True)}

    @classmethod
    def table_metrics(cls, result: Result) -> dict[str, float]:
        return {metric_name(cls.headline(result)): result.robust_accuracy}


@dataclass(frozen=True)
class CompactSuite(Suite):
    """The two APGD attacks of AutoAttack, in our own implementation."""

    allows_stand_in = True
    passes_per_image = 1100

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        return {
            "apgd-ce": APGD(**vars(conditions.threat)),
            "apgd-t": APGD(**vars(conditions.threat), loss="targeted", batch_size=conditions.batch_size),
        }

    def notes(self, conditions: Conditions) -> list[str]:
        loss = ", and the plain margin in place of the DLR loss" if conditions.classes < 4 else ""
        targets = conditions.classes - 1
        note = f"Reduced for {conditions.classes} classes: APGD-T has {targets} target(s) of 9{loss}."
        return [note] if conditions.classes < 10 else []


@dataclass(frozen=True)
class AutoAttackSuite(Suite):
    """AutoAttack, run by the reference code: its standard version, or `rand` for a random model."""

    passes_per_image = 8000

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        options: dict[str, Any] = {
            "seed": conditions.seed,
            "batch_size": conditions.batch_size,
            "targets": min(conditions.classes - 1, 9),
            "draws": conditions.draws,
        }
        version = RAND_STAGES if conditions.draws else AUTOATTACK_STAGES
        fewest_classes = {"apgd-t": 4, "apgd-dlr": 3}
        stages = [stage for stage in version if conditions.classes >= fewest_classes.get(stage, 2)]
        return {stage: AutoAttackStage(**vars(conditions.threat), stage=stage, **options) for stage in stages}

    def notes(self, conditions: Conditions) -> list[str]:
        if conditions.draws:
            note = "Reduced for 2 classes: no APGD-DLR, whose loss needs three."
            return [note] if conditions.classes < 3 else []
        dropped = ", and no APGD-T, whose loss needs four classes" if conditions.classes < 4 else ""
        note = (
            f"Reduced for {conditions.classes} classes, so this is not the standard AutoAttack: "
            f"it has {conditions.classes - 1} target(s) of 9{dropped}."
        )
        return [note] if conditions.classes < 10 else []

    def _challenge(self, referee: Referee, name: str, attack: Attack) -> None:
        # Its logger would repeat, for every stage and chunk, what our checks say once.
        with _silenced("auto-attack"), referee.if_it_runs(name):
            referee.challenge(name, attack)

    @classmethod
    def headline(cls, result: Result) -> str:
        reduced = "reduced " if result.is_reduced else ""
        version = " rand" if "random_draws" in result.protocol else ""
        return f"{reduced}{result.suite}{version}"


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
    """One attack of the torchattacks library. `TorchAttack` describes the options."""

    attack: str = "PGD"
    attack_args: Mapping[str, Any] = field(default_factory=dict)

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        attack = TorchAttack(**vars(conditions.threat), name=self.attack, args=self.attack_args)
        return {f"torchattacks.{self.attack}": attack}

    def notes(self, conditions: Conditions) -> list[str]:
        note = "torchattacks' AutoAttack runs a tenth of the reference's steps. Use suite=autoattack."
        return [note] if self.attack == "AutoAttack" else []


@dataclass(frozen=True)
class NaresSuite(CompactSuite):
    """NARes reports each attack alone, so each meets every image; the headline is their worst case."""

    includes_pgd = True
    passes_per_image = 1250
    metrics_layout = dict[str, AttackMetrics]

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        threat, step = vars(conditions.threat), conditions.threat.eps / 10
        return {
            "fgsm": FGSM(**threat),
            "pgd-20": PGD(**threat, steps=20, step_size=step),
            "pgd-cw-40": PGD(**threat, steps=40, step_size=step, loss="cw"),
            **super().attacks(conditions),
        }

    def run(self, referee: Referee, conditions: Conditions, indices: Tensor) -> Columns:
        attacks, columns = self.attacks(conditions), {}
        every_row = torch.arange(len(indices), device=referee.images.device)
        for name in ("fgsm", "pgd-20", "pgd-cw-40"):
            results = [
                referee.attack_rows(name, attacks[name], rows)
                for rows in every_row.split(conditions.batch_size)
            ]
            found, logits = (torch.cat(column) for column in zip(*results, strict=True))
            columns[f"standing/{name}"] = referee.verdicts()
            columns[f"mean/{name}/robust_accuracy"] = is_correct(logits, referee.labels) & referee.clean
            columns[f"mean/{name}/stable_accuracy"] = is_correct(logits, referee.logits.argmax(1))
            distance = (referee.images - found + 1e-6).flatten(1).abs().amax(1)
            columns[f"mean/{name}/lipschitz"] = (referee.logits - logits).abs().sum(1) / distance

        compact = referee.clean.clone()
        for name in ("apgd-ce", "apgd-t"):
            for rows in every_row[compact].split(conditions.batch_size) if compact.any() else ():
                _, logits = referee.attack_rows(name, attacks[name], rows)
                compact[rows] = is_correct(logits, referee.labels[rows])
            columns[f"standing/{name}"] = referee.verdicts()
        return columns | {"mean/aa-compact/robust_accuracy": compact}

    def metrics(self, columns: Columns) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for key, values in columns.items():
            if key.startswith("mean/"):
                _, attack, metric = key.split("/")
                mean = values.double().mean()
                metrics.setdefault(attack, {})[metric] = float(mean) if mean.isfinite() else None
        return metrics

    @classmethod
    def summary(cls, result: Result) -> list[Figure]:
        alone = [Figure(f"{name} alone", found["robust_accuracy"]) for name, found in result.metrics.items()]
        return [*alone, Figure(f"robust ({result.suite})", result.robust_accuracy)]

    @classmethod
    def details(cls, result: Result) -> list[list[str]]:
        rows = [["attack", "stable accuracy", "Lipschitz"]]
        for name, found in result.metrics.items():
            if "lipschitz" in found:
                lipschitz = "NaN" if found["lipschitz"] is None else f"{found['lipschitz']:.2f}"
                rows.append([name, f"{found['stable_accuracy']:.2%}", lipschitz])
        return rows

    @classmethod
    def table_metrics(cls, result: Result) -> dict[str, float]:
        suffixes = {"robust_accuracy": "", "stable_accuracy": "_stable", "lipschitz": "_lipschitz"}
        return super().table_metrics(result) | {
            metric_name(attack) + suffixes[metric]: value
            for attack, found in result.metrics.items()
            for metric, value in found.items()
            if metric in suffixes and value is not None
        }
