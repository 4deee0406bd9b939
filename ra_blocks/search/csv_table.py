"""Tables from a CSV file with columns of choices and of scores, such as the one in the package."""

import dataclasses
import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ra_blocks.core.arguments import check_choice, check_list
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import csv_lines, read_text
from ra_blocks.models.presets import get_spec
from ra_blocks.search.spaces import Space, Vector, edge_space, in_order
from ra_blocks.search.table import Table, has_word, is_accuracy, mean_of

SPRINT_FILE = Path(__file__).with_name("sprint.csv")
SPRINT_BASE = get_spec("wrn10_1").replace(first_stride=2)
"""The network whose MACs each design in that file fills."""

_MISSING = {"na", "n/a", "nan", "none", "null", "-"}
_UNUSED = {
    "",
    "id",
    "index",
    "arch_id",
    "trial",
    "unnamed: 0",
    "note",
    "notes",
    "remarks",
    "comment",
    "comments",
}
_SUMMARIES = {"total", "sum", "mean", "average"}
_MOST_CHOICES = 32

Cell = int | float | str | None


def _cell(text: str, has_decimal_commas: bool = False) -> Cell:
    """Anything but a plain number stays text."""
    thousands, point = (". ", ",") if has_decimal_commas else (",", ".")
    number = re.sub(rf"(?<=\d)[{thousands}](?=\d{{3}}(\D|$))", "", text).replace(point, ".")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})? ?%?", number):
        return text or None
    return int(value) if (value := float(number.removesuffix("%"))).is_integer() else value


def _columns(path: Path) -> dict[str, list[Cell]]:
    """The cells under each name. The names are in the first line that has several, below any title."""
    text, found = unicodedata.normalize("NFKC", read_text(path)), []
    for separator in "\t;,":
        lines = csv_lines(text, separator, path)
        if starts := [n for n, (_, cells) in enumerate(lines[:-1][:5]) if sum(map(bool, cells)) > 1]:
            found.append((starts[0], separator, lines))
    if not found:
        raise InputError(f"{path} needs a line of column names, and then a line for each network.")
    start, separator, lines = min(
        found, key=lambda each: (len(each[2][each[0]][1]) != len(each[2][-1][1]), each[0])
    )
    (_, names), *rows = lines[start:]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"Two columns of {path} are called {repeated[0]!r}.")
    for line, row in rows:
        if len(row) < len(names) or any(row[len(names) :]):
            raise InputError(f"Line {line} of {path} has {len(row)} cells, for {len(names)} columns.")
    cells = {cell for _, row in rows for cell in row}
    # "1.234" may have a thousands separator, and "0.234" or "1.23" cannot.
    has_decimal_commas = separator != "," and not any(
        re.fullmatch(r"-?(0?\.\d+|\d+\.(\d\d?|\d{4,}))%?", cell) for cell in cells
    )
    has_decimal_commas &= any(re.fullmatch(r"-?[\d. ]+,\d+ ?%?", cell) for cell in cells)
    spellings = {cell.casefold(): cell for cell in sorted(cells)}
    read = {cell: _cell(spellings[cell.casefold()], has_decimal_commas) for cell in cells}
    if not any(isinstance(read[cell], int | float) for cell in rows[0][1]) and len(rows) > 1:
        del rows[0]  # It holds units.
    if [row[0].casefold() in _SUMMARIES for _, row in rows] == [*[False] * (len(rows) - 1), True]:
        del rows[-1]
    return {
        "seed" if has_word(name, "seed") else name: [read[row[place]] for _, row in rows]
        for place, name in enumerate(names)
        if name.lower() not in _UNUSED
    }


def _entries(name: str, cells: list[Cell]) -> dict[str, list[Cell]]:
    """A column of lists, such as `(4, 0, 3)` or `|conv|skip|`, holds an entry for each place."""
    if not all(isinstance(cell, str) and re.search(r"[,;| ]", cell) for cell in cells):
        return {name: cells}
    parts = [re.findall(r"[^\s,;|()[\]'\"]+", str(cell)) for cell in cells]
    if len(set(map(len, parts))) > 1:
        return {name: cells}
    places = enumerate(zip(*parts, strict=True), 1)
    return {f"{name}{place}": list(map(functools.cache(_cell), own)) for place, own in places}


def _is_choice(name: str, cells: list[Cell]) -> bool:
    """Text is a choice, and so are a few numbers that each come many times, unless the name is a metric's."""
    values = {cell for cell in cells if cell is not None}
    texts = sum(isinstance(value, str) and value.lower() not in _MISSING - {"none"} for value in values)
    if name.lower().startswith(("train", "val", "test", "params", "macs", "flops", "seed")) or not values:
        return False
    return 2 * texts > len(values) or len(values) <= min(_MOST_CHOICES, len(cells) // 2)


def _design(columns: dict[str, list[Cell]], choices: Sequence[str] | None) -> list[str]:
    """The columns that describe the networks."""
    if choices is not None:
        return [check_choice("column", name, columns) for name in check_list("choices", choices)]
    found: list[str] = []
    seeds = columns.get("seed", [None] * len(next(iter(columns.values()), [])))
    for name, cells in columns.items():
        is_text = not any(isinstance(cell, int | float) for cell in cells)
        tells_apart = len(set(zip(seeds, *(columns[n] for n in found), strict=True))) == len(seeds)
        # Once every row is told apart, few different numbers are no sign: a score can be 0 in most rows.
        if _is_choice(name, cells) and (is_text or not tells_apart):
            found.append(name)
    # A name for each network tells a search nothing.
    entries = {name: _entries(name, columns[name]) for name in found}
    labels = [name for name in found if name in entries[name] and len(set(columns[name])) == len(seeds)]
    if labels and len(columns) > len(labels):
        others = _design({name: cells for name, cells in columns.items() if name not in labels}, None)
        return others or found
    return found


def _scores(name: str, cells: list[Cell]) -> np.ndarray:
    cells = [None if str(cell).lower() in _MISSING else cell for cell in cells]
    if texts := [cell for cell in cells if isinstance(cell, str)]:
        raise InputError(f"the column {name} has {texts[0]!r} among its numbers. Leave such a cell empty.")
    values = np.array(cells, dtype=float)
    return values / 100 if is_accuracy(name) and 1 < np.nanmax(values) <= 100 else values


def read_csv_table(path: Path, choices: Sequence[str] | None = None) -> Table:
    """One row for each network, with the mean over its seeds. `choices` names the columns of its design."""
    columns = _columns(path)
    try:
        design = _design(columns, choices)
        entries = {entry: cells for name in design for entry, cells in _entries(name, columns[name]).items()}
        scores = {
            name: _scores(name, cells)
            for name, cells in columns.items()
            if name not in (*design, "seed") and any(isinstance(cell, int | float) for cell in cells)
        }
        if not (entries and scores):
            lacking = "numbers to search for" if entries else "choices that describe the networks"
            raise InputError(f"found no column of {lacking}. Name those of the design, as in choices=[a,b].")
        rows: dict[Vector, list[int]] = defaultdict(list)
        for row, vector in enumerate(zip(*entries.values(), strict=True)):
            rows[vector].append(row)
        seeds: Sequence[Any] = columns.get("seed", [None] * len(columns[design[0]]))
        for vector, own in rows.items():
            if len({seeds[row] for row in own}) < len(own):
                raise InputError(
                    f"{len(own)} rows have the values {list(vector)} for {', '.join(entries)}. Name all the "
                    "columns of the design, as in choices=[a,b], or number repeats in a column called seed."
                )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    matrix = np.stack(list(scores.values()), 1)
    means = np.array([matrix[own[0]] if len(own) == 1 else mean_of(matrix[own]) for own in rows.values()])
    return Table(
        name=str(path),
        space=Space({name: in_order(cells) for name, cells in entries.items()}, None, members=rows),
        ids=range(1, len(rows) + 1),
        vectors=list(rows),
        columns=dict(zip(scores, means.T, strict=True)),
    )


def sprint_table() -> Table:
    table = read_csv_table(SPRINT_FILE, list((space := edge_space(SPRINT_BASE)).choices))
    return dataclasses.replace(table, name="the sprint's table", space=space.only(table.vectors))
