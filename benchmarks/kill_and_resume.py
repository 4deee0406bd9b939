"""Kill `ra train` with SIGKILL at random moments, rerun it, and compare it with an unbroken run.

Every second kill waits for a checkpoint to be half written. Exits with an error unless the weights
are bit-identical and metrics.csv has one row for each epoch.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from processes import processes_in

CASES = ("single-1", "single-2", "sweep-1", "sweep-2")
SETTINGS = [
    *("model.depths=[1,1]", "model.widths=[8,16]", "model.drop_rate=0.1", "method=trades", "method.steps=2"),
    *("method.awp_gamma=0.005", "averaging.decay=0.9", "data.generated=pool.npz", "data.crop_padding=1"),
    *("data.train_size=320", "data.batch_size=32", "saving.every_steps=3", "eval.samples=20", "eps=0.1"),
    "trainer.accelerator=cpu",
]


def newest_checkpoint(output: Path) -> int:
    return max((path.stat().st_mtime_ns for path in output.glob("**/last.ckpt")), default=0)


def run_until_killed(
    command: list[str], output: Path, draw: random.Random, *, in_a_write: bool
) -> bool | None:
    """Returns whether a half-written checkpoint was left, or `None` if the command finished first."""
    saved, stale = newest_checkpoint(output), set(output.glob("**/checkpoints/*.partial"))

    def partial() -> bool:
        return bool(set(output.glob("**/checkpoints/*.partial")) - stale)

    with subprocess.Popen(command, cwd=output.parent, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and newest_checkpoint(output) == saved:
            time.sleep(0.02)
        time.sleep(draw.uniform(0, 0.3))
        while in_a_write and job.poll() is None and not partial():
            time.sleep(0.0005)
        if job.poll() is not None:
            return None
        # Stop the ranks too, or they would finish the write in the instant that they outlive the launcher.
        for pid in processes_in(output.parent) if in_a_write else [job.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    return partial()


def outcome(output: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    for path in sorted(output.glob("**/*.ckpt")):
        checkpoint = torch.load(path, weights_only=True)
        tensors = checkpoint["state_dict"] | checkpoint["ra_blocks"]["weights"]
        found[str(path.relative_to(output))] = {name: t.numpy().tobytes() for name, t in tensors.items()}
    for path in sorted(output.glob("**/metrics.csv")):
        found[str(path.relative_to(output))] = [line.split(",")[:2] for line in path.read_text().splitlines()]
    for path in sorted(output.glob("**/result.json")):
        found[str(path.relative_to(output))] = json.loads(path.read_text())["images"]
    return found


def run_case(case: str, kills: int, epochs: int, folder: Path) -> dict[str, object]:
    kind, devices = case.split("-")
    rng = np.random.default_rng(0)
    np.savez(
        folder / "pool.npz", image=rng.integers(0, 256, (500, 8, 8, 1), np.uint8), label=np.arange(500) % 10
    )
    command = [sys.executable, "-m", "lightning_modules", "train", *SETTINGS, f"trainer.devices={devices}"]
    command += (
        ["-m", "seed=0,1", f"trainer.max_epochs={epochs // 2}"]
        if kind == "sweep"
        else [f"trainer.max_epochs={epochs}"]
    )
    subprocess.run([*command, "output_dir=unbroken"], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    command, draw, left = [*command, "output_dir=killed"], random.Random(case), []
    while len(left) < kills:
        partial = run_until_killed(command, folder / "killed", draw, in_a_write=len(left) % 2 == 1)
        if partial is None:
            break
        left.append(partial)
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    expected = outcome(folder / "unbroken")
    identical = bool(expected) and outcome(folder / "killed") == expected
    return {"case": case, "kills": len(left), "during_a_write": sum(left), "identical": identical}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=24)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=CASES, help="a run or a sweep, on 1 or 2 processes"
    )
    options = parser.parse_args()
    rows = []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(run_case(case, options.kills, options.epochs, Path(folder)))
        print(json.dumps(rows[-1]), flush=True)
    return int(not all(row["identical"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
