"""Differences and WD ranges on planted data, where the truth is known."""

import numpy as np
import pytest
from report_support import evaluate_later, rows
from scipy import stats

from ra_blocks import InputError
from ra_blocks.report import best_wd_range
from ra_blocks.report.significance import estimate_difference


def settings(rng, count, seeds, seed_noise, taste, images=200):
    """Equally good on average. Each has its own taste in images, and each seed its own luck."""
    ease = rng.normal(size=images)
    shifts = taste * rng.normal(size=(count, 1, images)) + seed_noise * rng.normal(size=(count, seeds, 1))
    return list(ease + shifts + 0.3 * rng.normal(size=(count, seeds, images)) > 0)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(("seed_noise", "taste"), [(0, 0), (0.15, 0), (0, 0.4), (0.07, 0.4)])
def test_equal_settings_are_called_different_one_time_in_twenty_at_most(seeds, seed_noise, taste):
    rng, trials = np.random.default_rng(0), 2000
    called = sum(
        estimate_difference(*settings(rng, 2, seeds, seed_noise, taste)).is_clear() for _ in range(trials)
    )
    assert 0.02 * trials < called <= stats.binom.ppf(0.99, trials, 0.05)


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


def planted(seed, low=7.5, high=13.5, gain=0.04, count=120):
    """Accuracies that are level within the range, and fall away on both sides."""
    rng = np.random.default_rng(seed)
    ratios = np.exp(rng.uniform(np.log(2.5), np.log(50), count))
    outside = np.abs(np.log(ratios / ratios.clip(low, high)))
    shape = gain * np.exp(-8 * outside)
    return ratios, {eps: 0.5 - 0.04 * eps + shape + rng.normal(0, 0.003, count) for eps in (2, 4, 8)}


@pytest.mark.parametrize(("low", "high"), [(7.5, 13.5), (20, 30), (3, 5)])
@pytest.mark.parametrize("seed", range(3))
def test_a_planted_range_is_found(low, high, seed):
    found = best_wd_range(*planted(seed, low, high))
    assert found.has_effect and found.span == pytest.approx((low, high), rel=0.2)
    assert found.low_interval[0] <= found.span[0] <= found.low_interval[1]
    assert found.high_interval[0] <= found.span[1] <= found.high_interval[1]


def test_noise_is_rarely_called_an_effect():
    found = [best_wd_range(*planted(seed, gain=0, count=30)) for seed in range(100)]
    assert sum(each.has_effect for each in found) <= 9  # Of 100 tests at 5%, 97 times in 100.
    assert all(each.span is None and "no effect" in str(each) for each in found if not each.has_effect)


def test_budgets_that_disagree_share_no_range():
    ratios = np.arange(1, 41)
    found = best_wd_range(ratios, {"a": 1 - abs(ratios - 10.4) / 50, "b": 1 - abs(ratios - 20.4) / 50})
    assert found.by_budget == {"a": (9, 12), "b": (19, 22)} and "share no range" in str(found)


@pytest.mark.parametrize(
    ("ratios", "accuracies"),
    [
        (range(9), {"a": [0.1] * 9}),
        (range(10), {"a": [0.1] * 9}),
        (range(10), {}),
        (range(10), {"a": [None] * 10}),
    ],
)
def test_too_little_is_refused(ratios, accuracies):
    with pytest.raises(InputError):
        best_wd_range(ratios, accuracies)


def test_a_report_derives_it_over_the_budgets(ra, stage, no_figures):
    """The best two are 8 and 9 at one budget, and 9 and 10 at the other."""
    for ratio in range(3, 17):
        run = stage(accuracy=0.9 - abs(ratio - 8.5) / 10, size={"wd_ratio": ratio}, model__widths=[ratio, 4])
        evaluate_later(run, "half", 330 - abs(20 * ratio - 190), eps=0.01)
    assert "The best WD range is 9.0 to 9.0" in ra("report", "sweep").out
    assert [(row["lowest"], row["highest"]) for row in rows("wd-range")] == [
        ("8.0", "9.0"),
        ("9.0", "10.0"),
        ("9.0", "9.0"),
    ]
