"""Plain YAML, read within limits."""

from typing import Any

import yaml

from ra_blocks.errors import InputError
from ra_blocks.io.files import PathLike, read_bytes
from ra_blocks.io.limits import MAX_NESTING, MAX_YAML_BYTES, MAX_YAML_VALUES

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _check_yaml_size(data: bytes, path: PathLike) -> None:
    """Count from the parser's events, before nesting can overflow the stack or aliases fill the memory."""
    values, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(data, _YAML_LOADER):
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


def read_yaml(path: PathLike) -> dict[str, Any]:
    """Plain YAML: nothing in it is interpolated or imported."""
    data = read_bytes(path, MAX_YAML_BYTES)
    try:
        _check_yaml_size(data, path)
        content = yaml.load(data, _YAML_LOADER) or {}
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
