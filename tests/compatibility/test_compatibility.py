import json
import runpy
import shutil
from pathlib import Path

import pytest
import timm
import torch

from ra_blocks import BasicBlock, NetworkSpec, Result, TimmClassifier, load_model
from ra_blocks.records import keys
from ra_blocks.records.reading import read_config
from ra_blocks.report import write_report
from ra_blocks.search import open_table

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/expected.json"))
interface, record = (runpy.run_path(str(HERE / name)) for name in ("interface.py", "record.py"))


@pytest.mark.slow
def test_the_public_interface_is_kept_and_listed():
    before, now = json.loads(interface["RECORDED"].read_text()), interface["current"]()
    registered = ("activation=", "suite=")  # Other tests add some.
    now["words"] = [w for w in now["words"] if w in before["words"] or not w.startswith(registered)]
    for path in HERE.rglob("interface.json"):
        kept = json.loads(path.read_text())
        assert set(kept["words"]) - set(now["words"]) == set(), path
        assert kept["python"].keys() - now["python"].keys() == set(), path
        for name, arguments in kept["python"].items():
            assert interface["breaks"](arguments or [], now["python"][name] or []) == [], (path, name)
    advice = "Run `python tests/compatibility/interface.py` to list what is new."
    assert interface["merged"](before, now) == before, advice


def test_what_counts_as_a_break():
    a, b, c = "positional_or_keyword a", "positional_or_keyword b=1", "keyword_only c=2"
    assert not interface["breaks"]([a], [a, b, c])
    for changed in ([a], [b, a], [a, b.replace("1", "2")], [a, b, "keyword_only d"]):
        assert interface["breaks"]([a, b], changed)


def test_a_required_argument_may_gain_a_default_and_not_lose_one():
    assert not interface["breaks"](["positional_or_keyword a"], ["positional_or_keyword a=None"])
    assert interface["breaks"](["positional_or_keyword a=None"], ["positional_or_keyword a"])


def test_options_may_become_the_keywords_that_they_took():
    a, options, b, c = "keyword_only a=1", "var_keyword options", "keyword_only b=2", "keyword_only c=3"
    assert not interface["breaks"]([a, options, b, c], [b, a, c])
    for changed in ([a, b], [a, b, c.replace("3", "4")]):
        assert interface["breaks"]([a, options, b, c], changed)
    assert interface["breaks"]([a, options], [a, b])  # Nothing says which keywords these were.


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


@pytest.mark.slow
def test_runs_and_searches_go_on_and_are_reported(ra, expected):
    assert "finished already" in ra("train", *expected["run"]).out
    Path("run/result.json").unlink()
    assert "Going on from" in ra("train", *expected["run"]).out
    assert "Going on after 2 trial(s)" in ra("search", *expected["search"], "queries=3").out
    assert len(open_table("search")) == 3
    report = write_report(["run", "table-search"], "report")
    assert not report.problems and any(p.name == "attacked" for s in report.sections for p in s.pictures)


@pytest.mark.slow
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
    monkeypatch.setattr(keys, "ADDED_KEYS", {"method.new": 3, "eps": 9})
    config = read_config(Path("run/config.yaml"))
    assert (config["method"]["new"], config["eps"]) == (3, 0.05)
