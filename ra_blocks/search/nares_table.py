"""Reading NARes's table, which has one line of JSON for each network."""

import hashlib
import io
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ra_blocks.core.archives import walk_archive
from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.files import (
    ZIP_ERRORS,
    atomic_write,
    cache_folder,
    is_web_page,
    unreadable,
)
from ra_blocks.core.limits import MAX_EXPANDED_BYTES, MAX_LINE_LENGTH
from ra_blocks.core.text import parse_json
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.models import nares
from ra_blocks.search.spaces import nares_space
from ra_blocks.search.table import Table, is_accuracy, padded

logger = logging.getLogger("ra_blocks")

NARES_URL = "https://github.com/zhichao-lu/arch-dataset-adv-robustness/releases/download/v1.0/nares.txz"
NARES_ARCHIVE, NARES_FILE = "nares.txz", "cifar10.jsonl"
ARCHIVE_SUFFIXES = (".txz", ".xz", ".tgz", ".gz", ".tar")
_CACHE_VERSION = 2
MAX_EPOCHS = 2000

# Our name for each key of a line of NARes's table: under `train`, and under `test_best`.
NARES_CURVES = {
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
NARES_TESTS = {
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
        start = 5 * ALL_TYPES.index(check_choice("corruption", name, ALL_TYPES)) - 1
        for level, entry in _object(name, levels).items():
            values = _object("each severity", entry)
            cell = start + int(check_choice("severity", level, ("1", "2", "3", "4", "5")))
            cells["acc"][cell], cells["loss"][cell] = values.get("acc"), values.get("loss")
    return {
        "corruptions/accuracy": _numbers("corruptions' acc", cells["acc"], percent=True),
        "corruptions/loss": _numbers("corruptions' loss", cells["loss"], percent=False),
    }


def _training_values(train: Mapping[str, Any]) -> dict[str, Any]:
    """Each learning curve, and its value at the best epoch."""
    row: dict[str, Any] = {}
    if (best := train.get("best_epoch")) is not None:
        row["columns/best_epoch"] = check_int("best_epoch", best, 0, MAX_EPOCHS)
    for key, metric in NARES_CURVES.items():
        if not train.get(key):
            continue
        row[f"curves/{metric}"] = curve = _numbers(key, train[key], percent=is_accuracy(metric))
        if key == "train_acc" and not (curve > 0.01).any():
            curve *= 100  # Their trainer logs a fraction, and the table's unit is unconfirmed.
        if len(curve) > MAX_EPOCHS:
            raise InputError(f"{key} has {len(curve)} epochs, over the limit of {MAX_EPOCHS}")
        if best is not None and best >= len(curve):
            raise InputError(f"{key} has {len(curve)} epochs, and best_epoch is {best}")
        row[f"columns/{metric}"] = math.nan if best is None else curve[best]
    if train.get("training_time") is not None:
        row["columns/seconds"] = 86400 * check_number("training_time", train["training_time"])
    return row


def _test_values(test: Mapping[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, metric in NARES_TESTS.items():
        value = test.get(key)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            continue
        is_percent = is_accuracy(metric)
        row[f"columns/{metric}"] = (
            check_number(key, value, 0, 100) / 100 if is_percent else check_number(key, value)
        )
    if test.get("corruptions"):
        row |= _corruptions(test["corruptions"])
        row["columns/test_corruption"] = row["corruptions/accuracy"].mean()  # NaN unless all 95 are there.
    return row


def _nares_row(record: Mapping[str, Any]) -> dict[str, Any]:
    """One line's values, under the keys of the table's arrays."""
    arch = _object("arch", record["arch"], nares.NAMES)
    vector = [check_int(name, arch[name]) for name in nares.NAMES]
    if not nares.is_in_space(vector):
        raise InputError(f"{vector} is not in the NARes space")
    row: dict[str, Any] = {"ids": check_int("arch_id", record["arch_id"], 0, 2**31), "vectors": tuple(vector)}
    row |= _training_values(_only_run(record, "train")) | _test_values(_only_run(record, "test_best"))
    for key in ("Params", "MACs"):
        if record.get(key) is not None:
            row[f"columns/published_{key.lower()}"] = check_number(key, record[key])
    return row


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


def _lines(file: io.BufferedReader, source: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. The file is large, so it is streamed in the encoding that `json.loads` would take."""
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{source}, line {number}, has over {MAX_LINE_LENGTH:,} characters.")
        if line.strip():
            yield number, line


def _parse_nares_lines(file: io.BufferedReader, source: str) -> dict[str, np.ndarray]:
    """Read a table into arrays. `source` names it in errors.

    The keys are `ids`, `vectors`, `synthetic`, and each metric under `columns/`, `curves/` or `corruptions/`.
    """
    rows, first_lines, synthetic = [], dict[object, int](), False
    for number, line in _lines(file, source):
        try:
            content = parse_json(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}, line {number}, is cut short or is not JSON ({error}).") from None
        try:
            row = _nares_row(record := _object("the line", content, ("arch", "arch_id")))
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


def _read_nares_file(path: Path) -> dict[str, np.ndarray]:
    if is_web_page(path):
        raise unreadable(path, "NARes's table", "")
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        with path.open("rb") as file:
            return _parse_nares_lines(file, str(path))
    with walk_archive(path, "a tar archive", MAX_EXPANDED_BYTES) as members:
        for member in members:
            if PurePosixPath(member.name).name == NARES_FILE:
                return _parse_nares_lines(member.open(), f"{NARES_FILE} in {path}")
    raise InputError(f"{path} holds no {NARES_FILE}.")


@file_errors()
def _read_through_cache(path: Path) -> dict[str, np.ndarray]:
    status = path.stat()
    identity = (_CACHE_VERSION, path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    cache = cache_folder() / "tables" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.npz"
    with suppress(*ZIP_ERRORS, ValueError), np.load(cache) as saved:  # Reading tests its checksums.
        return dict(saved)
    if status.st_size > 2**24:
        logger.info("Reading %s. This is done once.", path)
    arrays = _read_nares_file(path)
    try:
        with atomic_write(cache) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        logger.warning("Could not cache the table (%s). Set RA_BLOCKS_CACHE to a folder with room.", error)
    return arrays


def read_nares_table(path: Path) -> Table:
    arrays = _read_through_cache(path)
    vectors = list(map(tuple, arrays["vectors"].tolist()))

    def group_of_arrays(group: str) -> dict[str, np.ndarray]:
        return {k.partition("/")[2]: v for k, v in sorted(arrays.items()) if k.startswith(f"{group}/")}

    return Table(
        name=f"{path.name} (synthetic, not NARes's results)" if arrays["synthetic"].any() else path.name,
        space=nares_space().only(vectors),
        ids=arrays["ids"].tolist(),
        vectors=vectors,
        columns={name: values.astype(float) for name, values in group_of_arrays("columns").items()},
        curves=group_of_arrays("curves"),
        corruptions=group_of_arrays("corruptions"),
    )
