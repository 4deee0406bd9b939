"""Forms of one network, which must all get that network's verdicts."""

import copy
import functools

import pytest
import torch
from support import TINY, Then, linear_model, random_images
from torch import nn

from ra_blocks import InputError, RaNet, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
EXAMPLE = torch.zeros(4, 1, 8, 8)


def in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


def exported(model, **options):
    return torch.export.export(model, (EXAMPLE,), **options)


FORMS = {
    "normalising in place": lambda m: Then(m, before=lambda x: x.sub_(0.5).div_(0.25).mul(0.25).add(0.5)),
    "clamping in place": lambda m: Then(m, before=lambda x: x.clamp_(0, 1)),
    "overwriting what backward needs": lambda m: Then(m, lambda z: z.div(8).exp().log_().mul(8)),
    "viewing its input": lambda m: Then(m, before=lambda x: x.view(len(x), 64)),
    "a function": lambda m: lambda x: m(x),
    "a method": lambda m: m.forward,
    "a partial": lambda m: functools.partial(torch.func.functional_call, m, m.state_dict()),
    "through NumPy": lambda m: lambda x: m(torch.tensor(x.numpy())),
    "a tuple": lambda m: Then(m, lambda z: (z, None)),
    "a dictionary": lambda m: Then(m, lambda z: {"logits": z}),
    "frozen": lambda m: torch.jit.freeze(torch.jit.script(m)),
    "traced": lambda m: torch.jit.trace(m, EXAMPLE),
    "an exported program": exported,
    "an exported module": lambda m: exported(m, dynamic_shapes=[{0: torch.export.Dim("n")}]).module(),
    "made in inference mode": in_inference_mode,
}


@pytest.fixture
def few(digit_batch):
    return tuple(tensor[:30] for tensor in digit_batch)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gets_the_same_verdicts(trained, few, form):
    expected, images = evaluate(trained, *few, eps=0.15), few[0].clone()
    found = evaluate(FORMS[form](trained), images, few[1], eps=0.15)
    assert torch.equal(found.clean, expected.clean) and torch.equal(found.robust, expected.robust)
    assert torch.equal(images, few[0]) and not found.is_suspect


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dynamic_int8(trained, few):
    quantised = torch.ao.quantization.quantize_dynamic(trained, {nn.Linear})
    expected = evaluate(trained, *few, eps=0.15).robust.sum()
    assert evaluate(quantised, *few, eps=0.15).robust.sum() <= expected + 1


def test_a_function_is_attacked_in_eval_mode_and_left_alone(trained, few):
    model = nn.Sequential(nn.Dropout(0.5), trained).train()
    result = evaluate(lambda x: model(x), *few, eps=0.15, suite="pgd")
    assert model.training and torch.equal(
        result.robust, evaluate(trained, *few, eps=0.15, suite="pgd").robust
    )


@pytest.mark.parametrize("suite", ["fast", "pgd", "autoattack"])
def test_any_memory_layout(suite):
    torch.manual_seed(0)
    model, x = Then(nn.Linear(108, 4), before=lambda x: x.view(len(x), -1)), random_images(6, 3, 6, 6)
    labels = model(x).argmax(1)
    layouts = [x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT]
    if suite == "autoattack":  # Each run takes seconds, and on a linear model `fast` has the same verdicts.
        layouts = layouts[1:2]
    expected = evaluate(model, x, labels, eps=0.05, suite=suite.replace("autoattack", "fast")).robust
    for images in layouts:
        result = evaluate(model, images, labels, eps=0.05, suite=suite)
        assert torch.equal(result.robust, expected) and "left_out" not in result.protocol


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        (lambda: "run/best.ckpt", "load_model"),
        (lambda: nn.Linear, "Build it first"),
        (lambda: exported(nn.Sequential(nn.BatchNorm2d(1), nn.Flatten()).train()), r"model\.eval\(\)"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_a_remedy(few, model, remedy):
    with pytest.raises(InputError, match=remedy):
        evaluate(model(), *few, eps=0.1)


def test_a_patched_network_is_attacked_as_it_is(few):
    torch.manual_seed(0)
    model = RaNet(TINY).eval()
    model.forward_features = lambda x: RaNet.forward_features(model, 1 - x.mT)
    with torch.no_grad():
        model.get_classifier().bias.sub_(model(few[0]).mean(0))
    labels = model(few[0]).argmax(1)
    bare, wrapped = (
        evaluate(m, few[0], labels, eps=0.02, suite="pgd") for m in (model, nn.Sequential(model))
    )
    assert torch.equal(bare.robust, wrapped.robust) and 0 < bare.robust_accuracy < 1


@pytest.mark.parametrize("shape", [(12,), (3, 4), (1, 2, 2, 3)], ids=["table", "signal", "volume"])
@pytest.mark.parametrize(
    "head", [nn.Identity(), lambda z: (200 * z).sigmoid()[:, 0]], ids=["logit", "probability"]
)
def test_any_input_in_a_box_with_one_output(shape, head):
    linear, inputs = linear_model(12, 1), 0.25 + 0.5 * random_images(30, *shape)
    linear[1].bias.data -= linear(inputs).mean().detach()
    scores = linear(inputs)[:, 0].detach()
    exact, model = scores.abs() / linear[1].weight.detach().abs().sum(), Then(linear, head)
    for suite in ("fast", "pgd", "curve"):
        result = evaluate(model, inputs, (scores > 0).long(), eps=0.04, suite=suite)
        assert (
            result.clean.all() and torch.equal(result.robust, exact > 0.04) and 0 < result.robust.sum() < 30
        )
    assert result.distances.tolist() == pytest.approx(exact.tolist(), rel=0.01)
