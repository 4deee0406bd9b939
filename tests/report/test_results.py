"""What `write_report` takes, and what it finds in a folder."""

import copy
import dataclasses
import json
import pickle
import shutil
import sys
from pathlib import Path

from processes import run_process
from support import ROOT

from ra_blocks import Result, write_report

RELEASED = ROOT / "tests/compatibility/0.1"


def cells(report, column):
    table = report.sections[0].tables[0]
    return [row[table.header.index(column)] for row in table.rows]


def test_results_and_paths_mix(measure, no_figures):
    first, saved, last = map(measure, (10, 20, 30))
    saved.save("saved.json")
    report = write_report([first, "saved.json", last, saved, last])
    assert cells(report, "setting") == ["result 1", "saved", "result 3"]
    assert cells(report, "pgd-20 %") == ["10.00", "20.00", "30.00"]
    assert report.page == Path("runs/report/index.html") and "a Result in memory" in report.page.read_text()
    assert cells(write_report(last), "pgd-20 %") == ["30.00"]


def test_a_mapping_pools_seeds_and_gets_figures(measure):
    report = write_report({"a": [measure(10), measure(20)], "b": [measure(50), measure(70)]}, baseline="b")
    assert cells(report, "pgd-20 %") == ["15.00 ± 7.07", "60.00 ± 14.14"]
    assert report.sections[0].tables[1].rows[0][:2] == ["a", "−45.00"]
    assert Path("runs/report/figures/differences.png").is_file()
    assert pickle.loads(pickle.dumps(report))._repr_html_() == report._repr_html_()


def test_a_runs_result_gives_the_row_of_its_folder(no_figures):
    result = Result.load(RELEASED / "run/result.json")
    result.save("kept/mine.json")
    result.context["data"]["classes"] = tuple(range(10))
    before = copy.deepcopy(result.context)
    (expected,) = write_report(RELEASED / "run", "out").sections[0].tables[0].rows
    assert expected.count("–") == 1  # Release 0.1 did not time training apart from validation.
    for given in (result, "kept", {"a": result}, {"a": "kept/mine.json"}, [RELEASED / "run", result, "kept"]):
        (row,) = write_report(given, "out").sections[0].tables[0].rows
        assert row[1:] == expected[1:]
    assert result.context == before


def test_a_context_that_only_looks_like_a_runs(measure, no_figures):
    context = {"training": "long", "model": {"params": 34, "name": object()}}
    assert cells(write_report(dataclasses.replace(measure(), context=context)), "parameters") == ["34"]


def test_saved_results_are_found_once_among_other_json(measure, no_figures):
    for name in ("top", "relu/seed0", "silu/seed0", "evaluations/old", ".hidden/secret"):
        measure(progress_dir=f"work/progress/{name}").save(f"work/{name}.json")
    shutil.copy("work/top.json", "work/relu/backup.json")
    Path("work/relu/loop").symlink_to(Path("work").absolute())
    Path("work/folder.json").mkdir()
    for folder in ("work", "work/evaluations"):
        shutil.copy(RELEASED / "spec.json", folder)
        shutil.copy(RELEASED / "export/config.json", folder)
        Path(folder, "result.json").write_text('{"suite": "mine", "clean_accuracy": 0.5, "images": 10}')
        Path(folder, "list.json").write_text(json.dumps([measure().to_dict()]))
    Path("work/comments.json").write_text("// This is not JSON.")
    report = write_report(["work", "work/relu", "work/top.json"], "out")
    assert cells(report, "setting") == ["old", "top", "relu/seed0", "silu/seed0"] and not report.problems


def test_a_saved_result_that_was_cut_short_is_listed(measure, no_figures):
    measure().save(cut := Path("work/deep/cut.json"))
    cut.write_text(cut.read_text()[:300])
    Path("work/evaluations").mkdir()
    (empty := Path("work/evaluations/empty.json")).touch()
    assert [problem[:2] for problem in write_report("work").problems] == [
        (empty, "damaged"),
        (cut, "damaged"),
    ]


def test_a_result_within_a_run_is_found(measure, no_figures):
    shutil.copytree(RELEASED / "run", "run")
    measure().save("run/mine/other.json")
    report = write_report("run")
    assert report.sections[0].tables[0].rows[0][0] == "mine/other" and len(report.sections) == 3


def test_importing_ra_blocks_loads_nothing_that_only_reports_need(tmp_path, cold):
    script = "import sys, timm; old = set(sys.modules); import ra_blocks; print(*set(sys.modules) - old)"
    loaded = set(run_process(sys.executable, "-c", script, cwd=tmp_path).stdout.split())
    assert "ra_blocks.report" in loaded
    assert not loaded & {"ra_blocks.search", "scipy", "sklearn", "matplotlib", "pydantic", "jinja2", "pandas"}
