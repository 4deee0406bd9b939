"""Train a network, and score its best checkpoint on the test split.

Run the same command again to go on after a stop. Choose with data=, model=, method=,
optimizer=, schedule=, logger= and experiment=, and add Lightning's own under callbacks.
--cfg lists every key.
Named sweeps, for -m ablation=: activations, depth_width, methods, nares_last_stage, roadmap,
se_ratio, stems. scale=laptop runs them on digits."""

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
