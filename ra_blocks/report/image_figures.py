"""The figures of a study that show images."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ra_blocks.core.folders import adversarial_folder
from ra_blocks.evaluation.corruptions import CorruptionsSuite
from ra_blocks.evaluation.result import Result
from ra_blocks.records.reading import Records
from ra_blocks.records.result_files import AdversarialImages, read_adversarial_images
from ra_blocks.report.canvas import Plot, panels, shorten
from ra_blocks.report.networks import Networks
from ra_blocks.report.pictures import attack_plot, plot_gradients, plot_loss_surface, show_image
from ra_blocks.report.settings import Measurement, Setting, Study, class_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_EXAMPLES, _MAX_WITHOUT_CLEAN, _MAX_NETWORKS = 4, 12, 4


def _saved_images(setting: Setting, records: Records) -> Iterator[tuple[Measurement, AdversarialImages]]:
    """The first file of each of the setting's evaluations that saved its adversarial images."""
    for measurement in setting.all_measurements:
        files = sorted(adversarial_folder(measurement.path).glob("*.pt")) if measurement.path else []
        saved = None
        if files:
            with records.reading(files[0]):
                saved = read_adversarial_images(files[0])
        if saved:
            yield measurement, saved


def _without_clean(names: list[tuple[str, str]], images: Tensor, caption: str) -> Plot:
    """The attacked images alone, for the files of release 0.1, which have no clean images."""
    rows = math.ceil(len(images) / 4)

    def paint(axes: "Axes") -> None:
        grid = panels(axes, rows, 4)
        for panel in grid.flat:
            panel.set_axis_off()
        for panel, image, (truth, answer) in zip(grid.flat, images, names, strict=False):
            show_image(panel, image, f"{shorten(truth, 13)}\n→ {shorten(answer, 11)}")

    data = [{"class": truth, "attacked answer": answer} for truth, answer in names]
    caption += (
        " Each has its class, and then the network's answer. The clean images were not saved: "
        "evaluate again, into another output_dir, to see the perturbations."
    )
    return Plot("attacked", caption, data, paint, 1.05 * rows)


def _broken_images(result: Result, saved: AdversarialImages, caption: str) -> Plot | None:
    is_broken = np.isin(saved.indices.numpy(), result.indices[result.clean & ~result.robust].numpy())
    if saved.examples:
        rows = [row for row in saved.examples if is_broken[row]][:_MAX_EXAMPLES]
    else:
        broken = np.flatnonzero(is_broken)
        evenly_spaced = np.linspace(0, len(broken) - 1, min(len(broken), _MAX_WITHOUT_CLEAN)).astype(int)
        rows = broken[evenly_spaced].tolist()
    if not rows:
        return None
    truths, answers = (class_names(result, c[rows].tolist()) for c in (saved.labels, saved.predictions))
    names, attacked = list(zip(truths, answers, strict=True)), saved.images[rows].float()
    if not saved.examples:
        return _without_clean(names, attacked, caption)
    # An image counts as broken only if the answer was right before the attack.
    return attack_plot(saved.clean(rows), attacked, [(t, t, answer) for t, answer in names], caption)


def attacked_images(study: Study, records: Records) -> Plot | None:
    """The figure for the best setting that saved its adversarial images and has a broken one."""
    for setting in study.ranked:
        for measurement, saved in _saved_images(setting, records):
            caption = f"Images that the attack broke for {setting.name}. Protocol: {study.title}."
            if plot := _broken_images(measurement.result, saved, caption):
                return plot
    return None


def gradient_figures(study: Study, records: Records, networks: Networks) -> list[Plot]:
    """The input gradients and a loss surface of the first few settings whose clean images were saved."""
    plots, eps = list[Plot](), study.protocol.eps
    if not eps:
        return []
    for setting in study.settings:
        usable = ((m, saved) for m, saved in _saved_images(setting, records) if saved.examples)
        if not (found := next(usable, None)):
            continue
        measurement, saved = found
        if (network := networks.load(setting, measurement)) is None:
            continue
        result, rows = measurement.result, list(saved.examples)[:_MAX_EXAMPLES]
        images, labels = saved.clean(rows), saved.labels[rows]
        classes = class_names(result, range(result.protocol["classes"]))
        with networks.using(setting):
            pair = [
                plot_gradients(network, images, labels, classes=classes),
                plot_loss_surface(network, images[0], labels[0], eps=str(eps), norm=str(result.norm)),
            ]
            plots += [
                dataclasses.replace(plot, caption=f"{setting.name}: {plot.caption}", note=setting.name)
                for plot in pair
            ]
        if len(plots) == 2 * _MAX_NETWORKS:
            break
    return plots


def corruption_examples(study: Study) -> Plot | None:
    result = study.settings[0].measurements[0].result
    examples = CorruptionsSuite.examples(result) if result.suite == "corruptions" else {}
    if not examples:
        return None

    def paint(axes: "Axes") -> None:
        grid = panels(axes, len(examples), 5, subplot_kw={"xticks": [], "yticks": []})
        for row, (name, images) in zip(grid, examples.items(), strict=True):
            for panel, image in zip(row, images, strict=True):
                panel.imshow(image, cmap="gray", vmin=0, vmax=255)
                panel.spines[:].set_visible(False)
            row[0].set_ylabel(name.replace("_", "\n"), fontsize="small")
        for severity, panel in enumerate(grid[0], 1):
            panel.set_title(f"Severity {severity}", fontsize="small")

    data = [{"corruption": name, "severity": severity} for name in examples for severity in range(1, 6)]
    caption = "One test image under a corruption of each group."
    return Plot("corruption-examples", caption, data, paint, 0.25 + 0.62 * len(examples))
