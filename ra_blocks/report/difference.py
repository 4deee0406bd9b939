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
    """

    value: float
    error: float
    degrees_of_freedom: float
    knows_seeds: bool

    def interval(self, settings: int = 2) -> tuple[float, float]:
        """The 95% interval, widened to hold for all pairs of `settings` at once (Bonferroni).

        It therefore also holds for whichever setting came out best.
        """
        from scipy.special import stdtrit

        pairs = max(math.comb(settings, 2), 1)
        half_width = self.error * float(stdtrit(self.degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2 / pairs))
        return max(self.value - half_width, -1), min(self.value + half_width, 1)

    def is_clear(self, settings: int = 2) -> bool:
        """Whether the interval counts the seeds' noise and excludes zero."""
        low, high = self.interval(settings)
        return self.knows_seeds and (low > 0 or high < 0)


def _seed_variance(verdicts: np.ndarray) -> tuple[float, float]:
    """The variance of the mean over seeds, and the part of it that comes from single images flipping."""
    seeds, images = verdicts.shape
    accuracies = verdicts.mean(1)
    residuals = verdicts - accuracies[:, None] - verdicts.mean(0) + accuracies.mean()
    flips = (residuals**2).sum() / (seeds - 1) / max(images - 1, 1) / (seeds * images)
    return float(accuracies.var(ddof=1)) / seeds, float(flips)


def estimate_difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """The first setting's accuracy less the second's, from verdicts of (seeds, images) on the same images.

    Seeds and images are crossed random effects. The seeds' spread and the spread of the paired per-image
    differences both contain the flips of single images, so those are taken out of the latter.
    """
    paired = first.mean(0) - second.mean(0)
    count = len(paired)
    of_images = float(paired.var(ddof=1)) / count if count > 1 else 1.0
    if min(len(first), len(second)) < 2:
        return Difference(float(paired.mean()), math.sqrt(of_images), max(count - 1, 1), False)
    (a, flips_a), (b, flips_b) = _seed_variance(first), _seed_variance(second)
    variance = a + b + max(of_images - flips_a - flips_b, 0)
    # Welch's degrees of freedom, but with each spread as large as a few seeds could be hiding. Otherwise
    # seeds that agree by luck would earn the images' many degrees of freedom too.
    inflated = [(spread * (1 + 4 / (len(v) - 1)), len(v) - 1) for spread, v in ((a, first), (b, second))]
    total = variance - a - b + sum(spread for spread, _ in inflated)
    weight = sum(spread**2 / degrees for spread, degrees in inflated)
    weight += (variance - a - b) ** 2 / max(count - 1, 1)
    return Difference(float(paired.mean()), math.sqrt(variance), total**2 / weight if weight else 1.0, True)
