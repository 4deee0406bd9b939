"""Scoring a run's best checkpoint: its result, and the further evaluations of `eval.also`."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from lightning_modules.data import Split
from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.naming import digest
from lightning_modules.jobs.config.scoring import Score, ScoringConfig
from lightning_modules.runtime.console import ProgressLine, console, without_repeats
from ra_blocks import Result, evaluate
from ra_blocks.attacks.norms import Threat, parse_eps
from ra_blocks.core.errors import memory_errors
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.result import to_digits
from ra_blocks.evaluation.schema import COMPARISON
from ra_blocks.evaluation.suite import Conditions
from ra_blocks.evaluation.suites import progress_suffix


@dataclass(frozen=True)
class Scoring:
    """The evaluations of one run.

    Attributes:
        checksum: That of the images.
        options: For the main suite, over those of the config.
    """

    config: ScoringConfig
    images: Split
    checksum: str
    seed: int
    folder: RunFolder
    is_distributed: bool
    options: Mapping[str, object]

    @property
    def scores(self) -> list[Score]:
        return [self.config.main, *self.config.further.values()]

    def check(self, classes: int) -> None:
        """Refuse now what would otherwise be refused after training."""
        for score in self.scores:
            suite, threat = score.build(), Threat(parse_eps(score.eps, score.norm), score.norm)
            suite.prepare(self.images.labels, torch.Size(self.images.image_shape))
            suite.attacks(Conditions(threat, classes, self.config.batch_size, self.seed))

    def passes(self) -> int:
        """A rough count of what it will take."""
        count = len(self.images)
        return sum(min(s.samples or count, count) * s.build().passes_per_image for s in self.scores)

    def results(self, model: nn.Module) -> tuple[Result, dict[str, Result]]:
        """The run's own result and the further ones. A warning that several share is shown once."""
        with without_repeats():
            return self.result(model), self.further(model)

    def result(self, model: nn.Module) -> Result:
        """The configured suite, with PGD-20 beside it."""
        main = self.config.main
        result = self._evaluate(model, dataclasses.replace(main, options={**main.options, **self.options}))
        if main.build().includes_pgd:
            return result
        pgd = self._evaluate(model, dataclasses.replace(main, suite="pgd", options={}), checks="none")
        comparison = {
            "robust_accuracy": pgd.robust_accuracy,
            "robust": to_digits(pgd.robust),
            "settings": pgd.attacks[0]["settings"],
        }
        return dataclasses.replace(result, metrics=result.metrics | {COMPARISON: comparison})

    def further(self, model: nn.Module) -> dict[str, Result]:
        return {name: self._evaluate(model, score) for name, score in self.config.further.items()}

    def _evaluate(self, model: nn.Module, score: Score, checks: str = "quick") -> Result:
        arguments: Values = {
            "suite": score.suite,
            "eps": score.eps,
            "norm": score.norm,
            "samples": score.samples and min(score.samples, len(self.images)),
            "batch_size": self.config.batch_size,
            "seed": self.seed,
            **score.options,
        }
        # These may change until the run is scored, so each choice of them has its own finished chunks.
        # The batch size is no such choice, and the others are named as they were when it was.
        choice = digest(arguments | {"distributed": None, "batch_size": 128}, self.checksum)
        remedy = f"The training is saved. Set eval.batch_size={max(self.config.batch_size // 2, 1)} to go on."
        with ProgressLine(console) as line, memory_errors(remedy):
            return evaluate(
                model,
                self.images,
                self.images.labels,
                **arguments,
                checks=checks,
                distributed=self.is_distributed,
                progress_dir=self.folder.progress / f"{score.suite}-{choice}{progress_suffix(score.suite)}",
                on_progress=functools.partial(line.update, f"scoring with {score.suite}"),
            )
