"""Muon, against timm's and against PyTorch's AdamW."""

import copy

import pytest
import timm
import torch
import torchvision
from lightning.pytorch.callbacks import ModelCheckpoint
from support import TINY, fit, random_images, same_tensors
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from lightning_modules.data import ImageData
from lightning_modules.methods import Natural, Optimizer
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
            [{"params": [twin[p] for p in hidden], "use_muon": True}], 0.04, **like_ours, **shared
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


def with_attention_and_spectral_norm():
    layers = [
        nn.Linear(16, 16),
        nn.MultiheadAttention(16, 2),
        spectral_norm(nn.Linear(16, 16)),
        nn.Linear(16, 8),
    ]
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("build", "taken", "left"),
    [
        (
            torchvision.models.squeezenet1_1,
            ["features.3.expand3x3.weight"],
            ["features.0.weight", "classifier.1.weight"],
        ),
        (lambda: timm.create_model("test_vit"), ["blocks.0.attn.qkv.weight"], ["pos_embed", "head.weight"]),
        (
            lambda: timm.create_model("test_convnext"),
            ["stages.0.blocks.0.mlp.fc1.weight"],
            ["stages.0.blocks.0.conv_dw.weight", "stages.0.blocks.0.mlp.fc1.bias"],
        ),
        (
            with_attention_and_spectral_norm,
            ["1.in_proj_weight", "2.parametrizations.weight.original"],
            ["3.weight"],
        ),
    ],
    ids=["torchvision", "transformer", "depthwise", "unusual"],
)
def test_it_takes_the_hidden_weights_of_any_network(build, taken, left):
    optimizer = Optimizer(name="muon", layer_decay=0.9).build(model := build())
    for name in taken + left:
        model.get_parameter(name).grad = torch.ones_like(model.get_parameter(name))
    optimizer.step()
    assert [
        name for name in taken + left if "momentum_buffer" in optimizer.state[model.get_parameter(name)]
    ] == taken


def test_a_network_with_a_lazy_layer_resumes(digits):
    def build():
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.LazyLinear(16), nn.Linear(16, 10))
        return Natural(model, optimizer=Optimizer(name="muon"), seed=0)

    data = ImageData(digits, train_size=128)
    fit(whole := build(), data, max_epochs=2, callbacks=[ModelCheckpoint("c", "{epoch}", save_top_k=-1)])
    fit(resumed := build(), data, max_epochs=2, ckpt_path="c/epoch=0.ckpt")
    assert same_tensors(whole.state_dict(), resumed.state_dict())
