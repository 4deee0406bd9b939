import json
import runpy
import shutil
from pathlib import Path

import pytest
import timm
import torch
from support import ROOT

from ra_blocks import NetworkSpec, Result, load_model
from ra_blocks.core import migrations
from ra_blocks.records.reading import read_config
from ra_blocks.report import write_report
from ra_blocks.search import open_table

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/expected.json"))
record = runpy.run_path(str(HERE / "record.py"))


def test_every_name_of_the_released_api_is_public():
    released = json.loads((HERE / "0.2/interface.json").read_text())["python"]
    public = runpy.run_path(str(ROOT / "docs/hooks.py"))["public_objects"]()
    assert {name.partition(":")[0] for name in released} - public.keys() == set()


@pytest.fixture(params=RELEASES)
def expected(request):
    shutil.copytree(HERE / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_weights_results_and_specs_open(expected):
    for model in (
        load_model("run"),
        load_model("export"),
        timm.create_model("local-dir:export", pretrained=True),
    ):
        torch.testing.assert_close(model.eval()(record["probe"]()), torch.tensor(expected["logits"]))
    assert Result.load("run/result.json").robust.tolist() == expected["robust"]
    for path, content in [
        *((p, Result.load(p).to_dict()) for p in Path("run").rglob("*.json")),
        ("spec.json", NetworkSpec.load("spec.json").to_dict()),
    ]:
        written = json.loads(Path(path).read_text())
        assert all(
            content[key] == written[key] for key in written if not key.endswith(("version", "interval"))
        )


def test_runs_and_searches_go_on_and_are_reported(ra, expected):
    assert "finished already" in ra("train", *expected["run"]).out
    Path("run/result.json").unlink()
    assert "Going on from" in ra("train", *expected["run"]).out
    assert "Going on after 2 trial(s)" in ra("search", *expected["search"], "queries=3").out
    assert len(open_table("search")) == 3
    report = write_report(["run", "table-search"], "report")
    assert not report.problems and any(p.name == "attacked" for s in report.sections for p in s.pictures)


@pytest.mark.parametrize("expected", RELEASES[1:], indirect=True)  # The first has no retrofit.
def test_a_sweep_of_retrofitted_networks_opens_and_goes_on(ra, expected):
    logits = load_model("sweep/seed=0")(record["probe"]())
    torch.testing.assert_close(logits, torch.tensor(expected["sweep_logits"]))
    Path("sweep/seed=0/result.json").unlink()
    said = ra("train", *expected["sweep"]).out
    assert "Going on from" in said and "finished already" in said


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("spec.json", "design spec=spec.json"),
        ("run/config.yaml", "eval checkpoint=run"),
        ("run/result.json", "search table=run"),
        ("export/config.json", "export checkpoint=export"),
        ("table-search/search.json", "search table=search output_dir=table-search"),
    ],
)
def test_a_newer_format_is_refused_by_name(ra, expected, name, command):
    text = Path(name).read_text()
    Path(name).write_text(
        text.replace('format_version": 1', 'format_version": 99').replace(
            "format_version: 1", "format_version: 99"
        )
    )
    ra(*command.split(), fails=f"{name} has format version 99")


def test_a_key_that_is_newer_than_a_run_gets_its_listed_value(expected, monkeypatch):
    monkeypatch.setattr(migrations, "ADDED_KEYS", {"method.new": 3, "eps": 9})
    config = read_config(Path("run/config.yaml"))
    assert (config["method"]["new"], config["eps"]) == (3, 0.05)
