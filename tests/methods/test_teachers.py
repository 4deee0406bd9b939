"""Methods that hold a second network."""

import copy

import pytest
import torch
from support import fit, same_tensors, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import Natural
from lightning_modules.callbacks import TrainingCost, WeightAveraging
from ra_blocks import InputError


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:32] for tensor in digit_batch)), 16)


class Taught(Natural):
    def __init__(self, model, teacher=None):
        super().__init__(model)
        self.teacher = self.make_teacher() if teacher is None else teacher

    def loss(self, model, images, *_):
        return (logits := model(images) - self.teacher(images)).square().mean(), logits


def teacher(seed=1):
    return smooth_mlp(seed=seed).eval().requires_grad_(False)


def test_a_teacher_is_counted_and_not_saved(loader):
    module, cost = Taught(smooth_mlp(), teacher()), TrainingCost()
    fit(module, loader, callbacks=[cost]).save_checkpoint("saved.ckpt")
    assert cost.passes == 32 * (3 + 1)
    assert all(name.startswith("model.") for name in torch.load("saved.ckpt")["state_dict"])
    back = Taught.load_from_checkpoint("saved.ckpt", model=smooth_mlp(), teacher=teacher())
    assert same_tensors(back.state_dict(), module.state_dict())
    assert fit(back, loader, max_epochs=2, ckpt_path="saved.ckpt").global_step == 4
    with pytest.raises(InputError, match="other weights in teacher"):
        fit(Taught(smooth_mlp(), teacher(seed=2)), loader, max_epochs=2, ckpt_path="saved.ckpt")


class Copies(Taught):
    def make_teacher(self):
        return copy.deepcopy(self.model).eval()


class Draws(Taught):
    def make_teacher(self):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)).eval()


class Follows(Taught):
    def on_train_epoch_end(self):
        self.teacher.load_state_dict(self.model.state_dict())


class Learns(Taught):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("kind", [Copies, Draws, Follows, Learns])
def test_what_the_users_code_would_not_supply_again_is_saved(kind, loader):
    def given():
        return {"teacher": smooth_mlp(seed=1).eval()} if kind in (Follows, Learns) else {}

    fit(module := kind(smooth_mlp(), **given()), loader).save_checkpoint("saved.ckpt")
    back = kind.load_from_checkpoint("saved.ckpt", model=smooth_mlp(seed=5), **given())
    assert same_tensors(back.state_dict(), module.state_dict())


def test_a_part_that_could_be_meant_to_learn_is_refused(loader):
    with pytest.raises(InputError, match=r"teacher\.1\.weight.*call its eval"):
        fit(Taught(smooth_mlp(), smooth_mlp(seed=1)), loader)


def test_the_average_teaches_only_where_there_is_one(loader):
    class MeanTeacher(Natural):
        def loss(self, model, images, *_):
            return (logits := model(images) - self.scored_model(images)).square().mean(), logits

    fit(MeanTeacher(smooth_mlp()), loader, callbacks=[WeightAveraging(), cost := TrainingCost()])
    assert cost.passes == 32 * (3 + 1)
    with pytest.raises(InputError, match="There is no average"):
        fit(MeanTeacher(smooth_mlp()), loader)
