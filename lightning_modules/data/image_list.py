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
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import as_stored
from ra_blocks.core.text import read_text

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
    """Read test images whose labels are in a CSV file. Each is resized and then cropped at its centre.

    Args:
        root: The folder that holds the images.
        labels: The CSV file, which is looked for in `root` and then in the working folder. Its header names
            the columns `file`, a path below `root`, and `label`, a class number from 0. The separator can be
            a comma, semicolon, tab or `|`, and the encoding UTF-8, UTF-16 or Windows-1252.
        size: The size of the crop, as one side or (height, width).
        channels: 1 for greyscale or 3 for RGB.
        resize: The length of the short side before the crop. `None` resizes just enough to cover the crop,
            and `False` crops without resizing.
        interpolation: How to resize: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.

    Returns:
        `Splits` with only `test`, in the order of the rows. Its images (N, channels, height, width) are
        decoded on demand. The classes are named by their numbers, up to the largest label.

    Raises:
        InputError: If a row has no class number, or names a file that is missing or was named before.

    Examples:
        >>> import csv
        >>> from PIL import Image
        >>> from lightning_modules.data import read_image_list
        >>> for name in ("a.png", "b.png"):
        ...     Image.new("RGB", (40, 30)).save(name)
        >>> with open("labels.csv", "w", newline="") as table:
        ...     csv.writer(table).writerows([("file", "label"), ("b.png", 7), ("a.png", 0)])
        >>> test = read_image_list(".").test
        >>> test.labels, test.image_shape
        (tensor([7, 0]), (3, 224, 224))
    """
    root = existing_folder(root)
    labels = check_path("data.labels", labels)
    table = labels if labels.is_file() and not (root / labels).is_file() else root / labels
    found: dict[Path, int] = {}
    for line, name, label in _rows(table):
        path = as_stored(root / name.replace("\\", "/"))  # Windows writes backslashes.
        if not label.removesuffix(".0").isdecimal() or float(label) > MAX_LABEL:
            raise InputError(f"Line {line} of {table} has the label {label!r}, where a class number belongs.")
        if not path.is_file():
            raise MissingFileError(
                f"Line {line} of {table} names {name!r}, which is not a file in {root}. "
                "If you removed the file, remove the line too."
            )
        if path in found:
            raise InputError(f"Line {line} of {table} repeats {name!r}.")
        found[path] = int(float(label))
    if not found:
        raise InputError(f"{table} lists no images.")
    images = ImageFiles(list(found), size=size, channels=channels, resize=resize, interpolation=interpolation)
    classes = [str(label) for label in range(max(*found.values(), 1) + 1)]
    return Splits(classes=classes, test=Split(images, torch.tensor(list(found.values())), str(table)))
