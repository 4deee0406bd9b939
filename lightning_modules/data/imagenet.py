"""ImageNet (Deng et al. 2009) in class folders, as it unpacks, or as Kaggle has it."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from lightning_modules.data import class_folders
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.imagenet_labels import list_flat
from lightning_modules.data.locations import check_path
from lightning_modules.data.splits import Split, Splits
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.text import read_text

_KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")
_TEST_FOLDERS = ("val", "ILSVRC2012_img_val")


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


def _list_val(val: Path) -> class_folders.Listing:
    if class_folders.subfolders(val):
        return class_folders.list_classes(val)
    # The labels lie beside `val` or in it. In Kaggle's layout, they can also be in any of its folders above.
    parents = val.absolute().parents
    levels = len(_KAGGLE_FOLDERS) + 1 if parents[0].name == _KAGGLE_FOLDERS[-1] else 1
    return list_flat(val, [*reversed(parents[:levels]), val])


def _listed(split: Split, listing: class_folders.Listing, file_list: str | Path, setting: str) -> Split:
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
    root = class_folders.existing_folder(root)
    val = _find_val(root)
    train = val.with_name("train")
    list_train = class_folders.name_classes if test_only else class_folders.list_classes
    listings = {"train": list_train(train)} if train.is_dir() else {}
    listings["test"] = _list_val(val)
    classes = class_folders.shared_classes(list(listings.values()))
    splits = {}
    for role, listing in listings.items():
        if test_only and role != "test":
            continue
        paths = listing.paths()
        images = ImageFiles(paths, size=size, resize=resize, interpolation=interpolation, rotate=False)
        splits[role] = Split(images, listing.labels(classes), str(listing.folder))
        if file_list := train_list if role == "train" else test_list:
            splits[role] = _listed(splits[role], listing, file_list, f"data.{role}_list")
    return Splits(classes=classes, notes=class_folders.left_out(list(listings.values())), **splits)
