import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from support import WEB_PAGE, class_folders, pixels, save_image, write_tiny_imagenet

from lightning_modules.data import ImageData, read_folder, read_image_list, read_imagenet, read_tiny_imagenet
from lightning_modules.data.image_files import open_image
from ra_blocks import InputError

# "œ" and "€" are where Windows-1252 differs from Latin-1. Short texts mislead decoders that guess.
NAMES_AND_ENCODINGS = [(name, "windows-1252") for name in ("café", "Größe", "cœur€", "ñ")]
NAMES_AND_ENCODINGS += [(name, "utf-8") for name in ("é", "猫", "кот", "γάτα", "قطة", "고양이")]


def everything(split):
    return split.take(torch.arange(len(split)))


def test_pixels_and_labels_arrive_unchanged(tmp_path):
    splits = read_folder(class_folders(tmp_path, size=(6, 9)))
    assert splits.classes == ["cat", "dog"] and splits.test.labels.tolist() == [0] * 6 + [1] * 6
    assert np.array_equal(everything(splits.test)[7].permute(1, 2, 0), pixels(6, 9, 3, seed=1101))
    assert ImageData(splits).train_split.images.dtype == torch.uint8


def test_files_as_people_keep_them(tmp_path):
    red, folder = Image.new("RGB", (16, 16), (255, 0, 0)), tmp_path / "test" / "naïve café"
    class_folders(tmp_path, classes=["naïve café", "z"], size=(16, 16), count=1)
    shutil.rmtree(folder)
    folder = folder.with_name(unicodedata.normalize("NFD", folder.name))
    (folder / "deeper").mkdir(parents=True)
    red.resize((40, 23)).save(folder / "0 large é.JPG", "JPEG")
    red.save(folder / "1.JPEG", "PNG")
    red.convert("CMYK").save(folder / "2.jpg")
    red.convert("P").save(folder / "3.gif")
    red.save(folder / "4 no extension", "PNG")
    Image.new("L", (16, 16), 100).save(folder / "5.png")
    Image.new("RGBA", (16, 16), (9, 9, 9, 0)).save(folder / "6.png")
    Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)).save(folder / "7.png")
    sideways, exif = Image.new("RGB", (16, 16)), Image.Exif()
    sideways.paste((255, 255, 255), (0, 0, 8, 16))
    exif[0x0112] = 6  # Shown turned clockwise, so the left half is the top.
    sideways.save(folder / "deeper" / "8.jpg", exif=exif)
    for junk in (
        ".DS_Store",
        "Thumbs.db",
        "._1.JPEG",
        "notes.txt",
        "../../__MACOSX/x/y.png",
        "../.cache/a.png",
    ):
        (folder / junk).parent.mkdir(parents=True, exist_ok=True)
        (folder / junk).write_bytes(b"junk")

    splits = read_folder(tmp_path)
    images = everything(splits.test)[:9].float()
    colours = torch.tensor([[255.0, 0, 0]] * 5 + [[100] * 3, [255] * 3, [100] * 3])
    torch.testing.assert_close(images[:8].mean((2, 3)), colours, atol=3, rtol=0)
    assert images[8, :, :7].min() > 240 and images[8, :, 9:].max() < 15
    assert splits.classes == ["naïve café", "z"] and len(splits.test) == 10
    assert len(splits.notes) == 1 and "1 file(s)" in splits.notes[0] and "notes.txt" in splits.notes[0]


def test_size_and_channels_come_from_the_images(tmp_path):
    for index, size in enumerate([(20, 30), (24, 24), (500, 400), (26, 90), (22, 22), (28, 40)]):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("L", size).save(folder / f"{index}.png")
    assert read_folder(tmp_path, test_share=1).test.image_shape == (1, 24, 24)
    assert everything(read_folder(tmp_path, size=[8, 12], channels=3, test_share=1).test).shape == (
        6,
        3,
        8,
        12,
    )


@pytest.mark.parametrize(
    ("folders", "serves"),
    [
        (("train", "val"), {"train": "train", "test": "val"}),
        (("Train", "valid", "TEST"), {"train": "Train", "val": "valid", "test": "TEST"}),
        (("test",), {"test": "test"}),
    ],
)
def test_which_folder_serves_what(tmp_path, folders, serves):
    splits = read_folder(class_folders(tmp_path, folders)).present()
    assert {name: split.origin for name, split in splits.items()} == {
        k: str(tmp_path / v) for k, v in serves.items()
    }


def test_without_split_folders_the_split_is_seeded_and_disjoint(tmp_path):
    root = class_folders(tmp_path, ["all"], ["car", "train"], count=25) / "all"
    one, again, other = (read_folder(root, split_seed=seed).with_validation(4) for seed in (0, 0, 1))
    assert one.val.labels.bincount().tolist() == [2, 2]
    assert sorted(torch.cat([split.rows for split in one.present().values()]).tolist()) == list(range(50))
    assert torch.equal(one.test.rows, again.test.rows) and not torch.equal(one.test.rows, other.test.rows)


def test_a_split_may_lack_classes_and_keeps_their_numbers(tmp_path):
    class_folders(tmp_path, ["train", "val", "test"], "abc", count=1)
    shutil.rmtree(tmp_path / "val/b")
    (tmp_path / "test/a/0.png").unlink()
    assert [split.labels.tolist() for split in read_folder(tmp_path).present().values()] == [
        [0, 1, 2],
        [0, 2],
        [1, 2],
    ]
    ordered = read_folder(tmp_path, classes=["c", "unseen", "a", "b"])
    assert ordered.classes[0] == "c" and ordered.train.labels.tolist() == [2, 3, 0]
    with pytest.raises(InputError, match=r"has 'b', which data\.classes lacks"):
        read_folder(tmp_path, classes=["c", "a"])


def test_splits_under_other_names(tmp_path):
    folders = {"train_dir": "Final_Training/Images", "test_dir": "Final_Test/Images"}
    root = class_folders(tmp_path / "signs", folders.values())
    with pytest.raises(InputError, match=" ".join(f"data.{key}={name}" for key, name in folders.items())):
        read_folder(root)
    splits = read_folder(root, **folders)
    assert (splits.train.origin, splits.test.origin) == tuple(str(root / name) for name in folders.values())
    inner = (root / folders["test_dir"]).rename(root / folders["train_dir"] / "later")
    splits = read_folder(inner.parent, test_dir="later")
    assert (splits.classes, len(splits.train), splits.test.origin) == (["cat", "dog"], 12, str(inner))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "test/cat/3.png").write_bytes(WEB_PAGE), r"test/cat/3\.png \(not an image"),
        (
            lambda root: (p := root / "train/dog/1.png").write_bytes(p.read_bytes()[:90]),
            r"train/dog/1\.png \(.*truncated",
        ),
        (lambda root: (root / "train/cat/phone.HEIC").write_bytes(b"ftyp"), r"phone\.HEIC \(not an image"),
        (lambda root: (root / "train/cat/link.png").symlink_to("gone"), r"link\.png \(.*No such file"),
        (lambda root: (root / "train/cat/loop").symlink_to(root / "train/cat"), "leads back"),
        (lambda root: (root / "train/bird").mkdir(), "'bird' has no images"),
        (lambda root: (root / "test/dog").rename(root / "test/dogs"), "test has 'dogs', which .*train lacks"),
        (lambda root: save_image(root / "train/stray.png"), r"stray\.png is in no class"),
        (lambda root: save_image(root / "val/flat.png"), "val has no class folders"),
        (lambda root: [shutil.rmtree(root / split / "dog") for split in ("train", "test")], "two classes"),
    ],
)
def test_faults_are_named(tmp_path, damage, message):
    damage(class_folders(tmp_path))
    with pytest.raises(InputError, match=message):
        ImageData(read_folder(tmp_path))


def test_imagenet_is_cropped_as_torchvision_does(tmp_path):
    from torchvision import datasets, transforms

    class_folders(tmp_path, ["train", "val"], ["n02", "n01"], count=2, size=(300, 411), suffix="JPEG")
    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    images, labels = zip(*datasets.ImageFolder(tmp_path / "val", steps), strict=True)
    test = read_imagenet(tmp_path).test
    assert torch.equal(everything(test), torch.stack(images)) and test.labels.tolist() == list(labels)

    (tmp_path / "ids.txt").write_text("n02/1.JPEG\r\n\r\nn01\\0.JPEG \r\n", encoding="utf-16")
    listed = read_imagenet(tmp_path, test_list="ids.txt").test
    assert listed.labels.tolist() == [1, 0] and torch.equal(everything(listed)[0], images[3])
    (tmp_path / "ids.txt").write_text("n02/1.JPEG\nn02/9.JPEG")
    with pytest.raises(FileNotFoundError, match=r"Line 2 of ids\.txt"):
        read_imagenet(tmp_path, test_list="ids.txt")


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nb c.png,7\na.png,0\n",
        '\ufeffMy images\r\nLabel;File\r\n\r\n7;"b c.png"\r\n0; a.png\r\n;\r\n',
    ],
)
def test_an_image_list(tmp_path, table):
    for seed, name in enumerate(["a.png", "b c.png"]):
        save_image(tmp_path / name, seed=seed)
    (tmp_path / "labels.csv").write_bytes(table.encode())
    test = read_image_list(tmp_path, size=8, resize=None).test
    assert test.labels.tolist() == [7, 0] and np.array_equal(
        everything(test)[1].permute(1, 2, 0), pixels(8, 8, 3)
    )
    (tmp_path / "labels.csv").write_bytes(table.replace("7", "cat").encode())
    with pytest.raises(InputError, match=r"Line \d.*'cat'"):
        read_image_list(tmp_path)


@pytest.mark.parametrize(("name", "encoding"), NAMES_AND_ENCODINGS)
def test_a_label_list_with_names_beyond_ascii(tmp_path, name, encoding):
    save_image(tmp_path / f"{name}.png", seed=4)
    (tmp_path / "labels.csv").write_bytes(f"file,label\r\n{name}.png,3\r\n".encode(encoding))
    test = read_image_list(tmp_path, size=8, resize=None).test
    assert test.labels.tolist() == [3]
    assert np.array_equal(everything(test)[0].permute(1, 2, 0), pixels(8, 8, 3, seed=4))


@pytest.mark.parametrize(("name", "encoding"), NAMES_AND_ENCODINGS)
def test_an_imagenet_list_with_names_beyond_ascii(tmp_path, name, encoding):
    class_folders(tmp_path, ["val"], ["n01", "n02"], count=1)
    save_image(tmp_path / f"val/n02/{name}.png", seed=4)
    (tmp_path / "ids.txt").write_bytes(f"n02/{name}.png\r\n".encode(encoding))
    test = read_imagenet(tmp_path, size=8, resize=None, test_list="ids.txt").test
    assert test.labels.tolist() == [1]
    assert np.array_equal(everything(test)[0].permute(1, 2, 0), pixels(8, 8, 3, seed=4))


@pytest.mark.parametrize(("name", "encoding"), NAMES_AND_ENCODINGS)
def test_tiny_imagenet_annotations_with_names_beyond_ascii(tmp_path, name, encoding):
    val = write_tiny_imagenet(tmp_path) / "val"
    shutil.rmtree(val)
    save_image(val / f"images/{name}.png", (64, 64), seed=4)
    (val / "val_annotations.txt").write_bytes(f"{name}.png\tn05\t0\t0\t63\t63\r\n".encode(encoding))
    test = read_tiny_imagenet(tmp_path, halve_val=False).test
    assert test.labels.tolist() == [1]
    assert np.array_equal(everything(test)[0].permute(1, 2, 0), pixels(64, 64, 3, seed=4))


@pytest.mark.parametrize("limit", [Image.MAX_IMAGE_PIXELS, 12_345, None])
def test_pillows_pixel_limit_is_left_alone(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    class_folders(tmp_path, count=1)
    with open_image("test/cat/0.png", "it"):
        assert limit == Image.MAX_IMAGE_PIXELS

    seen = {"open": set(), "load": set()}
    for owner, name in ((Image, "open"), (Image.Image, "load")):
        original = getattr(owner, name)

        def watched(*args, name=name, original=original, **options):
            seen[name].add(Image.MAX_IMAGE_PIXELS)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, watched)
    everything(read_folder(tmp_path).test)
    assert seen == {"open": {limit}, "load": {limit}} and limit == Image.MAX_IMAGE_PIXELS


def test_a_users_pixel_limit_is_obeyed(tmp_path, monkeypatch):
    """Pillow refuses an image of more than twice its limit, and these have 64 pixels."""
    class_folders(tmp_path, count=1)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 32)
    test = read_folder(tmp_path).test
    assert everything(test).shape == (2, 3, 8, 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 31)
    for read in (lambda: read_folder(tmp_path), lambda: everything(test)):
        with pytest.raises(InputError, match=r"cat/0\.png.*raise PIL\.Image\.MAX_IMAGE_PIXELS"):
            read()


@pytest.mark.parametrize(("stored", "listed"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_a_listed_name_is_found_however_its_accents_are_composed(tmp_path, stored, listed):
    Image.new("RGB", (8, 8)).save(tmp_path / f"{stored}.png")
    (tmp_path / "labels.csv").write_text(f"file,label\n{listed}.png,3\n", encoding="utf-8")
    assert read_image_list(tmp_path, size=8, resize=None).test.labels.tolist() == [3]
