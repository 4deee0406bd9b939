"""Parameters that are frozen at the start of a run, and unfrozen within it."""

import functools

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from support import fit, same_tensors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import Natural
from lightning_modules.callbacks import WeightAveraging
from lightning_modules.methods import Optimizer


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:32] for tensor in digit_batch)), 16)


def network(*, frozen=True):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU())
    return nn.Sequential(body.requires_grad_(not frozen), nn.Linear(16, 10))


class Unfreeze(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.model.requires_grad_(True)


class FreezeLater(Unfreeze):
    """The optimiser is built with every parameter, as in a plain loop."""

    def on_train_start(self, trainer, module):
        module.model[0].requires_grad_(False)


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model[0], optimizer, lr=0.007)


class AddsGroup(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            body = module.model[0].requires_grad_(True)
            trainer.optimizers[0].add_param_group({"params": list(body.parameters()), "lr": 0.007})


SETTINGS = {
    "sgd": {},
    "muon": {"optimizer": Optimizer(name="muon")},
    "layer decay": {
        "optimizer": Optimizer(name="adam", layer_decay=0.5, weight_decay=0.1),
        "schedule": functools.partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch),
    },
    "theirs": {"optimizer": lambda weights: torch.optim.Adam(p for p in weights if p.requires_grad)},
}


def trained(model, callback, loader, settings="sgd", **options):
    listed = [callback, WeightAveraging(), ModelCheckpoint("c", "{epoch}", save_top_k=-1)]
    fit(Natural(model, **SETTINGS[settings]), loader, max_epochs=3, callbacks=listed, **options)
    return model.state_dict()


@pytest.mark.parametrize("settings", SETTINGS)
def test_they_train_as_if_the_optimiser_had_always_held_them(settings, loader):
    found = trained(network(), Unfreeze(), loader, settings)
    assert not torch.equal(found["0.3.weight"], network()[0][3].weight)
    assert same_tensors(found, trained(network(frozen=False), FreezeLater(), loader, settings))
    for epoch, frozen in ((0, True), (1, True), (1, False)):
        resumed = trained(network(frozen=frozen), Unfreeze(), loader, settings, ckpt_path=f"c/{epoch=}.ckpt")
        assert same_tensors(resumed, found)


@pytest.mark.parametrize("callback", [Finetuning, AddsGroup])
def test_a_group_that_a_callback_gives_them_keeps_its_rate(callback, loader):
    found = trained(network(), callback(), loader)
    *_, last = torch.load("c/epoch=2.ckpt")["optimizer_states"][0]["param_groups"]
    assert (last["lr"], len(last["params"])) == (0.007, 4)
    assert same_tensors(trained(network(), callback(), loader, ckpt_path="c/epoch=1.ckpt"), found)


def test_a_checkpoint_without_their_empty_groups_resumes(loader):
    expected = trained(network(), Callback(), loader, "muon")
    content = torch.load("c/epoch=0.ckpt")
    del content["training_state"], content["optimizer_states"][0]["param_groups"][2:]  # As in release 0.2.
    torch.save(content, "old.ckpt")
    assert same_tensors(trained(network(), Callback(), loader, "muon", ckpt_path="old.ckpt"), expected)
