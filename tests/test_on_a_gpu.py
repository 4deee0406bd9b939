"""Each path that differs on a CUDA device, against the CPU's answer where there is one."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import LEARNS, TINY, Then, fit

from lightning_modules import MART, SAT
from lightning_modules.callbacks import Speed
from lightning_modules.data import Augmentation, ImageData, Split
from ra_blocks import RaNet, Result, evaluate, load_model, measure_latency
from ra_blocks.core.devices import prefers_channels_last

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICES = ("cpu", "cuda")
ON_GPU = [*LEARNS, "trainer.accelerator=cuda", "output_dir=run"]


@pytest.mark.parametrize(
    "settings",
    [
        {"crop_padding": 1, "flip": True},
        {"rotation": 10},
        {"idbh": "strong"},
        {"rand_augment": 9},
    ],
    ids=str,
)
def test_batches_are_the_cpus(settings):
    pixels = torch.randint(256, (32, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    splits = (Split(pixels, torch.zeros(32).long()).on(torch.device(device)) for device in DEVICES)
    here, there = (
        Augmentation(**settings)(split.take(torch.arange(32)), torch.Generator().manual_seed(0))
        for split in splits
    )
    assert (
        there.is_cuda and ((there.cpu() - here).abs() > 1e-4).float().mean() < 0.01
    )  # Levels can round apart.


@pytest.mark.parametrize("name", ["ra_wrn_micro", "ra_edge_s", "robust_resnet_a1"])
def test_gradients_are_the_cpus_in_the_layout_that_training_takes(name):
    torch.manual_seed(0)
    model, images, found = RaNet(name).eval().double(), torch.rand(2, 3, 32, 32).double(), []
    for device in map(torch.device, DEVICES):
        is_last = device.type == "cuda" and prefers_channels_last(model, device)
        layout = torch.channels_last if is_last else torch.contiguous_format
        x = images.to(device, memory_format=layout, copy=True).requires_grad_()
        loss = F.cross_entropy(model.to(device, memory_format=layout)(x), torch.arange(2, device=device))
        found.append(torch.autograd.grad(loss, x)[0].cpu())
    assert (found[1] - found[0]).norm() < 1e-6 * found[0].norm()


@pytest.mark.parametrize(
    "settings",
    [
        {"suite": "fast"},
        {"suite": "pgd"},
        {"suite": "aa-compact"},
        {"suite": "curve"},
        {"norm": "L2", "eps": 0.6},
        {"norm": "L1", "eps": 2.0},
        {"target": 3, "eps": 0.25},
        {"mask": torch.eye(8), "eps": 0.5},
    ],
    ids=lambda settings: "-".join(settings) if "suite" not in settings else settings["suite"],
)
def test_verdicts_are_the_cpus(trained, digit_batch, settings):
    here, there = (
        evaluate(trained.to(device), *digit_batch, samples=60, **{"eps": 0.15} | settings)
        for device in DEVICES
    )
    assert torch.equal(here.clean, there.clean) and (here.robust != there.robust).sum() <= 1
    assert 0 < there.robust.sum() < there.clean.sum() and there.warnings == here.warnings


@pytest.mark.parametrize(
    "defence",
    [lambda x: (16 * x).round() / 16, lambda x: x + 0.03 * torch.randn_like(x)],
    ids=["masked", "random"],
)
def test_a_defence_is_attacked_as_on_the_cpu(trained, digit_batch, defence):
    model = Then(trained, before=defence).eval()
    here, there = (
        evaluate(model.to(device), *digit_batch, eps=0.2, samples=40, random_draws=8) for device in DEVICES
    )
    assert there.robust_accuracy == pytest.approx(here.robust_accuracy, abs=0.08)
    assert there.robust_accuracy < there.clean_accuracy - 0.2


@pytest.mark.parametrize(
    "settings",
    [
        "method.steps=1 trainer.precision=32-true",
        "method.steps=1 trainer.precision=bf16-mixed data.cutmix=1",
        "method.steps=1 trainer.precision=16-mixed",
        "method=trades method.steps=1 method.awp_gamma=0.005 averaging.decay=0.9",
        "method=sprint optimizer=muon trainer.precision=auto",
        "method=fgsm_pgi",
        "method=distill optimizer=scaled_adamw optimizer.lr=0.02",
    ],
)
def test_training_learns_and_the_cpu_opens_its_weights(ra, digit_batch, settings):
    ra("train", *(each for each in ON_GPU if not each.startswith("method.")), *settings.split())
    result = Result.load("run/result.json")
    assert result.robust_accuracy > 0.4 and result.protocol["hardware"] == torch.cuda.get_device_name(0)
    again = evaluate(load_model("run"), *digit_batch, eps=0.01, samples=50, suite="pgd")
    assert (again.clean != result.clean).sum() <= 1


def test_a_run_goes_on_and_is_scored_again(ra):
    ra("train", *ON_GPU)
    ra("train", *ON_GPU, "trainer.max_epochs=5", "extend_from=run", "output_dir=longer")
    ra("eval", "checkpoint=longer", "samples=20", "save_adversarial=png", "eps=0.2", "output_dir=scored")
    assert Result.load("scored/result.json").png_files["written"] > 0


def test_latency_is_measured():
    latency = measure_latency(RaNet(TINY).to("cuda"), (1, 8, 8), batch_size=4, seconds=0.1)
    assert latency.milliseconds > 0 and latency.hardware == torch.cuda.get_device_name(0)


@pytest.mark.parametrize("kind", [MART, functools.partial(SAT, attack="apgd")])
def test_cuda_graphs_take_the_same_steps(digits, kind, caplog):
    start, losses = RaNet(TINY), []
    for speed in (Speed(), Speed(compile="cuda_graphs")):
        method = kind(copy.deepcopy(start), eps=0.1, steps=2, seed=0)
        fit(method, ImageData(digits, batch_size=64), callbacks=[speed], max_epochs=1, accelerator="cuda")
        losses.append(float(method.trainer.callback_metrics["train_loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert "runs uncompiled" not in caplog.text
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
