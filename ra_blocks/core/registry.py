"""The names under which users add parts of their own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from ra_blocks.core.errors import InputError

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., Any])

_CACHES: list[Any] = []


def cached_until_registration(size: int) -> Callable[[Function], Function]:
    """`functools.lru_cache` for a function whose answer depends on what a registered name stands for."""

    def decorate(function: Function) -> Function:
        _CACHES.append(functools.lru_cache(maxsize=size)(function))
        return _CACHES[-1]

    return decorate


def check_factory(name: str, factory: object) -> None:
    """Refuse anything but a class or function. A built module is callable too, but makes no new one."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"{name} must be a class or function that makes a new module, not a {type(factory).__name__} "
            "object. Pass the class itself, as in nn.Mish rather than nn.Mish()."
        )


class Registry(dict[str, Entry]):
    """Parts by name. A user's name can be registered again, as a notebook cell does, but ours cannot."""

    def __init__(self, kind: str, built_in: Mapping[str, Entry]) -> None:
        super().__init__(built_in)
        self.kind, self.built_in = kind, tuple(built_in)

    def add(self, name: str, entry: Entry) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"The name of the {self.kind} must be text, not {name!r}.")
        if name in self.built_in:
            raise InputError(f"The {self.kind} {name!r} exists already, as one of ours. Choose another name.")
        self[name] = entry
        for cache in _CACHES:
            cache.cache_clear()
