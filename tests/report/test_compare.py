"""`compare` against closed forms, scipy, and `ra report` on the same runs."""

import csv
import dataclasses
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from report_support import evaluate_later
from scipy import stats
from support import ROOT

from ra_blocks import InputError, Result, compare, write_report

RUN = ROOT / "tests/compatibility/0.1/run"


def trained_with(seed, weights, **changes):
    """The released run's result, as if from another training."""
    result = Result.load(RUN / "result.json")
    result.protocol["weights_sha256"] = weights
    result.context["training"] |= {"seed": seed} | changes
    return result


def test_means_spreads_and_verdicts(measure):
    counts = {"good": (78, 80, 82), "baseline": (47, 50, 53), "same": (49, 51, 53), "bad": (9, 10, 11)}
    comparison = compare({name: map(measure, seeds) for name, seeds in counts.items()})
    assert (comparison.baseline, comparison.best, comparison.others) == ("baseline", "good", [])
    assert comparison.settings["baseline"] == pytest.approx((3, 0.5, 0.03, 1, 0))
    assert {name: (round(d.value, 9), d.verdict) for name, d in comparison.differences.items()} == {
        "good": (0.3, "better"),
        "same": (0.01, "within the noise"),
        "bad": (-0.4, "worse"),
    }
    assert comparison.headline == "“good” did best, and beats “baseline” by more than the noise"
    assert "good 80.00 ± 2.00 100.00 ± 0.00 80.00 ± 2.00 3" in " ".join(str(comparison).split())


def test_single_seeds_get_the_paired_t_interval_and_bonferronis(measure):
    a, b, c = np.random.default_rng(0).random((3, 100)) < [[0.4], [0.7], [0.5]]
    comparison = compare({"a": measure(a), "b": [measure(b)], "c": measure(c)}, baseline="c")
    test, found = stats.ttest_rel(b * 1.0, c * 1.0), comparison.differences["b"]
    assert found.interval == pytest.approx(test.confidence_interval(0.95))
    assert found.adjusted_interval == pytest.approx(test.confidence_interval(1 - 0.05 / 3))
    assert found.verdict == "training noise unknown" and comparison.settings["b"].robust_std is None


def test_a_sweep_and_its_later_evaluations_agree_with_ra_report(ra, stage, no_figures):
    folders = {"activation=silu": [], "activation=relu": []}
    for index, (name, seed) in enumerate(itertools.product(folders, (0, 1))):
        run = stage(
            None,
            seed,
            0.3 + index**2 / 20,
            size={"params": 100, "structure": name},
            model__activation=name[-4:],
        )
        folders[name].append(run)
        evaluate_later(run, "later", 30 + 7 * index**2, eps=0.02)
    printed = ra("report", "sweep").out

    def table(name):
        return list(csv.DictReader(Path(f"sweep/report/tables/{name}.csv").read_text().splitlines()))

    of_folders = compare(folders)
    in_memory = compare(
        {n: [Result.load(run / "result.json") for run in runs] for n, runs in folders.items()}
    )
    (later,) = of_folders.others
    assert (
        "eps 0.02, 360 test" in later.protocol
        and not Path("sweep/report/tables/results-fast-linf-0.02-2.csv").exists()
    )
    for comparison, suffix in ((of_folders, ""), (in_memory, ""), (later, "-fast-linf-0.02")):
        rows, (difference,) = table(f"results{suffix}"), table(f"differences{suffix}")
        assert [(row["setting"], row["seeds"]) for row in rows] == [(name, "2") for name in folders]
        for row in rows:
            columns = [f"{kind} % {part}" for kind in ("fast", "clean") for part in ("mean", "sd")]
            assert comparison.settings[row["setting"]][1:] == pytest.approx(
                [float(row[c]) / 100 for c in columns]
            )
        found = comparison.differences["activation=relu"]
        expected = [
            float(difference[c]) / 100 for c in ("difference", "95% interval low", "95% interval high")
        ]
        assert [found.value, *found.interval] == pytest.approx(expected)
        assert found.verdict == difference["verdict"] and comparison.headline in printed
    for ours, its in zip(*(write_report(given, "out").sections for given in (folders, "sweep")), strict=True):
        assert ours == its

    with pytest.raises(InputError, match=r"'all' differ in model\.activation, so they are not seeds"):
        compare({"all": "sweep"})


def test_the_same_weights_are_one_seed(measure):
    (result := measure(60)).save("copy.json")
    comparison = compare({"a": [result, result, "copy.json"], "b": [measure(10), measure(11)]})
    assert comparison.settings["a"].seeds == 1
    assert comparison.differences["b"].verdict == "training noise unknown"
    assert not comparison.warnings


def test_what_runs_recorded_is_used():
    results = [trained_with(0, "a"), trained_with(0, "b"), trained_with(1, "c", stopped_early=True)]
    comparison = compare({"mine": results})
    assert comparison.settings["mine"].seeds == 1
    assert {
        "Left out, not comparable: An earlier run of mine has the same seed.",
        "Left out, not comparable: mine: A search stopped its training early.",
    } <= set(comparison.warnings)
    with pytest.raises(InputError, match="'mine' differ in eps"):
        compare({"mine": [results[0], trained_with(1, "c", eps=0.9)]})


def test_seeds_may_each_have_their_own_first_weights_and_split(stage):
    for seed in (0, 1):
        stage(seed=seed, found__initial_weights=str(seed), data__split_seed=seed)
    assert compare({"mine": "sweep"}).settings["mine"].seeds == 2


@pytest.mark.parametrize("is_finished", [True, False])
def test_other_weights_in_a_runs_folder_are_no_seed(is_finished):
    shutil.copytree(RUN, "run")
    last = Result.load(next(Path("run/evaluations").glob("*.json")))
    last.protocol["weights_sha256"] = "of the last epoch"
    last.save("run/evaluations/last.json")
    if is_finished:
        assert [other.settings["a"].seeds for other in compare({"a": "run"}).others] == [1]
    else:
        Path("run/result.json").rename("run/.lock")
        with pytest.raises(InputError, match=r"'a' has no result that can be read.*unfinished"):
            compare({"a": "run"})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"eps": "8/255"}, "eps (8/255 against 0.01)"),
        ({"norm": "L2"}, "the norm (L2 against Linf)"),
        ({"suite": "fast"}, "the suite (fast against pgd)"),
        ({"steps": 5}, "the attacks (step_size 0.004 against 0.0025, steps 5 against 20)"),
        ({"samples": 50}, "the number of images (50 against 100)"),
        ({"images": torch.zeros(100, 1, 4, 4)}, "the images or their labels"),
    ],
)
def test_protocols_never_share_a_column(measure, options, reason):
    settings = {"odd": measure(**options), "a": measure()}
    with pytest.raises(InputError, match="No two settings share a protocol") as caught:
        compare(dict(reversed(settings.items())))
    assert f"odd: Not compared with a, because of {reason}" in str(caught.value)
    comparison = compare(settings := settings | {"b": measure()})
    assert [list(each.settings) for each in (comparison, *comparison.others)] == [["a", "b"], ["odd"]]
    assert reason in comparison.warnings[0]
    with pytest.raises(InputError, match="No setting has the baseline's protocol"):
        compare(settings, baseline="odd")


def test_images_without_a_split_join_the_same_images_with_one(measure):
    test, val = (dataclasses.replace(measure(), context={"split": split}) for split in ("test", "val"))
    assert compare({"mine": measure(), "run": test}).protocol.endswith("100 test images")
    with pytest.raises(InputError, match=r"the split \(val against test\)"):
        compare({"a": test, "b": val})


def test_a_damaged_seed_is_named(measure):
    Path("cut.json").write_text('{"format_version": 1, "su')
    (warning,) = compare({"a": [measure(), "cut.json"]}).warnings
    assert warning.startswith("Left out, damaged: cut.json is not valid JSON")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "There are no settings"),
        ([RUN], "needs a name for each setting"),
        ({"a": []}, "'a' has no results"),
        ({"a": [0.5]}, "results of 'a' must be Results or paths, unlike 0.5"),
        ({"a": None}, "unlike None"),
        ({"a": torch.tensor(0.5)}, "unlike tensor"),
        ({"a": {"robust_accuracy": 0.5}}, "unlike {'robust_accuracy'"),
        ({"a": "nowhere"}, "nowhere does not exist"),
        ({"a": "."}, "There is no result in"),
        ({"a": RUN.with_name("spec.json")}, "'a' has no result that can be read"),
        ({3: RUN}, "one line of text, unlike 3"),
        ({"a\nb": RUN}, "one line of text"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(InputError, match=message):
        compare(settings)


@pytest.mark.parametrize("function", [compare, write_report])
def test_an_unknown_baseline(function):
    with pytest.raises(InputError, match=r"Unknown baseline 'rleu'\. Did you mean 'relu'"):
        function({"relu": RUN}, baseline="rleu")
