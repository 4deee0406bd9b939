"""The suite that attacks another model."""

import copy
from pathlib import Path

import pytest
import torch
from support import Then, smooth_mlp

from ra_blocks import InputError, Normalize, compare, evaluate

MODEL = smooth_mlp()


def test_transfer_asks_only_the_source_for_gradients(trained, digit_batch):
    def without_gradients(images):
        assert not (images.requires_grad and len(images) > 1)
        return images

    direct = evaluate(trained, *digit_batch, eps=0.15, suite="pgd", checks="none")
    model = Then(trained, before=without_gradients)
    relative = copy.deepcopy(trained)
    relative[-1].weight.data *= 1.01
    twin, stranger = (
        evaluate(model, *digit_batch, eps=0.15, suite="transfer", source=source, steps=20)
        for source in (relative, smooth_mlp(seed=1))
    )
    assert twin.robust_accuracy == pytest.approx(direct.robust_accuracy, abs=0.03)
    assert stranger.robust_accuracy > twin.robust_accuracy + 0.2
    assert twin.protocol["options"] != stranger.protocol["options"]


@pytest.mark.parametrize(
    ("source", "message"), [(None, "needs source"), ("run", "load_model"), (smooth_mlp(5), "has 5 classes")]
)
def test_a_bad_source_is_refused(trained, digit_batch, source, message):
    with pytest.raises(InputError, match=message):
        evaluate(trained, *digit_batch, eps=0.1, suite="transfer", source=source)


@pytest.mark.parametrize("source", [copy.deepcopy(MODEL), torch.nn.Sequential(Normalize([0], [1]), MODEL)])
def test_the_same_weights_are_refused_before_any_work(source, digit_batch):
    with pytest.raises(InputError, match="same weights"):
        evaluate(MODEL, *digit_batch, eps=0.1, suite="transfer", source=source, progress_dir="progress")
    assert not Path("progress").exists()


def test_a_defence_is_attacked_from_the_network_behind_it(trained, digit_batch):
    defended = Then(trained, before=lambda x: (16 * x).round() / 16)
    result = evaluate(defended, *digit_batch, eps=0.15, suite="transfer", source=trained, steps=2)
    assert result.robust_accuracy < result.clean_accuracy
    assert list(compare({"rounding": result}).settings) == ["rounding"]


def test_models_without_weights_need_not_be_the_same():
    model, source = torch.nn.Flatten(), torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Flatten())
    images = torch.full((2, 1, 8, 8), 0.5)
    assert evaluate(model, images, [0, 1], eps=0.1, suite="transfer", source=source, steps=1).samples == 2
