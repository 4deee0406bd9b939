"""From what was typed after `ra search` to the search that it asks for."""

from collections.abc import Sequence

from lightning_modules.jobs.config.overrides import command_line
from lightning_modules.jobs.search.config import load_search_config
from ra_blocks.core.folders import SearchFolder


def run_search(typed: Sequence[str], config_dir: str | None) -> SearchFolder:
    """Each kind is imported only when it runs, since a table's search needs no Lightning."""
    config, training = load_search_config(typed, config_dir)
    command = command_line("search", typed, config_dir)
    if config.table is not None:
        from lightning_modules.jobs.search.table import run_table_search

        run_table_search(config, command)
    else:
        from lightning_modules.jobs.search.live import run_live_search

        run_live_search(config, training, config_dir, command)
    return config.folder
