"""Each error of a running job says what to do. Doing it reaches a result, with the earlier work kept."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from setbacks import (
    FILES,
    RUN,
    STREAMED,
    allocate_too_much,
    cut_after,
    cut_short,
    events,
    weights,
    zero_a_tensor,
)
from support import same_tensors

from lightning_modules.data import read_folder
from ra_blocks import RaNet, Result
from ra_blocks.evaluation.chunks import run_chunk
from ra_blocks.records.reading import read_config

DAMAGE = [zero_a_tensor, Path.unlink]


@pytest.mark.parametrize(
    ("before", "change", "made"),
    [
        ([], "trainer.accumulate_grad_batches=2", [6, 6, 7, 7]),
        (["trainer.accumulate_grad_batches=4"], "trainer.accumulate_grad_batches=1", [6, 7, 8, 9]),
        ([], "trainer.precision=bf16-mixed", [6, 7, 8, 9]),
    ],
)
def test_a_run_goes_on_with_other_accumulation_or_precision(ra, steps, before, change, made):
    cut_after(steps, 5, [*RUN, *before])
    assert change.partition("=")[0] in ra(*RUN, change).out
    rows = [line.split(",")[:2] for line in Path("run/metrics.csv").read_text().splitlines()[1:]]
    assert steps[:4] == made and rows == [["0", "4"], ["1", "8"], ["2", "12"]]
    assert f"After step 6: It goes on with {change.partition('=')[0]}" in events()
    ra(*RUN, *before, fails="another config")  # A finished run is what it is.


def test_a_run_goes_on_with_other_devices(ra, steps):
    cut_after(steps, 5)
    ra(*RUN, "trainer.devices=2")
    training = Result.load("run/result.json").context["training"]
    assert training["events"] == ["After step 6: It goes on with trainer.devices (1 → 2)."]
    assert training["processes"] == 2 and Path("run/metrics.csv").read_text().splitlines()[-1].startswith(
        "2,12,"
    )


def test_auto_keeps_the_precision_that_a_run_began_with(ra, steps, monkeypatch):
    cut_after(steps, 1)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    ra(*RUN, "trainer.precision=auto")
    assert Result.load("run/result.json").context["training"]["precision"] == "32-true" and not events()


def test_an_extended_run_is_the_longer_run_where_the_rate_is_constant(ra, steps):
    constant = [*RUN, "~schedule"]
    ra(*constant, "trainer.max_epochs=2", "output_dir=short")
    ra(*constant, "output_dir=long")
    before = {path: path.read_bytes() for path in Path("short").rglob("*") if path.is_file()}
    ra(*constant, "extend_from=short", "eps=0.1", fails="eps (0.05 → 0.1)")
    ra(*constant, "extend_from=short", "trainer.max_epochs=2", fails="Raise trainer.max_epochs")
    ra(*constant, "extend_from=nowhere", fails="no run folder")
    cut_after(steps, 9, [*constant, "extend_from=short"])
    assert before == {path: path.read_bytes() for path in before}
    shutil.rmtree("short")
    ra(*constant, "extend_from=short")
    assert steps == [10, 11] and same_tensors(weights(), weights("long"))
    assert events() == "After step 8: It extends short with trainer.max_epochs (2 → 3)."


def test_extending_a_run_that_ended_within_an_epoch_gives_the_longer_runs_rates(ra, monkeypatch):
    rates, step = [], torch.optim.SGD.step

    def noting(optimizer, *arguments, **options):
        loss = step(optimizer, *arguments, **options)
        rates.append(optimizer.param_groups[0]["lr"])
        return loss

    monkeypatch.setattr(torch.optim.SGD, "step", noting)
    command = [*RUN, "trainer.max_epochs=20", "trainer.max_steps=12"]
    ra(*command, "output_dir=long")
    ra(*command, "trainer.max_steps=5", "output_dir=short")
    ra(*command, "extend_from=short")
    assert len(rates) == 24 and rates[17:] == pytest.approx(rates[5:12])


def test_a_scheduler_with_an_end_of_its_own_is_not_extended(ra):
    command = [*RUN, "~schedule", "+schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"]
    ra(*command, "+schedule.T_max=1", "trainer.max_epochs=1", "output_dir=short")
    ra(*command, "+schedule.T_max=3", "extend_from=short", fails="Use init_from")
    ra(*command, "+schedule.T_max=3", "init_from=short")


@pytest.mark.parametrize("damage", DAMAGE)
def test_without_its_last_checkpoint_a_run_goes_on_from_its_best(ra, steps, damage):
    ra(*RUN, "output_dir=unbroken")
    cut_after(steps, 9)
    damage(Path("run/checkpoints/last.ckpt"))
    assert "so the run goes on from best.ckpt" in ra(*RUN).err
    assert steps[0] in (4, 8) and "last.ckpt is" in events()
    assert all(same_tensors(weights(name=name), weights("unbroken", name)) for name in ("best", "last"))


@pytest.mark.parametrize(("damage", "step"), [(Path.unlink, 9), (cut_short, 9), (zero_a_tensor, 11)])
def test_without_its_best_checkpoint_a_run_chooses_anew(ra, steps, damage, step):
    cut_after(steps, step)
    damage(Path("run/checkpoints/best.ckpt"))
    assert "best.ckpt is" in ra(*RUN).err
    assert steps == list(range(step + 1, 12)) and same_tensors(weights(name="best"), weights())
    assert Result.load("run/result.json").context["training"]["best_epoch"] == 2


def test_damaged_checkpoints_are_refused_by_name(ra, steps):
    cut_after(steps, 9)
    for path in (paths := list(Path("run/checkpoints").iterdir())):
        zero_a_tensor(path)
    for command in ("eval", "export"):
        ra(command, "checkpoint=run", fails="best.ckpt is cut short, damaged")
    assert "last.ckpt" in ra(*RUN, fails="remove them to start again").err
    for path in paths:
        path.unlink()
    ra(*RUN)
    assert steps[0] == 0


def as_imagenet(images):
    """ImageNet's files are first decoded during training, and those of other folders before it."""
    (images / "test").rename(images / "val")
    return [*(word.replace("=folder", "=imagenet") for word in STREAMED), "data.size=16"]


@pytest.mark.parametrize(("remedy", "workers"), [("remove", 0), ("skip", 1)])
def test_an_unreadable_image_saves_first_and_costs_no_step(ra, steps, images, remedy, workers):
    command = [*as_imagenet(images), "trainer.max_epochs=2", f"data.workers={workers}"]
    cut_short(bad := images / "train/cat/10.jpg")
    ra(*command, "data.skip_unreadable=true", "output_dir=skipping")
    steps.clear()
    assert "cat/10.jpg" in ra(*command, fails="The run is saved").err
    if remedy == "remove":
        bad.unlink()
    ra(*command, *["data.skip_unreadable=true"] * (remedy == "skip"))
    assert steps == list(range(32)) and same_tensors(weights(), weights("skipping"))
    assert "cat/10.jpg" in events() and "cat/10.jpg" in events("skipping")


def test_one_process_of_two_meets_an_unreadable_image(ra, images):
    command = [*as_imagenet(images), "trainer.max_epochs=1", "trainer.devices=2"]
    cut_short(bad := images / "train/cat/10.jpg")
    ra(*command, fails="The run is saved")
    assert Path("run/checkpoints/last.ckpt").exists()
    bad.unlink()
    ra(*command)
    assert "cat/10.jpg" in events()


def test_an_unreadable_test_image_costs_no_training(ra, steps, images):
    command = [*FILES, "data.size=130", "trainer.max_steps=2", "eval.samples=null", "eval.suite=pgd"]
    command += ["+eval.options.pgd.steps=1", "model.stem_stride=4"]
    cut_short(bad := images / "test/cat/1.jpg")
    ra(*command, fails="cat/1.jpg")
    assert not steps
    bad.unlink()
    ra(*command)
    assert steps == [0, 1] and Result.load("run/result.json").samples == 67


def test_removing_a_file_moves_no_other_between_the_splits(ra, steps, images):
    shutil.rmtree(images / "test")
    cut_after(steps, 1, command := [*FILES, "trainer.max_epochs=1", "eval.samples=null"])
    ra(*command, "output_dir=whole")
    train = read_folder(images).train
    Path(train.images.paths(train.rows[:1])[0]).unlink()
    shutil.move(images, "moved")
    ra(*command, "data.root=moved")
    scored, whole = (Result.load(f"{run}/result.json").protocol["images_sha256"] for run in ("run", "whole"))
    ra("eval", "checkpoint=run", "suite=pgd", "steps=1", "output_dir=later")
    assert scored == whole == Result.load("later/result.json").protocol["images_sha256"]


def test_other_images_under_the_same_names_are_still_refused(ra, steps, images):
    cut_after(steps, 1, FILES)
    (images / "train/cat/5.jpg").unlink()
    for path in (images / "train/dog").iterdir():
        shutil.copy(images / "test/dog/0.jpg", path)
    ra(*FILES, fails="another config")


def test_a_file_that_is_no_image_can_be_skipped_from_the_start(ra, images):
    for name in ("train/cat/3.jpg", "test/dog/4.jpg"):
        (images / name).write_bytes(b"")
    ra(*FILES, fails="Replace or remove it")
    ra(*FILES, "trainer.max_epochs=1", "eval.samples=null", "data.skip_unreadable=true")
    assert "cat/3.jpg" in events() and Result.load("run/result.json").samples == 67


@pytest.mark.parametrize("limit", [[], ["trainer.limit_train_batches=4"]])
def test_out_of_memory_in_training_names_a_change_that_is_accepted(ra, steps, limit):
    steps.at[6] = allocate_too_much
    advice = re.search(
        r"Add (.*) to go on", ra(*RUN, *limit, "saving.every_steps=1", fails="Out of memory").err
    )
    steps.clear()
    ra(*RUN, *limit, *advice[1].split())
    assert steps == [step for step in range(6, 12) for _ in range(2)]


@pytest.mark.parametrize("command", ["train", "eval"])
def test_out_of_memory_in_scoring_keeps_the_finished_chunks(ra, finished_run, monkeypatch, command):
    scored = []

    def second_fails(plan, rows, *arguments):
        scored.append(len(rows))
        if len(scored) == 2:
            allocate_too_much()
        return run_chunk(plan, rows, *arguments)

    monkeypatch.setattr("ra_blocks.evaluation.chunks.run_chunk", second_fails)
    typed = [*RUN, "eval.samples=100", "eval.batch_size=16"]
    if command == "eval":
        shutil.copytree(finished_run, "run")
        typed = ["eval", "checkpoint=run", "suite=pgd", "samples=100", "batch_size=16"]
    advice = re.search(r"Set (\S+size=8)", ra(*typed, fails="Out of memory").err)
    ra(*typed, advice[1])
    assert scored == [64, 36, 36]


def test_a_network_that_cannot_be_allocated_is_one_line(ra, monkeypatch):
    monkeypatch.setattr(RaNet, "__init__", lambda *_, **__: allocate_too_much())
    ra(*RUN, fails="Choose a smaller model")


def test_a_folder_that_is_moved_is_not_made_again(ra, steps):
    steps.at[6] = lambda: Path("run").rename("moved")
    ra(*RUN, fails="set output_dir to where it is now")
    steps.clear()
    ra(*RUN, "output_dir=moved")
    assert not Path("run").exists() and steps[0] == 4 and read_config(Path("moved/config.yaml"))


def test_a_full_disk_leaves_the_last_checkpoint(ra, steps):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    steps.at[6] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        ra(*RUN, fails=".ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    steps.clear()
    ra(*RUN)
    assert steps[0] == 4
