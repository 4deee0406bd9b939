"""Measure the robustness of a run, a sweep's runs, a weights file, or any model.

Suites: fast (the default), pgd, aa-compact, autoattack, nares, corruptions, transfer,
torchattacks. A run supplies its own data, eps and seed.
If an evaluation is stopped, the same command continues it."""

import argparse

from lightning_modules.cli.options import add_config_options, print_config, wants_config

EXAMPLES = """examples:
  ra eval checkpoint=RUN suite=autoattack trainer.devices=2
  ra eval -m checkpoint=SWEEP suite=autoattack eps=4/255,8/255
  ra eval checkpoint=RUN suite=pgd steps=100 'budgets=[2/255,4/255,16/255]'
  ra eval checkpoint=RUN suite=corruptions corruptions.root=CIFAR-10-C
  ra eval checkpoint=ra_wrn70_16_cifar10.pt data=cifar10 data.root=DIR eps=8/255 samples=1000
  ra eval model=timm model.name=resnet18.a1_in1k data=imagenet data.root=DIR eps=4/255
  ra eval model=python model.file=mine.py data=folder data.root=DIR eps=0.5 norm=L2"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over comma-separated values")
    add_config_options(parser)


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.evaluate.config import load_eval_config
    from lightning_modules.jobs.evaluate.launch import plan_evaluations, run_evaluations

    if wants_config(options):
        jobs = plan_evaluations(options.overrides, options.config_dir, multirun=options.multirun)
        first, *_ = jobs.values()
        print_config(load_eval_config(first, options.config_dir))
    else:
        run_evaluations(options.overrides, options.config_dir, multirun=options.multirun)
