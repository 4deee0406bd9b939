"""Gains and bold within each method, as in Table 2 of Robust Principles."""

import pytest
from report_support import rows

from ra_blocks import InputError, paper_table
from ra_blocks.report.tables import is_best

ACCURACIES = {("SAT", "wrn"): 0.4, ("TRADES", "wrn"): 0.6, ("SAT", "ra"): 0.5, ("TRADES", "ra"): 0.55}


@pytest.fixture(scope="module")
def sweep(stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    for (method, model), accuracy in ACCURACIES.items():
        stage(accuracy=accuracy, under=folder, method={"_target_": method}, model__name=model)
    return folder


def robust(table):
    """Each row's name and robust cell, with a star if that is bold."""
    return [(row[0], row[2] + ("*" if is_best(row[2]) else "")) for row in table.rows]


@pytest.mark.slow
def test_networks_are_compared_within_each_method(sweep):
    table = paper_table(sweep)
    assert robust(table) == [
        ("wrn, SAT", "40.00"),
        ("ra, SAT", "50.00 (+10.00)*"),
        ("wrn, TRADES", "60.00*"),
        ("ra, TRADES", "55.00 (−5.00)"),
    ]
    assert "the gain over wrn with the same method" in table.caption
    assert "\\midrule\nwrn, TRADES" in table.latex() and "within each group is bold" in table.markdown()


@pytest.mark.slow
def test_each_group_follows_the_chosen_baseline(sweep):
    table = paper_table(sweep, baseline="ra, TRADES", names={"ra": "Ours"})
    assert [cell for _, cell in robust(table)] == ["40.00 (−10.00)", "50.00*", "60.00 (+5.00)*", "55.00"]
    assert "the gain over Ours with the same method" in table.caption


@pytest.mark.slow
def test_a_group_without_the_baselines_network_starts_from_its_first_row(sweep):
    table = paper_table(sweep, settings=["SAT", "ra, TRADES"], within="method")
    assert robust(table)[1:] == [("ra, SAT", "50.00 (+10.00)*"), ("ra, TRADES", "55.00")]
    assert "the gain over the row without brackets" in table.caption


@pytest.mark.slow
def test_other_groups_or_none(sweep):
    by_network = paper_table(sweep, within="net", names={"model": "net"})
    assert robust(by_network)[2:] == [("ra, SAT", "50.00"), ("ra, TRADES", "55.00 (+5.00)*")]
    assert "the gain over SAT with the same net," in by_network.caption
    whole = paper_table(sweep, within=[])
    assert [cell for _, cell in robust(whole)] == [
        "40.00",
        "60.00 (+20.00)*",
        "50.00 (+10.00)",
        "55.00 (+15.00)",
    ]
    assert not whole.group_starts and "the gain over wrn, SAT, in points" in whole.caption


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["wrn"], ["wrn, SAT", "ra, TRADES"]])
def test_there_are_no_groups_by_default_if_one_would_have_a_single_row(sweep, settings):
    assert not paper_table(sweep, settings=settings).group_starts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "gains"),
    [("method", [10, -5]), ("[model]", [20, 5]), ("[]", [20, 10, 15]), ("[model,method]", [])],
)
def test_the_command(ra, sweep, no_figures, typed, gains):
    shown = ra("report", sweep, f"within={typed}", "output_dir=out").out
    found = [float(gain) for row in rows("paper", "out") if (gain := row["fast Linf 0.05 gain"])]
    assert found == pytest.approx(gains)
    assert ("The table for a paper" in shown) == (typed != "[]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("within", "message"),
    [
        ("metod", "within has 'metod', which is not a swept key. Did you mean 'method'"),
        (3, "within must be a list"),
        ([None], "Each entry of within must be one line of text"),
    ],
)
def test_bad_keys(sweep, within, message):
    with pytest.raises(InputError, match=message):
        paper_table(sweep, within=within)


def test_results_without_a_config_have_no_keys(measure):
    with pytest.raises(InputError, match="These results record none"):
        paper_table({"a": measure(), "b": measure()}, within="method")
