"""Which figures a report has, and what is on their axes. Few are rendered, which is the slow part."""

import dataclasses
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from report_support import NAMES, rows

from ra_blocks import InputError, report_figures, write_report
from ra_blocks.report.searches import scale_and_label

THREAT = "ra-blocks attack, ℓ∞ 0.05"  # noqa: RUF001


def drawn(plot):
    return plot.draw(Figure().subplots())[0]


def lines(axes):
    return [line.get_xydata().round(1).tolist() for line in axes.lines]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def ticks(labels):
    return [label.get_text() for label in labels]


def test_a_numeric_sweep_is_drawn_against_its_value(stage):
    for beta, accuracy in ((6, 0.5), (1, 0.3), (3, 0.4)):
        stage(accuracy=accuracy, method__beta=beta)
    assert drawn(report_figures("sweep")["sweep"]).get_xlabel() == "β"
    plot = report_figures("sweep", names={"method.beta": "1/λ"})["sweep"]
    axes = drawn(plot)
    assert lines(axes) == [[[1, 30], [3, 40], [6, 50]]] and axes.get_xscale() == "linear"
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("1/λ", "Robust accuracy (%)\n" + THREAT)
    assert "Measured on 360 test images of scikit-learn's digits under the ra-blocks attack" in plot.caption
    plot.save("out/figures/sweep.csv")
    found = [(row["method.beta"], row["robust % mean"]) for row in rows("sweep", "out", "figures")]
    assert found == [("6", "50.0"), ("1", "30.0"), ("3", "40.0")]


@pytest.mark.parametrize(
    ("values", "scale", "labels"),
    [
        ((0.001, 0.01, 0.1), "log", ["0.001", "0.01", "0.1"]),
        (("8/255", "2/255", "4/255"), "linear", ["2/255", "4/255", "8/255"]),
        ((16, None, 2), "linear", ["null", "2", "16"]),
    ],
)
def test_variants_that_set_one_number_are_drawn_against_it(stage, values, scale, labels):
    for index, value in enumerate(values):
        stage(f"v{index}", method__step_size=value)
    axes = drawn(report_figures("sweep")["sweep"])
    assert (axes.get_xlabel(), axes.get_xscale()) == ("method.step_size", scale)
    assert ticks(axes.get_xticklabels()) == labels


def test_two_keys_give_lines_or_a_grid(stage):
    for activation, gain in (("relu", 0), ("silu", 0.1)):
        for beta, stem in ((1, "conv"), (2, "patchify")):
            shared = {"accuracy": gain + beta / 4, "model__activation": activation}
            stage(under="lines", method__beta=beta, **shared), stage(under="grid", model__stem=stem, **shared)
    axes = drawn(report_figures("lines", names={"activation=silu": "SiLU"})["sweep"])
    assert lines(axes) == [[[1, 25], [2, 50]], [[1, 35], [2, 60]]]
    assert legend(axes) == ["activation=relu", "SiLU"]
    assert len({(line.get_marker(), line.get_linestyle()) for line in axes.lines}) == 2
    axes = drawn(report_figures("grid")["sweep"])
    assert axes.images[0].get_array().round().tolist() == [[25, 35], [50, 60]]
    assert ticks(axes.get_yticklabels() + axes.get_xticklabels()) == ["conv", "patchify", "relu", "silu"]


def test_each_recipe_is_a_line_over_its_passes(stage):
    """Three seeds at 30, 35 and 40% have a standard error of 2.887, and t is 4.303."""
    for folder, cost in (("one", 4), ("ten", 22)):
        for steps in (1000, 100):
            for seed in range(3):
                changes = {"method__steps": cost, "trainer__max_steps": steps}
                stage(
                    None,
                    seed,
                    0.3 + seed / 20 + 0.2 * (steps > 100),
                    under=folder,
                    passes=cost * steps,
                    **changes,
                )
    plot = report_figures(["one", "ten"], names={"one": "Fast", "ten": "PGD"})["passes"]
    axes = drawn(plot)
    assert lines(axes) == [[[400, 35], [4000, 55]], [[2200, 35], [22000, 55]]]
    assert legend(axes) == ["Fast", "PGD"] and axes.get_xscale() == "log"
    assert axes.collections[0].get_segments()[0][:, 1] == pytest.approx([22.58, 47.42], abs=0.01)
    assert plot.data[1]["95% interval low"] == pytest.approx(22.58, abs=0.01)


def test_clean_is_drawn_against_robust(measure):
    traded = dataclasses.replace(measure(60), clean=torch.arange(100) < 80)
    axes = drawn(report_figures({"natural": measure(10), "robust": traded})["clean-and-robust"])
    assert lines(axes) == [[[100, 10]], [[80, 60]]] and legend(axes) == ["natural", "robust"]


def test_among_many_points_the_baseline_and_the_best_are_named(stage):
    for index, accuracy in enumerate((0.3, 0.2, 0.9, *[0.5] * 10)):
        stage(f"v{index}", accuracy=accuracy)
    figures = report_figures("sweep")
    axes = drawn(figures["wd-ratio"])
    assert (
        legend(axes) == ["v0", "v2", "11 others", "recommended range"] and len(figures["wd-ratio"].data) == 13
    )
    assert lines(axes) == [[[6, 30]], [[18, 90]], [[4, 20], *[[10, 50]] * 10]]
    assert "It leaves out the least accurate 1 of 13 settings." in figures["classes"].caption
    assert "v1" not in {row["setting"] for row in figures["classes"].data}


def test_figures_with_nothing_to_show_are_left_out(stage):
    """The networks have one budget, and the runs one epoch and the same passes."""
    for name, accuracy in (("a", 0.5), ("b", 0.504)):
        metrics = stage(name, accuracy=accuracy, passes=100) / "metrics.csv"
        metrics.write_text("\n".join(metrics.read_text().splitlines()[:2]))
    figures = report_figures("sweep")
    assert list(figures) == ["differences", "classes"]
    assert [axes.get_ylabel() for axes in figures["classes"].draw(Figure().subplots())] == [
        "Class",
        "Robust accuracy (%)\n" + THREAT,
    ]


def test_names_stay_text_on_the_users_own_axes(stage):
    for index, name in enumerate(NAMES[3:]):
        stage(name, accuracy=0.3 + index / 3)
    figures, own = report_figures("sweep"), Figure()
    left, right = own.subplots(1, 2)
    assert figures["params"].draw(left) == [left] and legend(left) == [*NAMES[3:], "Pareto front"]
    figures["classes"].draw(right)
    own.savefig(io.BytesIO(), dpi=30)  # As mathematics, the last name would raise.
    with pytest.raises(InputError, match="draw needs the axes"):
        figures["params"].draw(own)
    with pytest.raises(InputError, match="Unknown figure format 'doc'"):
        figures["params"].save("figure.doc")


def test_long_names_lose_their_keys_before_their_values(stage):
    for activation, steps in (("relu", 100), ("silu", 100), ("relu", 200)):
        stage(model__activation=activation, trainer__max_steps=steps)
    assert ticks(drawn(report_figures("sweep")["differences"]).get_yticklabels()) == [
        "silu, 100",
        "relu, 200",
    ]


@pytest.mark.parametrize(
    ("metric", "label"),
    [
        ("test_pgd20", "Test PGD-20 accuracy (%)"),
        ("val_cw40_stable", "Validation PGD-CW-40 stable accuracy (%)"),
        ("test_aa_compact", "Test AA-compact accuracy (%)"),
        ("val_pgd20_lipschitz", "Validation PGD-20 Lipschitz constant"),
        ("train_loss", "Training loss"),
        ("macs", "MACs"),
    ],
)
def test_metrics_are_named_in_words(metric, label):
    assert scale_and_label(metric)[1] == label


def test_no_label_of_a_tables_analyses_is_a_column_name(small_table_file):
    for name, plot in report_figures(small_table_file).items():
        if not name.startswith(("boxes-test_cw", "subspace")):
            for axes in plot.draw(Figure().subplots()):
                assert "_" not in axes.get_xlabel() + axes.get_ylabel() + plot.caption, name
            assert plot.data, name


def test_a_spec_file_names_its_setting_without_the_suffix(stage, no_figures):
    stage(model__name="k3.json"), stage(model__name="k5.json")
    write_report("sweep", baseline="k5")
    assert [row["setting"] for row in rows("differences")] == ["k3"]


def test_seeds_that_ran_on_other_devices_are_one_setting(stage, no_figures):
    for name in "ab":
        stage(name, 0), stage(name, 1, trainer__devices=2), stage(name, 2, trainer__accumulate_grad_batches=4)
    write_report("sweep")
    assert [(row["setting"], row["seeds"]) for row in rows("results")] == [("a", "3"), ("b", "3")]
    stage(under="swept"), stage(under="swept", trainer__devices=2)
    write_report("swept")
    assert [row["trainer.devices"] for row in rows("results", "swept/report")] == ["1", "2"]


def test_passes_that_are_no_count_are_damage(stage, no_figures):
    stage("a", passes=-1), stage("b", passes=10**30), stage("c", passes=5)
    del (older := json.loads((file := stage("d") / "result.json").read_text()))["context"]["training"][
        "passes"
    ]
    file.write_text(json.dumps(older))
    assert ["training.passes" in problem.message for problem in write_report("sweep").problems] == [True] * 2
    shutil.rmtree("sweep/02")
    write_report("sweep")
    assert "passes" not in Path("sweep/report/tables/results.csv").read_text()
