"""Tables of results for many networks: NARes's, and those made of our own runs."""

import functools
import hashlib
import io
import json
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ra_blocks.core.archives import walk_archive
from ra_blocks.core.arguments import check_choice, check_int, check_number, some_of
from ra_blocks.core.checking import has_type
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import (
    ZIP_ERRORS,
    PathLike,
    atomic_write,
    cache_folder,
    download_file,
    existing_file,
    is_web_page,
    unreadable,
)
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.limits import MAX_EXPANDED_BYTES, MAX_LINE_LENGTH
from ra_blocks.core.migrations import migrate_fast_columns
from ra_blocks.core.text import parse_json
from ra_blocks.evaluation.corruptions import ALL_TYPES, SEVERITIES
from ra_blocks.evaluation.result import Result, protocol_of, table_metrics
from ra_blocks.evaluation.schema import CorruptionMetrics
from ra_blocks.models import nares
from ra_blocks.models.descriptions import is_plain_spec
from ra_blocks.models.spec import NetworkSpec, saved_spec
from ra_blocks.records.reading import Run, find_records, varied_keys
from ra_blocks.search.spaces import Space, Vector, frozen, nares_space, space_of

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

# The name in a table of each column of a run's metrics.csv.
_RUN_CURVES = {
    "train_loss": "train_loss",
    "train_accuracy": "train_accuracy",
    "val_clean_accuracy": "val_clean",
    "val_robust_accuracy": "val_robust",
}

Network = int | Sequence[Any]
"""An id or a vector."""


def is_accuracy(metric: str) -> bool:
    """Whether a metric is a fraction of the images, where higher is better."""
    return metric.startswith(("train_", "val_", "test_")) and not metric.endswith(("_loss", "_lipschitz"))


def check_objective(objective: str, known: Sequence[str]) -> int:
    """Refuse all but validation metrics. Returns 1 for one to maximise, and −1 for one to minimise."""
    allowed = [metric for metric in known if metric.startswith("val_")]
    if str(objective).startswith(("test", "Linf_")):
        raise InputError(
            f"objective={objective} is a test metric, and test data never chooses anything. "
            f"Choose from: {', '.join(allowed)}."
        )
    return 1 if is_accuracy(check_choice("objective", objective, allowed)) else -1


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Table:
    """The results of many networks, with one row for each. `open_table` reads one from files.

    Accuracies are fractions. In the arrays, NaN marks a missing value.

    Attributes:
        name: Where the table is from. A generated table has "synthetic" in its name.
        space: A space that holds exactly the table's networks.
        ids: The number of each row's network.
        vectors: The vector of each row's network.
        columns: An array of shape (networks,) for each metric, such as `val_pgd20` or `params`.
        curves: An array of shape (networks, epochs) for each learning curve.
        corruptions: `accuracy` and `loss`, as arrays of shape (networks, 19 types, 5 severities).

    Examples:
        >>> import numpy as np
        >>> from ra_blocks import nares_spec
        >>> from ra_blocks.search import Space, Table
        >>> space = Space({"depth": [4, 5, 7]}, lambda vector: nares_spec([*vector, 8, 4, 8, 4, 8]))
        >>> columns = {"val_pgd20": np.array([0.50, 0.54, 0.52])}
        >>> table = Table(name="invented", space=space, ids=[1, 2, 3], vectors=list(space), columns=columns)
        >>> table.query(2, "val_pgd20"), table.query([7], "val_pgd20")  # By id, and by vector.
        (0.54, 0.52)
    """

    name: str
    space: Space
    ids: Sequence[int]
    vectors: Sequence[Vector]
    columns: Mapping[str, np.ndarray]
    curves: Mapping[str, np.ndarray] = field(default_factory=dict)
    corruptions: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Table({self.name}: {len(self):,} networks, {len(self.columns)} metrics)"

    @functools.cached_property
    def _rows(self) -> dict[Hashable, int]:
        return {key: row for keys in (self.ids, self.vectors) for row, key in enumerate(keys)}

    def row(self, network: Network) -> int:
        """The position in the table's arrays of a `network`, which is given by its id or its vector."""
        key = network if isinstance(network, Integral) else frozen(network)
        if not isinstance(key, Hashable) or key not in self._rows:
            raise InputError(f"{self.name} has no network {network!r}. Give an id, or a vector.")
        return self._rows[key]

    def _missing_value_error(self, row: int, what: str) -> InputError:
        return InputError(f"{self.name} lacks {what} for network {self.ids[row]}, {list(self.vectors[row])}.")

    def query(self, network: Network, metric: str) -> float:
        """Look up one metric of one network. A missing value raises `InputError`.

        Args:
            network: Its id or its vector.
            metric: A key of `columns`, such as `val_pgd20`.
        """
        row = self.row(network)
        if math.isnan(value := float(self.columns[check_choice("metric", metric, self.columns)][row])):
            raise self._missing_value_error(row, metric)
        return value

    def curve(self, network: Network, metric: str) -> np.ndarray:
        """Look up a learning curve.

        Args:
            network: Its id or its vector.
            metric: A key of `curves`, such as `val_pgd20`.

        Returns:
            An array of shape (epochs,) that ends at the last measured epoch. Epochs without a value are NaN.
        """
        row = self.row(network)
        values = self.curves[check_choice("learning curve", metric, self.curves)][row]
        if not (measured := np.flatnonzero(~np.isnan(values))).size:
            raise self._missing_value_error(row, f"the curve of {metric}")
        return values[: measured[-1] + 1].copy()

    def corruption(self, network: Network, name: str, severity: int, metric: str = "accuracy") -> float:
        """Look up a network's result on corrupted test images. A missing value raises `InputError`.

        Args:
            network: Its id or its vector.
            name: The corruption as CIFAR-10-C names it, such as `fog`.
            severity: From 1 to 5.
            metric: `accuracy` or `loss`.
        """
        row, kind = self.row(network), ALL_TYPES.index(check_choice("corruption", name, ALL_TYPES))
        check_choice("corruption metric", metric, ("accuracy", "loss"))
        level = check_int("severity", severity, 1, len(SEVERITIES)) - 1
        if metric not in self.corruptions or math.isnan(value := self.corruptions[metric][row, kind, level]):
            raise self._missing_value_error(row, f"the {metric} under {name} at severity {severity}")
        return float(value)

    def subspace(self, **choices: Sequence[Any]) -> "Table":
        """The part of the table whose networks keep to some choices. It can be searched and analysed.

        Args:
            **choices: The values that an entry may take, by its name. A name without its number, such as
                `D`, stands for `D1`, `D2` and so on.

        Examples:
            >>> import numpy as np
            >>> from ra_blocks import nares_spec
            >>> from ra_blocks.search import Space, Table
            >>> space = Space({"D1": [4, 5], "D2": [4, 5, 7]}, lambda d: nares_spec([d[0], 8, d[1], 8, 4, 8]))
            >>> columns = {"val_pgd20": np.linspace(0.5, 0.55, 6)}
            >>> table = Table(name="toy", space=space, ids=range(6), vectors=list(space), columns=columns)
            >>> table.subspace(D=[5, 7]).vectors
            [(5, 5), (5, 7)]
        """
        rows = self.rows_within(choices)
        limits = ", ".join(f"{name} in {list(values)}" for name, values in choices.items())
        if not rows:
            raise InputError(f"{self.name} has no network with {limits}.")
        vectors = [self.vectors[row] for row in rows]
        return Table(
            name=f"{self.name}, {limits}" if choices else self.name,
            space=self.space.only(vectors),
            ids=[self.ids[row] for row in rows],
            vectors=vectors,
            columns={key: values[rows] for key, values in self.columns.items()},
            curves={key: values[rows] for key, values in self.curves.items()},
            corruptions={key: values[rows] for key, values in self.corruptions.items()},
        )

    @functools.cached_property
    def families(self) -> dict[str, list[str]]:
        """The entries that each name stands for, with or without its number."""
        found: dict[str, list[str]] = {}
        for entry in self.space.choices:
            for name in dict.fromkeys([entry.rstrip("0123456789"), entry]):
                found.setdefault(name, []).append(entry)
        return found

    def rows_within(self, choices: Mapping[str, Sequence[Any]]) -> list[int]:
        """The rows whose entries have only the values in `choices`, such as `{"depth": [4, 5]}`."""
        allowed = []
        for name, values in choices.items():
            entries = self.families[check_choice("entry", name, self.families)]
            known = list(dict.fromkeys(value for entry in entries for value in self.space.choices[entry]))
            if not isinstance(kept := frozen(values), tuple) or any(value not in known for value in kept):
                raise InputError(f"{name} needs a list of values from {known}, not {values!r}.")
            allowed += [(list(self.space.choices).index(entry), kept) for entry in entries]
        return [row for row, v in enumerate(self.vectors) if all(v[place] in kept for place, kept in allowed)]

    @property
    def usual_objective(self) -> str:
        return next(
            (name for name in ("val_fast", "val_pgd20", "val_robust") if name in self.columns), "val_pgd20"
        )

    def scores(self, objective: str) -> dict[Vector, float]:
        """The value that a search maximises, for each network's vector.

        Args:
            objective: A validation metric that every network has. Losses and Lipschitz constants are negated.
        """
        sign = check_objective(objective, list(self.columns))
        if (gaps := np.flatnonzero(np.isnan(self.columns[objective]))).size:
            raise self._missing_value_error(
                gaps[0], f"the objective {objective} in {gaps.size} row(s), first"
            )
        return dict(zip(self.vectors, (sign * self.columns[objective]).tolist(), strict=True))


def _padded(rows: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    """Stack curves of different lengths into one array, with NaN after the end of each."""
    array = np.full((len(rows), max(map(len, rows))), np.nan)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


# NARes's table: one line of JSON for each network.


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
            array = _padded([row.pop(key, ()) for row in rows])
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


# A table of our own runs.


def metrics_of(result: Result) -> dict[str, float]:
    """A result's values, under the names that tables use."""
    values = {"clean": result.clean_accuracy} | table_metrics(result)
    return {f"{result.context.get('split', 'test')}_{name}": value for name, value in values.items()}


def _corruption_result(run: Run) -> Result | None:
    """Of the evaluations of the run's best checkpoint on corruptions, the one with most types and images."""
    found = [
        r for _, r in run.evaluations if has_type(CorruptionMetrics, r.metrics) and run.is_best_checkpoint(r)
    ]
    return max(found, key=lambda r: (len(r.metrics["by_type_and_severity"]), r.samples), default=None)


def _run_row(run: Run, is_mixed: bool) -> dict[str, ArrayLike]:
    """A run's values. In a table that `is_mixed`, an outdated attack gets columns of its own."""
    model, training = run.result.context["model"], run.result.context["training"]
    row: dict[str, ArrayLike] = {
        ours: training["best_row"].get(theirs, math.nan) for theirs, ours in _RUN_CURVES.items()
    }
    row |= {"params": model["params"], "macs": model["macs"], **metrics_of(run.result)}
    row |= {"best_epoch": training["best_epoch"], "seconds": training["seconds"]}
    if is_mixed and run.result.outdated:
        row = migrate_fast_columns(row)
    if (later := _corruption_result(run)) is not None:
        by_type = later.metrics["by_type_and_severity"]
        row = {**metrics_of(later), **row, "corruptions": [by_type.get(n, [math.nan] * 5) for n in ALL_TYPES]}
    return row


def _spec(run: Run) -> NetworkSpec:
    try:
        return saved_spec(run.result.context["model"]["spec"])
    except InputError as error:
        raise InputError(f"{RunFolder(run.folder).result}: {error}") from None


def _mean(values: Sequence[ArrayLike] | np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All missing stays missing.
        return np.nanmean(np.asarray(values, dtype=float), axis=0)


def training_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys in which the runs differ, apart from those that choose the network."""
    return [
        key
        for key in varied_keys(runs)
        if key.partition(".")[0] not in ("model", "variant", "ablation") or key.startswith("model.drop_")
    ]


def _check_comparable(runs: Sequence[Run], name: str) -> None:
    if without_spec := [run for run in runs if not is_plain_spec(run.result.context["model"])]:
        raise InputError(
            f"{without_spec[0].folder} trained a network without a spec, which a table cannot hold."
        )
    others = training_keys(runs)
    older = [run.result for run in runs if run.result.outdated]
    newer = [run.result for run in runs if not run.result.outdated]
    columns = [older, newer, [r for run in runs if (r := _corruption_result(run)) is not None]]
    conditions = {protocol_of(run.result)._replace(attacks="") for run in runs}
    if others or len(conditions) > 1 or any(len(set(map(protocol_of, results))) > 1 for results in columns):
        raise InputError(
            f"The runs in {name} differ in {', '.join(others[:5]) or 'their evaluation'}, "
            "and a table compares networks that were trained and scored alike."
        )
    if suspect := [run.folder.name for run in runs if run.result.is_suspect]:
        logger.warning("The robust accuracies of %s are suspect. `ra report` says why.", some_of(suspect))


def table_of_runs(runs: Sequence[Run], name: str) -> Table:
    """One row for each network, with the mean over its seeds. The runs must differ in nothing else.

    Trials that were stopped early are left out.
    """
    if not (runs := [run for run in runs if not run.result.context["training"].get("stopped_early")]):
        raise InputError(f"{name} holds no table and no finished run.")
    _check_comparable(runs, name)
    seeds: dict[NetworkSpec, list[Run]] = defaultdict(list)
    for run in runs:
        seeds[_spec(run)].append(run)
    space, vectors = space_of(list(seeds))
    is_mixed = len({run.result.outdated for run in runs}) > 1
    rows = [[_run_row(run, is_mixed) for run in group] for group in seeds.values()]

    def column(key: str, missing: ArrayLike = math.nan) -> np.ndarray:
        return np.array([_mean([row.get(key, missing) for row in group]) for group in rows])

    def curve(group: list[Run], key: str) -> np.ndarray:
        return _mean(_padded([[epoch.get(key, math.nan) for epoch in run.history] for run in group]))

    keys = {key for group in rows for row in group for key in row}
    gaps = np.full((len(ALL_TYPES), 5), np.nan)
    return Table(
        name=name,
        space=space,
        ids=range(1, len(vectors) + 1),
        vectors=vectors,
        columns={key: column(key) for key in sorted(keys - {"corruptions"})},
        curves={
            ours: _padded([curve(g, theirs) for g in seeds.values()]) for theirs, ours in _RUN_CURVES.items()
        },
        corruptions={"accuracy": column("corruptions", gaps)} if "corruptions" in keys else {},
    )


# Either kind, by its path.


@file_errors()
def _table_file(path: Path) -> Path | None:
    """The file of NARes's table that `path` is or holds."""
    if path.is_file() or path.suffix == ".jsonl":
        return existing_file(path, "The table")
    return next((path / name for name in (NARES_FILE, NARES_ARCHIVE) if (path / name).is_file()), None)


def open_table(path: PathLike = "nares", *, download: bool = False, url: str | None = None) -> Table:
    """Open NARes's table of results, or make a table from your own finished runs.

    A file is parsed once, and is then read from a cache in `$RA_BLOCKS_CACHE`. Runs must differ only in their
    network and seed, and each network's seeds are averaged.

    Args:
        path: `cifar10.jsonl`, the archive that holds it, a folder with either, or a folder of runs.
            `"nares"` stands for the downloaded copy in the cache.
        download: Whether to fetch the archive if `path` has no table.
        url: Where to fetch it from. By default it is the authors' release.

    Returns:
        A `Table`. docs/search.md lists the names of its metrics.

    Examples:
        >>> import json, pathlib
        >>> from ra_blocks.search import open_table
        >>> arch = {"D1": 4, "W1": 8, "D2": 4, "W2": 8, "D3": 4, "W3": 8}
        >>> line = {"arch_id": 1, "arch": arch, "train": [{"best_epoch": 1, "pgd": [30.0, 50.0, 45.0]}]}
        >>> _ = pathlib.Path("invented.jsonl").write_text(json.dumps(line))
        >>> table = open_table("invented.jsonl")
        >>> table.query(1, "val_pgd20"), table.query(1, "params"), table.curve(1, "val_pgd20").tolist()
        (0.5, 23354842.0, [0.3, 0.5, 0.45])
    """
    is_cached = str(path) == "nares" and not Path(path).exists()
    path = cache_folder() / "nares" if is_cached else Path(path).expanduser()
    if found := _table_file(path):
        return read_nares_table(found)
    if download:
        archive = download_file(
            url or NARES_URL, path if path.suffix == ".txz" else path / NARES_ARCHIVE, None
        )
        try:
            return read_nares_table(archive)
        except InputError as error:
            with file_errors():
                kept = archive.replace(archive.with_name(f"{archive.name}.unreadable"))
            raise InputError(f"{error} The download was moved to {kept}.") from None
    if not path.is_dir():
        raise MissingFileError(
            f"There is no table at {path}. Name {NARES_FILE}, {NARES_ARCHIVE} or a folder of runs, "
            "or add download=true."
        )
    records = find_records([path])
    if damaged := [problem for problem in records.problems if problem.state == "damaged"]:
        raise InputError(damaged[0].message)
    return table_of_runs(records.runs, str(path))
