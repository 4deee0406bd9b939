import json
from pathlib import Path

import pytest
from support import ROOT

from ra_blocks import InputError, NetworkSpec, cost
from ra_blocks.search import RandomSearch, open_table, search_table

CLEAN = """block,depth,val_pgd20,val_loss
basic,1,50.5,1.5
basic,2,52,1.25
fused,1,48.25,1.125
fused,2,,2
"""


def opened(text, encoding="utf-8", **options):
    Path("t.csv").write_bytes(text.encode(encoding))
    return open_table("t.csv", **options)


def content(table):
    return table.vectors, {name: str(values.tolist()) for name, values in table.columns.items()}


def test_choices_are_told_from_scores_and_a_loss_is_minimised():
    table = opened(CLEAN)
    assert table.space.choices == {"block": ("basic", "fused"), "depth": (1, 2)}
    assert table.query(["basic", 2], "val_pgd20") == 0.52 and not table.has(["fused", 2], "val_pgd20")
    assert search_table(table, RandomSearch(table.space), "val_loss") == ("fused", 1)
    with pytest.raises(InputError, match="does not say how to build"):
        table.space.spec(["basic", 1])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        ("My results,,,\n\n" + CLEAN.replace(",,", ",NaN,").replace(",", ", ") + ",,,\n", "utf-8"),
        ("".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())), "utf-8"),
        ("".join(f"{f'net{n}' if n else 'name'},{x}\n" for n, x in enumerate(CLEAN.splitlines())), "utf-8"),
        (CLEAN.replace("basic,2", "BASIC,2").replace("fused,1", "\uff46used,1"), "utf-8"),
        (CLEAN.replace("loss\n", "loss\n,-,%,nats\n") + "Total,6,150.75,5.875\n", "utf-8"),
        (CLEAN.replace("\n", ",checked\n").replace("checked", "Remarks", 1), "utf-8"),
    ],
)
def test_a_file_as_people_save_it(text, encoding):
    assert content(opened(text, encoding)) == content(opened(CLEAN))


@pytest.mark.parametrize("row", ['a,"78,106",0.5', "a;78.106;0,5", "a;78\u00a0106;0,5", "a;78106;0.5"])
def test_thousands_are_told_from_decimals(row):
    table = opened("op,params,score\n".replace(",", row[1]) + row)
    assert (table.query(["a"], "params"), table.query(["a"], "score")) == (78106, 0.5)


def test_a_column_of_lists_holds_an_entry_for_each_place():
    table = opened('net,pgd@8,pgd@255\n"(4, 0)",3.5,0\n"(4, 1)",7.5,0\n"(2, 1)",1,0\n"(2, 0)",2,0\n')
    assert table.space.choices == {"net1": (2, 4), "net2": (0, 1)}
    assert list(table.columns) == ["pgd@8", "pgd@255"] and table.query([4, 1], "pgd@8") == 7.5
    with pytest.raises(InputError, match=r"Set objective=.*pgd@8, pgd@255"):
        search_table(table, RandomSearch(table.space))


def test_seeds_are_averaged_and_the_design_can_be_named():
    assert opened("block,seed,score\na,0,1\na,1,2\nb,0,5\n").query(["a"], "score") == 1.5
    assert opened("width,score\n8,1\n16,3\n24,2\n", choices=["width"]).vectors == [(8,), (16,), (24,)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a line of column names"),
        ("a,a\nx,1\n", "Two columns"),
        ("a,score\nx,1\ny\n", "Line 3"),
        ("a,score\nx,1\nx,2\ny,3\n", "2 rows have the values"),
        ("a,val_pgd20\nx,1\ny,failed\nz,3\n", "'failed' among its numbers"),
        ("width,score\n8,1\n16,3\n", "no column of choices"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        opened(text)


def test_the_command_searches_and_reports_a_file_without_costs(unsaved_figures, ra):
    Path("t.csv").write_text("op,error rate,test_acc\nconv,3,90\nskip,1,80\n=pool,2,70\n")
    ra("search", "table=t.csv", "objective=test_acc", fails="is a test metric")
    assert "['skip']" in ra("search", "table=t.csv", "output_dir=s").out
    assert json.loads(Path("s/search.json").read_text())["optima"]["error rate"] == 1
    ra("report", "s")
    assert [path.stem for path in Path("s/report/figures").glob("*.png")] == ["search"]


def test_the_packages_table_names_the_networks_that_it_measured(ra):
    table = open_table("sprint")
    assert len(table) >= 200
    assert f"`table=sprint` has {len(table)} networks" in (ROOT / "docs/benchmarks.md").read_text()
    for vector in table.vectors:
        size = cost(table.space.spec(vector))
        assert (size.params, size.macs) == (table.query(vector, "params"), table.query(vector, "macs"))
    ra("search", "table=sprint", "algorithm=random", "output_dir=s")
    assert NetworkSpec.load("s/best.json") == table.space.spec(
        table.vectors[table.columns["val_fast"].argmax()]
    )
    assert json.loads(Path("s/analyses.json").read_text())["networks"] == len(table)


def test_names_and_cells_keep_their_meaning():
    table = opened(
        "op\tcell\trandomSeed\tparams\tvalMSE\nnone\t1_2\t0\t12,500\t1.5\nnone\t1_2\t1\t12,500\t2.5\nconv\t1_2\t0\t950\t1\n"
    )
    assert table.vectors == [("none", "1_2"), ("conv", "1_2")] and table.query(1, "params") == 12_500
    assert table.scores("valMSE") == {("none", "1_2"): -2, ("conv", "1_2"): -1}
    assert opened("ops,TestAcc\nconv;skip,1\nskip;conv,2\n").vectors == [("conv", "skip"), ("skip", "conv")]
    with pytest.raises(InputError, match="is a test metric"):
        open_table("t.csv").scores("TestAcc")
