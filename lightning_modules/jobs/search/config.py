"""The typed config of `ra search`. `conf/search.yaml` says what each key does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_modules.jobs.config import Values, load_config
from lightning_modules.jobs.config.composing import refuse_misspelt
from lightning_modules.jobs.config.naming import folder_name
from lightning_modules.jobs.config.overrides import key_of, without
from ra_blocks.core.arguments import check_bool, check_choice, check_int, check_mapping
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import SearchFolder
from ra_blocks.records.keys import is_under
from ra_blocks.search.algorithms import ALGORITHMS

_TABLE_KEYS = ("download", "url", "seeds", "workers")
_LIVE_KEYS = ("space", "params", "macs", "prune")


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    table: str | None
    download: bool
    url: str | None
    within: dict[str, Any]
    space: str
    params: float | str | None
    macs: float | str | None
    prune: bool
    algorithm: list[str]
    options: dict[str, Any]
    objective: str | None
    queries: int
    seed: int
    seeds: int
    workers: int
    output_dir: str

    @property
    def folder(self) -> SearchFolder:
        return SearchFolder(Path(self.output_dir))


def load_search_config(overrides: Sequence[str], config_dir: str | None) -> tuple[SearchConfig, list[str]]:
    """The search's own settings, and the overrides that are for its trials."""
    keys = list(load_config("search", []))
    own = [override for override in overrides if is_under(key_of(override), keys)]
    training = [override for override in overrides if override not in own]
    refuse_misspelt(map(key_of, training), keys, likeness=0.8)
    listed = [re.sub(r"^algorithm=\[?(.*?)]?$", r"algorithm=[\1]", override) for override in own]
    config = load_config("search", listed, config_dir)

    is_live = config["table"] is None
    misplaced = (*_TABLE_KEYS, "within") if is_live else _LIVE_KEYS
    unused = [override for override in own if is_under(key_of(override), misplaced)]
    if not is_live:
        unused += training
    if unused:
        raise InputError(f"{unused[0]} is for a search {'with' if is_live else 'without'} table=.")
    names = config["algorithm"] if isinstance(config["algorithm"], list) else [config["algorithm"]]
    names = [
        check_choice("algorithm", n, ALGORITHMS) for n in (ALGORITHMS if names == ["all"] else names or [""])
    ]
    if is_live and len(names) > 1:
        raise InputError("A live search runs one algorithm. Compare several against a table.")
    queries = (20 if is_live else 500) if config["queries"] is None else config["queries"]
    growing = ("queries",) if is_live else _TABLE_KEYS  # These extend a search, in the folder that it has.
    output = config["output_dir"] or f"runs/search,{folder_name(without(overrides, *growing))}"
    checked: Values = {
        "algorithm": list(dict.fromkeys(names)),
        "queries": check_int("queries", queries),
        "output_dir": str(Path(str(output)).expanduser()),
        "seed": check_int("seed", config["seed"], 0),
        **{key: check_int(key, config[key]) for key in ("seeds", "workers")},
        **{key: check_bool(key, config[key]) for key in ("download", "prune")},
        **{key: check_mapping(key, config[key]) for key in ("options", "within")},
    }
    return SearchConfig(**config | checked), training
