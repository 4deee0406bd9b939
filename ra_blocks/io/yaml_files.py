"""Plain YAML, read within limits."""

import re
from typing import Any

import yaml

from ra_blocks.errors import InputError
from ra_blocks.io.files import PathLike, read_bytes
from ra_blocks.io.limits import MAX_NESTING, MAX_YAML_BYTES, MAX_YAML_VALUES

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep the last value."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # A mapping is flattened again when another merges it, and then holds what it merged itself.
        if not hasattr(node, "is_flat"):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        node.is_flat = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


class _AsTyped(_Loader):
    """Reads `016` as 16 and `1e-2` as 0.01. In YAML 1.1 the first is octal, and the second is text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0] not in (_INT, _FLOAT)]
        for first, pairs in _SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = r"\d+(_\d+)*"
_AsTyped.add_implicit_resolver(_INT, re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_AsTyped.add_implicit_resolver(
    _FLOAT,
    re.compile(rf"[-+]?(({_DIGITS}\.?\d*|\.\d+)([eE][-+]?\d+)?|\.inf|\.nan)$"),
    list("-+.0123456789"),
)
_AsTyped.add_constructor(_INT, lambda loader, node: int(loader.construct_scalar(node)))


def parse_value(text: str) -> Any:
    """One value, as typed after `key=`."""
    return yaml.load(text, _AsTyped)


def octal_number(data: bytes) -> str | None:
    """The first number that a reader of YAML 1.1 would take for another, because of its leading zero."""
    plain = (e.value for e in yaml.parse(data, _Loader) if isinstance(e, yaml.ScalarEvent) and not e.style)
    return next((text for text in plain if re.fullmatch(r"[-+]?0+[1-7][0-7]+", text)), None)


def _check_yaml_size(data: bytes, path: PathLike) -> None:
    """Count from the parser's events, before nesting can overflow the stack or aliases fill the memory."""
    values, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = MAX_YAML_VALUES  # Until it ends: a value within itself has no end.
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING or values > MAX_YAML_VALUES:
            raise InputError(
                f"{path} is over the limit of {MAX_NESTING} levels or {MAX_YAML_VALUES:,} values."
            )


def read_yaml(path: PathLike, *, is_typed: bool = True) -> dict[str, Any]:
    """Plain YAML: nothing in it is interpolated or imported.

    Args:
        is_typed: Whether a person wrote it, who means `1e5` as a number. In a file that PyYAML wrote, an
            unquoted `1e5` is text.
    """
    data = read_bytes(path, MAX_YAML_BYTES)
    try:
        _check_yaml_size(data, path)
        content = yaml.load(data, _AsTyped if is_typed else _Loader) or {}
    except InputError:
        raise
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, AttributeError, KeyError, ValueError) as error:  # Misused tags, impossible dates.
        hint = " Indent with spaces, not tabs." if b"\n\t" in data else ""
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.{hint}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines, not a {type(content).__name__}.")
    return content
