"""`ra eval` scores the right images, never reuses a result blindly, and shows its doubts everywhere."""

import csv
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from support import class_folders

from ra_blocks import Result, compare
from ra_blocks.records.reading import find_records
from ra_blocks.search.sources import table_of_runs

MINE = """
import pathlib, torch
class Front(torch.nn.Module):
    def forward(self, x):
        return eval(pathlib.Path("step.txt").read_text())
def build():
    return torch.nn.Sequential(Front(), torch.load("network.pt", weights_only=False))
"""
MEASURE = ["eval", "model=python", "model.file=mine.py", "data=digits", "eps=0.15", "samples=30", "suite=pgd"]
ROUNDED = "(x * 255).round() / 255"


@pytest.fixture
def step(trained):
    """Changes what the model does first, in a file that is not `model.file`."""
    torch.save(trained, "network.pt")
    Path("mine.py").write_text(MINE)
    return Path("step.txt").write_text


def test_a_result_is_reused_only_while_the_logits_hold(ra, step):
    step(ROUNDED)
    first, again = ra(*MEASURE), ra(*MEASURE)
    assert "measured already" in again.out
    for shown in (first, again):
        assert "%†" in shown.out and "Vanishing gradients" in shown.out + shown.err
    step("x")  # The clean images give the same logits as before.
    changed = ra(*MEASURE)
    assert "measured anew" in changed.out and "†" not in changed.out
    assert sorted(Result.load(p).is_suspect for p in Path("runs/evaluations").iterdir()) == [False, True]


def test_an_outdated_result_is_kept_but_not_reported(ra, step):
    for body in ("x", "1 - x"):
        step(body)
        ra(*MEASURE, "output_dir=out")
    assert Result.load("out/result.json").clean_accuracy < 0.5
    assert Result.load("out/.earlier/result.json").clean_accuracy > 0.8
    assert len(find_records(["out"]).evaluations) == 1


def test_a_suspect_accuracy_is_marked_wherever_it_stands(unsaved_figures, ra, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    content = Result.load(run / "result.json")
    content.warnings.append("Vanishing gradients: 3 of 4 probed images give the attack no usable gradient.")
    content.warning_codes[content.warnings[-1]] = "vanishing_gradients"
    content.save(run / "result.json")
    figure = f"{100 * content.robust_accuracy:.2f}"
    assert f"{figure}%†" in content._repr_html_() and f"{figure}†" in repr(compare({"run": run}))
    ra("report", "run", "output_dir=report")
    ra("export", "checkpoint=run", "output_dir=export")
    assert f"{figure}%†" in Path("export/README.md").read_text("utf-8")
    assert f"{figure}†" in Path("report/tables/results.md").read_text("utf-8")
    assert "dag" in Path("report/tables/results.tex").read_text("utf-8")
    (row,) = csv.DictReader(Path("report/tables/results.csv").read_text("utf-8-sig").splitlines())
    assert row["suspect"] == "yes"


def test_the_two_protocols_of_fast_share_no_column(finished_run, tmp_path):
    for name in ("old", "new"):
        shutil.copytree(finished_run, tmp_path / "runs" / name)
    result = Result.load("runs/old/result.json")
    del result.attacks[0]["settings"]["protocol"]
    result.save("runs/old/result.json")
    comparison = compare({"network": [Result.load(f"runs/{name}/result.json") for name in ("old", "new")]})
    protocols = {each.protocol.partition(",")[0] for each in (comparison, *comparison.others)}
    assert protocols >= {"fast", "fast 0.1"}
    assert {"test_fast", "test_fast_0_1"} <= set(table_of_runs(find_records(["runs"]).runs, "runs").columns)


def test_transfer_from_a_run(ra, finished_run, step):
    step("x")
    ra(*MEASURE, "suite=transfer", f"transfer.source={finished_run}", "output_dir=out")
    result = Result.load("out/result.json")
    assert (
        0.3 < result.robust_accuracy <= result.clean_accuracy and result.attacks[0]["name"] == "transfer-ce"
    )
    assert result.context["transfer_source"] == str(finished_run)
    ra(*MEASURE, "suite=transfer", fails="transfer.source")


def scored_images(ra, *arguments):
    ra(
        "eval",
        *arguments,
        "eps=0",
        "suite=pgd",
        "steps=1",
        "checks=none",
        "save_adversarial=true",
        "output_dir=out",
    )
    images = torch.load("out/result-adversarial/00000.pt")["images"]
    shutil.rmtree("out")
    return images


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("test_resnet.r160_in1k", "folder"),
        ("test_efficientnet.r160_in1k", "image_list"),
        ("resnet18.tv_in1k", "folder"),
    ],
)
def test_a_timm_model_gets_the_images_of_timms_own_transform(ra, name, data):
    root = class_folders(Path("set"), splits=["test"], classes="01", count=1, size=(70, 93))
    (root / "labels.csv").write_text("file,label\ntest/0/0.png,0\ntest/1/0.png,1\n")
    model = ["model=timm", f"model.name={name}", "model.pretrained=false", f"data={data}", "data.root=set"]
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    transform = timm.data.create_transform(**config | {"mean": (0, 0, 0), "std": (1, 1, 1)})
    expected = torch.stack([transform(Image.open(file)) for file in sorted(root.rglob("*.png"))])
    torch.testing.assert_close(scored_images(ra, *model), expected)


def test_a_size_alone_resizes_the_whole_image(ra):
    root = class_folders(Path("set"), splits=["test"], classes="01", count=1, size=(64, 64))
    (root / "labels.csv").write_text("file,label\ntest/0/0.png,0\ntest/1/0.png,1\n")
    model = ["model=timm", "model.name=test_resnet.r160_in1k", "model.pretrained=false", "data.root=set"]
    listed, found = (scored_images(ra, *model, f"data={d}", "data.size=32") for d in ("image_list", "folder"))
    assert torch.equal(listed, found)
