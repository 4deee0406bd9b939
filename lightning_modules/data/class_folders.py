"""Listing `<class>/*` folders, so that no file is passed over in silence."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from lightning_modules.data.image_files import open_image
from lightning_modules.data.locations import check_path
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError, MissingFileError, file_errors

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
        counts = torch.tensor([len(self.files.get(name, ())) for name in classes])
        return torch.arange(len(classes)).repeat_interleave(counts)


def _class_name(folder: Path) -> str:
    """In one Unicode form, because macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", folder.name)


@file_errors()
def list_classes(folder: Path) -> Listing:
    """List the images in each class folder."""
    listing = Listing(folder)
    for class_folder in subfolders(folder):
        found = listing.files.setdefault(_class_name(class_folder), [])
        seen = set()
        for parent, children, names in os.walk(class_folder, onerror=_raise, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:
                raise InputError(
                    f"The link {parent} leads back to a folder that was read already. Remove it."
                )
            seen.add(real)
            children[:] = sorted(child for child in children if not is_hidden(child))
            for path in (f"{parent}{os.sep}{name}" for name in sorted(names) if not is_hidden(name)):
                (found if is_image(path) else listing.others).append(path)
        if not found:
            raise InputError(
                f"The class {class_folder.name!r} has no images in {class_folder}. Fill or remove it."
            )
    loose = sorted(str(entry) for entry in folder.iterdir() if entry.is_file() and not is_hidden(entry.name))
    if not listing.files:
        raise InputError(f"{folder} has no class folders. Arrange the images as {folder}/<class>/*.")
    if stray := next((path for path in loose if is_image(path)), None):
        raise InputError(f"The image {stray} is in no class folder. Move it into one, or remove it.")
    return listing


@file_errors()
def name_classes(folder: Path) -> Listing:
    """The classes alone, for a split whose images are not needed."""
    return Listing(folder, {_class_name(each): [] for each in subfolders(folder)})


def _raise(error: OSError) -> None:
    raise error


def shared_classes(listings: list[Listing]) -> list[str]:
    """The sorted class names, which must be the same in every split."""
    first = next((each for each in listings if each.folder.name.lower().startswith("train")), listings[0])
    for other in listings:
        differences = [
            f"only {one.folder} has {some_of([repr(name) for name in alone], 5)}"
            for one, two in ((first, other), (other, first))
            if (alone := sorted(one.files.keys() - two.files.keys()))
        ]
        if differences:
            raise InputError(f"Every split needs the same class folders, but {', and '.join(differences)}.")
    return sorted(first.files)


def left_out(listings: list[Listing]) -> tuple[str, ...]:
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
