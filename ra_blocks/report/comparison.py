"""The statistics of a report, as an object for Python and notebooks."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ra_blocks.core.errors import InputError
from ra_blocks.core.text import html_output
from ra_blocks.report import answer
from ra_blocks.report.arranging import Arrangement
from ra_blocks.report.named_settings import absences
from ra_blocks.report.outcome import outcome_html, outcome_text, problem_lines
from ra_blocks.report.settings import Setting, Study, all_settings
from ra_blocks.report.sources import Source, read_sources
from ra_blocks.report.study_tables import differences_table, results_table, verdict
from ra_blocks.report.tables import TextTable


class Accuracies(NamedTuple):
    """One setting's accuracies over its seeds. `Comparison` describes the fields."""

    seeds: int
    robust_mean: float
    robust_std: float | None
    clean_mean: float
    clean_std: float | None


class BaselineDifference(NamedTuple):
    """One setting's robust accuracy minus the baseline's. `Comparison` describes the fields."""

    value: float
    interval: tuple[float, float]
    adjusted_interval: tuple[float, float]
    verdict: str


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison:
    """Settings side by side under one protocol, as `compare` returns them.

    Accuracies and differences are fractions. Printing it, or showing it in a notebook, gives the report's
    tables for this protocol and for all `others`.

    Attributes:
        protocol: The attack, the budget and the images, in words.
        headline: One sentence that says which setting did best, and whether by more than the noise.
        baseline, best: The names of the baseline, and of the setting with the highest robust mean.
        settings: For each name, its number of `seeds`, `robust_mean`, `robust_std`, `clean_mean` and
            `clean_std`. The standard deviations are over seeds, and are `None` for a single seed.
        differences: For each name but the baseline's, the `value` of its robust mean minus the baseline's,
            its 95% `interval`, the `adjusted_interval` that holds for all pairs of settings at once, and
            the `verdict` from the latter: `"better"`, `"worse"`, `"within the noise"` or
            `"training noise unknown"`.
        warnings: Those of the results, and any about results that were repeated or left out.
        others: A `Comparison` for each further protocol among the results.

    Examples:
        >>> import torch
        >>> from ra_blocks import compare, evaluate
        >>> images, labels = torch.rand(32, 1, 8, 8), torch.arange(32) % 2
        >>> def results():
        ...     model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        ...     return [evaluate(model, images, labels, eps=eps, suite="pgd") for eps in (0.01, 0.02)]
        >>> comparison = compare({"first": results(), "second": results()})
        >>> comparison.protocol, [other.protocol for other in comparison.others]
        ('pgd-20, Linf eps 0.01, 32 given images', ['pgd-20, Linf eps 0.02, 32 given images'])
        >>> comparison.settings["second"].seeds, comparison.differences["second"].verdict
        (1, 'training noise unknown')
    """

    protocol: str
    headline: str
    baseline: str
    best: str
    settings: dict[str, Accuracies]
    differences: dict[str, BaselineDifference]
    warnings: list[str]
    others: list["Comparison"]
    _sentences: list[str] = field(init=False, default_factory=list)
    _tables: list[TextTable] = field(init=False, default_factory=list)

    def __repr__(self) -> str:
        own = outcome_text(self.headline, self._sentences, self._tables, self.warnings)
        return "\n\n".join([*own, *map(repr, self.others)])

    def _repr_html_(self) -> str:
        return html_output(
            piece
            for each in (self, *self.others)
            for piece in outcome_html(each.headline, each._sentences, each._tables, each.warnings)
        )


def _accuracies(setting: Setting) -> Accuracies:
    def spread(values: Sequence[float]) -> float | None:
        return statistics.stdev(values) if len(values) > 1 else None

    robust, clean = setting.accuracies(), setting.accuracies("clean")
    return Accuracies(len(robust), setting.mean, spread(robust), setting.clean_mean, spread(clean))


def _comparison(study: Study, others: Sequence[Study] = (), left_out: Sequence[str] = ()) -> Comparison:
    total = len(study.settings)
    comparison = Comparison(
        protocol=study.title,
        headline=answer.headline(study),
        baseline=study.baseline.name,
        best=study.ranked[0].name,
        settings={setting.name: _accuracies(setting) for setting in study.settings},
        differences={
            setting.name: BaselineDifference(d.value, d.interval(), d.interval(total), verdict(d, total))
            for setting, d in study.differences.items()
        },
        warnings=[*answer.warnings_of(study), *left_out],
        others=[_comparison(other) for other in others],
    )
    comparison._sentences.extend(answer.explanation(study))
    comparison._tables.extend([results_table(study), differences_table(study)])
    return comparison


def compare(settings: Mapping[str, Source | Iterable[Source]], baseline: str | None = None) -> Comparison:
    """Say which setting is the most robust, and whether by more than the noise of seeds and images.

    The statistics are those of `ra report`, and nothing is written. Results are compared only if they have
    the same suite, budget and images. Within a setting, the same weights or training seed count once.

    Args:
        settings: For each setting's name, a list with one `Result` for each training seed, or a single
            `Result`. A file that `Result.save` wrote or a run's folder may stand for a result. A run's folder
            also brings the later evaluations of its best checkpoint.
        baseline: The name of the setting that the others are compared with. By default it is the setting
            named `baseline`, or else the first.

    Returns:
        The `Comparison` under the protocol that the most settings share, and that the baseline has if you
        named one. Any further protocols are in its `others`.

    Raises:
        InputError: If a setting has no result that can be read, something else stands in a result's place,
            `baseline` names no setting, or no two settings share a protocol. The message says what differs.

    Examples:
        >>> import torch
        >>> from ra_blocks import compare, evaluate
        >>> labels = torch.arange(200) % 2
        >>> images = 0.4 * torch.rand(200, 1, 8, 8) + 0.2 * labels.view(-1, 1, 1, 1)
        >>> def result(steps, seed):
        ...     torch.manual_seed(seed)
        ...     model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        ...     optimizer = torch.optim.Adam(model.parameters(), 0.05)
        ...     for _ in range(steps):
        ...         optimizer.zero_grad()
        ...         torch.nn.functional.cross_entropy(model(images), labels).backward()
        ...         optimizer.step()
        ...     return evaluate(model, images, labels, eps=0.03, suite="pgd")
        >>> steps = {"untrained": 0, "trained": 200}
        >>> comparison = compare({name: [result(steps[name], seed) for seed in range(5)] for name in steps})
        >>> comparison.headline
        '“trained” did best, and beats “untrained” by more than the noise'
        >>> low, high = comparison.differences["trained"].interval
        >>> comparison.settings["trained"].seeds, 0 < low < high
        (5, True)
    """
    if not isinstance(settings, Mapping):
        raise InputError(
            f"compare needs a name for each setting, and got a {type(settings).__name__}. "
            'Pass a dictionary such as {"relu": [first, second], "silu": [third, fourth]}.'
        )
    sources = read_sources(settings, Arrangement(baseline))
    studies, left_out = sources.studies, problem_lines(sources.records.problems)
    present = {setting.name for setting in all_settings(studies)}
    if missing := [name for name in settings if name not in present]:
        raise InputError(
            f"The setting {missing[0]!r} has no result that can be read. {' '.join(left_out[:3])} "
            "Give it a finished run or a whole result, or leave it out."
        )
    main = next(study for study in studies if baseline in (None, study.baseline.name))
    if len(main.settings) == 1 and len(settings) > 1:
        fault = "No two settings share a" if baseline is None else "No setting has the baseline's"
        raise InputError(
            f"{fault} protocol. {' '.join(absences(main, studies)[:3])} "
            "Evaluate them with the same suite, budget and images."
        )
    return _comparison(main, [study for study in studies if study is not main], left_out)
