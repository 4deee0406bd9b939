"""A damaged record is left out, a whole one opens whatever the user added, and a bug is raised."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, TINY

from ra_blocks import InputError, Result, Suite, cost
from ra_blocks.evaluation.suites import SUITES
from ra_blocks.report import (
    answer,
    image_figures,
    search_figures,
    sections,
    study_figures,
    study_tables,
    write_report,
)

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


@pytest.mark.parametrize("kind", [AttributeError, KeyError, TypeError, ValueError])
@pytest.mark.parametrize(
    ("module", "function", "folder"),
    [
        (study_tables, "results_table", "run"),
        (answer, "headline", "run"),
        (study_figures, "differences", "run"),
        (image_figures, "_broken_images", f"{EVALUATION}.json"),
        (sections, "trials_table", "search"),
        (sections, "table_of_runs", "search"),
        (search_figures, "search_curves", "table-search"),
        (sections, "analysis_figures", "table-search"),
    ],
)
def test_a_bug_in_report_code_is_raised(module, function, folder, kind, monkeypatch):
    def typo(*_):
        raise kind("a typo")

    monkeypatch.setattr(module, function, typo)
    with pytest.raises(kind, match="a typo") as caught:
        write_report(folder, "report")
    assert not isinstance(caught.value, InputError) and caught.traceback[-1].name == "typo"


def test_a_bug_in_a_users_suite_is_raised(monkeypatch):
    class Mine(Suite):
        @classmethod
        def beside(cls, result):
            return {"other": result.metrics["a typo"]}

    monkeypatch.setitem(SUITES, "mine", Mine)
    with pytest.raises(KeyError, match="a typo"):
        write_report(save_changed(suite="mine"), "report")


def test_a_users_suite_decides_the_form_of_its_metrics(monkeypatch):
    class Mine(Suite):
        metrics_layout = dict[str, float]

        @classmethod
        def beside(cls, result):
            return {"pgd-20": result.metrics["pgd-20"]}

    monkeypatch.setitem(SUITES, "mine", Mine)
    report = write_report(save_changed(suite="mine", metrics={"pgd-20": 0.25}), "report")
    assert not report.problems and "25.00" in report.sections[0].tables[0].rows[0]


@pytest.mark.slow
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


@pytest.mark.slow
def test_extra_keys_and_numbered_classes():
    def change(result):
        for part in (result, result["protocol"], result["attacks"][0], *result["context"].values()):
            if isinstance(part, dict):
                part["mine"] = [1]
        result["context"]["data"]["classes"] = list(range(10))

    edit("run/result.json", change), edit(f"{EVALUATION}.json", change)
    report = write_report("run")
    assert not report.problems and len(report.sections) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("run/result.json", lambda r: r["context"]["model"].pop("macs"), "lacks context.model.macs"),
        ("run/result.json", lambda r: r["metrics"].update({"pgd-20": 3}), "metrics.pgd-20 is 3"),
        ("run/result.json", lambda r: r.update(suite="corruptions"), "lacks metrics.mean_15"),
        ("run/result.json", lambda r: r.update(suite="nares", metrics={"fgsm": 1}), "metrics.fgsm is 1"),
        (f"{EVALUATION}.json", lambda r: r["curve"][0].update(robust_accuracy=2), "curve.0.robust_accuracy"),
        (f"{EVALUATION}.json", lambda r: r["context"].update(split=[]), "context.split is []"),
        (f"{EVALUATION}.json", lambda r: r["images"].update(labels=[None] * 20), "is not a whole result"),
        (
            "search/search.json",
            lambda r: r["trials"][1].update(value=None),
            "trials.1 is finished and has no",
        ),
        (f"{EVALUATION}.json", lambda r: r["images"].update(labels=[0.5] * 20), "images.labels does not"),
        ("table-search/search.json", lambda r: r["optima"].pop("val_fast"), "optima lacks the objective"),
        ("table-search/search.json", lambda r: r["runs"][0]["metrics"].clear(), "runs.0.metrics lacks"),
        ("table-search/search.json", lambda r: r["runs"][1].update(queries=1), "runs.1.improvements"),
        ("table-search/analyses.json", lambda r: r["points"]["macs"].pop(), "points.macs does not have"),
        ("table-search/analyses.json", lambda r: r["boxes"].pop("macs"), "lacks boxes.macs"),
        ("table-search/analyses.json", lambda r: r["spearman"]["accuracies"]["matrix"].pop(), "a row and a"),
    ],
)
def test_a_damaged_record_is_named_with_its_fault_and_the_rest_is_reported(name, change, reason):
    edit(name, change)
    report = write_report(Path(name).parts[0], "report")
    ((path, state, message),) = report.problems
    assert (path, state) == (Path(name), "damaged") and name in message and reason in message
    assert report.sections


def test_damaged_adversarial_images_cost_only_their_figure():
    file = Path(f"{EVALUATION}-adversarial/00000.pt")
    saved = torch.load(file)
    torch.save(saved | {"labels": saved["labels"][:3]}, file)
    report = write_report(f"{EVALUATION}.json", "report")
    assert [problem.path for problem in report.problems] == [file]
    assert [picture.name for picture in report.sections[0].pictures] == ["budgets", "classes"]


@pytest.mark.slow
def test_names_that_cannot_be_printed_become_spaces():
    edit("search/search.json", lambda log: log["settings"].update(objective="val\ud800"))
    edit("table-search/search.json", lambda log: log["runs"][0].update(algorithm="my\ud800own"))
    assert not write_report(["search", "table-search"], "report").problems
    assert "val  %" in Path("report/tables/trials.csv").read_text("utf-8")
    assert "my own mean" in Path("report/tables/benchmark.csv").read_text("utf-8")
