"""The `eval` keys of a training job: what its best checkpoint is scored with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ra_blocks.attacks.norms import parse_eps
from ra_blocks.core.arguments import check_choice, check_int, check_mapping
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.suite import Suite
from ra_blocks.evaluation.suites import SUITES, create_suite


@dataclass(frozen=True, kw_only=True)
class Score:
    """One evaluation of a run. `key` is where the config has it, and `options` are the suite's."""

    key: str
    suite: str
    eps: float | str
    norm: str
    samples: int | None
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        parse_eps(self.eps, self.norm, f"{self.key}.eps")
        check_choice(f"{self.key}.suite", self.suite, [n for n, suite in SUITES.items() if suite.has_budget])
        check_int(f"{self.key}.samples", 1 if self.samples is None else self.samples)

    def build(self) -> Suite:
        return create_suite(self.suite, self.options)


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    suite: str
    eps: float | str
    norm: str
    split: str
    samples: int | None
    batch_size: int
    options: Mapping[str, Any] | None = None
    also: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("eval.split", self.split, ("test", "val"))
        check_int("eval.batch_size", self.batch_size)
        for name in check_mapping("eval.options", self.options or {}):
            check_choice("suite under eval.options", name, SUITES)
        for score in (self.main, *self.further.values()):
            score.build()

    def _options_of(self, suite: object) -> dict[str, Any]:
        return check_mapping(f"eval.options.{suite}", (self.options or {}).get(str(suite)) or {})

    @property
    def main(self) -> Score:
        """That of `result.json`."""
        shared: dict[str, Any] = {key: getattr(self, key) for key in ("suite", "eps", "norm", "samples")}
        return Score(key="eval", **shared, options=self._options_of(self.suite))

    @property
    def further(self) -> dict[str, Score]:
        """Those of `eval.also`, by the names of their files."""
        named = check_mapping("eval.also", self.also or {})
        return {str(name): self._further(str(name), own) for name, own in named.items() if own is not None}

    def _further(self, name: str, given: object) -> Score:
        if not re.fullmatch(r"[\w-]+", name):
            raise InputError(
                f"A name under eval.also can have only letters, digits, - and _. Rename {name!r}."
            )
        own = check_mapping(key := f"eval.also.{name}", given)
        if own.get("norm", self.norm) != self.norm and "eps" not in own:
            raise InputError(f"eval.eps is an {self.norm} budget. With {key}.norm, set {key}.eps too.")
        shared = {field: own.pop(field, getattr(self, field)) for field in ("suite", "eps", "norm")}
        limits = [
            check_int(f"{key}.samples", n) for n in (own.pop("samples", None), self.samples) if n is not None
        ]
        options = self._options_of(shared["suite"]) | own
        return Score(key=key, **shared, samples=min(limits, default=None), options=options)
