import hashlib
import pickle
import shutil

import numpy as np
import pytest
import support
import torch
from support import WEB_PAGE, cifar_arrays, cifar_files, write_archive, write_files

from lightning_modules.data import cifar as cifar10_1
from lightning_modules.data import read_cifar10, read_cifar100, read_tiny_imagenet
from lightning_modules.data.cifar import read_array_pickle, read_cifar10_1
from ra_blocks import InputError

READERS = {10: read_cifar10, 100: read_cifar100}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["python", "binary", "parquet"])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_of_cifar_gives_the_same_images(tmp_path, classes, form, packed):
    files, archive = cifar_files(classes, form), tmp_path / f"cifar-{classes}-{form}.tar.gz"
    source = (
        write_archive(archive, files)
        if packed
        else write_files(tmp_path, files) / next(iter(files)).split("/")[0]
    )
    for root in [source] if packed and form == "parquet" else [source, tmp_path]:
        splits = READERS[classes](root)
        assert len(splits.classes) == classes and "published set has 50,000" in splits.notes[0]
        for split, (images, labels) in zip((splits.train, splits.test), cifar_arrays(classes), strict=True):
            assert np.array_equal(split.images, images) and np.array_equal(split.labels, labels)


def test_pickles_of_python_2_and_of_every_later_protocol():
    # As Python 2 wrote {"data": array([[1, 200]], uint8)}: text and bytes are both plain strings.
    python2 = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x02\x01\xc8tbs."
    )
    later = [pickle.dumps({b"data": np.array([[1, 200]], np.uint8)}, protocol) for protocol in (2, 3, 4, 5)]
    assert [read_array_pickle(data)["data"].tolist() for data in (python2, *later)] == [[[1, 200]]] * 5


def test_a_download_is_checked_and_kept(server, tmp_path):
    archive = write_archive(server.folder / "c.tar.gz", cifar_files(10, "python"))
    options = {"download": True, "url": f"{server.url}/c.tar.gz"}
    checksum = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
    assert len(read_cifar10("data", checksum=checksum, **options).train) == 40
    archive.unlink()
    assert len(read_cifar10("data", **options).train) == 40


@pytest.mark.parametrize(
    ("name", "cause"),
    [("cut.tar.gz", "bytes with md5"), ("in.html", "a web page"), ("gone", "HTTP Error 404")],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, name, cause):
    write_files(server.folder, {"cut.tar.gz": b"\x1f\x8b", "in.html": WEB_PAGE})
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_cifar10("data", download=True, url=f"{server.url}/{name}")
    assert list(tmp_path.glob("data/*")) == []


def test_cifar10_1(server, monkeypatch):
    support.write_cifar10_1(server.folder)
    checksums = {
        p.name: f"sha256:{hashlib.sha256(p.read_bytes()).hexdigest()}"
        for p in sorted(server.folder.iterdir())
    }
    monkeypatch.setattr(cifar10_1, "CIFAR10_1_FILES", checksums)
    monkeypatch.setattr(cifar10_1, "CIFAR10_1_URL", server.url + "/{name}")
    with pytest.raises(FileNotFoundError, match="v6_data"):
        read_cifar10_1("data")
    split = read_cifar10_1("data", download=True)
    assert np.array_equal(split.images.permute(0, 2, 3, 1), support.pixels(10, 32, 32, 3))
    assert split.labels.dtype == torch.int64


def test_tiny_imagenet_from_its_folder_and_its_zip(tmp_path):
    top = support.write_tiny_imagenet(tmp_path / "plain")
    shutil.make_archive(tmp_path / "zipped/tiny-imagenet-200", "zip", top.parent)
    plain, zipped = read_tiny_imagenet(top.parent), read_tiny_imagenet(tmp_path / "zipped")
    assert (
        plain.classes == ["n01", "n05", "n09"] and plain.train.labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    )
    assert plain.val.labels.bincount().tolist() == plain.test.labels.bincount().tolist() == [2, 2, 2]
    assert not set(plain.val.rows.tolist()) & set(plain.test.rows.tolist())
    for name, split in plain.present().items():
        assert torch.equal(split.in_memory().images, zipped.present()[name].in_memory().images)
    assert read_tiny_imagenet(top, halve_val=False).test.labels[:3].tolist() == [
        2,
        0,
        0,
    ]  # val_0, val_1, val_10

    (top / "val/images/val_3.JPEG").rename(top / "val/images/extra.JPEG")
    with pytest.raises(InputError, match=r"extra\.JPEG is not listed"):
        read_tiny_imagenet(top)
    (archive := tmp_path / "zipped/tiny-imagenet-200.zip").write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"200\.zip is cut short"):
        read_tiny_imagenet(archive)


@pytest.mark.parametrize(("separator", "encoding"), [(";", "utf-8-sig"), (",", "utf-16"), ("\t", "utf-8")])
def test_annotations_as_a_spreadsheet_saves_them(tmp_path, separator, encoding):
    path = support.write_tiny_imagenet(tmp_path) / "val/val_annotations.txt"
    expected = read_tiny_imagenet(tmp_path).test.labels.tolist()
    rows = [separator.join(f'"{cell}"' for cell in line.split()) for line in path.read_text().splitlines()]
    path.write_bytes("\r\n\r\n".join(rows).encode(encoding))
    assert read_tiny_imagenet(tmp_path).test.labels.tolist() == expected
