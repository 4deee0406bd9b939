"""Settings that cannot work are refused in words, when the object is made."""

import errno
import os
import shutil
import traceback

import numpy as np
import pytest
import torch
from support import class_folders, pixels, write_cifar10_1, write_tiny_imagenet

from lightning_modules.data import (
    Augmentation,
    GeneratedPool,
    ImageData,
    Phase,
    Split,
    Splits,
    read_cifar10,
    read_cifar100,
    read_folder,
    read_image_list,
    read_imagenet,
    read_tiny_imagenet,
)
from lightning_modules.data.cifar import read_cifar10_1
from ra_blocks import InputError

DOWNLOADING = [read_cifar10, read_cifar100, read_tiny_imagenet]
READERS = [*DOWNLOADING, read_folder, read_image_list, read_imagenet]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("root", "message"),
    [
        (None, r"data\.root must be the path of a file or folder, not None"),
        (["a", "b"], r"data\.root must be the path .* not \['a', 'b'\]"),
        (True, r"data\.root must be the path .* not True"),
        ("~no-such-user/data", "unknown home folder"),
        (
            "x" * 300,
            "name too long|does not exist|holds neither",
        ),  # pathlib hides the first from Python 3.14.
    ],
    ids=["none", "list", "bool", "home", "long"],
)
def test_a_root_that_is_no_path(read, root, message):
    with pytest.raises(InputError, match=message):
        read(root)


def test_a_folder_named_by_a_number_is_read(tmp_path):
    write_tiny_imagenet(tmp_path / "2024")
    class_folders(tmp_path / "7")
    assert len(read_tiny_imagenet(2024).train) == len(read_folder(7).train) == 12


@pytest.mark.parametrize("read", DOWNLOADING)
def test_download_settings(read, server):
    with pytest.raises(InputError, match=r"data\.download must be true or false, not 'no'"):
        read("data", download="no", url=server.url)
    for url in ("archive.tar.gz", 5):
        with pytest.raises(InputError, match=rf"data\.url must be an address .* not {url!r}"):
            read("data", download=True, url=url)


@pytest.mark.parametrize(
    ("read", "options", "message"),
    [
        (read_imagenet, {"test_list": ["a"]}, r"data\.test_list must be the path"),
        (read_imagenet, {"train_list": True}, r"data\.train_list must be the path"),
        (read_image_list, {"labels": None}, r"data\.labels must be the path"),
        (read_folder, {"channels": 3.0}, r"data\.channels must be 1 or 3, not 3\.0"),
        (read_folder, {"channels": True}, r"data\.channels must be 1 or 3, not True"),
        (read_tiny_imagenet, {"halve_val": "no"}, r"data\.halve_val must be true or false"),
    ],
)
def test_reader_options_of_the_wrong_type(tmp_path, read, options, message):
    with pytest.raises(InputError, match=message):
        read(class_folders(tmp_path, ["train", "val"], count=1), **options)


@pytest.mark.parametrize("labels", [np.array(3), np.array(["cat"] * 10)])
def test_cifar10_1_labels_that_are_no_class_numbers(tmp_path, labels):
    write_cifar10_1(tmp_path)
    np.save("cifar10.1_v6_labels.npy", labels)
    with pytest.raises(InputError, match="where a list of class numbers belongs"):
        read_cifar10_1(tmp_path)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "is an empty list"),
        (True, "must be the path .* not True"),
        ({"path": "a.npz"}, "must be the path .* not {'path'"),
        ([None], "must be the path .* not None"),
        (5, r"=5 matches no \.npz file"),
    ],
)
def test_generated_sources_of_the_wrong_type(sources, message):
    with pytest.raises(InputError, match=rf"data\.generated ?{message}"):
        GeneratedPool(sources)


def test_a_full_cache_is_not_blamed_on_the_pool(monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    np.savez_compressed("pool.npz", image=pixels(2, 8, 8, 1), label=np.arange(2))
    monkeypatch.setattr(shutil, "copyfileobj", fill_disk)
    with pytest.raises(InputError, match=r"Cannot unpack pool\.npz .*No space left.*RA_BLOCKS_CACHE"):
        GeneratedPool("pool.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": 3}, r"data\.phases must be a list, not 3"),
        ({"phases": [{"until": 0.5}]}, r"Each of data\.phases must be a Phase.*not the dict"),
        ({"generated": "pool.npz"}, r"generated must be a GeneratedPool.*not the str 'pool\.npz'"),
        ({"augmentation": {"flip": True}}, "augmentation must be an Augmentation"),
        ({"splits": "digits"}, "splits must be a Splits"),
        ({"augmentation": Augmentation(lighting=0.1)}, r"data\.lighting needs RGB"),
    ],
)
def test_data_module_options(digits, options, message):
    with pytest.raises(InputError, match=message):
        ImageData(**{"splits": digits} | options)


@pytest.mark.parametrize("short_side", ["160", 160.5, -1])
def test_a_phases_short_side(short_side):
    with pytest.raises(InputError, match="short_side must be a whole number"):
        Phase(until=0.5, size=8, batch_size=4, short_side=short_side)


def test_reflect_padding_must_be_narrower_than_the_images(digits):
    too_wide = Augmentation(crop_padding=8, pad_mode="reflect")
    message = r"data\.crop_padding=8 is too wide .* 8×8 px\. Lower it to 7"
    with pytest.raises(InputError, match=message):
        ImageData(digits, augmentation=too_wide)
    with pytest.raises(InputError, match=message):
        too_wide(digits.test.take(torch.arange(2)), torch.Generator())
    for remedy in (Augmentation(crop_padding=7, pad_mode="reflect"), Augmentation(crop_padding=8)):
        images, _ = next(iter(ImageData(digits, augmentation=remedy).train_dataloader()))
        assert images.shape == (128, 1, 8, 8)


def test_splits_of_the_wrong_type():
    images, labels = pixels(2, 1, 8, 8), np.arange(2)
    with pytest.raises(InputError, match="must be tensors, not ndarray and Tensor"):
        Split(images, torch.from_numpy(labels))
    with pytest.raises(InputError, match="must be tensors, not Tensor and ndarray"):
        Split(torch.from_numpy(images), labels)
    with pytest.raises(InputError, match=r"test must be a Split\(images, labels\), not a tuple"):
        Splits(classes=["a", "b"], test=(images, labels))


@pytest.mark.parametrize(
    ("side", "workers"), [(8, 0), (200, 0), (200, 1)], ids=["memory", "stream", "worker"]
)
@pytest.mark.parametrize("kind", [ValueError, OSError])
def test_an_error_in_a_users_store_keeps_its_traceback(side, workers, kind):
    class Store:
        shape = (4, 1, side, side)

        def __getitem__(self, rows):
            raise kind("a bug of the user's")

    split = Split(Store(), torch.arange(4) % 2)
    splits = Splits(classes=["a", "b"], train=split, val=split, test=split)
    with pytest.raises(kind, match="a bug of the user's") as caught:
        list(ImageData(splits, workers=workers).train_dataloader())
    assert type(caught.value) is kind
    assert "raise kind(" in "".join(traceback.format_exception(caught.value))
