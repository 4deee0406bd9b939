"""Finding and reading what `ra` has written: runs, evaluations and searches."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ra_blocks.errors import InputError, MissingFileError
from ra_blocks.evaluation.protocol import protocol_of
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.evaluation.result import Result
from ra_blocks.io.files import PathLike, check_format
from ra_blocks.io.text import read_json, read_text
from ra_blocks.io.yaml_files import read_yaml
from ra_blocks.records.folders import FORMAT_VERSION, LOCK, PROGRESS, RunFolder, SearchFolder, SweepFolder
from ra_blocks.records.keys import Role, flatten, is_under, keys_with, with_added_keys


def read_record(path: Path) -> dict[str, Any]:
    content = read_yaml(path) if path.suffix == ".yaml" else read_json(path)
    check_format(path, content, FORMAT_VERSION)
    return {key: value for key, value in content.items() if key != "format_version"}


def read_config(path: Path) -> dict[str, Any]:
    """A run's config, in which keys newer than the run have the values that describe it."""
    return with_added_keys(read_record(path))


class Problem(NamedTuple):
    path: Path
    state: str
    """`failed`, `unfinished`, `not started` or `damaged`."""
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


@dataclass
class Records:
    runs: list[Run] = field(default_factory=list)
    evaluations: list[tuple[Path, Result]] = field(default_factory=list)
    """Those that belong to no finished run."""
    searches: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def varied_keys(runs: Sequence[Run]) -> list[str]:
    """The config keys, other than seeds and evaluation, that can have changed what these runs learned."""
    ignored = keys_with(Role.NEUTRAL | Role.LOCATION | Role.SCORING | Role.BOOKKEEPING)
    keys = [key for key in {key: None for run in runs for key in run.config} if not is_under(key, ignored)]
    return [key for key in keys if any(run.config.get(key) != runs[0].config.get(key) for run in runs)]


def _result(path: Path) -> Result:
    result = Result.load(path)
    try:
        hash(protocol_of(result))
        texts = [result.suite, result.protocol["weights_sha256"], *(a["name"] for a in result.attacks)]
        suite_of(result).table_metrics(result)
        if not all(isinstance(text, str) for text in (*texts, *result.warnings)):
            raise TypeError("a name or warning is not text")
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is not a whole result ({error!r}).") from None
    return result


def read_history(path: Path) -> list[dict[str, float]]:
    try:
        rows = list(csv.DictReader(io.StringIO(read_text(path))))
        history = [{key: float(value) for key, value in row.items() if value != ""} for row in rows]
    except (TypeError, ValueError, csv.Error):
        history = []
    if not history or not all("epoch" in row for row in history):
        raise InputError(f"{path} is cut short, or is no table of epochs.")
    return history


def _jobs(path: Path) -> list[str]:
    if not isinstance(jobs := read_record(path).get("jobs"), list):
        raise InputError(f"{path} lists no jobs.")
    return list(map(str, jobs))


class _Finder:
    def __init__(self) -> None:
        self.records, self._seen = Records(), set[Path]()

    def _note(self, path: Path, state: str, message: str) -> None:
        self.records.problems.append(Problem(path, state, message))

    def _try(self, read: Any, path: Path) -> Any:
        try:
            return read(path)
        except (ValueError, OSError) as error:
            self._note(path, "damaged", str(error))
            return None

    def _is_new(self, path: Path) -> bool:
        is_new = (real := path.resolve()) not in self._seen
        self._seen.add(real)
        return is_new

    def _evaluations(self, paths: Iterable[Path]) -> list[tuple[Path, Result]]:
        found = [(path, self._try(_result, path)) for path in sorted(paths) if self._is_new(path)]
        return [(path, result) for path, result in found if result is not None]

    def _run(self, run: RunFolder) -> None:
        later, result = self._evaluations(run.evaluations.glob("*.json")), None
        if run.result.exists():
            self._is_new(run.result)
            result = self._try(_result, run.result)
        elif not run.failure.exists():
            self._note(
                run.path, "unfinished", "It has no result yet. Its command goes on from what was saved."
            )
        elif (failure := self._try(read_record, run.failure)) is not None:
            self._note(run.path, "failed", str(failure.get("message")))
        if result is not None and not _describes_training(result):
            self._note(run.result, "damaged", f"{run.result} lacks its training.")
        elif result is not None and (config := self._try(read_config, run.config)) is not None:
            history = self._try(read_history, run.metrics) or []
            self.records.runs.append(Run(run.path, flatten(config), result, history, later))
            return
        self.records.evaluations += later

    def visit(self, path: Path) -> None:
        if path.is_file():
            self.records.evaluations += self._evaluations([path])
        elif self._is_new(path) and (names := self._try(os.listdir, path)) is not None:
            self._folder(path, set(names))

    def _folder(self, path: Path, names: set[str]) -> None:
        is_started = RunFolder.config in names and (LOCK in names or RunFolder.result in names)
        if is_started or RunFolder.failure in names or {RunFolder.metrics, RunFolder.result} <= names:
            self._run(RunFolder(path))
            return
        if SearchFolder.log in names:
            self.records.searches.append(path)
        jobs = (self._try(_jobs, SweepFolder(path).jobs) or []) if SweepFolder.jobs in names else []
        for run in (RunFolder(path / job) for job in jobs):
            if not any(file.exists() for file in (run.config, run.failure, run.result)):
                self._note(run.path, "not started", "The sweep has not reached it.")
        if any(name.startswith(PROGRESS) for name in names):
            self._note(path, "unfinished", "An evaluation was begun here, and has no result yet.")
        is_collection = path.resolve().name == RunFolder.evaluations
        self.records.evaluations += self._evaluations(
            path.glob("*.json" if is_collection else RunFolder.result)
        )
        for name in dict.fromkeys([*jobs, *sorted(names)]):  # In the sweep's order, so its first job leads.
            if name in names and not name.startswith(".") and (path / name).is_dir():
                self.visit(path / name)


def _describes_training(result: Result) -> bool:
    model, training = result.context.get("model"), result.context.get("training")
    if not (isinstance(model, dict) and isinstance(training, dict)):
        return False
    numbers = [model.get("params"), model.get("macs", 0), model.get("wd_ratio") or 0]
    numbers += [training.get(key) for key in ("seed", "seconds", "best_epoch")]
    return all(type(number) in (int, float) for number in numbers) and isinstance(
        training.get("best_row"), dict
    )


def find_records(paths: Iterable[PathLike]) -> Records:
    """Everything in and under `paths`, each once. What cannot be read is listed, and the rest is kept."""
    finder, chosen = _Finder(), [Path(path).expanduser() for path in paths]
    if missing := [path for path in chosen if not path.exists()]:
        raise MissingFileError(f"{missing[0]} does not exist.")
    for path in sorted(chosen, key=Path.is_file):
        finder.visit(path)
    return finder.records
