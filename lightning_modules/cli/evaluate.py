"""Measure the robustness of a run, a weights file, or any model.

Suites: fast (the default), pgd, aa-compact, autoattack, nares, corruptions, torchattacks.
A run supplies its own data, eps and seed. Run the same command again to go on after a stop."""

import argparse

from lightning_modules.cli.options import add_config_options, print_config, wants_config

EXAMPLES = """examples:
  ra eval checkpoint=RUN suite=autoattack trainer.devices=2
  ra eval checkpoint=RUN suite=pgd steps=100 'budgets=[2/255,4/255,16/255]'
  ra eval checkpoint=RUN suite=corruptions corruptions.root=CIFAR-10-C
  ra eval checkpoint=ra_wrn70_16_cifar10.pt data=cifar10 data.root=DIR eps=8/255 samples=1000
  ra eval model=timm model.name=resnet18.a1_in1k data=imagenet data.root=DIR eps=4/255
  ra eval model=python model.file=mine.py data=folder data.root=DIR eps=0.5 norm=L2"""

add_options = add_config_options


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.config.overrides import command_line
    from lightning_modules.jobs.evaluate.config import EvalConfig, load_eval_config
    from lightning_modules.jobs.evaluate.job import run_evaluation

    show_only = wants_config(options)
    config = load_eval_config(options.overrides, options.config_dir)
    if show_only:
        print_config(config)
        return
    run_evaluation(EvalConfig.parse(config), command_line("eval", options.overrides, options.config_dir))
