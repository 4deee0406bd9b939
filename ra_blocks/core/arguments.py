"""Checks on what users type: each error names the argument, its value and what is allowed."""

import difflib
import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from ra_blocks.core.errors import InputError
from ra_blocks.core.limits import MAX_IMAGE_SIDE

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the right one."""
    known = list(known)
    close = difflib.get_close_matches(str(name).lower(), [k.lower() for k in known], n=1)
    hint = f"Did you mean {next(k for k in known if k.lower() == close[0])!r}? " if close else ""
    return f"{hint}Choose from: {', '.join(known)}." if len(known) <= 30 else hint.strip()


def some_of(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def check_choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"Unknown {name} {value!r}. {suggestion(value, known)}")
    return value


def _own_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """The parameters of a function, or of a class's `__init__` even where a base class has a `__new__`."""
    constructor = inspect.getattr_static(function, "__init__") if isinstance(function, type) else None
    if inspect.isfunction(constructor):
        return list(inspect.signature(constructor).parameters.values())[1:]
    return list(inspect.signature(function).parameters.values())


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """The parameters of `function`, and those of the base classes that it hands its `**options` on to."""
    found = _own_parameters(function)
    for base in getattr(function, "__mro__", ())[1:-1]:
        if not found or found[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            break
        if "__init__" in vars(base):
            # The subclass may supply what its base requires, so none of these is required of the user.
            inherited = _own_parameters(base)
            found[-1:] = [
                p if p.kind in _VARIADIC else p.replace(default=None)
                for p in inherited
                if p.name not in {own.name for own in found[:-1]}
            ]
    return found


def keywords_of(function: Callable[..., object]) -> list[str]:
    return [parameter.name for parameter in _parameters(function) if parameter.kind not in _VARIADIC]


def check_options(
    owner: str,
    function: Callable[..., object],
    options: Collection[str],
    supplied: Collection[str] = (),
    *,
    are_keys: bool = False,
) -> None:
    """Refuse keywords that `function` does not take, and name those that it lacks.

    Args:
        owner: What the user knows `function` as, such as `method`.
        supplied: The arguments that we pass ourselves, which the user can neither set nor forget.
        are_keys: The options were typed as config keys under `owner`.
    """
    parameters = _parameters(function)
    named = {p.name: p for p in parameters if p.kind not in _VARIADIC and p.name not in supplied}
    takes_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters)
    for option in options:
        if option in supplied or (option not in named and not takes_any):
            hint = suggestion(option, named) if named else "It takes none."
            fault = f"Unknown key '{owner}.{option}'" if are_keys else f"{owner} has no option {option!r}"
            raise InputError(f"{fault}. {hint}".strip())
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in options]:
        raise InputError(f"{owner} needs {', '.join(map(repr, missing))}.")


def check_int(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limit = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number {limit}, not {value!r}.")
    return int(value)


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (abs(value) <= sys.float_info.max and low <= float(value) <= high)  # type: ignore[operator]
    ):
        limit = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a number {limit}, not {value!r}.")
    return float(value)


def parse_count(name: str, value: object) -> float:
    """A positive number, which may be typed as `26M` or `4.1G`."""
    if isinstance(value, str):
        scale = {"K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}.get(value[-1:].upper())
        try:
            value = float(value[:-1]) * scale if scale else float(value)
        except ValueError:
            raise InputError(f"{name} must be a number, such as 4, 26M or 4.1e9, not {value!r}.") from None
    number = check_number(name, value, 1, 1e18)
    return int(number) if number.is_integer() else number


def check_bool(name: str, value: object) -> bool:
    """Takes 0 and 1 too. Text is refused, since `"no"` would count as true."""
    if not isinstance(value, Integral) or value not in (0, 1):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def check_list(name: str, values: object) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise InputError(f"{name} must be a list, not {values!r}.")
    return tuple(values)


def check_mapping(name: str, values: object) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise InputError(f"{name} must hold keys with values, not {values!r}.")
    return dict(values)


def check_size(name: str, value: object) -> tuple[int, int]:
    """An image size given as one side or as (height, width)."""
    sides = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2:
        raise InputError(f"{name} must be one number or [height, width], not {value!r}.")
    return check_int(name, sides[0], high=MAX_IMAGE_SIDE), check_int(name, sides[1], high=MAX_IMAGE_SIDE)
