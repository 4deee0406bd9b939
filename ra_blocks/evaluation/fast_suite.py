"""The suite of our own attack, and the record of its stages."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ra_blocks.attacks import Attack
from ra_blocks.attacks.adapters import Square
from ra_blocks.attacks.eot import ExpectedMargin
from ra_blocks.attacks.fast import PROTOCOL, STAGES, Fast, StageLog
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.objectives import margin
from ra_blocks.evaluation.referee import Referee
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.result_parts import FastMetrics
from ra_blocks.evaluation.suite import Columns, Conditions, Suite

_LOGGED_STAGES = (*STAGES, "square")
FULL_CHECK_IMAGES, FULL_CHECK_QUERIES = 128, 1000
TELLING_SHARE = 0.1
"""Gradients have failed where queries break more than this share of the images that they left standing."""


def progress_suffix(suite: str) -> str:
    """Ends the name of a progress folder, so that `fast` never meets the chunks of an earlier protocol."""
    return f"-v{PROTOCOL}" if suite == "fast" else ""


def is_first_protocol(result: Result) -> bool:
    """Whether it was measured by `fast` with plain gradients alone, as in release 0.1."""
    return any(a["name"] == "fast" and "protocol" not in a["settings"] for a in result.attacks)


@dataclass(frozen=True, kw_only=True)
class _LoggedFast(Fast):
    """`Fast` with a log that the suite can read after the call."""

    log: StageLog | None = None

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        return self._search(model, images, labels, generator, self.log or StageLog())


_LoggedFast.__name__ = Fast.__name__  # An attack's noise is keyed on its name.


@dataclass(frozen=True)
class FastSuite(Suite):
    """Our own `Fast` attack, or ascents on the expected margin for a random model.

    Attributes:
        escalate: `False` is the protocol of release 0.1, for a figure to set beside that release's.
    """

    follows_cross_entropy = False
    allows_stand_in = pools_images = True
    passes_per_image = 80
    metrics_layout = FastMetrics

    escalate: bool = True

    @property
    def looks_past_masking(self) -> bool:  # type: ignore[override]
        return self.escalate

    def _options(self) -> dict[str, Any]:
        return {} if self.escalate else {"escalate": False}

    def _fast_options(self, conditions: Conditions) -> dict[str, Any]:
        return vars(conditions.threat) | {"batch_size": conditions.batch_size, "escalate": self.escalate}

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        if not conditions.draws:
            return {"fast": Fast(**self._fast_options(conditions))}
        # Momentum makes up for the smaller number of draws in each step.
        shared = {**vars(conditions.threat), "draws": max(conditions.draws // 4, 1)}
        ranks = range(min(conditions.classes - 1, 3))
        return {
            "eot": ExpectedMargin(**shared),
            "eot-bpda": ExpectedMargin(**shared, steps=40, bpda=True),
            **{f"eot-target-{rank + 1}": ExpectedMargin(**shared, target=rank) for rank in ranks},
        }

    def _challenge(self, referee: Referee, name: str, attack: Attack) -> None:
        with referee.if_it_runs(name) if name == "eot-bpda" else nullcontext():
            referee.challenge(name, attack)

    def run(self, referee: Referee, conditions: Conditions, indices: Tensor) -> Columns:
        if conditions.draws:
            return super().run(referee, conditions, indices)
        attacked = referee.standing.clone()
        log = StageLog()
        attack = _LoggedFast(
            **self._fast_options(conditions), clean_outputs=referee.logits[attacked], log=log
        )
        referee.challenge("fast", attack)
        referee.left_out |= log.failed
        columns: Columns = {}
        for stage in _LOGGED_STAGES:
            passes, broken = torch.zeros_like(referee.labels), torch.zeros_like(attacked)
            if stage in log.passes:
                passes[attacked], broken[attacked] = log.passes[stage], log.broken[stage]
            elif stage == "square" and self.escalate and conditions.checks == "full":
                self._full_check(referee, conditions, passes, broken)
            columns |= {f"passes/{stage}": passes, f"broken/{stage}": broken}
        # The referee has the last word on what was broken.
        columns |= {key: value & ~referee.standing for key, value in columns.items() if "broken/" in key}
        return columns | {"standing/fast": referee.verdicts()}

    @staticmethod
    def _full_check(referee: Referee, conditions: Conditions, passes: Tensor, broken: Tensor) -> None:
        """Run the reference's Square attack on the images of least margin. Fills in `passes` and `broken`."""
        rows = referee.standing.nonzero()[:, 0]
        rows = rows[margin(referee.logits, referee.labels)[rows].argsort(descending=True)[:FULL_CHECK_IMAGES]]
        if len(rows) and conditions.threat.eps and Square.suits(referee.images, conditions.threat.norm):
            with referee.if_it_runs("square"):
                for batch in rows.split(conditions.batch_size):
                    attack = Square(**vars(conditions.threat), queries=FULL_CHECK_QUERIES)
                    before = cast(int, referee.model.passes)
                    referee.attack_rows("square", attack, batch)
                    passes[batch] = max((cast(int, referee.model.passes) - before) // len(batch), 1)
            broken[rows] = ~referee.standing[rows]

    def metrics(self, columns: Columns) -> dict[str, Any]:
        stages = {}
        for stage in _LOGGED_STAGES:
            if (passes := columns.get(f"passes/{stage}")) is not None and passes.any():
                tried, broken = int((passes > 0).sum()), int(columns[f"broken/{stage}"].sum())
                stages[stage] = {"tried": tried, "broken": broken, "passes": int(passes.sum())}
        return {"stages": stages} if stages else {}

    def _findings(self, metrics: dict[str, Any]) -> list[str]:
        stages, found = metrics.get("stages", {}), []
        if broken := stages.get("bpda", {}).get("broken"):
            found.append(
                f"BPDA: the model hides its gradients, and {broken} image(s) fell only to an approximate "
                "backward pass. They count as broken here, and other attacks will overstate this model."
            )
        broken = sum(stages.get(name, {}).get("broken", 0) for name in ("black-box", "square"))
        tried = stages.get("black-box", {}).get("tried", 0)
        if broken > max(TELLING_SHARE * tried, 1) and broken < tried:
            found.append(
                f"Black box: queries without gradients broke {broken} of the {tried} images that gradients "
                "did not break. They count as broken, but an attack made for this model may break more."
            )
        return found

    @classmethod
    def headline(cls, result: Result) -> str:
        if "random_draws" in result.protocol:
            return f"{result.suite} with EOT"
        return f"{result.suite} 0.1" if is_first_protocol(result) else result.suite

    @classmethod
    def details(cls, result: Result) -> list[list[str]]:
        keys, stages = ("tried", "broken", "passes"), result.metrics.get("stages", {})
        rows = [[name, *(f"{stage[key]:,}" for key in keys)] for name, stage in stages.items()]
        return [["stage", "images tried", "broken", "passes"], *rows] if rows else []

    @classmethod
    def variant(cls, result: Result) -> object:
        return True if "square" in result.metrics.get("stages", {}) else None
