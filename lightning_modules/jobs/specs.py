"""The spec that a model config describes."""

from lightning_modules.jobs.config import INHERIT, Config
from ra_blocks.arguments import check_choice
from ra_blocks.errors import InputError
from ra_blocks.models.nares import nares_spec
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import DATA_FIELDS, DESIGN_FIELDS, NetworkSpec

SPEC_KINDS = ("preset", "spec", "nares")


def spec_changes(config: Config) -> Config:
    """The spec fields that a model config sets."""
    for key in config.keys() - {
        "kind",
        "name",
        "path",
        "vector",
        "base_width",
        "drop_rate",
        "drop_path_rate",
    }:
        if key in DATA_FIELDS:
            raise InputError(f"model.{key} comes from the data, and cannot be set.")
        check_choice("model key", key, DESIGN_FIELDS)
    return {field: config[field] for field in DESIGN_FIELDS if config.get(field, INHERIT) != INHERIT}


def _base(config: Config) -> NetworkSpec:
    if config["kind"] not in SPEC_KINDS:
        raise InputError(f"model={config['kind']} has no spec to vary. Choose a preset, or model=spec.")
    if config["kind"] == "nares":
        return nares_spec(config["vector"], base_width=config["base_width"])
    if config["kind"] == "preset":
        return get_spec(config["name"])
    if config["path"] is None:
        raise InputError("model=spec needs model.path=FILE, such as `ra design` writes.")
    return NetworkSpec.load(config["path"])


def own_fields(config: Config) -> Config:
    """The fields in which a model config departs from its preset or file."""
    base = _base(config).to_dict()
    return {field: value for field, value in spec_changes(config).items() if value != base[field]}


def build_spec(config: Config, channels: int | None = None) -> NetworkSpec:
    base = _base(config)
    # The preset's statistics adapt to the data's channels, and the user's own must match them.
    return base.replace(in_chans=channels or base.in_chans, **own_fields(config))
