"""The options of a registered block or stem, as a spec holds them."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from ra_blocks.core.arguments import check_mapping
from ra_blocks.core.errors import InputError


def _frozen(name: str, value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(_frozen(name, item) for item in value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    raise InputError(
        f"{name} must be a number, text, true, false, null or a list of those, since a spec is saved as "
        f"JSON. It is {value!r}."
    )


def plain(value: object) -> Any:
    """`value` as JSON would hold it, with lists and dictionaries in place of tuples and `PartArgs`."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


class PartArgs(dict[str, Any]):
    """A dictionary that cannot change and can be hashed, like the rest of a spec."""

    @classmethod
    def parse(cls, field: str, values: object) -> "PartArgs":
        given = check_mapping(field, {} if values is None else values)
        return cls({str(key): _frozen(f"{field}.{key}", given[key]) for key in sorted(given, key=str)})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A spec is frozen. Use spec.replace(block_args={...}) to make another.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
