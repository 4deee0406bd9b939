"""Input that could be read in a way that its owner does not expect."""

import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY_MODEL, class_folders, linear_model, pixels, random_images, write_pool
from torchvision.transforms import functional

from lightning_modules.data import (
    Augmentation,
    GeneratedPool,
    ImageData,
    generated,
    read_folder,
    read_image_list,
)
from lightning_modules.data.cifar import CIFAR10_CLASSES
from lightning_modules.data.transforms import rotated
from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.datasets import DataConfig
from ra_blocks import InputError, NetworkSpec, evaluate
from ra_blocks.core.text import read_json, read_yaml
from ra_blocks.search import load_space


def deep_folder(root, bits, shift=0):
    for seed, path in enumerate(sorted(class_folders(Path(root), suffix="tif").glob("*/*/*"))):
        values = pixels(8, 8, seed=seed + shift).astype(np.uint32) * (2**bits - 1) // 255
        Image.fromarray((values >> 4 * (path.parent.name == "cat")).astype(np.uint16)).save(path)
    return root


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_the_bit_depth_is_that_of_the_whole_folder(bits):
    test = read_folder(deep_folder("d", bits)).test
    assert [int(test.take(torch.arange(6) + start).max()) for start in (0, 6)] == [16, 255]
    assert read_folder("d", bits=16).test.take(torch.arange(12)).max() == round((2**bits - 1) / 257)
    with pytest.raises(InputError, match=f"data.bits={bits}"):
        read_folder("d", bits=9)


def test_an_evaluation_keeps_the_runs_bit_depth(ra):
    short = [*TINY_MODEL, "trainer.max_steps=1", "eval.suite=pgd", "output_dir=run"]
    assert "as 12-bit" in ra("train", "data=folder", f"data.root={deep_folder('d', 12)}", *short).out
    command = ["eval", "checkpoint=run", "suite=pgd", "steps=1", "checks=none"]
    assert "as 12-bit" in ra(*command, f"data.root={deep_folder('dim', 10, 50)}").out
    ra(*command, f"data.root={deep_folder('deep', 14, 100)}", fails="data.bits=14")


def test_twelve_bit_colour_is_refused():
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(struct.pack(">B3H", 0, 4095, 2000, 0)))
    (class_folders(Path("d")) / "test/cat/0.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b"")
    )
    with pytest.raises(InputError, match="12-bit colour"):
        read_folder("d")


def test_a_class_that_a_split_lacks_is_named(digits):
    test = digits.test.subset((digits.test.labels != 7).nonzero()[:, 0], "no sevens")
    splits = type(digits)(classes=digits.classes, train=digits.train, test=test)
    assert ImageData(splits).notes == ("The test split has no image of 1 class(es): '7'.",)
    assert not ImageData(digits).notes


@pytest.mark.parametrize(
    ("classes", "words", "flips"),
    [
        (["left", "right"], [], False),
        (["left", "right"], ["data.flip=true"], True),
        (CIFAR10_CLASSES, [], True),
        (CIFAR10_CLASSES, ["data.flip=false"], False),
        (["n01440764", "n01443537"], [], True),
    ],
)
def test_a_folder_is_flipped_only_if_its_classes_are_known(classes, words, flips):
    class_folders(Path("d"), classes=classes, count=2)
    config = DataConfig.parse(load_config("train", ["data=folder", "data.root=d", *words])["data"])
    assert config.build(0).augmentation.describe() == (
        "crop with an eighth of padding, flip" if flips else "none"
    )


def test_an_accuracy_that_is_only_the_majoritys_share():
    model, images = linear_model(16, 2), random_images(100, 1, 4, 4)
    options = {"eps": 0.01, "suite": "pgd", "checks": "none"}
    model[1].bias.data -= model(images).median(0).values.detach()
    assert not evaluate(model, images, model(images).argmax(1), **options).warnings
    model[1].bias.data[0] += 100
    (warning,) = evaluate(model, images, (torch.arange(100) < 2).long(), **options).warnings
    assert "98.0% is no better than always answering class 0" in warning


def test_a_repeated_key_is_refused():
    Path("spec.json").write_text('{"depths": [1], "widths": [8], "depths": [2]}')
    Path("space.yaml").write_text("base: ra_wrn_tiny\nchoices:\n  depth1: [1, 2]\n  depth1: [3]\n")
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/a.yaml").write_text("# @package _global_\nseed: 1\nseed: 2\n")
    for read, key in [
        (lambda: NetworkSpec.load("spec.json"), "depths"),
        (lambda: load_space("space.yaml"), "depth1"),
        (lambda: load_config("train", ["experiment=a"], "mine"), "seed"),
    ]:
        with pytest.raises(InputError, match=f"'{key}' is repeated"):
            read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "windows-1252"])
@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_text_is_the_same_however_it_was_saved(read, encoding):
    bom = "\ufeff" if "16" in encoding else ""
    Path("saved").write_text(bom + '{"name": "cœur €",\n "size": 3}\n', encoding, newline="\r\n")
    assert read("saved") == {"name": "cœur €", "size": 3}


def test_an_empty_file_is_no_undecodable_one(caplog):
    Path("empty.yaml").touch()
    assert read_yaml("empty.yaml") == {} and not caplog.records


def test_numbers_are_read_as_people_type_them():
    Path("space.yaml").write_text("base: ra_wrn_tiny\nchoices: {width1: [016, 024], bn_momentum: [1e-2, .1]}")
    choices = load_space("space.yaml").choices
    assert list(choices["width1"]) == [16, 24] and list(choices["bn_momentum"]) == [0.01, 0.1]


def test_a_padded_number_in_a_command_is_never_octal(ra):
    """Hydra's grammar makes text of it, which a user's own key may want."""
    ra("train", "data.batch_size=016", fails="must be a whole number of at least 1, not '016'")


@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_an_accent_is_found_however_it_is_stored(stored, typed):
    root = class_folders(Path(unicodedata.normalize(stored, "été")))
    shutil.copy(root / "test/cat/0.png", root / unicodedata.normalize(stored, "café.png"))
    (root / "labels.csv").write_text(unicodedata.normalize(typed, "file,label\ncafé.png,1\n"), "utf-8")
    assert read_image_list(unicodedata.normalize(typed, "été")).test.labels.tolist() == [1]


def test_limits_are_named_as_limits(ra, monkeypatch):
    ra("design", "params=5.1B", "output=big.json", fails="over the limit")
    assert not Path("big.json").exists()
    with pytest.raises(InputError, match="1×4097 px are over the limit"):
        evaluate(linear_model(4097, 2), torch.rand(2, 1, 1, 4097), torch.arange(2), eps=0.1)
    monkeypatch.setattr(generated, "MAX_POOL_BYTES", 100)
    np.savez_compressed("packed.npz", **np.load(write_pool("pool.npz")))
    with pytest.raises(InputError, match=r"^\S*packed\.npz unpacks to .* over the limit"):
        GeneratedPool("packed.npz")


@pytest.mark.parametrize("size", [(32, 32), (20, 33)])
def test_rotation_is_torchvisions(size):
    images, degrees = random_images(3, 3, *size), [-14.2, 3.3, 11.9]
    theirs = torch.stack([functional.rotate(*pair) for pair in zip(images, degrees, strict=True)])
    assert (rotated(images, torch.tensor(degrees)) != theirs).float().mean() < 0.002  # Ties in rounding.


def test_each_image_is_turned_by_its_own_angle_within_the_limit():
    line = torch.zeros(200, 1, 65, 65, dtype=torch.uint8).index_fill(2, torch.tensor(32), 255)
    turned = Augmentation(rotation=15)(line, torch.Generator().manual_seed(0))
    degrees = ((turned[:, 0, :, 60].argmax(1) - 32) / 28).atan().rad2deg()
    assert -16.5 < degrees.min() < -13 and 13 < degrees.max() < 16.5 and degrees.mean().abs() < 2
