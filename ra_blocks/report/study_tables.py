"""The tables of a study, and our accuracies beside those that a run's recipe quotes."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ra_blocks.attacks.norms import parse_eps
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import printable
from ra_blocks.evaluation.latency import format_milliseconds
from ra_blocks.evaluation.result import SUSPECT_NOTE, Result, other_accuracies, table_metrics
from ra_blocks.records.configs import Role, is_under, keys_with
from ra_blocks.records.reading import Run
from ra_blocks.report.significance import Difference
from ra_blocks.report.study import Setting, Study, all_settings, latency_note
from ra_blocks.report.tables import (
    MEAN_AND_SD,
    MISSING,
    SPREAD_NOTE,
    Number,
    TextTable,
    mean_and_spread,
    number,
    signed,
)
from ra_blocks.report.wording import data_name, threat

_NAMING = ("experiment", "model", "model.name", "variant", "ablation", "scale", "seed", "trainer.devices")
"""Keys that a command may set and still be the authors' experiment."""


def latency_cell(setting: Setting) -> Number:
    time = setting.milliseconds
    return MISSING if time is None else Number(format_milliseconds(time), time)


def interval_cell(difference: Difference, settings: int = 2) -> Number:
    low, high = difference.interval(settings)
    return Number(f"{signed(low)} to {signed(high)}", 100 * low, 100 * high)


def _suspect_column(study: Study, mark: str) -> dict[str, str]:
    """A CSV holds bare numbers, so the mark of suspect accuracies gets a column too, if the study has any."""
    return {"suspect": "yes" if mark else "no"} if study.footnote else {}


def results_table(study: Study) -> TextTable:
    """Robust and clean accuracy, the suite's further values that every result has, and the costs."""
    settings = study.settings
    further = {row.result: other_accuracies(row.result) for s in settings for row in s.seeds}
    shared = [name for name in further[study.first.result] if all(name in own for own in further.values())]
    has_latency, has_passes = any(s.latency for s in settings), any(s.passes is not None for s in settings)

    def accuracies(setting: Setting) -> list[Number]:
        def robust(values: Iterable[float]) -> Number:
            return mean_and_spread(list(values)).marked(setting.mark)

        return [
            robust(setting.accuracies()),
            mean_and_spread(setting.accuracies("clean")),
            *(robust(further[row.result][name] for row in setting.seeds) for name in shared),
            robust(row.result.worst_class_accuracy for row in setting.seeds),
        ]

    def costs(setting: Setting) -> dict[str, str]:
        return {
            "seeds": number(len(setting.seeds)),
            "parameters": number(setting.params),
            "MACs": number(setting.macs),
            **({"latency ms": latency_cell(setting)} if has_latency else {}),
            "WD ratio": number(setting.wd_ratio, ".1f"),
            "training s": number(setting.seconds, ",.1f"),
            **({"training passes": number(setting.passes)} if has_passes else {}),
            **_suspect_column(study, setting.mark),
        }

    titles = [f"{name} %" for name in (study.attack, "clean", *shared, "worst class")]
    spread = f" {SPREAD_NOTE}" if any(len(setting.seeds) > 1 for setting in settings) else ""
    timing = " Training time is without validation." * any(s.seconds is not None for s in settings)
    return TextTable(
        "results",
        f"Accuracy {study.conditions}.{study.training}{spread}{timing}{latency_note(settings)}"
        + study.footnote,
        ["setting", *titles, *costs(settings[0])],
        [[setting.name, *accuracies(setting), *costs(setting).values()] for setting in settings],
        dict.fromkeys(titles, MEAN_AND_SD),
        [setting.values(study.keys) for setting in settings],
    )


def differences_table(study: Study) -> TextTable:
    total, intervals = len(study.settings), {"95% interval": 2}
    caption = (
        f"{study.short_measure} minus that of {study.baseline.name}, in points, {study.conditions}."
        f"{study.training} "
        "The intervals cover the noise of seeds and images, or of images alone where a setting has one seed."
    )
    if total > 2:
        intervals[f"allowing for {total} settings"] = total
        caption += " The verdict uses the wider interval, which holds for all pairs at once."

    def row(setting: Setting, difference: Difference) -> list[str]:
        mark = setting.mark or study.baseline.mark
        return [
            setting.name,
            Number(signed(difference.value) + mark, 100 * difference.value),
            *(interval_cell(difference, settings) for settings in intervals.values()),
            difference.verdict(total),
            *_suspect_column(study, mark).values(),
        ]

    header = ["setting", "difference", *intervals, "verdict", *_suspect_column(study, "")]
    rows = [row(setting, difference) for setting, difference in study.differences.items()]
    parts: dict[str, tuple[str, ...]] = dict.fromkeys(intervals, ("low", "high"))
    return TextTable("differences", caption + study.footnote, header, rows, parts)


def epoch_curve(run: Run, metric: str) -> dict[int, float]:
    """The metric at each epoch that recorded it, counted from 1."""
    return {int(row["epoch"]) + 1: row[metric] for row in run.history if metric in row}


def best_epoch(run: Run) -> int:
    """The epoch whose weights were kept, counted from 1."""
    return run.result.context["training"]["best_epoch"] + 1


def validation_protocol(run: Run) -> tuple[str, str]:
    """The attack in words, and the checksum of the images."""
    keys = ("validation.steps", "validation.loss", "validation.step_ratio", "found.data.val")
    (steps, loss, ratio, images), training = map(run.config.get, keys), run.result.context["training"]
    details = [
        threat(training["norm"], training["eps"]),
        *[f"{loss} loss"] * (loss != "ce"),
        *[f"steps of {ratio} ε"] * bool(ratio),
    ]
    return printable(f"PGD-{steps} ({', '.join(details)})"), str(images)


def overfitting_tables(study: Study) -> list[TextTable]:
    """Tables of the best and the last validation accuracy, one for each validation protocol.

    A study can have several, since validation uses the budget of training and not that of the test.
    """
    rows, columns = defaultdict(list), ["best %", "last %", "gap"]
    for setting in study.settings:
        recorded = {run: epoch_curve(run, "val_robust_accuracy") for run in setting.runs}
        if curves := {run: curve for run, curve in recorded.items() if best_epoch(run) in curve}:
            best = [curve[best_epoch(run)] for run, curve in curves.items()]
            last = [curve[max(curve)] for curve in curves.values()]
            gaps = [high - end for high, end in zip(best, last, strict=True)]
            epochs = ", ".join(f"{best_epoch(run)} of {max(curve)}" for run, curve in curves.items())
            cells = map(mean_and_spread, (best, last, gaps))
            rows[validation_protocol(setting.runs[0])].append([setting.name, *cells, epochs])
    splits, tables = list(dict.fromkeys(images for _, images in rows)), []
    of_data = f" on {data_name(study.data)}" if study.data else ""
    for (attack, images), found in rows.items():
        where = f", on validation set {splits.index(images) + 1} of {len(splits)}" if len(splits) > 1 else ""
        caption = (
            f"Validation accuracy{of_data} under {attack}{where}.{study.training} "
            "A wide gap is robust overfitting."
        )
        header = ["setting", *columns, "best epoch"]
        tables.append(TextTable("best-to-last", caption, header, found, dict.fromkeys(columns, MEAN_AND_SD)))
    return tables


def _published_accuracies(run: Run) -> dict[str, float]:
    """What the recipe quotes for the run's network, in per cent."""
    config, network = run.config, str(run.config.get("model.name")).partition(".")[0]
    prefix = f"recipe.published.{network}."
    if config.get("variant") is not None:
        prefix = f"recipe.published_variants.{network}.{config.get('ablation')}.{config['variant']}."
    quoted = {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)}
    return {name: value for name, value in quoted.items() if isinstance(value, int | float)}


def _named_accuracies(result: Result, run: Run) -> dict[str, float]:
    """Our accuracies, named as recipes do: `pgd10` at the recipe's budget, and `pgd10_eps2` at 2/255."""
    if result.context.get("split") != "test":
        return {}
    clean = {"clean": result.clean_accuracy}
    if result.eps is None or result.norm is None or result.norm != run.config.get("recipe.norm", "Linf"):
        return clean
    suffix = f"_eps{255 * result.eps:.4g}"
    with suppress(InputError):
        if result.eps == parse_eps(run.config.get("recipe.eps", run.config.get("eps")), result.norm):
            suffix = ""
    return clean | {name + suffix: value for name, value in table_metrics(result).items()}


def _departures(overrides: Sequence[str] | None) -> str:
    """The overrides that make a run another experiment than the authors'."""
    if overrides is None:
        return "unknown"
    free = keys_with(Role.NEUTRAL | Role.LOCATION)
    keys = {word: word.partition("=")[0].lstrip("+~") for word in overrides}
    return " ".join(word for word, key in keys.items() if key not in _NAMING and not is_under(key, free))


def _our_cells(settings: Sequence[Setting], name: str, published: float) -> list[str]:
    """Our accuracy of this name, from the protocol with the most images that has it."""
    for setting in sorted(settings, key=lambda setting: -setting.rows[0].result.samples):
        seeds = [_named_accuracies(row.result, settings[0].runs[0]) for row in setting.seeds]
        if name in seeds[0]:
            values, mark = (
                [own[name] for own in seeds if name in own],
                "" if name == "clean" else setting.mark,
            )
            gap = statistics.fmean(values) - published / 100
            cells = mean_and_spread(values).marked(mark), Number(signed(gap) + mark, 100 * gap)
            return [*cells, number(setting.rows[0].result.samples), number(len(values))]
    return [MISSING] * 4


def published_table(studies: Sequence[Study]) -> TextTable:
    """Our accuracies beside the published ones. It has no rows if no recipe quotes any for its network."""
    by_name, rows = defaultdict(list), []
    for setting in all_settings(studies):
        if setting.runs:
            by_name[setting.name].append(setting)
    for name, settings in by_name.items():
        first = next(row for row in settings[0].seeds if row.run)
        for quoted, published in _published_accuracies(settings[0].runs[0]).items():
            ours, changed = _our_cells(settings, quoted, published), printable(_departures(first.overrides))
            rows.append([name, printable(quoted), number(published, ".2f"), *ours, changed or MISSING])
    caption = (
        "The published figures are their authors', as the recipe quotes them. A name such as pgd10_eps2 has "
        "its budget in 255ths. Where the command changed the recipe, ours are of another experiment."
    )
    if any(setting.mark for settings in by_name.values() for setting in settings):
        caption += f" {SUSPECT_NOTE}"
    header = ["setting", "figure", "published %", "ours %", "difference", "images", "seeds", "changed"]
    return TextTable("published", caption, header, rows, {"ours %": MEAN_AND_SD})
