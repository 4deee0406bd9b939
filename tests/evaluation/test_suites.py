import pytest
import torch
from pyautoattack import AutoAttack
from support import TINY, Then, linear_model, snapshot
from torch import nn

from ra_blocks import RaNet, evaluate
from ra_blocks.attacks import Attack
from ra_blocks.evaluation.evaluator import Evaluator

SUITES = ["fast", "pgd", "aa-compact", "nares", "autoattack", "torchattacks"]


@pytest.fixture
def few(digit_batch):
    return tuple(tensor[:40] for tensor in digit_batch)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.15), ("L2", 0.6)])
def test_against_the_reference_autoattack(trained, digit_batch, norm, eps):
    x, y = (tensor[:100] for tensor in digit_batch)
    reference = (
        AutoAttack(trained, norm=norm, eps=eps, seed=0).run_standard_evaluation(x, y, batch_size=128)[1] == y
    )
    results = {
        s: evaluate(trained, x, y, eps=eps, norm=norm, suite=s) for s in ("autoattack", "aa-compact", "fast")
    }
    assert 20 <= reference.sum() <= 80
    assert torch.equal(results["autoattack"].robust, reference)
    assert [attack["name"] for attack in results["autoattack"].attacks] == [
        "apgd-ce",
        "apgd-t",
        "fab-t",
        "square",
    ]
    assert abs(results["aa-compact"].robust.sum() - reference.sum()) <= 2
    assert results["fast"].robust.sum() <= reference.sum() + 1
    assert results["fast"].passes * 100 <= results["autoattack"].passes


@pytest.mark.parametrize("suite", SUITES)
def test_at_eps_zero_robust_equals_clean(trained, few, suite):
    result = evaluate(trained, *few, eps=0, suite=suite)
    assert torch.equal(result.robust, result.clean)
    assert torch.equal(result.clean, trained(few[0]).argmax(1) == few[1])


def test_more_restarts_never_raise_accuracy(trained, digit_batch):
    options = {"eps": 0.15, "suite": "pgd", "steps": 1, "step_size": 0.1, "checks": "none"}
    one, two, six = (evaluate(trained, *digit_batch, restarts=n, **options).robust for n in (1, 2, 6))
    assert (one >= two).all() and (two >= six).all() and six.sum() < one.sum()


@pytest.mark.parametrize("suite", ["fast", "pgd"])
def test_batch_size_and_order_change_no_verdict(trained, digit_batch, suite):
    options = {"eps": 0.15, "suite": suite} | ({"steps": 1, "step_size": 0.1} if suite == "pgd" else {})
    flipped = evaluate(trained, *(tensor.flip(0) for tensor in digit_batch), batch_size=13, **options)
    assert torch.equal(evaluate(trained, *digit_batch, **options).robust, flipped.robust.flip(0))


@pytest.mark.parametrize("suite", ["fast", "pgd"])
def test_train_mode_scores_as_eval_mode_and_is_left_alone(few, suite):
    torch.manual_seed(0)
    model = RaNet(TINY, drop_rate=0.5)
    labels = model.eval()(few[0]).argmax(1)
    expected = evaluate(model, few[0], labels, eps=0.01, suite=suite)
    before = snapshot(model.train())
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        found = evaluate(model, few[0], labels, eps=0.01, suite=suite)
    assert snapshot(model) == before
    assert (
        found.clean.all() and torch.equal(found.robust, expected.robust) and found.passes == expected.passes
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("suite", ["fast", "aa-compact", "autoattack"])
def test_few_classes(classes, suite):
    model, x = linear_model(64, classes), torch.rand(12, 1, 8, 8)
    result = evaluate(model, x, model(x).argmax(1), eps=0.02, suite=suite)
    assert 0 < result.robust_accuracy < 1
    assert any(f"Reduced for {classes} classes" in warning for warning in result.warnings) == (
        suite != "fast"
    )


def test_a_curve_falls_and_leaves_the_headline_alone(trained, digit_batch):
    options = {"suite": "pgd", "checks": "none"}
    result = evaluate(trained, *digit_batch, eps=0.15, budgets=[0.25, "8/255", 0.1], **options)
    alone = [evaluate(trained, *digit_batch, eps=eps, **options) for eps in (8 / 255, 0.1, 0.15, 0.25)]
    assert torch.equal(result.robust, alone[2].robust)
    assert [p["robust_accuracy"] for p in result.curve] == pytest.approx(
        [r.robust_accuracy for r in alone], abs=0.006
    )


def test_nares_metrics_on_a_linear_model():
    model, x, eps = linear_model(64, 2), 0.3 + 0.4 * torch.rand(50, 1, 8, 8), 0.01
    with torch.no_grad():
        model[1].bias.sub_(model(x).mean(0))
        y, weight = torch.arange(50) % 2, model[1].weight
        change = eps * (weight[1 - y] - weight[y]).sign().view_as(x)
        before, after = model(x), model(x + change)
    metrics = evaluate(model, x, y, eps=eps, suite="nares").metrics
    for attack in ("fgsm", "pgd-20"):
        assert metrics[attack] == pytest.approx(
            {
                "robust_accuracy": (after.argmax(1) == y).float().mean().item(),
                "stable_accuracy": (after.argmax(1) == before.argmax(1)).float().mean().item(),
                "lipschitz": ((after - before).abs().sum(1) / eps).mean().item(),
            },
            rel=1e-3,
        )
    assert (
        metrics["aa-compact"]["robust_accuracy"]
        == metrics["pgd-cw-40"]["robust_accuracy"]
        == metrics["fgsm"]["robust_accuracy"]
    )


def test_passes_are_what_a_hook_on_the_model_counts(trained, few):
    sizes = []
    trained.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    trained.register_full_backward_hook(lambda _, __, gradients: sizes.append(len(gradients[0])))
    assert (
        evaluate(trained, *few, eps=0.1, batch_size=16).passes == sum(sizes) - 1
    )  # One image tries the model out.
    assert max(sizes) == 16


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


def test_models_without_parameters_or_image_shapes_work():
    result = evaluate(Then(nn.Identity()), torch.tensor([[0.9, 0.1], [0.55, 0.45]]), [0, 0], eps=0.1)
    assert result.robust.tolist() == [True, False]
