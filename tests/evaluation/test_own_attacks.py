"""Attacks and suites that the caller brings, and which the evaluation does not trust."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from ra_blocks import InputError, Result, Suite, evaluate
from ra_blocks.attacks import FGSM, PGD, Attack
from ra_blocks.evaluation.evaluator import Evaluator


@pytest.fixture
def few(digit_batch):
    return tuple(tensor[:40] for tensor in digit_batch)


class Inverts(Attack):
    def perturb(self, model, images, labels, generator):
        return 1 - images


def test_a_list_of_attacks_is_held_to_the_budget(trained, digit_batch):
    attacks = [Inverts(0.1), FGSM(0.1), PGD(0.1, steps=2), PGD(0.1, steps=10)]
    result = evaluate(trained, *digit_batch, suite=attacks)
    result.save("result.json")
    assert [a["name"] for a in Result.load("result.json").attacks] == ["Inverts", "FGSM", "PGD-1", "PGD-2"]
    assert result.eps == 0.1 and "Inverts returned" in result.warnings[0]
    alone = evaluate(trained, *digit_batch, suite=FGSM(0.1))
    attacked = FGSM(0.1)(trained, *digit_batch)
    assert torch.equal(alone.robust, alone.clean & (trained(attacked).argmax(1) == digit_batch[1]))
    assert (result.robust <= alone.robust).all() and result.robust_accuracy > 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": [FGSM(0.1), FGSM(0.2)]}, "one budget"),
        ({"suite": FGSM(0.1), "eps": 0.2}, "one budget"),
        ({"suite": [], "eps": 0.1}, "an empty list"),
        ({"suite": [print], "eps": 0.1}, "subclass"),
    ],
)
def test_bad_attacks_are_refused(trained, digit_batch, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(trained, *digit_batch, **options)


@pytest.mark.parametrize("cheat", [lambda x: 1 - x, lambda x: x * torch.nan, lambda x: x + 5])
def test_the_evaluator_does_not_take_an_attacks_word(trained, few, cheat):
    class Cheat(Attack):
        def perturb(self, model, images, labels, generator):
            return cheat(images)

    evaluator = Evaluator(trained, *few, seed=0, batch_size=16)
    evaluator.run("cheat", Cheat(1e-4))
    assert (
        torch.equal(evaluator.robust, evaluator.clean)
        and evaluator.outside_budget["cheat"] == evaluator.clean.sum()
    )


def test_a_foreign_attack_without_a_budget_is_held_to_ours(trained, few):
    result = evaluate(
        trained, *few, eps=0.01, suite="torchattacks", attack="DeepFool", attack_args={"steps": 5}
    )
    assert result.robust_accuracy > 0.8 and "outside the budget" in result.warnings[0]


def test_a_suite_whose_options_are_not_plain_data_can_be_resumed_and_saved(trained, few):
    @dataclasses.dataclass(frozen=True)
    class Mine(Suite):
        folder: Path = Path("patches")
        order: float = math.inf
        weight: float = np.float32(0.5)

        def attacks(self, conditions):
            return {"fgsm": FGSM(conditions.threat.eps)}

    evaluate(trained, *few, eps=0.1, suite=Mine(), checks="none", progress_dir="progress").save("mine.json")
    options = Result.load("mine.json").protocol["options"]
    assert options == {"folder": "patches", "order": "Infinity", "weight": 0.5}
    with pytest.raises(InputError, match="other options"):
        evaluate(trained, *few, eps=0.1, suite=Mine(Path("others")), progress_dir="progress")


def test_one_number_for_budgets_is_refused_by_a_suite_that_has_none(trained, few):
    class Unattacked(Suite):
        has_budget = False

    with pytest.raises(InputError, match="budgets must be a list"):
        evaluate(trained, *few, suite=Unattacked(), budgets=0.1)
