"""A damaged record is left out, a whole one opens whatever the user added, and a bug is raised."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, TINY

from ra_blocks import InputError, Result, cost
from ra_blocks.report import figures, images, sections, write_report

EVALUATION = "run/evaluations/pgd-Linf-0.4-8940c54e"


@pytest.fixture(autouse=True)
def _released_records(unsaved_figures):
    shutil.copytree(ROOT / "tests/compatibility/0.1", ".", dirs_exist_ok=True)


def edit(name, change):
    change(content := json.loads(Path(name).read_text()))
    Path(name).write_text(json.dumps(content))


def save_changed(**changes):
    dataclasses.replace(Result.load(f"{EVALUATION}.json"), **changes).save("mine.json")
    return "mine.json"


@pytest.mark.parametrize(
    ("module", "function", "folder"),
    [
        (sections, "results_table", "run"),
        (sections, "headline", "run"),
        (figures, "heat_map", "run"),
        (images, "_broken_images", f"{EVALUATION}.json"),
        (sections, "trials_table", "search"),
        (sections, "table_of_runs", "search"),
        (sections, "search_curves", "table-search"),
        (sections, "analysis_figures", "table-search"),
    ],
)
@pytest.mark.parametrize("kind", [AttributeError, KeyError, TypeError, ValueError])
def test_a_bug_in_report_code_is_raised(module, function, folder, kind, monkeypatch):
    def typo(*_, **__):
        raise kind("a typo")

    monkeypatch.setattr(module, function, typo)
    with pytest.raises(kind, match="a typo") as caught:
        write_report(folder, "report")
    assert not isinstance(caught.value, InputError) and caught.traceback[-1].name == "typo"


def test_a_users_suite_decides_the_form_of_its_metrics(no_figures):
    report = write_report(save_changed(suite="mine", metrics={"mine": [0.25, "high"]}), "report")
    assert not report.problems and report.sections[0].protocol["suite"] == "mine"


@pytest.mark.parametrize(
    ("context", "params"),
    [
        ({}, "–"),
        ({"model": "ResNet-18", "data": "CIFAR-10", "training": [1, 2], "command": ["a"], "note": None}, "–"),
        ({"model": {"params": 1.1e7, "name": 18}, "data": {"classes": list(range(10))}}, "11,000,000"),
        ({"model": {"params": "many", "spec": {"block": "not registered"}}}, "–"),
        ({"model": {"spec": TINY.to_dict()}}, f"{cost(TINY).params:,}"),
    ],
)
def test_a_context_of_the_users_own(context, params):
    """The run is reported too, since a result with its weights is compared with its network."""
    report = write_report([save_changed(suite="Unregistered", context=context), "run"], "report")
    (table,) = (s.tables[0] for s in report.sections if s.protocol["suite"] == "Unregistered")
    assert not report.problems
    assert table.rows[0][0] == "mine" and table.rows[0][table.header.index("parameters")] == params


def test_extra_keys_and_numbered_classes():
    def change(result):
        for part in (result, result["protocol"], result["attacks"][0], *result["context"].values()):
            if isinstance(part, dict):
                part["mine"] = [1]
        result["context"]["data"]["classes"] = list(range(10))

    edit("run/result.json", change), edit(f"{EVALUATION}.json", change)
    report = write_report("run")
    assert not report.problems and len(report.sections) == 2


def test_an_older_log_with_two_versions_of_fast_ranks_the_newer_alone(no_figures):
    edit("search/trials/001/result.json", lambda result: result["attacks"][0]["settings"].update(protocol=2))
    section = write_report("search").sections[0]
    assert section.headline.startswith("Trial 1 did best")  # The weaker attack left more of trial 2.
    assert [row[1] for row in section.tables[0].rows] == ["finished", "outdated"]


def test_names_that_cannot_be_printed_become_spaces():
    edit("search/search.json", lambda log: log["settings"].update(objective="val\ud800"))
    edit("table-search/search.json", lambda log: log["runs"][0].update(algorithm="my\ud800own"))
    assert not write_report(["search", "table-search"], "report").problems
    assert "val  %" in Path("report/tables/trials.csv").read_text("utf-8")
    assert "my own mean" in Path("report/tables/benchmark.csv").read_text("utf-8")
