"""Checking what a file holds against a type, so that the code that uses it can trust it."""

import functools
from typing import TYPE_CHECKING, Annotated, TypeVar, cast

from annotated_types import Interval

from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.text import printable

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")

# JSON has numbers of any size, NaN among them. These bounds keep tensors, sums and axes from overflowing.
Count = Annotated[int, Interval(ge=0, le=10**18)]
Finite = Annotated[float, Interval(ge=-1e100, le=1e100)]
Accuracy = Annotated[float, Interval(ge=0, le=1)]


def damaged(path: PathLike, reason: str) -> InputError:
    """The error for a file of ours that holds something other than what we write."""
    return InputError(
        f"{path} is damaged: {printable(reason)}. Restore it from a copy, or run again in another folder."
    )


@functools.cache
def _adapter(kind: type) -> "TypeAdapter[object]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def first_mismatch(kind: type, value: object, key: str = "") -> str | None:
    """In words, the first place where `value` does not have the type `kind`. `key` is as for `checked`."""
    from pydantic import ValidationError

    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (key, *first["loc"]) if key else first["loc"]))
        if first["type"] == "missing":
            return f"it lacks {place}"
        return f"{place} is {first['input']!r:.60} ({first['msg']})"
    return None


def has_type(kind: type, value: object) -> bool:
    return first_mismatch(kind, value) is None


def checked(kind: type[T], value: object, path: PathLike, key: str = "") -> T:
    """Return `value` unchanged if it has the type `kind`. Keys that a TypedDict does not list are allowed.

    Args:
        path: The file that `value` was read from.
        key: Where in that file `value` is, unless it is the whole content.
    """
    if reason := first_mismatch(kind, value, key):
        raise damaged(path, reason)
    return cast(T, value)
