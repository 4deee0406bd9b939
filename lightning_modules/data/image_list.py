"""Test images whose labels are in a table."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_modules.data.class_folders import existing_folder
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.locations import check_path
from lightning_modules.data.splits import Split, Splits
from ra_blocks.errors import InputError, MissingFileError, file_errors
from ra_blocks.io.text import read_text

MAX_LABEL = 10**6


def _rows(table: Path) -> list[tuple[int, str, str]]:
    """(line, file, label) for each row under the header, whichever separator the header has."""
    text = read_text(table)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            lines = [
                (reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()
            ]
        except csv.Error as error:
            raise InputError(f"Line {reader.line_num} of {table} is not CSV: {error}.") from None
        for start, (_, cells) in enumerate(lines):
            header = [cell.lower() for cell in cells]
            if "file" in header and "label" in header:
                file, label = header.index("file"), header.index("label")
                padded = ((number, [*row, *[""] * len(header)]) for number, row in lines[start + 1 :])
                return [(number, row[file], row[label]) for number, row in padded]
    raise InputError(f"{table} needs a header with the columns `file` and `label`.")


@file_errors()
def read_image_list(
    root: str | Path,
    *,
    labels: str | Path = "labels.csv",
    size: int | Sequence[int] = 224,
    channels: int = 3,
    resize: int | None = 256,
    interpolation: str = "bilinear",
) -> Splits:
    """A test split from `labels`, whose rows have a `file` below `root` and a class number `label`."""
    root = existing_folder(root)
    labels = check_path("data.labels", labels)
    table = labels if labels.is_file() and not (root / labels).is_file() else root / labels
    found: dict[Path, int] = {}
    for line, name, label in _rows(table):
        path = root / name.replace("\\", "/")
        if not label.removesuffix(".0").isdecimal() or float(label) > MAX_LABEL:
            raise InputError(f"Line {line} of {table} has the label {label!r}, where a class number belongs.")
        if not path.is_file():
            raise MissingFileError(f"Line {line} of {table} names {name!r}, which is not a file in {root}.")
        if path in found:
            raise InputError(f"Line {line} of {table} repeats {name!r}.")
        found[path] = int(float(label))
    if not found:
        raise InputError(f"{table} lists no images.")
    images = ImageFiles(list(found), size=size, channels=channels, resize=resize, interpolation=interpolation)
    classes = [str(label) for label in range(max(*found.values(), 1) + 1)]
    return Splits(classes=classes, test=Split(images, torch.tensor(list(found.values())), str(table)))
