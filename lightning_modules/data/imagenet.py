"""ImageNet (Deng et al. 2009) as `{train,val}/<wnid>/*.JPEG`."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from lightning_modules.data import class_folders
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.data.locations import check_path
from lightning_modules.data.splits import Split, Splits
from ra_blocks.errors import InputError, MissingFileError, file_errors
from ra_blocks.io.text import read_text


def _listed(split: Split, paths: list[str], folder: Path, file_list: str | Path, setting: str) -> Split:
    """The images that a text file names, one `<wnid>/<file>` a line, in its order."""
    rows = {Path(path).relative_to(folder).as_posix(): row for row, path in enumerate(paths)}
    chosen: dict[str, int] = {}
    for number, line in enumerate(read_text(check_path(setting, file_list)).splitlines(), 1):
        if line.strip():
            name = PurePosixPath(line.strip().strip('"').replace("\\", "/")).as_posix()
            if name not in rows:
                raise MissingFileError(
                    f"Line {number} of {file_list} names {name!r}, which is not in {folder}."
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
) -> Splits:
    """Read ImageNet from the folders `{train,val}/<wnid>/*`.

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
    if not (root / "val").is_dir():
        raise MissingFileError(f"{root} has no folder `val`. Unpack ImageNet as {{train,val}}/<wnid>/*.JPEG.")
    folders = {"train": root / "train", "test": root / "val"}
    listings = {
        role: class_folders.list_classes(folder) for role, folder in folders.items() if folder.is_dir()
    }
    classes = class_folders.shared_classes(list(listings.values()))
    splits = {}
    for role, listing in listings.items():
        paths = listing.paths()
        images = ImageFiles(paths, size=size, resize=resize, interpolation=interpolation, rotate=False)
        splits[role] = Split(images, listing.labels(classes), str(listing.folder))
        if file_list := train_list if role == "train" else test_list:
            splits[role] = _listed(splits[role], paths, listing.folder, file_list, f"data.{role}_list")
    return Splits(classes=classes, notes=class_folders.left_out(list(listings.values())), **splits)
