"""The options of the commands that compose a Hydra config."""

import argparse


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own config groups")
    parser.add_argument(
        "--cfg", "-c", nargs="?", const="job", metavar="job", help="print every key with its value, and exit"
    )


def wants_config(options: argparse.Namespace) -> bool:
    """`--cfg` takes Hydra's `job` as an optional word, so it may have swallowed an override."""
    if options.cfg and "=" in options.cfg:
        options.overrides.append(options.cfg)
    return options.cfg is not None


def print_config(config: dict[str, object]) -> None:
    import yaml

    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
