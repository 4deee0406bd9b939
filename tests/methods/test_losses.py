import math

import pytest
import torch

from ra_blocks.attacks.losses import cross_entropy_loss, mart_loss, trades_loss

# Two classes with the label 0. The clean probability of it is P, and the attacked one Q.
P, Q, BETA = 0.8, 0.4, 3.0
KL = P * math.log(P / Q) + (1 - P) * math.log((1 - P) / (1 - Q))
KL_BY_CLEAN = P * (1 - P) * (math.log(P / Q) - math.log((1 - P) / (1 - Q)))
KL_BY_ATTACKED = Q - P

# The loss, and its derivatives by the clean and by the attacked logit of class 0.
CLOSED_FORMS = {
    "ce": (lambda c, a, y: cross_entropy_loss(a, y) + 0 * c.sum(), -math.log(Q), 0, Q - 1),
    "smoothed": (
        lambda c, a, y: cross_entropy_loss(a, y, label_smoothing=0.1) + 0 * c.sum(),
        -0.95 * math.log(Q) - 0.05 * math.log(1 - Q),
        0,
        Q - 0.95,
    ),
    "trades": (
        lambda c, a, y: trades_loss(c, a, y, beta=BETA),
        -math.log(P) + BETA * KL,
        P - 1 + BETA * KL_BY_CLEAN,
        BETA * KL_BY_ATTACKED,
    ),
    "mart": (
        lambda c, a, y: mart_loss(c, a, y, beta=BETA),
        -math.log(Q) - math.log(0.0001 + Q) + BETA * (1 - P) * KL,
        BETA * ((1 - P) * KL_BY_CLEAN - P * (1 - P) * KL),
        Q - 1 - Q * (1 - Q) / (0.0001 + Q) + BETA * (1 - P) * KL_BY_ATTACKED,
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_value_and_gradient(name, dtype, tolerance):
    function, value, by_clean, by_attacked = CLOSED_FORMS[name]
    clean, attacked = (torch.tensor([[p, 1 - p]] * 2).log().to(dtype).requires_grad_() for p in (P, Q))
    loss = function(clean, attacked, torch.zeros(2).long())
    loss.backward()
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(value, abs=tolerance)
    for logits, expected in ((clean, by_clean), (attacked, by_attacked)):
        assert logits.grad.sum(0).tolist() == pytest.approx([expected, -expected], abs=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_finite_with_logits_200_apart(name, dtype):
    extremes = 200 * torch.eye(3) - 100
    clean, attacked = (
        t.to(dtype).requires_grad_() for t in (extremes.repeat(3, 1), extremes.repeat_interleave(3, 0))
    )
    loss = CLOSED_FORMS[name][0](clean, attacked, torch.zeros(9).long())
    loss.backward()
    assert all(tensor.isfinite().all() for tensor in (loss, clean.grad, attacked.grad))
