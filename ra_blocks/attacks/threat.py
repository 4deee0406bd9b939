"""The threat model: a norm and a budget, in pixel units."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

from torch import Tensor

from ra_blocks.attacks.noise import Generators, gaussian
from ra_blocks.attacks.norms import Norm, get_norm
from ra_blocks.core.errors import InputError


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
        raise InputError(f"{name} must be a number of at least 0, such as 0.03 or 8/255, not {value!r}.")
    return number


def parse_eps(value: object, norm: str = "Linf", name: str = "eps") -> float:
    """A budget as users type it. One that can only have been meant out of 255 is refused."""
    eps = parse_pixels(name, value)
    if eps >= get_norm(norm).eps_limit:
        raise InputError(
            f"{name}={value} is too large an {norm} budget: pixels lie in [0, 1]. Did you mean {eps:g}/255?"
        )
    return eps


def format_eps(eps: float) -> str:
    """`8/255` where that is what the number is."""
    exact = 0 < eps * 255 == round(eps * 255) and Fraction(eps).limit_denominator(1000).denominator > 10
    return f"{round(eps * 255)}/255" if exact else f"{eps:g}"


@dataclass(frozen=True)
class Threat:
    """The images within `eps` of the clean one, and within [0, 1]."""

    eps: float
    norm: str = "Linf"

    @property
    def geometry(self) -> Norm:
        return get_norm(self.norm)

    def size(self, change: Tensor) -> Tensor:
        """The norm of each image's change."""
        return self.geometry.size(change)

    def direction(self, gradient: Tensor, clean: Tensor | None = None) -> Tensor:
        """The step of norm 1 that gains most, and no step where the gradient is zero or NaN.

        Args:
            clean: The images that the budget lies around. Under L1, steps are much weaker without them.
        """
        if clean is None:
            return self.geometry.direction(gradient.nan_to_num(0.0))
        return self.geometry.direction_from(clean, gradient.nan_to_num(0.0), self.eps)

    def project(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Shrink into the ball and into [0, 1]."""
        return self.geometry.project_around(clean, adversarial - clean, self.eps)

    def start_within(self, clean: Tensor, generator: Generators) -> Tensor:
        """A random point in the ball around each image."""
        return self.project(clean + self.geometry.random_start(self.eps, clean, generator), clean)

    def start_near(self, clean: Tensor, std: float, generator: Generators) -> Tensor:
        """Each image with Gaussian noise of this deviation, within the ball."""
        return self.project(clean + std * gaussian(clean, generator), clean)

    def start_on_edge(self, clean: Tensor, generator: Generators) -> Tensor:
        """A random point on the surface of that ball, clipped to [0, 1]."""
        return self.project(clean + self.geometry.on_sphere(self.eps, clean, generator), clean)
