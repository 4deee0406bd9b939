"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), and CIFAR-10.1 v6 (Recht et al. 2018)."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from lightning_modules.data.image_files import flatten, open_image
from lightning_modules.data.splits import Split, Splits, check_path, check_url, from_channels_last
from ra_blocks.core.archives import walk_archive
from ra_blocks.core.arguments import check_bool
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import download_file, unreadable
from ra_blocks.core.limits import MAX_SMALL_SET_BYTES
from ra_blocks.core.tensor_files import read_array

SITE = "https://www.cs.toronto.edu/~kriz/"
CIFAR10_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CIFAR10_1_URL = "https://github.com/modestyachts/CIFAR-10.1/blob/master/datasets/{name}?raw=true"
CIFAR10_1_FILES = {
    "cifar10.1_v6_data.npy": "sha256:2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6",
    "cifar10.1_v6_labels.npy": "sha256:ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448",
}

_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
_PIXELS = 3 * 32 * 32
_NAME_FILES = {"meta", "fine_label_names.txt"}

Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Edition:
    """CIFAR-10 or CIFAR-100: its files in the Python form, and the folders that any form unpacks to."""

    classes: int
    train: tuple[str, ...]
    test: str
    folders: tuple[str, ...]
    md5: str

    @property
    def archive(self) -> str:
        return f"cifar-{self.classes}-python.tar.gz"

    @property
    def batches(self) -> set[str]:
        """The names of the files with images, in the Python and the binary form."""
        return {name + suffix for name in (*self.train, self.test) for suffix in ("", ".bin")}


_CIFAR10 = _Edition(
    10,
    tuple(f"data_batch_{i}" for i in range(1, 6)),
    "test_batch",
    ("cifar-10-batches-py", "cifar-10-batches-bin", "plain_text", "cifar10/plain_text"),
    "c58f30108f718f92721af3b95e74349a",
)
_CIFAR100 = _Edition(
    100,
    ("train",),
    "test",
    ("cifar-100-python", "cifar-100-binary", "cifar100", "cifar100/cifar100"),
    "eb9058c3a382ffc7106e4002c42a8d85",
)


def read_cifar10(
    root: str | Path, *, download: bool = False, url: str | None = None, checksum: str | None = None
) -> Splits:
    """Read CIFAR-10 in its Python, binary or Parquet form.

    Archives are read in place, and pickles are read without running their code.

    Args:
        root: An archive, an unpacked folder, or the folder that holds either.
        download: Whether to fetch the Python archive into `root` if the data is not there.
        url: The address of a mirror to download from, in place of the authors' site.
        checksum: The download's `md5:HEX` or `sha256:HEX`, if it is not the published archive.

    Returns:
        `Splits` with `train` and `test`, whose uint8 images (N, 3, 32, 32) are in memory. A note says so if
        they do not have the published 50,000 and 10,000 images.

    Raises:
        InputError: If the data is missing or damaged, or the download fails.

    Examples:
        These files have the binary layout, with one black image of class 3 in each.

        >>> from pathlib import Path
        >>> from lightning_modules.data import read_cifar10
        >>> Path("cifar10").mkdir()
        >>> for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        ...     _ = Path(f"cifar10/{name}.bin").write_bytes(bytes([3]) + bytes(3 * 32 * 32))
        >>> splits = read_cifar10("cifar10")
        >>> len(splits.train), splits.test.image_shape, splits.classes[splits.test.labels[0]]
        (5, (3, 32, 32), 'cat')
    """
    return _read(_CIFAR10, check_path("data.root", root), download, url, checksum)


def read_cifar100(
    root: str | Path, *, download: bool = False, url: str | None = None, checksum: str | None = None
) -> Splits:
    """Read CIFAR-100, with its 100 fine labels, in its Python, binary or Parquet form.

    Archives are read in place, and pickles are read without running their code.

    Args:
        root: An archive, an unpacked folder, or the folder that holds either.
        download: Whether to fetch the Python archive into `root` if the data is not there.
        url: The address of a mirror to download from, in place of the authors' site.
        checksum: The download's `md5:HEX` or `sha256:HEX`, if it is not the published archive.

    Returns:
        `Splits` with `train` and `test`, whose uint8 images (N, 3, 32, 32) are in memory. The classes are
        named by their numbers if the files do not list the names.

    Raises:
        InputError: If the data is missing or damaged, or the download fails.

    Examples:
        These files have the binary layout, with one image each of coarse label 4 and fine label 72.

        >>> from pathlib import Path
        >>> from lightning_modules.data import read_cifar100
        >>> Path("cifar100").mkdir()
        >>> for name in ("train", "test"):
        ...     _ = Path(f"cifar100/{name}.bin").write_bytes(bytes([4, 72]) + bytes(3 * 32 * 32))
        >>> splits = read_cifar100("cifar100")
        >>> len(splits.classes), splits.test.labels
        (100, tensor([72]))
    """
    return _read(_CIFAR100, check_path("data.root", root), download, url, checksum)


def _locate(edition: _Edition, root: Path) -> Path | None:
    """The archive or the folder that holds the images."""
    if root.is_file():
        return root.parent if root.suffix == ".parquet" else root
    for folder in (root, *(root / name for name in edition.folders)):
        if any((folder / name).is_file() for name in edition.batches) or any(folder.glob("t*-*.parquet")):
            return folder
    archives = (root / edition.archive.replace("python", form) for form in ("python", "binary"))
    return next((archive for archive in archives if archive.is_file()), None)


@file_errors()
def _read(edition: _Edition, root: Path, download: bool, url: str | None, checksum: str | None) -> Splits:
    check_bool("data.download", download)
    source = _locate(edition, root)
    if source is None and not download:
        raise MissingFileError(
            f"{root} {'holds no' if root.exists() else 'does not exist, so there is no'} "
            f"CIFAR-{edition.classes}. "
            "Set data.root to its archive or folder, or add data.download=true. "
            "For class folders of image files, use data=folder."
        )
    if source is None:
        url = check_url("data.url", url or SITE + edition.archive)
        source = download_file(url, root / edition.archive, checksum or f"md5:{edition.md5}")
    files = _files(edition, source)

    def split(role: str, batches: tuple[str, ...]) -> Split:
        parts = [_parse(edition, source, name, files) for name in _file_names(files, role, batches)]
        images, labels = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))
        return Split(images, labels, f"{source} ({role})")

    train, test = split("train", edition.train), split("test", (edition.test,))
    note = (
        f"{source} holds {len(train):,} and {len(test):,} images, "
        "where the published set has 50,000 and 10,000."
    )
    notes = () if (len(train), len(test)) == (50_000, 10_000) else (note,)
    return Splits(classes=_class_names(edition, files), train=train, test=test, notes=notes)


def _files(edition: _Edition, source: Path) -> dict[str, bytes]:
    """The files with images or class names, by their base names."""

    def is_wanted(name: str) -> bool:
        return name in edition.batches | _NAME_FILES or (
            name.endswith(".parquet") and not name.startswith(".")
        )

    if source.is_dir():
        return {
            path.name: path.read_bytes()
            for path in source.iterdir()
            if is_wanted(path.name) and path.is_file()
        }
    with walk_archive(source, "an archive", MAX_SMALL_SET_BYTES) as members:
        named = ((PurePosixPath(member.name).name, member) for member in members)
        return {name: member.open().read() for name, member in named if is_wanted(name)}


def _file_names(files: dict[str, bytes], role: str, batches: tuple[str, ...]) -> list[str]:
    """The files that a split must have, in the form that `files` are in."""
    if not any(name.endswith(".parquet") for name in files):
        suffix = ".bin" if any(name.endswith(".bin") for name in files) else ""
        return [name + suffix for name in batches]
    # The names of Parquet files say how many there are, so none goes missing.
    found = sorted(name for name in files if name.startswith(f"{role}-") and name.endswith(".parquet"))
    total = found[0].removesuffix(".parquet").rpartition("-of-")[2] if found else "00001"
    if total.isdecimal() and len(total) <= 5:
        return [f"{role}-{i:05}-of-{total}.parquet" for i in range(int(total))]
    return found


def _parse(edition: _Edition, source: Path, name: str, files: dict[str, bytes]) -> Arrays:
    """The images (N, 3, 32, 32) and the labels in one of the `files`."""
    if name not in files:
        raise MissingFileError(f"{source} lacks {name}. Is it the whole of CIFAR-{edition.classes}?")
    parse = {"": _parse_pickle, ".bin": _parse_binary, ".parquet": _parse_parquet}[PurePosixPath(name).suffix]
    try:
        images, labels = parse(files[name], edition)
        if images.dtype != np.uint8 or images.shape != (len(labels), 3, 32, 32) or len(labels) == 0:
            raise InputError(f"{images.dtype} images of shape {images.shape} for {len(labels)} labels")
        if labels.min() < 0 or labels.max() >= edition.classes:
            raise InputError(f"its labels run from {labels.min()} to {labels.max()}")
    except ImportError:
        raise InputError(f"Reading {source / name} needs pyarrow. Install the extra `parquet`.") from None
    except Exception as error:  # Damaged pickles fail with nearly every built-in exception.
        expected = f"a part of CIFAR-{edition.classes}"
        if source.is_dir():
            raise unreadable(source / name, expected, error) from None
        raise InputError(f"{name} in {source} is not {expected} ({error}).") from None
    return images, labels.astype(np.int64)


class _Recorded:
    """A placeholder for a NumPy object, which only remembers how the pickle would have built it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        if self.state is None:  # Protocol 5 passes the buffer as an argument.
            data, dtype, shape, order = self.arguments
        else:
            _, shape, dtype, fortran, data = self.state
            order = "F" if fortran else "C"
        kind = np.dtype(dtype.arguments[0])
        if kind.kind not in "ui":
            raise pickle.UnpicklingError(f"it holds an array of {kind}")
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, kind).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    """Runs nothing that a pickle names."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_array_pickle(data: bytes) -> dict[str, Any]:
    """A pickled dictionary of integer arrays and plain values, with text keys."""
    content = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    return content | {key: value.to_array() for key, value in content.items() if isinstance(value, _Recorded)}


def _parse_pickle(data: bytes, edition: _Edition) -> Arrays:
    batch = read_array_pickle(data)
    labels = batch["labels" if edition.classes == 10 else "fine_labels"]
    return batch["data"].reshape(-1, 3, 32, 32), np.asarray(labels)


def _parse_binary(data: bytes, edition: _Edition) -> Arrays:
    label_bytes = 1 if edition.classes == 10 else 2
    if len(data) % (label_bytes + _PIXELS):
        raise InputError("it ends within an image")
    records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + _PIXELS)
    return records[:, label_bytes:].reshape(-1, 3, 32, 32), records[:, label_bytes - 1]


def _parse_parquet(data: bytes, edition: _Edition) -> Arrays:
    from pyarrow import BufferReader, parquet

    table = parquet.ParquetFile(BufferReader(data)).read(use_threads=False)
    images = []
    for row, cell in enumerate(table["img"].to_pylist()):
        with open_image(io.BytesIO(cell["bytes"]), f"in row {row}") as image:
            images.append(np.asarray(flatten(image, 3)))
    labels = np.array(table["label" if edition.classes == 10 else "fine_label"].to_pylist())
    return from_channels_last(np.stack(images)).numpy(), labels


def _class_names(edition: _Edition, files: dict[str, bytes]) -> list[str]:
    """CIFAR-100's names come from its own files, and are numbers where those don't list them."""
    if edition.classes == 10:
        return CIFAR10_CLASSES
    names = files.get("fine_label_names.txt", b"").decode(errors="replace").split()
    if "meta" in files:
        try:
            listed = read_array_pickle(files["meta"])["fine_label_names"]
            names = [name.decode() if isinstance(name, bytes) else name for name in listed]
        except Exception as error:
            raise InputError(f"CIFAR-100's file `meta` is damaged ({error}). Fetch it again.") from None
    return names if len(names) == 100 else [str(label) for label in range(100)]


@file_errors()
def read_cifar10_1(root: str | Path, *, download: bool = False) -> Split:
    """Read CIFAR-10.1 v6, a validation set that leaves all of CIFAR-10 for training.

    Its two `.npy` files are in `root`, or where a clone of the authors' repository has them.
    """
    root = check_path("data.cifar10_1", root)
    check_bool("data.download", download)
    root = root.parent if root.is_file() else root
    places = (root, root / "datasets", root / "CIFAR-10.1" / "datasets")
    arrays = []
    for name, checksum in CIFAR10_1_FILES.items():
        path = next((place / name for place in places if (place / name).is_file()), None)
        if path is None and not download:
            raise MissingFileError(
                f"{root} lacks {name}. Set data.cifar10_1 to the folder that holds it, "
                "or add data.download=true."
            )
        arrays.append(
            read_array(path or download_file(CIFAR10_1_URL.format(name=name), root / name, checksum))
        )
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
