"""The GPU tests, then the GPU column of docs/benchmarks.md. It runs offline, and ends within --minutes."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.speed import table
from ra_blocks.core.text import write_text

TESTS_SHARE = 0.35
SECONDS_TO_FINISH = 15


def run_for(seconds: float, *arguments: str) -> int | None:
    """The exit status of `python -m ARGUMENTS`, or `None` if time ran out. Its children end with it."""
    command, root = [sys.executable, "-m", *arguments], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, start_new_session=True) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    options, for_speed = parser.parse_known_args()
    deadline = time.monotonic() + 60 * options.minutes - SECONDS_TO_FINISH
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here.")
    files = [str(p) for p in Path(__file__).parents[1].glob("tests/**/*.py") if "mark.gpu" in p.read_text()]
    workers = str(min((os.cpu_count() or 1) // 4, 4))
    tests = run_for(60 * options.minutes * TESTS_SHARE, "pytest", "-v", "-n", workers, "-m", "gpu", *files)
    speed = run_for(deadline - time.monotonic(), "benchmarks.speed", "--device", "cuda", *for_speed)
    write_text(table.PAGE, table.rewritten_page())
    print(f"The tests {'ran out of time' if tests is None else 'failed' if tests else 'passed'}.")
    print(f"{table.PAGE} has the comparisons that ended" + (" in time." if speed is None else "."))
    return int(tests != 0 or bool(speed))


if __name__ == "__main__":
    sys.exit(main())
