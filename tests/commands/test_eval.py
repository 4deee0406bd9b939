import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import support
import torch

from lightning_modules.jobs.evaluate import plan_evaluations
from lightning_modules.jobs.overrides import Command
from ra_blocks import Result, load_model
from ra_blocks.core.folders import SweepFolder
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.records.reading import find_records
from ra_blocks.search.sources import table_of_runs


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_a_moved_run_folder_is_all_that_it_needs(ra, run):
    original = (run / "result.json").read_bytes()
    ra("eval", "checkpoint=run")
    (record,) = (run / "evaluations").iterdir()
    assert torch.equal(Result.load(record).robust, Result.load(run / "result.json").robust)
    assert "measured already" in ra("eval", "checkpoint=run").out
    ra("eval", "checkpoint=run/checkpoints/last.ckpt", "suite=pgd", "steps=2", "eps=8/255", "samples=20")
    assert len(list(run.glob("evaluations/pgd-Linf-8over255-*.json"))) == 1
    ra("eval", "checkpoint=run", "suite=pgd", "samples=5", "output_dir=out")
    ra("eval", "checkpoint=run", "output_dir=out", fails="holds another measurement")
    assert (run / "result.json").read_bytes() == original


def test_budgets_images_and_foreign_attacks(ra, run, tmp_path):
    options = [
        "suite=torchattacks",
        "attack=MIFGSM",
        "attack_args={steps:2}",
        "budgets=[2/255,0.2]",
        "samples=30",
    ]
    shown = ra("eval", "checkpoint=run", *options, "save_adversarial=true", "output_dir=out").out
    assert "at eps 2/255" in shown and "torchattacks.MIFGSM" in shown
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "result-adversarial",
        "result.json",
        "result.png",
    ]


def test_nares_and_corruptions_tables(unsaved_figures, ra, run, tmp_path, digits):
    assert "Lipschitz" in ra("eval", "checkpoint=run", "suite=nares", "samples=2").out
    np.save(tmp_path / "labels.npy", digits.test.labels.repeat(5))
    for name in ALL_TYPES:
        np.save(tmp_path / f"{name}.npy", digits.test.take(torch.arange(360).repeat(5)).permute(0, 2, 3, 1))
    shown = ra(
        "eval", "checkpoint=run", "suite=corruptions", "corruptions.root=.", "samples=20", "output_dir=out"
    ).out
    result = Result.load("out/result.json")
    assert "mean of 15 types" in shown and result.metrics["mean_19"] == pytest.approx(result.clean_accuracy)

    corrupted = ["suite=corruptions", "corruptions.root=."]
    other = shutil.copytree(run, tmp_path / "other")
    ra("eval", "checkpoint=run", *corrupted, "samples=20")
    assert "mean of 19 types" in ra("report", "run").out
    ra("export", "checkpoint=run")
    assert (
        f"19 types of corruption: {result.clean_accuracy:.2%}"
        in (tmp_path / "exports/run/README.md").read_text()
    )
    ra("eval", "checkpoint=other", *corrupted, "samples=10")
    with pytest.raises(ValueError, match="differ in their evaluation"):
        table_of_runs(find_records([run, other]).runs, "both")


def test_a_model_from_a_python_file(ra, trained, tmp_path, digit_batch):
    (tmp_path / "mine.py").write_text(
        "from support import smooth_mlp\ndef build(): return smooth_mlp(seed=5)"
    )
    torch.save(trained.state_dict(), "w.pt")
    ra(
        "eval",
        "model=python",
        "model.file=mine.py",
        "checkpoint=w.pt",
        "data=digits",
        "eps=0.1",
        "output_dir=out",
    )
    assert torch.equal(
        Result.load("out/result.json").clean, trained(digit_batch[0]).argmax(1) == digit_batch[1]
    )


def test_numbered_folders_and_edited_code(ra, tmp_path):
    support.class_folders(tmp_path / "data", ["test"], [str(number) for number in range(12)], count=1)
    command = ["eval", "model=python", "model.file=mine.py", "data=folder", "data.root=data", "eps=0"]
    for layer in ("ReLU", "Tanh"):
        code = (
            f"from torch.nn import *\nbuild = lambda: Sequential({layer}(), Flatten(), AdaptiveAvgPool1d(12))"
        )
        (tmp_path / "mine.py").write_text(code)
        assert "measured already" not in ra(*command).out
    for record in tmp_path.glob("runs/evaluations/*.json"):
        assert Result.load(record).labels.tolist() == [0, 1, 10, 11, *range(2, 10)]


def test_a_folder_with_fewer_classes_keeps_the_models_numbers(ra, run, tmp_path):
    support.class_folders(tmp_path / "some", ["test"], ["3", "7"], size=(20, 20))
    ra("eval", "checkpoint=run", "data=folder", "data.root=some", "output_dir=out")
    assert Result.load("out/result.json").labels.unique().tolist() == [3, 7]
    support.class_folders(tmp_path / "pets", ["test"])
    ra("eval", "checkpoint=run", "data=folder", "data.root=pets", fails="do not say which is which")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name what to evaluate"),
        ("checkpoint=gone eps=8 suite=x", "gone does not exist"),
        ("checkpoint=run suite=autoatack", "Did you mean 'autoattack'?"),
        ("checkpoint=run eps=8", "8/255"),
        ("checkpoint=run data.batch_size=8", "Set batch_size"),
        ("checkpoint=run norm=L2", "set eps too"),
        ("checkpoint=run steps=5", "no option 'steps'"),
        ("checkpoint=run samples=999", "from 1 to 360"),
        ("checkpoint=run suite=corruptions corruptions.root=x", "labels.npy is missing"),
        ("checkpoint=run sample=3", "Did you mean 'samples'?"),
    ],
)
def test_bad_input(ra, run, arguments, message):
    ra("eval", *arguments.split(), fails=message)
    assert list(run.glob("evaluations/*")) == []


def test_a_runs_config_is_never_interpolated(ra, run, monkeypatch):
    monkeypatch.setenv("SIDE", "8")
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("  size: 8", "  size: ${oc.env:SIDE}")
    )
    ra("eval", "checkpoint=run", fails="${oc.env:SIDE}")


def test_export_and_design(ra, run, tmp_path):
    ra("export", "checkpoint=run")
    assert load_model("exports/run").spec == load_model(run).spec
    ra("eval", "checkpoint=exports/run", "data=digits", fails="set the budget")

    shown = ra("design", "model=ra_resnet50").out
    assert all(figure in shown for figure in ("26,143,228", "25,557,032", "6,174,026,824", "8.99", "32.00"))
    ra("design", "robustify=resnet50", "roadmap=true", "output=steps/r.json")
    assert len(list(tmp_path.glob("steps/r-*.json"))) == 6
    ra("design", "params=5M", "model.num_classes=100", "output=steps/r.json", fails="holds another spec")
    ra("design", "params=1K", fails="nearest budget")
    ra("design", "model=wrn28_10", "match=macs", fails="does not go with")


def test_other_peoples_models_are_named_and_doubted_at_chance(unsaved_figures, ra, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.py").write_text(f"from support import smooth_mlp as build  # {name}")
        command = ["eval", "model=python", f"model.file={name}.py"]
        ra(*command, fails="eps=8/255, and name the data")
        assert "Majority class" in ra(*command, "data=digits", "eps=0.01", "suite=pgd", "checks=none").err
    report = ra("report", "runs").out
    assert "“a.py”" in report and "“b.py”" in report and "2,410" in report and "seed=0,1,2" not in report


def test_a_model_that_loads_no_weights_is_doubted(ra):
    Path("mine.py").write_text(
        "from torch.nn import *\nbuild = lambda: Sequential(Flatten(), Linear(64, 10))"
    )
    torch.manual_seed(0)
    command = ["eval", "model=python", "model.file=mine.py", "data=digits", "eps=0.1", "suite=pgd"]
    assert "Majority class" in ra(*command, "checks=none").err


def test_a_list_with_some_of_the_models_classes_says_so(ra, finished_run):
    for name in "ab":
        support.save_image(Path(f"listed/{name}.png"))
    Path("listed/labels.csv").write_text("file,label\na.png,3\nb.png,6\n")
    data = ["data=image_list", "data.root=listed", "data.size=8", "data.channels=1"]
    printed = ra("eval", f"checkpoint={finished_run}", *data, "suite=pgd", "steps=1", "output_dir=out")
    assert "Data: 2 of the model's 10 classes" in printed.out and "with loaded weights" in printed.out
    assert "no image of" not in printed.out and "worst class (no. " in printed.out


def test_a_run_is_never_attacked_from_itself(ra, finished_run):
    for name in "ab":
        shutil.copytree(finished_run, f"sweep/{name}", ignore=shutil.ignore_patterns("evaluations"))
    SweepFolder(Path("sweep")).jobs.write_text(json.dumps({"format_version": 1, "jobs": ["a", "b"]}))
    transfer = ["suite=transfer", "transfer.source=sweep/a"]
    ra("eval", "checkpoint=sweep/a", *transfer, fails="same weights")
    assert list(plan_evaluations(Command("eval", ["checkpoint=sweep", *transfer], None))) == ["b"]


def test_a_sweep_with_an_unregistered_block_is_refused_before_any_evaluation(ra, finished_run):
    for name in ("a", "b"):
        shutil.copytree(finished_run, f"sweep/{name}", ignore=shutil.ignore_patterns("evaluations"))
    SweepFolder(Path("sweep")).jobs.write_text(json.dumps({"format_version": 1, "jobs": ["a", "b"]}))
    result = Path("sweep/b/result.json")
    content = json.loads(result.read_text())
    content["context"]["model"]["spec"]["block"] = "unheard_of"
    result.write_text(json.dumps(content))
    ra("eval", "checkpoint=sweep", "suite=pgd", "samples=2", fails="imports=MODULE")
    assert not Path("sweep/a/evaluations").exists()
