"""Whether two settings differ by more than the noise of seeds and of the test images."""

import math
from dataclasses import dataclass

import numpy as np

LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    """In fractions. Where a setting has one seed, `error` covers the images only."""

    value: float
    error: float
    freedom: float
    knows_seeds: bool

    def interval(self, settings: int = 2) -> tuple[float, float]:
        """95%, and for all pairs of `settings` at once, so that it also holds for whichever came out best."""
        from scipy.special import stdtrit

        pairs = max(math.comb(settings, 2), 1)
        reach = self.error * float(stdtrit(self.freedom, 1 - LEVEL / 2 / pairs))
        return max(self.value - reach, -1), min(self.value + reach, 1)

    def is_clear(self, settings: int = 2) -> bool:
        low, high = self.interval(settings)
        return self.knows_seeds and (low > 0 or high < 0)


def _seed_terms(verdicts: np.ndarray) -> tuple[float, float]:
    """The variance of the mean over seeds, and the part of it that comes from single images flipping."""
    seeds, images = verdicts.shape
    accuracies = verdicts.mean(1)
    residuals = verdicts - accuracies[:, None] - verdicts.mean(0) + accuracies.mean()
    flips = (residuals**2).sum() / (seeds - 1) / max(images - 1, 1) / (seeds * images)
    return float(accuracies.var(ddof=1)) / seeds, float(flips)


def compare(first: np.ndarray, second: np.ndarray) -> Difference:
    """The first setting's accuracy less the second's, from verdicts of (seeds, images) on the same images.

    Seeds and images are crossed random effects. The seeds' spread and the spread of the paired per-image
    differences both contain the flips of single images, so those are taken out of the latter.
    """
    paired = first.mean(0) - second.mean(0)
    count = len(paired)
    of_images = float(paired.var(ddof=1)) / count if count > 1 else 1.0
    if min(len(first), len(second)) < 2:
        return Difference(float(paired.mean()), math.sqrt(of_images), max(count - 1, 1), False)
    (a, flips_a), (b, flips_b) = _seed_terms(first), _seed_terms(second)
    variance = a + b + max(of_images - flips_a - flips_b, 0)
    # Welch's degrees of freedom, but with each spread as large as a few seeds could be hiding. Otherwise
    # seeds that agree by luck would earn the images' many degrees of freedom too.
    hidden = [(spread * (1 + 4 / (len(v) - 1)), len(v) - 1) for spread, v in ((a, first), (b, second))]
    total = variance - a - b + sum(spread for spread, _ in hidden)
    weight = sum(spread**2 / freedom for spread, freedom in hidden) + (variance - a - b) ** 2 / max(
        count - 1, 1
    )
    return Difference(float(paired.mean()), math.sqrt(variance), total**2 / weight if weight else 1.0, True)
