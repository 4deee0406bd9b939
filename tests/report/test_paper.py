"""The table with a column for each protocol, and its groups of rows."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest
from report_support import NAMES, evaluate_later, rows
from support import linear_model

from ra_blocks import InputError, compare, paper_table, report_figures, write_report
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.report.tables import is_best


@pytest.fixture
def reviewed(stage):
    """Two settings of two seeds. Each run has later evaluations, and only seed 0 has AutoAttack's."""
    later = {"L2": ("fast", "L2", 0.5), "L1": ("fast", "L1", 3.0), "transfer": ("transfer", "Linf", 0.05)}
    for name, counts in (("baseline", (144, 180, 216, 108)), ("ours", (180, 144, 252, 126))):
        for seed in (0, 1):
            run = stage(name, seed, 0.5 + 0.1 * (name == "ours"))
            threats = later | {"aa": ("autoattack", "Linf", 0.05)} if seed == 0 else later
            for (file, (suite, norm, eps)), count in zip(threats.items(), counts, strict=False):
                attacks = [{"name": n, "robust_accuracy": 0.0, "settings": {}} for n in "ab"]
                evaluate_later(run, file, count + 36 * seed, suite=suite, norm=norm, eps=eps, attacks=attacks)
    return "sweep"


def test_each_protocol_is_a_column_with_its_best_and_its_gains(ra, reviewed, no_figures):
    shown = ra("report", reviewed).out
    table = paper_table(reviewed)
    assert {title: cells for title, *cells in zip(table.header, *table.rows, strict=True)} | {"MACs": 0} == {
        "Setting": ["baseline", "ours"],
        "Parameters": ["5.00k", "6.00k"],
        "MACs": 0,
        "Clean": ["100.00 ± 0.00", "100.00 ± 0.00 (+0.00)"],
        "fast Linf 0.05": ["50.00 ± 0.00", "60.00 ± 0.00 (+10.00)"],
        "fast L2 0.5": ["45.00 ± 7.07", "55.00 ± 7.07 (+10.00)"],
        "fast L1 3": ["55.00 ± 7.07", "45.00 ± 7.07 (−10.00)"],
        "Transfer Linf 0.05": ["65.00 ± 7.07", "75.00 ± 7.07 (+10.00)"],
        "AutoAttack Linf 0.05 (1 seed)": ["30.00", "35.00 (+5.00)"],
    }
    assert (
        "360 test images of scikit-learn's digits with 2 seeds, except where a heading says otherwise."
        in table.caption
    )
    assert table.caption in shown and table.latex() == Path("sweep/report/tables/paper.tex").read_text()
    lines = table.latex().splitlines()
    first, second = ("".join(line for line in lines if line.startswith(row)) for row in ("baseline", "ours"))
    assert lines.count(r"\toprule") == 2  # A page has no room for all nine columns.
    assert first.count("textbf") == 1 and r"\textbf{55.00}" in first and second.count("textbf") == 4
    assert "| **35.00** (+5.00) |" in table.markdown()
    ours = rows("paper")[1]
    assert [float(ours[f"fast L1 3 {part}"]) for part in ("mean", "gain", "seeds")] == pytest.approx(
        [45, -10, 2]
    )
    assert (ours["variant"], ours["Parameters"]) == ("ours", "6000")


def test_a_further_protocols_figures_are_named_by_its_attack(reviewed):
    assert "a transfer attack" in report_figures(reviewed)["differences-transfer-linf-0.05"].caption


def test_columns_and_rows_are_renamed_and_chosen(ra, reviewed, no_figures, unsaved_figures):
    names = "names={AutoAttack Linf 0.05: AA, ours: Ra}"
    ra("report", reviewed, names, "columns=[AA,fast L2 0.5]", "settings=[Ra,baseline]", "baseline=Ra")
    assert Path("sweep/report/tables/paper.md").read_text("utf-8").splitlines()[:4] == [
        "| Setting | AA (1 seed) | fast L2 0.5 |",
        "| --- | --: | --: |",
        "| Ra | **35.00** | **55.00** ± 7.07 |",
        "| baseline | 30.00 (−5.00) | 45.00 ± 7.07 (−10.00) |",
    ]
    ra("report", reviewed, "columns=[fast L2 0.4]", fails="Did you mean 'fast L2 0.5'")
    ra("report", reviewed, "names={Clean: MACs}", fails="would call 2 columns 'MACs'")


def test_other_images_are_another_column_and_the_most_images_lead(measure, no_figures):
    def results(robust):
        return [measure(samples=10), measure(robust)]

    settings = {"a": results(30), "b": results(40), "c": measure(5, eps=0.2)}
    table = paper_table(settings)
    assert table.header[2:] == ["PGD-20 Linf 0.01", "PGD-20 Linf 0.01 (2) (10 images)", "PGD-20 Linf 0.2"]
    assert "(2) differs from the first in the number of images (10 against 100)" in table.caption
    assert table.rows[1][2] == "40.00 (+10.00)" and table.rows[2][2:] == ["–", "–", "5.00"]
    assert compare(settings).protocol.endswith("100 given images")
    assert write_report([*results(30)]).sections[0].title.endswith("100 given images")


def test_results_of_the_same_weights_share_a_row_and_budgets_are_columns(measure):
    linf = measure(50, budgets=[0.9])
    doubt = {"warnings": ["No gradient."], "warning_codes": {"No gradient.": "vanishing_gradients"}}
    l2 = dataclasses.replace(linf, norm="L2", curve=[], **doubt)
    table = paper_table([linf, l2, measure(20)])
    assert table.header[2:] == ["PGD-20 Linf 0.01", "curve Linf 0.9", "PGD-20 L2 0.01"]
    assert [row[2:] for row in table.rows] == [["50.00", "0.00", "50.00†"], ["20.00 (−30.00)", "–", "–"]]
    assert "† There are signs" in table.caption and table.for_csv()[1][-1] == "PGD-20 L2 0.01"


def test_budgets_rise_and_latex_writes_norms_as_papers_do(measure):
    table = paper_table([measure(eps=0.02, budgets=[0.03, 0.01]), measure(norm="L2", samples=10)])
    assert table.header[2:5] == ["curve Linf 0.01", "PGD-20 Linf 0.02", "curve Linf 0.03"]
    latex = table.latex()
    assert r"\\$\ell_\infty$ 0.02" in latex and r"{\scriptsize (10 images)} \\" in latex
    assert "Linf" not in latex and "L2" not in latex


def test_a_tie_is_called_level(measure):
    comparison = compare({"a": [measure(10), measure(20)], "b": [measure(15), measure(15)], "c": measure(5)})
    assert "are level" in comparison.headline and "It is level with the " in str(comparison)


def test_one_set_of_weights_in_two_defences_is_never_mixed_in_a_row(measure):
    plain = measure(50)
    defended = dataclasses.replace(plain, robust=plain.clean)
    for name, result in (("a", plain), ("b", defended), ("c", dataclasses.replace(defended, norm="L2"))):
        result.save(f"saved/{name}.json")
    assert [(row[0], row[3]) for row in paper_table("saved").rows] == [
        ("a", "–"),
        ("b", "–"),
        ("c", "100.00"),
    ]


def test_transfer_from_two_sources_is_two_columns(measure):
    def attacked(seed):
        return measure(suite="transfer", source=linear_model(16, 2, seed), steps=1)

    table = paper_table({"a": [attacked(50), attacked(51)], "b": attacked(50)})
    assert table.header[2:] == ["Transfer Linf 0.01", "Transfer Linf 0.01 (2)"]
    for title, seed in zip(table.header[2:], (50, 51), strict=True):
        source = weights_hash(linear_model(16, 2, seed))[:8]
        assert f"For {title}, the attack was made on network {source}." in table.caption
    assert "sha256" not in table.caption and table.rows[1][3] == "–"


def test_nothing_to_tabulate_and_an_unknown_format(measure):
    Path("cut.json").write_text('{"format_version": 1, "suite": "pg')
    with pytest.raises(InputError, match="no finished run or evaluation"):
        paper_table("cut.json")
    with pytest.raises(InputError, match=r"Unknown table format 'docx'.*csv, md, tex"):
        paper_table(measure()).save("table.docx")


@pytest.mark.extended
@pytest.mark.skipif(
    not all(map(shutil.which, ("pdflatex", "pdftotext"))), reason="needs pdflatex and pdftotext"
)
def test_it_compiles_and_fits_the_page(reviewed):
    names = {"ours": "β=6 & 5% $x$", "fast L2 0.5": NAMES[4], "baseline": NAMES[0]}
    paper_table(reviewed, names=names).save("table.tex")
    document = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{table}\end{document}"
    )
    Path("paper.tex").write_text(document)
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "paper.tex"], text=True)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], text=True)
    assert "Overfull" not in log and all(part in text for part in ("β=6 & 5% $x$", "<script>", "AutoAttack"))


ACCURACIES = {("SAT", "wrn"): 0.4, ("TRADES", "wrn"): 0.6, ("SAT", "ra"): 0.5, ("TRADES", "ra"): 0.55}


@pytest.fixture(scope="module")
def sweep(stage, tmp_path_factory):
    """Networks under two methods, as in Table 2 of Robust Principles."""
    folder = tmp_path_factory.mktemp("methods")
    for (method, model), accuracy in ACCURACIES.items():
        stage(accuracy=accuracy, under=folder, method={"_target_": method}, model__name=model)
    return folder


def robust(table):
    """Each row's name and robust cell, with a star if that is bold."""
    return [(row[0], row[2] + ("*" if is_best(row[2]) else "")) for row in table.rows]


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


def test_each_group_follows_the_chosen_baseline(sweep):
    table = paper_table(sweep, baseline="ra, TRADES", names={"ra": "Ours"})
    assert [cell for _, cell in robust(table)] == ["40.00 (−10.00)", "50.00*", "60.00 (+5.00)*", "55.00"]
    assert "the gain over Ours with the same method" in table.caption


def test_a_group_without_the_baselines_network_starts_from_its_first_row(sweep):
    table = paper_table(sweep, settings=["SAT", "ra, TRADES"], within="method")
    assert robust(table)[1:] == [("ra, SAT", "50.00 (+10.00)*"), ("ra, TRADES", "55.00")]
    assert "the gain over the row without brackets" in table.caption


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


@pytest.mark.parametrize("settings", [["wrn"], ["wrn, SAT", "ra, TRADES"]])
def test_there_are_no_groups_by_default_if_one_would_have_a_single_row(sweep, settings):
    assert not paper_table(sweep, settings=settings).group_starts


@pytest.mark.parametrize(
    ("typed", "gains"),
    [("method", [10, -5]), ("[model]", [20, 5]), ("[]", [20, 10, 15]), ("[model,method]", [])],
)
def test_the_command(ra, sweep, no_figures, typed, gains):
    shown = ra("report", sweep, f"within={typed}", "output_dir=out").out
    found = [float(gain) for row in rows("paper", "out") if (gain := row["fast Linf 0.05 gain"])]
    assert found == pytest.approx(gains)
    assert ("The table for a paper" in shown) == (typed != "[]")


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
