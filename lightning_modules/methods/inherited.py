"""Shows in `help()` the keywords that a method hands on to its base classes."""

import inspect
import re
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_ARGS = re.compile(r"^Args:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+):.*(?:\n        .*)*", re.MULTILINE)


def _documented(cls: type) -> dict[str, str]:
    """The entry of each argument in the class's own docstring."""
    section = _ARGS.search(inspect.cleandoc(cls.__doc__ or ""))
    return {entry[1]: entry[0] for entry in _ENTRY.finditer(section[1])} if section else {}


def shows_inherited(cls: Class) -> Class:
    """Spell `**options` out in the signature and docstring of `cls`, from those of its base classes."""
    parameters: dict[str, inspect.Parameter] = {}
    entries: dict[str, str] = {}
    for base in cls.__mro__:
        entries = _documented(base) | entries
        if "__init__" in vars(base):
            own = dict(inspect.signature(vars(base)["__init__"]).parameters)
            hands_on = own.pop("options", None)
            parameters |= {name: parameter for name, parameter in own.items() if name not in parameters}
            if not hands_on:
                break
    if "__init__" in vars(cls):
        vars(cls)["__init__"].__signature__ = inspect.Signature(list(parameters.values()))
    described = "".join(f"{entries[name]}\n" for name in parameters if name in entries)
    cls.__doc__ = _ARGS.sub(lambda _: f"Args:\n{described}", inspect.cleandoc(cls.__doc__ or ""))
    return cls
