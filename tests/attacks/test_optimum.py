"""Attacks against answers that are known: closed forms on linear models, and reference libraries."""

import pytest
import torch
import torch.nn.functional as F
import torchattacks
from pyautoattack.autopgd_base import APGDAttack
from support import Then, linear_model

from ra_blocks.attacks import APGD, FGSM, PGD, Fast, TorchAttack, apgd
from ra_blocks.attacks.norms import get_norm


def seeded():
    return torch.Generator().manual_seed(0)


def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


@pytest.mark.parametrize(
    "attack",
    [
        FGSM(0.1),
        PGD(0.1),
        PGD(0.1, steps=1),
        PGD(0.1, steps=3, restarts=2),
        APGD(0.1, steps=10, early_stop=False),
    ],
)
def test_linf_optimum_of_a_linear_model(attack):
    model, x, y = linear_model(48, 2), torch.rand(16, 3, 4, 4), torch.arange(16) % 2
    weight = model[1].weight.detach()
    best = (x + 0.1 * (weight[1 - y] - weight[y]).sign().view_as(x)).clamp(0, 1)
    torch.testing.assert_close(attack(model, x, y, generator=seeded()), best)


@pytest.mark.parametrize(
    "attack",
    [FGSM(0.2, norm="L2"), PGD(0.2, norm="L2", steps=60), APGD(0.2, norm="L2", steps=30, early_stop=False)],
)
def test_l2_optimum_of_a_linear_model(attack):
    model, x, y = linear_model(48, 2), 0.3 + 0.4 * torch.rand(16, 3, 4, 4), torch.arange(16) % 2
    weight = model[1].weight.detach()
    best = x + 0.2 * F.normalize(weight[1 - y] - weight[y]).view_as(x)
    torch.testing.assert_close(attack(model, x, y, generator=seeded()), best, atol=2e-4, rtol=0)


def test_the_kl_attack_ends_at_one_of_the_two_extremes():
    model, x = linear_model(48, 2), 0.3 + 0.4 * torch.rand(16, 3, 4, 4)
    direction = (model[1].weight[1] - model[1].weight[0]).sign()
    change = PGD(0.1, loss="kl")(model, x, torch.zeros(16).long(), generator=seeded()) - x
    torch.testing.assert_close((change.flatten(1) @ direction).abs(), torch.full((16,), 4.8))


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("kind", [Fast, APGD])
def test_targeted_attacks_break_exactly_the_breakable_images(kind, classes, norm):
    model, x, eps = (
        linear_model(48, classes),
        0.3 + 0.4 * torch.rand(200, 3, 4, 4),
        {"Linf": 0.012, "L2": 0.07}[norm],
    )
    with torch.no_grad():
        model[1].bias.sub_(model(x).mean(0))
        logits, weight = model(x), model[1].weight
        y = logits.argmax(1)
        reach = eps * (weight[None] - weight[y][:, None]).norm(1 if norm == "Linf" else 2, dim=2)
        robust = ((logits + reach).scatter(1, y[:, None], -1e9).amax(1) < logits.amax(1)).tolist()
    attack = (
        Fast(eps, norm=norm, batch_size=32)
        if kind is Fast
        else APGD(eps, norm=norm, loss="targeted", steps=40)
    )
    assert 10 < sum(robust) < 190
    assert (model(attack(model, x, y, generator=seeded())).argmax(1) == y).tolist() == robust


def test_the_margin_loss_stops_one_step_past_the_boundary():
    model, x = linear_model(48, 2), 0.3 + 0.4 * torch.rand(64, 3, 4, 4)
    y, gaps = model(x).argmax(1), model(x).diff()[:, 0].abs()
    per_step = 0.01 * model[1].weight.diff(dim=0).abs().sum()
    steps = (gaps / per_step).ceil().clamp(max=20)
    found = PGD(0.2, step_size=0.01, loss="cw", start="clean")(model, x, y)
    torch.testing.assert_close((found - x).flatten(1).abs().amax(1), 0.01 * steps)
    assert steps.min() < 20


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (PGD(0.15), lambda model: torchattacks.PGD(model, 0.15, 0.15 / 4, 20)),
        (PGD(0.7, norm="L2"), lambda model: torchattacks.PGDL2(model, 0.7, 0.7 / 4, 20)),
        (FGSM(0.15), lambda model: torchattacks.FGSM(model, 0.15)),
        (
            PGD(0.15, steps=10),
            lambda model: lambda x, y: TorchAttack(0.15, name="PGD")(model, x, y),
        ),
    ],
)
def test_agreement_with_torchattacks(trained, digit_batch, ours, theirs):
    """Random starts move a count by a few images, so both sides are means of ten."""
    x, y = digit_batch
    torch.manual_seed(0)
    expected = sum(accuracy(trained, theirs(trained)(x, y), y) for _ in range(10)) / 10
    assert 0.2 < expected < 0.85
    generator = seeded()
    found = sum(accuracy(trained, ours(trained, x, y, generator=generator), y) for _ in range(10)) / 10
    assert found == pytest.approx(expected, abs=0.01)


def test_apgd_judges_progress_at_the_published_steps():
    assert list(apgd.checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.15), ("L2", 0.7)])
def test_apgd_walks_the_references_path_from_the_same_start(trained, digit_batch, norm, eps):
    """In float64. Once a loss has settled, float32's rounding would decide whether it still rises."""
    x, y = digit_batch[0][:64].double(), digit_batch[1][:64]
    trained = Then(trained.double(), after=torch.Tensor.float).eval()
    reference = APGDAttack(trained, n_iter=30, norm=norm, eps=eps, device="cpu")
    reference.init_hyperparam(x)
    start = (x + get_norm(norm).on_sphere(eps, x, seeded())).clamp(0, 1)
    expected = reference.attack_single_run(x, y, x_init=start)[0]
    found = APGD(eps, norm=norm, steps=30, early_stop=False)(trained, x, y, generator=seeded())
    losses = [F.cross_entropy(trained(images), y, reduction="none") for images in (found, expected)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-5)
