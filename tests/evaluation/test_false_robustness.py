import pytest
import torch
from support import Then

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
@pytest.mark.slow
def test_an_honest_model_draws_no_warning(trained, digit_batch, checks):
    assert evaluate(trained, *digit_batch, eps=0.15, checks=checks).warnings == []


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.slow
def test_no_head_raises_fasts_accuracy(trained, digit_batch, head):
    plain = evaluate(trained, *digit_batch, eps=0.15)
    assert torch.equal(evaluate(Then(trained, HEADS[head]), *digit_batch, eps=0.15).robust, plain.robust)


@pytest.mark.parametrize(
    ("head", "warning"), [("scaled", "Vanishing gradients"), ("softmax", "Softmax head")]
)
def test_a_suite_that_a_head_can_fool_warns(trained, digit_batch, head, warning):
    assert warning in warned(evaluate(Then(trained, HEADS[head]), *digit_batch, eps=0.15, suite="pgd"))


def test_a_step_function_is_exposed(trained, digit_batch):
    result = evaluate(
        Then(trained, before=lambda x: (x * 16).round() / 16), *digit_batch, eps=0.2, samples=60
    )
    assert warned(result) >= {"Vanishing gradients", "Unbounded budget", "Black box"}


def test_random_outputs_are_exposed(trained, digit_batch):
    noisy = Then(trained, lambda z: z + 0.1 * torch.randn_like(z))
    assert "Random outputs" in warned(evaluate(noisy, *digit_batch, eps=0.1, samples=40))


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
