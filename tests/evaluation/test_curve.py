"""Smallest perturbations, against a linear model's exact ones and against attacks at single budgets."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog
from support import Then, linear_model, random_images

from benchmarks import defences
from ra_blocks import InputError, Result, compare, evaluate, plot_curves

ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1}


def least_change(pull, gap, x, norm):
    """Within [0, 1], the size of the least change whose product with `pull` is `gap`."""
    room, pull = np.where(pull > 0, 1 - x, x), np.abs(pull)
    if pull @ room < gap:
        return math.inf
    if norm == "L1":
        return linprog(np.ones_like(x), -pull[None], [-gap], bounds=np.stack([0 * room, room], 1)).fun
    direction = pull if norm == "L2" else np.ones_like(x)
    scale = brentq(lambda s: pull @ np.minimum(s * direction, room) - gap, 0, 1e9, xtol=1e-12, maxiter=500)
    return np.linalg.norm(np.minimum(scale * direction, room), ORDERS[norm])


def exact_distances(model, images, labels, norm, mask=1):
    weight, logits = model[1].weight.detach().double().numpy(), model(images).detach().double().numpy()
    return [
        min(
            least_change((w - weight[y]) * mask, z[y] - other, x, norm)
            for w, other in zip(np.delete(weight, y, 0), np.delete(z, y), strict=True)
        )
        for x, y, z in zip(images.flatten(1).double().numpy(), labels.tolist(), logits, strict=True)
    ]


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.2), ("L2", 1), ("L1", 5)])
@pytest.mark.parametrize("classes", [2, 10])
def test_a_linear_models_distances_are_the_exact_ones_and_each_has_its_image(norm, eps, classes):
    model, images = linear_model(64, classes), (1.3 * random_images(30, 1, 8, 8) - 0.15).clamp(0, 1)
    labels = model(images).argmax(1)
    result = evaluate(model, images, labels, eps=eps, norm=norm, suite="curve", adversarial_dir="a")
    assert result.distances.tolist() == pytest.approx(exact_distances(model, images, labels, norm), rel=0.01)
    proofs = torch.load("a/00000.pt")["images"]
    assert (model(proofs).argmax(1) != labels).all() and 0 <= proofs.min() <= proofs.max() <= 1
    sizes = (proofs - images).flatten(1).norm(ORDERS[norm], dim=1)
    assert result.distances.tolist() == pytest.approx(sizes.tolist(), rel=1e-4)


def test_distances_within_a_mask_are_the_exact_ones():
    model, images, mask = linear_model(64, 4), random_images(20, 1, 8, 8), torch.arange(8).expand(8, 8) < 5
    labels = model(images).argmax(1)
    result = evaluate(model, images, labels, eps=1, norm="L2", suite="curve", mask=mask)
    exact = exact_distances(model, images, labels, "L2", mask.flatten().numpy())
    assert result.distances.tolist() == pytest.approx(exact, rel=0.01)


def test_the_curve_is_no_higher_than_apgd_at_any_budget_and_survives_its_file(trained, digit_batch):
    images, labels = (each[:100] for each in digit_batch)
    evaluate(trained, images, labels, eps=0.1, suite="curve", limit=0.2).save("curve.json")
    result = Result.load("curve.json")
    assert torch.equal(result.distances == 0, ~result.clean) and result.distances.isinf().any()
    assert (result.accuracy_at(0), result.accuracy_at(0.1)) == (result.clean_accuracy, result.robust_accuracy)
    for eps in (0.05, 0.15, 0.2):
        reference = evaluate(trained, images, labels, eps=eps, suite="aa-compact", checks="none")
        assert reference.robust_accuracy - 0.03 <= result.accuracy_at(eps) <= reference.robust_accuracy + 0.01
    with pytest.raises(InputError, match=r"beyond the limit of 0\.2"):
        result.accuracy_at("64/255")


@pytest.mark.parametrize("step", [{"before": defences.eight_bits}, {"after": lambda z: (30 * z).softmax(1)}])
def test_hidden_gradients_do_not_lengthen_the_distances(trained, digit_batch, step):
    images, labels = (each[:12] for each in digit_batch)
    plain, hidden = (
        evaluate(m, images, labels, eps=0.15, suite="curve") for m in (trained, Then(trained, **step))
    )
    assert (hidden.distances <= 1.05 * plain.distances + 1 / 255).all()


@pytest.mark.parametrize("suite", ["fast", "pgd"])
def test_budgets_are_a_view_of_the_distances_and_leave_the_headline_alone(trained, digit_batch, suite):
    options = {"suite": suite, "eps": 0.1, "samples": 40, "checks": "none"}
    few, many = (
        evaluate(trained, *digit_batch, budgets=b, **options) for b in ([0.25], [0.25, "8/255", 0.2])
    )
    assert torch.equal(many.robust, evaluate(trained, *digit_batch, **options).robust)
    assert few.passes == many.passes and many.accuracy_at(0.1) <= many.robust_accuracy
    assert [p["robust_accuracy"] for p in many.curve] == list(
        map(many.accuracy_at, (8 / 255, 0.1, 0.2, 0.25))
    )


def test_what_has_no_curve_is_refused(trained, digit_batch):
    with pytest.raises(InputError, match="must be at least eps"):
        evaluate(trained, *digit_batch, eps=0.1, suite="curve", limit=0.05)
    with pytest.raises(InputError, match="random model has no smallest change"):
        evaluate(defences.with_input_noise(trained, 0.1), *digit_batch, eps=0.1, suite="curve")
    with pytest.raises(InputError, match="has no distances"):
        evaluate(trained, *digit_batch, eps=0.1, samples=4).accuracy_at(0.1)


def test_a_comparison_finds_where_two_curves_cross():
    """On rows of a table, one network reads a column that is often wrong, and the other a weak, sure one."""
    labels, is_misleading = torch.arange(400) % 2, torch.arange(400) < 120
    sign = 2.0 * labels - 1
    rows = 0.5 + torch.stack([0.3 * torch.where(is_misleading, -sign, sign), 0.1 * sign], 1)

    def reading(column):
        model = torch.nn.Linear(2, 1)
        model.load_state_dict({"weight": 9 * torch.eye(2)[column][None], "bias": torch.tensor([-4.5])})
        return evaluate(model, rows, labels, eps=0.09, suite="curve")

    results = {"robust": reading(0), "accurate": reading(1)}
    comparison = compare(results)
    assert comparison.crossings["accurate"] == pytest.approx(0.1, abs=0.006)
    assert "“accurate” leads below that, and “robust” above. Both leads are larger" in repr(comparison)
    assert compare({"a": results["robust"], "b": reading(0)}).crossings in ({}, {"b": None})
    data = plot_curves(results, "curves.png").data
    assert {round(row["robust %"]) for row in data if row["setting"] == "robust"} == {70, 0}
