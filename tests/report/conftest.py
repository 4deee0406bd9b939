import dataclasses
import itertools

import pytest
import torch
from support import linear_model

from ra_blocks import evaluate
from ra_blocks.report import sections


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(sections, "STUDIES_WITH_FIGURES", 0)


@pytest.fixture
def measure():
    """Evaluate new weights on the same 100 images. `robust` counts or marks those that are to stand."""
    images = torch.rand(100, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    seeds = itertools.count()

    def result(robust=None, images=images, **options):
        options = {"eps": 0.01, "suite": "pgd", "checks": "none"} | options
        found = evaluate(linear_model(16, 2, next(seeds)), images, torch.arange(100) % 2, **options)
        # These weights are random, so they are no better than the majority's share.
        found = dataclasses.replace(found, warnings=[w for w in found.warnings if "Majority" not in w])
        if robust is None:
            return found
        standing = torch.arange(100) < robust if isinstance(robust, int) else torch.as_tensor(robust)
        return dataclasses.replace(found, clean=torch.ones_like(standing), robust=standing)

    return result
