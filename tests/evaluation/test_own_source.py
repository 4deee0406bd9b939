"""A model that is its own source has met no transfer attack."""

import copy

import pytest
import torch
from support import smooth_mlp

from ra_blocks import evaluate
from ra_blocks.evaluation.result import remarks

MODEL = smooth_mlp()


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
