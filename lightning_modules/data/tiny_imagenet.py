"""Tiny-ImageNet (Le and Yang 2015), from its zip file or its folder."""

import re
import zipfile
from pathlib import Path

import torch

from lightning_modules.data.class_folders import is_hidden
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.locations import check_path, check_url
from lightning_modules.data.splits import Split, Splits
from ra_blocks.arguments import check_bool
from ra_blocks.errors import InputError, MissingFileError, file_errors
from ra_blocks.io import downloads
from ra_blocks.io.files import ZIP_ERRORS, unreadable
from ra_blocks.io.limits import MAX_SMALL_SET_BYTES, check_expansion
from ra_blocks.io.text import decode_text

NAME = "tiny-imagenet-200"
URL = f"http://cs231n.stanford.edu/{NAME}.zip"
CHECKSUM = "md5:90528d7ca1a48142e341f4ef8d21d0de"
_ANNOTATIONS = "val/val_annotations.txt"


def _contents(source: Path) -> tuple[str, list[str], bytes]:
    """The prefix of every path, the visible files below it, and the annotations."""
    if source.is_dir():
        prefix, annotations = f"{source}/", (source / _ANNOTATIONS).read_bytes()
        paths = (path for split in ("train", "val") for path in (source / split).rglob("*"))
        names = [path.relative_to(source).as_posix() for path in paths]
    else:
        try:
            with zipfile.ZipFile(source) as archive:
                check_expansion(source, sum(i.file_size for i in archive.infolist()), MAX_SMALL_SET_BYTES)
                entry = next(name for name in archive.namelist() if name.endswith(_ANNOTATIONS))
                prefix, annotations = entry.removesuffix(_ANNOTATIONS), archive.read(entry)
                names = [
                    name.removeprefix(prefix).rstrip("/")
                    for name in archive.namelist()
                    if name.startswith(prefix)
                ]
        except (*ZIP_ERRORS, StopIteration) as error:
            raise unreadable(source, "Tiny-ImageNet's zip file", str(error) or f"no {_ANNOTATIONS}") from None
    return prefix, sorted(name for name in names if not any(map(is_hidden, name.split("/")))), annotations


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
    from the `val` folder.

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
    source = next((p for p in (root, root / NAME) if (p / _ANNOTATIONS).is_file()), None)
    source = source or next((p for p in (root, root / f"{NAME}.zip") if p.is_file()), None)
    if source is None and not download:
        raise MissingFileError(
            f"{root} holds neither {NAME}.zip nor {_ANNOTATIONS}. Check data.root, or add data.download=true."
        )
    if source is None:
        source = downloads.download(
            check_url("data.url", url or URL), root / f"{NAME}.zip", checksum or CHECKSUM
        )
    prefix, names, annotations = _contents(source)

    train = {name: match[1] for name in names if (match := re.fullmatch(r"train/([^/]+)/images/[^/]+", name))}
    classes = sorted({match[1] for name in names if (match := re.match(r"train/([^/]+)/", name))})
    if empty := sorted(set(classes) - set(train.values())):
        raise InputError(f"The class {empty[0]!r} has no images in {source}. Fetch the data again.")
    number = {name: label for label, name in enumerate(classes)}

    val, where = {}, f"{_ANNOTATIONS} of {source}"
    for line_number, line in enumerate(decode_text(annotations, where).splitlines(), 1):
        if cells := [cell for cell in re.split(r'[\s,;"]+', line) if cell]:
            if len(cells) < 2 or cells[1] not in number:
                raise InputError(f"Line {line_number} of {where} names no training class: {line!r}.")
            val[f"val/images/{cells[0]}"] = cells[1]
    if unmatched := sorted(val.keys() ^ {name for name in names if name.startswith("val/images/")}):
        raise InputError(f"{unmatched[0]} is {'only' if unmatched[0] in val else 'not'} listed in {where}.")

    def split(files: dict[str, str], role: str) -> Split:
        paths = sorted(files)
        images = ImageFiles(
            [prefix + p for p in paths], size=64, archive=source if source.is_file() else None
        )
        return Split(images, torch.tensor([number[files[p]] for p in paths]), f"{source} ({role})")

    test, half = split(val, "val"), None
    if halve_val:
        test, half = test.divide(len(test) // 2, split_seed)
    return Splits(classes=classes, train=split(train, "train"), val=half, test=test)
