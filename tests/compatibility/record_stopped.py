"""Record training that a release stopped halfway, and where that release took it from there.

Run it with that release installed: `python record_stopped.py VERSION` writes `stopped/VERSION`.
"""

import contextlib
import copy
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.optim.optimizer import register_optimizer_step_post_hook

import lightning_modules
from lightning_modules.callbacks import WeightAveraging
from lightning_modules.cli import main
from lightning_modules.data import ImageData, read_digits
from lightning_modules.methods import CosineSchedule, CyclicSchedule, Optimizer, StepSchedule
from ra_blocks import NetworkSpec, RaNet
from ra_blocks.attacks import APGD, PGD

HERE = Path(__file__).absolute().parent
COMMON = ["eps=0.05", "data.train_size=128", "data.batch_size=32", "data.val_size=20", "trainer.max_epochs=3"]
COMMON += ["model.depths=[1,1]", "model.widths=[4,8]", "model.stem_width=4", "trainer.accelerator=cpu"]
COMMON += ["validation.steps=1", "eval.samples=20", "eval.suite=pgd", "data.crop_padding=1"]
RUNS = {
    "sat": ["method=sat", "method.steps=2", "averaging.decay=0.9", "schedule=cosine"],
    "trades": ["method=trades", "method.steps=2", "method.awp_gamma=0.005", "schedule=cyclic"],
}
RUNS_SINCE_0_2 = {"fgsm_pgi": ["method=fgsm_pgi", "optimizer=muon", "schedule=linear"]}
STOP_AFTER = 6
"""Updates, of twelve. That is within the second epoch."""

METHODS = {
    "SAT": {
        "steps": 2,
        "optimizer": Optimizer(name="adamw", lr=0.01),
        "schedule": CosineSchedule(warmup=0.3),
        "validation_attack": PGD(eps=0.05, steps=2),
    },
    "MART": {"steps": 1, "beta": 3.0, "schedule": StepSchedule(milestones=(0.7,))},
    "FastAT": {"schedule": CyclicSchedule(), "validation_attack": APGD(eps=0.05, steps=2)},
}


def probe():
    return torch.linspace(0, 1, 128).view(2, 1, 8, 8)


def new_method(name):
    torch.manual_seed(0)
    spec = NetworkSpec(depths=(1,), widths=(4,), stem_width=4, in_chans=1, input_size=(8, 8))
    return getattr(lightning_modules, name)(RaNet(spec), eps=0.05, seed=3, **METHODS[name])


def fit(method, *callbacks, ckpt_path=None):
    """Three epochs under a user's own Trainer. Returns the live weights."""
    live = {}
    keep = LambdaCallback(on_train_batch_end=lambda *_: live.update(copy.deepcopy(method.model.state_dict())))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        callbacks=[WeightAveraging(0.9), keep, *callbacks],
        **quiet,
    )
    data = ImageData(read_digits(), batch_size=32, train_size=128, val_size=20)
    trainer.fit(method, data, ckpt_path=ckpt_path)
    return live


class _SaveFirstEpoch(lightning.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(self.path)


def _stop_halfway(command):
    updates = itertools.count(1)
    hook = register_optimizer_step_post_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGTERM) if next(updates) == STOP_AFTER else None
    )
    assert main(command) == 128 + signal.SIGTERM
    hook.remove()


def _write(version):
    runs = RUNS if version == "0.1" else RUNS | RUNS_SINCE_0_2
    commands = {name: ["train", *COMMON, *settings, f"output_dir={name}"] for name, settings in runs.items()}
    final = {}
    for name, command in commands.items():
        _stop_halfway(command)
        with tempfile.TemporaryDirectory() as elsewhere:
            shutil.copytree(name, f"{elsewhere}/{name}")
            with contextlib.chdir(elsewhere):
                assert main(command) == 0
                final[name] = torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    for name in METHODS:
        fit(new_method(name), _SaveFirstEpoch(f"{name}.ckpt"))
        final[name] = fit(new_method(name), ckpt_path=f"{name}.ckpt")
    torch.save(final, "final_weights.pt")
    Path("commands.json").write_text(json.dumps(commands, indent=1) + "\n")
    for path in Path().rglob(".*lock"):
        path.unlink()
    for path in (*Path().rglob("*.yaml"), *Path().rglob("*.json")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write(sys.argv[1])
        shutil.copytree(folder, HERE / "stopped" / sys.argv[1])
