"""The time that `ra report` takes for many copies of one real run, each with 10,000 invented verdicts."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

IMAGES, EPOCHS = 10_000, 100


def processor_seconds() -> float:
    """What all finished child processes have used. Other work on the machine hardly changes it."""
    return os.times().children_user + os.times().children_system


def ra(*arguments: object) -> str:
    started, used = time.perf_counter(), processor_seconds()
    subprocess.run(
        [sys.executable, "-m", "lightning_modules", *map(str, arguments)],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return f"{time.perf_counter() - started:.1f} s, with {processor_seconds() - used:.1f} s of processor time"


def stage(run: Path, sweep: Path, runs: int, seeds: int) -> None:
    rng, config = np.random.default_rng(0), (run / "config.yaml").read_text()
    result = json.loads((run / "result.json").read_text()) | {"samples": IMAGES}
    result["images"] = {
        "clean": "1" * IMAGES,
        "indices": list(range(IMAGES)),
        "labels": [*range(10)] * (IMAGES // 10),
    }
    header, row = (run / "metrics.csv").read_text().splitlines()
    history = "\n".join([header, *(f"{epoch}{row[1:]}" for epoch in range(EPOCHS))])
    for index in range(runs):
        setting, seed = divmod(index, seeds)
        (folder := sweep / str(index)).mkdir(parents=True)
        (folder / "metrics.csv").write_text(history)
        (folder / "config.yaml").write_text(
            config.replace("variant: null", f"variant: v{setting}").replace("\nseed: 0", f"\nseed: {seed}")
        )
        result["images"]["robust"] = "".join(map(str, rng.integers(0, 2, IMAGES)))
        result["protocol"]["weights_sha256"] = str(index)
        size = {
            "params": 1000 + setting,
            "macs": 10**6 + setting**2,
            "wd_ratio": 1 + setting % 30,
            "structure": str(setting),
        }
        result["context"]["model"] |= size
        (folder / "result.json").write_text(json.dumps(result, indent=1))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        run, sweep = Path(name, "run"), Path(name, "sweep")
        ra(
            "train",
            "experiment=digits_laptop",
            "trainer.max_epochs=1",
            "eval.samples=10",
            f"output_dir={run}",
        )
        for runs, seeds in ((100, 1), (1000, 1), (1000, 5)):
            stage(run, sweep, runs, seeds)
            print(f"{runs} runs in {runs // seeds} settings: {ra('report', sweep)}", flush=True)
            shutil.rmtree(sweep)


if __name__ == "__main__":
    main()
