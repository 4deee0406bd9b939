"""Muon, against timm's and against PyTorch's AdamW."""

import copy

import pytest
import timm
import torch
import torchvision
from support import TINY, random_images

from lightning_modules.methods import Optimizer
from ra_blocks import RaNet


def test_it_steps_as_timms_muon_and_torchs_adamw_do():
    torch.manual_seed(0)
    start = RaNet(TINY.replace(widths=(32, 64)))
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = Optimizer(name="muon", nesterov=True, decay_on="all").build(ours)
    hidden, rest = (g["params"] for g in optimizer.param_groups)
    twin = dict(zip(ours.parameters(), theirs.parameters(), strict=True))
    shared = {"weight_decay": 0.05, "betas": (0.9, 0.95)}
    like_ours = {"momentum": 0.9, "nesterov": True, "adjust_lr_fn": "original", "ns_coefficients": "original"}
    references = [
        timm.optim.Muon(
            [{"params": [twin[p] for p in hidden], "use_muon": True}], 0.02, **like_ours, **shared
        ),
        torch.optim.AdamW([twin[p] for p in rest], 0.01, **shared),
    ]
    for step in range(3):
        for own, other in twin.items():
            own.grad = random_images(*own.shape, seed=step) - 0.5
            other.grad = own.grad.clone()
        for each in (optimizer, *references):
            each.step()
    for (own, other), first in zip(twin.items(), start.parameters(), strict=True):
        is_hidden = any(own is p for p in hidden)  # timm orthogonalises those in bfloat16.
        assert (own - other).norm() <= (0.05 if is_hidden else 1e-4) * (other - first).norm()


@pytest.mark.parametrize(
    ("build", "taken", "left"),
    [
        (torchvision.models.resnet18, ["layer1.0.conv1", "layer4.1.conv2"], ["conv1", "fc", "bn1"]),
        (lambda: timm.create_model("test_vit"), ["blocks.0.attn.qkv"], ["patch_embed.proj", "head"]),
        (
            lambda: timm.create_model("test_convnext"),
            ["stages.0.blocks.0.mlp.fc1"],
            ["stages.0.blocks.0.conv_dw"],
        ),
    ],
    ids=["torchvision", "transformer", "depthwise"],
)
def test_it_takes_the_hidden_weights_of_any_network(build, taken, left):
    model = build()
    groups = Optimizer(name="muon", layer_decay=0.9).build(model).param_groups
    is_orthogonal = {p: group["orthogonal"] for group in groups for p in group["params"]}
    assert len(is_orthogonal) == len(list(model.parameters()))
    assert [name for name in taken + left if is_orthogonal[model.get_submodule(name).weight]] == taken
