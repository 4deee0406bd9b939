"""The five search algorithms on three synthetic tables, and the time to open a full-size table.

No figure here is a NARes result. A stopped run goes on from what is in its folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from scipy import stats

from ra_blocks.report.searches import runs_by_algorithm
from ra_blocks.search import write_synthetic_table
from ra_blocks.search.benchmark import best_so_far
from ra_blocks.search.synthetic import NOISE

SEEDS = {"random,local,evolution": 400, "gp": 12, "bananas": 3}

OPEN = """import resource, sys, time
from ra_blocks.search import open_table
started = time.perf_counter()
open_table(sys.argv[1]).curve(7, "val_pgd20")
seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(f"{seconds:.2f} s, {peak // 1024} MB")"""


def search(folder: Path, shape: str, workers: int) -> dict:
    if not (table := folder / f"{shape}.jsonl").exists():
        write_synthetic_table(table, shape)
    for algorithms, seeds in SEEDS.items():
        settings = [f"table={table}", f"algorithm={algorithms}", f"seeds={seeds}", f"workers={workers}"]
        command = [
            sys.executable,
            "-m",
            "lightning_modules",
            "search",
            *settings,
            f"output_dir={folder / shape}",
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / shape / "search.json").read_text())


def cell(log: dict, name: str, queries: int) -> str:
    """The gap to the optimum in points, with the 95% interval of its mean."""
    gaps = 100 * (log["optima"]["val_pgd20"] - best_so_far(runs_by_algorithm(log)[name])[:, queries - 1])
    return f"{gaps.mean():.2f} ± {stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps):.2f}"


def compare(folder: Path, workers: int) -> None:
    logs = {shape: search(folder, shape, workers) for shape in NOISE}
    print(
        f"| Algorithm | Seeds | Queries | {' | '.join(logs)} | Seconds a run |\n|{'---|' * (len(logs) + 4)}"
    )
    for name, runs in runs_by_algorithm(logs["rising"]).items():
        seconds = statistics.fmean(
            r["seconds"] for log in logs.values() for r in runs_by_algorithm(log)[name]
        )
        for queries in (250, 500):
            cells = " | ".join(cell(log, name, queries) for log in logs.values())
            print(
                f"| `{name}` | {len(runs)} | {queries} | {cells} | "
                f"{f'{seconds:.3g}' if queries == 500 else ''} |"
            )


def open_full_table(folder: Path) -> None:
    write_synthetic_table(table := folder / "full.jsonl", epochs=100, corruptions=True)
    for read in ("first", "second"):
        found = subprocess.check_output([sys.executable, "-c", OPEN, table], text=True).strip()
        print(f"A table of {table.stat().st_size / 1e6:.0f} MB, {read} read: {found} for the whole process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("compare", "open"))
    parser.add_argument("--folder", type=Path, default=Path("runs/search-benchmark"))
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    compare(options.folder, options.workers) if options.what == "compare" else open_full_table(options.folder)
