"""Figures of what an attack does to single images: the perturbation, the gradient and the loss surface."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.attacks.classifier import check_pixels, forward_logits
from ra_blocks.attacks.noise import gaussian
from ra_blocks.attacks.norms import Threat, format_eps, parse_eps
from ra_blocks.attacks.objectives import cross_entropy, input_gradient, margin
from ra_blocks.core.arguments import check_int, check_list
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import adversarial_folder
from ra_blocks.core.guard import device_of, seed_globally, untouched
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.corruptions import corrupted_examples
from ra_blocks.evaluation.evaluator import full_precision
from ra_blocks.evaluation.inputs import checked_inputs
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.wrappers import count_classes, pixel_module, with_backward_pass
from ra_blocks.records.result_files import AdversarialImages, read_adversarial_images
from ra_blocks.report import wording
from ra_blocks.report.painters import Drawing, frame_of, image_grid
from ra_blocks.report.plots import Plot, shorten
from ra_blocks.report.results import Networks, Row
from ra_blocks.report.study import Setting, Study, class_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Model = nn.Module | Callable[[Tensor], Any]
_MOST_IMAGES, _MAX_EXAMPLES, _MAX_NETWORKS = 12, 4, 4
_SIZES = ("Linf", "L2", "L1")


def _few_images(name: str, images: object) -> Tensor:
    if not isinstance(images, Tensor) or images.dim() != 4 or not images.numel():
        given = f"shape {list(images.shape)}" if isinstance(images, Tensor) else f"a {type(images).__name__}"
        raise InputError(f"{name} must be a tensor of shape (N, C, H, W), not {given}.")
    if len(images) > _MOST_IMAGES:
        raise InputError(
            f"A figure has room for {_MOST_IMAGES} images, not {len(images)}. Pass a few, as in {name}[:4]."
        )
    check_pixels(images)
    return images.detach().float().cpu().clone()


@contextmanager
def _examined(
    model: Model, images: Tensor, labels: object
) -> Iterator[tuple[nn.Module, Tensor, Tensor, int]]:
    """The model as attacks meet it, the images and labels on its device, and its number of classes."""
    classes, network = checked_inputs(images, labels, len(images), None)[1], pixel_module(model, images[:1])
    device = device_of(network)
    with untouched(network), full_precision(device):
        seed_globally(0)  # A random model gives the same picture each time.
        batch = images.to(device).clone()
        yield network, batch, classes.to(device).clone(), count_classes(network, batch[:1], classes)


def _class_names(classes: Sequence[object] | None, count: int) -> list[str]:
    names = range(count) if classes is None else check_list("classes", classes)
    if len(names) != count:
        raise InputError(f"classes has {len(names)} names, and the model has {count} classes. Name each.")
    return list(map(str, names))


def _input_gradient(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """The gradient of the cross-entropy. It is zero where the model gives none."""
    differentiable, _ = with_backward_pass(network, images[:1])
    return input_gradient(differentiable, images, cross_entropy, labels).gradient.nan_to_num(0, 0, 0)


def _attack_plot(
    clean: Tensor, attacked: Tensor, answers: Sequence[tuple[str, str, str]], caption: str
) -> Plot:
    """A row for each image. `answers` has its true class, and the network's answers before and after."""
    changes, images = attacked - clean, list[tuple[Tensor, str]]()
    frame = frame_of(answers).set_axis(["class", "clean answer", "attacked answer"], axis=1)
    for norm in _SIZES:
        frame[f"{norm} size"] = Threat(0, norm).size(changes).tolist()
    for index, peak in enumerate(frame["Linf size"]):
        truth, before, after = (shorten(name, 16) for name in answers[index])
        heading, scale = "Clean" if before == truth else f"Clean {truth}", 0.5 / peak if peak else 1
        images += [
            (clean[index], f"{heading}\nanswer: {before}"),
            (0.5 + scale * changes[index], f"Perturbation\n×{scale:.3g}"),
            (attacked[index], f"Attacked\nanswer: {after}"),
        ]
    caption += " The perturbation is magnified around grey, which stands for no change."
    if any(truth != before for truth, before, _ in answers):
        caption += " Where the clean answer is wrong, the true class stands above it."
    return image_grid(frame, images, 3, 1.2 * len(clean)).plot("attacked", caption)


def plot_attack(
    model: Model, images: Tensor, labels: Any, adversarial: Tensor, *, classes: Sequence[object] | None = None
) -> Plot:
    """Draw each clean image, its perturbation and the attacked image side by side, with both answers.

    Args:
        model: From pixels to logits. Put a network that expects normalised images into a `Classifier`.
        images: Up to 12 clean images, as floats in [0, 1] of shape (N, C, H, W).
        labels: Their classes, of shape (N,).
        adversarial: What an attack made of `images`.
        classes: The name of each class.

    Examples:
        >>> import torch
        >>> from ra_blocks import plot_attack
        >>> from ra_blocks.attacks import PGD
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
        >>> images = torch.rand(2, 1, 8, 8)
        >>> labels = model(images).argmax(1)
        >>> plot = plot_attack(model, images, labels, PGD(0.3)(model, images, labels), classes=["no", "yes"])
        >>> [row["clean answer"] != row["attacked answer"] for row in plot.data]
        [True, True]
        >>> plot.save("attacked.pdf")
    """
    clean, attacked = _few_images("images", images), _few_images("adversarial", adversarial)
    if clean.shape != attacked.shape:
        raise InputError(
            f"adversarial has the shape {list(attacked.shape)}, and images {list(clean.shape)}. "
            "Pass the attacked form of each image."
        )
    with _examined(model, clean, labels) as (network, batch, truths, count), torch.no_grad():
        before, after = (forward_logits(network, x.to(batch.device)).argmax(1) for x in (clean, attacked))
    names = _class_names(classes, count)
    answers = [(names[t], names[b], names[a]) for t, b, a in torch.stack([truths, before, after], 1).tolist()]
    return _attack_plot(clean, attacked, answers, "Clean and attacked images, with the network's answers.")


def plot_gradients(
    model: Model, images: Tensor, labels: Any, *, classes: Sequence[object] | None = None
) -> Plot:
    """Draw images, and below each the gradient of the cross-entropy with respect to its pixels.

    A robust network's gradients resemble the image (Tsipras et al. 2019), and an undefended one's look like
    noise. A gradient of zero, which is drawn flat grey, is a sign of gradient masking.

    Args:
        model: From pixels to logits. Put a network that expects normalised images into a `Classifier`.
        images: Up to 12 images, as floats in [0, 1] of shape (N, C, H, W).
        labels: Their classes, of shape (N,).
        classes: The name of each class.

    Examples:
        >>> import torch
        >>> from ra_blocks import plot_gradients
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> plot = plot_gradients(model, torch.rand(3, 1, 8, 8), [0, 1, 2])
        >>> [row["share of zeros"] for row in plot.data]
        [0.0, 0.0, 0.0]
        >>> plot.save("gradients.pdf")
    """
    clean = _few_images("images", images)
    with _examined(model, clean, labels) as (network, batch, truths, count):
        gradients = _input_gradient(network, batch, truths).cpu().double()
    known = _class_names(classes, count)
    names, norms = [known[label] for label in truths.tolist()], gradients.flatten(1).norm(dim=1).tolist()
    columns = min(len(clean), 4)
    rows = 2 * math.ceil(len(clean) / columns)
    shown: list[tuple[Tensor, str] | None] = [None] * (rows * columns)
    for index, (gradient, norm) in enumerate(zip(gradients, norms, strict=True)):
        place, spread = index + index // columns * columns, norm / gradient.numel() ** 0.5 or 1
        shown[place] = clean[index], shorten(names[index], 13)
        shown[place + columns] = 0.5 + gradient / (6 * spread), f"Gradient\nnorm {norm:.2g}"
    zeros = (gradients == 0).flatten(1).double().mean(1).tolist()
    frame = frame_of({"class": names, "L2 norm": norms, "share of zeros": zeros})
    caption = (
        "Images, and below each the gradient of the cross-entropy with its L2 norm. "
        "Grey is zero, and black and white are three times the gradient's root mean square."
    )
    return image_grid(frame, shown, columns, 1.02 * rows).plot("gradients", caption)


def plot_loss_surface(
    model: Model,
    image: Tensor,
    label: int | Tensor,
    *,
    eps: float | str,
    norm: str = "Linf",
    points: int = 21,
    seed: int = 0,
) -> Plot:
    """Draw the cross-entropy around one image, along the gradient and along a random direction.

    A sound network's loss rises smoothly along the gradient. A jagged surface, or one that rises as fast in
    the random direction, is a sign of gradient masking (Engstrom et al. 2018).

    Args:
        model: From pixels to logits. Put a network that expects normalised images into a `Classifier`.
        image: Floats in [0, 1] of shape (C, H, W).
        label: Its class.
        eps: How far to go each way in each direction, in pixel units. The corners lie outside this budget.
        norm: The norm that `eps` is measured in.
        points: The number of points along each direction. The model is run on `points`² images.
        seed: Decides the random direction.

    Examples:
        >>> import torch
        >>> from ra_blocks import plot_loss_surface
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> plot = plot_loss_surface(model, torch.rand(1, 8, 8), 3, eps="8/255")
        >>> len(plot.data), plot.data[0]["loss"] < plot.data[20]["loss"]
        (441, True)
        >>> plot.save("surface.pdf")
    """
    if not isinstance(image, Tensor) or image.dim() != 3:
        raise InputError("image must be one tensor of shape (C, H, W). Of a batch, pass images[0].")
    threat, points = Threat(parse_eps(eps, norm), norm), check_int("points", points, 3, 201)
    if not threat.eps:
        raise InputError("A loss surface needs a budget above 0. Pass eps=8/255, for example.")
    generator = seeded_generator(check_int("seed", seed, 0), "loss surface")
    offsets = torch.linspace(-threat.eps, threat.eps, points, dtype=torch.float64)
    grid = torch.cartesian_prod(offsets, offsets).flip(1)
    labels = label.reshape(-1) if isinstance(label, Tensor) else [check_int("label", label, 0)]
    with _examined(model, _few_images("image", image[None]), labels) as (network, clean, truth, _):
        gradient = _input_gradient(network, clean, truth)
        has_gradient, noises = bool(gradient.any()), [gaussian(clean, generator) for _ in range(2)]
        slopes = (gradient if has_gradient else noises[1], noises[0])
        directions = torch.cat([threat.direction(slope, clean) for slope in slopes])
        with torch.no_grad():
            changes = (torch.tensordot(part.to(clean), directions, 1) for part in grid.split(64))
            logits = torch.cat([forward_logits(network, (clean + c).clamp(0, 1)) for c in changes]).cpu()
    truths = truth.cpu().expand(len(grid))
    losses, is_right = cross_entropy(logits, truths), logits.argmax(1) == truths
    margins = margin(logits, truths).nan_to_num().view(points, points)
    across = "Along the gradient" if has_gradient else "Another random direction (the gradient is zero)"

    def draw(axes: "Axes") -> None:
        sides = offsets.numpy()
        surface = axes.pcolormesh(
            sides, sides, losses.view(points, points).numpy(), cmap="cividis", rasterized=True
        )
        if margins.min() < 0 < margins.max():
            for colour, width, dashes in (("white", 2.4, "solid"), ("black", 1, "dashed")):
                axes.contour(
                    sides, sides, margins.numpy(), [0], colors=colour, linewidths=width, linestyles=dashes
                )
        axes.plot(0, 0, "o", color="white", markeredgecolor="black")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks([-threat.eps, 0, threat.eps], [f"−{(end := format_eps(threat.eps))}", "0", end])
        axes.set(xlabel=across, ylabel="Random direction")
        axes.figure.colorbar(surface, ax=axes, label="Cross-entropy")

    xs, ys = grid.T.tolist()
    columns = {"gradient direction": xs, "random direction": ys, "loss": losses.tolist()}
    frame = frame_of(columns | {"correct": is_right.int().tolist()})
    caption = (
        f"The cross-entropy around one image, up to {wording.threat(norm, threat.eps)} in each direction."
    )
    drawing = Drawing(frame, draw, 2.4).keyed(
        "clean image", marker="o", markerfacecolor="white", linestyle=""
    )
    if margins.min() < 0 < margins.max():
        drawing = drawing.keyed("decision boundary", linestyle="--", linewidth=1)
    return drawing.plot("loss-surface", caption)


def _saved_images(study: Study, setting: Setting) -> Iterator[tuple[Row, AdversarialImages]]:
    """The first file of each of the setting's evaluations that saved its adversarial images."""
    for row in setting.rows:
        saved = None
        if files := sorted(adversarial_folder(row.path).glob("*.pt")) if row.path else []:
            with study.results.records.reading(files[0]):
                saved = read_adversarial_images(files[0])
        if saved:
            yield row, saved


def _without_clean(names: list[tuple[str, str]], images: Tensor, caption: str) -> Plot:
    """The attacked images alone, for files that have no clean images."""
    frame = frame_of(names).set_axis(["class", "attacked answer"], axis=1)
    titles = [f"{shorten(truth, 13)}\n→ {shorten(answer, 11)}" for truth, answer in names]
    caption += (
        " Each has its class, and then the network's answer. The clean images were not saved: "
        "evaluate again, into another output_dir, to see the perturbations."
    )
    shown = list(zip(images, titles, strict=True))
    return image_grid(frame, shown, 4, 1.05 * math.ceil(len(shown) / 4)).plot("attacked", caption)


def _broken_images(result: Result, saved: AdversarialImages, caption: str) -> Plot | None:
    is_broken = np.isin(saved.indices.numpy(), result.indices[result.clean & ~result.robust].numpy())
    if saved.examples:
        rows = [row for row in saved.examples if is_broken[row]][:_MAX_EXAMPLES]
    else:
        broken = np.flatnonzero(is_broken)
        evenly_spaced = np.linspace(0, len(broken) - 1, min(len(broken), _MOST_IMAGES)).astype(int)
        rows = broken[evenly_spaced].tolist()
    if not rows:
        return None
    truths, answers = (class_names(result, c[rows].tolist()) for c in (saved.labels, saved.predictions))
    names, attacked = list(zip(truths, answers, strict=True)), saved.images[rows].float()
    if not saved.examples:
        return _without_clean(names, attacked, caption)
    # An image counts as broken only if the answer was right before the attack.
    return _attack_plot(saved.clean(rows), attacked, [(t, t, answer) for t, answer in names], caption)


def attacked_images(study: Study) -> Plot | None:
    """The figure for the best setting that saved its adversarial images and has a broken one."""
    for setting in study.ranked:
        for row, saved in _saved_images(study, setting):
            caption = f"Images that the attack broke for {setting.name}.{study.setup}"
            if plot := _broken_images(row.result, saved, caption):
                return plot
    return None


def gradient_figures(study: Study, networks: Networks) -> list[Plot]:
    """The input gradients and a loss surface of the first few settings whose clean images were saved."""
    plots, (_, norm, eps, *_) = list[Plot](), study.protocol
    for setting in study.settings if eps else ():
        found = next(((row, saved) for row, saved in _saved_images(study, setting) if saved.examples), None)
        if found is None:
            continue
        row, saved = found
        chosen = list(saved.examples)[:_MAX_EXAMPLES]
        images, labels = saved.clean(chosen), saved.labels[chosen]
        classes = class_names(row.result, range(row.result.protocol["classes"]))
        origin = f" From {study.images}.{wording.training_note([row.training])}"
        with networks.trying(row):
            network = networks.load(row)
            pair = [
                plot_gradients(network, images, labels, classes=classes),
                plot_loss_surface(network, images[0], labels[0], eps=str(eps), norm=str(norm)),
            ]
            plots += [
                dataclasses.replace(p, caption=f"{row.name}: {p.caption}{origin}", note=row.name)
                for p in pair
            ]
        if len(plots) == 2 * _MAX_NETWORKS:
            break
    return plots


def corruption_examples(study: Study) -> Plot | None:
    examples = corrupted_examples(study.first.result) if study.protocol.suite == "corruptions" else {}
    if not examples:
        return None
    frame = frame_of({"corruption": name, "severity": level} for name in examples for level in range(1, 6))
    pixels = [torch.tensor(np.atleast_3d(image) / 255) for images in examples.values() for image in images]
    shown = [(image.permute(2, 0, 1), f"Severity {n}" if n <= 5 else "") for n, image in enumerate(pixels, 1)]
    names = [wording.corruption_name(name).replace(" ", "\n") for name in examples]
    drawing = image_grid(frame, shown, 5, 0.25 + 0.62 * len(examples), names)
    data = f" of {wording.data_name(study.data)}" if study.data else ""
    return drawing.plot("corruption-examples", f"A test image{data} under one corruption of each group.")
