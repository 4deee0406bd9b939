"""A model whose gate sends bright-topped images to an expert that is always wrong. No gradient shows it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Then, linear_model
from torch import nn

from ra_blocks import InputError, evaluate

EPS, LIMIT = 0.05, 0.38
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


def gate(x):
    """Positive where the wrong expert answers."""
    return 10 * (x[:, 0, :2].mean((1, 2)) - LIMIT)


def scores(x):
    return torch.stack([0 * gate(x), gate(x)], 1)


def chosen(z, index):
    return torch.stack([z, -z], 1)[torch.arange(len(z)), index]


def divided(z, x):
    out, rows = z.clone(), gate(x) > 0
    out[rows] = -z[rows]
    return out


FORMS = {
    "argmax": lambda z, x: chosen(z, scores(x).argmax(1)),
    "min": lambda z, x: chosen(z, (-scores(x)).min(1).indices),
    "top-k": lambda z, x: chosen(z, scores(x).softmax(1).topk(1).indices[:, 0]),
    "argsort": lambda z, x: chosen(z, scores(x).argsort(1)[:, -1]),
    "one-hot": lambda z, x: (F.one_hot(scores(x).argmax(1), 2)[..., None] * torch.stack([z, -z], 1)).sum(1),
    "no_grad": lambda z, x: chosen(z, torch.no_grad()(lambda: scores(x).argmax(1))()),
    "a cast": lambda z, x: chosen(z, (gate(x).sigmoid() + 0.5).long()),
    "buckets": lambda z, x: chosen(z, torch.bucketize(gate(x), torch.zeros(1))),
    "a sorted search": lambda z, x: chosen(z, torch.searchsorted(torch.zeros(1), gate(x))),
    "a steep softmax": lambda z, x: ((1e4 * scores(x)).softmax(1)[..., None] * torch.stack([z, -z], 1)).sum(
        1
    ),
    "a divided batch": divided,
    "a loop": lambda z, x: torch.stack(
        [-own if gate(image[None]) > 0 else own for own, image in zip(z, x, strict=True)]
    ),
    "NumPy": lambda z, x: chosen(z, torch.from_numpy(np.argmax(scores(x).detach().numpy(), 1))),
}


class Routed(nn.Module):
    def __init__(self, expert, form):
        super().__init__()
        self.expert, self.form = expert, form

    def forward(self, x):
        return self.form(self.expert(x), x)


@pytest.fixture
def sure(trained, digit_batch):
    """Images that stand without the gate, and which of them no change within the budget sends astray."""
    images, labels = (each[:40] for each in digit_batch)
    rows = evaluate(trained, images, labels, eps=EPS).robust & (gate(images) < 0)
    stands = gate((images[rows] + EPS).clamp(max=1)) < 0
    assert stands.sum() > 3 < (~stands).sum()
    return images[rows], labels[rows], stands


@pytest.mark.parametrize("form", [*FORMS, "traced"])
def test_fast_changes_the_choice_wherever_the_budget_allows(trained, sure, form):
    images, labels, stands = sure
    model = Routed(trained, FORMS.get(form, FORMS["argmax"])).eval()
    if form == "traced":
        model = torch.jit.trace(Routed(trained, FORMS["one-hot"]).eval(), images)
    result = evaluate(model, images, labels, eps=EPS)
    assert torch.equal(result.robust, stands) and result.is_suspect == (form == "NumPy")


def test_the_curve_finds_the_distance_to_the_choice(trained, sure):
    images, labels, stands = sure
    result = evaluate(
        Routed(trained, FORMS["argmax"]), images[~stands], labels[~stands], eps=EPS, suite="curve"
    )
    least = -gate(images[~stands]) / 10  # More where a pixel is white already.
    assert (result.distances >= 0.99 * least).all() and (result.distances <= 1.3 * least).all()


def test_a_suite_that_does_not_attack_the_choice_is_suspect(trained, sure):
    result = evaluate(Routed(trained, FORMS["argmax"]), *sure[:2], eps=EPS, suite="pgd")
    assert "masked_gradients" in result.warning_codes.values()


@pytest.mark.parametrize(
    "form",
    [
        lambda z, x: z + 0.01 * x[:, 0].argmax(2).float().mean(1, keepdim=True) * torch.arange(10),
        lambda z, x: z + 1e-6 * x.flatten(1).repeat(1, 2).argsort(1)[:, :1] * torch.arange(10),
        lambda z, x: chosen(z, (x.flatten(1)[:, :40] > 2).any(1).long()),
    ],
)
def test_more_choices_than_can_be_attacked_are_suspect(trained, sure, form):
    result = evaluate(Routed(trained, form), sure[0][:2], sure[1][:2], eps=EPS)
    assert "hard_choices" in result.warning_codes.values() and result.is_suspect


@pytest.mark.parametrize(
    ("form", "is_suspect"),
    [
        (lambda z, x: z + torch.from_numpy(np.sin(x.detach().flatten(1).numpy()[:, 20:30])), True),
        (lambda z, x: chosen(z, torch.from_numpy(x.detach().numpy().sum((1, 2, 3)) > 60).long()), True),
        (
            lambda z, x: (
                z
                * z.sigmoid().sigmoid()
                * z.sigmoid().add(1).sigmoid()
                * z.sigmoid().add(2).sigmoid()
                * z.exp().add(9).sigmoid()
            ).softmax(1),
            False,
        ),
        (lambda z, x: (z, z.repeat(1, 9).argmax(1)), False),
        (lambda z, x: z + 0 * len([x.mean().item()]), False),
        (lambda z, x: z - z.max(1, keepdim=True).values, False),
    ],
)
def test_only_what_acts_outside_torch_is_suspect(trained, sure, form, is_suspect):
    result = evaluate(Routed(trained, form), *sure[:2], eps=EPS)
    assert ("outside_torch" in result.warning_codes.values()) == is_suspect == result.is_suspect


@pytest.mark.parametrize(
    "first",
    [
        nn.BatchNorm2d(1, track_running_stats=False),
        Then(nn.Identity(), lambda x: x - x.mean(0)),
        nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, track_running_stats=False)),
    ],
)
def test_a_model_that_uses_its_batchs_statistics_is_refused(digit_batch, first):
    with pytest.raises(InputError, match="depends on the rest of its batch"):
        evaluate(nn.Sequential(first, linear_model(64, 10)), *digit_batch, eps=EPS)


def test_a_model_that_takes_one_image_at_a_time(trained, sure):
    images, labels, stands = sure
    model = Routed(trained, lambda z, x: -z if gate(x) > 0 else z)
    assert torch.equal(evaluate(model, images[:10], labels[:10], eps=EPS, batch_size=1).robust, stands[:10])
