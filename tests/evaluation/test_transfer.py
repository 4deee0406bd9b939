"""The suite that attacks another model."""

import copy

import pytest
import torch
from support import Then, smooth_mlp

from ra_blocks import InputError, evaluate
from ra_blocks.evaluation.result import remarks

MODEL = smooth_mlp()


def test_transfer_asks_only_the_source_for_gradients(trained, digit_batch):
    def without_gradients(images):
        assert not (images.requires_grad and len(images) > 1)
        return images

    direct = evaluate(trained, *digit_batch, eps=0.15, suite="pgd", checks="none")
    model = Then(trained, before=without_gradients)
    twin, stranger = (
        evaluate(model, *digit_batch, eps=0.15, suite="transfer", source=source, steps=20)
        for source in (trained, smooth_mlp(seed=1))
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


@pytest.mark.parametrize(
    ("model", "source", "is_own"),
    [
        (MODEL, copy.deepcopy(MODEL), True),
        (MODEL, smooth_mlp(seed=1), False),
        (torch.nn.Flatten(), torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Flatten()), False),
    ],
)
def test_the_same_weights_are_a_warning(model, source, is_own):
    images = torch.full((2, 1, 8, 8), 0.5)
    result = evaluate(model, images, torch.arange(2), eps=0.1, suite="transfer", source=source, steps=1)
    assert any(warning.startswith("Not a transfer") for warning in result.warnings) == is_own
    assert ("these very weights" in remarks(result)[0]) == is_own
