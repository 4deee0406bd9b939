"""The lines of NARes's `cifar10.jsonl`, turned into arrays."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import parse_json
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.models import nares
from ra_blocks.search.table import is_accuracy, padded

MAX_EPOCHS = 2000

CURVES = {
    "train_loss": "train_loss",
    "train_acc": "train_accuracy",
    "val_loss": "val_loss",
    "val_acc": "val_clean",
    **{
        f"{theirs}{suffix}": f"val_{ours}{our_suffix}"
        for theirs, ours in (("pgd", "pgd20"), ("cw", "cw40"))
        for suffix, our_suffix in (
            ("", ""),
            ("_stable", "_stable"),
            ("_lip", "_lipschitz"),
            ("_loss", "_loss"),
        )
    },
}
TESTS = {
    "test_clean_acc": "test_clean",
    "test_loss": "test_loss",
    "Linf_fgsm_acc": "test_fgsm",
    "Linf_fgsm_stable": "test_fgsm_stable",
    **{
        f"Linf_{theirs}_{suffix}": f"test_{ours}{our_suffix}"
        for theirs, ours in (("pgd", "pgd20"), ("cw", "cw40"))
        for suffix, our_suffix in (("acc", ""), ("stable", "_stable"), ("lip", "_lipschitz"))
    },
    "Linf_aa_acc": "test_aa_compact",
}
_TYPE_ROWS = {name: row for row, name in enumerate(ALL_TYPES)}


def _numbers(key: str, values: object, *, percent: bool) -> np.ndarray:
    """A list of numbers as an array. Nulls become NaN, and percentages become fractions."""
    if not isinstance(values, list) or not set(map(type, values)) <= {int, float, type(None)}:
        raise InputError(f"{key} must hold numbers, not {str(values)[:60]}")
    array = np.array(values, dtype=float)
    if np.isinf(array).any() or (percent and ((array < 0) | (array > 100)).any()):
        raise InputError(f"{key} must hold {'percentages' if percent else 'finite numbers'}")
    return array / 100 if percent else array


def _object(name: str, value: object, required: Iterable[str] = ()) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"it is not in the layout of NARes's table, where {name} is an object")
    for key in required:
        if key not in value:
            raise InputError(f"{name} lacks {key!r}")
    return value


def _only_run(record: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    runs = record.get(key) or [{}]
    if not isinstance(runs, list) or len(runs) != 1 or not isinstance(runs[0], dict):
        raise InputError(f"{key} must be a list of one object")
    return runs[0]


def _corruptions(found: object) -> dict[str, np.ndarray]:
    cells: dict[str, list[Any]] = {key: [None] * (5 * len(ALL_TYPES)) for key in ("acc", "loss")}
    for name, levels in _object("corruptions", found).items():
        start = 5 * _TYPE_ROWS[check_choice("corruption", name, _TYPE_ROWS)] - 1
        for level, entry in _object(name, levels).items():
            values = _object("each severity", entry)
            cell = start + int(check_choice("severity", level, ("1", "2", "3", "4", "5")))
            cells["acc"][cell], cells["loss"][cell] = values.get("acc"), values.get("loss")
    return {
        "corruptions/accuracy": _numbers("corruptions' acc", cells["acc"], percent=True),
        "corruptions/loss": _numbers("corruptions' loss", cells["loss"], percent=False),
    }


def _row(record: Mapping[str, Any]) -> dict[str, Any]:
    arch = _object("arch", record["arch"], nares.NAMES)
    vector = [check_int(name, arch[name]) for name in nares.NAMES]
    if not nares.is_in_space(vector):
        raise InputError(f"{vector} is not in the NARes space")
    row: dict[str, Any] = {"ids": check_int("arch_id", record["arch_id"], 0, 2**31), "vectors": tuple(vector)}
    train, test = _only_run(record, "train"), _only_run(record, "test_best")
    best = train.get("best_epoch")
    if best is not None:
        row["columns/best_epoch"] = check_int("best_epoch", best, 0, MAX_EPOCHS)
    for key, metric in CURVES.items():
        if train.get(key):
            row[f"curves/{metric}"] = curve = _numbers(key, train[key], percent=is_accuracy(metric))
            if key == "train_acc" and not (curve > 0.01).any():
                curve *= 100  # Their trainer logs a fraction, and the table's unit is unconfirmed.
            if len(curve) > MAX_EPOCHS:
                raise InputError(f"{key} has {len(curve)} epochs, over the limit of {MAX_EPOCHS}")
            if best is not None and best >= len(curve):
                raise InputError(f"{key} has {len(curve)} epochs, and best_epoch is {best}")
            row[f"columns/{metric}"] = math.nan if best is None else curve[best]
    for key, metric in TESTS.items():
        value = test.get(key)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            continue
        if is_accuracy(metric):
            row[f"columns/{metric}"] = check_number(key, value, 0, 100) / 100
        else:
            row[f"columns/{metric}"] = check_number(key, value)
    if test.get("corruptions"):
        row |= _corruptions(test["corruptions"])
        row["columns/test_corruption"] = row["corruptions/accuracy"].mean()  # NaN unless all 95 are there.
    if train.get("training_time") is not None:
        row["columns/seconds"] = 86400 * check_number("training_time", train["training_time"])
    for key in ("Params", "MACs"):
        if record.get(key) is not None:
            row[f"columns/published_{key.lower()}"] = check_number(key, record[key])
    return row


def parse(lines: Iterable[str], source: str) -> dict[str, np.ndarray]:
    """Read a table into arrays. `source` names it in errors.

    The keys are `ids`, `vectors`, `synthetic`, and each metric under `columns/`, `curves/` or `corruptions/`.
    """
    rows, first_lines, synthetic = [], dict[object, int](), False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            content = parse_json(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}, line {number}, is cut short or is not JSON ({error}).") from None
        try:
            row = _row(record := _object("the line", content, ("arch", "arch_id")))
        except (InputError, OverflowError) as error:  # JSON has whole numbers that no float can hold.
            raise InputError(f"{source}, line {number}: {str(error).rstrip('.')}.") from None
        for what, key in (("network", row["vectors"]), ("arch_id", row["ids"])):
            if (first := first_lines.setdefault(key, number)) != number:
                shown = list(key) if what == "network" else key
                raise InputError(f"{source}, line {number}, repeats the {what} {shown} of line {first}.")
        synthetic |= bool(record.get("synthetic"))
        rows.append(row)
    if not rows:
        raise InputError(f"{source} holds no networks.")
    return _arrays(rows) | {"synthetic": np.array(synthetic)}


def _arrays(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    sizes = np.array(nares.sizes([row["vectors"] for row in rows]), dtype=float)
    arrays = {"columns/params": sizes[:, 0], "columns/macs": sizes[:, 1]}
    for key in dict.fromkeys(key for row in rows for key in row):
        if key.startswith(("curves/", "corruptions/")):
            array = padded([row.pop(key, ()) for row in rows])
            arrays[key] = array if key.startswith("curves/") else array.reshape(len(rows), -1, 5)
        else:
            arrays[key] = np.array([row.get(key, math.nan) for row in rows])
    return arrays
