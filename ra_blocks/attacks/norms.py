"""The threat model: a budget in pixel units, and the norm that it is measured in."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real

import torch
from torch import Tensor

from ra_blocks.attacks import noise
from ra_blocks.attacks.noise import Generators, gaussian, per_image
from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.core.registry import Registry


class Norm(ABC):
    """The geometry of a budget: how to measure a change, step, project and start at random.

    Subclass it and call `register_norm` to use another norm in PGD, APGD, `fast` and the multi-step
    training methods. Changes and gradients have the images' shape, (N, C, H, W).

    Attributes:
        eps_limit: A budget this large is refused, since it can only have been meant out of 255.
        step_limit: The same for a step that is also wider than the ball.
        full_step: The step, in multiples of `eps`, with which `fast` reaches the edge of the ball.

    Examples:
        A looser Linf norm for the image's left half:

        >>> import torch
        >>> from ra_blocks.attacks import PGD, Norm, register_norm
        >>> class Lopsided(Norm):
        ...     room = torch.tensor([2.0, 2.0, 1.0, 1.0])
        ...
        ...     def size(self, change):
        ...         return (change / self.room).flatten(1).abs().amax(1)
        ...
        ...     def direction(self, gradient):
        ...         return gradient.sign() * self.room
        ...
        ...     def project(self, change, eps):
        ...         return change.clamp(-eps * self.room, eps * self.room)
        >>> register_norm("lopsided", Lopsided())
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
        >>> images = torch.full((1, 1, 1, 4), 0.5)
        >>> (PGD(0.1, norm="lopsided")(model, images, torch.tensor([0])) - images).abs().flatten()
        tensor([0.2000, 0.2000, 0.1000, 0.1000])
    """

    eps_limit: float = math.inf
    step_limit: float = math.inf
    full_step: float = 1.0

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each image's `change`, of shape (N,)."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The step of norm 1 that gains most along `gradient`, and no step where that is zero."""

    @abstractmethod
    def project(self, change: Tensor, eps: float) -> Tensor:
        """The nearest change of norm `eps` or less. It may overwrite `change`."""

    def random_direction(self, like: Tensor, generator: Generators) -> Tensor:
        """Noise of any size in the shape of `like`, drawn from `generator`."""
        return noise.gaussian(like, generator)

    def on_sphere(self, eps: float, like: Tensor, generator: Generators) -> Tensor:
        """A random change of norm `eps` in the shape of `like`, drawn from `generator`. APGD starts so."""
        change = self.random_direction(like, generator)
        return change * per_image(eps / self.size(change).clamp_min(1e-12), change)

    def random_start(self, eps: float, like: Tensor, generator: Generators) -> Tensor:
        """A random change within `eps` in the shape of `like`, drawn from `generator`. PGD starts so."""
        return self.on_sphere(eps, like, generator) * noise.fraction(like, generator)

    def usable_gradient(self, gradient: Tensor, images: Tensor) -> Tensor:
        """`gradient` without the pixels of `images` that are held at 0 or 1, and would use up a step."""
        return gradient.masked_fill(torch.where(gradient > 0, images >= 1, images <= 0), 0)

    def direction_from(self, clean: Tensor, gradient: Tensor, eps: float) -> Tensor:
        """`direction` along `gradient`, for a norm that must know `eps` and the room left around `clean`."""
        return self.direction(gradient)

    def project_around(self, clean: Tensor, change: Tensor, eps: float) -> Tensor:
        """`clean` with its `change` projected to `eps`, and clipped to [0, 1]. It may overwrite `change`."""
        return self.project(change, eps).add_(clean).clamp_(0, 1)

    def _direction_each(self, clean: Tensor, gradient: Tensor, radii: Tensor) -> Tensor:
        """`direction_from`, where each image has a budget of its own."""
        return self.direction(gradient)

    def _project_each(self, clean: Tensor, change: Tensor, radii: Tensor) -> Tensor:
        """`project_around`, likewise. Every ball of a norm is the unit ball, scaled."""
        scale = per_image(radii, change)
        return self.project(change.div_(scale), 1.0).mul_(scale).add_(clean).clamp_(0, 1)


class LinfNorm(Norm):
    """The largest change of any pixel."""

    eps_limit = step_limit = 1.0

    def size(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change.flatten(1), math.inf, dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, change: Tensor, eps: float) -> Tensor:
        return change.clamp_(-eps, eps)

    def random_direction(self, like: Tensor, generator: Generators) -> Tensor:
        return noise.uniform(like, generator)

    def random_start(self, eps: float, like: Tensor, generator: Generators) -> Tensor:
        return noise.uniform(like, generator).mul_(eps)

    def usable_gradient(self, gradient: Tensor, images: Tensor) -> Tensor:
        return gradient  # Each pixel has a budget of its own.


class L2Norm(Norm):
    """The Euclidean length of the change."""

    eps_limit = 32.0
    full_step = 1.5  # Clipping to [0, 1] shortens a step.

    def size(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change.flatten(1), 2, dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        # Squares of a tiny gradient underflow, so bring its largest entry to 1 first.
        peak = gradient.flatten(1).abs().amax(1).clamp_min(torch.finfo(gradient.dtype).tiny)
        gradient = gradient / per_image(peak, gradient)
        return gradient / per_image(self.size(gradient).clamp_min(1e-12), gradient)

    def project(self, change: Tensor, eps: float) -> Tensor:
        return change.mul_(per_image((eps / self.size(change).clamp_min(1e-12)).clamp(max=1), change))


class L1Norm(Norm):
    """The sum of the changes of all pixels.

    Its best changes are sparse, and take pixels all the way to 0 or 1. Clipping afterwards would waste much
    of the budget (Croce and Hein 2021), so steps and projections know the room that each pixel has.
    """

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def direction(self, gradient: Tensor) -> Tensor:
        return self._steepest(gradient, torch.ones_like(gradient), 1.0)

    def direction_from(self, clean: Tensor, gradient: Tensor, eps: float) -> Tensor:
        return self._direction_each(clean, gradient, clean.new_full((len(clean),), max(eps, 1e-12)))

    def _direction_each(self, clean: Tensor, gradient: Tensor, radii: Tensor) -> Tensor:
        room = torch.where(gradient > 0, 1 - clean, clean)
        return self._steepest(gradient, room, radii[:, None]) / per_image(radii, clean)

    def project(self, change: Tensor, eps: float) -> Tensor:
        return self._shrunk(change, change.abs(), eps)

    def project_around(self, clean: Tensor, change: Tensor, eps: float | Tensor) -> Tensor:
        return self._shrunk(change, torch.where(change > 0, 1 - clean, clean), eps).add_(clean).clamp_(0, 1)

    def _project_each(self, clean: Tensor, change: Tensor, radii: Tensor) -> Tensor:
        return self.project_around(clean, change, radii)

    def usable_gradient(self, gradient: Tensor, images: Tensor) -> Tensor:
        return gradient  # A pixel that is held at 0 or 1 must keep its share of the budget.

    @staticmethod
    def _steepest(gradient: Tensor, room: Tensor, eps: float | Tensor) -> Tensor:
        """Spend `eps` on the pixels in the order of their gradients, each as far as it has room."""
        order = gradient.flatten(1).abs().argsort(dim=1, descending=True, stable=True)
        room = room.flatten(1).gather(1, order)
        spent = torch.minimum(room, (eps - (room.cumsum(1) - room)).clamp_min(0))
        return torch.zeros_like(spent).scatter(1, order, spent).view(gradient.shape) * gradient.sign()

    def _shrunk(self, change: Tensor, room: Tensor, eps: float | Tensor) -> Tensor:
        """Take the least amount off every pixel's change that fits the budget. Bisection finds it."""
        lengths = change.abs()

        def less(amount: Tensor) -> Tensor:
            return torch.minimum((lengths - per_image(amount, lengths)).clamp_min(0), room)

        high = lengths.flatten(1).amax(1)
        low = torch.zeros_like(high)
        high = high * (self.size(less(low)) > eps)
        for _ in range(26):
            fits = self.size(less(middle := (low + high) / 2)) <= eps
            low, high = torch.where(fits, low, middle), torch.where(fits, middle, high)
        return less(high) * change.sign()


NORMS: Registry[Norm] = Registry("norm", {"Linf": LinfNorm(), "L2": L2Norm(), "L1": L1Norm()})
DEFAULT_NORM = "Linf"


def get_norm(name: str) -> Norm:
    return NORMS[check_choice("norm", name, NORMS)]


def register_norm(name: str, norm: Norm) -> None:
    """Make a `Norm` available as `norm=name`, in this process. For `ra`, list its module in `imports`.

    Args:
        name: What attacks, results and configs call it. Registering it again replaces the norm.
        norm: An instance of a subclass of `Norm`.

    Examples:
        >>> from ra_blocks.attacks import PGD, register_norm
        >>> from ra_blocks.attacks.norms import LinfNorm
        >>> class CornerStart(LinfNorm):
        ...     def random_start(self, eps, like, generator):
        ...         return eps * self.random_direction(like, generator).sign()
        >>> register_norm("corners", CornerStart())
        >>> PGD(0.1, norm="corners").norm
        'corners'
    """
    if not isinstance(norm, Norm):
        raise InputError(f"register_norm needs an instance of a subclass of Norm, not {norm!r}.")
    NORMS.add(name, norm)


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


def usual_budgets(norm: str) -> str:
    """What papers use under `norm`, for a message."""
    usual = {"Linf": ("8/255", "4/255"), "L2": ("0.5", "3"), "L1": ("12", "75")}.get(norm)
    return "{} for CIFAR-10 or {} for ImageNet".format(*usual) if usual else "a distance in that norm"


def parse_eps(value: object, norm: str = "Linf", name: str = "eps", *, is_masked: bool = False) -> float:
    """A budget as users type it. One that can only have been meant out of 255 is refused.

    Args:
        is_masked: Whether it is for a part of the image. An Linf budget of 1 is then a patch.
    """
    limit = get_norm(norm).eps_limit
    if value is None:
        raise InputError(f"Set {name}, the {norm} budget, such as {usual_budgets(norm)}.")
    if (eps := parse_pixels(name, value)) == limit == 1 and is_masked:
        return math.nextafter(limit, 0)  # In float32 that is 1, and every later check lets it pass.
    if eps >= limit:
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

    def __getitem__(self, rows: Tensor) -> "Threat":
        """The threat to some images of a batch."""
        return self

    def budgets(self, like: Tensor) -> Tensor | float:
        """What multiplies a change of norm 1 in the shape of `like`, to give it each image's budget."""
        return self.eps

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


@dataclass(frozen=True, eq=False)
class NarrowedThreat(Threat):
    """A threat to the pixels in `mask` alone, or with a budget above 0 for each image in `radii`, or both."""

    mask: Tensor | None = None
    radii: Tensor | None = None

    @classmethod
    def each(cls, threat: Threat, radii: Tensor) -> "NarrowedThreat":
        return cls(threat.eps, threat.norm, getattr(threat, "mask", None), radii)

    def __getitem__(self, rows: Tensor) -> Threat:
        return self if self.radii is None else replace(self, radii=self.radii[rows])

    def budgets(self, like: Tensor) -> Tensor | float:
        return self.eps if self.radii is None else per_image(self.radii, like)

    def _within(self, change: Tensor) -> Tensor:
        return change if self.mask is None else change.where(self.mask, 0)

    def direction(self, gradient: Tensor, clean: Tensor | None = None) -> Tensor:
        if self.radii is None or clean is None:
            return super().direction(self._within(gradient), clean)
        return self.geometry._direction_each(clean, self._within(gradient).nan_to_num(0.0), self.radii)

    def project(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        if self.radii is None:
            return self.geometry.project_around(clean, self._within(adversarial - clean), self.eps)
        return self.geometry._project_each(clean, self._within(adversarial - clean), self.radii)

    def start_on_edge(self, clean: Tensor, generator: Generators) -> Tensor:
        change = self._within(self.geometry.random_direction(clean, generator))
        unit = change / per_image(self.size(change).clamp_min(1e-12), change)
        return self.project(clean + self.budgets(clean) * unit, clean)
