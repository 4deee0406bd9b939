"""The tables of a study."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ra_blocks.core.text import printable
from ra_blocks.evaluation.latency import format_milliseconds
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.suites import suite_of
from ra_blocks.records.reading import Problem, Run
from ra_blocks.report.difference import Difference
from ra_blocks.report.settings import Setting, Study, latency_note
from ra_blocks.report.tables import MEAN_AND_SD, MISSING, Number, TextTable, count, mean_and_spread, signed
from ra_blocks.report.wording import SPREAD_NOTE

Columns = dict[str, list[str]]
"""The cells under each title."""


def _as_rows(columns: Iterable[Sequence[str]]) -> list[list[str]]:
    return [list(row) for row in zip(*columns, strict=True)]


def _training_seconds(setting: Setting) -> Number:
    seconds = [training["seconds"] for training in setting.trainings]
    return count(statistics.fmean(seconds)) if seconds else MISSING


def latency_cell(setting: Setting) -> Number:
    time = setting.latency.milliseconds if setting.latency else None
    return MISSING if time is None else Number(format_milliseconds(time), time)


def _wd_ratio(setting: Setting) -> Number:
    ratio = setting.model.get("wd_ratio")
    return MISSING if ratio is None else Number(f"{ratio:.1f}", ratio)


def _suspect_column(study: Study, marks: Iterable[str]) -> Columns:
    """A CSV holds bare numbers, so the mark of suspect figures gets a column too, if the study has any."""
    return {"suspect": ["yes" if mark else "no" for mark in marks]} if study.footnote else {}


def _accuracy_columns(study: Study) -> list[tuple[str, list[str]]]:
    """Robust and clean accuracy, the suite's further figures that every result has, and the worst class."""

    def further(result: Result) -> dict[str, float]:
        return suite_of(result).beside(result)

    def robust_cells(figure: Callable[[Result], float]) -> list[str]:
        return [
            mean_and_spread([figure(m.result) for m in setting.measurements]).marked(setting.mark)
            for setting in study.settings
        ]

    def further_cells(name: str) -> list[str]:
        return robust_cells(lambda result: further(result)[name])

    every = [further(m.result) for setting in study.settings for m in setting.measurements]
    shared = [name for name in every[0] if all(name in figures for figures in every)]
    return [
        (f"{study.attack} %", robust_cells(lambda result: result.robust_accuracy)),
        ("clean %", [mean_and_spread(setting.accuracies("clean")) for setting in study.settings]),
        *((f"{name} %", further_cells(name)) for name in shared),
        ("worst class %", robust_cells(lambda result: result.worst_class_accuracy)),
    ]


def _cost_columns(settings: Sequence[Setting]) -> Columns:
    """Latency and training passes are left out where no setting has them."""
    columns: Columns = {
        "parameters": [count(setting.model.get("params")) for setting in settings],
        "MACs": [count(setting.model.get("macs")) for setting in settings],
        "latency ms": list(map(latency_cell, settings)),
        "WD ratio": list(map(_wd_ratio, settings)),
        "training s": list(map(_training_seconds, settings)),
        "training passes": [count(setting.passes) for setting in settings],
    }
    for title in ("latency ms", "training passes"):
        if all(cell is MISSING for cell in columns[title]):
            del columns[title]
    return columns


def results_table(study: Study) -> TextTable:
    settings, accuracies = study.settings, _accuracy_columns(study)
    columns: list[tuple[str, list[str]]] = [
        ("setting", [setting.name for setting in settings]),
        *accuracies,
        ("seeds", [count(len(setting.measurements)) for setting in settings]),
        *_cost_columns(settings).items(),
        *_suspect_column(study, (setting.mark for setting in settings)).items(),
    ]
    caption = f"Accuracy under {study.title}."
    if any(len(setting.measurements) > 1 for setting in settings):
        caption += f" {SPREAD_NOTE}"
    return TextTable(
        "results",
        caption + latency_note(settings) + study.footnote,
        [title for title, _ in columns],
        _as_rows(cells for _, cells in columns),
        {title: MEAN_AND_SD for title, _ in accuracies},
        [setting.values(study.keys) for setting in settings],
    )


def verdict(difference: Difference, settings: int) -> str:
    if not difference.knows_seeds:
        return "training noise unknown"
    if not difference.is_clear(settings):
        return "within the noise"
    return "better" if difference.value > 0 else "worse"


def interval_cell(difference: Difference, settings: int = 2) -> Number:
    low, high = difference.interval(settings)
    return Number(f"{signed(low)} to {signed(high)}", 100 * low, 100 * high)


def differences_table(study: Study) -> TextTable:
    total, differences = len(study.settings), study.differences.values()
    marks = [setting.mark or study.baseline.mark for setting in study.differences]
    caption = (
        f"{study.short_measure} minus that of {study.baseline.name}, in points, under {study.title}. "
        "The intervals cover the noise of seeds and images, or of images alone where a setting has one seed."
    )
    intervals: Columns = {"95% interval": [interval_cell(difference) for difference in differences]}
    if total > 2:
        intervals[f"allowing for {total} settings"] = [interval_cell(d, total) for d in differences]
        caption += " The verdict uses the wider interval, which holds for all pairs at once."
    columns: Columns = {
        "setting": [setting.name for setting in study.differences],
        "difference": [
            Number(signed(difference.value) + mark, 100 * difference.value)
            for difference, mark in zip(differences, marks, strict=True)
        ],
        **intervals,
        "verdict": [verdict(difference, total) for difference in differences],
        **_suspect_column(study, marks),
    }
    parts: dict[str, tuple[str, ...]] = dict.fromkeys(intervals, ("low", "high"))
    return TextTable(
        "differences", caption + study.footnote, list(columns), _as_rows(columns.values()), parts
    )


def epoch_curve(run: Run, metric: str) -> dict[int, float]:
    """The metric at each epoch that recorded it, counted from 1."""
    return {int(row["epoch"]) + 1: row[metric] for row in run.history if metric in row}


def best_epoch(run: Run) -> int:
    """The epoch whose weights were kept, counted from 1."""
    return run.result.context["training"]["best_epoch"] + 1


def _validation_protocol(run: Run) -> tuple[str, str]:
    """The attack in words, and the checksum of the images."""
    keys = ("norm", "eps", "validation.steps", "validation.loss", "validation.step_ratio", "found.data.val")
    norm, eps, steps, loss, ratio, images = (run.config.get(key) for key in keys)
    step = f", steps of {ratio} eps" if ratio else ""
    return f"PGD-{steps} ({loss}{step}), {norm} eps {eps}", str(images)


def overfitting_tables(study: Study) -> list[TextTable]:
    """Tables of the best and the last validation accuracy, one for each validation protocol.

    A study can have several, since validation uses the budget of training and not that of the test.
    """
    rows, columns = defaultdict(list), ["best %", "last %", "gap"]
    for setting in study.settings:
        recorded = {run: epoch_curve(run, "val_robust_accuracy") for run in setting.runs}
        curves = {run: curve for run, curve in recorded.items() if best_epoch(run) in curve}
        if not curves:
            continue
        best = [curve[best_epoch(run)] for run, curve in curves.items()]
        last = [curve[max(curve)] for curve in curves.values()]
        gaps = [high - end for high, end in zip(best, last, strict=True)]
        epochs = ", ".join(f"{best_epoch(run)} of {max(curve)}" for run, curve in curves.items())
        cells = map(mean_and_spread, (best, last, gaps))
        rows[_validation_protocol(setting.runs[0])].append([setting.name, *cells, epochs])
    splits = list(dict.fromkeys(images for _, images in rows))

    def where(images: str) -> str:
        return f", on validation set {splits.index(images) + 1} of {len(splits)}" if len(splits) > 1 else ""

    return [
        TextTable(
            "best-to-last",
            printable(
                f"Validation accuracy under {attack}{where(images)}. A wide gap is robust overfitting."
            ),
            ["setting", *columns, "best epoch"],
            found,
            dict.fromkeys(columns, MEAN_AND_SD),
        )
        for (attack, images), found in rows.items()
    ]


def problems_table(problems: Sequence[Problem]) -> TextTable:
    rows = [[printable(part) for part in problem] for problem in problems]
    caption = "These jobs and records are left out of every table and figure."
    return TextTable("left-out", caption, ["job or record", "state", "why"], rows)
