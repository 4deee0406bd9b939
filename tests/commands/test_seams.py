"""A user's callbacks, suite, norm and spec, each from one small file."""

import sys
from pathlib import Path

import pytest
import torch
import yaml
from processes import RA, run_process
from support import QUICK, write_files

from lightning_modules.data import read_digits
from ra_blocks import Result, load_model
from ra_blocks.attacks.norms import NORMS
from ra_blocks.evaluation.suites import SUITES

PARTS = """import dataclasses, pathlib, lightning, torch, ra_blocks
from ra_blocks.attacks import PGD, Norm, register_norm

class Note(lightning.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, method):
        with self.path.open("a") as file:
            print(trainer.global_rank, trainer.current_epoch, file=file)

def where(name):
    return pathlib.Path(name)

@dataclasses.dataclass(frozen=True)
class Brief(ra_blocks.Suite):
    count: int = 2

    def attacks(self, conditions):
        return {"brief": PGD(conditions.threat.eps, norm=conditions.threat.norm, steps=self.count)}

class TopRows(Norm):
    def size(self, change):
        return change.flatten(1).abs().amax(1)

    def direction(self, gradient):
        return gradient.sign()

    def project(self, change, eps):
        return change.clamp(-eps, eps) * (torch.arange(8) < 4).view(8, 1)

ra_blocks.register_suite("brief", Brief)
register_norm("top", TopRows())
"""


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("seam_parts.py").write_text(PARTS)
    yield
    for registry, name in ((sys.modules, "seam_parts"), (SUITES, "brief"), (NORMS, "top")):
        registry.pop(name, None)


STOP = (
    "{_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: lr, mode: max, patience: 1, min_delta: 9}"
)


@pytest.mark.parametrize(
    ("files", "typed"),
    [
        ({}, [f"callbacks=[{STOP}]"]),
        ({}, [f"+callbacks.stop={STOP}"]),
        ({"callbacks/mine.yaml": f"stop: {STOP}\nunused: null"}, ["callbacks=mine"]),
        ({"experiment/mine.yaml": f"# @package _global_\ncallbacks: [{STOP}]"}, ["experiment=mine"]),
    ],
    ids=["list", "by name", "group", "experiment"],
)
def test_lightnings_own_callback_stops_a_run(ra, files, typed):
    write_files(Path("mine"), {name: text.encode() for name, text in files.items()} | {"empty": b""})
    command = ["train", "-cd", "mine", *QUICK, "method=natural", "trainer.max_epochs=9", "output_dir=run"]
    ra(*command, *typed)
    assert Result.load("run/result.json").context["training"]["epochs"] == 2
    ra(*command, fails="another config: callbacks")


def test_a_checkpoint_callback_leaves_the_runs_own_files_alone(ra):
    saver = (
        "{_target_: lightning.pytorch.callbacks.ModelCheckpoint, save_last: true, save_weights_only: true}"
    )
    ra("train", *QUICK, "method=natural", f"callbacks=[{saver}]", "output_dir=run")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert load_model("run/lightning/checkpoints/last.ckpt").spec == load_model("run").spec


def test_a_callback_a_suite_and_a_norm_on_two_processes(tmp_path):
    own = ["imports=seam_parts", "eval.suite=brief", "norm=top", "eps=0.1", "method.steps=1"]
    note = "+callbacks.note={_target_: seam_parts.Note, path: {_target_: seam_parts.where, name: notes}}"
    run_process(
        RA,
        "train",
        *QUICK,
        *own,
        note,
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        "output_dir=run",
        cwd=tmp_path,
    )
    assert sorted(Path("notes").read_text().splitlines()) == ["0 0", "1 0"]
    result = Result.load("run/result.json")
    assert (result.suite, result.norm, list(result.metrics)) == ("brief", "top", ["pgd-20"])


def test_a_suite_takes_the_options_under_its_name_and_is_reported_without_its_code(
    unsaved_figures, ra, finished_run
):
    own = ["imports=seam_parts", "suite=brief", "norm=top", "eps=0.2", "save_adversarial=true"]
    ra("eval", f"checkpoint={finished_run}", *own, "+brief.cuont=3", fails="Did you mean 'count'?")
    assert (
        "robust (brief)"
        in ra(
            "eval", f"checkpoint={finished_run}", *own, "+brief.count=3", "samples=60", "output_dir=out"
        ).out
    )
    result, saved = Result.load("out/result.json"), torch.load("out/result-adversarial/00000.pt")
    assert result.attacks[0]["settings"]["steps"] == 3 and result.robust_accuracy < result.clean_accuracy
    change = saved["images"] - read_digits().test[saved["indices"]]
    assert change[:, :, 4:].abs().max() == 0 and change.abs().max() == pytest.approx(0.2)
    del SUITES["brief"], NORMS["top"]
    assert "Left out" not in ra("report", "out").out


def test_an_ablation_can_vary_a_network_with_a_registered_part(ra):
    Path("late_parts.py").write_text(
        "import ra_blocks, torch\nra_blocks.register_activation('late', torch.nn.ELU)"
    )
    out = ra(
        "train",
        "-m",
        "ablation=se_ratio",
        "scale=laptop",
        "imports=late_parts",
        "model.activation=late",
        "--cfg",
    ).out
    config = yaml.safe_load(out)
    assert (config["variant"], config["model"]["activation"]) == ("baseline", "late")


@pytest.mark.parametrize(
    "typed", ["imports=specs model=my_net", "-m imports=specs model=wrn10_1,my_net", "experiment=e"]
)
def test_a_registered_spec_is_a_model_to_choose(tmp_path, typed):
    """In a new process, since timm's registry cannot forget a name."""
    files = {
        "specs.py": b"from ra_blocks import *\nregister_spec('my_net', NetworkSpec(depths=[1], widths=[5]))",
        "mine/experiment/e.yaml": b"# @package _global_\n"
        b"defaults: [{override /model: my_net}]\nimports: [specs]",
    }
    write_files(tmp_path, files)
    run_process(
        RA,
        "train",
        "-cd",
        "mine",
        *typed.split(),
        *QUICK[2:],
        "method=natural",
        "model.se_ratio=2",
        cwd=tmp_path,
    )
    specs = [load_model(path.parent).spec for path in tmp_path.rglob("result.json")]
    assert ((5,), 2) in [(spec.widths, spec.se_ratio) for spec in specs]
