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


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run the comparisons that start with these, and keep the others"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no comparison after this long")
    parser.add_argument(
        "--data", help="CIFAR-10 as {train,test}/<class>/*, for --checkpoint and the GPU's recipe"
    )
    parser.add_argument("--checkpoint", help="a CIFAR-10 network to evaluate, besides one trained on digits")
    parser.add_argument("--samples", type=int, default=128, help="how many images to evaluate")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here.")
    if options.checkpoint and not options.data:
        parser.error("--checkpoint needs --data.")

    path, started, failed = table.RESULTS / f"{options.device}.json", time.monotonic(), []
    content = {"hardware": hardware(torch.device(options.device)), "versions": versions()}
    earlier = json.loads(path.read_text()) if path.exists() and options.only else {}
    found = earlier["comparisons"] if all(earlier.get(key) == value for key, value in content.items()) else {}
    with tempfile.TemporaryDirectory() as folder:
        for name, compare in Comparisons(options, Path(folder)).named().items():
            if not name.startswith(tuple(options.only) or ""):
                continue
            if time.monotonic() - started > 60 * options.minutes:
                print(f"{name}: out of time. Name it as an argument to add it.")
                continue
            try:
                found[name] = compare()
            except (EOFError, ConnectionError, CalledProcessError):
                failed.append(name)
                found.pop(name, None)
            print(
                f"{time.monotonic() - started:5.0f} s  {name}: "
                f"{found.get(name, {}).get('ratios', found.get(name, 'failed'))}",
                flush=True,
            )
            write_json(path, content | {"comparisons": found})
    write_text(table.PAGE, table.rewritten_page())
    print(
        f"Wrote {path} and the table in {table.PAGE}."
        + (f" These failed: {', '.join(failed)}." if failed else "")
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
