"""Evaluation and export where memory runs out, or where the user's parts and files are unusual."""

import pytest
import torch
from torch import nn

from ra_blocks import evaluate
from ra_blocks.speed.proof import agrees


def _linear():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), torch.rand(6, 1, 4, 4)
    return model, images, model(images).argmax(1)


class _Hungry(nn.Module):
    """Asks for more memory than any machine has: always, or only when it must give a gradient."""

    def __init__(self, model, always):
        super().__init__()
        self.model, self.always = model, always

    def forward(self, images):
        if self.always or images.requires_grad:
            torch.empty(2**60)
        return self.model(images)


@pytest.mark.parametrize("always", [True, False])
def test_a_failed_allocation_on_a_cpu_is_not_blamed_on_the_model(always):
    model, images, labels = _linear()
    with pytest.raises(RuntimeError, match="allocate memory"):
        evaluate(_Hungry(model, always), images, labels, eps=0.1, suite="pgd", checks="none")


def test_a_failed_allocation_on_a_cpu_is_not_taken_for_a_faulty_shortcut():
    model, images, _ = _linear()
    with pytest.raises(RuntimeError, match="allocate memory"):
        agrees(_Hungry(model, always=True), model, images)
