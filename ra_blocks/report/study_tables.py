"""The tables of a study."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from ra_blocks.evaluation.latency import format_milliseconds
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.io.text import printable
from ra_blocks.records.reading import Problem, Run
from ra_blocks.report.difference import Difference
from ra_blocks.report.settings import Setting, Study, latency_note
from ra_blocks.report.tables import MISSING, Number, TextTable, count, mean_and_spread, signed

_MEAN_AND_SD = ("mean", "sd")


def _training_seconds(setting: Setting) -> Number:
    seconds = [training["seconds"] for training in setting.trainings]
    return count(statistics.fmean(seconds)) if seconds else MISSING


def latency_cell(setting: Setting) -> Number:
    time = setting.latency.milliseconds if setting.latency else None
    return MISSING if time is None else Number(format_milliseconds(time), time)


def _suspect_header(study: Study) -> list[str]:
    """A CSV holds bare numbers, so the mark has a column too, where there is any."""
    return ["suspect"] if study.footnote else []


def _suspect_cell(study: Study, mark: str) -> list[str]:
    return ["yes" if mark else "no" for _ in _suspect_header(study)]


def results_table(study: Study) -> TextTable:
    all_beside = [suite_of(m.result).beside(m.result) for s in study.settings for m in s.measurements]
    shared = [name for name in all_beside[0] if all(name in figures for figures in all_beside)]
    accuracies = [f"{name} %" for name in (study.attack, "clean", *shared, "worst class")]
    has_latency = any(setting.latency for setting in study.settings)
    has_passes = any(setting.passes is not None for setting in study.settings)

    def row(setting: Setting) -> list[str]:
        ratio = setting.model.get("wd_ratio")
        beside = [
            [suite_of(m.result).beside(m.result)[name] for m in setting.measurements] for name in shared
        ]
        worst = [m.result.worst_class_accuracy for m in setting.measurements]
        return [
            setting.name,
            mean_and_spread(setting.accuracies()).marked(setting.mark),
            mean_and_spread(setting.accuracies("clean")),
            *(mean_and_spread(figures).marked(setting.mark) for figures in (*beside, worst)),
            count(len(setting.measurements)),
            count(setting.model.get("params")),
            count(setting.model.get("macs")),
            *[latency_cell(setting)] * has_latency,
            MISSING if ratio is None else Number(f"{ratio:.1f}", ratio),
            _training_seconds(setting),
            *[count(setting.passes)] * has_passes,
            *_suspect_cell(study, setting.mark),
        ]

    return TextTable(
        "results",
        f"Accuracy under {study.title}."
        + " Mean ± standard deviation over seeds." * (len(all_beside) > len(study.settings))
        + latency_note(study.settings)
        + study.footnote,
        [
            "setting",
            *accuracies,
            "seeds",
            "parameters",
            "MACs",
            *["latency ms"] * has_latency,
            "WD ratio",
            "training s",
            *["training passes"] * has_passes,
            *_suspect_header(study),
        ],
        [row(setting) for setting in study.settings],
        dict.fromkeys(accuracies, _MEAN_AND_SD),
        [setting.values(study.keys) for setting in study.settings],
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
    total = len(study.settings)
    intervals = {"95% interval": 2} | ({f"allowing for {total} settings": total} if total > 2 else {})
    return TextTable(
        "differences",
        f"Robust accuracy minus that of {study.baseline.name}, in points, under {study.title}. "
        "Intervals count "
        "seeds and images; where a setting has one seed, images only."
        + (" The verdict uses the wider one, which holds for all pairs at once." if total > 2 else "")
        + study.footnote,
        ["setting", "difference", *intervals, "verdict", *_suspect_header(study)],
        [
            [
                setting.name,
                Number(signed(difference.value), 100 * difference.value).marked(
                    setting.mark or study.baseline.mark
                ),
                *(interval_cell(difference, settings) for settings in intervals.values()),
                verdict(difference, total),
                *_suspect_cell(study, setting.mark or study.baseline.mark),
            ]
            for setting, difference in study.differences.items()
        ],
        dict.fromkeys(intervals, ("low", "high")),
    )


def validation_curve(run: Run) -> dict[int, float]:
    """Robust validation accuracy at each validated epoch, counted from 1."""
    return {
        int(row["epoch"]) + 1: row["val_robust_accuracy"]
        for row in run.history
        if "val_robust_accuracy" in row
    }


def best_epoch(run: Run) -> int:
    """The epoch whose weights were kept, counted from 1."""
    return run.result.context["training"]["best_epoch"] + 1


def _validation_protocol(run: Run) -> str:
    keys = ("norm", "eps", "validation.steps", "validation.loss", "validation.step_ratio", "found.data.val")
    norm, eps, steps, loss, ratio, images = (run.config.get(key) for key in keys)
    step = f", steps of {ratio} eps" if ratio else ""
    return f"PGD-{steps} ({loss}{step}), {norm} eps {eps}, on the images with checksum {images}"


def overfitting_tables(study: Study) -> list[TextTable]:
    """Tables of the best and the last validation accuracy, one for each validation protocol.

    A study can have several, since validation uses the budget of training and not that of the test.
    """
    rows, columns = defaultdict(list), ["best %", "last %", "gap"]
    for setting in study.settings:
        curves = {run: curve for run in setting.runs if best_epoch(run) in (curve := validation_curve(run))}
        best, last = [c[best_epoch(run)] for run, c in curves.items()], [c[max(c)] for c in curves.values()]
        if curves:
            gaps = [high - end for high, end in zip(best, last, strict=True)]
            epochs = ", ".join(f"{best_epoch(run)} of {max(curve)}" for run, curve in curves.items())
            rows[_validation_protocol(setting.runs[0])].append(
                [setting.name, *map(mean_and_spread, (best, last, gaps)), epochs]
            )
    return [
        TextTable(
            "best-to-last",
            printable(f"Validation accuracy under {attack}. A wide gap is robust overfitting."),
            ["setting", *columns, "best epoch"],
            found,
            dict.fromkeys(columns, _MEAN_AND_SD),
        )
        for attack, found in rows.items()
    ]


def problems_table(problems: Sequence[Problem]) -> TextTable:
    rows = [[printable(part) for part in problem] for problem in problems]
    return TextTable(
        "left-out", "These have no place in the tables.", ["job or record", "state", "why"], rows
    )
