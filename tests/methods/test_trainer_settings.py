"""What a method, its data and its callbacks make of a trainer's less usual settings."""

import pytest
import torch
from lightning import Callback
from support import class_folders, fit, linear_model, quiet_trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import FGSMPGI, SAT, Natural
from lightning_modules.callbacks import BestAndLast, TrainingCost
from lightning_modules.data import Augmentation, ImageData, Phase, read_folder
from lightning_modules.methods import fgsm_pgi
from ra_blocks.attacks import FGSM
from ra_blocks.core import passes
from ra_blocks.core.errors import InputError


def natural():
    return Natural(linear_model(64, 10), validation_attack=FGSM(0.1))


@pytest.fixture
def three_batches(digit_batch):
    return DataLoader(TensorDataset(*(column[:12] for column in digit_batch)), 4)


class Scores(Callback):
    """Logs a score that is highest at the step `peak`, and notes the steps that were validated."""

    def __init__(self, peak):
        self.peak, self.steps = peak, []

    def on_validation_epoch_end(self, trainer, module):
        self.steps.append(trainer.global_step)
        module.log("score", -float(abs(trainer.global_step - self.peak)))


@pytest.mark.parametrize(
    ("interval", "every_n_epochs", "validated", "peak"),
    [(1, 1, [1, 2, 3, 4, 5, 6], 2), (2, 1, [2, 5, 6], 6), (4, None, [4, 6], 6), (1.0, 5, [6], 6)],
)
def test_the_best_and_the_final_weights_count_at_any_interval(
    interval, every_n_epochs, validated, peak, three_batches
):
    callbacks = [scores := Scores(peak), BestAndLast("saved", monitor="score")]
    options = {"val_check_interval": interval, "check_val_every_n_epoch": every_n_epochs}
    trainer = quiet_trainer(max_epochs=2, callbacks=callbacks, **options)
    trainer.fit(natural(), three_batches, three_batches)
    assert scores.steps == validated and torch.load("saved/best.ckpt")["global_step"] == peak
    assert trainer.check_val_every_n_epoch == every_n_epochs


@pytest.mark.parametrize(
    ("phases", "accumulate", "message"),
    [([], 3, "does not divide"), ([Phase(until=0.5, size=4, batch_size=4)], 1, "Phases need")],
)
def test_refusing_a_trainer_leaves_the_dataloader_class_as_it_was(phases, accumulate, message, tmp_path):
    splits, before = read_folder(class_folders(tmp_path)), dict(vars(DataLoader))
    data = ImageData(splits, batch_size=4, phases=phases, augmentation=Augmentation(resized_crop=True))
    with pytest.raises(InputError, match=message):
        fit(natural(), data, accumulate_grad_batches=accumulate)
    assert DataLoader.__init__ is before["__init__"] and vars(DataLoader).keys() == before.keys()


def test_a_method_can_refuse_its_data_before_training(digits, monkeypatch):
    class ColourOnly(Natural):
        def check_training_data(self, data):
            raise InputError(f"It has {data.train_split.image_shape[0]} channel.")

    with pytest.raises(InputError, match="1 channel"):
        fit(ColourOnly(linear_model(64, 10)), ImageData(digits))
    monkeypatch.setattr(fgsm_pgi, "_MOST_BYTES", 1000)
    with pytest.raises(InputError, match="perturbations for 1,294 images"):
        FGSMPGI(linear_model(64, 10)).check_training_data(ImageData(digits))


def test_counting_passes_lists_the_weights_once_a_step(three_batches, monkeypatch):
    listed, names_to_watch = [], passes._names_to_watch
    monkeypatch.setattr(passes, "_names_to_watch", lambda net: listed.append(net) or names_to_watch(net))
    fit(SAT(linear_model(64, 10), steps=4), three_batches, callbacks=[cost := TrainingCost()])
    assert len(listed) == 3 and cost.passes == 12 * (4 * 2 + 3)


def test_augmentation_refuses_pixels_and_never_changes_its_input():
    with pytest.raises(InputError, match="takes uint8 images"):
        Augmentation()(torch.full((2, 3, 4, 4), 0.5), torch.Generator())
    white = torch.full((2, 3, 4, 4), 255.0)
    assert Augmentation()(white, torch.Generator()).unique() == 1 and white.unique() == 255
