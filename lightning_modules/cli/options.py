"""Reading the options and `key=value` settings that the commands share."""

import argparse
from collections.abc import Sequence
from typing import Any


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


def parse_settings(overrides: Sequence[str], keys: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """For commands without a Hydra config: their own settings as typed, and the `model.FIELD` values."""
    import yaml

    from ra_blocks.core.arguments import check_choice
    from ra_blocks.core.errors import InputError
    from ra_blocks.core.text import parse_value
    from ra_blocks.models.spec import FIELDS

    settings, fields = dict[str, str](), dict[str, Any]()
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if not equals or not value:
            raise InputError(f"Cannot read {override!r}. Write key=value.")
        if not key.startswith("model."):
            if key in FIELDS and key not in keys:
                raise InputError(f"Unknown key {key!r}. Did you mean 'model.{key}'?")
            settings[check_choice("key", key, keys)] = value
            continue
        field, _, option = key.removeprefix("model.").partition(".")
        try:
            if option and field in ("block_args", "stem_args"):
                fields[field] = fields.get(field, {}) | {option: parse_value(value)}
            else:
                fields[check_choice("spec field", key.removeprefix("model."), FIELDS)] = parse_value(value)
        except yaml.YAMLError:
            raise InputError(f"Cannot read the value in {override!r}.") from None
    return settings, fields
