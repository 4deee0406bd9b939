"""Made-up tables in NARes's layout, for trying and testing searches. Their numbers say nothing of NARes."""

import itertools
import json
from typing import Any

import numpy as np

from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.core.files import PathLike, atomic_write
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.models import nares
from ra_blocks.search.nares_table import MAX_EPOCHS, NARES_CURVES, NARES_TESTS
from ra_blocks.search.spaces import nares_space

NOISE = {"rising": 1.2, "ridge": 0.7, "rugged": 0.9}
"""Each shape's noise, in standard deviations of its signal.

It is set so that evolution usually misses the optimum in 500 queries, as it does in NARes.
"""


def _signal(shape: str, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each network's quality before noise. `x` has a row for each, with its entries' ranks from 0 to 1."""
    if shape == "rising":  # More of anything helps, by less and less.
        return np.log1p(3 * x) @ rng.uniform(0.3, 1, 6)
    if shape == "ridge":  # Each stage has a best size, and trades depth for width.
        size, balance = (x[:, ::2] + x[:, 1::2]) / 2, x[:, ::2] - x[:, 1::2]
        return -(
            3 * (size - rng.uniform(0.3, 0.8, 3)) ** 2 + 0.3 * (balance - rng.uniform(-0.5, 0.5, 3)) ** 2
        ).sum(1)
    # Several hills, and effects of pairs of entries that follow no order.
    hills = sum(
        rng.uniform(0.6, 1) * np.exp(-((x - top) ** 2).sum(1) / 0.3) for top in rng.uniform(0, 1, (6, 6))
    )
    ranks = (4 * x).round().astype(int)
    pairs = sum(
        rng.normal(size=(5, 5))[ranks[:, i], ranks[:, j]] for i, j in itertools.combinations(range(6), 2)
    )
    return np.log(hills) / np.log(hills).std() + 0.5 * pairs / np.std(pairs)


def _typical_value(key: str) -> float:
    levels = {"loss": 1.5, "lip": 20, "stable": 70, "clean": 80, "val_acc": 70, "train": 65, "Linf": 50}
    return next((level for part, level in levels.items() if part in key), 30)


def write_synthetic_table(
    path: PathLike, shape: str = "rising", *, seed: int = 0, epochs: int = 3, corruptions: bool = False
) -> None:
    """Write a table of all 15,625 NARes networks with invented results, for trying out searches.

    Its numbers say nothing about NARes. Every line is marked `"synthetic": true`, and the table's name says
    so wherever it is shown. Read it with `open_table`.

    Args:
        path: The JSON Lines file to write.
        shape: How accuracy depends on the network. Under `rising`, more depth or width always helps. Under
            `ridge`, each stage has a best size. `rugged` has several peaks.
        seed: Decides the details of that shape, and the noise.
        epochs: The length of each learning curve.
        corruptions: Whether to add results for the 19 corruptions at 5 severities.

    Examples:
        >>> import json, pathlib
        >>> from ra_blocks.search import write_synthetic_table
        >>> write_synthetic_table("synthetic.jsonl", epochs=1)
        >>> lines = pathlib.Path("synthetic.jsonl").read_text().splitlines()
        >>> len(lines), json.loads(lines[0])["arch"]
        (15625, {'D1': 4, 'W1': 8, 'D2': 4, 'W2': 8, 'D3': 4, 'W3': 8})
    """
    check_choice("shape", shape, NOISE)
    check_int("epochs", epochs, 1, MAX_EPOCHS)
    space, rng = nares_space(), np.random.default_rng(check_int("seed", seed, 0))
    vectors = list(space)
    signal = _signal(shape, space.encode(vectors, ordered=True), rng)
    signal = (signal - signal.mean()) / signal.std()
    final = {}
    for key in (*NARES_CURVES, *NARES_TESTS):
        gain = signal + NOISE[shape] * rng.normal(size=len(vectors))
        final[key] = (_typical_value(key) + (-0.05 if "loss" in key or "lip" in key else 1) * gain).round(2)
    best = np.clip(rng.normal(0.74 * epochs, 0.03 * epochs, len(vectors)).astype(int), 0, epochs - 1)
    sizes = nares.sizes(vectors)
    drops = np.outer(np.linspace(0.5, 6, len(ALL_TYPES)), range(1, 6))  # By corruption and severity.

    with atomic_write(path) as file:
        for number, row in enumerate(sorted(range(len(vectors)), key=lambda i: sizes[i][1]), 1):
            progress = 1 - 0.4 * ((np.arange(epochs) - best[row]) / epochs) ** 2
            train = {key: (final[key][row] * progress).round(2).tolist() for key in NARES_CURVES}
            test: dict[str, Any] = {key: final[key][row] for key in NARES_TESTS}
            if corruptions:
                accuracies = (test["test_clean_acc"] - drops).round(2).tolist()
                test["corruptions"] = {
                    name: {str(level): {"acc": value, "loss": 1.0} for level, value in enumerate(values, 1)}
                    for name, values in zip(ALL_TYPES, accuracies, strict=True)
                }
            record = {
                "synthetic": True,
                "arch_id": number,
                "arch": dict(zip(nares.NAMES, vectors[row], strict=True)),
                "Params": sizes[row][0],
                "MACs": sizes[row][1],
                "train": [{"seed": seed, "training_time": 1.0, "best_epoch": int(best[row]), **train}],
                "test_best": [test],
            }
            file.write(json.dumps(record).encode() + b"\n")
