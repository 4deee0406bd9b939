"""Size a network, check it against the paper's principles, and write its spec.

Start from one of:
  model=NAME or spec=FILE      a network as it is; NAME can be any of timm's or torchvision's
  file=FILE.py                 the module that the file's build() returns; function= names another
  robustify=NAME or FILE       a Ra network of the same size, by match=params or match=macs;
                               roadmap=true shows each step towards it
  params=26M and/or macs=4.1G  a Ra network of this size; stages= and block= shape it

Further keys:
  model.FIELD=VALUE            set a field of the spec
  multiple=8                   round the widths to a multiple of this
  baseline=NAME                the network to compare with
  imports=MODULE               a module that registers your own parts
  output=FILE                  where to write the spec; specs/NAME.json by default"""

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
