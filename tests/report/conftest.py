import dataclasses
import itertools
import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from report_support import NAMES
from support import linear_model

from ra_blocks import evaluate
from ra_blocks.report import sections


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(sections, "FIGURES", ())


@pytest.fixture(scope="session")
def stage(finished_run):
    """Copy a real run's records, with another setting, seed and verdicts."""
    real_config = yaml.safe_load((finished_run / "config.yaml").read_text())

    def copy(variant=None, seed=0, accuracy=0.5, eps=0.05, under="sweep", passes=None, size=(), **changes):
        number = len(list(Path(under).glob("*")))
        folder, rng = Path(under, f"{number:02}"), np.random.default_rng(number)
        folder.mkdir(parents=True)
        shutil.copy(finished_run / "metrics.csv", folder)
        config = deepcopy(real_config)
        for key, value in ({"variant": variant, "seed": seed} | changes).items():
            group, _, name = key.rpartition("__")  # As in trainer__max_steps.
            (config[group] if group else config)[name] = value
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        result = json.loads((finished_run / "result.json").read_text()) | {"eps": eps}
        standing = rng.permutation(result["samples"]) < round(accuracy * result["samples"])
        result["images"] |= {"clean": "1" * len(standing), "robust": "".join(map(str, standing * 1))}
        result["protocol"]["weights_sha256"] = str(folder)
        result["context"]["data"]["classes"][:5] = NAMES
        result["context"]["training"] |= {"passes": passes, "seed": seed}
        result["context"]["command"] = f"ra train variant={variant}"
        result["context"].pop("overrides", None)
        result["context"]["model"] |= {
            "params": int(1e4 * accuracy),
            "wd_ratio": 20 * accuracy,
            "structure": str(variant),
            **dict(size),
        }
        (folder / "result.json").write_text(json.dumps(result))
        return folder

    return copy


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
