"""Real processes: DDP, sweeps, launchers and wandb."""

import json
import os
import signal
import subprocess
import sys

import ddp_cases
import pytest
import torch
from processes import PATIENCE, RA, processes_in, run_process, two_torchrun_nodes, wait_for
from support import QUICK, TINY, same_tensors

from lightning_modules.jobs.build import build_trainer
from lightning_modules.jobs.config import TrainerConfig
from lightning_modules.runtime.locks import free_slots
from lightning_modules.runtime.processes import Placement, place
from ra_blocks import RaNet, Result, load_model
from ra_blocks.models.descriptions import structure

SHORT = [*QUICK, "method.steps=1", "eval.options.pgd.steps=1", "trainer.accelerator=cpu"]


def test_every_method_and_suite_on_two_processes(tmp_path):
    run_process(sys.executable, ddp_cases.__file__, cwd=tmp_path)
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert set(first["reductions"]) == {3}  # One for each update: attacks and AWP's probe add none.
    for index, case in enumerate(ddp_cases.CASES):
        (weights, scores, noise), (other_weights, other_scores, other_noise) = (
            first[index, True],
            second[index, True],
        )
        assert all(same_tensors(weights[kind], other_weights[kind]) for kind in weights), case
        assert scores == other_scores and not set(noise) & set(other_noise)
        torch.testing.assert_close(
            first[index, False][:2], ddp_cases.train(*case, batchnorm=False)[:2], atol=1e-5, rtol=0
        )
    for shared, alone in zip(first["evaluations"], ddp_cases.evaluations(), strict=True):
        assert shared["images"] == alone["images"] and shared["protocol"]["processes"] == 2


def test_a_sweep_on_two_processes(tmp_path):
    sweep = ["-m", "method=trades,mart", "eps=8/255,8", "trainer.devices=2", *SHORT, "output_dir=sweep"]
    done = run_process(RA, "train", *sweep, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    outcomes = {
        folder.name: [path.name for path in folder.glob("*.json")] for folder in tmp_path.glob("sweep/*/")
    }
    assert outcomes == {
        f"eps={eps},method={method}": [outcome]
        for eps, outcome in (("8over255", "result.json"), ("8", "failure.json"))
        for method in ("trades", "mart")
    }
    result = Result.load("sweep/eps=8over255,method=mart/result.json")
    assert result.samples == 11 and result.context["training"]["per_device_batch_size"] == 32
    wait_for(lambda: not processes_in(tmp_path))


@pytest.mark.parametrize(
    ("victim", "number", "status"), [("rank", signal.SIGKILL, 1), ("launcher", signal.SIGTERM, 143)]
)
def test_a_dead_rank_or_a_signal_ends_the_job(tmp_path, victim, number, status):
    command = [RA, "train", *SHORT, "trainer.devices=2", "trainer.max_epochs=100000", "output_dir=run"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            wait_for((tmp_path / "run/checkpoints/last.ckpt").exists)
            os.kill(max(processes_in(tmp_path)) if victim == "rank" else job.pid, number)
            errors = job.communicate(timeout=PATIENCE)[1]
        finally:
            job.kill()
    assert job.returncode == status and "Traceback" not in errors, errors
    assert (tmp_path / "run/failure.json").exists() == (victim == "rank")
    assert load_model("run/checkpoints/last.ckpt") and not (tmp_path / "run/result.json").exists()
    wait_for(lambda: not processes_in(tmp_path))


NOTING = """import lightning
class Note(lightning.Callback):
    def on_train_batch_end(self, *_):
        open("stepped", "w").close()
"""


def test_sigterm_to_every_process_saves_despite_loader_workers(tmp_path, cold):
    settings = [
        "data.workers=1",
        "data.train_size=null",
        "data.batch_size=4",
        "trainer.max_epochs=99",
        "+callbacks.note._target_=noting.Note",
        "output_dir=run",
    ]
    (tmp_path / "noting.py").write_text(NOTING)
    command = [RA, "train", *SHORT, *settings]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        wait_for(lambda: len(processes_in(tmp_path)) > 1 and (tmp_path / "stepped").exists())
        os.killpg(job.pid, signal.SIGTERM)
        errors = job.communicate(timeout=PATIENCE)[1]
    assert job.returncode == 143 and "Traceback" not in errors, errors
    assert (tmp_path / "run/checkpoints/last.ckpt").exists()


def test_two_torchrun_nodes_train_one_job(tmp_path):
    first_node, second_node = two_torchrun_nodes()
    job = ["-m", "lightning_modules", "train", *SHORT, "eval.samples=1", "output_dir=run"]
    with subprocess.Popen([*second_node, *job], cwd=tmp_path) as second:
        try:
            run_process(*first_node, *job, cwd=tmp_path)
            assert second.wait(PATIENCE) == 0
        finally:
            second.terminate()
    result = Result.load("run/result.json")
    assert result.samples == 1 and result.context["training"]["processes"] == 2


def test_ra_eval_shares_the_images_out(ra, finished_run):
    command = ["eval", f"checkpoint={finished_run}", "samples=40", "batch_size=8", "trainer.accelerator=cpu"]
    for devices in (1, 2):
        ra(*command, f"trainer.devices={devices}", f"output_dir={devices}")
    alone, shared = (Result.load(f"{devices}/result.json") for devices in (1, 2))
    assert shared.protocol["processes"] == 2 and torch.equal(shared.robust, alone.robust)


def test_submitit_runs_a_sweep(tmp_path):
    launcher = "hydra/launcher=submitit_local"
    run_process(RA, "train", "-m", launcher, "seed=0,1", *SHORT, "output_dir=sweep", cwd=tmp_path)
    assert [Result.load(f"sweep/seed={seed}/result.json").protocol["seed"] for seed in (0, 1)] == [0, 1]


def test_joblibs_processes_can_start_their_own(tmp_path):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "data.workers=1"]
    run_process(RA, "train", "-m", *launcher, "trainer.devices=1,2", *SHORT, "output_dir=sweep", cwd=tmp_path)
    assert len(list(tmp_path.glob("sweep/*/result.json"))) == 2


def test_synchronised_norms_reach_lightning_as_our_plugin(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    config = TrainerConfig(max_epochs=1, sync_batchnorm=True, strategy="ddp_find_unused_parameters_true")
    strategy, model = build_trainer(config, Placement("cpu", 2, 1, 0), [], ".").strategy, RaNet(TINY)
    before = structure(model)
    assert (
        "SyncBatchNorm" in repr(synced := strategy._layer_sync.apply(model)) and structure(synced) == before
    )
    assert strategy._ddp_kwargs["find_unused_parameters"]


def test_jobs_side_by_side_take_different_devices(tmp_path):
    with free_slots(tmp_path, 4, 2) as first:
        with free_slots(tmp_path, 4) as second:
            assert (first, second) == ([0, 1], [2])
        with free_slots(tmp_path, 4, 2) as third:
            assert third == [2, 3]


def test_slurm_tasks_become_ranks(monkeypatch):
    step = {
        "STEP_NUM_TASKS": 4,
        "NTASKS": 4,
        "NTASKS_PER_NODE": 2,
        "STEP_NUM_NODES": 2,
        "PROCID": 3,
        "LOCALID": 1,
    }
    step |= {"NODEID": 1, "JOB_ID": 1234, "NODELIST": "localhost"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": str(value) for name, value in step.items()})
    placement = place("cpu", 1, 1)
    assert (placement.rank, placement.devices, placement.num_nodes, os.environ["MASTER_ADDR"]) == (
        3,
        2,
        2,
        "localhost",
    )


def wandb_records(path):
    """The records of an offline run, which are protocol buffers in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending, position = pending + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_an_offline_wandb_sweep_with_a_failing_job(tmp_path):
    sweep = [
        RA,
        "train",
        "-m",
        "optimizer.lr=1e30,0.2",
        *SHORT,
        "logger=wandb",
        "logger.offline=true",
        "output_dir=lrs",
    ]
    assert run_process(*sweep, cwd=tmp_path, check=False).returncode == 1
    found, ids = {}, set()
    for path in tmp_path.glob("lrs/*/wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        logged = {item.key or item.nested_key[0] for record in records for item in record.history.item}
        summary = {item.key or item.nested_key[0] for record in records for item in record.summary.update}
        exit_code = next(record.exit.exit_code for record in records if record.HasField("exit"))
        is_whole = {
            "val_robust_accuracy",
            "examples/attacked",
        } <= logged and "test/robust_accuracy" in summary
        found[config["optimizer"]["lr"]] = (run.run_group, exit_code, is_whole)
        ids.add(run.run_id)
    assert found == {1e30: ("lrs", 1, False), 0.2: ("lrs", 0, True)} and len(ids) == 2

    run_process(*sweep, cwd=tmp_path, check=False)  # Only the failed job runs again, under its own id.
    segments = [path.stem.removeprefix("run-") for path in tmp_path.glob("lrs/*/wandb/offline-run-*/*.wandb")]
    assert len(segments) == 3 and set(segments) == ids


def test_a_long_command_gives_wandb_names_that_it_accepts(tmp_path):
    notes = ["+" + "long_key" * 8 + f"=a{'x' * 70}1,a{'x' * 70}2"]
    command = [RA, "train", "-m", *SHORT, *notes, "logger=wandb", "logger.offline=true"]
    assert len(" ".join(command[1:])) > 300
    run_process(*command, cwd=tmp_path)
    paths = tmp_path.glob("runs/*/*/wandb/offline-run-*/*.wandb")
    runs = [next(record.run for record in wandb_records(path) if record.HasField("run")) for path in paths]
    assert len({run.display_name for run in runs}) == 2 and len({run.run_group for run in runs}) == 1
    assert all(100 < len(name) <= 128 for run in runs for name in (run.display_name, run.run_group))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.gpu
@pytest.mark.parametrize("synchronised", [False, True])
def test_two_gpus_over_nccl(tmp_path, synchronised):
    settings = [
        "method=trades",
        "method.awp_gamma=0.01",
        "averaging.decay=0.9",
        f"trainer.sync_batchnorm={synchronised}",
    ]
    run_process(RA, "train", *QUICK, *settings, "trainer.devices=2", "output_dir=run", cwd=tmp_path)
    assert Result.load("run/result.json").context["training"]["hardware"] == torch.cuda.get_device_name(0)
