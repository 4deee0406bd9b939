"""Text, JSON, YAML, CSV and HTML, read within limits. What users wrote stays text in each of them."""

import csv
import html
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import yaml

from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, atomic_write, read_bytes
from ra_blocks.core.limits import MAX_NESTING, MAX_TEXT_BYTES, MAX_YAML_BYTES, MAX_YAML_VALUES


def decode_text(data: bytes, path: PathLike) -> str:
    """Text as editors and spreadsheets save it: in UTF-8 or UTF-16 with a BOM, plain UTF-8 or Windows-1252.

    Beautiful Soup's decoder takes the first encoding that is valid. Libraries that guess by letter
    frequencies misread short lists of file names, even in valid UTF-8.
    """
    from bs4 import UnicodeDammit

    # For no bytes at all, it would log that some could not be decoded.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup if data else ""
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")
    return text


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return content


def parse_json(data: str | bytes) -> Any:
    return json.loads(data, object_pairs_hook=_without_repeats)


def read_json(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = parse_json(text)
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


def csv_lines(text: str, separator: str, path: PathLike) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from None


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


def _check_yaml_size(text: str, path: PathLike) -> None:
    """Count from the parser's events, before nesting can overflow the stack or aliases fill the memory."""
    values, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(text, _Loader):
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
    text = read_text(path, MAX_YAML_BYTES)
    try:
        _check_yaml_size(text, path)
        content = yaml.load(text, _AsTyped if is_typed else _Loader) or {}
    except InputError:
        raise
    except (yaml.YAMLError, AttributeError, KeyError, ValueError) as error:  # Misused tags, impossible dates.
        hint = " Indent with spaces, not tabs." if "\n\t" in text else ""
        problem = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise InputError(f"{path} is not valid YAML: {problem}.{hint}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines, not a {type(content).__name__}.")
    return content


def _element(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{html.escape(printable(text))}</{tag}>'


def html_paragraph(text: str, *, bold: bool = False) -> str:
    return _element("p", text, f"font-weight: {'bold' if bold else 'normal'}")


def html_warning(text: str) -> str:
    return _element("p", f"Warning: {text}", "border-left: 3px solid #d55e00; padding-left: 0.6em")


def html_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    is_numeric: Sequence[bool],
    caption: str = "",
    is_bold: Callable[[str], bool] = lambda _: False,
) -> str:
    """A table whose numeric columns are aligned to the right."""
    styles = ["text-align: right; white-space: nowrap" if n else "text-align: left" for n in is_numeric]

    def line(tag: str, cells: Sequence[str]) -> str:
        elements = (
            _element(tag, cell, style + "; font-weight: bold" * is_bold(cell))
            for cell, style in zip(cells, styles, strict=True)
        )
        return f"<tr>{''.join(elements)}</tr>"

    below = _element("caption", caption, "caption-side: bottom; text-align: left") if caption else ""
    body = "".join(line("td", row) for row in rows)
    return f"<table>{below}<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def html_output(pieces: Iterable[str]) -> str:
    """The pieces as one output. Its classes stop MathJax from typesetting a name that has dollar signs."""
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *pieces, "</div>"])
