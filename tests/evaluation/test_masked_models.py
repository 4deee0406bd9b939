"""`fast` on models that hide their gradients, against APGD through a twin that does not."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import Then
from torch import nn

from benchmarks import defences
from ra_blocks import Result, evaluate
from ra_blocks.attacks import APGD

EPS = 0.15


@pytest.fixture
def batch(digit_batch):
    return tuple(tensor[:80] for tensor in digit_batch)


def broken_through(twin, model, images, labels):
    """Which images are misclassified by `model`, as they are or after APGD on `twin`."""
    attacked = APGD(EPS, steps=30, early_stop=False)(
        twin, images, labels, generator=torch.Generator().manual_seed(0)
    )
    return (model(images).argmax(1) != labels) | (model(attacked).argmax(1) != labels)


def missed(model, images, labels, breakable):
    """How many `breakable` images `fast` leaves. The others would take most of its time, and show nothing."""
    assert breakable.sum() > 20
    return evaluate(model, images[breakable], labels[breakable], eps=EPS).robust.sum()


def jpeg(images):
    decoded = []
    for pixels in (images.detach()[:, 0] * 255).round().byte().numpy():
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        decoded.append(np.array(Image.open(file)))
    return torch.tensor(np.stack(decoded))[:, None] / 255


class Backwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


LEVELS = torch.linspace(0, 1, 33)
INPUT_STEPS = {
    "8 bits": defences.eight_bits,
    "a cast to bytes": lambda x: (x * 255).to(torch.uint8).float() / 255,
    "a remainder": lambda x: x - x % (1 / 64),
    "two rows rounded": lambda x: torch.cat([defences.eight_bits(x[:, :, :2]), x[:, :, 2:]], 2),
    "a lookup": lambda x: LEVELS[torch.bucketize(x.contiguous(), LEVELS).clamp(max=32)],
    "the nearest level": lambda x: LEVELS[(x[..., None] - LEVELS).abs().argmin(-1)],
    "a thermometer": lambda x: (x[..., None] > LEVELS[1:]).float().mean(-1),
    "a clamp": lambda x: x.clamp(0, 1),
    "a tight clamp": lambda x: x.clip(0.03, 0.97),
    "detach": torch.Tensor.detach,
    "no_grad": torch.no_grad()(lambda x: x * 1),
    "NumPy": lambda x: torch.from_numpy(np.round(x.detach().numpy(), 2)),
    "JPEG": jpeg,
    "a false backward pass": Backwards.apply,
    "a fine ripple": lambda x: x + 1e-3 * torch.sin(1e4 * x),
}
OUTPUT_STEPS = {
    "sigmoid": lambda z: (30 * z).sigmoid(),
    "tanh": lambda z: (z - z.amax(1, keepdim=True).detach()).mul(20).tanh(),
    "rounded logits": lambda z: (4 * z).round(),
    "detached logits": torch.Tensor.detach,
    "one-hot": lambda z: F.one_hot(z.argmax(1), 10).float(),
    "the winner alone": lambda z: (z == z.amax(1, keepdim=True)).float(),
}


@pytest.mark.parametrize("name", [*INPUT_STEPS, *OUTPUT_STEPS])
def test_a_step_before_or_after_the_network(trained, batch, name):
    step = {"before": INPUT_STEPS[name]} if name in INPUT_STEPS else {"after": OUTPUT_STEPS[name]}
    model = Then(trained, **step).eval()
    breakable = broken_through(trained, model, *batch)
    assert breakable.sum() < 60 and missed(model, *batch, breakable) <= 1


def winners(x):
    return x * (x >= x.topk(12, 1).values[:, -1:])


def scattered_winners(x):
    values, places = x.topk(12, 1)
    return torch.zeros_like(x).scatter(1, places, values)


@pytest.mark.parametrize("step", [winners, scattered_winners, torch.round, lambda x: F.hardshrink(x, 0.7)])
def test_a_step_inside_the_network(trained, batch, step):
    model, twin = (
        nn.Sequential(*trained[:3], defences.Step(step, straight_through), trained[3]).eval()
        for straight_through in (False, True)
    )
    breakable = max((broken_through(surrogate, model, *batch) for surrogate in (twin, trained)), key=sum)
    assert missed(model, *batch, breakable) <= 1


def test_mean_sparse(trained, digit_batch, batch):
    model, twin = defences.mean_sparse(trained, digit_batch[0], threshold=0.4)
    assert missed(model, *batch, broken_through(twin, model, *batch)) == 0


def test_the_record_says_what_each_stage_gained(trained, batch):
    result = evaluate(Then(trained, before=defences.eight_bits), *batch, eps=EPS)
    result.save("result.json")
    stages = Result.load("result.json").metrics["stages"]
    assert sum(stage["broken"] for stage in stages.values()) == result.clean.sum() - result.robust.sum()
    assert stages["gradient"]["tried"] == result.clean.sum() and stages["bpda"]["broken"] > 10
    assert 0.9 * result.passes < sum(stage["passes"] for stage in stages.values()) < result.passes


def test_bpda_leaves_the_model_as_it_was(trained, batch):
    model = Then(trained, before=defences.eight_bits).eval()
    untouched = copy.deepcopy(model)
    evaluate(model, *batch, eps=EPS, samples=10)
    x = batch[0].requires_grad_()
    assert torch.equal(model(x), untouched(x)) and not torch.autograd.grad(model(x).sum(), x)[0].any()
