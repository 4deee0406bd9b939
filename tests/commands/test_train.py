import csv
import itertools
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import QUICK, TINY_MODEL, class_folders, same_tensors, write_files

from lightning_modules.jobs.overrides import folder_name
from lightning_modules.runtime.locks import exclusive
from ra_blocks import NetworkSpec, Result, load_model

FOLDER = ["data=folder", "data.batch_size=8", "method.steps=1", "validation.steps=1", "eval.suite=pgd"]
FOLDER += ["trainer.max_epochs=1"]


def rows_of(run):
    with (run / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_run_folder_holds_what_is_promised(finished_run):
    files = {
        path.relative_to(finished_run).as_posix() for path in finished_run.rglob("[!.]*") if path.is_file()
    }
    assert files == {
        "config.yaml",
        "metrics.csv",
        "result.json",
        "checkpoints/best.ckpt",
        "checkpoints/last.ckpt",
    }
    result, rows = json.loads((finished_run / "result.json").read_text()), rows_of(finished_run)
    assert [result[key] for key in ("format_version", "suite", "eps", "samples")] == [1, "fast", 0.05, 360]
    assert (
        0.3
        < result["robust_accuracy"]
        <= result["metrics"]["pgd-20"]["robust_accuracy"]
        < result["clean_accuracy"]
    )
    scores = [float(row["val_robust_accuracy"]) for row in rows]
    assert [row["epoch"] for row in rows] == list("0123")
    assert result["context"]["training"]["best_epoch"] == scores.index(max(scores))
    assert result["context"]["overrides"] == shlex.split(result["context"]["command"])[2:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eps=8", "Did you mean 8/255?"),
        ("eps=-0.1", "at least 0"),
        ("trainer.accelerator=cpu trainer.precision=16-mixed", "needs a GPU"),
        ("method.awp_gamma=0.01 method.awp_start_epoch=20", "never reached"),
        ("method.eps_warmup_epochs=1 trainer.max_steps=3", "eps_warmup_epochs"),
        ("model=timm model.name=resnet18 +model.activation=silu", "does not use model.activation"),
        ("eps=nan", "at least 0"),
        ("norm=L2", "set eps too"),
        ("eval.norm=L2", "set eval.eps too"),
        ("eval.eps=4", "eval.eps=4"),
        ("model=ra_wrn28", "Did you mean 'ra_wrn28_10'?"),
        ("method=trade", "Did you mean 'trades'?"),
        ("trainer.max_epoch=3", "Did you mean 'trainer.max_epochs'?"),
        ("lr=3", "Did you mean 'optimizer.lr'?"),
        ("+method.stepz=3", "Unknown key 'method.stepz'"),
        ("+trainer.nope=3", "Unknown key 'trainer.nope'"),
        ("model.activation=gleu", "Did you mean 'gelu'?"),
        ("model=timm model.name=resnet18x", "timm has no model"),
        ("model=spec model.path=none.json", "none.json does not exist"),
        ("data=folder", "data.root=DIR"),
        ("data=folder data.root=nowhere", "nowhere does not exist"),
        ("init_from=gone.ckpt data=folder data.root=nowhere", "gone.ckpt does not exist"),
        ("seed=0,1", "Use -m"),
        ("eps", "key=value"),
        ("trainer.devices=3 trainer.accelerator=cpu", "does not divide"),
        ("trainer.max_epochs=0", "trainer.max_epochs"),
        ("trainer.num_nodes=2", "torchrun"),
        ("trainer.sync_batchnorm=true trainer.accelerator=cpu", "needs GPUs"),
        ("optimizer.lr=fast", "optimizer.lr"),
        ("experiment=cifar10_diffusion_1m", "as in model=wrn28_10"),
        (
            "experiment=cifar10_diffusion_1m model=wrn10_1",
            "data.generated=YOUR_GENERATED_IMAGES.npz matches no",
        ),
        ("eval.suite=bogus", "Unknown eval.suite 'bogus'"),
        ("eval.suite=corruptions", "Unknown eval.suite"),
        ("+eval.step=3", "Unknown key 'eval.step'"),
        ("eval.split=train", "Unknown eval.split 'train'. Choose from: test, val."),
        ("seed=1.5", "seed must be a whole number, not 1.5."),
        ("~trainer.max_epochs", "trainer.max_epochs must be set."),
        ("+seeed=1", "Did you mean 'seed'?"),
        ("model.name=ra_wrn_small", "Write model=ra_wrn_small."),
        ("model=wrn10_1 model.name=resnet26d", "model=timm model.name=resnet26d"),
        ("model=nares model.name=wrn10_1", "Write model=wrn10_1."),
        ("+model.path=mine.json", "Unknown model key 'path'"),
        ("+method.eps=0.1", "Unknown key 'method.eps'"),
        ("method._target_=lightning_modules.SATT", "Cannot import method._target_"),
        ("method._target_=torch.nn.Linear", "not a subclass of lightning_modules.Method"),
        ("imports=nowhere.parts", "Cannot import 'nowhere.parts'"),
        ("speed.channels_last=true trainer.accelerator=cpu", "Leave channels_last at auto"),
        ("saving.every_steps=-1", "saving.every_steps"),
        ("averaging.decay=2", "averaging.decay"),
        ("logger.name=tensorbored", "Unknown logger"),
        ("trainer.limit_train_batches=0.001", "less than one"),
        ("trainer.limit_val_batches=0.1", "less than one"),
        ("trainer.gradient_clip_val=much", "gradient_clip_val"),
        ("data=cifar10 data.root=nowhere", "nowhere does not exist"),
        ("output_dir=/dev/null/run", "lies in a file"),
        ("+callbacks.stop.patience=3", "callbacks.stop config names no _target_"),
        (
            "+callbacks.stop._target_=lightning.pytorch.callbacks.EarlyStopping",
            "callbacks.stop needs 'monitor'",
        ),
        ("callbacks=[{_target_:torch.nn.ReLU}]", "not a subclass of lightning.Callback"),
    ],
)
def test_bad_input_stops_before_anything_is_written(ra, tmp_path, arguments, message):
    assert len(ra("train", *arguments.split(), fails=message).err.splitlines()) == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eps=8", "Did you mean 8/255?"),
        ("+trainer.nope=3", "Unknown key 'trainer.nope'"),
        ("data=folder", "data.root=DIR"),
        ("data=cifar10 data.root=nowhere", "nowhere does not exist"),
        ("data=cifar10 +data.rot=x", "Unknown key 'data.rot'"),
        ("data.generated=none.npz", "none.npz matches no"),
        ("+optimizer.args.epsilon=1", "epsilon"),
        ("output_dir=/dev/null/run", "lies in a file"),
        ("data=cifar10 output_dir=/dev/null/run", "lies in a file"),
    ],
)
def test_a_dry_run_refuses_what_a_run_would(ra, tmp_path, arguments, message):
    """It builds the job as a run does, so these cover only the steps that are its own."""
    ra("train", "--dry-run", *arguments.split(), fails=message)
    assert list(tmp_path.iterdir()) == []


def test_no_run_overwrites_another(ra, tmp_path):
    ra("train", *QUICK, "output_dir=run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert (
        "finished already"
        in ra("train", *QUICK, "output_dir=run", "data.workers=0", "saving.every_steps=9").out
    )
    ra("train", *QUICK, "output_dir=run", "seed=1", fails="seed (0 → 1)")
    ra("train", *QUICK, "output_dir=run", "seed=1", "--dry-run", fails="seed (0 → 1)")
    ra("train", "-m", *QUICK, "output_dir=run", "seed=1,2", "--dry-run", fails="holds a single run")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before

    ra(
        "train",
        *QUICK,
        f"output_dir={write_files(tmp_path / 'theirs', {'result.json': b'{}'})}",
        fails="another run",
    )
    with exclusive(tmp_path / "busy"):
        ra("train", *QUICK, "output_dir=busy", fails="Another job is writing")


def test_a_failed_run_leaves_a_mark_and_no_score(ra, tmp_path):
    ra("train", *QUICK, "optimizer.lr=1e30", "output_dir=run", fails="Lower optimizer.lr")
    assert (tmp_path / "run/failure.json").exists() and not (tmp_path / "run/result.json").exists()
    ra("train", *QUICK, "output_dir=run")
    assert not (tmp_path / "run/failure.json").exists()


@pytest.mark.parametrize("ending", ["trainer.max_epochs=5", "trainer.max_steps=9"])
def test_the_final_weights_are_validated_and_no_score_is_repeated(ra, tmp_path, ending):
    ra(
        "train",
        *QUICK,
        "method=natural",
        "trainer.max_epochs=9",
        ending,
        "trainer.check_val_every_n_epoch=3",
        "output_dir=run",
    )
    assert [bool(row["val_clean_accuracy"]) for row in rows_of(tmp_path / "run")] == [
        False,
        False,
        True,
        False,
        True,
    ]


def test_folder_names():
    assert folder_name(["seed=1", "eps=8/255", "logger=wandb"]) == "eps=8over255,seed=1"
    awkward = [
        "data.root=a/b",
        "data.root=a_b",
        "data.root=../..",
        "x=$(y) 'z'",
        "x=" + "é" * 300,
        "x=" + "é" * 301,
    ]
    names = [folder_name([override]) for override in awkward]
    assert len(set(names)) == len(names) and all(
        len(n.encode()) < 200 and not set(n) & set("/ $'") for n in names
    )


def test_test_labels_choose_nothing_and_data_can_move(ra, tmp_path):
    root = class_folders(tmp_path / "my data, café=1", count=10)
    scrambled = shutil.copytree(root, tmp_path / "scrambled")
    for old, new in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        (scrambled / "test" / old).rename(scrambled / "test" / new)
    settings = [*TINY_MODEL, *FOLDER, "trainer.max_epochs=3"]
    shown = ra("train", *settings, f"data.root={root}", "output_dir=a").out
    ra("train", *settings, f"data.root={scrambled}", "output_dir=b")
    assert f"held out of {root / 'train'}" in shown
    assert same_tensors(load_model("a").state_dict(), load_model("b").state_dict())
    assert Result.load("a/result.json").clean_accuracy == pytest.approx(
        1 - Result.load("b/result.json").clean_accuracy
    )

    assert (
        "finished already" in ra("train", *settings, f"data.root={root.rename('moved')}", "output_dir=a").out
    )
    ra("train", *settings, f"data.root={scrambled}", "output_dir=a", fails="found.data.test")


@pytest.mark.parametrize("averaging", ["null", "0.9"])
def test_the_best_checkpoint_gives_its_logged_score(ra, tmp_path, averaging):
    settings = [
        "trainer.max_epochs=3",
        "data.train_size=600",
        "data.val_size=100",
        "method=fast_at",
        "seed=4",
    ]
    ra("train", *QUICK, *settings, "eps=0.1", f"averaging.decay={averaging}", "output_dir=run")
    ra("eval", "checkpoint=run", "split=val", "suite=pgd", "steps=1", "output_dir=again")
    best = max(rows_of(tmp_path / "run"), key=lambda row: float(row["val_robust_accuracy"]))
    again = Result.load("again/result.json")
    assert again.robust_accuracy == pytest.approx(float(best["val_robust_accuracy"]), abs=1e-6)
    assert again.clean_accuracy == pytest.approx(float(best["val_clean_accuracy"]), abs=1e-6)


def test_starting_from_trained_weights(ra, finished_run, tmp_path):
    ra("train", *QUICK, f"init_from={finished_run}", "optimizer.lr=0", "output_dir=same")
    assert torch.equal(load_model("same").head.fc.weight, load_model(finished_run).head.fc.weight)
    two_classes = [*TINY_MODEL, *FOLDER, f"data.root={class_folders(tmp_path / 'd')}", "data.channels=1"]
    assert "Adapted" in ra("train", *two_classes, f"init_from={finished_run}").out
    ra("train", f"init_from={finished_run}", fails="do not fit")


def test_any_timm_model_trains(ra, tmp_path):
    data = f"data.root={class_folders(tmp_path / 'd', size=(32, 32))}"
    ra("train", *FOLDER, data, "model=timm", "model.name=test_vit", "output_dir=run")
    model = load_model("run")
    assert (
        model(torch.rand(1, 3, 32, 32)).shape == (1, 2)
        and model.normalize.std.flatten().tolist() == [0.5] * 3
    )


def test_a_designed_spec_trains(ra):
    shown = ra("design", "robustify=wrn10_1", "match=macs", "output=mine.json").out
    assert "12,501,632" in shown and "WD ratio in [7.5, 13.5]" in shown
    ra(
        "train",
        *QUICK[2:],
        "method=natural",
        "model=spec",
        "model.path=mine.json",
        "model.activation=gelu",
        "output_dir=run",
    )
    assert load_model("run").spec == NetworkSpec.load("mine.json").replace(
        in_chans=1, input_size=8, activation="gelu"
    )


def test_a_users_method_data_and_activation(ra, tmp_path):
    module = b"""
import torch, ra_blocks
from lightning_modules import SAT
from lightning_modules.data import Split, Splits

ra_blocks.register_activation("users_mish", torch.nn.Mish)

class Offset(SAT):
    def __init__(self, model, *, offset, **options):
        super().__init__(model, steps=1, **options)
        self.offset = offset

    def loss(self, model, images, adversarial, labels):
        loss, logits = super().loss(model, images, adversarial, labels)
        return loss + self.offset, logits

def read(count):
    split = Split(torch.arange(count).byte().view(-1, 1, 1, 1).repeat(1, 1, 8, 8), torch.arange(count) % 2)
    return Splits(classes=["even", "odd"], train=split, test=split)
"""
    configs = {
        "method/mine.yaml": b"_target_: users_parts.Offset\noffset: 100",
        "data/mine.yaml": b"_target_: users_parts.read\ncount: 200",
    }
    write_files(
        tmp_path, {"users_parts.py": module} | {f"my conf/{name}": text for name, text in configs.items()}
    )
    own = ["--config-dir", "my conf", "data=mine", "imports=[users_parts]"]
    ra("train", *own, *QUICK, "method=mine", "model.activation=users_mish", "output_dir=run")
    assert float(rows_of(tmp_path / "run")[0]["train_loss"]) > 100
    ra("eval", "checkpoint=run", fails="code that a file names is never run")
    assert "200 test images" in ra("eval", "checkpoint=run", *own, "suite=pgd", "steps=1").out


def test_a_sweep_with_more_seeds_keeps_its_finished_jobs(unsaved_figures, ra, tmp_path):
    sweep = ["train", "-m", *QUICK, "method=natural", "model.se_ratio=2,4", "eval.samples=2", "output_dir=s"]
    ra(*sweep, "seed=1")
    assert ra(*sweep, "seed=0,1").out.count("finished already") == 2
    assert len(list(tmp_path.glob("s/*/result.json"))) == 4 and "Left out" not in ra("report", "s").out


def test_a_run_may_change_its_attack_until_it_is_scored(ra, tmp_path):
    command = ["train", *QUICK, "method=natural", "output_dir=run"]
    ra(*command)
    ra(*command, "eval.suite=fast", fails="eval.suite")
    (tmp_path / "run/result.json").unlink()
    ra("eval", "checkpoint=run", "output_dir=run", fails="is a run folder")
    assert "Going on from" in ra(*command, "eval.suite=fast").out
    assert Result.load("run/result.json").suite == "fast"


def test_named_classes_are_named_and_a_warning_is_shown_once(ra):
    noise = np.random.default_rng(0)  # No network can beat the majority on it.
    for split, index in itertools.product(("train", "test"), range(12)):
        (folder := Path("photos", split, "bird" if index < 4 else "other")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{index}.png")
    quick = [word for word in QUICK if not word.startswith(("data.", "eval."))]
    data = ["data=folder", "data.root=photos", "data.batch_size=8"]
    printed = ra(
        "train",
        *quick,
        *data,
        "method=natural",
        "eval.suite=pgd",
        "eval.also.half.eps=4/255",
        "output_dir=run",
    )
    assert printed.err.count("always answering class 'other'") == 1
    assert "worst class ('" in printed.out
