"""The search algorithms on a real table: how far each ends from its optimum, with the 95% interval."""

import argparse

import numpy as np
from scipy import stats

from ra_blocks.search import open_table
from ra_blocks.search.algorithms import ALGORITHMS
from ra_blocks.search.benchmark import timed_runs
from ra_blocks.search.table import is_accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="anything that open_table takes")
    parser.add_argument("objectives", nargs="+")
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--queries", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=30)
    options = parser.parse_args()
    table = open_table(options.table)
    print("| Objective |", " | ".join(f"`{name}`" for name in options.algorithms), "|")
    for objective in options.objectives:
        scores, cells = table.scores(objective), []
        for name in options.algorithms:
            runs = timed_runs(name, table.space, scores, range(options.seeds), queries=options.queries)
            gaps = max(scores.values()) - np.array([max(told.values()) for told, _ in runs])
            gaps *= 100 if is_accuracy(objective) else 1
            cells.append(f"{gaps.mean():.2f} ± {stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps):.2f}")
        print(f"| {objective} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
