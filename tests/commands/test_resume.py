"""A run that is stopped, however and wherever, ends as an unbroken one does."""

import os
import runpy
import signal

import pytest
import support
import torch
from support import QUICK, ROOT, same_tensors

from lightning_modules.cli import main
from lightning_modules.methods import Method

SETTINGS = [*QUICK, "method=trades", "method.steps=1", "method.awp_gamma=0.01", "averaging.decay=0.9"]
SETTINGS += ["data.batch_size=32", "data.generated=pool.npz", "data.crop_padding=1", "model.drop_rate=0.2"]
SETTINGS += ["trainer.max_epochs=3", "eval.samples=2"]


def final_state(run):
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    rows = [line.split(",")[:-1] for line in (run / "metrics.csv").read_text().splitlines()]
    return checkpoint["state_dict"] | checkpoint["ra_blocks"]["weights"], rows


PHASES = ["data=imagenet", "data.root=images", "data.size=16", "data.resize=null", "data.workers=0"]
PHASES += ["data.generated=null", "data.train_size=16", "data.val_size=2", "data.batch_size=2"]
PHASES += ["data.phases=[{until:0.3,size:8,batch_size:4},{until:0.6,size:12,batch_size:4}]"]


@pytest.mark.parametrize("extra", [[], ["trainer.accumulate_grad_batches=2", "trainer.max_steps=11"], PHASES])
def test_a_signal_at_any_step_saves_and_the_same_command_goes_on(ra, tmp_path, monkeypatch, capsys, extra):
    support.write_pool(tmp_path / "pool.npz", shape=(8, 8, 1))
    support.class_folders(tmp_path / "images", ["train", "val"], count=9, size=(20, 20))
    ra("train", *SETTINGS, *extra, "output_dir=unbroken")

    # An epoch has four steps, so these fall within one, at the end of one, and at the start of one.
    signals = {1: signal.SIGTERM, 3: signal.SIGINT, 4: signal.SIGTERM, 7: signal.SIGTERM, 10: signal.SIGINT}
    training_step = Method.training_step

    def signalled_step(self, *arguments):
        if number := signals.pop(self.global_step, None):
            os.kill(os.getpid(), number)
        return training_step(self, *arguments)

    monkeypatch.setattr(Method, "training_step", signalled_step)
    statuses = [main(["train", *SETTINGS, *extra, "output_dir=cut"]) for _ in range(6)]
    assert statuses == [143, 130, 143, 143, 130, 0] and "Traceback" not in capsys.readouterr().err
    expected, expected_rows = final_state(tmp_path / "unbroken")
    found, rows = final_state(tmp_path / "cut")
    assert same_tensors(found, expected) and rows == expected_rows and len(rows) == 4


def test_kill_9_on_two_processes(tmp_path):
    """The benchmark's case, with less to validate and score."""
    benchmark = runpy.run_path(str(ROOT / "benchmarks/kill_and_resume.py"))
    benchmark["SETTINGS"] += ["method.steps=1", "data.val_size=20", "validation.steps=1"]
    benchmark["SETTINGS"] += ["eval.samples=2", "eval.suite=pgd", "eval.options.pgd.steps=1"]
    outcome = benchmark["run_case"]("single-2", 1, 3, tmp_path)
    assert outcome["identical"] and outcome["kills"] == 1
