"""From what the user passes to `compare` and `write_report` to records and studies."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.files import PathLike
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.result import Result
from ra_blocks.records.reading import NamedResult, Records, find_records
from ra_blocks.records.result_files import read_saved_result, with_usable_context
from ra_blocks.report.arranging import Arrangement, arranged, check_name
from ra_blocks.report.grouping import measurements_of, studies_of
from ra_blocks.report.named_settings import absences, named_studies
from ra_blocks.report.settings import Measurement, Study

Source = Result | PathLike
Given = Source | Iterable[Source] | Mapping[str, Source | Iterable[Source]]


@dataclass(frozen=True)
class Sources:
    """What there is to report.

    Attributes:
        names: What was given, for the page's title.
        other_names: The entries of the user's `names` that name no setting, line or key.
        table_files: Files of NARes's table.
        only_path: The path that was given, if nothing else was.
    """

    names: list[str]
    records: Records
    studies: list[Study]
    other_names: dict[str, str]
    table_files: list[Path] = field(default_factory=list)
    only_path: Path | None = None


def _as_list(given: object, subject: str) -> list[Result | Path]:
    """`given` as a list of results and paths. `subject` is what an error calls it."""
    listed: Iterable[object] = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Tensor):
        listed = given
    items: list[Result | Path] = []
    for item in listed:
        if not isinstance(item, Result | str | os.PathLike):
            raise InputError(
                f"{subject} must be Results or paths, unlike {item!r:.80}. "
                "Pass what evaluate returns, a file that Result.save wrote, or a run's folder."
            )
        items.append(item if isinstance(item, Result) else Path(item).expanduser())
    return items


def _result_name(result: Result, place: int) -> str:
    """The name of a result that has no file: what was evaluated or trained, or else its place in the list."""
    context = result.context
    if "training" in context and "name" in context["model"]:
        return f"{Path(context['model']['name']).name}, seed {context['training']['seed']}"
    return context.get("subject", f"result {place}")


def _read_listed(given: Source | Iterable[Source], asked: Arrangement) -> Sources:
    """Read results and paths without names. The runs' configs say which of them form a setting."""
    from ra_blocks.search.table import ARCHIVE_SUFFIXES

    if not (items := _as_list(given, "paths")):
        raise InputError("paths is empty. Name a Result, run, sweep, evaluation or search to report.")
    paths = [item for item in items if isinstance(item, Path)]
    with file_errors():
        tables = [path for path in paths if path.suffix in (".jsonl", *ARCHIVE_SUFFIXES) and path.is_file()]
    records = find_records((path for path in paths if path not in tables), with_saved=True)
    in_memory = []
    for place, item in enumerate(items, 1):
        if isinstance(item, Result):
            result = with_usable_context(item)
            in_memory.append(NamedResult(_result_name(result, place), None, result))
    records.saved += in_memory
    before_first_path = items.index(paths[0]) if paths else len(items)
    leading = [named.result for named in in_memory[:before_first_path]]
    studies, other_names = arranged(studies_of(records, leading), asked)
    if not (studies or tables or records.searches or records.problems):
        raise InputError(f"There is no run, evaluation or search in {', '.join(map(str, paths))}.")
    names = [*(path.resolve().name for path in paths), *(result.name for result in in_memory)]
    only_path = paths[0] if paths and len(items) == 1 else None
    return Sources(names, records, studies, other_names, tables, only_path)


def _lies_in_run(path: Path, records: Records) -> bool:
    """Whether this file is in the folder of a finished run, or among the evaluations of any other."""
    run = RunFolder(path.parent.parent)
    is_evaluation = path.parent == run.evaluations and run.config.is_file()
    return is_evaluation or any(path.is_relative_to(finished.folder) for finished in records.runs)


def _measurements_in(item: Result | Path, records: Records) -> list[Measurement]:
    """The results that one item stands for. What cannot be read is added to `records.problems`.

    A run's folder stands for its best checkpoint. Its last one is no further seed, even if it was evaluated.
    """
    if isinstance(item, Result):
        return [Measurement(None, with_usable_context(item), None)]
    with file_errors():
        is_file = item.is_file()
    if is_file:
        with records.reading(item):
            return [Measurement(item, read_saved_result(item), None)]
        return []
    found = find_records([item], with_saved=True)
    if not (measurements := measurements_of(found)) and not found.problems:
        raise InputError(
            f"There is no result in {item}. Name a run's folder, or a file that Result.save wrote."
        )
    records.problems += found.problems
    return [m for m in measurements if m.run or not (m.path and _lies_in_run(m.path, found))]


def _read_named(given: Mapping[Any, Any], asked: Arrangement) -> Sources:
    """Read a mapping from each setting's name to the results of its seeds."""
    if not given:
        raise InputError(
            'There are no settings. Name each with its results, as in {"relu": [first, second]}.'
        )
    listed = {}
    for name, value in given.items():
        listed[check_name(name)] = _as_list(value, f"The results of {name!r}")
        if not listed[name]:
            raise InputError(
                f"The setting {name!r} has no results. Give it one for each seed, or leave it out."
            )
    if asked.baseline is not None:
        check_choice("baseline", asked.baseline, [*listed, *asked.names.values()])
    records = Records()
    named = {name: [_measurements_in(item, records) for item in items] for name, items in listed.items()}
    if asked.baseline in named and not any(named[asked.baseline]):  # Its files are listed as left out.
        asked = replace(asked, baseline=None)
    studies, other_names = arranged(named_studies(named), asked)
    for study in studies:
        study.notes += absences(study, studies)
    return Sources(list(named), records, studies, other_names)


def read_sources(given: Given, asked: Arrangement) -> Sources:
    """Read what `write_report` takes as `paths`."""
    return _read_named(given, asked) if isinstance(given, Mapping) else _read_listed(given, asked)
