"""Measuring and redesigning networks that others built, and loading their weights."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from home_made import PreActResNet, with_statistics
from support import random_images
from torch import nn
from torchvision.models import resnet

from ra_blocks import (
    InputError,
    NetworkSpec,
    RaNet,
    cost,
    get_spec,
    load_model,
    relax,
    retrofit,
    roadmap,
    robustify,
)
from ra_blocks.design.principles import principles_met
from ra_blocks.layers import Normalize
from ra_blocks.models.cost import anatomy_of


def on_meta(name):
    with torch.device("meta"):
        return torchvision.models.get_model(name)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "resnext50_32x4d",
        "densenet121",
        "mobilenet_v3_small",
        "vit_b_32",
        "swin_t",
        "convnext_tiny",
    ],
)
def test_cost_gives_torchvisions_published_counts(name):
    published = torchvision.models.get_model_weights(name).DEFAULT.meta
    size = cost(on_meta(name))
    assert size.params == published["num_params"]
    assert size.macs / 1e9 == pytest.approx(published["_ops"], abs=6e-4)


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "wrn10_1", "ra_wrn_small", "ra_resnet_tiny", "preact_resnet18"]
)
def test_a_module_measures_as_its_spec_does(name):
    model = RaNet(name, device="meta")
    assert cost(model) == cost(name)
    assert principles_met(anatomy_of(model, None)) == principles_met(get_spec(name))


def test_the_stages_of_other_families_are_their_papers():
    tiny = (96, 192, 384, 768)
    for name, depths in {"convnext_tiny": (3, 3, 9, 3), "swin_t": (2, 2, 6, 2)}.items():
        anatomy = anatomy_of(on_meta(name), 64)
        assert (anatomy.depths, anatomy.widths) == (depths, tiny)
    assert (
        cost(torchvision.models.DenseNet(8, (2, 2), 16), input_size=32).wd_ratio
        is cost("test_vit").wd_ratio
        is None
    )


def test_a_module_that_states_no_size_needs_one_unless_it_takes_no_other():
    model = PreActResNet()
    with pytest.raises(InputError, match="input_size=32"):
        cost(model)
    assert cost(model, input_size=32) != cost(model, input_size=(3, 16, 24)) and model.training
    assert cost(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))).macs == 7840


def test_a_retrofit_meets_the_principles_that_it_applies():
    model = retrofit(torchvision.models.resnet18(), verbose=False, input_size=64)
    relax(model)
    met = [name for name, is_met in principles_met(anatomy_of(model, 64)).items() if is_met]
    assert [name.split()[0] for name in met] == ["convolutional", "SE", "SiLU"]


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("resnet10t", "params"),
        ("resnet10t", "macs"),
        ("resnet26d", "params"),
        ("resnet50.a1_in1k", "macs"),
        ("resnext50_32x4d", "params"),
        ("resnext50_32x4d", "macs"),
        ("wide_resnet50_2", "params"),
        ("resnetv2_50x1_bit", "macs"),
        ("seresnet18", "params"),
    ],
)
def test_robustify_holds_the_budget_of_any_resnet_of_timms(name, match):
    spec = robustify(name, match=match)
    assert getattr(cost(spec), match) == pytest.approx(getattr(cost(name), match), rel=0.03)
    assert 7.5 <= cost(spec).wd_ratio <= 13.5 and (spec.stem, spec.se_ratio, spec.activation) == (
        "postponed",
        4,
        "silu",
    )


def test_robustify_refuses_what_is_no_resnet():
    for network in ("swin_tiny_patch4_window7_224", torchvision.models.DenseNet(8, (2, 2), 16)):
        with pytest.raises(InputError, match=r"use ra_blocks\.retrofit"):
            robustify(network)
    with pytest.raises(InputError, match="Did you mean 'wide_resnet50_2'"):
        robustify("wide_resnet50_3")


@pytest.mark.parametrize(
    ("preset", "theirs"),
    [
        ("resnet18", lambda: resnet.ResNet(resnet.BasicBlock, [2, 1, 1, 1])),
        ("resnet50", lambda: timm.create_model("resnet50", layers=(2, 1, 1, 1))),
        ("wrn50_2", lambda: resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], width_per_group=128)),
    ],
)
def test_their_weights_load_into_our_baselines(preset, theirs):
    spec, images = get_spec(preset).replace(depths=[2, 1, 1, 1]), random_images(2, 3, 64, 64)
    model = with_statistics(theirs(), 32)
    torch.save(model.state_dict(), "theirs.pt")
    expected = nn.Sequential(Normalize(spec.mean, spec.std), model)(images)
    assert roadmap(model)["baseline"] == spec == load_model("theirs.pt").spec
    torch.testing.assert_close(load_model("theirs.pt", into=RaNet(spec))(images), expected)


def test_design_measures_a_timm_model_and_a_file(ra):
    out = " ".join(ra("design", "model=convnext_tiny").out.split())
    assert (
        "parameters 28,589,128" in out
        and "depths 3, 3, 9, 3" in out
        and "SiLU or GELU throughout the blocks yes" in out
    )
    Path("mine.py").write_text("from home_made import PreActResNet as build\n")
    assert (
        f"{cost(PreActResNet(), input_size=16).macs:,}"
        in ra("design", "file=mine.py", "model.input_size=16").out
    )
    assert not Path("specs").exists()
    assert "MACs" in ra("design", "model=vgg11", "baseline=resnet18").out
    ra("design", "model=vgg11", "output=x.json", fails="robustify=")
    ra("design", "robustify=resnet18d", "model.num_classes=10", "roadmap=true", "output=ra.json")
    assert cost(NetworkSpec.load("ra.json")).params == pytest.approx(11_200_874, rel=0.03)
