"""What `ra` says of the weights that a network starts with."""

from pathlib import Path

import pytest
from support import QUICK, TINY_MODEL

from lightning_modules.jobs.config.composing import load_config
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.starting import initial_weights, random_start_warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "weights", "warnings"),
    [
        ("resnet18", "random weights", 0),
        ("resnet18.a1_in1k", "random weights", 1),
        ("resnet18.a1_in1k model.pretrained=false", "random weights", 0),
        ("resnet18.a1_in1k model.pretrained=true", "pretrained weights", 0),
        ("resnet18.a1_in1k init_from=mine.pt", "weights loaded from mine.pt", 0),
    ],
)
def test_a_name_with_a_tag_warns_unless_the_weights_are_chosen(typed, weights, warnings):
    Path("mine.pt").touch()
    config = TrainConfig.parse(load_config("train", f"model=timm model.name={typed}".split(), None))
    assert (initial_weights(config), len(random_start_warnings(config))) == (weights, warnings)


@pytest.mark.slow
def test_a_retrofit_of_random_weights_says_so(ra):
    quick = [word for word in QUICK if word not in TINY_MODEL]
    model = ["model=timm", "model.name=test_resnet", "model.retrofit.se_ratio=null"]
    printed = ra("train", *quick, *model, "method=natural", "eval.samples=1")
    assert "RANDOM weights" in printed.err and "model.pretrained=true" in printed.err
    assert "starting from random weights" in printed.out
    assert "Changed:" in printed.out and "fine-tune" not in printed.out
