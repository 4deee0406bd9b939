"""CIFAR-10.1 v6 (Recht et al. 2018), a validation set that leaves all of CIFAR-10 for training."""

from pathlib import Path

import numpy as np
import torch

from lightning_modules.data.locations import check_path
from lightning_modules.data.splits import Split, from_channels_last
from ra_blocks.core.arguments import check_bool
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import download_file
from ra_blocks.core.tensor_files import read_array

URL = "https://github.com/modestyachts/CIFAR-10.1/blob/master/datasets/{name}?raw=true"
FILES = {
    "cifar10.1_v6_data.npy": "sha256:2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6",
    "cifar10.1_v6_labels.npy": "sha256:ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448",
}


@file_errors()
def read_cifar10_1(root: str | Path, *, download: bool = False) -> Split:
    """Read the two `.npy` files from `root`, or from where a clone of the authors' repository has them."""
    root = check_path("data.cifar10_1", root)
    check_bool("data.download", download)
    root = root.parent if root.is_file() else root
    places = (root, root / "datasets", root / "CIFAR-10.1" / "datasets")
    arrays = []
    for name, checksum in FILES.items():
        path = next((place / name for place in places if (place / name).is_file()), None)
        if path is None and not download:
            raise MissingFileError(
                f"{root} lacks {name}. Set data.cifar10_1 to the folder that holds it, "
                "or add data.download=true."
            )
        arrays.append(read_array(path or download_file(URL.format(name=name), root / name, checksum)))
    images, labels = arrays
    if labels.ndim != 1 or labels.dtype.kind not in "uif":
        raise InputError(
            f"CIFAR-10.1 in {root} has {labels.dtype} labels of shape {labels.shape}, "
            "where a list of class numbers belongs. Fetch it again."
        )
    if images.dtype != np.uint8 or images.shape != (len(labels), 32, 32, 3):
        raise InputError(
            f"CIFAR-10.1 in {root} has {images.dtype} images {images.shape} for {len(labels)} labels. "
            "Fetch it again."
        )
    return Split(
        from_channels_last(images), torch.from_numpy(labels.astype(np.int64)), f"CIFAR-10.1 v6 in {root}"
    )
