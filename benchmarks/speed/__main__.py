"""Run the comparisons, write results/DEVICE.json, and put its table into docs/benchmarks.md."""

import argparse
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from subprocess import CalledProcessError

import torch

from benchmarks.speed import table
from benchmarks.speed.comparisons import Comparisons
from ra_blocks.core.text import write_json, write_text
from ra_blocks.evaluation.provenance import hardware, versions


def compare(options: argparse.Namespace, folder: Path, path: Path) -> list[str]:
    """Write each comparison to `path` as it ends, and return the names of those that failed."""
    started, failed = time.monotonic(), []
    content = {"hardware": hardware(torch.device(options.device)), "versions": versions()}
    earlier = json.loads(path.read_text()) if path.exists() and options.only else {}
    is_alike = all(earlier.get(key) == value for key, value in content.items())
    found = {  # A count of updates holds on another machine, and a time does not.
        name: each
        for name, each in earlier.get("comparisons", {}).items()
        if is_alike or name.startswith("updates/")
    }
    for name, comparison in Comparisons(options, folder, found).named().items():
        if not name.startswith(tuple(options.only) or ""):
            continue
        if time.monotonic() - started > 60 * options.minutes:
            print(f"{name}: out of time. Name it as an argument to add it.")
            continue
        try:
            found[name] = comparison()
        except (EOFError, ConnectionError, CalledProcessError):
            failed.append(name)
            found.pop(name, None)
        print(f"{time.monotonic() - started:5.0f} s  {name}{' failed' * (name in failed)}", flush=True)
        write_json(path, content | {"comparisons": found})
    return failed


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run the comparisons that start with these, and keep the others"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no comparison after this long")
    parser.add_argument(
        "--data", help="CIFAR-10 as {train,test}/<class>/*, for the race to an accuracy and for --checkpoint"
    )
    parser.add_argument("--checkpoint", help="a CIFAR-10 network to evaluate, besides one trained on digits")
    parser.add_argument("--samples", type=int, default=128, help="how many images to evaluate")
    parser.add_argument(
        "--rehearse", action="store_true", help="try the command on tiny work, and only print the table"
    )
    options = parser.parse_args()
    options.samples = 4 if options.rehearse else options.samples
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here.")
    if options.checkpoint and not options.data:
        parser.error("--checkpoint needs --data.")

    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) if options.rehearse else table.RESULTS
        failed = compare(options, Path(folder), results / f"{options.device}.json")
        print(table.markdown(results))
    write_text(table.PAGE, table.rewritten_page())
    if failed:
        print(f"These failed: {', '.join(failed)}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
