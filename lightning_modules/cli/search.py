"""Search for a robust architecture, by training networks or in a table of results.

Algorithms: gp (the default), random, local, evolution, bananas. Without table=, the search
trains each network that it tries, and the keys of `ra train` set up that training. space= says
which networks it may try: ra, nares or a YAML file.
If a search is stopped, the same command continues it."""

import argparse

from lightning_modules.cli.options import add_config_options, print_config, wants_config

EXAMPLES = """examples:
  ra search experiment=digits_laptop params=30K queries=12 prune=true
  ra search space=mine.yaml data=folder data.root=DIR method=trades queries=40
  ra search table=nares download=true objective=val_cw40
  ra search table=cifar10.jsonl algorithm=random,local,evolution seeds=400"""

add_options = add_config_options


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.search.config import load_search_config
    from lightning_modules.jobs.search.launch import run_search

    if wants_config(options):
        print_config(vars(load_search_config(options.overrides, options.config_dir)[0]))
    else:
        run_search(options.overrides, options.config_dir)
