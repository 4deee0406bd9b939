"""Record a release in a new folder beside this file: a tiny file of each format."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from lightning_modules.cli import main
from ra_blocks import Result, load_model

HERE = Path(__file__).absolute().parent
TRAINING = ["method=fast_at", "eps=0.05", "data.train_size=400", "data.val_size=20", "trainer.max_epochs=2"]
TRAINING += ["eval.samples=20", "trainer.accelerator=cpu"]
RUN = [*TRAINING, "model.depths=[1,1]", "model.widths=[4,8]", "averaging.decay=0.9", "output_dir=run"]
SEARCH = [*TRAINING, "space=space.yaml", "algorithm=random", "output_dir=search"]
SWEEP = [*TRAINING, "method=fgsm_pgi", "data.train_size=64", "eval.suite=pgd", "model.depths=[1]"]
SWEEP += ["model.widths=[8]", "model.activation=relu", "model.se_ratio=null", "model.retrofit=true"]
SWEEP += ["-m", "seed=0,1", "output_dir=sweep"]
SPACE = "base: ra_wrn_tiny\nchoices:\n  stages: [1]\n  width1: [2, 3, 4]\n"


def probe():
    return torch.linspace(0, 1, 128).view(2, 1, 8, 8)


def _write():
    Path("space.yaml").write_text(SPACE)
    commands = [
        ["train", *RUN],
        ["train", *SWEEP],
        [
            "eval",
            "checkpoint=run",
            "suite=pgd",
            "eps=0.4",
            "samples=20",
            "budgets=[0.1]",
            "save_adversarial=true",
        ],
        ["export", "checkpoint=run", "output_dir=export"],
        ["design", "params=1M", "output=spec.json"],
        ["search", *SEARCH, "queries=2"],
        ["search", "table=search", "algorithm=random", "seeds=2", "output_dir=table-search"],
    ]
    assert not any(main(command) for command in commands)
    expected = {
        "logits": load_model("run")(probe()).tolist(),
        "sweep_logits": load_model("sweep/seed=0")(probe()).tolist(),
        "robust": Result.load("run/result.json").robust.tolist(),
    }
    Path("expected.json").write_text(json.dumps(expected | {"run": RUN, "sweep": SWEEP, "search": SEARCH}))
    for path in (
        *Path().rglob(".*lock"),
        *Path().rglob("*.png"),
        *Path().glob("search/trials/*/checkpoints/*"),
        *Path().glob("sweep/seed=1/checkpoints/*"),
        Path("sweep/multirun.yaml"),  # Hydra's own, with this machine's paths.
    ):
        path.unlink()
    for path in (*Path().rglob("*.yaml"), *Path().rglob("*.json")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write()
        shutil.copytree(folder, HERE / sys.argv[1])
