import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from support import METHODS, MULTI_STEP, TINY, fit, quiet_trainer, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import FGSMPGI, MART, NFGSM, SAT, TRADES, FastAT, Method, Natural
from lightning_modules.data import ImageData
from lightning_modules.methods import Optimizer, StepSchedule
from ra_blocks import RaNet, evaluate, load_model

CONSTANT = StepSchedule(milestones=[])


def loader(batch, size=32):
    return DataLoader(TensorDataset(*(tensor[:size] for tensor in batch)), batch_size=size)


@pytest.mark.parametrize("method", [*METHODS, FGSMPGI])
def test_a_method_lists_the_shared_arguments_and_hands_each_on(method, monkeypatch):
    shared, own = (inspect.signature(kind).parameters for kind in (Method, method))
    assert {name: own[name] for name in shared} == shared
    given, received = {name: object() for name in shared}, {}

    def receive(self, model, **options):
        received.update(options, model=model)
        raise InterruptedError

    monkeypatch.setattr(Method, "__init__", receive)
    with pytest.raises(InterruptedError):
        method(**given)
    assert received == given


@pytest.mark.parametrize("awp_gamma", [0, 0.01])
@pytest.mark.parametrize("method", METHODS)
def test_one_bf16_step_changes_every_parameter(method, awp_gamma, digit_batch):
    torch.manual_seed(0)
    model = RaNet(TINY.replace(activation="psilu", se_ratio=1))
    before = copy.deepcopy(model)
    steps = {"steps": 2} if method in MULTI_STEP else {}
    optimizer = Optimizer(lr=10, weight_decay=0)
    module = method(model, eps=0.1, awp_gamma=awp_gamma, optimizer=optimizer, schedule=CONSTANT, **steps)
    fit(module, loader(digit_batch), precision="bf16-mixed")
    assert [name for name, p in model.named_parameters() if torch.equal(p, before.get_parameter(name))] == []


def test_a_plain_trainer_fits_validates_and_tests_any_module(digit_batch, tmp_path):
    module, batches = SAT(smooth_mlp(), eps="8/255", steps=2), loader(digit_batch)
    trainer = Trainer(max_epochs=2, accelerator="cpu")
    trainer.fit(module, batches, batches)
    (scores,) = trainer.test(module, batches)
    expected = evaluate(
        module.model, *batches.dataset.tensors, eps=8 / 255, suite="pgd", steps=10, seed=module.seed
    )
    assert scores == {
        "test_clean_accuracy": expected.clean_accuracy,
        "test_robust_accuracy": expected.robust_accuracy,
    }
    loaded = load_model(next(tmp_path.rglob("*.ckpt")), into=smooth_mlp(seed=1))
    assert torch.equal(loaded[1].weight, module.model[1].weight)


def test_each_method_is_far_more_robust_than_natural_training(digits, digit_batch):
    def robust_accuracy(method):
        model = smooth_mlp()
        options = {"steps": 3, "step_ratio": 0.5} if method in MULTI_STEP else {}
        optimizer = Optimizer(name="adamw", lr=0.05, weight_decay=0)
        module = method(model, eps=0.15, seed=0, optimizer=optimizer, **options)
        fit(module, ImageData(digits, batch_size=128), max_epochs=14, limit_val_batches=0)
        return evaluate(model, *digit_batch, eps=0.15).robust_accuracy

    natural, *adversarial = map(robust_accuracy, METHODS)
    assert min(adversarial) > natural + 0.25


@pytest.mark.parametrize(
    ("method", "options", "reach"),
    [
        (FastAT, {}, 1),
        (NFGSM, {}, 3),
        (SAT, {"attack": "apgd", "steps": 2, "start": "clean"}, 1),
        (SAT, {"attack": "torchattacks.MIFGSM"}, 1),
        (SAT, {"attack": "torchattacks.DeepFool", "attack_args": {"steps": 1}}, 1),
    ],
)
def test_how_far_each_adversary_reaches(trained, digit_batch, method, options, reach):
    x, y = digit_batch
    found = method(trained, eps=0.05, **options).perturb(x, y, 0.05, torch.Generator().manual_seed(0))
    distance = (found - x).abs().max().item()
    assert distance == pytest.approx(0.05 * reach, rel=0.01)
    assert found.min() >= 0 and found.max() <= 1
    assert F.cross_entropy(trained(found), y) > F.cross_entropy(trained(x), y)


@pytest.mark.parametrize("method", MULTI_STEP)
def test_l2_and_step_sizes(method, trained, digit_batch):
    found = method(trained, eps=0.5, norm="L2").perturb(*digit_batch, 0.5, torch.Generator())
    assert 0.45 < (found - digit_batch[0]).flatten(1).norm(dim=1).max() <= 0.5 + 1e-6
    assert method(trained, eps="16/255").adversary(16 / 255).step == pytest.approx(4 / 255)
    assert method(trained, eps="16/255", step_size="1/255").adversary(16 / 255).step == pytest.approx(1 / 255)


def test_the_budget_warms_up(digits):
    budgets = []

    class Watched(FastAT):
        def perturb(self, images, labels, eps, generator):
            budgets.append(eps)
            return super().perturb(images, labels, eps, generator)

    module = Watched(smooth_mlp(), eps=0.2, eps_warmup_epochs=2)
    fit(module, ImageData(digits), max_epochs=3, limit_train_batches=2, limit_val_batches=0)
    assert budgets == pytest.approx([0, 0.05, 0.1, 0.15, 0.2, 0.2])


def test_awp_steps_from_the_perturbed_weights(digit_batch):
    """Against the published procedure: add v, take the step, subtract v."""
    torch.manual_seed(0)
    model, (x, y) = RaNet(TINY), loader(digit_batch).dataset.tensors
    expected, proxy = copy.deepcopy(model), copy.deepcopy(model)
    F.cross_entropy(proxy(x), y).backward()
    shifts = [0.05 * p.norm() * p.grad / (p.grad.norm() + 1e-20) * (p.dim() > 1) for p in proxy.parameters()]
    for parameter, shift in zip(expected.parameters(), shifts, strict=True):
        parameter.data += shift.detach()
    F.cross_entropy(expected(x), y).backward()
    for parameter, shift in zip(expected.parameters(), shifts, strict=True):
        parameter.data -= 0.1 * parameter.grad + shift.detach()

    fit(
        Natural(model, awp_gamma=0.05, optimizer=Optimizer(weight_decay=0), schedule=CONSTANT),
        loader(digit_batch),
    )
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_accumulation_keeps_the_batch_and_the_schedule(digits):
    models = [smooth_mlp(), smooth_mlp()]
    for model, parts in zip(models, (1, 4), strict=True):
        data = ImageData(digits, batch_size=256)
        trainer = fit(
            Natural(model), data, max_epochs=2, accumulate_grad_batches=parts, gradient_clip_val=0.1
        )
        assert trainer.global_step == 12
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: FastAT(m, eps=0.5, norm="L2"), "Linf only"),
        (lambda m: SAT(m, attack="torchattacks.PGDL2"), "Set norm=L2"),
        (lambda m: SAT(m, eps=8), "8/255"),
        (lambda m: SAT(m, attack="apdg"), "Did you mean 'apgd'"),
        (lambda m: SAT(m, attack="torchattacks.PGD", steps=3), "attack_args"),
        (lambda m: TRADES(m, batchnorm="frozen"), "batchnorm"),
        (lambda m: MART(m, beta=-1), "beta"),
    ],
)
def test_bad_settings_are_refused_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        build(smooth_mlp())


@pytest.mark.parametrize("head", [torch.nn.Identity(), torch.nn.Sigmoid()])
def test_a_network_with_one_output_trains_as_two_classes(head):
    labels = torch.arange(64) % 2
    rows = 0.3 * torch.rand(64, 5) + 0.6 * labels[:, None]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, labels), batch_size=16)
    trainer, model = quiet_trainer(max_epochs=15), torch.nn.Sequential(torch.nn.Linear(5, 1), head)
    trainer.fit(SAT(model, eps=0.05, steps=1, lr=0.5), loader, loader)
    assert trainer.callback_metrics["val_robust_accuracy"] == 1
    assert torch.equal(model[0](rows)[:, 0] > 0, labels == 1)
