"""Input past the limits that docs/reference.md states."""

import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import (
    cifar_files,
    save_image,
    write_archive,
)

from lightning_modules.data import GeneratedPool, read_cifar10, read_tiny_imagenet
from lightning_modules.data.image_files import ImageFiles
from ra_blocks import NetworkSpec, RaNet, load_model
from ra_blocks.core.text import read_yaml
from ra_blocks.search import open_table


def test_a_network_too_large(ra):
    with pytest.raises(ValueError, match="over the limit of 5,000,000,000"):
        RaNet(NetworkSpec(depths=[1000], widths=[30_000]))
    ra("train", "data.size=4000", fails="from 1 to 512")


def test_images_too_large_or_too_thin():
    save_image(Path("big.png"))
    data = Path("big.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    Path("big.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    Image.new("L", (60_000, 1)).save("thin.png")
    for name, message in (("big.png", "raise PIL.Image.MAX_IMAGE_PIXELS"), ("thin.png", "too thin")):
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            ImageFiles([name], size=224)[torch.tensor([0])]


@pytest.mark.parametrize("read", [read_cifar10, open_table])
def test_an_archive_that_claims_too_much(read):
    entry = tarfile.TarInfo("cifar10.jsonl")
    entry.size = 2**36
    Path("big.tar").write_bytes(entry.tobuf() + bytes(4096))
    with pytest.raises(ValueError, match="over the limit of"):
        read("big.tar")


@pytest.mark.parametrize("read", [load_model, read_tiny_imagenet, GeneratedPool])
def test_a_zip_file_that_claims_too_much(read):
    with zipfile.ZipFile("big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("image.npy", b"x")
        archive.filelist[0].file_size = 2**41
    with pytest.raises(ValueError, match="over the limit of"):
        read("big.zip")


def test_an_archive_writes_nowhere(tmp_path):
    Path("in/side").mkdir(parents=True)
    files = {f"../{name}": content for name, content in cifar_files(10, "binary").items()}
    write_archive(Path("in/side/c.tar.gz"), files | {f"{tmp_path}/escaped": b"x"})
    assert len(read_cifar10("in/side/c.tar.gz").train) == 40
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["c.tar.gz"]


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (NetworkSpec.load, '{"depths":' + "[" * 70 + "]" * 70 + "}"),
        (read_yaml, "a: " + "[" * 100 + "]" * 100),
        (read_yaml, "a: &a [*a]"),
        (read_yaml, "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))),
    ],
    ids=["json", "yaml", "circle", "aliases"],
)
def test_nesting(read, text):
    Path("deep").write_text(text)
    with pytest.raises(ValueError, match="over the limit of 64 levels"):
        read("deep")
