"""A study's outcome, in sentences."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import SUSPECT_MARK
from ra_blocks.records.keys import Role, keys_with
from ra_blocks.report.difference import estimate_difference
from ra_blocks.report.settings import Setting, Study
from ra_blocks.report.study_tables import interval_cell
from ra_blocks.report.transfer import white_box_warnings
from ra_blocks.report.varied import comparable_value
from ra_blocks.report.wording import listed, seed_counts


def _describe_lead(study: Study, other: Setting, role: str) -> str:
    total, best = len(study.settings), study.ranked[0]
    difference = estimate_difference(best.verdicts(), other.verdicts())
    rival = f"the {role}" if other.name == role else f"the {role}, “{other.name}”,"
    if math.isclose(best.mean, other.mean):
        return f"It is level with {rival.removesuffix(',')}."
    points = f"{100 * difference.value:.2f}"
    lead = f"Its lead over {rival} is {'under 0.01' if points == '0.00' else points} points"
    bounds = interval_cell(difference, total)
    if not difference.knows_seeds:
        return f"{lead} ({bounds}, from the choice of images alone)."
    return f"{lead} ({bounds}): {'larger than' if difference.is_clear(total) else 'within'} the noise."


def headline(study: Study) -> str:
    """One sentence that says which setting did best, and whether its lead is larger than the noise."""
    doubt = f" ({SUSPECT_MARK} its figure is suspect)" if study.ranked[0].mark else ""
    return _outcome(study) + doubt


def _outcome(study: Study) -> str:
    best, total = study.ranked[0], len(study.settings)
    if total == 1:
        return f"“{best.name}” has {best.mean:.2%} {study.measure.lower()}"
    is_baseline = best is study.baseline
    other = study.ranked[1] if is_baseline else study.baseline
    difference = estimate_difference(best.verdicts(), other.verdicts())
    if math.isclose(best.mean, other.mean):
        return f"“{best.name}” and “{other.name}” are level"
    if not difference.knows_seeds:
        return f"“{best.name}” did best, but training noise is unknown"
    if difference.is_clear(total):
        return f"“{best.name}” did best, and beats “{other.name}” by more than the noise"
    return f"“{best.name}” did best, but its lead over “{other.name}” is within the noise"


def explanation(study: Study) -> list[str]:
    """The sentences below the headline: what varied, the best accuracy, and the size of its lead."""
    best, total = study.ranked[0], len(study.settings)
    seeds = [len(setting.measurements) for setting in study.settings]
    sentences = []
    if total > 1:
        what = listed(list(map(study.key_name, study.keys))) or "the weights evaluated"
        sentences.append(f"What varied: {what}, over {total} settings with {seed_counts(seeds)} each.")
        if study.confounded:
            others = listed(list(map(study.key_name, study.confounded)))
            sentences.append(f"These changed along with it: {others}.")
    sentences.append(
        f"“{best.name}” has {best.mean:.2%}{best.mark} under {study.title}, "
        f"and {best.clean_mean:.2%} on the clean ones."
    )
    if total > 1 and not best.mean and study.protocol.eps:
        sentences.append("Every setting has 0%, so this budget cannot tell them apart. Try a smaller eps.")
        return [printable(sentence) for sentence in sentences]
    if best is not study.baseline:
        sentences.append(_describe_lead(study, study.baseline, "baseline"))
    if total > 1 and study.ranked[1] is not study.baseline:
        sentences.append(_describe_lead(study, study.ranked[1], "runner-up"))
    if total > 2:
        sentences.append(f"Those 95% intervals allow for picking the best of {total}.")
    if min(seeds) == 1 and any(setting.trainings for setting in study.settings):
        sentences.append("With one seed, training noise is unknown. Add seed=0,1,2 to a sweep to measure it.")
    return [printable(sentence) for sentence in sentences]


def _setting_warnings(setting: Setting) -> Iterator[str]:
    for measurement in setting.all_measurements:
        yield from measurement.result.warnings
        if measurement.training and measurement.training.get("stopped_early"):
            yield "Training was stopped early."
    placement = keys_with(Role.PLACEMENT)
    if differing := [key for key in placement if len({comparable_value(r, key) for r in setting.runs}) > 1]:
        yield f"The seeds differ in {listed(differing)}, and are pooled all the same."
    counted = {measurement.weights for measurement in setting.measurements}
    if any(repeat.weights not in counted for repeat in setting.repeats):
        yield "Several runs share a seed, and only the first of them counts."


def warnings_of(study: Study) -> list[str]:
    """The study's warnings, without repeats. Each names the settings that it concerns."""
    concerned = defaultdict(list)
    for setting in study.settings:
        for warning in dict.fromkeys(_setting_warnings(setting)):
            concerned[warning].append(setting.name)
    of_results = [f"{listed(names)}: {warning}" for warning, names in concerned.items()]
    notes = [*white_box_warnings(study), *study.notes]
    return [*map(printable, notes), *study.twin_warnings(), *map(printable, of_results)]
