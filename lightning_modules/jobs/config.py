"""Composing configs, with errors that say what to type instead."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_modules.jobs.config_folder import GROUPS, search_path
from lightning_modules.jobs.overrides import quote_paths
from ra_blocks.arguments import suggestion
from ra_blocks.errors import InputError
from ra_blocks.models.presets import PRESETS
from ra_blocks.models.spec import DESIGN_FIELDS
from ra_blocks.records.keys import flatten

Config = dict[str, Any]

MODULE = "lightning_modules.conf"
INHERIT = "inherit"
"""The value of a spec field that the user left as the file has it."""


@functools.cache
def register_models() -> None:
    """Offer each preset as a `model=` option, so that no YAML file repeats one."""
    store, rates = ConfigStore.instance(), {"drop_rate": 0.0, "drop_path_rate": 0.0}
    for name, spec in PRESETS.items():
        fields = {field: value for field, value in spec.to_dict().items() if field in DESIGN_FIELDS}
        store.store(group="model", name=name, node={"kind": "preset", "name": name, **fields, **rates})
    inherited = dict.fromkeys(DESIGN_FIELDS, INHERIT)
    store.store(group="model", name="spec", node={"kind": "spec", "path": None, **inherited, **rates})
    nares = {"kind": "nares", "name": "nares", "vector": [5, 10, 5, 10, 5, 10], "base_width": 16}
    store.store(group="model", name="nares", node={**nares, **inherited, **rates})
    store.store(group="model", name="saved", node={"kind": "saved", **inherited})


def combinations(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a multirun, in the order that Hydra runs them."""
    overrides = quote_paths(overrides, multirun=True)
    with clear_errors("train", overrides):
        return BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)[0]


def _compose(name: str, overrides: Sequence[str]) -> DictConfig:
    with initialize_config_module(MODULE, version_base="1.3"):
        return compose(name, list(overrides))


def _unknown_key(name: str, key: str, overrides: Sequence[str]) -> InputError:
    groups = (*GROUPS, "hydra.searchpath")
    chosen = [o for o in overrides if o.partition("=")[0] in groups]
    chosen = [o if "searchpath" in o else o.partition(",")[0] for o in chosen]
    try:
        keys = [*flatten(OmegaConf.to_container(_compose(name, chosen))), *groups[:-1]]  # type: ignore[arg-type]
    except HydraException:
        keys = []
    if key in keys:  # Hydra first composes a sweep without the groups that it varies.
        return InputError(f"Only some choices of this sweep's group have {key!r}. Write ++{key}=VALUE.")
    hint = suggestion(key, [known for known in keys if "_target_" not in known]) if len(keys) > 30 else ""
    if not hint and (nested := [known for known in keys if known.endswith(f".{key}")]):
        hint = f"Did you mean {nested[0]!r}?"
    if key.startswith("method.") and any(o.startswith("hydra.searchpath") for o in overrides):
        hint += f" To pass an argument that your config does not list, write +{key}."
    return InputError(f"Unknown key {key!r}. {hint} `ra {name} --cfg` lists the keys.".replace("  ", " "))


@contextmanager
def clear_errors(name: str, overrides: Sequence[str]) -> Iterator[None]:
    """Turn whatever Hydra and OmegaConf raise into one `ValueError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        options = [o for o in error.options or [] if o not in ("saved", "run")]
        hint = " For a timm model, use model=timm model.name=NAME." if group == "model" else ""
        raise InputError(
            f"Unknown {group or 'config'} {option!r}. {suggestion(option, options)}{hint}"
        ) from None
    except OverrideParseException as error:
        key = error.override.partition("=")[0]
        raise InputError(
            f"Cannot read {error.override!r}. Write key=value, and quote unusual text twice, "
            f"as in \"{key}='a, b'\"."
        ) from None
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set. Add {error.full_key}=VALUE.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        if match := re.match(r"Could not override '([^']+)'", str(error)):
            raise _unknown_key(name, match[1], overrides) from None
        if match := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
            raise InputError(
                f"{match[1]} has several values. Use -m to sweep, or [a,b] for a list."
            ) from None
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        raise InputError(" ".join(str(error).split()) + cause) from None


def resolved(config: DictConfig) -> Config:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


def sweeper_parameters(overrides: Sequence[str], config_dir: str | None) -> list[str] | None:
    """What a config sweeps through `hydra.sweeper.params`, or `None` for a sweeper that is no grid."""
    register_models()
    overrides = [*combinations(overrides)[0], *search_path(config_dir)]
    with clear_errors("train", overrides), initialize_config_module(MODULE, version_base="1.3"):
        sweeper = compose("train", overrides, return_hydra_config=True).hydra.sweeper
    if not sweeper._target_.endswith("BasicSweeper"):
        return None
    return [f"{key}={values}" for key, values in (sweeper.params or {}).items()]


def load_config(name: str, overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """The plain, resolved config of `ra train` or `ra eval`."""
    register_models()
    overrides = [*quote_paths(overrides), *search_path(config_dir)]
    with clear_errors(name, overrides):
        return resolved(_compose(name, overrides))
