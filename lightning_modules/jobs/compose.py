"""From overrides to plain values, by Hydra's `compose`, with errors that say what to type instead."""

import difflib
import functools
import re
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any, Self, cast

import hydra
import yaml
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.default_element import DefaultsTreeNode
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lightning_modules.jobs.networks import (
    check_model_name,
    listed_variants,
    model_choices,
    parse_model,
    retrofits_only,
    variants,
    with_spec,
)
from lightning_modules.jobs.overrides import (
    Command,
    combinations,
    first_job,
    folder_name,
    for_hydra,
    key_of,
    only,
    parse_overrides,
    quoted,
    refuse_sweeps,
)
from lightning_modules.jobs.sections import Values, import_modules
from ra_blocks.core.arguments import check_choice, suggestion
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.core.files import read_bytes
from ra_blocks.core.limits import MAX_YAML_BYTES
from ra_blocks.core.text import octal_number, read_yaml
from ra_blocks.models.presets import PRESETS, REGISTERED
from ra_blocks.records.configs import flatten, is_under

CONF = "lightning_modules.conf"
GROUPS = (
    "data",
    "model",
    "method",
    "optimizer",
    "schedule",
    "trainer",
    "logger",
    "callbacks",
    "experiment",
    "ablation",
)
SCALES = ("paper", "laptop")
ABSENT = object()
"""Among the changes to a config, it takes a key out."""
_IMAGENET_RESIZE = 256
_USUAL = "_usual_"
"""The choice of schedule where none was made, and the key that marks it."""
_HYDRAS_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError)

OmegaConf.register_new_resolver(
    "unless_set", lambda value, *rivals: None if any(rivals) else value, replace=True
)


def load_config(
    name: str, overrides: Sequence[str], config_dir: str | None = None, changes: Values | None = None
) -> Values:
    """The plain, resolved config of one job of `ra train`, `ra eval` or `ra search`.

    Args:
        changes: Values for dotted keys, which are set before anything is interpolated.
    """
    refuse_sweeps(typed := for_hydra(overrides))
    overrides = [*typed, *search_path(config_dir)]
    with clear_errors(name, overrides):
        try:
            composed = _compose(name, overrides)
        except MissingConfigException as error:
            if not str(error.missing_cfg_file).startswith("model/"):
                raise
            import_parts(name, typed, config_dir)  # One of them may register that model.
            composed = _compose(name, overrides)
        OmegaConf.set_struct(composed, False)
        for key, value in (changes or {}).items():
            _change(composed, key, value)
        return resolved(composed, typed)


def _change(config: DictConfig, key: str, value: object) -> None:
    parent, _, name = key.rpartition(".")
    if not isinstance(section := OmegaConf.select(config, parent), DictConfig):
        return
    if value is not ABSENT:
        section[name] = value
    elif name in section.keys():  # noqa: SIM118  Without `keys`, OmegaConf would interpolate.
        del section[name]


def defaults_list(overrides: Sequence[str], config_dir: str | None) -> Any:
    """Hydra's list of the files that a training job's config is made of."""
    overrides = [*for_hydra(overrides), *search_path(config_dir)]
    with clear_errors("train", overrides):
        choices = _built_in_choices(overrides)
        return _listed.__wrapped__(tuple(overrides)) if choices is None else _listed(choices)


def _compose(name: str, overrides: Sequence[str], *, with_hydra: bool = False) -> DictConfig:
    with _hydra():
        return hydra.compose(name, list(overrides), return_hydra_config=with_hydra)


def _built_in_choices(overrides: Sequence[str]) -> tuple[str, ...] | None:
    """The overrides that choose from groups, unless files or specs of the user's may have a part."""
    named = {override.partition("=")[2] for override in only(overrides, "model")}
    if named & REGISTERED.keys() or any(re.match(r"hydra|cluster|.*[/@]", key_of(o)) for o in overrides):
        return None
    return tuple(o for o in overrides if key_of(o) in GROUPS and key_of(o) != "callbacks" and "={" not in o)


@functools.lru_cache(64)
def _listed(overrides: tuple[str, ...]) -> Any:
    with _hydra():
        return (
            GlobalHydra.instance()
            .config_loader()
            .compute_defaults_list("train", list(overrides), RunMode.RUN)
        )


@contextmanager
def _hydra() -> Iterator[None]:
    _offer_models()
    with apart_from_callers_hydra(), hydra.initialize_config_module(CONF, version_base="1.3"):
        yield


def resolved(config: DictConfig, overrides: Sequence[str]) -> Values:
    """`config` as plain data, with the two defaults that depend on whether the user made a choice."""
    values = cast(Values, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    data, model, schedule = (values.get(group) for group in ("data", "model", "schedule"))
    if isinstance(model, dict):
        typed = set(map(key_of, overrides))
        check_model_name(model, is_chosen_last="model" in typed and "model.name" not in typed)
    # ImageNet's resizing goes with its crop. With a size of the user's, it would leave a sliver.
    is_size_alone = {"data.size", "data.resize"} & set(map(key_of, overrides)) == {"data.size"}
    if is_size_alone and isinstance(data, dict) and data.get("resize") == _IMAGENET_RESIZE:
        data["resize"] = None
    # The user's own optimiser keeps its rate, unless they ask for a schedule.
    if isinstance(schedule, dict) and schedule.pop(_USUAL, False):
        is_unchanged = schedule == read_yaml(str(resources.files(CONF) / "schedule/cosine.yaml"))
        if is_unchanged and "_target_" in (values.get("optimizer") or {}):
            values["schedule"] = None
    return values


class _Uncopied(ConfigNode):
    """Hydra copies its whole store for every composition, which for all presets would be most of its time.

    It copies a node again when it loads it, so the stored one never changes.
    """

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _offer_models() -> None:
    """Make each preset and registered spec a choice of `model=`, so that no YAML file repeats one."""
    offered = ConfigStore.instance().repo.setdefault("model", {})
    for name, fields in model_choices().items():
        if (file := f"{name}.yaml") not in offered or name in REGISTERED:
            offered[file] = _Uncopied(file, OmegaConf.create(fields), "model", None, None)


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


def compose_run(command: Command) -> Values:
    """The config of a single run. Without `output_dir`, its folder is named for its overrides."""
    if launcher := next(
        (o for o in command.overrides if o.startswith(("cluster=", "hydra/launcher="))), None
    ):
        raise InputError(f"{launcher} launches the jobs of a multirun. Add -m.")
    overrides = expand_ablation(command.overrides, command.config_dir, multirun=False)
    values = load_config("train", overrides, command.config_dir)
    folder = Path(str(values["output_dir"] or f"runs/{folder_name(command.overrides)}")).expanduser()
    return values | {"output_dir": str(folder)}


def first_command(command: Command) -> Command:
    """That of the job which `--cfg` shows."""
    overrides = expand_ablation(command.overrides, command.config_dir, multirun=True)
    is_sweep = command.multirun or overrides != list(command.overrides)
    return Command("train", first_job(overrides) if is_sweep else overrides, command.config_dir)


def expand_ablation(overrides: Sequence[str], config_dir: str | None, *, multirun: bool) -> list[str]:
    """The ablation's overrides at the chosen scale, then the user's.

    Choosing a key or a group drops what the ablation says about it, so `model=mine` is not reshaped.
    Choosing an experiment does the same for `data` and `trainer`.
    """
    typed = {key_of(override): override for override in overrides}
    if "ablation" not in typed or typed["ablation"] == "ablation=null":
        if "scale" in typed:
            raise InputError("scale= sizes a named sweep. Add ablation=NAME.")
        return list(overrides)
    named = [typed[key] for key in ("ablation", "scale") if key in typed]
    if several := [override for override in named if "," in override]:
        raise InputError(f"{several[0]} names several sweeps. Run them one at a time.")
    chosen = load_config("train", named, config_dir)
    scale = check_choice("scale", chosen["scale"] or "paper", SCALES)
    taken = {*typed, *(("data", "trainer") if "experiment" in typed else ())} - {"ablation"}
    supplied = [o for o in map(str, chosen["ablation"].get(scale) or ()) if not is_under(key_of(o), taken)]
    if "variant" in typed and not multirun:  # One row, run by itself, takes the sweep's first seed.
        supplied = [first_job([o])[0] if key_of(o) == "seed" else o for o in supplied]
    merged = [*supplied, *overrides]
    if "variant" not in typed and chosen["ablation"].get("variants"):
        first = load_config("train", first_job(merged), config_dir)
        import_modules(first["imports"])
        names: Iterable[str] = listed_variants(first["ablation"]) or ()
        if not retrofits_only(first["ablation"]):
            names = variants(first["ablation"], with_spec(parse_model(first["model"])).spec())
        merged.append(f"variant={','.join(names)}")
    if not multirun and len(jobs := combinations(merged)) > 1:
        raise InputError(f"{typed['ablation']} is a sweep of {len(jobs)} jobs. Add -m.")
    return merged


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
        if group == "model" and "." in option:
            raise InputError(f"{option} names weights. Write model=timm model.name={option}.") from None
        raise InputError(
            f"Unknown {group or 'config'} {option!r}. {suggestion(option, options)}{hint}"
        ) from None
    except RecursionError as error:
        trees = (frame.f_locals.get("root") for frame, _ in traceback.walk_tb(error.__traceback__))
        visits = Counter(tree.node.get_config_path() for tree in trees if isinstance(tree, DefaultsTreeNode))
        if not (
            files := [f"{path.removesuffix('.yaml')}.yaml" for path, count in visits.items() if count > 9]
        ):
            raise
        through = f", through {' and '.join(files[1:])}" if files[1:] else ""
        raise InputError(
            f"{files[0]} includes itself{through}. Take it out of that `defaults` list."
        ) from None
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set. Add {error.full_key}=VALUE.") from None
    except _HYDRAS_ERRORS as error:
        with suppress(*_HYDRAS_ERRORS):
            _refuse_unknown_key(name, overrides)
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        raise InputError(" ".join(str(error).split()) + cause) from None


def search_path(config_dir: str | None) -> list[str]:
    """The override that adds the user's own folder of config groups, once its files are checked."""
    if config_dir is None:
        return []
    if not Path(config_dir).is_dir():
        raise MissingFileError(f"The config folder {config_dir} does not exist.")
    for group in GROUPS:
        for path in Path(config_dir, group).glob("*.y*ml"):
            _check_own_config(path, path.stat().st_mtime_ns)
    return [f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).resolve()}')}]"]


@functools.cache
def _check_own_config(path: Path, _modified: int) -> None:
    """Hydra would misread these in silence, or not find them."""
    if path.name.startswith("."):
        return
    data = read_bytes(path, MAX_YAML_BYTES)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which Hydra needs. Save it as plain UTF-8.") from None
    content, has_header = read_yaml(path), bool(re.search(r"#\s*@package", text))
    built_in = resources.files(CONF) / path.parent.name / path.name
    is_preset = path.parent.name == "model" and path.stem in (*PRESETS, "spec", "saved", "nares", "sized")
    if is_preset or (built_in.is_file() and built_in.read_bytes() != data):
        raise InputError(
            f"{path} has the name of a built-in config, which Hydra would take instead. Rename it."
        )
    if number := octal_number(data):
        raise InputError(f"Hydra would read {number} in {path} as {int(number, 8)}. Write {int(number)}.")
    if path.suffix != ".yaml":
        raise InputError(f"Hydra finds only .yaml files. Rename {path}.")
    if has_header and not re.match(r"\s*#\s*@", text):
        raise InputError(
            f"Hydra would ignore the `# @package` line of {path}. Make it the first line, "
            "and save the file as plain UTF-8, without a byte-order mark."
        )
    if path.parent.name == "experiment" and content and not has_header:
        raise InputError(
            f"{path} needs `# @package _global_` as its first line, or its keys would set nothing."
        )
