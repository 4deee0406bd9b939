"""What attacks maximise: one value per image, from float32 logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ra_blocks.attacks.classifier import forward_logits, top_class
from ra_blocks.attacks.noise import per_image


def is_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """A NaN or infinite winner is never a correct answer."""
    best, predicted = logits.max(1)
    return (predicted == top_class(labels)) & best.isfinite()


def pick(values: Tensor, classes: Tensor) -> Tensor:
    """Each row's value for its own class."""
    return values.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, labels: Tensor) -> Tensor:
    """`logits` with each row's true class set to minus infinity."""
    return logits.scatter(1, labels[:, None], -torch.inf)


def likeliest_targets(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """Up to `count` wrong classes for each image, likeliest first."""
    ranked = without(logits.nan_to_num(), labels)
    return ranked.topk(min(count, logits.shape[1] - 1), dim=1).indices


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit less the true one."""
    return without(logits, labels).max(1).values - pick(logits, labels)


def cw_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Carlini and Wagner's margin, which stops pulling once the image is misclassified."""
    return margin(logits, labels).clamp(max=0)


def kl_divergence(logits: Tensor, clean_logits: Tensor) -> Tensor:
    """KL(clean ‖ attacked). Two log-softmaxes keep the gradient finite where a probability is 0."""
    log_clean = clean_logits.float().log_softmax(1)
    return (log_clean.exp() * (log_clean - logits.float().log_softmax(1))).sum(1)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return pick(logits, targets) - pick(logits, labels)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Croce and Hein's ratio. It needs four classes; with fewer this is the plain margin."""
    gap = targeted_margin(logits, labels, targets)
    if logits.shape[1] < 4:
        return gap
    top = logits.topk(4, dim=1).values
    return gap / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


Objective = Callable[..., Tensor]


class GradientPass(NamedTuple):
    """The logits, each image's objective, and that objective's gradient with respect to the image."""

    logits: Tensor
    values: Tensor
    gradient: Tensor


def input_gradient(model: nn.Module, images: Tensor, objective: Objective, *args: Tensor) -> GradientPass:
    """One forward and backward pass. `args` follow the logits in the call of `objective`.

    A model whose output does not depend on its input differentiably has a gradient of zero.
    """
    images = images.detach().requires_grad_(True)
    logits = forward_logits(model, images).float()
    values = objective(logits, *args)
    gradient = None
    if values.requires_grad and underflow_scale(images.device) == 1:
        (gradient,) = torch.autograd.grad(values, images, torch.ones_like(values), allow_unused=True)
    elif values.requires_grad:
        gradient = _half_precision_gradient(values, logits, images, scale_each=not model.training)
    gradient = torch.zeros_like(images) if gradient is None else gradient
    return GradientPass(logits.detach(), values.detach(), gradient)


def _half_precision_gradient(
    values: Tensor, logits: Tensor, images: Tensor, *, scale_each: bool
) -> Tensor | None:
    """A confident image's gradient is far below float16's range, so it goes through the network scaled up.

    Args:
        scale_each: Whether each image may have its own scale. Batch statistics would mix them.
    """
    (grad_logits,) = torch.autograd.grad(values, logits, torch.ones_like(values), retain_graph=True)
    largest = grad_logits.abs().amax(1, keepdim=True)
    largest = largest if scale_each else largest.amax().expand_as(largest)
    unit = largest.clamp_min(1e-30) / underflow_scale(images.device)
    (gradient,) = torch.autograd.grad(logits, images, grad_logits / unit, allow_unused=True)
    return None if gradient is None else gradient * per_image(unit, images)


def underflow_scale(device: torch.device) -> float:
    """What to multiply one image's loss by, so that float16 autocast keeps its small gradients."""
    is_half = (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    )
    return 64.0 if is_half else 1.0


@torch.no_grad()
def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    """One forward pass."""
    return forward_logits(model, images).float()
