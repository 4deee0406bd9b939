import itertools
import json
from pathlib import Path

import pytest
import torch
from pyautoattack import AutoAttack
from scipy.optimize import linprog
from support import TINY, Then, linear_model, random_images, snapshot
from torch import nn

from ra_blocks import InputError, RaNet, evaluate
from ra_blocks.attacks import PGD
from ra_blocks.attacks.adapters import AutoAttackStage, Square

SUITES = ["fast", "pgd", "aa-compact", "nares", "autoattack", "torchattacks"]


@pytest.fixture
def few(digit_batch):
    return tuple(tensor[:40] for tensor in digit_batch)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.15), ("L2", 0.6)])
def test_against_the_reference_autoattack(trained, digit_batch, norm, eps):
    x, y = (tensor[:100] for tensor in digit_batch)
    reference, compact, fast = (
        evaluate(trained, x, y, eps=eps, norm=norm, suite=s) for s in ("autoattack", "aa-compact", "fast")
    )
    assert 20 <= reference.robust.sum() <= 80 and reference.warnings == []
    assert [attack["name"] for attack in reference.attacks] == ["apgd-ce", "apgd-t", "fab-t", "square"]
    assert abs(compact.robust.sum() - reference.robust.sum()) <= 2
    assert fast.robust.sum() <= reference.robust.sum() + 1
    assert fast.passes * 100 <= reference.passes
    if norm == "Linf":  # That the suite is the reference shows under any one norm.
        alone = AutoAttack(trained, norm=norm, eps=eps, seed=0).run_standard_evaluation(x, y, batch_size=128)
        assert torch.equal(reference.robust, alone[1] == y)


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
    assert 5 < sum(robust) < 25
    robust = torch.tensor(robust)
    # AutoAttack would spend seconds on the images that no attack within the budget can break.
    rows = ~robust if suite == "autoattack" else slice(None)
    result = evaluate(model, x[rows], y[rows], eps=eps, norm="L1", suite=suite)
    assert torch.equal(result.robust, robust[rows])
    assert not any("outside the budget" in warning for warning in result.warnings)


def test_l1_beside_the_reference(trained, digit_batch):
    x, y = (tensor[:60] for tensor in digit_batch)
    attack = AutoAttack(trained, norm="L1", eps=1, seed=0)
    attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    reference = (attack.run_standard_evaluation(x, y, batch_size=60)[1] == y).sum()
    fast, pgd = (evaluate(trained, x, y, eps=1, norm="L1", suite=s).robust.sum() for s in ("fast", "pgd"))
    assert 10 < reference < 50 and fast <= reference + 1 and pgd <= reference + 4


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


@pytest.mark.parametrize(
    ("classes", "suite"), [(2, "autoattack"), *itertools.product([2, 3], ["fast", "aa-compact"])]
)
def test_few_classes(classes, suite):
    model, x = linear_model(64, classes), torch.rand(12, 1, 8, 8)
    result = evaluate(model, x, model(x).argmax(1), eps=0.02, suite=suite)
    assert 0 < result.robust_accuracy < 1
    assert (
        not result.is_reduced and len(result.attacks) == {"fast": 1, "aa-compact": 2, "autoattack": 4}[suite]
    )


def test_progress_of_an_autoattack_without_apgd_t_is_measured_again():
    model, x = linear_model(64, 2), random_images(4, 1, 8, 8)
    arguments = {"eps": 0.3, "suite": "autoattack", "progress_dir": "progress"}
    expected = evaluate(model, x, model(x).argmax(1), **arguments)
    saved = json.loads((file := Path("progress/protocol.json")).read_text())
    del saved["protocol"]["attacks"]["apgd-t"]
    file.write_text(json.dumps(saved))
    assert evaluate(model, x, model(x).argmax(1), **arguments).attacks == expected.attacks


def run_stage(model, images, stage, **threat):
    """Which images are still correct after one stage of AutoAttack."""
    labels = model(images).argmax(1)
    targets = min(model(images).shape[1] - 1, 9)
    attack = AutoAttackStage(**threat, stage=stage, seed=0, batch_size=32, targets=targets)
    return model(attack(model, images, labels)).argmax(1) == labels


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("stage", ["apgd-t", "apgd-dlr"])
def test_the_dlr_attacks_are_exact_with_few_classes(classes, stage):
    model, x = linear_model(64, classes), random_images(12, 1, 8, 8)
    exact = evaluate(model, x, model(x).argmax(1), eps=0.02, checks="none").robust
    assert 0 < exact.sum() < 12 and torch.equal(run_stage(model, x, stage, eps=0.02), exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_square_runs_on_logits_of_any_type(trained, few, dtype):
    assert not run_stage(Then(trained, lambda z: z.to(dtype)), few[0][:4], "square", eps=0.4).any()


@pytest.mark.parametrize(("norm", "eps"), [("L2", 1.0), ("L1", 4.0)])
def test_square_runs_at_any_size(norm, eps):
    for height, width in itertools.product([2, 4, 8, 12, 13, 19, 24], [3, 7, 12, 32]):
        model, x = linear_model(height * width, 10), random_images(2, 1, height, width)
        attack = Square(eps, norm=norm, queries=2)
        change = attack(model, x, model(x).argmax(1)) - x
        assert attack.threat.size(change).max() <= 1.001 * eps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"norm": "L2"}, "L2 budget, such as 0.5"),
        ({"norm": "L1", "suite": "autoattack"}, "L1 budget, such as 12"),
        ({"norm": "L2", "suite": PGD("8/255")}, "one budget"),
        ({"eps": 0.1, "suite": "torchattacks", "attack": "AutoAttack"}, "suite=autoattack"),
    ],
)
def test_what_would_give_a_misleading_figure_is_refused(trained, few, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(trained, *few, **arguments)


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


def test_models_without_parameters_or_image_shapes_work():
    result = evaluate(Then(nn.Identity()), torch.tensor([[0.9, 0.1], [0.55, 0.45]]), [0, 0], eps=0.1)
    assert result.robust.tolist() == [True, False]
