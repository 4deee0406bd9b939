"""Jobs on a real Slurm, and under torchrun, with CPU processes."""

import subprocess
import sys
from pathlib import Path

import pytest
from local_slurm import is_possible, local_slurm
from processes import PATIENCE, RA, processes_in, run_process, two_torchrun_nodes, wait_for
from support import QUICK, class_folders

from ra_blocks import Result

SHORT = [*QUICK, "method.steps=1", "trainer.accelerator=cpu"]
ON_SLURM = ["-m", "cluster=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=2"]
FAILING = '''
import time, lightning
from lightning_modules.runtime import processes

processes.GRACE_SECONDS = 1

class Fail(lightning.Callback):
    """The first process is stuck, as it would be in a collective of NCCL's."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            raise RuntimeError("rank 1 gave up")
        time.sleep(3600)
'''
WAITING = """
import os, signal, time, torch.distributed as dist
from ra_blocks.core.distributed import gathered, waiting_group

dist.init_process_group("gloo"), waiting_group()
if dist.get_rank() == 0:
    signal.signal(signal.SIGALRM, lambda *_: os.mkdir("handled"))
    signal.alarm(1)
is_on_time = dist.get_rank() == 0 or any(time.sleep(0.1) or os.path.exists("handled") for _ in range(3000))
print(gathered(is_on_time))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if not is_possible():
        pytest.skip("needs slurmctld, slurmd and slurm-client, and root to start them")
    with local_slurm(tmp_path_factory.mktemp("slurm")) as env:
        yield {"SLURM_CONF": env["SLURM_CONF"]}


@pytest.mark.extended
def test_srun_trains_and_evaluates_on_two_tasks(slurm, tmp_path):
    class_folders(tmp_path / "images", count=20)
    data = ["data=folder", "data.root=images", "data.train_size=16", "data.val_size=4", "data.batch_size=8"]
    done = run_process("srun", "-n2", RA, "train", *SHORT, *data, "output_dir=run", cwd=tmp_path, env=slurm)
    assert Result.load("run/result.json").context["training"]["processes"] == 2
    assert done.stdout.count("Trained in") == 1
    command = ["eval", "checkpoint=run", "suite=pgd", "trainer.accelerator=cpu", "output_dir=out"]
    run_process("srun", "-n2", RA, *command, cwd=tmp_path, env=slurm)
    assert Result.load("out/result.json").protocol["processes"] == 2


@pytest.mark.extended
def test_a_submitted_job_has_two_tasks_and_asks_for_memory(slurm, tmp_path):
    pytest.importorskip("submitit")
    command = [*ON_SLURM, "hydra.launcher.tasks_per_node=2", *SHORT, "output_dir=sweep"]
    run_process(RA, "train", *command, cwd=tmp_path, env=slurm)
    assert Result.load("sweep/job/result.json").context["training"]["processes"] == 2
    assert "--mem-per-cpu=3G" in next(tmp_path.rglob("*_submission.sh")).read_text()


def failing_job():
    Path("failing.py").write_text(FAILING)
    return ["train", *SHORT, "+callbacks.fail._target_=failing.Fail", "output_dir=run"]


@pytest.mark.extended
def test_a_failed_task_ends_the_others(slurm, tmp_path):
    done = run_process("srun", "-n2", RA, *failing_job(), cwd=tmp_path, env=slurm, check=False)
    assert done.returncode == 1 and "rank 1 gave up" in done.stderr
    assert "Another process of this job has failed" in done.stderr
    wait_for(lambda: not processes_in(tmp_path))


def test_a_failed_node_of_torchrun_ends_the_other(tmp_path):
    first_node, second_node = two_torchrun_nodes()
    job = ["-m", "lightning_modules", *failing_job()]
    with subprocess.Popen([*first_node, *job], cwd=tmp_path) as first:
        try:
            assert run_process(*second_node, *job, cwd=tmp_path, check=False).returncode
            assert first.wait(PATIENCE)
        finally:
            first.terminate()


@pytest.mark.extended
def test_a_requeued_job_saves_on_the_signal_and_ends_as_an_unbroken_one(slurm, tmp_path):
    """The short form of the benchmark, which sends the time limit's signal itself."""
    pytest.importorskip("submitit")
    script = Path(__file__).parents[2] / "benchmarks/requeue.py"
    done = run_process(sys.executable, script, "--signal-now", cwd=tmp_path)
    assert '"identical": true' in done.stdout


def test_a_process_that_waits_for_another_still_handles_signals(tmp_path):
    """The second process arrives only once the first has handled its alarm."""
    Path("waiting.py").write_text(WAITING)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert "[True, True]" in run_process(*torchrun, "waiting.py", cwd=tmp_path).stdout
