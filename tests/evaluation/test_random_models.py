import random

import numpy as np
import pytest
import torch
from pyautoattack import AutoAttack
from support import Then, linear_model, random_images, snapshot
from torch import nn

from benchmarks.defences import with_input_noise
from ra_blocks import Result, evaluate
from ra_blocks.evaluation.evaluator import is_random

OWN = torch.Generator()
NOISE = {
    "for each value": lambda z: z + 0.1 * torch.randn_like(z),
    "one coin": lambda z: z + torch.randint(2, ()),
    "a rare coin": lambda z: z + (torch.rand(()) < 0.05),
    "Python's": lambda z: z + random.choice([0, 1]),
    "NumPy's": lambda z: z + np.random.randint(2),
    "a generator of its own": lambda z: z + torch.randint(2, (), generator=OWN),
}


@pytest.mark.parametrize("kind", NOISE)
def test_noise_is_found_with_every_seed(trained, digit_batch, kind):
    for seed in range(20):
        for seeder in (torch.manual_seed, random.seed, np.random.seed, OWN.manual_seed):
            seeder(seed)
        assert is_random(Then(trained, NOISE[kind]), digit_batch[0][:1])


def test_a_draw_that_changes_nothing_is_no_noise(trained, digit_batch):
    assert not is_random(Then(trained, lambda z: z + 0 * torch.rand(())), digit_batch[0][:1])


@pytest.mark.parametrize("suite", ["fast", "pgd"])
def test_the_accuracy_is_the_expectation_at_the_worst_point(suite):
    """With Gaussian noise before a linear model, an image is correct in a share Φ(margin / spread)."""
    model, x, eps, std = linear_model(16, 2), 0.3 + 0.4 * random_images(200, 1, 4, 4), 0.02, 0.1
    with torch.no_grad():
        model[1].bias.sub_(model(x).mean(0))
        y, gap, weight = model(x).argmax(1), model(x).diff()[:, 0].abs(), model[1].weight.diff(dim=0)
        shares = [
            torch.special.ndtr((gap - e * weight.abs().sum()) / (std * weight.norm())) for e in (0, eps)
        ]
    result = evaluate(with_input_noise(model, std), x, y, eps=eps, suite=suite)
    assert [result.clean_accuracy, result.robust_accuracy] == pytest.approx(
        [share.mean().item() for share in shares], abs=0.025
    )
    assert result.protocol["random_draws"] == 20 and "with EOT" in repr(result)


def test_it_repeats_survives_its_file_and_leaves_the_random_state(trained, digit_batch):
    model = nn.Sequential(with_input_noise(trained, 0.1))
    before = snapshot(model)
    first, second = (
        evaluate(model, *digit_batch, eps=0.1, samples=20, random_draws=4, budgets=[0.2]) for _ in range(2)
    )
    first.save("result.json")
    assert snapshot(model) == before
    assert torch.equal(Result.load("result.json").robust_shares, second.robust_shares)
    assert first.curve[0]["robust_accuracy"] == first.robust_accuracy > first.curve[1]["robust_accuracy"]


def test_against_autoattack_rand(trained, digit_batch):
    model, (x, y) = with_input_noise(trained, 0.1), (tensor[:60] for tensor in digit_batch)
    attack = AutoAttack(model, eps=0.15, version="rand", seed=0)
    attacked = attack.run_standard_evaluation(x, y, batch_size=60)[0]
    reference = np.mean([(model(attacked).argmax(1) == y).float().mean().item() for _ in range(50)])
    fast, standard = (evaluate(model, x, y, eps=0.15, suite=suite) for suite in ("fast", "autoattack"))
    assert 0.2 < fast.robust_accuracy <= reference + 0.02
    assert [attack["name"] for attack in standard.attacks] == ["apgd-ce", "apgd-dlr"]
    assert standard.robust_interval[0] < reference
