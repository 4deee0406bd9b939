"""Finding and reading what `ra` has written: runs, evaluations and searches."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from typing_extensions import TypedDict

from ra_blocks.core.checking import Count, checked, damaged
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.folders import FORMAT_VERSION, LOCK, PROGRESS, RunFolder, SearchFolder, SweepFolder
from ra_blocks.core.migrations import with_added_keys
from ra_blocks.core.text import read_json, read_text, read_yaml
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.schema import ValidationAccuracies
from ra_blocks.records.configs import Role, flatten, is_under, keys_with
from ra_blocks.records.result_files import (
    begins_as_result,
    may_be_result,
    read_evaluation,
    read_run_result,
    read_saved_result,
)


def read_record(path: Path) -> dict[str, Any]:
    """The content of a YAML or JSON file of ours, once its format version is known to be readable."""
    content = read_yaml(path, is_typed=False) if path.suffix == ".yaml" else read_json(path)
    check_format(path, content, FORMAT_VERSION)
    return {key: value for key, value in content.items() if key != "format_version"}


def read_config(path: Path) -> dict[str, Any]:
    """A run's config. Keys that were added after the run get the values that describe what it did."""
    return with_added_keys(read_record(path))


State = Literal["failed", "unfinished", "not started", "damaged", "not comparable"]


class Problem(NamedTuple):
    """A job or file that was left out, and why."""

    path: Path
    state: State
    message: str


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run. `config` is flat, with dotted keys."""

    folder: Path
    config: dict[str, Any]
    result: Result
    history: list[dict[str, float]]
    evaluations: list[tuple[Path, Result]]

    def is_best_checkpoint(self, evaluation: Result) -> bool:
        """Whether a later evaluation scored the very network that `result` did."""
        mine, its = self.result.context["model"], evaluation.context.get("model", {})
        same_weights = evaluation.protocol["weights_sha256"] == self.result.protocol["weights_sha256"]
        return same_weights and its.get("spec") == mine.get("spec")


class NamedResult(NamedTuple):
    """A result outside the places where `ra` keeps them. One that was never saved has no `path`."""

    name: str
    path: Path | None
    result: Result


@dataclass
class Records:
    """Everything that was found under some paths. `searches` has the searches' folders."""

    runs: list[Run] = field(default_factory=list)
    evaluations: list[tuple[Path, Result]] = field(default_factory=list)
    """Those that belong to no finished run."""
    saved: list[NamedResult] = field(default_factory=list)
    """Those that `Result.save` wrote anywhere else, named by their path below the folder that was given."""
    searches: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """List `path` as damaged, and skip the rest of the block, if reading it raises an `InputError`.

        Any other exception is a bug, and passes.
        """
        try:
            with file_errors():
                yield
        except InputError as error:
            self.problems.append(Problem(path, "damaged", str(error)))


def varied_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys, other than seeds and evaluation, that can have changed what these runs learned."""
    ignored = keys_with(Role.NEUTRAL | Role.LOCATION | Role.SCORING | Role.BOOKKEEPING | Role.PLACEMENT)
    keys = [key for key in {key: None for run in runs for key in run.config} if not is_under(key, ignored)]
    return [key for key in keys if any(run.config.get(key) != runs[0].config.get(key) for run in runs)]


def read_history(path: Path) -> list[dict[str, float]]:
    """A run's metrics, as one dictionary for each epoch. Empty cells are left out."""
    reader = csv.reader(io.StringIO(read_text(path)))
    try:
        names, *rows = filter(None, reader)
        history = [{name: float(cell) for name, cell in zip(names, row, strict=True) if cell} for row in rows]
    except (ValueError, csv.Error):  # No header, a row of another length, or a cell that is no number.
        history = []
    if not history or not all("epoch" in row and row["epoch"].is_integer() for row in history):
        raise damaged(path, "it is cut short, or is no table of epochs")
    checked(list[Count], [int(row["epoch"]) for row in history], path, "epoch")
    checked(list[ValidationAccuracies], history, path, "row")
    return history


class _RunConfig(TypedDict):
    """What the config of every finished run has. A file that was cut short can still be valid YAML."""

    seed: int
    data: dict[str, Any]
    model: dict[str, Any]
    method: dict[str, Any]
    found: dict[str, Any]


def _read_flat_config(path: Path) -> dict[str, Any]:
    checked(_RunConfig, config := read_config(path), path)
    flat = flatten(config)
    try:
        json.dumps(flat, default=str)  # Reports show values as JSON, which has no dates or bytes for keys.
    except TypeError as error:
        raise damaged(path, str(error)) from None
    return flat


class _SweepFile(TypedDict):
    jobs: list[str]


class _Finder:
    """Walks through folders and collects their records."""

    def __init__(self) -> None:
        self.records, self._seen = Records(), set[str]()

    def _leave_out(self, path: Path, state: State, message: str) -> None:
        self.records.problems.append(Problem(path, state, message))

    def _is_new(self, path: Path) -> bool:
        is_new = (real := os.path.realpath(path)) not in self._seen  # Path.resolve raises on a loop of links.
        self._seen.add(real)
        return is_new

    def _read_evaluations(self, paths: Iterable[Path]) -> list[tuple[Path, Result]]:
        found = []
        for path in filter(self._is_new, sorted(paths)):
            with self.records.reading(path):
                found.append((path, read_evaluation(path)))
        return found

    def _read_expected(self, files: Iterable[Path]) -> list[tuple[Path, Result]]:
        """Files that lie where `ra eval` writes. Each is a result or damaged, unless it is other JSON."""
        return self._read_evaluations(filter(may_be_result, files))

    def _visit_run(self, run: RunFolder) -> None:
        evaluations = self._read_expected(run.evaluations.glob("*.json"))
        result, config, history = None, None, []
        if run.result.exists():
            self._is_new(run.result)
            with self.records.reading(run.result):
                result = read_run_result(run.result)
        elif run.failure.exists():
            with self.records.reading(run.failure):
                self._leave_out(run.path, "failed", str(read_record(run.failure).get("message")))
        else:
            self._leave_out(
                run.path, "unfinished", "It has no result yet. Its command goes on from what was saved."
            )
        if result is not None:
            with self.records.reading(run.config):
                config = _read_flat_config(run.config)
        if result is None or config is None:
            self.records.evaluations += evaluations
            return
        with self.records.reading(run.metrics):
            history = read_history(run.metrics)
        self.records.runs.append(Run(run.path, config, result, history, evaluations))

    def _sweep_jobs(self, sweep: SweepFolder) -> list[str]:
        """The names of a sweep's jobs. Those that it has not started are listed as left out."""
        jobs = []
        with self.records.reading(sweep.jobs):
            jobs = checked(_SweepFile, read_record(sweep.jobs), sweep.jobs)["jobs"]
        for run in (RunFolder(sweep.path / job) for job in jobs):
            with self.records.reading(run.path):
                if not any(file.exists() for file in (run.config, run.failure, run.result)):
                    self._leave_out(run.path, "not started", "The sweep has not reached it.")
        return jobs

    def visit(self, path: Path) -> None:
        with self.records.reading(path):
            if path.is_file():
                self.records.evaluations += self._read_evaluations([path])
            elif self._is_new(path):
                self._visit_folder(path, {entry.name for entry in path.iterdir()})

    def _visit_folder(self, path: Path, names: set[str]) -> None:
        is_started = RunFolder.config in names and (LOCK in names or RunFolder.result in names)
        if is_started or RunFolder.failure in names or {RunFolder.metrics, RunFolder.result} <= names:
            self._visit_run(RunFolder(path))
            return
        if SearchFolder.log in names:
            self.records.searches.append(path)
        jobs = self._sweep_jobs(SweepFolder(path)) if SweepFolder.jobs in names else []
        if any(name.startswith(PROGRESS) for name in names):
            self._leave_out(path, "unfinished", "An evaluation was begun here, and has no result yet.")
        is_collection = path.resolve().name == RunFolder.evaluations
        self.records.evaluations += self._read_expected(
            path.glob("*.json" if is_collection else RunFolder.result)
        )
        for name in dict.fromkeys([*jobs, *sorted(names)]):  # In the sweep's order, so its first job leads.
            if name in names and not name.startswith(".") and (path / name).is_dir():
                self.visit(path / name)

    def collect_saved(self, top: Path) -> None:
        """Read the results under `top` that `visit` passed over, because of their names or places."""
        unreadable = (problem.path for problem in self.records.problems if problem.state == "damaged")
        skipped = set(map(os.path.realpath, unreadable))
        for folder, subfolders, names in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in skipped:
                subfolders.clear()
                continue
            skipped.add(real)  # A link may lead back to it.
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in sorted(n for n in names if n.endswith(".json") and not n.startswith(".")):
                if self._is_new(path := Path(folder, name)) and begins_as_result(path):
                    with self.records.reading(path):
                        label = path.relative_to(top).with_suffix("").as_posix()
                        self.records.saved.append(NamedResult(label, path, read_saved_result(path)))


def find_records(paths: Iterable[PathLike], *, with_saved: bool = False) -> Records:
    """Everything in and under `paths`, without repeats. What cannot be read is listed in `problems`.

    Args:
        with_saved: Also look into every JSON file for results, which go into `Records.saved`.
    """
    finder, chosen = _Finder(), [Path(path).expanduser() for path in paths]
    with file_errors():
        if missing := [path for path in chosen if not path.exists()]:
            raise MissingFileError(f"{missing[0]} does not exist.")
    for path in sorted(chosen, key=Path.is_file):
        finder.visit(path)
    for path in chosen if with_saved else ():
        finder.collect_saved(path)
    return finder.records
