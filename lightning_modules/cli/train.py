"""Train a network, and score its best checkpoint on the test split.

Run the same command again to go on after a stop. Choose with data=, model=, method=,
optimizer=, schedule=, logger= and experiment=; --cfg lists every key."""

import argparse
import shlex
from pathlib import Path

from lightning_modules.cli.options import add_config_options, print_config, wants_config

EXAMPLES = """examples:
  ra train data=digits method=sat eps=0.15
  ra train data=folder data.root=DIR model=ra_wrn28_10 method=trades eps=8/255 trainer.devices=2
  ra train experiment=cifar10_sat data.root=DIR model=timm model.name=resnet18
  ra train -m model.activation=relu,silu seed=0,1,2 output_dir=SWEEP"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over comma-separated values")
    add_config_options(parser)


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.config import load_config

    if wants_config(options):
        print_config(load_config("train", options.overrides, options.config_dir))
        return
    if options.multirun:
        from lightning_modules.jobs.sweep import run_sweep

        run_sweep(options.overrides, options.config_dir)
        return
    if launcher := next(
        (o for o in options.overrides if o.startswith(("cluster=", "hydra/launcher="))), None
    ):
        raise ValueError(f"{launcher} launches the jobs of a multirun. Add -m.")
    config = load_config("train", options.overrides, options.config_dir)

    from lightning_modules.jobs.naming import folder_name
    from lightning_modules.jobs.preparation import Job
    from lightning_modules.jobs.run_folder import RunFolder
    from lightning_modules.jobs.training import run_job

    path = Path(str(config["output_dir"] or f"runs/{folder_name(options.overrides)}")).expanduser()
    typed = [
        "ra",
        "train",
        *(["--config-dir", options.config_dir] if options.config_dir else []),
        *options.overrides,
    ]
    run_job(Job(config | {"output_dir": str(path)}, RunFolder(path), shlex.join(typed)))
