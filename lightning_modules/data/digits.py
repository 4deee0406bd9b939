"""Three sets of digits.

scikit-learn's are by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository). MNIST (LeCun, Cortes and
Burges) and SVHN (Netzer et al. 2011) are read through torchvision.
"""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import datasets

from lightning_modules.data.splits import Split, Splits, check_path
from ra_blocks.core.archives import damage_errors, read_gzip
from ra_blocks.core.arguments import check_bool, check_int, check_size
from ra_blocks.core.errors import InputError, MissingFileError, file_errors, first_line
from ra_blocks.core.limits import MAX_SMALL_SET_BYTES

_DIGITS = [str(digit) for digit in range(10)]
_PARSER_ERRORS = (Exception,)  # torchvision and SciPy report damage as nearly every built-in exception.


@functools.cache
def _embedded() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images, digits.target


def read_digits(*, size: int | Sequence[int] = 8, split_seed: int = 0) -> Splits:
    """Read scikit-learn's embedded greyscale digits, which need no download.

    Args:
        size: The size to scale the 8×8 images to, as one side or (height, width), up to 512. Enlarge them
            for a network that downsamples a lot.
        split_seed: The seed that chooses the test images, in proportion to the classes.

    Returns:
        `Splits` with 1,437 training and 360 test images, as uint8 (N, 1, height, width) in memory.

    Examples:
        >>> from lightning_modules.data import read_digits
        >>> splits = read_digits(size=16)
        >>> len(splits.train), len(splits.test), splits.test.image_shape
        (1437, 360, (1, 16, 16))
    """
    size = check_size("data.size", size)
    check_int("For digits, data.size", max(size), 1, 512)
    ink, labels = map(torch.tensor, _embedded())
    images = F.interpolate(ink.float()[:, None] / 16, size, mode="bilinear")
    everything = Split((images * 255).round().byte(), labels, "scikit-learn's digits")
    train, test = everything.divide(360, split_seed)
    return Splits(classes=_DIGITS, train=train, test=test)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"Cannot download {name} ({first_line(error)}). Fetch its files yourself, into data.root."
        ) from None


def _find(root: Path, folders: tuple[str, ...], *names: str) -> Path:
    found = next((p for folder in folders for name in names if (p := root / folder / name).is_file()), None)
    if found is None:
        raise MissingFileError(f"{root} has no {names[0]}. Check data.root, or add data.download=true.")
    return found


def _mnist_array(root: Path, name: str) -> Tensor:
    spellings = [spelt + suffix for spelt in (name, name.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    path = _find(root, ("", "raw", "MNIST/raw", "mnist"), *spellings)
    read = datasets.mnist.read_image_file if "images" in name else datasets.mnist.read_label_file
    with tempfile.TemporaryDirectory() as folder:  # torchvision takes only the path of an unpacked file.
        plain = Path(folder, name) if path.suffix == ".gz" else path
        if plain != path:
            plain.write_bytes(read_gzip(path, "an MNIST file", MAX_SMALL_SET_BYTES))
        with damage_errors(path, "an MNIST file", _PARSER_ERRORS):
            return read(str(plain))


@file_errors()
def read_mnist(root: str | Path, *, download: bool = False) -> Splits:
    """Read MNIST from its four published files, packed or not.

    Args:
        root: The folder that holds them, or the one in which torchvision made `MNIST/raw`.
        download: Whether torchvision should fetch them into `root` if they are not there.

    Returns:
        `Splits` with `train` and `test`, as uint8 (N, 1, 28, 28) in memory.

    Raises:
        InputError: If a file is missing or damaged, or the download fails.

    Examples:
        >>> import struct
        >>> from pathlib import Path
        >>> from lightning_modules.data import read_mnist
        >>> for split in ("train", "t10k"):
        ...     _ = Path(f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i1568x", 2051, 2, 28, 28))
        ...     _ = Path(f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i2B", 2049, 2, 7, 1))
        >>> test = read_mnist(".").test
        >>> test.image_shape, test.labels
        ((1, 28, 28), tensor([7, 1]))
    """
    root = check_path("data.root", root)
    check_bool("data.download", download)

    def split(prefix: str, role: str) -> Split:
        images, labels = (
            _mnist_array(root, f"{prefix}-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1")
        )
        return Split(images[:, None], labels, f"MNIST in {root} ({role})")

    try:
        return Splits(classes=_DIGITS, train=split("train", "train"), test=split("t10k", "test"))
    except MissingFileError:
        if not download:
            raise
    with _downloading("MNIST"):
        datasets.MNIST(root, download=True)
    return read_mnist(root)


class _AnySVHN(datasets.SVHN):
    def _check_integrity(self) -> bool:
        """A subset in the same format will do. A download's checksum is still tested."""
        return True


@file_errors()
def read_svhn(root: str | Path, *, download: bool = False) -> Splits:
    """Read SVHN's cropped digits, without its `extra` set. The digit 0, stored as 10, gets the label 0.

    Args:
        root: The folder that holds `train_32x32.mat` and `test_32x32.mat`.
        download: Whether torchvision should fetch them into `root` if they are not there.

    Returns:
        `Splits` with `train` and `test`, as uint8 (N, 3, 32, 32) in memory.

    Raises:
        InputError: If a file is missing or damaged, or the download fails.

    Examples:
        >>> import numpy, scipy.io
        >>> from lightning_modules.data import read_svhn
        >>> content = {"X": numpy.zeros((32, 32, 3, 2), "uint8"), "y": [[10], [3]]}
        >>> for split in ("train", "test"):
        ...     scipy.io.savemat(f"{split}_32x32.mat", content)
        >>> read_svhn(".").test.labels
        tensor([0, 3])
    """
    root = check_path("data.root", root)
    check_bool("data.download", download)

    def split(role: str) -> Split:
        name, folders = f"{role}_32x32.mat", ("", "SVHN", "svhn")
        if download and not any((root / folder / name).is_file() for folder in folders):
            with _downloading("SVHN"):
                datasets.SVHN(root, role, download=True)
        path = _find(root, folders, name)
        with damage_errors(path, "an SVHN file", _PARSER_ERRORS):
            found = _AnySVHN(path.parent, role)
        return Split(torch.from_numpy(found.data).contiguous(), torch.from_numpy(found.labels), str(path))

    return Splits(classes=_DIGITS, train=split("train"), test=split("test"))
