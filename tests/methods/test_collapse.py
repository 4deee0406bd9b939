"""The collapse guard, on staged collapses and on a real one."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import Then, fit, smooth_mlp
from torch import nn

from lightning_modules import FastAT, Natural
from lightning_modules.callbacks import BestAndLast, CollapseGuard
from lightning_modules.data import ImageData
from lightning_modules.methods import Optimizer
from ra_blocks import evaluate
from ra_blocks.attacks import FGSM, Attack


def at_epoch(epoch, action):
    return LambdaCallback(on_train_epoch_start=lambda t, module: t.current_epoch == epoch and action(module))


def epoch_of(path):
    return torch.load(path, weights_only=True)["epoch"]


@pytest.mark.parametrize(("collapses", "epochs"), [(True, 3), (False, 5)])
def test_the_collapse_guard(digits, trained, caplog, collapses, epochs):
    """From epoch 3, either only the multi-step attack wins, or the network is simply bad."""

    class Overwhelming(Attack):
        def perturb(self, model, images, labels, generator):
            return 1 - images

    def turn(module):
        if collapses:
            module.validation_attack = Overwhelming(0.9)
        else:
            module.model[3].weight.data.neg_()

    module = FastAT(trained, eps=0.05, optimizer=Optimizer(lr=0))
    callbacks = [at_epoch(2, turn), CollapseGuard(), BestAndLast("c")]
    assert fit(module, ImageData(digits), max_epochs=5, callbacks=callbacks).current_epoch == epochs
    assert ("collapsed in epoch 3" in caplog.text) == collapses and epoch_of("c/best.ckpt") == 0


@pytest.mark.parametrize("samples", [64, 0])
def test_a_collapse_that_passes_pgd_is_stopped_and_is_not_the_best(digits, trained, samples):
    """From epoch 3 the network is a natural one, whose huge logits leave the cross-entropy no gradient."""
    natural = smooth_mlp()
    fit(Natural(natural, optimizer=Optimizer(name="adamw", lr=0.03)), ImageData(digits), max_epochs=5)

    def turn(module):
        module.model.model.load_state_dict(natural.state_dict())
        module.model.after = lambda logits: 1e6 * logits

    guard, theirs = CollapseGuard(samples=samples), ModelCheckpoint("t", monitor=FastAT.monitor, mode="max")
    module = FastAT(Then(trained), eps=0.17, optimizer=Optimizer(lr=0))
    callbacks = [at_epoch(2, turn), guard, BestAndLast("c"), theirs]
    epochs = fit(module, ImageData(digits), max_epochs=4, callbacks=callbacks).current_epoch
    best = {epoch_of("c/best.ckpt"), epoch_of(theirs.best_model_path)}
    if samples:
        assert (epochs, best) == (3, {0}) and "under the validation attack" in guard.message
    else:
        assert (epochs, best, guard.message) == (4, {2}, None)


def test_a_run_that_collapses_by_itself_is_stopped(digits, digit_batch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    module = FastAT(model, eps=0.5, seed=0, optimizer=functools.partial(torch.optim.Adam, lr=0.01))
    trainer = fit(module, ImageData(digits, val_size=64), max_epochs=60, callbacks=[guard := CollapseGuard()])
    assert 1 < trainer.current_epoch < 60 and "under FGSM" in guard.message
    images, labels = digit_batch
    assert (model(FGSM(0.5)(model, images, labels)).argmax(1) == labels).float().mean() > 0.25
    assert evaluate(model.eval(), images, labels, eps=0.5, suite="pgd").robust_accuracy < 0.02


def test_a_network_is_not_held_to_a_budget_that_it_is_still_warming_up_to(digits, trained):
    masked = Then(trained, after=lambda logits: 1e6 * logits)
    module = FastAT(masked, eps=0.4, eps_warmup_epochs=1.5, optimizer=Optimizer(lr=0))
    assert fit(module, ImageData(digits), max_epochs=4, callbacks=[CollapseGuard()]).current_epoch == 2
