import numpy as np
import pytest
from scipy import stats

from ra_blocks.report.difference import estimate_difference


def settings(rng, count, seeds, seed_noise, taste, images=200):
    """Equally good on average. Each has its own taste in images, and each seed its own luck."""
    ease = rng.normal(size=images)
    shifts = taste * rng.normal(size=(count, 1, images)) + seed_noise * rng.normal(size=(count, seeds, 1))
    return list(ease + shifts + 0.3 * rng.normal(size=(count, seeds, images)) > 0)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(("seed_noise", "taste"), [(0, 0), (0.15, 0), (0, 0.4), (0.07, 0.4)])
@pytest.mark.slow
def test_equal_settings_are_called_different_one_time_in_twenty_at_most(seeds, seed_noise, taste):
    rng, trials = np.random.default_rng(0), 2000
    called = sum(
        estimate_difference(*settings(rng, 2, seeds, seed_noise, taste)).is_clear() for _ in range(trials)
    )
    assert 0.02 * trials < called <= stats.binom.ppf(0.99, trials, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [2, 3])
def test_picking_the_best_of_many_is_allowed_for(seeds):
    rng, naive, allowed = np.random.default_rng(0), 0, 0
    for _ in range(300):
        best, *others = sorted(settings(rng, 8, seeds, 0.1, 0.2), key=lambda verdicts: -verdicts.mean())
        differences = [estimate_difference(best, other) for other in others]
        naive += any(difference.is_clear() for difference in differences)
        allowed += any(difference.is_clear(8) for difference in differences)
    assert allowed <= 15 < naive


def test_a_real_difference_is_found():
    rng, found = np.random.default_rng(0), 0
    for _ in range(100):
        first, second = settings(rng, 2, 3, 0.02, 0.2, images=2000)
        found += estimate_difference(first | (rng.random(first.shape) < 0.12), second).is_clear()
    assert found > 80


def test_one_seed_gives_the_paired_interval_and_no_verdict():
    first, second = np.random.default_rng(0).random((2, 1, 300)) < [[[0.9]], [[0.3]]]
    difference = estimate_difference(first, second)
    expected = stats.ttest_rel(first[0] * 1.0, second[0] * 1.0).confidence_interval()
    assert difference.interval() == pytest.approx(expected)
    assert not difference.knows_seeds and not difference.is_clear()


def test_identical_verdicts():
    verdicts = np.ones((3, 10), dtype=bool)
    difference = estimate_difference(verdicts, verdicts)
    low, high = difference.interval(5)
    # If the settings differed on that share of all images, ten would miss it with this chance.
    assert low == -high and stats.binom.pmf(0, 10, high) == pytest.approx(0.05 / 10)
    assert not difference.is_clear()
