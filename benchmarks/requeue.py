"""A job on a local Slurm that is requeued at its time limit, beside one that is not.

It has two tasks with loader workers, and no periodic checkpoints. It needs Slurm's programs, and root.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from local_slurm import is_possible, local_slurm
from processes import PATIENCE, wait_for

# It lists the steps that are made. On the first attempt, it dawdles until the signal has come.
PACING = """
import os, time, lightning

class Pace(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        if trainer.is_global_zero:
            with open("steps", "a") as steps:
                print(attempt, trainer.global_step, file=steps)
        time.sleep(1 if attempt == "0" and os.path.exists("dawdle") else 0)
"""
JOB = [
    *(sys.executable, "-m", "lightning_modules", "train", "-m", "cluster=slurm", "output_dir=sweep"),
    *(f"hydra.launcher.{key}" for key in ("gpus_per_node=null", "cpus_per_task=2", "tasks_per_node=2")),
    *("trainer.accelerator=cpu", "trainer.max_epochs=1", "data.workers=1", "data.batch_size=8"),
    *("model.depths=[1,1]", "model.widths=[8,8]", "method=trades", "method.steps=1", "eps=0.1"),
    *("validation.steps=1", "eval.samples=10", "saving.every_minutes=null"),
    "+callbacks.pace._target_=pacing.Pace",
]


def train(
    folder: Path, env: dict[str, str], more: list[str], meanwhile: Callable[[], None] = lambda: None
) -> dict:
    (folder / "pacing.py").write_text(PACING)
    with subprocess.Popen([*JOB, *more], cwd=folder, env=env, stdout=sys.stderr) as launcher:
        try:
            meanwhile()
            if launcher.wait(PATIENCE):
                raise SystemExit(f"The job in {folder} failed.")
        finally:
            launcher.kill()
    return torch.load(folder / "sweep/job/checkpoints/last.ckpt", weights_only=True)["state_dict"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signal-now", action="store_true", help="do not wait for the time limit")
    options = parser.parse_args()
    if not is_possible():
        parser.error("This needs slurmctld, slurmd and slurm-client, and root.")
    with tempfile.TemporaryDirectory() as name, local_slurm(Path(name, "slurm")) as env:
        env["OMP_NUM_THREADS"], unbroken, cut = "1", Path(name, "unbroken"), Path(name, "cut")
        unbroken.mkdir(), cut.mkdir(), (cut / "dawdle").touch()

        def queue(field: str) -> str:
            return subprocess.check_output(["squeue", "--noheader", f"--format={field}"], env=env, text=True)

        def hurry() -> None:
            wait_for((cut / "steps").exists)
            job = queue("%i").strip()
            subprocess.run(["scancel", "--signal=USR2", job], env=env, check=True)
            wait_for(lambda: queue("%T").strip() == "PENDING")
            subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], env=env, check=True)

        if options.signal_now:
            short = ["data.train_size=400"]
            expected, found = train(unbroken, env, short), train(cut, env, short, hurry)
        else:
            expected, found = train(unbroken, env, []), train(cut, env, ["hydra.launcher.timeout_min=4"])
        attempts, steps = zip(*map(str.split, (cut / "steps").read_text().splitlines()), strict=True)
    outcome = {
        "identical": all(torch.equal(tensor, found[key]) for key, tensor in expected.items()),
        "steps_by_attempt": {attempt: attempts.count(attempt) for attempt in sorted(set(attempts))},
        "steps_made_twice": len(steps) - len(set(steps)),
    }
    print(json.dumps(outcome))
    return not outcome["identical"] or outcome["steps_made_twice"] or len(set(attempts)) < 2


if __name__ == "__main__":
    sys.exit(main())
