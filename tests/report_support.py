"""What the tests of reports share."""

import csv
import dataclasses
from pathlib import Path

from ra_blocks import Result

NAMES = ["<script>alert(1)</script>", "=1+1", "a_b & 5%", "$x$", r"_[1] $\nope{$ |~^#"]


def evaluate_later(run, name, robust, **changes):
    """Give a run an evaluation of its best checkpoint, in which the first `robust` images stand."""
    result = Result.load(run / "result.json")
    context = result.context | {"identity": name, "subject": str(run)}
    evaluation = dataclasses.replace(result, context=context, robust=result.indices < robust, **changes)
    evaluation.save(run / f"evaluations/{name}.json")


def rows(name, folder="sweep/report", kind="tables"):
    return list(csv.DictReader(Path(folder, kind, f"{name}.csv").read_text("utf-8").splitlines()))
