"""Train a network, and score its best checkpoint on the test split.

Choose the parts with data=, model=, method=, optimizer=, schedule= and logger=, or a whole
recipe with experiment=. Lightning callbacks go under callbacks. --cfg lists every key.
If a run is stopped, the same command continues it.

-m ablation=NAME runs a named sweep: activations, depth_width, methods, nares_last_stage,
nares_split, networks, retrofit, roadmap, robust_resnet, se_ratio or stems. With scale=laptop,
it runs on digits."""

import argparse

from lightning_modules.cli.options import add_config_options, print_config, wants_config

EXAMPLES = """examples:
  ra train data=digits method=sat eps=0.15
  ra train data=folder data.root=DIR model=ra_wrn28_10 method=trades eps=8/255 trainer.devices=2
  ra train experiment=cifar10_sat data.root=DIR model=timm model.name=resnet18
  ra train -m model.activation=relu,silu seed=0,1,2 output_dir=SWEEP
  ra train -m ablation=roadmap scale=laptop --dry-run"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("--dry-run", action="store_true", help="list the jobs, sizes and estimated times")
    add_config_options(parser)


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.train.launch import Request

    show_only = wants_config(options)
    request = Request(options.overrides, options.config_dir, options.multirun)
    if show_only:
        print_config(request.first_config())
    elif options.dry_run:
        request.dry_run()
    else:
        request.run()
