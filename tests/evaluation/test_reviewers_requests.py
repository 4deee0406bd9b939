"""L1, transfer, attacks that the caller brings, and the worst class."""

import pytest
import torch
from pyautoattack import AutoAttack
from scipy.optimize import linprog
from support import Then, linear_model, random_images, smooth_mlp

from ra_blocks import InputError, Result, evaluate
from ra_blocks.attacks import FGSM, PGD, Attack


@pytest.mark.parametrize("suite", ["pgd", "fast", "autoattack"])
def test_l1_breaks_what_a_linear_programme_can(suite):
    model, x, eps = linear_model(36, 2), random_images(30, 1, 6, 6), 0.6
    with torch.no_grad():
        model[1].bias.sub_(model(x).mean(0))
        y, gaps, weight = model(x).argmax(1), model(x).diff()[:, 0].abs(), model[1].weight.detach()

    def reach(image, label):
        towards = weight[1 - label] - weight[label]
        room = torch.where(towards > 0, 1 - image.flatten(), image.flatten())
        return -linprog(-towards.abs().numpy(), [[1] * 36], [eps], bounds=[(0, r) for r in room.tolist()]).fun

    robust = [reach(image, label) < gap for image, label, gap in zip(x, y, gaps.tolist(), strict=True)]
    result = evaluate(model, x, y, eps=eps, norm="L1", suite=suite)
    assert 5 < sum(robust) < 25 and result.robust.tolist() == robust
    assert not any("outside the budget" in warning for warning in result.warnings)


def test_l1_beside_the_reference(trained, digit_batch):
    x, y = (tensor[:60] for tensor in digit_batch)
    attack = AutoAttack(trained, norm="L1", eps=1, seed=0)
    attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    reference = (attack.run_standard_evaluation(x, y, batch_size=60)[1] == y).sum()
    fast, pgd = (evaluate(trained, x, y, eps=1, norm="L1", suite=s).robust.sum() for s in ("fast", "pgd"))
    assert 10 < reference < 50 and fast <= reference + 1 and pgd <= reference + 4


def test_transfer_asks_only_the_source_for_gradients(trained, digit_batch):
    def without_gradients(images):
        assert not (images.requires_grad and len(images) > 1)
        return images

    direct = evaluate(trained, *digit_batch, eps=0.15, suite="pgd", checks="none")
    model = Then(trained, before=without_gradients)
    twin, stranger = (
        evaluate(model, *digit_batch, eps=0.15, suite="transfer", source=source, steps=20)
        for source in (trained, smooth_mlp(seed=1))
    )
    assert twin.robust_accuracy == pytest.approx(direct.robust_accuracy, abs=0.03)
    assert stranger.robust_accuracy > twin.robust_accuracy + 0.2
    assert twin.protocol["options"] != stranger.protocol["options"]


@pytest.mark.parametrize(
    ("source", "message"), [(None, "needs source"), ("run", "load_model"), (smooth_mlp(5), "has 5 classes")]
)
def test_a_bad_source_is_refused(trained, digit_batch, source, message):
    with pytest.raises(InputError, match=message):
        evaluate(trained, *digit_batch, eps=0.1, suite="transfer", source=source)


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


def test_the_worst_class():
    images = torch.tensor([[0.9, 0.1], [0.55, 0.45], [0.1, 0.9], [0.2, 0.8], [0.45, 0.55], [0.0, 1.0]])
    result = evaluate(lambda x: x, images, [0, 0, 1, 1, 1, 1], eps=0.1)
    assert result.class_accuracies == {0: 0.5, 1: 0.75} and result.to_dict()["worst_class_accuracy"] == 0.5
