"""The passes of training, against their closed forms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from support import TINY, Then, fit, quiet_trainer, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import FGSMPGI, MART, NFGSM, SAT, TRADES, FastAT, Natural
from lightning_modules.callbacks import CollapseGuard, Speed, TrainingCost, WeightAveraging
from lightning_modules.data import Indexed
from ra_blocks import RaNet
from ra_blocks.core.errors import InputError

IMAGES = 40


@pytest.fixture
def loader(digit_batch):
    return DataLoader(Indexed(TensorDataset(*(column[:IMAGES] for column in digit_batch))), 16)


def passes_per_image(module, loader, *callbacks, **options):
    quiet_trainer(callbacks=[cost := TrainingCost(), *callbacks], **options).fit(module, loader, loader)
    assert cost.seconds > 0
    return cost.passes / IMAGES


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (Natural, {}, 3),
        (FastAT, {}, 5),
        (NFGSM, {}, 5),
        (FGSMPGI, {}, 2 + 2 * 3),
        (SAT, {}, 23),
        (SAT, {"steps": 2, "awp_gamma": 0.01}, 4 + 2 * 3),
        (TRADES, {"steps": 3}, 1 + 6 + 2 * 3),
        (MART, {"steps": 3}, 6 + 2 * 3),
        (SAT, {"attack": "torchattacks.PGD", "attack_args": {"steps": 4}}, 8 + 3),
    ],
)
def test_each_method_makes_its_passes(method, options, expected, loader):
    if "attack" in options:
        pytest.importorskip("torchattacks")
    assert passes_per_image(method(smooth_mlp(), eps=0.1, **options), loader) == expected


def test_validation_the_guard_averaging_and_the_fast_paths_add_none(loader):
    callbacks = Speed(), CollapseGuard(drop=0), WeightAveraging()
    module = FastAT(RaNet(TINY), eps=0.01)
    assert passes_per_image(module, loader, *callbacks, accumulate_grad_batches=2) == 5
    assert not any(part._forward_hooks for part in module.modules())


@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: Then(model, after=lambda logits: {"logits": logits}),
    ],
    ids=["scripted", "compiled", "dictionary"],
)
def test_any_network_is_counted(wrap, loader):
    assert passes_per_image(FastAT(wrap(smooth_mlp()), eps=0.1), loader) == 5


class WithTeacher(FastAT):
    def loss(self, model, images, adversarial, labels):
        loss, logits = super().loss(model, images, adversarial, labels)
        return loss + F.mse_loss(logits, copy.deepcopy(self.model)(images).detach()), logits


class ThroughItsParts(FastAT):
    def loss(self, model, images, adversarial, labels):
        return super().loss(lambda x: self.model[2:](self.model[:2](x)), images, adversarial, labels)


def test_a_method_may_copy_its_network_and_one_that_hides_its_passes_has_no_count(loader):
    assert passes_per_image(WithTeacher(smooth_mlp()), loader) == 6
    fit(ThroughItsParts(smooth_mlp()), loader, callbacks=[cost := TrainingCost()])
    assert cost.passes is None


def test_unused_weights_at_both_ends_and_a_later_test_change_nothing(loader):
    model = Then(smooth_mlp())
    model.token, model.spare_head = torch.nn.Parameter(torch.zeros(1)), torch.nn.Linear(2, 2)
    callbacks = [cost := TrainingCost(), ModelCheckpoint("c", "{epoch}", save_top_k=-1)]
    trainer = fit(module := FastAT(model), loader, callbacks=callbacks, max_epochs=2)
    trainer.test(module, loader, ckpt_path="c/epoch=0.ckpt", verbose=False)
    assert cost.passes == 2 * 5 * IMAGES


class TheirOwn(LightningModule):
    """It attacks without freezing the weights, as most loops do."""

    def __init__(self):
        super().__init__()
        self.net = smooth_mlp()

    def training_step(self, batch, _):
        images, labels = batch[0].clone().requires_grad_(), batch[1]
        (gradient,) = torch.autograd.grad(F.cross_entropy(self.net(images), labels), images)
        return F.cross_entropy(self.net(images.detach() + 0.1 * gradient.sign()), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_lightning_module_of_their_own_is_counted(loader):
    fit(TheirOwn(), loader, callbacks=[cost := TrainingCost("net")])
    assert cost.passes == 5 * IMAGES
    with pytest.raises(InputError, match=r"\['net'\]"):
        fit(TheirOwn(), loader, callbacks=[TrainingCost()])


@pytest.mark.parametrize("was_counted", [True, False])
def test_a_resumed_run_adds_up_or_says_that_it_cannot(was_counted, loader):
    first = [ModelCheckpoint("c", "first"), *[TrainingCost()] * was_counted]
    fit(FastAT(smooth_mlp()), loader, callbacks=first)
    fit(
        FastAT(smooth_mlp()),
        loader,
        callbacks=[cost := TrainingCost()],
        max_epochs=2,
        ckpt_path="c/first.ckpt",
    )
    assert (cost.passes, cost.seconds is None) == (2 * 5 * IMAGES if was_counted else None, not was_counted)
