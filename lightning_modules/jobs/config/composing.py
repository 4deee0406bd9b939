"""Composing configs with Hydra, with errors that say what to type instead."""

import copy
import difflib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any, Self, cast

import yaml
from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_modules.jobs.config.model import check_model_name, model_choices
from lightning_modules.jobs.config.overrides import key_of, only, quote_paths
from lightning_modules.jobs.config.own_folder import GROUPS, search_path
from lightning_modules.jobs.config.targets import import_modules
from ra_blocks.core.arguments import suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import read_yaml
from ra_blocks.models.presets import CIFAR_STATISTICS, REGISTERED
from ra_blocks.records.keys import flatten, is_under

Values = dict[str, Any]
"""A composed config as plain data, before it is checked and typed."""

MODULE = "lightning_modules.conf"
_IMAGENET_RESIZE = 256
_USUAL = "_usual_"
"""The choice of schedule where none was made, and the key that marks it."""

OmegaConf.register_new_resolver(
    "unless_set", lambda value, *rivals: None if any(rivals) else value, replace=True
)


class _UncopiedNode(ConfigNode):
    """Hydra copies its whole store for every composition, which for all presets took most of its time.

    It copies a node again when it loads it, so the stored one never changes.
    """

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _offer_models() -> None:
    """Make each preset and registered spec a choice of `model=`, so that no YAML file repeats one."""
    offered = ConfigStore.instance().repo.setdefault("model", {})
    for name, fields in model_choices().items():
        if (file := f"{name}.yaml") not in offered or name in REGISTERED:
            offered[file] = _UncopiedNode(file, OmegaConf.create(fields), "model", None, None)


@contextmanager
def apart_from_callers_hydra() -> Iterator[None]:
    """Hydra allows one instance in a process, and the caller may be a Hydra application itself."""
    instance = GlobalHydra.instance()
    theirs, their_job = instance.hydra, HydraConfig.instance().cfg
    instance.clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = theirs, their_job


@functools.lru_cache(maxsize=256)
def _built_in_config(name: str, *choices: str) -> DictConfig:
    return compose(name, list(choices))


def _is_built_in(choice: Override) -> bool:
    """Whether it chooses a config that comes with the package, and so stays the same while we run."""
    group, option = choice.key_or_group, str(choice.value())
    is_preset = group == "model" and option in model_choices() and option not in REGISTERED
    is_plain = choice.input_line == f"{group}={option}" and option.isidentifier()
    return is_plain and (is_preset or (resources.files(MODULE) / group / f"{option}.yaml").is_file())


def _compose(name: str, overrides: Sequence[str], *, with_hydra: bool = False) -> DictConfig:
    """Hydra merges the chosen configs, which is slow, and then sets the values. Jobs share the merging."""
    _offer_models()
    with apart_from_callers_hydra(), initialize_config_module(MODULE, version_base="1.3"):
        is_group = cast(ConfigLoaderImpl, GlobalHydra.instance().config_loader()).repository.group_exists
        choices, values = list[Override](), list[Override]()
        for override in parse_overrides(overrides):
            is_special = override.is_hydra_override() or override.is_sweep_override()
            (choices if is_special or is_group(override.key_or_group) else values).append(override)
        if with_hydra or not all(map(_is_built_in, choices)):
            return compose(name, list(overrides), return_hydra_config=with_hydra)
        config = copy.deepcopy(_built_in_config(name, *(str(choice.input_line) for choice in choices)))
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return config


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides(list(overrides))
    except OverrideParseException as error:
        key = error.override.partition("=")[0]
        raise InputError(
            f"Cannot read {error.override!r}. Write key=value, and quote unusual text twice, "
            f"as in \"{key}='a, b'\"."
        ) from None


def refuse_sweeps(overrides: Sequence[Override]) -> None:
    if several := [override for override in overrides if override.is_sweep_override()]:
        raise InputError(f"{several[0].input_line} has several values. Use -m to sweep, or [a,b] for a list.")


def combinations(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a multirun, in the order that Hydra runs them."""
    overrides = quote_paths(overrides, multirun=True)
    with clear_errors("train", overrides):
        return BasicSweeper.split_arguments(parse_overrides(overrides), None)[0]


def first_job(overrides: Sequence[str]) -> list[str]:
    """The overrides of a sweep's first job. Where a sweeper draws from an interval, its start stands in."""
    quoted = quote_paths(overrides, multirun=True)
    return combinations(
        [
            f"{text.partition('=')[0]}={parsed.value().start}" if parsed.is_interval_sweep() else text  # type: ignore[union-attr]
            for text, parsed in zip(quoted, parse_overrides(quoted), strict=True)
        ]
    )[0]


def refuse_misspelt(keys: Iterable[str], known: Sequence[str], *, likeness: float) -> None:
    """Among keys that are free to be anything, refuse one that is nearly a known one."""
    for key in keys:
        if close := difflib.get_close_matches(str(key), known, n=1, cutoff=likeness):
            raise InputError(f"Unknown key {key!r}. Did you mean {close[0]!r}?")


def _keys(name: str, overrides: Sequence[str]) -> list[str]:
    return list(flatten(cast(Values, OmegaConf.to_container(_compose(name, overrides)))))


def _refuse_unknown_key(name: str, overrides: Sequence[str]) -> None:
    """Look for an override of a key that the chosen groups do not have."""
    parsed = parse_overrides(overrides)
    groups = [o for o in parsed if o.key_or_group in (*GROUPS, "hydra.searchpath")]
    fixed = [str(o.input_line) for o in groups if not o.is_sweep_override()]
    first_choices = [str(o.input_line).partition(",")[0] for o in groups if o.is_sweep_override()]
    # Hydra first composes a sweep without the groups that it varies.
    shared, keys = _keys(name, fixed), _keys(name, [*fixed, *first_choices])
    for override in parsed:
        key = override.key_or_group
        if override.is_add() or override.is_force_add():
            shared.append(key)
        is_set_alone = override in groups or override.is_delete() or is_under(key, ("hydra", "cluster"))
        if is_set_alone or any(is_under(known, [key]) or is_under(key, [known]) for known in shared):
            continue
        if key in keys:
            raise InputError(f"Only some choices of this sweep's group have {key!r}. Write ++{key}=VALUE.")
        known = [known for known in (*keys, *GROUPS) if "_target_" not in known]
        hint = suggestion(key, known) if len(known) > 30 else ""
        if not hint and (nested := [other for other in known if other.endswith(f".{key}")]):
            hint = f"Did you mean {nested[0]!r}?"
        if key.startswith("method.") and any(o.startswith("hydra.searchpath") for o in overrides):
            hint += f" To pass an argument that your config does not list, write +{key}."
        raise InputError(f"Unknown key {key!r}. {hint} `ra {name} --cfg` lists the keys.".replace("  ", " "))


@contextmanager
def clear_errors(name: str, overrides: Sequence[str]) -> Iterator[None]:
    """Turn whatever Hydra and OmegaConf raise into one `InputError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        options = [o for o in error.options or [] if o not in ("saved", "run", _USUAL)]
        hint = " For a timm model, use model=timm model.name=NAME." if group == "model" else ""
        raise InputError(
            f"Unknown {group or 'config'} {option!r}. {suggestion(option, options)}{hint}"
        ) from None
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set. Add {error.full_key}=VALUE.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        with suppress(HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError):
            _refuse_unknown_key(name, overrides)
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        raise InputError(" ".join(str(error).split()) + cause) from None


def _fit_resize(data: Values, typed: Collection[str]) -> None:
    """ImageNet's resizing goes with its crop. With a size of the user's, it would leave a sliver."""
    if "data.size" in typed and "data.resize" not in typed and data.get("resize") == _IMAGENET_RESIZE:
        data["resize"] = None


def _fit_statistics(model: Values, statistics: Values, typed: Collection[str]) -> None:
    """A recipe's statistics replace CIFAR-10's in a preset. Any other network keeps its own."""
    for key, usual in CIFAR_STATISTICS.items():
        if model.get("kind") == "preset" and model.get(key) == list(usual) and f"model.{key}" not in typed:
            model[key] = statistics.get(key, model[key])


def resolved(config: DictConfig, overrides: Sequence[str]) -> Values:
    values = cast(Values, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    typed = set(map(key_of, overrides))
    if isinstance(values.get("data"), dict):
        _fit_resize(values["data"], typed)
    if isinstance(values.get("model"), dict):
        check_model_name(values["model"])
        _fit_statistics(values["model"], (values.get("recipe") or {}).get("statistics") or {}, typed)
    is_unchosen = isinstance(values.get("schedule"), dict) and values["schedule"].pop(_USUAL, False)
    is_foreign = "_target_" in (values.get("optimizer") or {})
    if is_unchosen and is_foreign:  # The user's optimiser keeps its rate, unless they ask for a schedule.
        usual = read_yaml(str(resources.files(MODULE) / "schedule/cosine.yaml"))
        if values["schedule"] == usual:
            values["schedule"] = None
    return values


def import_parts(name: str, overrides: Sequence[str], config_dir: str | None) -> None:
    """Import the modules that one job lists. That needs no model, since they may be what registers it."""
    deciding = [*only(overrides, "imports", "experiment"), "model=spec", *search_path(config_dir)]
    with clear_errors(name, deciding):
        imports = OmegaConf.to_container(OmegaConf.masked_copy(_compose(name, deciding), ["imports"]))
    import_modules(cast(Values, imports).get("imports") or ())
    _offer_models()


def sweeper_config(overrides: Sequence[str], config_dir: str | None) -> DictConfig:
    """What the overrides and their configs make of `hydra.sweeper`."""
    overrides = [*first_job([o for o in overrides if "glob(" not in o]), *search_path(config_dir)]
    with clear_errors("train", overrides):
        return _compose("train", overrides, with_hydra=True).hydra.sweeper


def load_config(name: str, overrides: Sequence[str], config_dir: str | None = None) -> Values:
    """The plain, resolved config of one job of `ra train`, `ra eval` or `ra search`."""
    typed = quote_paths(overrides)
    refuse_sweeps(parse_overrides(typed))
    overrides = [*typed, *search_path(config_dir)]
    with clear_errors(name, overrides):
        try:
            return resolved(_compose(name, overrides), typed)
        except MissingConfigException as error:
            if not str(error.missing_cfg_file).startswith("model/"):
                raise
        import_parts(name, typed, config_dir)
        return resolved(_compose(name, overrides), typed)
