"""`model.retrofit` and custom networks, from training to export."""

from pathlib import Path

import pytest
import timm
import torch
from home_made import PreActResNet
from support import QUICK, TINY_MODEL, random_images
from torch import nn

from ra_blocks import Result, load_model, retrofit

SHORT = [setting for setting in QUICK if not setting.startswith("model.")]
TIMM = [*SHORT, "model=timm", "model.name=test_resnet", "data.size=32", "data.train_size=128"]


def test_a_timm_model_is_retrofitted_evaluated_exported_and_trained_on(ra):
    ra("train", *TIMM, "output_dir=plain")
    assert (
        "A new stem changes the function"
        in ra("train", *TIMM, "model.retrofit=true", "init_from=plain", "output_dir=run").out
    )
    assert (
        "finished already"
        in ra("train", *TIMM, "model.retrofit=true", "init_from=plain", "output_dir=run").out
    )
    model, images = load_model("run"), random_images(2, 1, 32, 32)
    assert type(model.network.act1) is nn.SiLU
    assert (
        Result.load("run/result.json").context["model"]["macs"]
        > Result.load("plain/result.json").context["model"]["macs"]
    )
    ra("eval", "checkpoint=run", "suite=pgd", "steps=1", "samples=4")
    assert "with 2 measured" in ra("export", "checkpoint=run", "output_dir=export").out
    bare = timm.create_model("local-dir:export", pretrained=True).eval()
    assert torch.equal(bare(model.normalize(images)), model(images)) and torch.equal(
        load_model("export")(images), model(images)
    )

    ra("train", *TIMM, "model.retrofit=true", "init_from=export", "output_dir=again")
    ra("train", *TIMM, "init_from=run", "model.retrofit=false", fails="with its model.retrofit")
    ra(
        "train",
        *SHORT,
        "data.size=32",
        "model=timm",
        "model.name=local-dir:export",
        "model.pretrained=true",
        "output_dir=hub",
    )
    assert type(load_model("hub").network.act1) is nn.SiLU


def test_a_network_in_a_file_is_retrofitted_and_exported_with_its_result(ra):
    Path("mine.py").write_text("import home_made\ndef build(): return home_made.PreActResNet(channels=1)\n")
    model = ["model=python", "model.file=mine.py", "model.retrofit.se_ratio=null"]
    ra("train", *SHORT, *model, "output_dir=run")
    ra("eval", "checkpoint=run", *model, "suite=pgd", "steps=1", "samples=4")
    assert "with 2 measured" in ra("export", "checkpoint=run", "output_dir=export").out
    assert "retrofit it as they did" in Path("export/README.md").read_text()
    loaded = [
        load_model(path, into=retrofit(PreActResNet(channels=1), se_ratio=None)) for path in ("run", "export")
    ]
    assert torch.equal(*(network(random_images(2, 1, 8, 8)) for network in loaded))


def test_bad_retrofit_keys_are_refused(ra):
    ra("train", *TIMM, "model.retrofit.stems=false", fails="Did you mean 'stem'")
    ra("train", *TIMM, "model.retrofit=yes please", fails="true or false")
    ra("train", *TINY_MODEL, "model.retrofit=true", "model.params=1M", fails="Choose one")


def test_a_retrofit_and_a_robust_resnet_train_on_two_processes(ra):
    ra("train", *TIMM, "model.retrofit=true", "averaging.decay=0.5", "trainer.devices=2", "output_dir=run")
    assert type(load_model("run").network.act1) is nn.SiLU
    ra(
        "train",
        *SHORT,
        "model=robust_resnet_a1",
        "model.depths=[2]",
        "model.widths=[16]",
        "trainer.devices=2",
        "output_dir=rival",
    )
    assert load_model("rival").spec.block == "robust_res"


def test_the_rivals_stand_beside_ra_wrns_of_their_macs(ra):
    rows = [
        line.split()
        for line in ra(
            "train", "-m", "ablation=robust_resnet", "scale=laptop", "seed=0", "--dry-run"
        ).out.splitlines()
    ]
    rival, ours = (int(row[2].replace(",", "")) for row in rows if row and "variant=" in row[0])
    assert ours == pytest.approx(rival, rel=0.03)


def test_a_retrofit_of_random_weights_says_so(ra):
    quick = [word for word in QUICK if word not in TINY_MODEL]
    model = ["model=timm", "model.name=test_resnet", "model.retrofit.se_ratio=null"]
    printed = ra("train", *quick, *model, "method=natural", "eval.samples=1")
    assert "starting from random weights" in printed.out
    assert "Changed:" in printed.out and "fine-tune" not in printed.out
