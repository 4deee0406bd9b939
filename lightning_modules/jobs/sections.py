"""From a section of a composed config to an object: checked by pydantic, or built from its `_target_`."""

import functools
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import hydra.utils
from hydra.errors import InstantiationException
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ra_blocks.core.arguments import (
    check_bool,
    check_list,
    check_mapping,
    check_options,
    keywords_of,
    suggestion,
)
from ra_blocks.core.errors import InputError

T = TypeVar("T")

Values = dict[str, Any]
"""A composed config, or a section of one, as plain data."""
Text = Annotated[str, BeforeValidator(str)]
"""A name or path. Hydra reads one such as 2026 as a number."""
Positive = Annotated[int, Field(strict=True, ge=1)]

_KINDS = {
    "bool": "must be true or false",
    "int": "must be a whole number",
    "dict": "must hold keys with values",
    "model": "must hold keys with values",
}
"""Our words for pydantic's errors, by the first word of their type."""


class Section(BaseModel):
    """Checked keys of a config. It holds plain data only, so that it can be sent to other processes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, values: object, key: str = "") -> Self:
        """The first fault among the `values`, which the config has under `key`, is an `InputError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
        if raised := fault.get("ctx", {}).get("error"):  # By a check of ours, or by the user's own code.
            raise raised
        name, value = ".".join(filter(None, [key, *map(str, fault["loc"])])), fault["input"]
        if fault["type"] == "missing":
            raise InputError(f"{name} must be set.")
        if fault["type"] == "literal_error":
            choices = re.findall(r"'(.*?)'", fault["ctx"]["expected"])
            raise InputError(f"Unknown {name} {value!r}. {suggestion(value, choices)}")
        if fault["type"] == "extra_forbidden":
            owner: Any = cls
            for field in fault["loc"][:-1]:
                owner = owner.model_fields[field].annotation
            raise InputError(f"Unknown key {name!r}. {suggestion(fault['loc'][-1], owner.model_fields)}")
        wanted = _KINDS.get(fault["type"].partition("_")[0]) or fault["msg"].replace("Input should", "must")
        raise InputError(f"{name} {wanted}, not {value!r}.")


def _allow_imports_from_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def module_names(names: str | Sequence[str]) -> list[str]:
    return list(
        map(str, names.strip("[]").split(",") if isinstance(names, str) else check_list("imports", names))
    )


def import_modules(names: str | Sequence[str]) -> None:
    """Import the user's modules, which register their parts. What fails inside one keeps its traceback."""
    for name in module_names(names):
        if not all(name.split(".")):
            raise InputError(f"Cannot import {name!r}. Name a module, as in my_parts or my_package.parts.")
        _allow_imports_from_working_folder()
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise InputError(f"Cannot import {name!r}: {error}.") from None


def call(function: Callable[..., T], key: str, options: object, /, *args: object, **supplied: object) -> T:
    """Call `function` with the `options` that the config has under `key`, and with our own arguments."""
    options = check_mapping(key, options)
    try:
        return function(*args, **supplied, **options)
    except TypeError:
        # Asked only now, since a function may take more through `**options` than any signature shows.
        named = function.func if isinstance(function, functools.partial) else function
        ours = [*keywords_of(named)[: len(args)], *supplied]
        check_options(key, named, options, ours, are_keys=True)
        raise


def escaped(value: Any) -> Any:
    """Plain data in which OmegaConf will interpolate nothing."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _factory(key: str, section: object) -> functools.partial[Any]:
    """The section's `_target_`, bound to the keys beside it, of which any with a `_target_` is built.

    Hydra wraps whatever goes wrong in an error of its own. An error in the user's code is raised as it was.
    """
    section = check_mapping(key, section)
    if "_target_" not in section:
        raise InputError(f"The {key} config names no _target_.")
    _allow_imports_from_working_folder()
    try:
        return hydra.utils.instantiate(escaped(section), _partial_=True, _convert_="all")
    except InstantiationException as wrapped:
        cause: BaseException = wrapped
        while isinstance(cause, InstantiationException | ImportError) and cause.__cause__:
            cause = cause.__cause__
        inner = re.search(r"full_key: (.*)", str(wrapped))
        key, problem = f"{key}.{inner[1]}" if inner else key, str(wrapped).partition("\n")[0]
    frames = traceback.walk_tb(cause.__traceback__)
    packages = {frame.f_globals["__name__"].partition(".")[0] for frame, _ in frames}
    if isinstance(cause, SyntaxError) or packages - {"hydra", "importlib", __name__.partition(".")[0]}:
        raise cause
    if problem.startswith("Error locating"):
        raise InputError(f"Cannot import {key}._target_: {' '.join(str(cause).split())}.")
    raise InputError(f"Cannot build {key}: {' '.join(str(cause).split())}")


def locate(key: str, section: object) -> Any:
    """The class or function that the section's `_target_` names."""
    return _factory(key, {k: v for k, v in check_mapping(key, section).items() if k == "_target_"}).func


def names_subclass(key: str, section: object, base: type) -> bool:
    return isinstance(found := locate(key, section), type) and issubclass(found, base)


def instantiate(key: str, section: object, /, *args: object, **supplied: object) -> Any:
    """Build what the config has under `key`, with our own arguments beside those of the config.

    With `_partial_`, the arguments that it lacks are left open, and only the others are checked.
    """
    made = _factory(key, section)
    if check_bool(f"{key}._partial_", check_mapping(key, section).get("_partial_", False)):
        check_options(key, made.func, [*made.keywords, *keywords_of(made.func)], are_keys=True)
        return made
    return call(made, key, made.keywords, *args, **supplied)


def named_targets(key: str, section: object) -> dict[str, Values]:
    """Each `_target_` of a list, of a mapping of names, or one alone, under its key. A null is left out."""
    if isinstance(section, Mapping) and "_target_" in section:
        return {key: dict(section)}
    entries = dict(enumerate(section)) if isinstance(section, list) else check_mapping(key, section or {})
    return {f"{key}.{n}": check_mapping(f"{key}.{n}", own) for n, own in entries.items() if own is not None}
