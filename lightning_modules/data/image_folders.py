"""Users' own images: in class folders, or with their labels in a table. No file is passed over in silence."""

import dataclasses
import os
import re
import shlex
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from lightning_modules.data.image_files import ImageFiles, open_image
from lightning_modules.data.leaks import group_keys, separated
from lightning_modules.data.splits import Split, Splits, check_path
from ra_blocks.core.arguments import check_int, check_list, check_number, some_of
from ra_blocks.core.errors import InputError, MissingFileError, UnreadableImageError, file_errors
from ra_blocks.core.files import as_stored
from ra_blocks.core.text import csv_lines, read_text

MAX_DEFAULT_SIDE = 224
MAX_LABEL = 10**6

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_DEPTHS = (8, 10, 12, 14, 16)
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

    def labels(self, classes: list[str]) -> Tensor:
        """The place in `classes` of the class of each of `paths`."""
        names, numbers = sorted(self.files), {name: number for number, name in enumerate(classes)}
        counts = torch.tensor([len(self.files[name]) for name in names])
        return torch.tensor([numbers.get(name, -1) for name in names]).repeat_interleave(counts)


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
def list_classes(
    folder: Path, *, names_only: bool = False, may_lack: bool = False, without: Iterable[Path] = ()
) -> Listing:
    """List the images in each class folder.

    Args:
        names_only: For a split whose images are not needed.
        may_lack: Whether a class folder may be empty.
        without: Folders that are no classes, and nor are those that hold them.
    """
    listing, others = Listing(folder), [other.resolve() for other in without]
    for class_folder in subfolders(folder):
        if any(other.is_relative_to(class_folder.resolve()) for other in others):
            continue
        # In one Unicode form, because macOS and Linux store accents differently.
        found = listing.files.setdefault(unicodedata.normalize("NFC", class_folder.name), [])
        if names_only:
            continue
        for path in _visible_files(class_folder):
            (found if is_image(path) else listing.others).append(path)
        if not (found or may_lack):
            raise InputError(
                f"The class {class_folder.name!r} has no images in {class_folder}. Fill or remove it."
            )
    if names_only:
        return listing
    if not any(listing.files.values()):
        raise InputError(
            f"{folder} has no class folders with images. Arrange the images as {folder}/<class>/*."
        )
    loose = sorted(str(entry) for entry in folder.iterdir() if entry.is_file() and not is_hidden(entry.name))
    if stray := next(filter(is_image, loose), None):
        raise InputError(f"The image {stray} is in no class folder. Move it into one, or remove it.")
    return listing


def check_classes(classes: object) -> list[str]:
    """The names in `data.classes`, which is a list, or a text file with one on each line."""
    if isinstance(classes, str | os.PathLike):
        classes = list(filter(str.strip, read_text(check_path("data.classes", classes)).splitlines()))
    names = [unicodedata.normalize("NFC", str(name).strip()) for name in check_list("data.classes", classes)]
    if len(set(names)) < len(names):
        raise InputError(f"data.classes repeats {max(names, key=names.count)!r}.")
    return names


def class_names(listings: Mapping[str, Listing], given: object = None, *, trains: bool = True) -> list[str]:
    """The `given` names, or else those of the class folders in sorted order. A split may lack some."""
    if given is not None:
        names, source = check_classes(given), "data.classes"
    elif trains and "train" in listings:
        names, source = sorted(listings["train"].files), str(listings["train"].folder)
    else:
        return sorted({name for listing in listings.values() for name in listing.files})
    for listing in listings.values():
        if unknown := sorted({name for name, files in listing.files.items() if files}.difference(names)):
            raise InputError(
                f"{listing.folder} has {some_of([repr(name) for name in unknown], 5)}, which {source} lacks. "
                "Rename such a class, or add it there."
            )
    return names


def left_out_notes(listings: Iterable[Listing]) -> tuple[str, ...]:
    others = [path for listing in listings for path in listing.others]
    return (f"Left out {len(others)} file(s) that are not images: {some_of(others)}",) if others else ()


def _usual_folders(root: Path) -> tuple[dict[str, Path], list[str]]:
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
    return found, [folder.name for folder in unused] if found else []


def _refuse_unusual_splits(root: Path) -> None:
    """Folders such as `Final_Training/Images` and `Final_Test/Images` would be taken for two classes."""
    found = {}
    for folder in subfolders(root):
        roles = {_ROLES[word] for word in re.findall("[a-z]+", folder.name.lower()) if word in _ROLES}
        while len(inner := subfolders(folder)) == 1:
            folder = inner[0]
        if len(roles) == 1 and inner:
            found[roles.pop()] = folder.relative_to(root)
    if "train" in found and len(found) > 1:
        keys = shlex.join(f"data.{role}_dir={folder}" for role, folder in sorted(found.items(), reverse=True))
        raise InputError(
            f"The folders in {root} look like splits. Add {keys}. "
            f"If they are classes, add data.train_dir={shlex.quote(str(root.absolute()))}."
        )


def _split_folders(root: Path, named: Mapping[str, object]) -> tuple[dict[str, Path], list[str]]:
    """The folder of each split, which is the one that is `named` for it or has a usual name, and the rest."""
    given = {}
    for role, name in named.items():
        if name is not None:
            path = check_path(f"data.{role}_dir", name)
            given[role] = path if path.is_dir() and not (root / path).is_dir() else root / path
            if not given[role].is_dir():
                raise MissingFileError(f"data.{role}_dir={name} is no folder, neither here nor in {root}.")
    found, unused = ({}, []) if {"train", "test"} <= given.keys() else _usual_folders(root)
    taken = [folder.resolve() for folder in given.values()]
    found = {role: folder for role, folder in found.items() if folder.resolve() not in taken}
    if "val" in found and "test" not in found | given:
        found["test"] = found.pop("val")
    unused = [name for name in unused if not any(t.is_relative_to((root / name).resolve()) for t in taken)]
    return (found or {"train": root}) | given, unused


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


def _bit_depth(paths: Iterable[str], bits: int | None) -> int | None:
    """`bits`, or else the least usual depth that holds every value. It is `None` without 16-bit files."""
    if bits is not None and check_int("data.bits", bits, 8, 16) == 16:
        return 16
    grey, colour = dict[str, int](), dict[str, int]()
    for path in paths:
        if path.lower().endswith((".jpg", ".jpeg", ".ppm", ".bmp", ".webp")):
            continue
        with suppress(UnreadableImageError), open_image(path, path) as image:  # Decoding it will say so.
            if image.mode.startswith("I"):
                values = np.asarray(image)
                grey[path] = int(values.max()) if values.min() >= 0 else 2**16
            elif ";16" in str(vars(image).get("tile")):  # Pillow keeps only the upper 8 bits of colour.
                colour[path] = int(np.asarray(image.convert("RGB")).max()) << 8
    peaks = grey | colour
    if not peaks:
        return None
    brightest = max(peaks, key=peaks.__getitem__)
    needed = next((depth for depth in _DEPTHS if peaks[brightest] < 2**depth), None)
    if needed is None:
        raise InputError(f"{brightest} has values outside 0 to 65,535. Scale the images to that range.")
    if bits is not None and peaks[brightest] >= 2**bits:
        raise InputError(f"{brightest} has values of more than {bits} bits. Set data.bits={needed}.")
    if colour and (bits or needed) < 16:
        raise InputError(
            f"{next(iter(colour))} has {bits or needed}-bit colour in a 16-bit file, of which only the "
            "upper 8 bits can be read. Scale the images to 8 or 16 bits, or set data.bits=16 for dark ones."
        )
    return bits or needed


def _depth_notes(bits: int | None) -> tuple[str, ...]:
    return (f"The 16-bit files are read as {bits}-bit images.",) if bits and bits < 16 else ()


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
    group: str | None = None,
    classes: Sequence[str] | str | Path | None = None,
    bits: int | None = None,
    train_dir: str | Path | None = None,
    val_dir: str | Path | None = None,
    test_dir: str | Path | None = None,
    by_position: bool = False,
) -> Splits:
    """Read a folder of images that is laid out as `{train,val,test}/<class>/*`, or as `<class>/*` alone.

    Without a `test` folder, `val` is the test split. Without either, each image is a test image or not by a
    hash of its pixels or its group, so adding or removing files moves no other. No two splits share an image
    or a near copy. Each image is resized and then cropped at its centre.

    Args:
        root: The folder that holds the splits or the classes.
        size: The size of the crop, as one side or (height, width). `None` keeps the size of the training
            images if they all share one of at most 224 px. Otherwise it takes a square of their median
            short side, at most 224 px.
        channels: 1 for greyscale or 3 for RGB. `None` means 1 if every training image is greyscale.
        resize: The length of the short side before the crop. `None` resizes just enough to cover the crop,
            and `False` crops without resizing.
        interpolation: How to resize: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.
        test_share: The chance of each image to be held out, if there is no `test` or `val` folder. With
            1, all are test images. With `None`, such a folder is refused.
        split_seed: The seed that chooses those images.
        test_only: Leave the other splits out. If `size` and `channels` are given too, only the test images
            are listed.
        skip_unreadable: Keep files that cannot be opened, for `ImageData` to skip.
        group: A regular expression. Files in whose names it finds the same text, or captures it, stay on one
            side when images are held out. One with a `/` is looked for in `<class>/.../<name>`.
        classes: The class names in the order of the labels, or a text file with one on each line. `None`
            sorts the names of the class folders as text.
        bits: How many bits of a 16-bit file are in use. `None` means the least of 8, 10, 12, 14 and 16 that
            holds every value of every file.
        train_dir: The folder of training classes, if it has another name. It may be relative to `root`.
        val_dir: The same for validation.
        test_dir: The same for testing.
        by_position: Give the splits of releases 0.1 and 0.2, for weights that they trained. Those held images
            out by their place in the listing, and looked for no copies.

    Returns:
        `Splits` whose images (N, channels, height, width) are decoded on demand. Its notes name what was
        left out.

    Raises:
        InputError: If the layout is wrong, a class has no training folder, or an image cannot be opened.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from lightning_modules.data import read_folder
        >>> for colour in ("red", "blue"):
        ...     Path("photos", colour).mkdir(parents=True)
        ...     for shade in range(20):
        ...         image = Image.new("RGB", (24, 16), colour).point(lambda value: value - 5 * shade)
        ...         image.save(f"photos/{colour}/{shade}.png")
        >>> splits = read_folder("photos")
        >>> splits.classes, len(splits.train) + len(splits.test), splits.test.image_shape
        (['blue', 'red'], 40, (3, 16, 24))
    """
    root, named = existing_folder(root), {"train": train_dir, "val": val_dir, "test": test_dir}
    folders, unused = _split_folders(root, named)
    if folders == {"train": root} and train_dir is None and not by_position:
        _refuse_unusual_splits(root)
    if "test" not in folders:
        if test_share is None:
            raise InputError(
                f"{folders['train']} has no test folder, and the network may have trained on its images. Set "
                "data.test_share=1 if they are all new to it. If release 0.1 or 0.2 trained it on this very "
                "folder, set data.test_share as in training (0.2 by default)."
            )
        if check_number("data.test_share", test_share, 0, 1) == 1:
            folders["test"] = folders.pop("train")
    opens_files = not (test_only and size and channels)
    listed = list(folders) if opens_files or "test" not in folders else ["test"]
    listings = {
        role: list_classes(
            path,
            names_only=role not in listed,
            may_lack=role != "train",
            without=[other for other in folders.values() if other != path and path == root],
        )
        for role, path in folders.items()
    }
    names = class_names(listings, classes, trains=not test_only)
    if opens_files:
        deciding = listings["train" if "train" in listed else "test"].paths()
        usual_size, usual_channels = _default_size_and_channels(deciding, skip_unreadable)
        size, channels = size or usual_size, channels or usual_channels
    assert size
    assert channels
    every_path = (path for role in listed for path in listings[role].paths())
    bits = bits if by_position else _bit_depth(every_path, bits)

    splits = {}
    for role in listed:
        paths = listings[role].paths()
        files = ImageFiles(
            paths, size=size, channels=channels, resize=resize, interpolation=interpolation, bits=bits
        )
        splits[role] = Split(files, listings[role].labels(names), str(folders[role]))
    notes, share = left_out_notes(listings.values()) + _depth_notes(bits), test_share or 0
    if unused:
        notes += (f"Left out the folder(s) beside the splits in {root}: {some_of(unused, 5)}",)

    if by_position:
        if "test" not in splits:
            count = max(round(share * len(splits["train"])), 1)
            splits["train"], splits["test"] = splits["train"].divide(count, split_seed)
    elif "test" not in splits or (len(splits) > 1 and not test_only):
        splits, note = separated(splits, group=group, share=share, seed=split_seed, skips=skip_unreadable)
        notes += note
    elif group is not None:  # For an evaluation to leave out the groups that were trained on.
        _, groups = np.unique(group_keys(splits["test"], group, must_match=False), return_inverse=True)
        splits["test"] = dataclasses.replace(splits["test"], groups=torch.from_numpy(groups))
    return Splits(classes=names, notes=notes, **({"test": splits["test"]} if test_only else splits))


def _label_rows(table: Path) -> list[tuple[int, str, str]]:
    """(line, file, label) for each row under the header, whichever separator the header has."""
    text = read_text(table)
    for separator in ",;\t|":
        lines = csv_lines(text, separator, table)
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
    bits: int | None = None,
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
        bits: How many bits of a 16-bit file are in use, as for `read_folder`.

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
    bits = _bit_depth(map(str, found), bits)
    images = ImageFiles(
        list(found), size=size, channels=channels, resize=resize, interpolation=interpolation, bits=bits
    )
    classes = [str(label) for label in range(max(*found.values(), 1) + 1)]
    test = Split(images, torch.tensor(list(found.values())), str(table))
    return Splits(classes=classes, test=test, notes=_depth_notes(bits))
