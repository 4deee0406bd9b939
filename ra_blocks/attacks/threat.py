"""The threat model: a norm and a budget, in pixel units."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

import torch
from torch import Tensor

from ra_blocks.arguments import check_choice

NORMS = ("Linf", "L2")


def parse_pixels(name: str, value: object) -> float:
    """A non-negative distance given as a number or as text such as `"8/255"`."""
    number = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
    elif isinstance(value, str):
        numerator, slash, denominator = value.partition("/")
        try:
            number = float(numerator) / (float(denominator) if slash else 1)
        except (ValueError, ZeroDivisionError):
            number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a number of at least 0, such as 0.03 or 8/255, not {value!r}.")
    return number


def parse_eps(value: object, norm: str = "Linf", name: str = "eps") -> float:
    """A budget as users type it. One that can only have been meant out of 255 is refused."""
    eps = parse_pixels(name, value)
    if eps >= (1 if check_choice("norm", norm, NORMS) == "Linf" else 32):
        raise ValueError(
            f"{name}={value} is too large an {norm} budget: pixels lie in [0, 1]. Did you mean {eps:g}/255?"
        )
    return eps


def format_eps(eps: float) -> str:
    """`8/255` where that is what the number is."""
    exact = 0 < eps * 255 == round(eps * 255) and Fraction(eps).limit_denominator(1000).denominator > 10
    return f"{round(eps * 255)}/255" if exact else f"{eps:g}"


def per_image(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


@dataclass(frozen=True)
class Threat:
    """The images within `eps` of the clean one, and within [0, 1]."""

    eps: float
    norm: str = "Linf"

    def size(self, change: Tensor) -> Tensor:
        """The norm of each image's change."""
        return torch.linalg.vector_norm(change.flatten(1), math.inf if self.norm == "Linf" else 2, dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most, and no step where the gradient is zero or NaN."""
        gradient = gradient.nan_to_num(0.0)
        if self.norm == "Linf":
            return gradient.sign()
        # Squares of a tiny gradient underflow, so bring its largest entry to 1 first.
        peak = gradient.flatten(1).abs().amax(1).clamp_min(torch.finfo(gradient.dtype).tiny)
        gradient = gradient / per_image(peak, gradient)
        return gradient / per_image(self.size(gradient).clamp_min(1e-12), gradient)

    def project(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Shrink into the ball, then clip to [0, 1]."""
        change = adversarial - clean
        if self.norm == "Linf":
            change.clamp_(-self.eps, self.eps)
        else:
            change *= per_image((self.eps / self.size(change).clamp_min(1e-12)).clamp(max=1), change)
        return change.add_(clean).clamp_(0, 1)
