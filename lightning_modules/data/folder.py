"""Any folder of images sorted by class."""

import statistics
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from PIL import ExifTags

from lightning_modules.data import class_folders
from lightning_modules.data.image_files import GREY_MODES, ImageFiles, open_image
from lightning_modules.data.splits import Split, Splits
from ra_blocks.core.arguments import check_number, some_of
from ra_blocks.core.errors import InputError, UnreadableImageError, file_errors

MAX_DEFAULT_SIDE = 224
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= dict.fromkeys(("val", "valid", "validation"), "val")


def _split_folders(root: Path) -> tuple[dict[str, Path], list[str]]:
    """The folder that serves each split, and the names of the folders beside them."""
    found: dict[str, Path] = {}
    unused = []
    for folder in class_folders.subfolders(root):
        role = _ROLES.get(folder.name.lower())
        # A folder of images named `train` is a class, as in a set of vehicles.
        if role is None or not class_folders.subfolders(folder):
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
            grey = grey and image.mode in GREY_MODES
    if not sizes:  # No file can be read, so raise the first one's error.
        return _default_size_and_channels(paths, skips=False)
    size = sizes[0]
    if len(set(sizes)) > 1 or max(size) > MAX_DEFAULT_SIDE:
        side = min(statistics.median_low(map(min, sizes)), MAX_DEFAULT_SIDE)
        size = (side, side)
    return size, 1 if grey else 3


def _held_out(images: Split, share: float | None, seed: int) -> dict[str, Split]:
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
    root = class_folders.existing_folder(root)
    folders, unused = _split_folders(root)
    folders = folders or {"train": root}
    is_lazy = bool(test_only and size and channels)
    unlisted = folders.keys() - {"test"} if is_lazy and "test" in folders else ()
    listings = {
        role: (class_folders.name_classes if role in unlisted else class_folders.list_classes)(path)
        for role, path in folders.items()
    }
    classes = class_folders.shared_classes(list(listings.values()))
    # Reading every header also finds a file that is no image now, and not after days of training.
    defaults = {
        role: _default_size_and_channels(listing.paths(), skip_unreadable)
        for role, listing in listings.items()
        if not is_lazy
    }
    deciding = "train" if "train" in defaults else "test"
    size, channels = size or defaults[deciding][0], channels or defaults[deciding][1]

    splits = {
        role: Split(
            ImageFiles(
                listing.paths(), size=size, channels=channels, resize=resize, interpolation=interpolation
            ),
            listing.labels(classes),
            str(listing.folder),
        )
        for role, listing in listings.items()
        if role not in unlisted
    }
    if "test" not in splits:
        splits = _held_out(splits["train"], test_share, split_seed)
    splits = {"test": splits["test"]} if test_only else splits
    notes = class_folders.left_out(list(listings.values())) + class_folders.order_notes(classes)
    if unused:
        notes += (f"Left out the folder(s) beside the splits in {root}: {some_of(unused, 5)}",)
    return Splits(classes=classes, notes=notes, **splits)
