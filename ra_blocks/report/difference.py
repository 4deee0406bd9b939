"""Whether two settings differ by more than the noise of seeds and of the test images."""

import math
from dataclasses import dataclass

import numpy as np

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    """The difference between two settings' accuracies, as a fraction.

    Attributes:
        error: Its standard error.
        knows_seeds: Whether both settings have several seeds. If not, `error` covers the images only.
        images: The number of images.
    """

    value: float
    error: float
    degrees_of_freedom: float
    knows_seeds: bool
    images: int

    def interval(self, settings: int = 2) -> tuple[float, float]:
        """The 95% interval, widened to hold for all pairs of `settings` at once (Bonferroni).

        It therefore also holds for whichever setting came out best. Where no spread was seen, as when every
        image is broken, it allows for the share of images that a sample of this size could have missed.
        """
        from scipy.special import stdtrit

        pairs = max(math.comb(settings, 2), 1)
        half_width = self.error * float(stdtrit(self.degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2 / pairs))
        if self.error < 1e-12:
            half_width = 1 - (SIGNIFICANCE_LEVEL / pairs) ** (1 / self.images)
        return max(self.value - half_width, -1), min(self.value + half_width, 1)

    def is_clear(self, settings: int = 2) -> bool:
        """Whether the interval counts the seeds' noise and excludes zero."""
        low, high = self.interval(settings)
        return self.knows_seeds and (low > 0 or high < 0)


def mean_half_width(values: np.ndarray) -> np.ndarray:
    """Half the width of the 95% t interval of a mean over seeds. The seeds, two or more, are axis 0."""
    from scipy.special import stdtrit

    seeds = len(values)
    return stdtrit(seeds - 1, 1 - SIGNIFICANCE_LEVEL / 2) * values.std(0, ddof=1) / math.sqrt(seeds)


def _seed_variance(verdicts: np.ndarray) -> tuple[float, float]:
    """The variance of the mean over seeds, and the part of it that comes from single images flipping."""
    seeds, images = verdicts.shape
    accuracies = verdicts.mean(1)
    residuals = verdicts - accuracies[:, None] - verdicts.mean(0) + accuracies.mean()
    flips = (residuals**2).sum() / (seeds - 1) / max(images - 1, 1) / (seeds * images)
    return float(accuracies.var(ddof=1)) / seeds, float(flips)


def estimate_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """The first setting's accuracy minus the second's. Both arrays have the shape (seeds, images).

    Seeds and images are crossed random effects. The seeds' spread and the spread of the paired per-image
    differences both contain the flips of single images, so those are taken out of the latter.
    """
    paired = first.mean(0) - second.mean(0)
    count = len(paired)
    of_images = float(paired.var(ddof=1)) / count if count > 1 else 1.0
    if min(len(first), len(second)) < 2:
        return Difference(float(paired.mean()), math.sqrt(of_images), max(count - 1, 1), False, count)
    (of_first, first_flips), (of_second, second_flips) = _seed_variance(first), _seed_variance(second)
    of_images = max(of_images - first_flips - second_flips, 0)
    # Each source of noise, with its degrees of freedom. For Welch's formula, the seeds' variances are taken
    # as large as so few seeds could be hiding. Otherwise seeds that agree by luck would earn the images' many
    # degrees of freedom too.
    sources = [
        (of_first * (1 + 4 / (len(first) - 1)), len(first) - 1),
        (of_second * (1 + 4 / (len(second) - 1)), len(second) - 1),
        (of_images, max(count - 1, 1)),
    ]
    total = sum(variance for variance, _ in sources)
    weight = sum(variance**2 / degrees for variance, degrees in sources)
    error = math.sqrt(of_first + of_second + of_images)
    return Difference(float(paired.mean()), error, total**2 / weight if weight else 1.0, True, count)
