"""The code that a config names: modules to import, and `_target_`s to call."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar

from ra_blocks.core.arguments import check_bool, check_list, check_mapping, check_options, keywords_of
from ra_blocks.core.errors import InputError

T = TypeVar("T")


def _import(name: str, typed: str) -> ModuleType:
    """Only the absence of `name` itself is bad input. What fails inside it keeps its traceback."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if not all(name.split(".")):
        raise InputError(f"Cannot import {typed}. Name a module, as in my_parts or my_package.parts.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"Cannot import {typed}: {error}.") from None


def import_modules(names: str | Sequence[str]) -> None:
    """Import the user's modules, which register their own parts. They may lie in the working folder."""
    for name in names.strip("[]").split(",") if isinstance(names, str) else check_list("imports", names):
        _import(str(name), repr(name))


def call(function: Callable[..., T], key: str, options: object, /, *args: object, **supplied: object) -> T:
    """Call `function` with the `options` that the config has under `key`, and with our own arguments."""
    options = check_mapping(key, options)
    try:
        return function(*args, **supplied, **options)
    except TypeError:
        # Asked only now, since a function may take more through `**options` than any signature shows.
        ours = [*list(inspect.signature(function).parameters)[: len(args)], *supplied]
        check_options(key, function, options, ours, are_keys=True)
        raise


@dataclass(frozen=True)
class Target:
    """A class or function by its dotted `name`, with the `options` beside it under the config's `key`."""

    key: str
    name: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, key: str, values: object) -> Self:
        options = check_mapping(key, values)
        if "_target_" not in options:
            raise InputError(f"The {key} config names no _target_.")
        return cls(key, str(options.pop("_target_")), options)

    def locate(self) -> Callable[..., Any]:
        typed, (path, *parts) = f"{self.key}._target_={self.name}", self.name.split(".")
        found: Any = _import(path, typed)
        for part in parts:
            if not (hasattr(found, part) or hasattr(found, "__path__")):
                raise InputError(f"Cannot import {typed}: {path} has no {part!r}.")
            path = f"{path}.{part}"
            found = getattr(found, part) if hasattr(found, part) else _import(path, typed)
        if not callable(found):
            raise InputError(f"{typed} is neither a class nor a function.")
        return found

    def build(self, *args: object, **supplied: object) -> Any:
        return call(self.locate(), self.key, self.options, *args, **supplied)

    def build_nested(self, *, partial: bool = False) -> Any:
        """As Hydra's `instantiate`, with nested `_target_`s and with `_partial_`."""
        function, options = self.locate(), dict(self.options)
        partial = check_bool(f"{self.key}._partial_", options.pop("_partial_", False)) or partial
        built = {name: _built(f"{self.key}.{name}", value) for name, value in options.items()}
        if not partial:
            return call(function, self.key, built)
        left_open = [name for name in keywords_of(function) if name not in built]
        check_options(self.key, function, [*built, *left_open], are_keys=True)
        return functools.partial(function, **built)

    def is_subclass_of(self, base: type) -> bool:
        return isinstance(found := self.locate(), type) and issubclass(found, base)

    def with_defaults(self, **defaults: object) -> Self:
        """With those of `defaults` that it takes and that the config does not set."""
        taken = {name: value for name, value in defaults.items() if name in keywords_of(self.locate())}
        return dataclasses.replace(self, options=taken | dict(self.options))


def parse_targets(key: str, section: object) -> list[Target]:
    """From a list, from names with a target each, or from one alone. A null leaves its entry out."""
    if isinstance(section, Mapping) and "_target_" in section:
        return [Target.parse(key, section)]
    entries = dict(enumerate(section)) if isinstance(section, list) else check_mapping(key, section or {})
    return [Target.parse(f"{key}.{name}", entry) for name, entry in entries.items() if entry is not None]


def _built(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_built(f"{key}.{index}", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping) and "_target_" in value:
        return Target.parse(key, value).build_nested()
    return value
