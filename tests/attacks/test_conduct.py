"""What every attack owes its caller."""

import dataclasses
import math

import pytest
import torch
from support import TINY, Then, linear_model, random_images, snapshot
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ra_blocks import InputError, RaNet
from ra_blocks.attacks import APGD, FGSM, PGD, Attack, Fast, TorchAttack
from ra_blocks.attacks.adapters import Square
from ra_blocks.attacks.attack import changed
from ra_blocks.attacks.norms import format_eps, parse_eps

ATTACKS = [
    FGSM(0.1),
    PGD(0.1, steps=2, restarts=2, early_stop=True),
    PGD(0.5, norm="L2", steps=2, loss="kl", start="gaussian", batchnorm="batch"),
    APGD(0.1, steps=3, loss="targeted", targets=2),
    APGD(0.5, norm="L2", steps=3),
    Fast(0.1),
    Square(0.1, queries=3),
    TorchAttack(0.1, name="APGD", args={"steps": 2}),
    TorchAttack(0.1, name="PGD", args={"steps": 2}, batchnorm="batch"),
    TorchAttack(0.1, name="FAB", args={"steps": 2}),
]
each_attack = pytest.mark.parametrize(
    "attack", ATTACKS, ids=lambda a: f"{type(a).__name__}-{a.norm}-{a.batchnorm}"
)


@pytest.fixture
def case():
    """A model in mid-training: gradients set, one layer frozen and one BatchNorm held in eval mode."""
    torch.manual_seed(0)
    model, x = RaNet(TINY, drop_rate=0.1), torch.rand(6, 1, 8, 8)
    model(x).sum().backward()
    y = model.eval()(x).argmax(1)
    model.train().norm.eval()
    model.stem.requires_grad_(False)
    return model, x, y


@each_attack
def test_no_trace_and_within_budget(attack, case):
    model, x, y = case
    before, original = snapshot(model), x.clone()
    found = attack(model, x, y)
    assert snapshot(model) == before and torch.equal(x, original) and not x.requires_grad
    assert (found - x).flatten(1).norm(
        math.inf if attack.norm == "Linf" else 2, dim=1
    ).max() <= attack.eps + 1e-6
    assert found.min() >= 0 and found.max() <= 1 and not found.requires_grad


@each_attack
def test_no_trace_after_an_exception(attack, case):
    model, x, y = case
    failing = Then(model, after=lambda logits: logits[torch.randint(2, (1,)) + 99])
    before = snapshot(failing)
    with pytest.raises(IndexError):
        attack(failing, x, y)
    assert snapshot(failing) == before


@each_attack
def test_inference_mode_changes_nothing(attack, case):
    model, x, y = case
    model.head.drop.p = 0
    expected = attack(model, x, y, generator=torch.Generator().manual_seed(1))
    with torch.inference_mode():
        assert torch.equal(
            attack(model, x.clone(), y.clone(), generator=torch.Generator().manual_seed(1)), expected
        )


@pytest.mark.parametrize(
    ("mode", "training", "updates"), [("eval", False, 0), ("batch", True, 0), ("train", True, 3)]
)
def test_batchnorm_mode_is_the_one_asked_for(mode, training, updates):
    model, seen = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten()), set()
    model[0].register_forward_hook(lambda module, *_: seen.add(module.training))
    PGD(0.1, steps=3, batchnorm=mode)(model, torch.rand(4, 1, 2, 2), torch.arange(4))
    assert seen == {training} and model[0].num_batches_tracked == updates


def test_each_call_draws_new_noise(case):
    assert not torch.equal(*(PGD(0.1, steps=1, step_size=0.01)(*case) for _ in range(2)))


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_flat_and_nan_gradients_give_valid_images(case, norm):
    model, x, y = case
    for after in (lambda z: z * 0, lambda z: z * math.nan, lambda z: z.detach()):
        assert PGD(0.1, norm=norm, steps=2)(Then(model, after), x, y).isfinite().all()


def test_budgets_are_parsed_without_eval():
    assert parse_eps("8/255") == parse_eps(" 8 / 255 ") == 8 / 255
    assert [format_eps(eps) for eps in (8 / 255, 0.2, 0.15, 0.0)] == ["8/255", "0.2", "0.15", "0"]
    assert parse_eps(3, "L2") == 3
    for bad in (-0.1, math.nan, math.inf, "1/0", "2**-3", "__import__('os')", True, None):
        with pytest.raises(ValueError, match=r"eps must be|Set eps"):
            parse_eps(bad)
    for big, norm in ((8, "Linf"), (1, "Linf"), (128, "L2")):
        with pytest.raises(ValueError, match=f"Did you mean {big}/255"):
            parse_eps(big, norm)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PGD(0.1, steps=0), "steps"),
        (lambda: PGD(0.1, step_size=2), "Did you mean 2/255"),
        (lambda: PGD(0.1, norm="linf"), "Did you mean 'Linf'"),
        (lambda: PGD(0.1, loss="kl", start="clean"), "no gradient"),
        (lambda: TorchAttack(0.1, name="MIFGSN"), "Did you mean 'MIFGSM'"),
        (lambda: TorchAttack(0.1, name="PGD", args={"stepz": 1}), "Did you mean 'steps'"),
        (lambda: PGD(0.1)(nn.Flatten(), torch.randn(9, 9), torch.arange(9)), "standardised"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_copy_with_another_budget_gets_its_own_step():
    assert dataclasses.replace(PGD(0.01), eps=0.2).settings() == PGD(0.2).settings()


def test_an_attack_of_your_own_draws_from_either_kind_of_generator(trained, digit_batch):
    class Noise(Attack):
        def perturb(self, model, images, labels, generator):
            return self.random_start(images, generator)

    images, labels = (values[:3] for values in digit_batch)
    for generator in (torch.Generator(), [torch.Generator() for _ in range(3)]):
        assert (
            0.09 < (Noise(0.1)(trained, images, labels, generator=generator) - images).abs().max() < 0.10001
        )


@pytest.mark.parametrize("attack", [PGD(0.1), FGSM(0.1), APGD(0.1, loss="targeted"), Fast(0.1)])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid()])
def test_a_network_with_one_output_is_a_classifier_of_two_classes(attack, shape, head):
    linear, images = linear_model(16, 1), 0.2 + 0.6 * random_images(40, 1, 4, 4)
    linear[1].bias.data -= linear(images).mean().detach()
    scores, model = linear(images)[:, 0], Then(linear, lambda z: head(z).view(shape))
    within_reach = scores.abs() < 0.05 * linear[1].weight.abs().sum()
    attacked = changed(attack, eps=0.05)(model, images, labels := (scores > 0).long())
    assert torch.equal((linear(attacked)[:, 0] > 0) != labels, within_reach) and 0 < within_reach.sum() < 40
    with pytest.raises(InputError, match="the model has 2 classes"):
        FGSM(0.1)(model, images, labels + 2)


def test_fast_accumulates_nothing_in_int64_which_mps_refuses(trained, digit_batch):
    types = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            types.update([args[0].dtype] if "scatter_reduce" in str(func) or "index_add" in str(func) else [])
            return func(*args, **(kwargs or {}))

    with Watch():
        Fast(0.1)(trained, *(each[:4] for each in digit_batch))
    assert types == {torch.int32, torch.float32}
