"""Users' own images: in class folders, or with their labels in a table. No file is passed over in silence."""

import csv
import io
import os
import re
import statistics
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import ExifTags, Image
from torch import Tensor

from lightning_modules.data.image_files import ImageFiles, open_image
from lightning_modules.data.splits import Split, Splits, check_path
from ra_blocks.core.arguments import check_number, some_of
from ra_blocks.core.errors import InputError, MissingFileError, UnreadableImageError, file_errors
from ra_blocks.core.files import as_stored
from ra_blocks.core.text import read_text

MAX_DEFAULT_SIDE = 224
MAX_LABEL = 10**6

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(("val", "valid", "validation"), "val")
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir"}
_SYSTEM_NAMES |= {"$recycle.bin", "system volume information", "lost+found"}
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2", ".7z", ".rar")
# Pillow cannot decode the last few, which must be an error and not a reason to leave them out.
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
_IMAGE_SUFFIXES |= {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".svg"}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


@file_errors()
def existing_folder(root: object) -> Path:
    path = check_path("data.root", root)
    if path.is_file():
        remedy = "Unpack it, and name the folder." if path.suffix.lower() in _ARCHIVES else "Name a folder."
        raise InputError(f"data.root={path} is a file. {remedy}")
    if not path.is_dir():
        raise MissingFileError(f"The data folder {path} does not exist. Check data.root.")
    return path


@file_errors()
def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_hidden(entry.name))


def is_image(path: str) -> bool:
    if path[path.rfind(".") :].lower() in _IMAGE_SUFFIXES:
        return True
    try:
        with open_image(path, path) as image:
            return image.format in Image.MIME
    except InputError:
        return False


@dataclass
class Listing:
    """The image files of each class, and the other visible files that lie among them."""

    folder: Path
    files: dict[str, list[str]] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)

    def paths(self) -> list[str]:
        return [path for name in sorted(self.files) for path in self.files[name]]

    def labels(self) -> Tensor:
        """The class number of each of `paths`. Classes are numbered in the order of their names."""
        counts = torch.tensor([len(self.files[name]) for name in sorted(self.files)])
        return torch.arange(len(counts)).repeat_interleave(counts)


def _raise(error: OSError) -> None:
    raise error


def _visible_files(folder: Path) -> Iterator[str]:
    """The files in and below `folder`, in sorted order and through links."""
    seen = set()
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            raise InputError(f"The link {parent} leads back to a folder that was read already. Remove it.")
        seen.add(real)
        children[:] = sorted(child for child in children if not is_hidden(child))
        yield from (f"{parent}{os.sep}{name}" for name in sorted(names) if not is_hidden(name))


@file_errors()
def list_classes(folder: Path, *, names_only: bool = False) -> Listing:
    """List the images in each class folder. For a split whose images are not needed, take `names_only`."""
    listing = Listing(folder)
    for class_folder in subfolders(folder):
        # In one Unicode form, because macOS and Linux store accents differently.
        found = listing.files.setdefault(unicodedata.normalize("NFC", class_folder.name), [])
        if names_only:
            continue
        for path in _visible_files(class_folder):
            (found if is_image(path) else listing.others).append(path)
        if not found:
            raise InputError(
                f"The class {class_folder.name!r} has no images in {class_folder}. Fill or remove it."
            )
    if names_only:
        return listing
    if not listing.files:
        raise InputError(f"{folder} has no class folders. Arrange the images as {folder}/<class>/*.")
    loose = sorted(str(entry) for entry in folder.iterdir() if entry.is_file() and not is_hidden(entry.name))
    if stray := next(filter(is_image, loose), None):
        raise InputError(f"The image {stray} is in no class folder. Move it into one, or remove it.")
    return listing


def shared_classes(listings: Collection[Listing]) -> list[str]:
    """The sorted class names, which must be the same in every split."""
    first = max(listings, key=lambda listing: listing.folder.name.lower().startswith("train"))
    for other in listings:
        differences = [
            f"only {one.folder} has {some_of([repr(name) for name in alone], 5)}"
            for one, two in ((first, other), (other, first))
            if (alone := sorted(one.files.keys() - two.files.keys()))
        ]
        if differences:
            raise InputError(f"Every split needs the same class folders, but {', and '.join(differences)}.")
    return sorted(first.files)


def left_out_notes(listings: Iterable[Listing]) -> tuple[str, ...]:
    others = [path for listing in listings for path in listing.others]
    return (f"Left out {len(others)} file(s) that are not images: {some_of(others)}",) if others else ()


def order_notes(classes: list[str]) -> tuple[str, ...]:
    """Labels follow the names as text, as in torchvision, which is a surprise where those are numbers."""

    def as_counted(name: str) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    counted = sorted(classes, key=as_counted)
    if counted == classes:
        return ()
    first = next(index for index, name in enumerate(classes) if name != counted[index])
    return (
        f"The class folders are in alphabetical order, so label {first} is {classes[first]!r} and not "
        f"{counted[first]!r}. For numerical order, pad their names with zeros.",
    )


def _split_folders(root: Path) -> tuple[dict[str, Path], list[str]]:
    """The folder that serves each split, and the names of the folders beside them."""
    found: dict[str, Path] = {}
    unused = []
    for folder in subfolders(root):
        role = _ROLES.get(folder.name.lower())
        # A folder of images named `train` is a class, as in a set of vehicles.
        if role is None or not subfolders(folder):
            unused.append(folder)
        elif found.setdefault(role, folder) != folder:
            raise InputError(f"Both {found[role]} and {folder} could be the {role} split. Rename one.")
    misshapen = [folder for folder in unused if folder.name.lower() in _ROLES]
    if misshapen and (found or len(misshapen) > 1):
        raise InputError(
            f"{misshapen[0]} has no class folders. Arrange its images as <class>/*, or remove it."
        )
    if "val" in found and "test" not in found:
        found["test"] = found.pop("val")
    return found, [folder.name for folder in unused] if found else []


def _default_size_and_channels(paths: list[str], skips: bool) -> tuple[tuple[int, int], int]:
    """The (height, width) and the number of channels that suit these images, read from their headers."""
    sizes, grey = [], True
    for path in paths:
        with suppress(UnreadableImageError) if skips else nullcontext(), open_image(path, path) as image:
            is_rotated = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            sizes.append(image.size if is_rotated else image.size[::-1])
            grey = grey and image.mode in _GREY_MODES
    if not sizes:  # No file can be read, so raise the first one's error.
        return _default_size_and_channels(paths, skips=False)
    size = sizes[0]
    if len(set(sizes)) > 1 or max(size) > MAX_DEFAULT_SIDE:
        side = min(statistics.median_low(map(min, sizes)), MAX_DEFAULT_SIDE)
        size = (side, side)
    return size, 1 if grey else 3


def _held_out(images: Split, share: float | None, seed: int) -> dict[str, Split]:
    """The splits of a folder that has no test images of its own."""
    if share is None:
        raise InputError(
            f"{images.origin} has no test folder, and the network may have trained on its images. Set "
            "data.test_share as in training (0.2 by default) to score those held out, "
            "or to 1 to score them all."
        )
    if check_number("data.test_share", share, 0, 1) == 1:
        return {"test": images}
    train, test = images.divide(max(round(share * len(images)), 1), seed)
    return {"train": train, "test": test}


@file_errors()
def read_folder(
    root: str | Path,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    resize: int | None = None,
    interpolation: str = "bilinear",
    test_share: float | None = 0.2,
    split_seed: int = 0,
    test_only: bool = False,
    skip_unreadable: bool = False,
) -> Splits:
    """Read a folder of images that is laid out as `{train,val,test}/<class>/*`, or as `<class>/*` alone.

    Labels follow the sorted class names. Without a `test` folder, `val` is the test split. Without either,
    the test images are held out of the training images. Each image is resized and then cropped at its centre.

    Args:
        root: The folder that holds the splits or the classes.
        size: The size of the crop, as one side or (height, width). `None` keeps the size of the training
            images if they all share one of at most 224 px. Otherwise it takes a square of their median
            short side, at most 224 px.
        channels: 1 for greyscale or 3 for RGB. `None` means 1 if every training image is greyscale.
        resize: The length of the short side before the crop. `None` resizes just enough to cover the crop,
            and `False` crops without resizing.
        interpolation: How to resize: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.
        test_share: The fraction of the images to hold out if there is no `test` or `val` folder. With 1,
            all are test images. With `None`, such a folder is refused.
        split_seed: The seed that chooses those images, in proportion to the classes.
        test_only: Leave the other splits out. If `size` and `channels` are given too, no file is opened, and
            only the test images are listed.
        skip_unreadable: Keep files that cannot be opened, for `ImageData` to skip.

    Returns:
        `Splits` whose images (N, channels, height, width) are decoded on demand. Its notes name what was
        left out.

    Raises:
        InputError: If the layout is wrong, the splits differ in their classes, or an image cannot be opened.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from lightning_modules.data import read_folder
        >>> for colour in ("red", "blue"):
        ...     Path("photos", colour).mkdir(parents=True)
        ...     for i in range(5):
        ...         Image.new("RGB", (24, 16), colour).save(f"photos/{colour}/{i}.png")
        >>> splits = read_folder("photos")
        >>> splits.classes, len(splits.train), len(splits.test), splits.test.image_shape
        (['blue', 'red'], 8, 2, (3, 16, 24))
    """
    root = existing_folder(root)
    folders, unused = _split_folders(root)
    folders = folders or {"train": root}
    opens_files = not (test_only and size and channels)
    listed = folders.keys() if opens_files or "test" not in folders else {"test"}
    listings = {role: list_classes(path, names_only=role not in listed) for role, path in folders.items()}
    classes = shared_classes(listings.values())
    # Reading every header also finds a file that is no image now, and not after days of training.
    defaults = {
        role: _default_size_and_channels(listings[role].paths(), skip_unreadable)
        for role in listed
        if opens_files
    }
    deciding = "train" if "train" in defaults else "test"
    size, channels = size or defaults[deciding][0], channels or defaults[deciding][1]

    splits = {}
    for role in listed:
        listing = listings[role]
        files = ImageFiles(
            listing.paths(), size=size, channels=channels, resize=resize, interpolation=interpolation
        )
        splits[role] = Split(files, listing.labels(), str(listing.folder))
    if "test" not in splits:
        splits = _held_out(splits["train"], test_share, split_seed)
    notes = left_out_notes(listings.values()) + order_notes(classes)
    if unused:
        notes += (f"Left out the folder(s) beside the splits in {root}: {some_of(unused, 5)}",)
    if test_only:
        return Splits(classes=classes, notes=notes, test=splits["test"])
    return Splits(classes=classes, notes=notes, **splits)


def _label_rows(table: Path) -> list[tuple[int, str, str]]:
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
    for line, name, label in _label_rows(table):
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
