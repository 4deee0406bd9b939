"""Tiny-ImageNet (Le and Yang 2015), from its zip file or its folder."""

import re
import zipfile
from pathlib import Path

import torch

from lightning_modules.data.class_folders import is_hidden
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.locations import check_path, check_url
from lightning_modules.data.splits import Split, Splits
from ra_blocks.core.arguments import check_bool
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import ZIP_ERRORS, download_file, unreadable
from ra_blocks.core.limits import MAX_SMALL_SET_BYTES, check_expansion
from ra_blocks.core.text import decode_text

NAME = "tiny-imagenet-200"
URL = f"http://cs231n.stanford.edu/{NAME}.zip"
CHECKSUM = "md5:90528d7ca1a48142e341f4ef8d21d0de"
_ANNOTATIONS = "val/val_annotations.txt"
_UNSORTED = re.compile(r"val/images/[^/]+")


def _contents(source: Path) -> tuple[str, list[str], bytes | None]:
    """The prefix of every path, the visible files below it, and the annotations if there are any."""
    if source.is_dir():
        prefix, file = f"{source}/", source / _ANNOTATIONS
        annotations = file.read_bytes() if file.is_file() else None
        paths = (path for split in ("train", "val") for path in (source / split).rglob("*"))
        names = [path.relative_to(source).as_posix() + "/" * path.is_dir() for path in paths]
    else:
        try:
            with zipfile.ZipFile(source) as archive:
                check_expansion(source, sum(i.file_size for i in archive.infolist()), MAX_SMALL_SET_BYTES)
                entries = [name for name in archive.namelist() if not any(map(is_hidden, name.split("/")))]
                prefix = next(m[1] for name in entries if (m := re.match(r"(|.*?/)val/.", name)))
                names = [name.removeprefix(prefix) for name in entries if name.startswith(prefix)]
                annotations = archive.read(prefix + _ANNOTATIONS) if _ANNOTATIONS in names else None
        except (*ZIP_ERRORS, StopIteration) as error:
            raise unreadable(source, "Tiny-ImageNet's zip file", str(error) or "no folder val") from None
    return prefix, sorted(name for name in names if not any(map(is_hidden, name.split("/")))), annotations


def _in_class_folders(names: list[str], split: str) -> dict[str, str]:
    """The class of each image in `<wnid>/`, `<wnid>/images/` or `images/<wnid>/`, as scripts sort them."""
    pattern = re.compile(rf"{split}/(?:images/)?(?!images/)([^/]+)/(?:images/)?[^/]+(?<!\.txt)")
    return {name: match[1] for name in names if (match := pattern.fullmatch(name))}


def _annotated(names: list[str], annotations: bytes, classes: list[str], where: str) -> dict[str, str]:
    val = {}
    for line_number, line in enumerate(decode_text(annotations, where).splitlines(), 1):
        if cells := [cell for cell in re.split(r'[\s,;"]+', line) if cell]:
            if len(cells) < 2 or cells[1] not in classes:
                raise InputError(f"Line {line_number} of {where} names no training class: {line!r}.")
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
    source = next((p for p in (root / NAME, root) if (p / "val").is_dir()), None)
    source = source or next((p for p in (root, root / f"{NAME}.zip") if p.is_file()), None)
    if source is None and not download:
        raise MissingFileError(
            f"{root} holds neither {NAME}.zip nor a folder `val`. Check data.root, or add data.download=true."
        )
    if source is None:
        source = download_file(check_url("data.url", url or URL), root / f"{NAME}.zip", checksum or CHECKSUM)
    prefix, names, annotations = _contents(source)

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
