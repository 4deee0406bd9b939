"""Accuracy against the attack's budget: its figure, and how two settings' curves compare."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import (
    SUSPECT_MARK,
    SUSPECT_NOTE,
    Result,
    accuracy_interval,
    curve_label,
)
from ra_blocks.report.figure_parts import (
    INTERVAL,
    best_settings,
    setting_columns,
    styles_of,
)
from ra_blocks.report.painters import (
    Style,
    frame_of,
    lines,
    series,
)
from ra_blocks.report.plots import Plot, shorten
from ra_blocks.report.significance import Difference, estimate_difference
from ra_blocks.report.study import Setting, Study
from ra_blocks.report.study_tables import interval_cell
from ra_blocks.report.tables import Number, TextTable, signed
from ra_blocks.report.wording import NORMS, attack_phrase, counted, formal_name, joined_with

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_POINTS, _IN_TABLE, _MAX_IN_LEGEND = 65, 9, 10


def _has_curve(result: Result) -> bool:
    return bool(result.curve) or result.distances is not None


def _curve_rows(result: Result, column: str) -> list[dict[str, object]]:
    """The budget as `column`, and the accuracy with its interval. The budget 0 has the clean accuracy."""
    accuracies = {0.0: result.clean_accuracy} | {p["eps"]: p["robust_accuracy"] for p in result.curve}
    if not result.curve:
        budgets = np.linspace(0, result.protocol["limit"], _POINTS).tolist()
        accuracies = {eps: result.accuracy_at(eps) for eps in budgets}
    elif result.distances is not None:  # With a target, that is not the clean accuracy.
        accuracies[0.0] = result.accuracy_at(0)

    def row(eps: float, accuracy: float) -> dict[str, object]:
        values = [100 * value for value in (accuracy, *accuracy_interval(accuracy, result.samples))]
        return {column: eps, **dict(zip(["robust %", *INTERVAL], values, strict=True))}

    return list(itertools.starmap(row, accuracies.items()))


def _curves(
    results: Mapping[str, Result],
    frame: "DataFrame",
    column: str,
    label: str,
    styles: Mapping[str, Style] | None = None,
    remark: str = "",
    images: str = "",
) -> Plot:
    """Accuracy against the budget, which is the frame's `column`."""
    norm, ticks = str(next(iter(results.values())).norm), sorted(set(frame[column]))
    norm = NORMS.get(norm, norm)

    is_whole = not all(result.curve for result in results.values())
    by = [name + SUSPECT_MARK * results[name].is_suspect for name in frame["setting"]]
    styles = styles or {name: series(index) for index, name in enumerate(dict.fromkeys(by))}
    ticks = np.linspace(0, ticks[-1], 5).tolist() if is_whole else ticks

    def finish(axes: "Axes") -> None:
        if len(ticks) <= 6:
            axes.set_xticks(ticks, list(map(format_eps, ticks)))
        axes.set_ylim(0, 101)
        for name, style in styles.items() if is_whole else ():
            band = frame[np.array(by) == name][[column, *INTERVAL]].to_numpy(float).T
            axes.fill_between(*band, color=style["color"], alpha=0.12, linewidth=0)

    drawing = lines(
        frame,
        column,
        "robust %",
        by=by,
        xlabel=f"{norm} budget ε",
        ylabel=label,
        styles=styles,
        markers=[row % _POINTS % 16 == 0 or not is_whole for row in range(len(frame))],
        bars=None if is_whole else frame[INTERVAL].to_numpy(),
        dodge=not is_whole,
    )
    attacks = joined_with("or", (attack_phrase(curve_label(result)) for result in results.values()))
    images = images or joined_with("or", (counted(result.samples, "image") for result in results.values()))
    doubt = SUSPECT_NOTE * any(result.is_suspect for result in results.values())
    apart = ", and those of one budget stand side by side" if len(results) > 1 and not is_whole else ""
    caption = (
        f"Robust accuracy under {attacks} against the {norm} budget, on {images}. "
        f"{'Bands' if is_whole else 'Bars'} are 95% intervals over the images{apart}. {doubt}"
    )
    plot = drawing.then(finish).plot("budgets", caption.strip() + remark)
    return replace(plot, note=doubt, height=plot.height if len(results) > 1 else drawing.height)


def plot_curves(results: Mapping[str, Result], path: PathLike | None = None) -> Plot:
    """Draw accuracy against the budget, with 95% intervals, for results of `curve` or with `budgets`.

    Args:
        results: Each line's result, under its name in the legend. They must share a suite and a norm.
        path: A file to save the figure in. Its suffix decides the format.

    Returns:
        The `Plot`, which can also be drawn on axes of your own.

    Examples:
        >>> import pathlib, torch
        >>> from ra_blocks import evaluate, plot_curves
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> labels = model(images).argmax(1)
        >>> result = evaluate(model, images, labels, eps="8/255", budgets=["2/255", "4/255"])
        >>> plot = plot_curves({"linear": result}, "curve.png")
        >>> pathlib.Path("curve.png").is_file(), len(plot.data)
        (True, 4)
    """
    if not results or not all(map(_has_curve, results.values())):
        raise InputError('There is no curve to draw. Evaluate with suite="curve", or with budgets=[...].')
    protocols = {f"{curve_label(result)} under {result.norm}" for result in results.values()}
    if len(protocols) > 1:
        listed = ", ".join(sorted(protocols))
        raise InputError(f"These results have different suites or norms, so they share no axis: {listed}.")
    rows = (
        {"setting": name, **row} for name, result in results.items() for row in _curve_rows(result, "eps")
    )
    plot = _curves(results, frame_of(rows), "eps", "Robust accuracy (%)")
    if path is not None:
        plot.save(path)
    return plot


def budgets(study: Study) -> Plot | None:
    curves = {s: row.result for s in study.settings for row in reversed(s.rows) if _has_curve(row.result)}
    settings, note = best_settings(study, list(curves), _MAX_IN_LEGEND)
    if not settings:
        return None
    column = "attack eps"  # A sweep over the budget of training has a column "eps" too.
    frame = frame_of(
        setting_columns(study, s) | row for s in settings for row in _curve_rows(curves[s], column)
    )
    label = f"{study.measure} (%)\n{shorten(formal_name(curve_label(curves[settings[0]])))}"
    styles = styles_of(settings, [s.name + SUSPECT_MARK * curves[s].is_suspect for s in settings])
    remark = f" It shows one seed of each setting.{note}{study.training}"
    return _curves({s.name: curves[s] for s in settings}, frame, column, label, styles, remark, study.images)


class _Pair(NamedTuple):
    """A setting's distances and the baseline's, each of shape (seeds, images), up to the lower limit."""

    own: np.ndarray
    other: np.ndarray
    limit: float

    def over(self, budgets: Sequence[float] | np.ndarray) -> Difference:
        """The difference in accuracy, averaged over `budgets`."""
        return estimate_difference(*((each[..., None] > budgets).mean(-1) for each in (self.own, self.other)))

    def crossing(self) -> tuple[float, Difference, Difference] | None:
        """The budget that best divides the lead of one from that of the other, and both mean leads."""
        budgets = np.linspace(0, self.limit, _POINTS)
        own, other = ((each[..., None] > budgets).mean((0, 1)) for each in (self.own, self.other))
        before = np.cumsum(own - other)[:-1]
        after = (own - other).sum() - before
        if not (contrast := np.abs(before - after) * (before * after < -1e-12)).any():
            return None
        ends = np.flatnonzero(contrast >= contrast.max() - 1e-12) + 1  # They may be level for a while.
        middle = float(budgets[ends[0] - 1] + budgets[ends[-1]]) / 2
        return middle, self.over(budgets[: ends[0]]), self.over(budgets[ends[-1] :])


def _pairs(study: Study) -> dict[Setting, _Pair]:
    measured: dict[Setting, list[Result]] = {}
    for setting in study.settings:
        seeds = {row.weights for row in setting.seeds}
        rows = (r for r in reversed(setting.rows) if r.weights in seeds and r.result.distances is not None)
        if results := list({row.weights: row.result for row in rows}.values()):
            measured[setting] = results
    if (baseline := measured.pop(study.baseline, None)) is None:
        return {}

    def stacked(results: list[Result]) -> np.ndarray:
        return np.stack([np.asarray(result.distances) for result in results])

    return {
        setting: _Pair(stacked(own), stacked(baseline), min(r.protocol["limit"] for r in (*own, *baseline)))
        for setting, own in measured.items()
    }


def crossings(study: Study) -> dict[str, float | None]:
    """For each setting that has a curve, the budget at which it crosses the baseline's, if it does."""
    return {s.name: found[0] if (found := pair.crossing()) else None for s, pair in _pairs(study).items()}


def curves_table(study: Study) -> TextTable:
    total, rows = len(study.settings), []
    for setting, pair in _pairs(study).items():
        mark = setting.mark or study.baseline.mark
        spans = {format_eps(eps): [eps] for eps in np.linspace(0, pair.limit, _IN_TABLE).tolist()}
        for name, budgets in (spans | {"mean": np.linspace(0, pair.limit, _POINTS).tolist()}).items():
            difference = pair.over(budgets)
            value = Number(signed(difference.value) + mark, 100 * difference.value)
            rows.append([setting.name, name, value, interval_cell(difference, total)])
    caption = (
        f"Accuracy minus that of {study.baseline.name} at each budget and over the whole curve, in points, "
        f"on {study.images}. Each interval is paired by image, and covers the seeds where there are several."
    )
    header = ["setting", "budget", "difference", "95% interval"]
    return TextTable("curves", caption + study.footnote, header, rows, {"95% interval": ("low", "high")})


def curve_sentences(study: Study) -> list[str]:
    """For each of the first few settings, whether and where its curve crosses the baseline's."""
    sentences = []
    for setting, pair in list(_pairs(study).items())[:_MAX_IN_LEGEND]:
        names = [f"“{setting.name}”", f"“{study.baseline.name}”"]
        if (crossing := pair.crossing()) is None:
            sentences.append(
                f"The curves of {' and '.join(names)} do not cross up to {format_eps(pair.limit)}."
            )
            continue
        eps, *leads = crossing
        # The intervals are as for two further settings, since the budget was chosen to fit.
        bounds = [lead.interval(len(study.settings) + 2) for lead in leads]
        is_clear = all(low > 0 or high < 0 for low, high in bounds)
        noise = "the noise" if leads[0].knows_seeds else "the noise of the images"
        first, second = names if leads[0].value > 0 else names[::-1]
        sentences.append(
            f"The curves cross near eps {eps:.3g}: {first} leads below that, and {second} above. "
            + (
                f"Both leads are larger than {noise}."
                if is_clear
                else f"One lead or both are within {noise}."
            )
        )
    return list(map(printable, sentences))
