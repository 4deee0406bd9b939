"""Distillation from a teacher, and from the weight average."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from support import QUICK, TINY, fit, same_tensors, smooth_mlp
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import Distill
from lightning_modules.callbacks import TrainingCost
from lightning_modules.data import ImageData
from lightning_modules.methods import Optimizer
from ra_blocks import InputError, RaNet, Result, evaluate

TEACHER = "ra_wrn_tiny.digits"


@pytest.fixture
def loader(digit_batch):
    return DataLoader(TensorDataset(*(tensor[:32] for tensor in digit_batch)), 16)


def test_the_loss_is_the_cross_entropy_of_the_mixed_targets(trained, digit_batch):
    images, labels = digit_batch
    method = Distill(model := smooth_mlp(), teacher=trained, teacher_weight=0.75, temperature=2)
    targets = 0.25 * torch.eye(10)[labels] + 0.75 * (trained(images) / 2).softmax(1)
    wanted = -(targets * model(1 - images).log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(method.loss(model, images, 1 - images, labels)[0], wanted)


def test_a_teacher_alone_can_teach_a_robust_network(digits, digit_batch, trained):
    """The labels are of no use, and the teacher never saw the test images."""
    images = digits.train[torch.arange(len(digits.train))]
    loader = DataLoader(TensorDataset(images, torch.arange(len(images)) % 10), 64)
    optimizer = Optimizer(name="adamw", lr=0.03)
    fit(
        Distill(
            model := smooth_mlp(seed=1),
            teacher=trained,
            teacher_weight=1,
            eps=0.1,
            optimizer=optimizer,
            seed=0,
        ),
        loader,
        max_epochs=8,
    )
    assert evaluate(model.eval(), *digit_batch, eps=0.1, suite="pgd").robust_accuracy > 0.4


@pytest.mark.parametrize("teacher", [TEACHER, None])
def test_a_teacher_is_counted_and_neither_changed_nor_saved(loader, teacher):
    method = Distill(
        timm.create_model(TEACHER, pretrained=True), teacher=teacher, eps_warmup_epochs=0
    ).train()
    before = teacher and copy.deepcopy(method.teacher.state_dict())
    fit(method, loader, callbacks=[cost := TrainingCost()]).save_checkpoint("saved.ckpt")
    assert cost.passes == 32 * (5 + 1)
    assert all(name.startswith("model.") for name in torch.load("saved.ckpt")["state_dict"])
    assert teacher is None or same_tensors(method.teacher.state_dict(), before)
    assert (
        fit(
            Distill.load_from_checkpoint("saved.ckpt"), loader, max_epochs=2, ckpt_path="saved.ckpt"
        ).global_step
        == 4
    )


def test_a_teacher_for_other_data_is_refused(digits, loader):
    with pytest.raises(InputError, match="teacher's classes are airplane"):
        fit(Distill(RaNet(TINY), teacher="ra_wrn_mini.cifar10"), ImageData(digits))
    with pytest.raises(InputError, match="teacher cannot take images"):
        fit(Distill(RaNet(TINY), teacher=torch.nn.Conv2d(3, 10, 8)), ImageData(digits))
    with pytest.raises(InputError, match="3 outputs for 10 classes"):
        fit(Distill(RaNet(TINY), teacher=smooth_mlp(classes=3)), loader)
    with pytest.raises(InputError, match="shares weights"):
        Distill(model := smooth_mlp(), teacher=model)


def test_a_run_distils_another_and_knows_it_by_its_weights(ra):
    ra("train", *QUICK, "method=distill", "output_dir=teacher")
    command = ["train", *QUICK, "method=distill", "output_dir=run"]
    ra(*command, "method.teacher=teacher", "trainer.devices=2")
    assert Result.load("run/result.json").context["training"]["passes"] == 128 * 6
    Path("teacher").rename("moved, with a comma")
    assert "finished already" in ra(*command, "method.teacher=moved, with a comma", "trainer.devices=2").out
    ra(*command, f"method.teacher={TEACHER}", "trainer.devices=2", fails="found.teacher")


def test_a_teacher_in_eval_mode_draws_no_warning(ra, recwarn):
    ra("train", *QUICK, "method=distill", f"method.teacher={TEACHER}", "output_dir=run")
    assert not [each for each in recwarn if "eval mode" in str(each.message)]
