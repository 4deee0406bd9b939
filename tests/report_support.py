"""What the tests of reports share."""

import csv
from pathlib import Path

NAMES = ["<script>alert(1)</script>", "=1+1", "a_b & 5%", "$x$", r"_[1] $\nope{$ |~^#"]


def rows(name, folder="sweep/report", kind="tables"):
    return list(csv.DictReader(Path(folder, kind, f"{name}.csv").read_text("utf-8").splitlines()))
