"""The figures of a study. Each is `None` where the study has nothing to show in it."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from ra_blocks.design.allocator import WD_RANGE
from ra_blocks.evaluation.corruptions import CorruptionsSuite
from ra_blocks.evaluation.plots import draw_curves
from ra_blocks.evaluation.result import SUSPECT_NOTE, Result
from ra_blocks.records.reading import Run
from ra_blocks.records.result_files import AdversarialImages
from ra_blocks.report.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Picture,
    cost_axis,
    draw_front,
    heat_map,
    legend_below,
    picture,
    shorten,
    whole_number_ticks,
)
from ra_blocks.report.settings import Setting, Study
from ra_blocks.report.study_tables import best_epoch, validation_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^vP<X>*"
_MAX_IN_LEGEND, _MAX_ROWS, _MAX_CLASSES, _MAX_IMAGES = 10, 30, 30, 12


def _best_settings(study: Study, settings: Sequence[Setting], limit: int) -> tuple[list[Setting], str]:
    """The baseline and the best settings, `limit` in all, and a note for the caption if any are left out."""
    kept = set(sorted(settings, key=lambda setting: (setting is not study.baseline, -setting.mean))[:limit])
    note = f" It shows {limit} of {len(settings)} settings, by rank." if len(settings) > limit else ""
    return [setting for setting in settings if setting in kept], note


def _names(settings: Sequence[Setting]) -> list[str]:
    return [setting.name + setting.mark for setting in settings]


def _picture(
    study: Study, name: str, caption: str, draw: Callable[["Figure"], None], height: float = 3.4
) -> Picture:
    """The note on suspect figures is drawn too, since a figure travels without its caption."""
    return picture(name, caption + study.footnote, draw, height, SUSPECT_NOTE if study.footnote else "")


def _accuracy_label(study: Study) -> str:
    return f"Accuracy under {shorten(study.attack, 20)} (%)"


def _scatter_means(figure: "Figure", axes: "Axes", settings: Sequence[Setting], xs: Sequence[float]) -> None:
    """Draw each setting's mean with a bar of one standard deviation, and a legend if there are few."""
    means = [100 * setting.mean for setting in settings]
    spreads = [100 * np.std(s.accuracies(), ddof=1) if len(s.measurements) > 1 else 0 for s in settings]
    axes.errorbar(xs, means, spreads, fmt="none", ecolor=GREY, elinewidth=0.8)
    axes.grid(alpha=0.25)
    if len(settings) > _MAX_IN_LEGEND:
        axes.scatter(xs, means, s=14, color=BLUE, zorder=3)
        return
    dots = [
        axes.scatter(x, y, marker=marker, zorder=3) for x, y, marker in zip(xs, means, _MARKERS, strict=False)
    ]
    legend_below(figure, dots, _names(settings))


def differences(study: Study) -> Picture | None:
    settings, note = _best_settings(study, list(study.differences), _MAX_ROWS)

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        for row, setting in enumerate(settings):
            difference = study.differences[setting]
            colour = (
                (BLUE if difference.value > 0 else ORANGE)
                if difference.is_clear(len(study.settings))
                else GREY
            )
            for pairs, width in ((len(study.settings), 1), (2, 3.5)):
                axes.hlines(row, *np.multiply(100, difference.interval(pairs)), color=colour, linewidth=width)
            axes.plot(100 * difference.value, row, "o", color=colour, markerfacecolor="white")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(settings)), list(map(shorten, _names(settings))))
        axes.set(
            ylim=(len(settings) - 0.5, -0.5), xlabel=f"Points of accuracy under {shorten(study.attack, 20)}"
        )
        axes.set_title(f"Difference from {shorten(study.baseline.name + study.baseline.mark, 24)}")

    caption = (
        "Thick bars are 95% intervals, and thin ones allow for the number of settings. "
        "Grey marks differences that are within the noise, or whose training noise is unknown."
    )
    return (
        _picture(study, "differences", caption + note, draw, 1.3 + 0.26 * len(settings)) if settings else None
    )


def _wd_ratios(study: Study) -> dict[Setting, float]:
    return {setting: ratio for setting in study.settings if (ratio := setting.model.get("wd_ratio"))}


def wd_ratio(study: Study) -> Picture | None:
    known = _wd_ratios(study)
    settings, ratios = list(known), list(known.values())

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        axes.axvspan(*WD_RANGE, color=GREEN, alpha=0.15, linewidth=0)
        _scatter_means(figure, axes, settings, ratios)
        axes.set(xlabel="WD ratio", ylabel=_accuracy_label(study))

    caption = "Robust accuracy against the WD ratio. The paper's range, {} to {}, is shaded.".format(
        *WD_RANGE
    )
    return _picture(study, "wd-ratio", caption, draw) if len(set(ratios)) > 1 else None


def error_distributions(study: Study) -> Picture | None:
    sides: dict[str, list[Setting]] = {"inside": [], "outside": []}
    for setting, ratio in _wd_ratios(study).items():
        sides["inside" if WD_RANGE[0] <= ratio <= WD_RANGE[1] else "outside"].append(setting)

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        errors = {side: sorted(100 * (1 - s.mean) for s in group) for side, group in sides.items()}
        every = [error for values in errors.values() for error in values]
        ends = min(every) - 0.5, max(every) + 0.5
        for (side, values), colour in zip(errors.items(), (GREEN, GREY), strict=True):
            shares = [*np.linspace(0, 1, len(values) + 1), 1]
            axes.step(
                [ends[0], *values, ends[1]],
                shares,
                where="post",
                color=colour,
                label=f"{side} ({len(values)})",
            )
        axes.set(
            xlabel=f"Error under {shorten(study.attack, 20)} (%)", ylabel="Share of settings with less error"
        )
        axes.legend(title="WD range")

    caption = "Error distributions inside and outside the recommended WD range. Further left is better."
    return _picture(study, "error-distributions", caption, draw) if all(sides.values()) else None


def against_cost(study: Study, kind: Literal["params", "macs"], label: str) -> Picture | None:
    settings = [setting for setting in study.settings if setting.model.get(kind)]
    costs = [setting.model[kind] for setting in settings]

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        draw_front(axes, costs, [100 * setting.mean for setting in settings])
        _scatter_means(figure, axes, settings, costs)
        cost_axis(axes, label[0].upper() + label[1:], costs)
        axes.set_ylabel(_accuracy_label(study))

    caption = f"Robust accuracy against {label}. The line is the front: the best mean at each cost."
    return _picture(study, kind, caption, draw) if len(set(costs)) > 1 else None


def training_curves(study: Study) -> Picture | None:
    settings, note = _best_settings(
        study, [s for s in study.settings if any(map(validation_curve, s.runs))], _MAX_IN_LEGEND
    )

    def draw(figure: "Figure") -> None:
        axes, lines = figure.subplots(), []
        for index, setting in enumerate(settings):
            for run in setting.runs[:_MAX_IN_LEGEND]:
                curve = {epoch: 100 * value for epoch, value in validation_curve(run).items()}
                (line,) = axes.plot(
                    list(curve), list(curve.values()), color=f"C{index}", linewidth=1, alpha=0.8
                )
                axes.plot(
                    best_epoch(run),
                    curve.get(best_epoch(run), math.nan),
                    "o",
                    color=f"C{index}",
                    markersize=4,
                )
            lines.append(line)
        axes.set(xlabel="Epoch", ylabel="Robust validation accuracy (%)")
        whole_number_ticks(axes.xaxis)
        legend_below(figure, lines, _names(settings))

    caption = "One line for each seed, under the run's own validation attack. A dot marks the chosen epoch."
    return _picture(study, "training", caption + note, draw, 3.8) if settings else None


def training_loss(study: Study) -> Picture | None:
    def losses(run: Run) -> dict[float, float]:
        return {row["epoch"] + 1: row["train_loss"] for row in run.history if "train_loss" in row}

    trained = [s for s in study.settings if any(len(losses(run)) > 1 for run in s.runs)]
    settings, note = _best_settings(study, trained, _MAX_IN_LEGEND)

    def draw(figure: "Figure") -> None:
        axes, lines = figure.subplots(), []
        for index, setting in enumerate(settings):
            for curve in map(losses, setting.runs[:_MAX_IN_LEGEND]):
                (line,) = axes.plot(list(curve), list(curve.values()), color=f"C{index}", linewidth=1)
            lines.append(line)
        axes.set(xlabel="Epoch", ylabel="Training loss")
        whole_number_ticks(axes.xaxis)
        legend_below(figure, lines, [setting.name for setting in settings])

    caption = "Each epoch's mean loss, with one line for each seed. Different methods have different losses."
    return picture("training-loss", caption + note, draw, 3.8) if settings else None


def corruption_examples(study: Study) -> Picture | None:
    result = study.settings[0].measurements[0].result
    examples = CorruptionsSuite.examples(result) if result.suite == "corruptions" else {}

    def draw(figure: "Figure") -> None:
        grid = figure.subplots(len(examples), 5, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for row, (name, images) in zip(grid, examples.items(), strict=True):
            for axes, image in zip(row, images, strict=True):
                axes.imshow(image, cmap="gray", vmin=0, vmax=255)
                axes.spines[:].set_visible(False)
            row[0].set_ylabel(name.replace("_", "\n"), fontsize="small")
        for severity, axes in enumerate(grid[0], 1):
            axes.set_title(f"Severity {severity}", fontsize="small")

    caption = "One test image under a corruption of each group."
    return picture("corruption-examples", caption, draw, 0.3 + 0.95 * len(examples)) if examples else None


def budgets(study: Study) -> Picture | None:
    curves = {
        s: m.result for s in study.settings for m in reversed((*s.measurements, *s.repeats)) if m.result.curve
    }
    settings, note = _best_settings(study, list(curves), _MAX_IN_LEGEND)

    def draw(figure: "Figure") -> None:
        lines = draw_curves(figure.subplots(), [curves[setting] for setting in settings])
        legend_below(figure, lines, _names(settings))

    caption = "Accuracy against the budget, for one seed of each setting, with 95% intervals over the images."
    return _picture(study, "budgets", caption + note, draw) if settings else None


def _class_name(result: Result, label: int) -> str:
    names = result.context["data"]["classes"] if "data" in result.context else []
    return (
        names[label] if len(names) == result.protocol["classes"] and 0 <= label < len(names) else str(label)
    )


def per_class(study: Study) -> Picture:
    settings, note = _best_settings(study, study.settings, 12)
    result = settings[0].measurements[0].result
    classes, members, sizes = np.unique(result.labels.numpy(), return_inverse=True, return_counts=True)
    shares = np.array([100 * np.bincount(members, s.verdicts().mean(0)) / sizes for s in settings]).T
    shown = np.sort(shares.mean(1).argsort(kind="stable")[:_MAX_CLASSES])
    note += (
        f" It shows the {_MAX_CLASSES} weakest of {len(classes):,} classes."
        if len(classes) > _MAX_CLASSES
        else ""
    )

    def draw(figure: "Figure") -> None:
        names = [_class_name(result, label) for label in classes[shown]]
        heat_map(figure, shares[shown], names, _names(settings), 0, cmap="Blues", vmin=0, vmax=100)

    return _picture(
        study, "classes", f"{_accuracy_label(study)} for each class.{note}", draw, 1.4 + 0.2 * len(shown)
    )


def attacked_images(name: str, result: Result, saved: AdversarialImages) -> Picture | None:
    broken = np.flatnonzero(
        np.isin(saved.indices.numpy(), result.indices[result.clean & ~result.robust].numpy())
    )
    rows = broken[np.linspace(0, len(broken) - 1, min(len(broken), _MAX_IMAGES)).astype(int)]

    def draw(figure: "Figure") -> None:
        for place, row in enumerate(rows, 1):
            axes, image = figure.add_subplot(math.ceil(len(rows) / 4), 4, place), saved.images[row].float()
            axes.imshow(
                (image.permute(1, 2, 0) if len(image) == 3 else image[0]).clamp(0, 1).numpy(),
                cmap="gray",
                vmin=0,
                vmax=1,
            )
            truth, prediction = (
                shorten(_class_name(result, int(classes[row])), 14)
                for classes in (saved.labels, saved.predictions)
            )
            axes.set_title(f"{truth}\n→ {prediction}", fontsize="small")
            axes.set_axis_off()

    caption = f"Images that the attack broke for {name}: the true class, then the network's answer."
    return picture("attacked", caption, draw, 1.45 * math.ceil(len(rows) / 4)) if len(rows) else None
