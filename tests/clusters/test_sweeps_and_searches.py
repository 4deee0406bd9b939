"""A sweep or a search goes on as a single run does, and a setback costs it no job or trial."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from setbacks import RUN, STREAMED, allocate_too_much, cut_after, cut_short, zero_a_tensor

from lightning_modules.cli import main
from ra_blocks import Result


def search(run):
    Path("space.yaml").write_text("base: ra_wrn_tiny\nchoices:\n  stages: [1]\n  width1: [4, 8, 12]")
    training = [word for word in run[1:] if not word.startswith("model.")]
    return ["search", *training, "space=space.yaml", "algorithm=random", "queries=2", "trainer.max_epochs=2"]


def statuses():
    """A network that has hardly been trained may be suspect, and that is a finished trial too."""
    trials = json.loads(Path("run/search.json").read_text())["trials"]
    return [trial["status"].replace("suspect", "finished") for trial in trials]


def test_a_sweeps_finished_jobs_stay_while_the_others_take_smaller_steps(ra, steps):
    sweep = [RUN[0], "-m", *RUN[1:], "trainer.max_epochs=1"]
    steps.at[3] = lambda: steps.at.update({2: allocate_too_much})
    advice = re.search(r"Add (.*) to go on", ra(*sweep, "seed=0,1", fails="seed=1").err)[1].split()
    ra(*sweep, "seed=0,1", *advice, "--dry-run")
    assert "stays as it was trained" in ra(*sweep, "seed=0,1", *advice).out
    results = [Result.load(f"run/seed={seed}/result.json") for seed in (0, 1)]
    assert [result.context["training"]["per_device_batch_size"] for result in results] == [32, 16]


def test_a_search_keeps_its_precision(ra, monkeypatch):
    for queries, has_bf16 in ((1, False), (2, True)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda has=has_bf16: has)
        ra(*search(RUN), "trainer.precision=auto", f"queries={queries}")
    assert Result.load("run/trials/002/result.json").context["training"]["precision"] == "32-true"


def test_running_out_of_memory_spends_no_trial(ra, steps):
    steps.at[5] = allocate_too_much
    advice = re.search(r"Add (.*) to go on", ra(*search(RUN), fails="Out of memory").err)[1].split()
    steps.clear()
    ra(*search(RUN), *advice)
    assert steps[0] == 4 and statuses() == ["finished"] * 2


@pytest.mark.parametrize("names", [["last"], ["last", "best"]])
def test_damaged_checkpoints_spend_no_trial(ra, steps, names):
    cut_after(steps, 5, search(RUN))
    for path in (paths := [Path(f"run/trials/001/checkpoints/{name}.ckpt") for name in names]):
        zero_a_tensor(path)
    if len(paths) == 2:
        ra(*search(RUN), fails="remove them to start again")
        for path in paths:
            path.unlink()
    ra(*search(RUN))
    assert statuses() == ["finished"] * 2


def test_an_unreadable_image_spends_no_trial_and_moves_no_other(ra, images):
    ra(*search(STREAMED), "queries=1")
    cut_short(bad := images / "train/cat/10.jpg")
    ra(*search(STREAMED), fails="cat/10.jpg")
    bad.unlink()
    ra(*search(STREAMED), "queries=3")
    scored = {Result.load(path).protocol["images_sha256"] for path in Path("run").rglob("result.json")}
    assert statuses() == ["finished"] * 3 and len(scored) == 1


def test_a_preemption_does_not_hide_the_signal_to_requeue(steps, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    steps.at[1] = lambda: os.kill(os.getpid(), signal.SIGTERM)
    steps.at[5] = lambda: [os.kill(os.getpid(), number) for number in (signal.SIGUSR2, signal.SIGTERM)]
    assert main(RUN) == 128 + signal.SIGUSR2 and steps == list(range(6))


def test_a_long_validation_gives_way_to_a_requeue(steps, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setattr("lightning_modules.callbacks.resumable.SECONDS_TO_END_VALIDATION", 0)
    steps.at[7] = lambda: os.kill(os.getpid(), signal.SIGUSR2)
    assert main(RUN) == 128 + signal.SIGUSR2
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["global_step"] == 4
