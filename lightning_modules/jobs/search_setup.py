"""What the two kinds of `ra search` share: their settings, and their folder's log."""

import difflib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_modules.jobs.config import Config, load_config
from lightning_modules.jobs.naming import folder_name
from lightning_modules.jobs.overrides import key_of
from lightning_modules.runtime.locks import exclusive
from ra_blocks.arguments import check_bool, check_choice, check_int, some_of
from ra_blocks.errors import InputError
from ra_blocks.io.text import write_csv, write_json
from ra_blocks.records.folders import FORMAT_VERSION
from ra_blocks.records.keys import changes, is_under
from ra_blocks.records.reading import read_record
from ra_blocks.search.analysis import pareto_front
from ra_blocks.search.benchmark import ALGORITHMS

_TABLE_KEYS = ("download", "url", "seeds", "workers")
_LIVE_KEYS = ("space", "params", "macs", "prune")


def load_search_config(overrides: Sequence[str], config_dir: str | None) -> tuple[Config, list[str]]:
    """The search's own settings, and the overrides that are for its trials."""
    keys = list(load_config("search", []))
    own = [override for override in overrides if is_under(key_of(override), keys)]
    training = [override for override in overrides if override not in own]
    for key in map(key_of, training):
        if close := difflib.get_close_matches(key, keys, n=1, cutoff=0.8):
            raise InputError(f"Unknown key {key!r}. Did you mean {close[0]!r}?")
    listed = [f"algorithm=[{o[10:].strip('[]')}]" if o.startswith("algorithm=") else o for o in own]
    config = load_config("search", listed, config_dir)

    is_live = config["table"] is None
    if unused := [o for o in own if key_of(o) in (_TABLE_KEYS if is_live else _LIVE_KEYS)] + (
        [] if is_live else training
    ):
        raise InputError(f"{unused[0]} is for a search {'with' if is_live else 'without'} table=.")
    names = config["algorithm"] if isinstance(config["algorithm"], list) else [config["algorithm"]]
    names = [
        check_choice("algorithm", n, ALGORITHMS) for n in (ALGORITHMS if names == ["all"] else names or [""])
    ]
    if is_live and len(names) > 1:
        raise InputError("A live search runs one algorithm. Compare several against a table.")
    queries = (20 if is_live else 500) if config["queries"] is None else config["queries"]
    growing = ("queries",) if is_live else _TABLE_KEYS  # These extend a search, in the folder that it has.
    output = config["output_dir"] or "runs/search," + folder_name(
        o for o in overrides if key_of(o) not in growing
    )
    return config | {
        "algorithm": list(dict.fromkeys(names)),
        "queries": check_int("queries", queries),
        "output_dir": str(Path(str(output)).expanduser()),
        "seed": check_int("seed", config["seed"], 0),
        **{key: check_int(key, config[key]) for key in ("seeds", "workers")},
        **{key: check_bool(key, config[key]) for key in ("download", "prune")},
    }, training


class SearchLog:
    """`search.json`, which is rewritten whole."""

    def __init__(self, folder: Path, content: Config) -> None:
        self.folder, self.content = folder, content

    def save(self) -> None:
        write_json(self.folder / "search.json", {"format_version": FORMAT_VERSION, **self.content})


@contextmanager
def open_log(folder: Path, settings: Config, entries: str, **details: Any) -> Iterator[SearchLog]:
    """Hold a search's folder. The list `entries` carries over from a search with the same `settings`."""
    path, settings = folder / "search.json", json.loads(json.dumps(settings))
    if not path.exists() and folder.exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
        raise InputError(f"{folder} holds other files. Choose another output_dir for the search.")
    with exclusive(folder):
        earlier = read_record(path) if path.exists() else {"settings": settings, entries: []}
        changed = changes(earlier.get("settings") or {}, settings)
        if changed and (earlier.get("trials") or earlier.get("runs")):
            raise InputError(
                f"{folder} holds a search with another {some_of(changed)}. Choose another output_dir."
            )
        if not (changed or isinstance(earlier.get(entries), list)):
            raise InputError(f"{path} is damaged: it lacks its {entries}.")
        log = SearchLog(folder, {"settings": settings, **details, entries: earlier.get(entries) or []})
        log.save()
        yield log


def write_fronts(folder: Path, networks: Sequence[Config], scores: Sequence[float]) -> None:
    """`front.csv`: the networks that none beats at their parameters, then at their MACs. Each has both."""
    rows = [
        [cost, *networks[index].values()]
        for cost in ("params", "macs")
        for index in pareto_front([network[cost] for network in networks], scores)
    ]
    write_csv(folder / "front.csv", [["front_of", *networks[0]], *rows])
