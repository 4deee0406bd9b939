"""ImageNet (Deng et al. 2009) and Tiny-ImageNet (Le and Yang 2015), in the layouts that they come in."""

import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import torch

from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.image_folders import (
    Listing,
    class_names,
    existing_folder,
    is_hidden,
    is_image,
    left_out_notes,
    list_classes,
    subfolders,
)
from lightning_modules.data.splits import Split, Splits, check_path, check_url
from ra_blocks.core.archives import damage_errors, open_zip, walk_archive
from ra_blocks.core.arguments import check_bool
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import download_file, read_bytes, unreadable
from ra_blocks.core.limits import MAX_SMALL_SET_BYTES
from ra_blocks.core.text import decode_text, read_text

KAGGLE_TABLE, DEVKIT = "LOC_val_solution.csv", "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")
_TEST_FOLDERS = ("val", "ILSVRC2012_img_val")

TINY_NAME = "tiny-imagenet-200"
TINY_URL = f"http://cs231n.stanford.edu/{TINY_NAME}.zip"
TINY_CHECKSUM = "md5:90528d7ca1a48142e341f4ef8d21d0de"
_ANNOTATIONS = "val/val_annotations.txt"
_UNSORTED = re.compile(r"val/images/[^/]+")


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that has any, however a spreadsheet has separated them."""
    for number, line in enumerate(text.splitlines(), 1):
        if cells := re.findall(r'[^\s,;"]+', line):
            yield number, cells


def _from_kaggle(table: Path) -> dict[str, str]:
    """A row has an image's name, and then its class and box, once for each object."""
    labels = {}
    for number, (name, *rest) in _rows(read_text(table)):
        if name in labels:
            raise InputError(f"Line {number} of {table} repeats the image {name}.")
        if rest and re.fullmatch(r"n\d+", rest[0]):  # A header taken for a class would shift every label.
            labels[name] = rest[0]
    return labels


def _devkit_files(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [read_bytes(devkit / name) for name in _DEVKIT_FILES]
    wanted = [f"{DEVKIT}/{name}" for name in _DEVKIT_FILES]
    with walk_archive(devkit, "ImageNet's development kit", MAX_SMALL_SET_BYTES) as members:
        found = {member.name: member.open().read() for member in members if member.name in wanted}
    if missing := [name for name in wanted if name not in found]:
        raise unreadable(devkit, "ImageNet's development kit", f"it lacks {missing[0]}")
    return [found[name] for name in wanted]


def _from_devkit(devkit: Path) -> dict[str, str]:
    """Its class numbers are in an order of their own, which `meta.mat` turns into WordNet ids."""
    from scipy.io import loadmat

    meta, truth = _devkit_files(devkit)
    # SciPy reports damage as nearly every built-in exception.
    with damage_errors(devkit, "ImageNet's development kit", (Exception,)):
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        numbers = decode_text(truth, devkit).split()
        return {f"ILSVRC2012_val_{index:08}": wnids[int(number)] for index, number in enumerate(numbers, 1)}


def _list_flat(folder: Path) -> Listing:
    """The validation images by class, where they are as downloaded: in one folder, without their labels."""
    # The labels lie beside the folder or in it. In Kaggle's layout, they can be in any of its folders above.
    parents = folder.absolute().parents
    levels = len(_KAGGLE_FOLDERS) + 1 if parents[0].name == _KAGGLE_FOLDERS[-1] else 1
    places = [*reversed(parents[:levels]), folder]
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


def _find_val(root: Path) -> Path:
    """`root` can be any of the folders on the way to Kaggle's."""
    places = [root.joinpath(*_KAGGLE_FOLDERS[start:]) for start in (3, 0, 1, 2)]
    found = next(
        (place / name for place in places for name in _TEST_FOLDERS if (place / name).is_dir()), None
    )
    if found is None:
        raise MissingFileError(
            f"{root} has no folder `val`, nor Kaggle's {'/'.join(_KAGGLE_FOLDERS)}/val. "
            "Unpack ImageNet's validation images into `val`."
        )
    return found


def _listed(split: Split, listing: Listing, file_list: str | Path, setting: str) -> Split:
    """The images that a text file names, one `<wnid>/<file>` a line, in its order."""
    folder = listing.folder
    names = [
        (wnid, *(parts[1:] or parts))  # In a flat folder, the class is no part of the path.
        for wnid in sorted(listing.files)
        for parts in (Path(path).relative_to(folder).parts for path in listing.files[wnid])
    ]
    rows = {unicodedata.normalize("NFC", "/".join(name)): row for row, name in enumerate(names)}
    chosen: dict[str, int] = {}
    for number, line in enumerate(read_text(check_path(setting, file_list)).splitlines(), 1):
        if line.strip():
            name = PurePosixPath(line.strip().strip('"').replace("\\", "/")).as_posix()
            name = unicodedata.normalize("NFC", name)
            if name not in rows:
                raise MissingFileError(
                    f"Line {number} of {file_list} names {name!r}, which is not in {folder}. "
                    "If you removed the file, remove the line too."
                )
            if name in chosen:
                raise InputError(f"Line {number} of {file_list} repeats {name!r}.")
            chosen[name] = rows[name]
    if not chosen:
        raise InputError(f"{file_list} names no images.")
    return split.subset(torch.tensor(list(chosen.values())), f"{folder}, as listed in {file_list}")


@file_errors()
def read_imagenet(
    root: str | Path,
    *,
    size: int | Sequence[int] = 224,
    resize: int | None = 256,
    interpolation: str = "bilinear",
    train_list: str | Path | None = None,
    test_list: str | Path | None = None,
    test_only: bool = False,
) -> Splits:
    """Read ImageNet from the folders `{train,val}/<wnid>/*`, or from Kaggle's `ILSVRC/Data/CLS-LOC`.

    `val` can also be flat, as it is downloaded. Its labels then come from `ILSVRC2012_devkit_t12`, packed or
    not, or from Kaggle's `LOC_val_solution.csv`, in `root`.

    `val` is the test split, and `train` may be absent. Labels follow the sorted folder names. Each image is
    resized and then cropped at its centre. EXIF orientation is ignored, as it is in published results.

    Args:
        root: The folder that holds `train` and `val`.
        size: The size of the crop, as one side or (height, width).
        resize: The length of the short side before the crop. `None` resizes just enough to cover the crop,
            and `False` crops without resizing.
        interpolation: How to resize: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.
        train_list: A text file that chooses a subset of `train`, with one `<wnid>/<file>` on each line.
            The images keep the order of the lines.
        test_list: The same for `val`, such as the list of RobustBench's 5,000 images.
        test_only: Leave the training images out, and spare listing them.

    Returns:
        `Splits` with `test`, and with `train` if that folder exists. The images (N, 3, height, width) are
        decoded on demand.

    Raises:
        InputError: If the layout is wrong, or a list names an image that is missing or was named before.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from lightning_modules.data import read_imagenet
        >>> for wnid in ("n01440764", "n01443537"):
        ...     Path("imagenet/val", wnid).mkdir(parents=True)
        ...     Image.new("RGB", (500, 375)).save(f"imagenet/val/{wnid}/0.JPEG")
        >>> splits = read_imagenet("imagenet")
        >>> splits.classes, splits.test.image_shape
        (['n01440764', 'n01443537'], (3, 224, 224))
        >>> _ = Path("subset.txt").write_text("n01443537/0.JPEG")
        >>> read_imagenet("imagenet", test_list="subset.txt").test.labels
        tensor([1])
    """
    val = _find_val(existing_folder(root))
    train = val.with_name("train")
    listings = {"train": list_classes(train, names_only=test_only)} if train.is_dir() else {}
    listings["test"] = list_classes(val, may_lack=True) if subfolders(val) else _list_flat(val)
    classes = class_names(listings)

    def split(role: str, file_list: str | Path | None) -> Split:
        listing = listings[role]
        files = ImageFiles(
            listing.paths(), size=size, resize=resize, interpolation=interpolation, rotate=False
        )
        whole = Split(files, listing.labels(classes), str(listing.folder))
        return _listed(whole, listing, file_list, f"data.{role}_list") if file_list else whole

    return Splits(
        classes=classes,
        train=split("train", train_list) if "train" in listings and not test_only else None,
        test=split("test", test_list),
        notes=left_out_notes(listings.values()),
    )


def _is_visible(name: str) -> bool:
    return not any(map(is_hidden, name.split("/")))


def _tiny_contents(source: Path) -> tuple[str, list[str], bytes | None]:
    """The prefix of every path, the visible files below it, and the annotations if there are any."""
    if source.is_dir():
        paths = (path for split in ("train", "val") for path in (source / split).rglob("*"))
        names = [path.relative_to(source).as_posix() + "/" * path.is_dir() for path in paths]
        annotations = (source / _ANNOTATIONS).read_bytes() if _ANNOTATIONS in names else None
        return f"{source}/", sorted(filter(_is_visible, names)), annotations
    kind = "Tiny-ImageNet's zip file"
    with damage_errors(source, kind), open_zip(source, kind, MAX_SMALL_SET_BYTES) as archive:
        entries = list(filter(_is_visible, archive.namelist()))
        prefix = next((match[1] for name in entries if (match := re.match(r"(|.*?/)val/.", name))), None)
        if prefix is None:
            raise unreadable(source, kind, "no folder val")
        names = sorted(name.removeprefix(prefix) for name in entries if name.startswith(prefix))
        return prefix, names, archive.read(prefix + _ANNOTATIONS) if _ANNOTATIONS in names else None


def _in_class_folders(names: list[str], split: str) -> dict[str, str]:
    """The class of each image in `<wnid>/`, `<wnid>/images/` or `images/<wnid>/`, as scripts sort them."""
    pattern = re.compile(rf"{split}/(?:images/)?(?!images/)([^/]+)/(?:images/)?[^/]+(?<!\.txt)")
    return {name: match[1] for name in names if (match := pattern.fullmatch(name))}


def _annotated(names: list[str], annotations: bytes, classes: list[str], where: str) -> dict[str, str]:
    val = {}
    for number, cells in _rows(decode_text(annotations, where)):
        if len(cells) < 2 or cells[1] not in classes:
            raise InputError(f"Line {number} of {where} names no training class: {' '.join(cells)!r}.")
        val[f"val/images/{cells[0]}"] = cells[1]
    if unmatched := sorted(val.keys() ^ set(filter(_UNSORTED.fullmatch, names))):
        raise InputError(f"{unmatched[0]} is {'only' if unmatched[0] in val else 'not'} listed in {where}.")
    return val


def _validation_classes(
    names: list[str], annotations: bytes | None, classes: list[str], source: Path
) -> dict[str, str]:
    val, has_unsorted = _in_class_folders(names, "val"), any(map(_UNSORTED.fullmatch, names))
    if annotations is not None and (has_unsorted or not val):  # Some scripts copy, and leave both.
        return _annotated(names, annotations, classes, f"{_ANNOTATIONS} of {source}")
    if has_unsorted or not val:
        raise MissingFileError(f"{source} has neither {_ANNOTATIONS} nor all of `val` in class folders.")
    if unknown := sorted(set(val.values()) - set(classes)):
        raise InputError(f"The class {unknown[0]!r} of `val` in {source} is no training class.")
    return val


@file_errors()
def read_tiny_imagenet(
    root: str | Path,
    *,
    download: bool = False,
    url: str | None = None,
    checksum: str | None = None,
    halve_val: bool = True,
    split_seed: int = 0,
) -> Splits:
    """Read Tiny-ImageNet from its zip file or its folder.

    Labels follow the sorted WordNet ids. The published test images have no labels, so the test split comes
    from the `val` folder. That can be as published, or sorted into class folders.

    Args:
        root: The zip file, the unpacked folder, or the folder that holds either.
        download: Whether to fetch the zip file into `root` if the data is not there.
        url: The address of a mirror to download from, in place of Stanford's site.
        checksum: The download's `md5:HEX` or `sha256:HEX`, if it is not the published file.
        halve_val: Whether to divide `val` into a validation half and a test half, as NARes does. Otherwise
            all of it is the test split.
        split_seed: The seed that chooses the halves, in proportion to the classes.

    Returns:
        `Splits` with `train` and `test`, and with `val` if `halve_val` is set. The images (N, 3, 64, 64) are
        decoded on demand.

    Raises:
        InputError: If the data is missing or damaged, or the download fails.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from lightning_modules.data import read_tiny_imagenet
        >>> for name in ("train/n01/images/a", "train/n02/images/b", "val/images/c", "val/images/d"):
        ...     Path("tiny", name).parent.mkdir(parents=True, exist_ok=True)
        ...     Image.new("RGB", (64, 64)).save(f"tiny/{name}.JPEG")
        >>> with open("tiny/val/val_annotations.txt", "w") as annotations:
        ...     print("c.JPEG n02", file=annotations)
        ...     print("d.JPEG n01", file=annotations)
        >>> splits = read_tiny_imagenet("tiny", halve_val=False)
        >>> splits.classes, splits.test.labels
        (['n01', 'n02'], tensor([1, 0]))
    """
    root = check_path("data.root", root)
    check_bool("data.download", download)
    check_bool("data.halve_val", halve_val)
    source = next((p for p in (root / TINY_NAME, root) if (p / "val").is_dir()), None)
    source = source or next((p for p in (root, root / f"{TINY_NAME}.zip") if p.is_file()), None)
    if source is None and not download:
        raise MissingFileError(
            f"{root} holds neither {TINY_NAME}.zip nor a folder `val`. "
            "Check data.root, or add data.download=true."
        )
    if source is None:
        source = download_file(
            check_url("data.url", url or TINY_URL), root / f"{TINY_NAME}.zip", checksum or TINY_CHECKSUM
        )
    prefix, names, annotations = _tiny_contents(source)

    train = _in_class_folders(names, "train")
    classes = sorted({match[1] for name in names if (match := re.match(r"train/([^/]+)/", name))})
    if empty := sorted(set(classes) - set(train.values())):
        raise InputError(f"The class {empty[0]!r} has no images in {source}. Fetch the data again.")
    number = {name: label for label, name in enumerate(classes)}
    val = _validation_classes(names, annotations, classes, source)

    def split(files: dict[str, str], role: str) -> Split:
        # In one order for every layout, so that the halves are the same.
        paths = sorted(files, key=lambda path: path.rpartition("/")[2] if role == "val" else path)
        images = ImageFiles(
            [prefix + p for p in paths], size=64, archive=source if source.is_file() else None
        )
        return Split(images, torch.tensor([number[files[p]] for p in paths]), f"{source} ({role})")

    test, half = split(val, "val"), None
    if halve_val:
        test, half = test.divide(len(test) // 2, split_seed)
    return Splits(classes=classes, train=split(train, "train"), val=half, test=test)
