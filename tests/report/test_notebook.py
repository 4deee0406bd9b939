"""What a notebook shows of a result, a comparison and a report."""

import dataclasses
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from support import ROOT

from ra_blocks import compare, write_report

NAME = '<img src=x onerror="alert(1)"> & $x$'


def shown(value):
    page = BeautifulSoup(value._repr_html_(), "html.parser")
    assert not page.find("img") and "mathjax_ignore" in page.div["class"]
    tables = [[[cell.text for cell in row] for row in table("tr")] for table in page("table")]
    return page, tables


def test_a_result(measure):
    """Wilson's interval for 50 of 100 is 0.5 ± 0.0962, and for 100 of 100 it starts at 100 / 103.84."""
    result = measure(50, budgets=[0.9])
    page, (rows,) = shown(dataclasses.replace(result, warnings=[NAME], context={"split": NAME}))
    assert rows[:3] == [
        [f"100 {NAME} images, Linf eps 0.01", "accuracy", "95% interval"],
        ["clean", "100.00%", "96.3% – 100.0%"],
        ["robust (pgd-20)", "50.00%", "40.4% – 59.6%"],
    ]
    assert rows[-1] == ["at eps 0.9 (curve)", "0.00%", "0.0% – 3.7%"]
    assert page.caption.text.startswith("Suite pgd (pgd-20) at Linf eps 0.01, with seed 0, on 100 of 100")
    assert page.p.text == f"Warning: {NAME}"


def test_a_suites_own_summary_and_details(measure):
    _, (summary, details) = shown(measure(suite="nares", samples=4))
    assert summary[0][0] == "4 images, Linf eps 0.01" and summary[2][0] == "fgsm alone"
    assert [row[0] for row in details] == ["attack", "fgsm", "pgd-20", "pgd-cw-40"]


@pytest.mark.parametrize("function", [compare, write_report])
def test_a_comparison_and_a_report(measure, no_figures, function):
    Path("cut.json").touch()
    settings = {NAME: [measure(10), measure(20)], "b": [measure(70), "cut.json"], "c": measure(30, eps=0.2)}
    page, (results, differences, other, *paper) = shown(function(settings))
    assert [row[0] for table in paper for row in table[1:]] == list(settings) * (function is write_report)
    assert results == [
        ["setting", "pgd-20 %", "clean %", "worst class %", "seeds"],
        [NAME, "15.00 ± 7.07", "100.00 ± 0.00", "15.00 ± 7.07", "2"],
        ["b", "70.00", "100.00", "70.00", "1"],
    ]
    assert differences[1][:2] == ["b", "+55.00"] and other[1][:2] == ["c", "30.00"]
    assert page.p.text == "“b” did best, but training noise is unknown."
    assert "Left out, damaged: cut.json" in page.text and "because of eps (0.2 against 0.01)" in page.text


def test_a_report_of_a_search(no_figures, unsaved_figures):
    report = write_report(ROOT / "tests/compatibility/0.1/search", "out")
    page, (trials, *_) = shown(report)
    assert len(trials) == 3 and "out/index.html" in page.text and len(repr(report)) < 200
