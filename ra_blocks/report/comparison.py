"""Which setting did best, and whether by more than the noise: in sentences, and as an object for Python."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from ra_blocks.core.errors import InputError
from ra_blocks.core.text import html_output, html_paragraph, html_warning, printable
from ra_blocks.records.configs import Candidate, duplicate_warnings
from ra_blocks.records.reading import Problem
from ra_blocks.report.curves import crossings, curve_sentences, curves_table
from ra_blocks.report.names import arranged
from ra_blocks.report.results import Source, read_results
from ra_blocks.report.study import Setting, Study, protocol_changes, studies_of
from ra_blocks.report.study_tables import differences_table, interval_cell, results_table, validation_protocol
from ra_blocks.report.tables import TextTable
from ra_blocks.report.wording import listed, seed_counts


def _describe_lead(study: Study, other: Setting, role: str) -> str:
    total, best = len(study.settings), study.ranked[0]
    difference = best.minus(other)
    rival = f"the {role}" if other.name == role else f"the {role}, “{other.name}”,"
    if math.isclose(best.robust, other.robust):
        return f"It is level with {rival.removesuffix(',')}."
    points = f"{100 * difference.value:.2f}"
    lead = f"Its lead over {rival} is {'under 0.01' if points == '0.00' else points} points"
    bounds = interval_cell(difference, total)
    if not difference.knows_seeds:
        return f"{lead} ({bounds}, from the choice of images alone)."
    return f"{lead} ({bounds}): {'larger than' if difference.is_clear(total) else 'within'} the noise."


def _rivals(study: Study) -> dict[Setting, str]:
    """The settings that the best is measured against, with their roles. None is suspect."""
    best, *others = study.ranked
    roles = {study.baseline: "baseline"} | {s: "runner-up" for s in others[:1] if s is not study.baseline}
    return {setting: role for setting, role in roles.items() if not (setting is best or setting.is_suspect)}


def headline(study: Study) -> str:
    """One sentence that says which setting did best, and whether its lead is larger than the noise."""
    best, total = study.ranked[0], len(study.settings)
    if best.is_suspect and total > 1:
        return "Every accuracy is suspect, so no setting did best"
    if (other := next(iter(_rivals(study)), None)) is None:
        rest = ", and every other is suspect" if total > 1 else f" ({best.mark} suspect)" * best.is_suspect
        return f"“{best.name}” has {best.robust:.2%} {study.measure.lower()}{rest}"
    if math.isclose(best.robust, other.robust):
        return f"“{best.name}” and “{other.name}” are level"
    if not (difference := best.minus(other)).knows_seeds:
        return f"“{best.name}” did best, but training noise is unknown"
    if difference.is_clear(total):
        return f"“{best.name}” did best, and beats “{other.name}” by more than the noise"
    return f"“{best.name}” did best, but its lead over “{other.name}” is within the noise"


def _choice(study: Study) -> Setting | None:
    """The setting that validation chooses, if all were validated alike. Test images must not choose."""
    runs = [row.run for setting in study.settings for row in setting.seeds]
    if study.protocol.split != "test" or not all(run and run.result.validation_accuracy for run in runs):
        return None
    kinds = {(validation_protocol(r), r.result.context["training"].get("monitor")) for r in runs if r}
    if len(kinds) > 1 or any(setting.is_suspect for setting in study.settings):
        return None
    return max(study.ranked, key=lambda s: fmean(run.result.validation_accuracy or 0 for run in s.runs))


def explanation(study: Study) -> list[str]:
    """The sentences below the headline: what varied, the best accuracy, and the size of its lead."""
    best, total = study.ranked[0], len(study.settings)
    seeds = [len(setting.seeds) for setting in study.settings]
    sentences = []
    if total > 1:
        what = listed(list(map(study.key_name, study.keys))) or "the weights evaluated"
        sentences.append(f"What varied: {what}, over {total} settings with {seed_counts(seeds)} each.")
        if study.results.confounded:
            others = listed(list(map(study.key_name, study.results.confounded)))
            sentences.append(f"These changed along with it: {others}.")
    sentences.append(
        f"“{best.name}” has {best.robust:.2%}{best.mark} {study.conditions}, "
        f"and {best.clean:.2%} on the clean ones."
    )
    if total > 1 and study.protocol.eps and not any(setting.robust for setting in study.settings):
        sentences.append("Every setting has 0%, so this budget cannot tell them apart. Try a smaller eps.")
        return [*map(printable, sentences), *curve_sentences(study)]
    sentences += [_describe_lead(study, other, role) for other, role in _rivals(study).items()]
    if total > 2 and _rivals(study):
        sentences.append(f"Those 95% intervals allow for picking the best of {total}.")
    if (choice := _choice(study)) and choice is not best:
        sentences.append(f"To go on with one, take “{choice.name}”, which did best on the validation images.")
    if min(seeds) == 1 and any(row.training for setting in study.settings for row in setting.seeds):
        sentences.append("With one seed, training noise is unknown. Add seed=0,1,2 to a sweep to measure it.")
    return [*map(printable, sentences), *curve_sentences(study)]


def _absences(study: Study, studies: Sequence[Study]) -> list[str]:
    """Warnings that name the settings which `study` lacks, and say how their closest protocol differs."""
    present, closest = {setting.name for setting in study.settings}, dict[str, list[str]]()
    for other in studies:
        changes = protocol_changes(other.protocol, study.protocol)
        for setting in other.settings:
            if setting.name not in present:
                closest[setting.name] = min(closest.get(setting.name, changes), changes, key=len)
    concerned = defaultdict(list)
    for name, changes in closest.items():
        concerned[" and ".join(changes)].append(name)
    here = listed([setting.name for setting in study.settings], 3)
    return [
        f"{listed(names)}: Not compared with {here}, because of {reason}."
        for reason, names in concerned.items()
    ]


def warnings_of(study: Study, studies: Sequence[Study]) -> list[str]:
    """The warnings of one of the `studies`, without repeats. Each names the settings that it concerns."""
    warnings, concerned = _absences(study, studies) if study.results.is_named else [], defaultdict(list)
    trained = [
        Candidate(s.name, s.structure, s.runs[0].config) for s in study.settings if s.runs and s.structure
    ]
    warnings += duplicate_warnings(trained, (*study.keys, *study.results.confounded))
    for setting in study.settings:
        for warning in dict.fromkeys(text for row in setting.rows for text in row.result.warnings):
            concerned[warning].append(setting.name)
    warnings += [f"{listed(names)}: {warning}" for warning, names in concerned.items()]
    return list(map(printable, warnings))


def problem_lines(problems: Iterable[Problem]) -> list[str]:
    """A sentence for each job or file that was left out."""
    lines = []
    for path, state, message in dict.fromkeys(problems):
        reason = message if str(path) in message else f"{path}: {message}"
        lines.append(printable(f"Left out, {state}: {reason}"))
    return lines


def outcome_html(
    headline: str, sentences: Sequence[str], tables: Sequence[TextTable], warnings: Sequence[str]
) -> list[str]:
    """The pieces for `html_output`."""
    return [
        html_paragraph(f"{headline}.", bold=True),
        *([html_paragraph(" ".join(sentences))] if sentences else []),
        *(table.without_empty_columns().html() for table in tables if table.rows),
        *map(html_warning, warnings),
    ]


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
        baseline, best: The names of the baseline, and of the setting with the highest robust mean that
            is not suspect.
        settings: For each name, its number of `seeds`, `robust_mean`, `robust_std`, `clean_mean` and
            `clean_std`. The standard deviations are over seeds, and are `None` for a single seed.
        differences: For each name but the baseline's, the `value` of its robust mean minus the baseline's,
            its 95% `interval`, the `adjusted_interval` that holds for all pairs of settings at once, and
            the `verdict` from the latter: `"better"`, `"worse"`, `"within the noise"`,
            `"training noise unknown"` or `"suspect"`.
        crossings: For each other name whose results have distances, the budget at which its curve of
            accuracy crosses the baseline's, or `None` if it does not.
        warnings: Those of the results, and any about results that were left out.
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
    crossings: dict[str, float | None]
    warnings: list[str]
    others: list["Comparison"]
    _sentences: list[str] = field(init=False, default_factory=list)
    _tables: list[TextTable] = field(init=False, default_factory=list)

    def __repr__(self) -> str:
        paragraphs = [
            "\n".join([f"{self.headline}.", *self._sentences]),
            *(table.without_empty_columns().text() for table in self._tables if table.rows),
            "\n".join(f"Warning: {warning}" for warning in self.warnings),
            *map(repr, self.others),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def _repr_html_(self) -> str:
        return html_output(
            piece
            for each in (self, *self.others)
            for piece in outcome_html(each.headline, each._sentences, each._tables, each.warnings)
        )


def _comparison(
    study: Study, studies: Sequence[Study], others: Sequence[Study] = (), left_out: Sequence[str] = ()
) -> Comparison:
    total = len(study.settings)
    comparison = Comparison(
        protocol=study.title,
        headline=headline(study),
        baseline=study.baseline.name,
        best=study.ranked[0].name,
        settings={
            s.name: Accuracies(len(s.seeds), s.robust, s.robust_sd, s.clean, s.clean_sd)
            for s in study.settings
        },
        differences={
            setting.name: BaselineDifference(d.value, d.interval(), d.interval(total), d.verdict(total))
            for setting, d in study.differences.items()
        },
        crossings=crossings(study),
        warnings=[*warnings_of(study, studies), *left_out],
        others=[_comparison(other, studies) for other in others],
    )
    comparison._sentences.extend(explanation(study))
    comparison._tables.extend([results_table(study), differences_table(study), curves_table(study)])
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
            a setting's results were not trained alike, `baseline` names no setting, or no two settings
            share a protocol. The message says what differs.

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
    results = arranged(read_results(settings), baseline)
    studies, left_out = studies_of(results), problem_lines(results.records.problems)
    if missing := [name for name in settings if name not in set(results.table["name"])]:
        raise InputError(
            f"The setting {missing[0]!r} has no result that can be read and compared. "
            f"{' '.join(left_out[:3])} Give it a finished run or a whole result, or leave it out."
        )
    main = next(study for study in studies if baseline is None or study.baseline.is_baseline)
    if len(main.settings) == 1 and len(settings) > 1:
        fault = "No two settings share a" if baseline is None else "No setting has the baseline's"
        raise InputError(
            f"{fault} protocol. {' '.join(_absences(main, studies)[:3])} "
            "Evaluate them with the same suite, budget and images."
        )
    return _comparison(main, studies, [study for study in studies if study is not main], left_out)
