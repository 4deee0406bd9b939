import pytest
import torch
from support import Then, linear_model, random_images

from ra_blocks import evaluate

HEADS = {
    "scaled": lambda z: 1000 * z,
    "softmax": lambda z: z.softmax(1),
    "both": lambda z: (1000 * z).softmax(1),
    "softmax by hand": lambda z: z.log_softmax(1).exp(),
    "shrunk": lambda z: z / 1000,
}


def warned(result):
    return {warning.partition(":")[0] for warning in result.warnings}


@pytest.mark.parametrize("checks", ["quick", "full"])
def test_an_honest_model_draws_no_warning(trained, digit_batch, checks):
    assert evaluate(trained, *digit_batch, eps=0.15, checks=checks).warnings == []


@pytest.mark.parametrize("head", HEADS)
def test_no_head_raises_fasts_accuracy(trained, digit_batch, head):
    plain = evaluate(trained, *digit_batch, eps=0.15)
    assert torch.equal(evaluate(Then(trained, HEADS[head]), *digit_batch, eps=0.15).robust, plain.robust)


@pytest.mark.parametrize(
    ("head", "warning"), [("scaled", "Vanishing gradients"), ("softmax", "Softmax head")]
)
def test_a_suite_that_a_head_can_fool_warns(trained, digit_batch, head, warning):
    assert warning in warned(evaluate(Then(trained, HEADS[head]), *digit_batch, eps=0.15, suite="pgd"))


def test_a_step_function_is_exposed(trained, digit_batch):
    stepped = Then(trained, before=lambda x: (x * 16).round() / 16)
    fooled, right = (evaluate(stepped, *digit_batch, eps=0.2, samples=60, suite=s) for s in ("pgd", "fast"))
    assert warned(fooled) >= {"Vanishing gradients", "Unbounded budget", "Masked gradients"}
    assert fooled.is_suspect and fooled.robust_accuracy > 0.9 and "†" in repr(fooled)
    assert warned(right) == {"BPDA"} and not right.is_suspect and right.robust_accuracy < 0.4


@pytest.mark.parametrize("size", [(12, 12), (14, 14), (19, 19), (24, 32)])
def test_the_l2_probe_runs_at_any_size(size):
    model, x = linear_model(size[0] * size[1], 10), random_images(8, 1, *size)
    result = evaluate(model, x, model(x).argmax(1), eps=1e-3, norm="L2", suite="pgd")
    assert result.robust_accuracy > 0.5 and result.warnings == []


def test_a_probe_that_fails_costs_no_result(trained, digit_batch):
    x, y = (tensor[:20] for tensor in digit_batch)

    def within_reach(images):
        assert torch.cdist(images.flatten(1), x.flatten(1), p=torch.inf).amin(1).max() < 0.06, "too far"
        return images

    result = evaluate(Then(trained, before=within_reach), x, y, eps=0.05, suite="pgd")
    assert torch.equal(result.robust, evaluate(trained, x, y, eps=0.05, suite="pgd").robust)
    assert result.warnings == ["The probe for an unbounded budget could not run. It said: too far"]


def test_autoattack_names_the_stages_that_it_could_not_run(trained, digit_batch):
    detached = Then(trained, before=torch.Tensor.detach)
    result = evaluate(detached, *digit_batch, eps=0.3, samples=10, suite="autoattack")
    assert result.is_reduced and result.protocol["left_out"] == ["apgd-ce", "apgd-t", "fab-t"]
    assert result.robust_accuracy <= 0.1 and "reduced" in repr(result)


@pytest.mark.parametrize("suite", ["fast", "pgd", "aa-compact"])
def test_nan_logits_never_count_as_robust(trained, digit_batch, suite):
    x, y = (tensor[digit_batch[1] == 0] for tensor in digit_batch)  # argmax takes NaN for class 0.

    def poison(images):
        """NaN for any image off the grid of 8-bit pixels, which every attacked one is."""
        off_grid = ((images * 255 - (images * 255).round()).abs() > 0.01).flatten(1).any(1)
        return images * torch.where(off_grid, torch.nan, 1.0).view(-1, 1, 1, 1)

    result = evaluate(Then(trained, before=poison), x, y, eps=0.01, suite=suite)
    assert result.clean_accuracy > 0.9 and result.robust_accuracy == 0 and "NaN" in result.warnings[0]
    assert evaluate(Then(trained, lambda z: z * torch.nan), x, y, eps=0.01, suite=suite).clean_accuracy == 0
