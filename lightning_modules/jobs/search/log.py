"""A search's folder: its log, from which it goes on, and its Pareto fronts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning_modules.jobs.config import Values
from lightning_modules.runtime.locks import exclusive
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import FORMAT_VERSION, SearchFolder
from ra_blocks.core.text import write_csv, write_json
from ra_blocks.records.keys import Role, changes, keys_with, with_added_keys
from ra_blocks.records.reading import read_record
from ra_blocks.records.search_files import read_search_log
from ra_blocks.search.analysis import pareto_front

_FREE = [
    f"training.{key}"
    for key in keys_with(Role.NEUTRAL | Role.LOCATION | Role.ADJUSTABLE)
    if key != "trainer.precision"  # Trials in different precisions would not be ranked fairly.
]


class SearchLog:
    """The settings and what has been run so far. Its file is rewritten whole."""

    def __init__(self, folder: SearchFolder, content: Values) -> None:
        self.folder, self.content = folder, content

    def save(self) -> None:
        write_json(self.folder.log, {"format_version": FORMAT_VERSION, **self.content})


def _read(folder: SearchFolder) -> Values:
    """The log as it was written, which is empty for a new search."""
    if not folder.log.exists():
        return {}
    read_search_log(folder.log)  # It refuses a damaged one.
    return read_record(folder.log)


def training_so_far(folder: SearchFolder) -> Values:
    """The flat training config of the trials that a search has run, if it has run any."""
    content = _read(folder)
    return content["settings"].get("training", {}) if content.get("trials") else {}


@contextmanager
def open_log(folder: SearchFolder, settings: Values, entries: str, **details: Any) -> Iterator[SearchLog]:
    """Hold a search's folder. The list `entries` carries over from a search with the same `settings`."""
    path, settings = folder.log, json.loads(json.dumps(settings))
    if (
        not path.exists()
        and folder.path.is_dir()
        and any(not p.name.startswith(".") for p in folder.path.iterdir())
    ):
        raise InputError(f"{folder.path} holds other files. Choose another output_dir for the search.")
    with exclusive(folder.path):
        earlier = _read(folder)
        before = earlier.get("settings") or {}
        if isinstance(before.get("training"), dict):
            before = before | {"training": with_added_keys(before["training"])}
        changed = changes(before, settings, _FREE)
        if changed and (earlier.get("trials") or earlier.get("runs")):
            raise InputError(
                f"{folder.path} holds a search with another {some_of(changed)}. Choose another output_dir."
            )
        log = SearchLog(folder, {"settings": settings, **details, entries: earlier.get(entries) or []})
        log.save()
        yield log


def write_fronts(folder: SearchFolder, networks: Sequence[Values], scores: Sequence[float]) -> None:
    """Write the networks that none beats at their parameters, then at their MACs. Each has both."""
    rows = [
        [cost, *networks[index].values()]
        for cost in ("params", "macs")
        for index in pareto_front([network[cost] for network in networks], scores)
    ]
    write_csv(folder.front, [["front_of", *networks[0]], *rows])
