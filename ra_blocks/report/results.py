"""The tidy table under every report: a `DataFrame` with a row for each result, grouped into settings.

A *setting* is one configuration, trained with one or more seeds. A *study* is the results of one protocol.
`Row` describes the columns.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_int, some_of
from ra_blocks.core.errors import InputError, OutOfMemoryError, file_errors, first_line
from ra_blocks.core.files import PathLike
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.migrations import context_with_command_fields
from ra_blocks.core.text import printable
from ra_blocks.evaluation.latency import Latency, measure_latency
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.result import Protocol, Result, protocol_of
from ra_blocks.evaluation.schema import ModelRecord, TrainingRecord
from ra_blocks.models.cost import cost
from ra_blocks.models.descriptions import is_plain_spec
from ra_blocks.models.loading import load_model
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.configs import Role, is_under, keys_with
from ra_blocks.records.reading import NamedResult, Problem, Records, Run, find_records, varied_keys
from ra_blocks.records.result_files import read_saved_result, with_usable_context
from ra_blocks.report.swept_keys import (
    comparable_value,
    distinguishing_keys,
    joined,
    labels_of,
    line_labels,
    network_description,
    numbered,
    plain_name,
)

if TYPE_CHECKING:
    from pandas import DataFrame

Source = Result | PathLike
Given = Source | Iterable[Source] | Mapping[str, Source | Iterable[Source]]
_MAY_FOLLOW_THE_SEED = ("data.split_seed", "found", "variant", "ablation", *keys_with(Role.ROUNDING))
"""Seeds may each have their own training images and first weights."""


class Row(NamedTuple):
    """The columns of the table. What is not known is `None`."""

    result: Result
    path: Path | None
    run: Run | None  # The run whose best checkpoint it scored.
    training: TrainingRecord | None
    protocol: Protocol
    weights: str
    seed: int | None  # Of training.
    clean: float
    robust: float
    is_suspect: bool
    params: int | None
    macs: int | None
    wd_ratio: float | None
    structure: str | None
    passes: int | None  # Of training without validation, as are the seconds.
    seconds: float | None
    overrides: list[str] | None
    source_weights: str  # The hash and the name of the network that a transfer attack was made on, or "".
    source: str
    data: str  # The name of the data set that it was scored on, or "".
    name: str  # Of its setting.
    # Grouping fills these in.
    study: int = 0
    setting: int = 0  # The same under every protocol.
    is_repeat: bool = False  # Of weights or a seed that its setting has. It counts in no mean or interval.
    labels: Mapping[str, str] = {}  # For each key that tells the settings apart, its part of the name.
    line: Mapping[str, str] = {}  # The labels of its line in `figures/passes`.
    # These follow from what the user asked for.
    place: int = 0  # Among the settings that were chosen.
    is_baseline: bool = False
    latency: Latency | None = None


@dataclass(frozen=True, eq=False)
class Results:
    """The table, with what holds for all of its rows.

    Attributes:
        records: All that was read, with the searches and what was left out.
        titles: What the user gave: the names of paths and results, or the keys of a mapping.
        keys: The config keys that tell the settings apart.
        confounded: Other keys that changed together with those.
        is_named: Whether the user grouped the results, in a mapping.
        table_files: Files of NARes's table.
        only_path: The path that was given, if nothing else was.
        key_names, column_names: What the user calls some of the keys, and some of the paper's columns.
    """

    table: "DataFrame"
    records: Records
    titles: list[str]
    keys: list[str]
    confounded: list[str]
    is_named: bool = False
    table_files: list[Path] = field(default_factory=list)
    only_path: Path | None = None
    key_names: dict[str, str] = field(default_factory=dict)
    column_names: dict[str, str] = field(default_factory=dict)


def rows_of(table: "DataFrame") -> list[Row]:
    return list(map(Row._make, table.itertuples(index=False, name=None)))


def runs_of(rows: Iterable[Row]) -> list[Run]:
    return list(dict.fromkeys(row.run for row in rows if row.run))


def table_of(rows: Sequence[Row]) -> "DataFrame":
    import pandas

    # Otherwise a count would become a float wherever its column has a gap.
    return pandas.DataFrame(rows, columns=Row._fields, dtype=object)


def check_name(name: object, subject: str = "A setting's name") -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(f"{subject} must be one line of text, unlike {name!r:.80}. Rename it.")
    return name


def _model_record(result: Result) -> ModelRecord:
    """The network's size, as far as the result records it or its spec gives it."""
    recorded = result.context.get("model", {})
    if "training" in result.context:
        return recorded
    if is_plain_spec(recorded):
        with suppress(InputError):  # Its block or stem may not be registered in this process.
            size = cost(NetworkSpec.from_dict(recorded["spec"]))
            return {"params": size.params, "macs": size.macs, "wd_ratio": size.wd_ratio}
    return {"params": recorded["params"]} if "params" in recorded else {}


def _row(result: Result, path: Path | None = None, run: Run | None = None, name: str = "") -> Row:
    trained = run.result if run else result
    model, training = _model_record(trained), trained.context.get("training")
    source_weights = printable(result.protocol["options"].get("source_sha256", ""))
    source = PurePath(context_with_command_fields(result.context).get("transfer_source", ""))
    if source.parent.name == RunFolder.checkpoints:
        source = source.parent.parent
    data = result.context["data"]["name"] if "data" in result.context else ""
    return Row(
        result=result,
        path=path,
        run=run,
        training=training,
        protocol=protocol_of(result),
        weights=printable(result.protocol["weights_sha256"]),
        seed=run.config["seed"] if run else training["seed"] if training else None,
        clean=result.clean_accuracy,
        robust=result.robust_accuracy,
        is_suspect=result.is_suspect,
        params=model.get("params"),
        macs=model.get("macs"),
        wd_ratio=model.get("wd_ratio"),
        structure=model.get("structure"),
        passes=training.get("passes") if training else None,
        seconds=training.get("training_seconds") if training else None,
        overrides=context_with_command_fields(trained.context).get("overrides"),
        source_weights=source_weights,
        source=printable(source.name) if source_weights else "",
        data=printable(data.removeprefix("folder ").removeprefix("image_list ")),
        name=printable(name),
    )


def _evaluation_name(path: Path, result: Result) -> str:
    """The name of an evaluation without a run: the folder that the user chose, or what was evaluated."""
    path = path.absolute()
    if path.parent.name == RunFolder.evaluations and "subject" in result.context:
        return str(result.context["subject"])
    return path.parent.name if path.name == RunFolder.result else path.stem


def _fingerprint(row: Row) -> Hashable:
    """What copies of one evaluation share, whatever context each was given."""
    return (
        row.weights,
        row.protocol._replace(split=""),
        row.result.robust.numpy().tobytes(),
        row.result.seconds,
    )


def _rows_in(records: Records) -> list[Row]:
    """Every result. An evaluation counts for the run whose best checkpoint it scored, wherever it lies.

    A result of `records.saved` is dropped if it is a copy of an earlier one.
    """
    owners = {run.result.protocol["weights_sha256"]: run for run in reversed(records.runs)}

    def later(result: Result, path: Path | None, name: str, run: Run | None = None) -> Row:
        run = run or owners.get(result.protocol["weights_sha256"])
        return _row(result, path, run if run and run.is_best_checkpoint(result) else None, name)

    rows = [_row(run.result, RunFolder(run.folder).result, run) for run in records.runs]
    for run in records.runs:
        rows += [later(result, path, _evaluation_name(path, result), run) for path, result in run.evaluations]
    rows += [later(result, path, _evaluation_name(path, result)) for path, result in records.evaluations]
    known = set(map(_fingerprint, rows))
    for name, saved_path, result in records.saved:
        if (fingerprint := _fingerprint(row := later(result, saved_path, name))) not in known:
            known.add(fingerprint)
            rows.append(row)
    return rows


def _with_labels(table: "DataFrame", keys: Sequence[str]) -> "DataFrame":
    """Fill in `labels` and `line`, from the first run of each setting."""
    rows = rows_of(table)
    seeds = [row for row in rows if not row.is_repeat]
    lines = line_labels(runs_of(seeds))
    first = {(row.study, row.setting): row.run for row in reversed(seeds) if row.run}
    runs = [first.get((row.study, row.setting)) for row in rows]
    return table.assign(
        labels=[labels_of(run, keys) if run else {} for run in runs],
        line=[lines[run] if run else {} for run in runs],
    )


def _grouped_by_config(rows: Sequence[Row], keys: Sequence[str]) -> "DataFrame":
    """Runs with the same values of `keys` are one setting. A result without a run is a setting of its own.

    Such a result shares its setting with those of the same network under other protocols.
    """
    if not rows:
        return table_of(rows)
    networks = [row.weights + network_description(row.result) for row in rows]
    # Two results of one protocol with the same weights may be of different code around those weights.
    uses = Counter((row.protocol, net) for row, net in zip(rows, networks, strict=True) if not row.run)
    ambiguous = {network for (_, network), count in uses.items() if count > 1}

    def identity(row: Row, network: str) -> Hashable:
        if row.run:
            return tuple(comparable_value(row.run, key) for key in keys)
        return f"{network} {row.name}" if network in ambiguous else network

    table = table_of(rows).assign(
        study=numbered(row.protocol for row in rows), setting=numbered(map(identity, rows, networks))
    )
    again = table.groupby(["study", "setting"]).cumcount() * table["run"].isna()
    table["setting"] = numbered(zip(table["setting"], again, strict=True))
    table["is_repeat"] = table.duplicated(["study", "setting", "seed"])

    table = _with_labels(table, keys)
    table["name"] = [(joined(r.labels) or plain_name(r.run)) if r.run else r.name for r in rows_of(table)]
    table["name"] = table.groupby(["study", "setting"])["name"].transform("first")
    alike = table.groupby(["study", "name"])["setting"]
    names = zip(table["name"], alike.rank(method="dense"), alike.transform("nunique"), strict=True)
    return table.assign(name=[f"{name} ({rank:.0f})" if count > 1 else name for name, rank, count in names])


def _grouped_by_name(rows: Sequence[Row], keys: Sequence[str]) -> "DataFrame":
    """The results under one name are one setting, in which the same weights or seed count once.

    `evaluate` is not told which split its images are. Its result joins those that name a split for the very
    same images.
    """
    splits = {p.images: p.split for row in reversed(rows) if (p := row.protocol).split != "given"}

    def with_split(protocol: Protocol) -> Protocol:
        split = splits.get(protocol.images, "given") if protocol.split == "given" else protocol.split
        return protocol._replace(split=split)

    table = table_of([row._replace(protocol=with_split(row.protocol)) for row in rows])
    table = table.assign(study=numbered(table["protocol"]), setting=numbered(table["name"]))
    same_seed = table.duplicated(["study", "setting", "seed"]) & table["seed"].notna()
    table["is_repeat"] = same_seed | table.duplicated(["study", "setting", "weights"])
    return _with_labels(table, keys)


def _as_list(given: object, subject: str) -> list[Result | Path]:
    """`given` as a list of results and paths. `subject` is what an error calls it."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Tensor)
    items: list[Result | Path] = []
    for item in given if is_list else [given]:  # type: ignore[attr-defined]
        if not isinstance(item, Result | str | os.PathLike):
            raise InputError(
                f"{subject} must be Results or paths, unlike {item!r:.80}. "
                "Pass what evaluate returns, a file that Result.save wrote, or a run's folder."
            )
        items.append(with_usable_context(item) if isinstance(item, Result) else Path(item).expanduser())
    return items


def _result_name(result: Result, place: int) -> str:
    """The name of a result that has no file: what was evaluated or trained, or else its place in the list."""
    context = result.context
    if "training" in context and "name" in context["model"]:
        return f"{Path(context['model']['name']).name}, seed {context['training']['seed']}"
    return context.get("subject", f"result {place}")


def _read_listed(given: Source | Iterable[Source]) -> Results:
    from ra_blocks.search.nares_table import ARCHIVE_SUFFIXES  # The searches would slow every import.

    if not (items := _as_list(given, "paths")):
        raise InputError("paths is empty. Name a Result, run, sweep, evaluation or search to report.")
    paths = [item for item in items if isinstance(item, Path)]
    with file_errors():
        files = [path for path in paths if path.suffix in (".jsonl", *ARCHIVE_SUFFIXES) and path.is_file()]
    records = find_records((path for path in paths if path not in files), with_saved=True)
    in_memory = [
        NamedResult(_result_name(item, place), None, item)
        for place, item in enumerate(items, 1)
        if isinstance(item, Result)
    ]
    records.saved += in_memory
    before_paths = items[: items.index(paths[0])] if paths else []
    rows = sorted(_rows_in(records), key=lambda row: row.result not in before_paths)
    if not (rows or files or records.searches or records.problems):
        raise InputError(f"There is no run, evaluation or search in {', '.join(map(str, paths))}.")
    keys, confounded = distinguishing_keys(records.runs)
    titles = [*(path.resolve().name for path in paths), *(result.name for result in in_memory)]
    only_path = paths[0] if paths and len(items) == 1 else None
    table = _grouped_by_config(rows, keys)
    return Results(table, records, titles, keys, confounded, table_files=files, only_path=only_path)


def _lies_in_run(path: Path, records: Records) -> bool:
    """Whether this file is in the folder of a finished run, or among the evaluations of any other."""
    run = RunFolder(path.parent.parent)
    is_evaluation = path.parent == run.evaluations and run.config.is_file()
    return is_evaluation or any(path.is_relative_to(finished.folder) for finished in records.runs)


def _rows_of_item(item: Result | Path, records: Records) -> list[Row]:
    """The results that one item under a name stands for. What cannot be read goes to `records.problems`.

    A run's folder stands for its best checkpoint. Its last one is no further seed, even if it was evaluated.
    """
    if isinstance(item, Result):
        return [_row(item)]
    with file_errors():
        is_file = item.is_file()
    if is_file:
        with records.reading(item):
            return [_row(read_saved_result(item), item)]
        return []
    found = find_records([item], with_saved=True)
    if not (rows := _rows_in(found)) and not found.problems:
        raise InputError(
            f"There is no result in {item}. Name a run's folder, or a file that Result.save wrote."
        )
    records.problems += found.problems
    return [row for row in rows if row.run or not (row.path and _lies_in_run(row.path, found))]


def _unlike_seeds(rows: Sequence[Row]) -> list[str]:
    """What differs among results that were listed as seeds of one setting, as far as it was recorded."""
    if keys := [key for key in varied_keys(runs_of(rows)) if not is_under(key, _MAY_FOLLOW_THE_SEED)]:
        return keys
    values = defaultdict(set)
    for row in rows:
        recorded: dict[str, object] = {"parameters": row.params, "layers": row.structure}
        if row.training:
            recorded |= {key: row.training.get(key) for key in ("method", "eps", "norm", "batch_size")}
        for key, value in recorded.items():
            values[key].add(value)
    return [key for key, found in values.items() if len(found - {None}) > 1]


def _read_named(given: Mapping[Any, Any]) -> Results:
    if not given:
        raise InputError(
            'There are no settings. Name each with its results, as in {"relu": [first, second]}.'
        )
    records, rows = Records(), list[Row]()
    for name, value in given.items():
        if not (items := _as_list(value, f"The results of {check_name(name)!r}")):
            raise InputError(
                f"The setting {name!r} has no results. Give it one for each seed, or leave it out."
            )
        rows += [row._replace(name=name) for item in items for row in _rows_of_item(item, records)]
    keys, confounded = distinguishing_keys(runs_of(rows))
    if {row.name for row in rows if row.run} != set(given):  # The configs describe only some of the settings.
        keys, confounded = [], keys + confounded
    table = _grouped_by_name(rows, keys)
    for (_, name), seeds in table.groupby(["study", "name"]):
        if unlike := _unlike_seeds(rows_of(seeds)):
            raise InputError(
                f"The results of {name!r} differ in {some_of(unlike)}, so they are not seeds of one setting. "
                "Give each kind a name of its own, or pass the runs' folders to write_report as a list."
            )
    return Results(table, records, list(given), keys, confounded, is_named=True)


def read_results(given: Given) -> Results:
    """Read what `write_report` takes as `paths`."""
    return _read_named(given) if isinstance(given, Mapping) else _read_listed(given)


def comparable(results: Results) -> Results:
    """The results without those that would bias their setting's mean, which go to `records.problems`."""
    rows, kept = rows_of(results.table), []
    counted = {(row.study, row.setting, row.weights) for row in rows if not row.is_repeat}
    is_pruned = [bool(row.training and row.training.get("stopped_early")) for row in rows]
    finished = {row.study for row, pruned in zip(rows, is_pruned, strict=True) if not pruned}
    for row, pruned in zip(rows, is_pruned, strict=True):
        if "own_source" in row.result.warning_codes.values():
            reason = "It is the source of this transfer attack, which is white-box against it."
        elif pruned and row.study in finished:
            reason = "A search stopped its training early."
        elif (row.study, row.setting, row.weights) not in counted:
            reason = f"An earlier run of {row.name} has the same seed."
        else:
            kept.append(row)
            continue
        results.records.problems.append(Problem(row.path or Path(row.name), "not comparable", reason))
    return replace(results, table=table_of(kept))


class Networks:
    """Opens the runs' best checkpoints on one device, for what their records alone cannot give.

    Attributes:
        failures: A sentence for each network that could not be used.
    """

    def __init__(self, device: str | torch.device) -> None:
        try:
            torch.zeros(1, device=device).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise InputError(
                f"device={device} cannot be used here ({first_line(error)}). Choose cpu, or cuda on a GPU."
            ) from None
        self.device, self.failures = torch.device(device), dict[str, None]()

    @contextmanager
    def trying(self, row: Row) -> Iterator[None]:
        """Record a failure, and skip the rest of the block, if that raises an `InputError`."""
        try:
            yield
        except OutOfMemoryError:
            raise
        except InputError as error:
            self.failures[printable(f"The network of {row.name} was not opened. {error}")] = None

    def load(self, row: Row) -> nn.Module:
        """The network that the row's result scored."""
        if row.run is None:
            raise InputError("This result was given without its run's folder, which holds the network.")
        network = load_model(row.run.folder)
        if weights_hash(network) != row.weights:
            raise InputError(f"The checkpoint in {row.run.folder} is not the one that was scored.")
        return network.to(self.device)

    def timed(self, results: Results, batch_size: int | None) -> Results:
        """The results with their `latency`, if there is a batch size. Equal networks are timed once."""
        if batch_size is None:
            return results
        size = check_int("latency, which is a batch size,", batch_size)
        rows, known = rows_of(results.table), dict[Hashable, Latency]()

        def network_of(row: Row) -> Hashable:
            return row.structure or row.setting, *row.result.protocol["image_shape"]

        first: dict[Hashable, Row] = {}
        for row in sorted(rows, key=lambda row: row.run is None):
            first.setdefault((row.study, row.setting), row)
        for row in first.values():
            if network_of(row) not in known:
                with self.trying(row):
                    shape = row.result.protocol["image_shape"]
                    known[network_of(row)] = measure_latency(self.load(row), shape, batch_size=size)
        if not known:
            raise InputError(
                f"There is no network to measure the latency of. {next(iter(self.failures), '')} "
                "For a network in memory, call ra_blocks.measure_latency."
            )
        timed = [row._replace(latency=known.get(network_of(first[row.study, row.setting]))) for row in rows]
        return replace(results, table=table_of(timed))
