"""Renaming, choosing and ordering settings, and the lines of the figure of passes."""

from pathlib import Path

import pytest
from report_support import rows

from ra_blocks import InputError, write_report
from ra_blocks.report.names import arranged
from ra_blocks.report.results import read_results
from ra_blocks.report.study import studies_of
from ra_blocks.report.swept_keys import joined


@pytest.fixture
def recipes(stage):
    """Two recipes in a folder each, with three lengths and two seeds."""
    for folder, attack_steps, lengths in (("short", 1, (100, 200, 400)), ("long", 7, (20, 40, 100))):
        for index, steps in enumerate(lengths):
            for seed in (0, 1):
                passes = steps * 2 * (attack_steps + 1)
                changes = {"method__steps": attack_steps, "trainer__max_steps": steps}
                stage(None, seed, 0.3 + index / 10 + seed / 40, under=folder, passes=passes, **changes)
    return ["short", "long"]


def lines(paths, **names):
    (study,) = studies_of(arranged(read_results(paths), None, names))
    return [joined(setting.line) for setting in study.settings]


def test_settings_that_differ_only_in_length_share_a_line(recipes):
    assert lines(recipes) == ["method.steps=1"] * 3 + ["method.steps=7"] * 3
    assert lines(recipes, **{"method.steps=1": "Fast", "long": "PGD"}) == ["Fast"] * 3 + ["PGD"] * 3
    assert lines(recipes, **{"method.steps": "K"}) == ["K=1"] * 3 + ["K=7"] * 3


def test_a_folders_name_joins_settings_whose_other_keys_follow_the_length(stage):
    for steps in (100, 200):
        stage(passes=steps, trainer__max_steps=steps, method__eps_warmup_epochs=steps // 100)
    assert len(set(lines("sweep"))) == 2 and lines("sweep", sweep="Ours") == ["Ours"] * 2


def test_passes_reach_the_table_and_a_figure(ra, recipes, stage, unsaved_figures):
    stage(under="old", method__steps=3)
    ra("report", *recipes, "old", "names={short: Fast, trainer.max_steps: steps}", "output_dir=out")
    found = [(row["setting"], row["training passes"]) for row in rows("results", "out")]
    assert found[0] == ("Fast, steps=100", "400.0") and found[-1] == ("method.steps=3, steps=-1", "")
    assert Path("out/figures/passes.pdf").is_file()


def test_settings_are_renamed_chosen_and_ordered(ra, stage, no_figures):
    for beta in (1, 3, 6):
        stage(accuracy=beta / 10, method__beta=beta)
    ra("report", "sweep", "names={6: Strong, method.beta=1: 'no, 1e-3'}", "settings=[Strong,1]")
    assert [row["setting"] for row in rows("results")] == ["Strong", "no, 1e-3"]
    assert float(rows("differences")[0]["difference"]) == pytest.approx(-50)
    for baseline in ("Strong", "6"):
        write_report("sweep", names={"6": "Strong"}, baseline=baseline)
        assert [row["setting"] for row in rows("differences")] == ["method.beta=1", "method.beta=3"]


@pytest.mark.parametrize(
    ("word", "names"),
    [
        (
            "model.activation=silu",
            ["activation=relu, method.beta=1", "activation=relu, method.beta=6", "New, method.beta=1"],
        ),
        ("silu", ["activation=relu, method.beta=1", "activation=relu, method.beta=6", "New"]),
        ("relu", ["New, method.beta=1", "New, method.beta=6", "activation=silu, method.beta=1"]),
        ("01", ["activation=relu, method.beta=1", "New", "activation=silu, method.beta=1"]),
    ],
)
def test_a_word_renames_a_part_or_the_one_setting_that_it_stands_for(stage, word, names):
    for activation, beta in (("relu", 1), ("relu", 6), ("silu", 1)):
        stage(model__activation=activation, method__beta=beta)
    found = arranged(read_results("sweep"), None, {word: "New"}).table["name"]
    assert [set(name.split(", ")) for name in found] == [set(name.split(", ")) for name in names]


def test_named_settings_are_arranged_too(measure, no_figures):
    given = {name: measure(count) for name, count in (("a", 10), ("b", 20), ("c", 40))}
    write_report(given, "out", names={"a": "b", "b": "a"}, settings=["c", "a"], baseline="a")
    assert [(row["setting"], row["pgd-20 % mean"]) for row in rows("results", "out")] == [
        ("c", "40.0"),
        ("a", "20.0"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": {"rleu": "ReLU"}}, "names has 'rleu'.*Did you mean 'relu'"),
        ({"names": {"relu": "silu"}}, "would call 2 settings 'silu'"),
        ({"names": {"relu": "two\nlines"}}, "one line of text"),
        ({"names": ["relu"]}, "names must hold keys with values"),
        ({"settings": ["sliu"]}, "settings has 'sliu'.*Did you mean 'silu'"),
        ({"settings": "relu"}, "settings must be a list"),
        ({"settings": []}, "settings is empty"),
        ({"settings": ["relu"], "baseline": "silu"}, "Unknown baseline 'silu'"),
    ],
)
def test_bad_arrangements(stage, options, message):
    stage("relu"), stage("silu")
    with pytest.raises(InputError, match=message):
        write_report("sweep", **options)


@pytest.mark.parametrize("typed", ["names={relu:ReLU}", "names=relu", "settings=[a", "settings=relu"])
def test_a_mistyped_list_or_mapping(ra, typed):
    ra("report", ".", typed, fails=f"Cannot read {typed}. Write")
