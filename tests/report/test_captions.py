"""What a reader must be able to tell from a table, figure or warning alone."""

import dataclasses
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from report_support import rows

from ra_blocks import Latency, Result, compare, paper_table, report_figures, write_report
from ra_blocks.report.plots import BLUE, ORANGE


def drawn(plot):
    return plot.draw(Figure().subplots())[0]


def transferred(result, weights, **context):
    protocol = result.protocol | {"options": {"source_sha256": weights}}
    attacks = [{"name": n, "robust_accuracy": 0.0, "settings": {"source_sha256": weights}} for n in "ab"]
    context = result.context | context
    return dataclasses.replace(result, suite="transfer", protocol=protocol, attacks=attacks, context=context)


def test_a_source_in_the_table_counts_in_no_mean(stage, caplog):
    source, base, ours = (
        Result.load(stage(*arguments, size={"params": 100}) / "result.json")
        for arguments in (("base", 0, 0.1), ("base", 1, 0.6), ("ours", 0, 0.5))
    )
    source, base, ours = (transferred(r, source.protocol["weights_sha256"]) for r in (source, base, ours))
    said = "Not a transfer."  # Only 0.2 wrote such a result.
    source = dataclasses.replace(source, warnings=[said], warning_codes={said: "own_source"})
    results = {"base": [source, base], "ours": ours}
    comparison = compare(results)
    assert comparison.protocol.startswith("transfer from base (seed 0), Linf")
    assert comparison.settings["base"][:2] == (1, pytest.approx(0.6)) and comparison.best == "base"
    assert "made on WRN (seed 0)." in paper_table(results, names={"base": "WRN"}).caption
    assert "Left out, not comparable: WRN: It is the source" in caplog.text
    assert "made on base (seed 0)." in paper_table(results, settings=["ours"]).caption


def test_captions_name_the_data_the_training_the_threat_and_the_attack(stage, measure):
    stage("a"), stage("b", accuracy=0.7)
    latex = paper_table("sweep", names={"digits": "UCI digits"}).latex()
    for part in (
        "360 test images of UCI digits",
        r"attack ($\ell_\infty$, $\epsilon=$~0.05)",
        "Training: PGD",
    ):
        assert part in latex
    assert "fast" not in latex
    for name, plot in report_figures("sweep").items():
        assert all(part in plot.caption for part in ("digits", "adversarial training", "ε = 0.05")), name
        for axes in plot.draw(Figure().subplots()):
            for label in (axes.get_xlabel(), axes.get_ylabel()):
                assert label.count("\n") < 2 and "fast" not in label + plot.caption, name
    mine = dataclasses.replace(measure(), context={"data": "cifar10"})
    assert "on 100 images of CIFAR-10 with" in paper_table(mine).caption


def test_training_time_is_without_validation_and_unknown_for_an_old_run(stage, no_figures):
    for name, seed, seconds in (("new", 0, 2.0), ("new", 1, None), ("old", 0, None)):
        result = Result.load(file := stage(name, seed) / "result.json")
        result.context["training"] |= {"seconds": 99.0, "training_seconds": seconds}
        result.save(file)
    write_report("sweep")
    assert [row["training s"] for row in rows("results")] == ["2.0", ""]


def test_a_suspect_accuracy_never_wins(measure):
    doubt = {"warnings": ["No gradient."], "warning_codes": {"No gradient.": "vanishing_gradients"}}
    masked = [dataclasses.replace(measure(count), **doubt) for count in (90, 91, 92)]
    results = {"a": [measure(10), measure(11)], "b": [measure(20), measure(21)], "masked": masked}
    comparison = compare(results)
    assert comparison.best == "b" and comparison.differences["masked"].verdict == "suspect"
    assert "**20.50**" in (markdown := paper_table(results).markdown()) and "**91" not in markdown
    assert compare(results, baseline="masked").headline.startswith("“b” did best")
    assert "no setting did best" in compare({"a": masked[0], "b": masked[1]}).headline


def test_validation_and_not_the_test_images_chooses(stage):
    for name, tested, validated in (("a", 0.6, 0.4), ("b", 0.5, 0.45)):
        result = Result.load(file := stage(name, accuracy=tested) / "result.json")
        result.context["training"]["best_row"]["val_robust_accuracy"] = validated
        result.save(file)
    assert "take “b”, which did best on the validation" in str(compare({"a": "sweep/00", "b": "sweep/01"}))


@pytest.mark.parametrize(
    ("context", "name"),
    [
        ({"transfer_source": "/runs/stored", "command": "ra eval transfer.source=other"}, "stored"),
        # Release 0.2 stored the command alone.
        ({"command": "ra eval suite=transfer transfer.source=/runs/natural"}, "natural"),
        ({"command": "ra eval \"+transfer.source='runs/a=1,b=2/checkpoints/last.ckpt'\""}, "a=1,b=2"),
        ({"command": "ra eval 'transfer.source=cut"}, "network 01234567"),
    ],
)
def test_a_source_outside_the_table_is_named_as_it_was_typed(measure, context, name):
    result = transferred(measure(), "0123456789", **context)
    assert f"the attack was made on {name}." in paper_table(result).caption
    assert "made on ResNet." in paper_table(result, names={name: "ResNet"}).caption
    assert not compare({"a": result}).warnings


@pytest.mark.parametrize(
    ("context", "changed"),
    [
        ({"overrides": ["experiment=x", "seed=1", "+eps=0.1", "output_dir=a"]}, "+eps=0.1"),
        # Release 0.2 stored the command alone.
        ({"command": "ra train -m experiment=x 'model.widths=[1, 2]' ~logger"}, "model.widths=[1, 2]"),
        ({"command": "ra train 'cut"}, "unknown"),
    ],
)
def test_a_published_accuracy_stands_beside_ours_with_what_was_changed(stage, no_figures, context, changed):
    file = stage(model__name="wrn", recipe={"published": {"wrn": {"clean": 90.0}}}) / "result.json"
    result = Result.load(file)
    dataclasses.replace(result, context=result.context | context).save(file)
    write_report("sweep")
    (row,) = rows("published")
    assert (float(row["difference"]), row["changed"].lstrip("'")) == (pytest.approx(10), changed)


def test_a_heading_has_its_own_number_of_images(measure):
    results = {"a": [measure(), measure(norm="L2", samples=10)]}
    table = paper_table(results, names={"PGD-20 L2 0.01": "L2"})
    assert table.header == ["Setting", "Clean", "PGD-20 Linf 0.01", "L2 (10 images)"]
    assert table.caption == (
        "Accuracy (%) on 100 images with 1 seed, except where a heading says otherwise. "
        "Robustness is measured under PGD-20 (ℓ∞, ε = 0.01; ℓ₂, ε = 0.01)."  # noqa: RUF001
    )
    assert dict(zip(*table.for_csv(), strict=True))["L2 images"] == 10
    alone = paper_table(results, columns=["PGD-20 L2 0.01 (10 images)"])
    assert alone.header[1:] == ["PGD-20 L2 0.01"]
    assert alone.caption.startswith("Accuracy (%) on 10 images with 1 seed.")


def test_a_budget_that_breaks_everything_compares_nothing(measure):
    comparison = compare({name: [measure(0), measure(0)] for name in "ab"})
    assert comparison.differences["b"].interval == pytest.approx((-0.0295, 0.0295), abs=1e-4)
    assert "cannot tell them apart" in str(comparison) and "lead" not in str(comparison)


def test_a_setting_keeps_its_style_and_axes_name_the_attack(measure):
    curve = measure(norm="L2", budgets=[0.5], samples=10)
    traded = dataclasses.replace(measure(60), clean=measure(80).robust)
    figures = report_figures({"a": measure(10), "b": [traded, curve]})
    axes = drawn(figures["clean-and-robust"])
    assert [(line.get_color(), line.get_marker()) for line in axes.lines] == [(BLUE, "o"), (ORANGE, "s")]
    (line,) = drawn(figures["budgets"]).lines
    assert (line.get_color(), line.get_marker()) == (ORANGE, "s")
    label = drawn(figures["differences"]).get_xlabel()
    assert label == "Robust accuracy gain (points)\nPGD-20, ℓ∞ 0.01"  # noqa: RUF001


def test_accuracy_under_corruption_is_not_called_robust(measure):
    def corrupted(count):
        result = measure(count)
        changes = {"suite": "corruptions", "eps": None, "norm": None, "robust_shares": result.robust.double()}
        return dataclasses.replace(result, **changes)

    results = {"a": corrupted(10), "b": corrupted(20)}
    figures = report_figures(results)
    label = drawn(figures["differences"]).get_xlabel()
    assert label == "Accuracy gain (points)\n15 corruptions"
    texts = [str(compare(results)), str(compare({"a": results["a"]})), *map(repr, figures.values())]
    assert not any("robust accuracy" in text.lower() for text in texts)


def test_latencies_have_three_digits():
    assert repr(Latency(1.4, (0.5, 99.97), 1, "x")).startswith("1.40 ms (quartiles 0.500 to 100)")


def test_validation_sets_are_told_apart_without_their_checksums(stage, no_figures):
    stage("a"), stage("b", found__data={"val": "ef9bc512"})
    write_report("sweep")
    first, second = (Path(f"sweep/report/tables/best-to-last{end}.md").read_text() for end in ("", "-2"))
    assert "validation set 1 of 2" in first and "validation set 2 of 2" in second and "ef9b" not in second
