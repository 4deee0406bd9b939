"""Size a network, check it against the paper's principles, and write its spec.

Start from one of:
  model=NAME or spec=FILE      a network as it is; NAME can be any of timm's or torchvision's
  file=FILE.py                 the module that its build() returns, or its function=
  robustify=NAME or FILE       with match=params or macs, and roadmap=true for every step
  params=26M and/or macs=4.1G  with stages= and block=
Further keys: model.FIELD, multiple, baseline, imports, and output (default specs/NAME.json)."""

import argparse

from lightning_modules.cli.options import parse_settings

EXAMPLES = """examples:
  ra design model=ra_resnet50
  ra design model=convnext_tiny model.input_size=128
  ra design robustify=wrn28_10 match=macs multiple=8 output=mine.json
  ra design params=5M stages=3 model.num_classes=100
  ra train model=spec model.path=mine.json"""


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.design import KEYS, run_design

    run_design(*parse_settings(options.overrides, KEYS))
