"""The labels of ImageNet's validation images, which are downloaded in one flat folder without them."""

import csv
import io
import tarfile
from pathlib import Path

from lightning_modules.data.class_folders import Listing, is_hidden, is_image
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.core.files import ZIP_ERRORS, read_bytes, unreadable
from ra_blocks.core.limits import MAX_SMALL_SET_BYTES, check_expansion
from ra_blocks.core.text import decode_text, read_text

KAGGLE_TABLE, DEVKIT = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")


def _from_kaggle(table: Path) -> dict[str, str]:
    """A row has an image's name, and then its class and box, once for each object."""
    labels = {}
    for number, row in enumerate(csv.reader(read_text(table).splitlines()), 1):
        if (cells := " ".join(row).split()) and cells[0] != "ImageId":
            if len(cells) < 2 or cells[0] in labels:
                raise InputError(f"Line {number} of {table} has no class, or repeats an image.")
            labels[cells[0]] = cells[1]
    return labels


def _devkit_files(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [read_bytes(devkit / name) for name in _DEVKIT_FILES]
    try:
        with tarfile.open(devkit) as archive:
            members = [archive.getmember(f"{DEVKIT}/{name}") for name in _DEVKIT_FILES]
            check_expansion(devkit, sum(member.size for member in members), MAX_SMALL_SET_BYTES)
            return [archive.extractfile(member).read() for member in members]  # type: ignore[union-attr]
    except (*ZIP_ERRORS, tarfile.TarError, KeyError) as error:
        raise unreadable(devkit, "ImageNet's development kit", error) from None


def _from_devkit(devkit: Path) -> dict[str, str]:
    """Its class numbers are in an order of their own, which `meta.mat` turns into WordNet ids."""
    from scipy.io import loadmat

    meta, truth = _devkit_files(devkit)
    try:
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        numbers = decode_text(truth, devkit).split()
        return {f"ILSVRC2012_val_{index:08}": wnids[int(number)] for index, number in enumerate(numbers, 1)}
    except Exception as error:  # SciPy reports damage as nearly every built-in exception.
        raise unreadable(devkit, "ImageNet's development kit", error) from None


def list_flat(folder: Path, places: list[Path]) -> Listing:
    """The images of `folder` by class, with their labels from the first of `places` that has any."""
    readers = {KAGGLE_TABLE: _from_kaggle, DEVKIT: _from_devkit, f"{DEVKIT}.tar.gz": _from_devkit}
    source = next((place / name for place in places for name in readers if (place / name).exists()), None)
    if source is None:
        raise MissingFileError(
            f"{folder} has no class folders, so its labels are needed. Put {DEVKIT}.tar.gz or Kaggle's "
            f"{KAGGLE_TABLE} into {places[0]}."
        )
    labels = readers[source.name](source)
    listing = Listing(folder, {wnid: [] for wnid in labels.values()})
    for path in sorted(path for path in folder.iterdir() if not is_hidden(path.name) and path != source):
        if path.stem in labels:
            listing.files[labels[path.stem]].append(str(path))
        elif is_image(str(path)):
            raise InputError(f"The image {path} has no label in {source}. Remove it.")
        else:
            listing.others.append(str(path))
    return listing
