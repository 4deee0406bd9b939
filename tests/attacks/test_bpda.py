"""Each rule of BPDA, and of finding a saturating head, against the gradient or logits that it stands for."""

import pytest
import torch
import torch.nn.functional as F
from support import Then, random_images
from torch import nn

from ra_blocks.attacks.bpda import MASK_WIDTH, Approximated, BeforeHead, saturating_head

IMAGES = random_images(2, 1, 4, 4)
WEIGHTS = torch.linspace(1, 2, 32).view(2, 1, 4, 4)
WIDTH = 0.3


def gradient_of(function, images=IMAGES):
    point = images.clone().requires_grad_()
    outputs = function(point * 1)
    return torch.autograd.grad((outputs.flatten() * WEIGHTS.flatten()[: outputs.numel()]).sum(), point)[0]


def approximate_gradient(function, width=None):
    approximated = Approximated(Then(nn.Identity(), before=function))
    approximated.widths = None if width is None else torch.full((2,), width)
    assert torch.equal(approximated(IMAGES.clone().requires_grad_() * 1), function(IMAGES.clone()))
    return gradient_of(approximated)


def spread(x):
    return x.detach().std((1, 2, 3), correction=0, keepdim=True)


def above(x, level):
    return torch.sigmoid((x - level) / (MASK_WIDTH * spread(x)))


def layer(x):
    """The first learned layer, which ends the preprocessing."""
    return F.conv2d(x, torch.ones(1, 1, 1, 1))


def zeroed(x):
    x[x < 0.5] = 0
    return x


class Backwards(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def outside(x):
    """A copy that no rule can trace to its source."""
    with torch._C.DisableTorchFunction():
        return x.detach().clone()


def rescaled(source, like):
    return source * spread(like) / spread(source)


def halved(x):
    return F.interpolate(x, (2, 2), mode="bilinear")


STRAIGHT_THROUGH = {
    "round": (lambda x: (8 * x).round() / 8, lambda x: x),
    "round in place": (lambda x: (x.mul_(8).round_(), x / 8)[1], lambda x: x),
    "detach": (torch.Tensor.detach, lambda x: x),
    "no_grad": (torch.no_grad()(lambda x: 2 * x), lambda x: 2 * x),
    "a clamp of pixels": (lambda x: x.clamp(0.4, 0.6), lambda x: x),
    "a clamp of features": (lambda x: layer(x).clamp(0.4, 0.6), lambda x: x.clamp(0.4, 0.6)),
    "floor division": (lambda x: x // 0.125, lambda x: 8 * x),
    "a rounding mode": (lambda x: x.div(0.125, rounding_mode="trunc"), lambda x: 8 * x),
    "a remainder": (lambda x: x - x % 0.125, lambda x: x),
    "a fine ripple": (lambda x: x + 1e-3 * torch.sin(1e4 * x), lambda x: x),
    "a slow wave": (torch.sin, torch.sin),
    "sign": (lambda x: (x - 0.5).sign(), lambda x: 2 * above(x, 0.5)),
    "a steep sigmoid": (lambda x: (1e4 * (x - 0.5)).sigmoid(), lambda x: above(x, 0.5)),
    "a gentle sigmoid": (torch.sigmoid, torch.sigmoid),
    "a comparison": (lambda x: (x > 0.5).float(), lambda x: above(x, 0.5)),
    "not": (lambda x: (~(x < 0.5)).float(), lambda x: above(x, 0.5)),
    "and": (lambda x: ((x > 0.3) & (x < 0.7)).float(), lambda x: above(x, 0.3) * (1 - above(x, 0.7))),
    "or": (lambda x: ((x < 0.3) | (x > 0.7)).float(), lambda x: -above(x, 0.3) * (1 - above(x, 0.7))),
    "a product with a mask": (lambda x: x * (x > 0.5), lambda x: x),
    "a mask of unknown origin": (lambda x: x * outside(x).round(), lambda x: x),
    "where": (lambda x: torch.where(x > 0.5, x, 0), lambda x: x),
    "masked_fill": (lambda x: x.masked_fill(x < 0.5, 0), lambda x: x),
    "assignment": (zeroed, lambda x: x),
    "a false backward pass": (lambda x: Backwards.apply(x) + 0, lambda x: x),
    "a step outside autograd": (lambda x: layer(outside(1 - 2 * x)), lambda x: -2 * x),
    "a flattened copy": (lambda x: F.linear(outside(x).flatten(1), torch.eye(16)), lambda x: x),
    "a resized copy": (lambda x: layer(outside(halved(x))), halved),
    "a cast": (lambda x: layer((9 * x**2).long().float()), lambda x: rescaled(9 * x**2, (9 * x**2).floor())),
    "NumPy": (lambda x: layer(torch.from_numpy((x**2).numpy())), lambda x: x**2),
}


@pytest.mark.parametrize("rule", STRAIGHT_THROUGH)
def test_a_step_that_hides_its_gradient_gets_that_of_its_surrogate(rule):
    function, surrogate = STRAIGHT_THROUGH[rule]
    torch.testing.assert_close(approximate_gradient(function), gradient_of(surrogate), atol=1e-4, rtol=1e-4)


def test_a_backward_hook_is_no_obstacle():
    approximated = Approximated(model := nn.Sigmoid())
    model.register_full_backward_hook(lambda *_: None)
    assert torch.equal(gradient_of(approximated), gradient_of(torch.sigmoid)) and not approximated.obstacles


def ramp(x, level):
    return WIDTH * spread(x) * F.softplus((x - level) / (WIDTH * spread(x)))


def band(x, low, high):
    slopes = [torch.sigmoid(gap.detach() / (WIDTH * spread(x))) for gap in (x - low, high - x)]
    return x * slopes[0] * slopes[1]


def soft_maximum(x):
    return (x * (x.detach() / (WIDTH * spread(x))).flatten(1).softmax(1).view_as(x)).sum((1, 2, 3))


SMOOTHED = {
    "relu": (lambda x: F.relu(x - 0.5), lambda x: ramp(x, 0.5)),
    "relu6": (lambda x: F.relu6(12 * x - 3), lambda x: band(12 * x - 3, 0, 6)),
    "leaky_relu": (lambda x: F.leaky_relu(x - 0.5, 0.2), lambda x: 0.2 * x + 0.8 * ramp(x, 0.5)),
    "clamp": (lambda x: x.clamp(0.3, 0.7), lambda x: band(x, 0.3, 0.7)),
    "max pooling": (lambda x: F.max_pool2d(x, 4), soft_maximum),
    "a mask": (lambda x: x * (x > 0.5), lambda x: x * above(x, 0.5)),
}


@pytest.mark.parametrize("rule", SMOOTHED)
def test_a_kink_is_smoothed(rule):
    function, surrogate = SMOOTHED[rule]
    found = approximate_gradient(lambda x: function(layer(x)), WIDTH)
    torch.testing.assert_close(found, gradient_of(surrogate), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_layer_has_the_gradient_of_its_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 4))
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    torch.testing.assert_close(gradient_of(Approximated(quantised)), gradient_of(model), atol=0.01, rtol=0)


LOGITS = torch.tensor([[3.0, 1.0, -2.0], [-1.0, 0.5, 4.0]])
HEADS = {
    "softmax": (lambda z: z.softmax(1), "softmax"),
    "the first of two": (lambda z: z.tanh().softmax(1), "tanh"),
    "before steps that keep the order": (lambda z: z.sigmoid().mul(3).add(1).log(), "sigmoid"),
    "in place": (lambda z: z.clone().tanh_().mul_(2), "tanh"),
    "one-hot": (lambda z: F.one_hot(z.argmax(1), 3).float(), "argmax"),
    "before a change of sign": (lambda z: z.sigmoid() * -1, None),
    "before a bias for each class": (lambda z: z.sigmoid() + torch.arange(3), None),
    "a ranking on the side": (lambda z: (z.argmax(1), 2 * z)[1], None),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_found_only_where_its_input_has_the_same_order(head):
    function, name = HEADS[head]
    model = Then(nn.Identity(), function)
    assert saturating_head(model, LOGITS) == name
    assert name is None or torch.equal(BeforeHead(model)(LOGITS), LOGITS)


def test_a_softmax_that_cannot_be_seen_is_undone_by_its_logarithm():
    model = Then(nn.Identity(), lambda z: outside(z.softmax(1)))
    assert saturating_head(model, LOGITS) == "softmax"
    torch.testing.assert_close(BeforeHead(model)(LOGITS), LOGITS.log_softmax(1))


def test_where_a_head_ties_classes_the_models_own_answer_wins():
    model, logits = Then(nn.Identity(), torch.sigmoid), torch.tensor([[30.0, 40.0, 0.0]])
    assert BeforeHead(model)(logits).argmax(1) == model(logits).argmax(1) == 0
