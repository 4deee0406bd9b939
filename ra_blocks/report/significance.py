"""What can be told from noise: a difference between two settings, and the best range of the WD ratio."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ra_blocks.core.arguments import check_int, check_mapping, check_number
from ra_blocks.core.errors import InputError

SIGNIFICANCE_LEVEL = 0.05
FEWEST_NETWORKS = 10
_RESAMPLES = 2000

Span = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    """The difference between two settings' accuracies, as a fraction.

    Attributes:
        error: Its standard error.
        knows_seeds: Whether both settings have several seeds. If not, `error` covers the images only.
        images: The number of images.
        is_suspect: Whether either accuracy may be too high, which rules out a verdict.
    """

    value: float
    error: float
    degrees_of_freedom: float
    knows_seeds: bool
    images: int
    is_suspect: bool = False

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

    def verdict(self, settings: int = 2) -> str:
        if self.is_suspect:
            return "suspect"
        if not self.knows_seeds:
            return "training noise unknown"
        if not self.is_clear(settings):
            return "within the noise"
        return "better" if self.value > 0 else "worse"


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


@dataclass(frozen=True)
class WDRange:
    """What `best_wd_range` found. Printing it gives that in a few sentences.

    Attributes:
        span: The lowest and the highest ratio that the budgets' best networks share. It is `None` if they
            share none, or if the ratio has no effect that could be told from noise.
        low_interval, high_interval: The 95% interval of each end, or `None` without a `span`.
        by_budget: The lowest and the highest ratio among each budget's best networks.
        p_value: How often shuffled ratios give a range that stands out as much.
        networks: How many networks there were.
        top: How many of them counted as the best.

    Examples:
        >>> from ra_blocks.report import best_wd_range
        >>> found = best_wd_range(range(1, 21), {"4/255": [0.3, 0.4] * 10})
        >>> found.has_effect, found.span
        (False, None)
    """

    span: Span | None
    low_interval: Span | None
    high_interval: Span | None
    by_budget: dict[str, Span]
    p_value: float
    networks: int
    top: int

    @property
    def has_effect(self) -> bool:
        """Whether `p_value` is below 0.05."""
        return self.p_value < SIGNIFICANCE_LEVEL

    def __str__(self) -> str:
        evidence = f"(p = {self.p_value:.2g}, {self.networks} networks)"
        if not self.has_effect:
            return f"The WD ratio has no effect that can be told from noise {evidence}, so no range is best."
        if not (self.span and self.low_interval and self.high_interval):
            return f"The WD ratio has an effect {evidence}, but the budgets' best networks share no range."
        return (
            f"The best WD range is {_text(self.span)} {evidence}. The 95% interval of its lower end is "
            f"{_text(self.low_interval)}, and that of its upper end {_text(self.high_interval)}."
        )


def _text(span: Span) -> str:
    return f"{span[0]:.1f} to {span[1]:.1f}"


def _spans(ratios: np.ndarray, accuracies: np.ndarray, top: int) -> np.ndarray:
    """A row of (lowest, highest) for each budget. Networks that tie with the last of the best count too."""
    best = accuracies >= np.sort(accuracies, axis=1)[:, [-top]]
    return np.array([(ratios[kept].min(), ratios[kept].max()) for kept in best])


def _p_value(ratios: np.ndarray, accuracies: np.ndarray, rng: np.random.Generator) -> float:
    """A permutation test of whether the networks in some range of ratios rank higher than the rest.

    The statistic is the highest standardised rank sum over all ranges, so the test allows for the choice of
    the range. Row 0 of `sums` and `highest` is for the real order, and the others are for the shuffles.
    """
    from scipy.stats import rankdata

    order, count = ratios.argsort(), len(ratios)
    scores = rankdata(accuracies, axis=1).mean(0)[order]
    shuffles = rng.permuted(np.tile(scores, (_RESAMPLES, 1)), axis=1)
    sums = np.pad((np.vstack([scores, shuffles]) - scores.mean()).cumsum(1), ((0, 0), (1, 0)))
    cuts = np.array([0, *np.flatnonzero(np.diff(ratios[order])) + 1, count])  # Never between equal ratios.
    highest = np.zeros(len(sums))
    for place, start in enumerate(cuts[:-1]):
        ends = cuts[place + 1 :]
        sizes = ends - start
        gains = (sums[:, ends] - sums[:, [start]]) / np.sqrt(np.maximum(sizes * (count - sizes), 1))
        highest = np.maximum(highest, gains.max(1))
    return float(np.mean(highest >= highest[0] - 1e-9))


def _interval(values: np.ndarray) -> Span:
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high


def _numbers(name: str, values: Sequence[float]) -> list[float]:
    try:
        return [check_number(name, float(value)) for value in values]
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a list of finite numbers, none below 0.") from None


def best_wd_range(
    ratios: Sequence[float], accuracies: Mapping[str, Sequence[float]], *, share: float = 0.1, seed: int = 0
) -> WDRange:
    """Find the WD ratios that the most accurate networks have under every attack budget.

    Robust Principles takes the top 10% at each budget, and intersects their ranges of the ratio. That gives
    a range even for pure noise, so a permutation test first asks whether any range ranks higher than chance
    would have it. The intervals come from resampling the networks. `ra report` calls this for a sweep over
    ten or more networks.

    Args:
        ratios: The WD ratio of each network. There must be ten or more.
        accuracies: For each budget's name, the robust accuracy of each network.
        share: The part of the networks that counts as the best. At least two do.
        seed: Decides the shuffles and the resamples.

    Returns:
        A `WDRange`.

    Examples:
        >>> from ra_blocks.report import best_wd_range
        >>> ratios = range(1, 51)
        >>> accuracies = {"4/255": [0.4 - abs(ratio - 10) / 200 for ratio in ratios]}
        >>> accuracies["8/255"] = [0.2 - abs(ratio - 11) / 400 for ratio in ratios]
        >>> best_wd_range(ratios, accuracies).span
        (9.0, 12.0)
    """
    xs, names = np.array(_numbers("ratios", ratios)), list(check_mapping("accuracies", accuracies))
    rows = [_numbers(f"The accuracies at {name}", values) for name, values in accuracies.items()]
    if len(xs) < FEWEST_NETWORKS or {len(row) for row in rows} != {len(xs)}:
        raise InputError(
            f"A WD range needs {FEWEST_NETWORKS} or more ratios, and an accuracy for each at one budget or "
            f"more. There are {len(xs)} ratios, and {[len(row) for row in rows]} accuracies."
        )
    ys, rng = np.array(rows), np.random.default_rng(check_int("seed", seed, 0))
    top = max(2, math.ceil(round(check_number("share", share, 0, 1) * len(xs), 9)))
    spans, p_value = _spans(xs, ys, top), _p_value(xs, ys, rng)
    by_budget = {name: (low, high) for name, (low, high) in zip(names, spans.tolist(), strict=True)}
    low, high = float(spans[:, 0].max()), float(spans[:, 1].min())
    found = WDRange(None, None, None, by_budget, p_value, len(xs), top)
    if not found.has_effect or low > high:
        return found
    resamples = rng.integers(len(xs), size=(_RESAMPLES, len(xs)))
    resampled = np.array([_spans(xs[picked], ys[:, picked], top) for picked in resamples])
    lows, highs = resampled[..., 0].max(1), resampled[..., 1].min(1)
    return replace(found, span=(low, high), low_interval=_interval(lows), high_interval=_interval(highs))
