"""Planted tables: the best range is known, or there is none."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import support
import torch

from ra_blocks import InputError, Result
from ra_blocks.report import best_wd_range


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_report_derives_it_over_the_budgets(ra, no_figures):
    """The runs are real, and their verdicts are planted."""
    widths = ",".join(f"[{width},4]" for width in range(7, 21))
    sweep = [*support.QUICK, "eval.samples=20", "eval.also.half.eps=0.01", "eval.options.pgd.steps=1"]
    sweep += ["method=natural", "data.train_size=32", "data.batch_size=32"]
    ra("train", "-m", *sweep, f"model.widths={widths}", "output_dir=s")
    for name, peak in (("result", 17), ("evaluations/half", 19)):
        for path in Path("s").glob(f"*/{name}.json"):
            ratio = Result.load(path.parents[name.count("/")] / "result.json").context["model"]["wd_ratio"]
            standing = torch.arange(20) < 18 - abs(2 * ratio - peak)
            dataclasses.replace(Result.load(path), clean=torch.ones_like(standing), robust=standing).save(
                path
            )
    assert "The best WD range is 9.0 to 9.0" in ra("report", "s").out
    assert len(Path("s/report/tables/wd-range.csv").read_text().splitlines()) == 4
