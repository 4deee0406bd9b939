"""Text, JSON and CSV files. What users wrote stays text in each of them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ra_blocks.errors import InputError
from ra_blocks.io.files import PathLike, atomic_write, read_bytes
from ra_blocks.io.limits import MAX_NESTING


def decode_text(data: bytes, path: PathLike) -> str:
    """Text in UTF-8, in UTF-16 with its byte-order mark, or in Windows-1252.

    Beautiful Soup's decoder takes the first encoding that is valid. Libraries that guess by letter
    frequencies misread short lists of file names, even in valid UTF-8.
    """
    from bs4 import UnicodeDammit

    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text


def read_text(path: PathLike) -> str:
    return decode_text(read_bytes(path), path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return content


def parse_json(data: str | bytes) -> Any:
    return json.loads(data, object_pairs_hook=_without_repeats)


def read_json(path: PathLike) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        content = parse_json(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        level = [v for c in level for v in (c.values() if type(c) is dict else c) if type(v) in (dict, list)]
    if level:
        raise InputError(f"{path} is nested over the limit of {MAX_NESTING} levels.")
    return content


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: PathLike, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: PathLike, rows: Iterable[Iterable[object]]) -> None:
    """Numbers stay numbers. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(map(cell, row) for row in rows)
    write_text(path, table.getvalue())


def printable(text: object) -> str:
    """`text` on one line, with a space for each control character."""
    return "".join(char if char.isprintable() else " " for char in str(text))


def escape_markdown(text: object) -> str:
    """`text` in a form that neither Markdown nor HTML acts on, in a paragraph or a table's cell."""
    escaped = re.sub(r"([\\`*_\[\]|])", r"\\\1", printable(text))
    return re.sub(r"[&<>$~]", lambda match: f"&#{ord(match[0])};", escaped)
