"""Pictures of what an attack does to single images: the perturbation, the gradient and the loss surface."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ra_blocks.attacks.classifier import check_pixels, forward_logits
from ra_blocks.attacks.guard import device_of, seed_globally, untouched
from ra_blocks.attacks.noise import gaussian
from ra_blocks.attacks.norms import Threat, format_eps, parse_eps
from ra_blocks.attacks.objectives import cross_entropy, input_gradient, margin
from ra_blocks.core.arguments import check_int, check_list
from ra_blocks.core.errors import InputError
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.evaluator import full_precision
from ra_blocks.evaluation.inputs import checked_inputs
from ra_blocks.evaluation.wrappers import count_classes, pixel_module, with_backward_pass
from ra_blocks.report.canvas import Plot, panels, shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Model = nn.Module | Callable[[Tensor], Any]
_MOST_IMAGES = 12
_SIZES = ("Linf", "L2", "L1")


def show_image(axes: "Axes", image: Tensor, title: str = "") -> None:
    """Draw pixels of shape (C, H, W). Anything but three channels is drawn as their mean, in grey."""
    pixels = image.float().nan_to_num(0.5).clamp(0, 1)
    axes.imshow(
        (pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)).numpy(),
        cmap="gray",
        vmin=0,
        vmax=1,
        interpolation="nearest" if max(image.shape[1:]) <= 64 else "antialiased",
    )
    axes.set_title(title, pad=3)
    axes.set_axis_off()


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


def attack_plot(
    clean: Tensor, attacked: Tensor, answers: Sequence[tuple[str, str, str]], caption: str
) -> Plot:
    """A row for each image. `answers` has its true class, and the network's answers before and after."""
    changes = attacked - clean
    sizes = {norm: Threat(0, norm).size(changes).tolist() for norm in _SIZES}

    def paint(axes: "Axes") -> None:
        for index, row in enumerate(panels(axes, len(clean), 3)):
            truth, before, after = (shorten(name, 16) for name in answers[index])
            heading = "Clean" if before == truth else f"Clean {truth}"
            scale = 0.5 / peak if (peak := sizes["Linf"][index]) else 1
            show_image(row[0], clean[index], f"{heading}\nanswer: {before}")
            show_image(row[1], 0.5 + scale * changes[index], f"Perturbation\n×{scale:.3g}")
            show_image(row[2], attacked[index], f"Attacked\nanswer: {after}")

    data = [
        dict(zip(("class", "clean answer", "attacked answer"), names, strict=True))
        | {f"{norm} size": sizes[norm][index] for norm in _SIZES}
        for index, names in enumerate(answers)
    ]
    explanation = "The perturbation is magnified around grey, which stands for no change."
    if any(truth != before for truth, before, _ in answers):
        explanation += " Where the clean answer is wrong, the true class stands above it."
    return Plot("attacked", f"{caption} {explanation}", data, paint, 1.2 * len(clean))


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
    return attack_plot(clean, attacked, answers, "Clean and attacked images, with the network's answers.")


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

    def paint(axes: "Axes") -> None:
        grid = panels(axes, rows, columns)
        for panel in grid.flat:
            panel.set_axis_off()
        for index, (image, gradient, norm) in enumerate(zip(clean, gradients, norms, strict=True)):
            row, column = divmod(index, columns)
            spread = norm / gradient.numel() ** 0.5 or 1
            show_image(grid[2 * row, column], image, shorten(names[index], 13))
            show_image(grid[2 * row + 1, column], 0.5 + gradient / (6 * spread), f"Gradient\nnorm {norm:.2g}")

    data = [
        {"class": name, "L2 norm": norm, "share of zeros": float((gradient == 0).double().mean())}
        for name, norm, gradient in zip(names, norms, gradients, strict=True)
    ]
    caption = (
        "Images, and below each the gradient of the cross-entropy with its L2 norm. "
        "Grey is zero, and black and white are three times the gradient's root mean square."
    )
    return Plot("gradients", caption, data, paint, 1.02 * rows)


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

    def paint(axes: "Axes") -> None:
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

    data = [
        {"gradient direction": x, "random direction": y, "loss": loss, "correct": int(right)}
        for (x, y), loss, right in zip(grid.tolist(), losses.tolist(), is_right.tolist(), strict=True)
    ]
    caption = (
        f"The cross-entropy around one image (the dot), up to {norm} {format_eps(threat.eps)} in each "
        "direction. A dashed line marks where the answer turns wrong, if it does."
    )
    return Plot("loss-surface", caption, data, paint, 2.4)
