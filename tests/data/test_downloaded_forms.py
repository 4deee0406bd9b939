"""Published data as it unpacks, and as the usual scripts leave it."""

import gzip
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from support import (
    QUICK,
    class_folders,
    linear_model,
    mnist_files,
    pixels,
    write_archive,
    write_files,
    write_tiny_imagenet,
)

from lightning_modules.data import read_imagenet, read_mnist, read_svhn, read_tiny_imagenet
from ra_blocks import InputError, Result, evaluate
from ra_blocks.evaluation.corruptions import ALL_TYPES

WNIDS = ["n03", "n01", "n02"]  # In the order of the development kit's numbers.


def contents(split):
    """Each image with its label, in no order."""
    images = split.take(torch.arange(len(split)))
    return sorted(zip(split.labels.tolist(), (image.numpy().tobytes() for image in images), strict=True))


@pytest.fixture
def imagenet():
    """What the sorted form holds, and the class of each image of a flat copy in `flat/val`."""
    class_folders(Path("sorted"), ["train", "val"], WNIDS, count=2, suffix="JPEG")
    shutil.copytree("sorted/train", "flat/train")
    Path("flat/val").mkdir()
    labels = {}
    for number, path in enumerate(sorted(Path("sorted/val").glob("*/*"), key=lambda p: p.name), 1):
        shutil.copy(path, f"flat/val/ILSVRC2012_val_{number:08}.JPEG")
        labels[f"ILSVRC2012_val_{number:08}"] = path.parent.name
    return contents(read_imagenet("sorted", size=8, resize=8).test), labels


def devkit(labels):
    synsets = np.array(list(enumerate(WNIDS, 1)), dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O")])
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": synsets[:, None]})
    truth = "".join(f"{WNIDS.index(wnid) + 1}\n" for wnid in labels.values())
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth.encode()}
    return {f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in files.items()}


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_flat_val_takes_its_labels_from_the_development_kit(imagenet, is_packed):
    expected, labels = imagenet
    with pytest.raises(FileNotFoundError, match=r"ILSVRC2012_devkit_t12\.tar\.gz or Kaggle's"):
        read_imagenet("flat")
    if is_packed:
        write_archive("flat/ILSVRC2012_devkit_t12.tar.gz", devkit(labels))
    else:
        write_files(Path("flat"), devkit(labels))
    assert contents(read_imagenet("flat", size=8, resize=8).test) == expected

    name, wnid = list(labels.items())[-1]
    Path("ids.txt").write_text(f"{wnid}/{name}.JPEG\n")
    assert read_imagenet("flat", test_list="ids.txt").test.labels.tolist() == [sorted(WNIDS).index(wnid)]
    shutil.copy(f"flat/val/{name}.JPEG", "flat/val/stray.JPEG")
    with pytest.raises(InputError, match=r"stray\.JPEG has no label"):
        read_imagenet("flat")


@pytest.mark.parametrize("root", ["kaggle", "kaggle/ILSVRC", "kaggle/ILSVRC/Data/CLS-LOC"])
def test_kaggles_imagenet_from_any_of_its_folders(imagenet, root):
    expected, labels = imagenet
    shutil.copytree("flat", "kaggle/ILSVRC/Data/CLS-LOC")
    rows = [f"{name},{wnid} 1 2 3 4 {wnid} 5 6 7 8 " for name, wnid in reversed(labels.items())]
    Path("kaggle/LOC_val_solution.csv").write_text(
        "\r\n".join(["ImageId,PredictionString", *rows]), "utf-8-sig"
    )
    splits = read_imagenet(root, size=8, resize=8)
    assert contents(splits.test) == expected and len(splits.train) == 6


def test_a_title_in_kaggles_table_is_no_class(imagenet):
    expected, labels = imagenet
    shutil.rmtree("flat/train")  # Whose folders would show up a further class.
    rows = ["Sheet 1", "Image Id;Prediction", *(f"{name};{wnid} 1 2 3 4" for name, wnid in labels.items())]
    Path("flat/LOC_val_solution.csv").write_text("\n".join(rows))
    assert contents(read_imagenet("flat", size=8, resize=8).test) == expected
    for last, message in ((rows[-1].partition(";")[0], "has no label in"), (rows[-2], "Line 8 .* repeats")):
        Path("flat/LOC_val_solution.csv").write_text("\n".join([*rows[:-1], last]))
        with pytest.raises(InputError, match=message):
            read_imagenet("flat")


@pytest.mark.parametrize("place", ["{}", "{}/images", "images/{}"])
def test_tiny_imagenet_with_val_in_class_folders(place):
    top = write_tiny_imagenet(Path("data"))
    published = read_tiny_imagenet("data")
    expected = contents(published.val), contents(published.test)
    for line in (top / "val/val_annotations.txt").read_text().splitlines():
        name, wnid = line.split()[:2]
        (folder := top / "val" / place.format(wnid)).mkdir(parents=True, exist_ok=True)
        (top / "val/images" / name).rename(folder / name)
    for _ in ("with the annotations", "without"):
        found = read_tiny_imagenet("data")
        assert (contents(found.val), contents(found.test)) == expected
        (top / "val/val_annotations.txt").unlink(missing_ok=True)


def test_cifar_c_in_the_folders_that_it_unpacks_to():
    images, labels = pixels(4, 32, 32, 3), np.arange(4)
    for name, own in (("CIFAR-10-C", labels[::-1]), ("CIFAR-100-C", labels)):
        Path("c", name).mkdir(parents=True)
        np.save(f"c/{name}/labels.npy", np.tile(own, 5))
        for kind in ALL_TYPES:
            np.save(f"c/{name}/{kind}.npy", np.tile(images, (5, 1, 1, 1)))
    model, clean = linear_model(3072, 4), torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    for own in (labels, labels[::-1].copy()):
        result = evaluate(model, clean, torch.from_numpy(own), suite="corruptions", root="c")
        assert result.robust_accuracy == pytest.approx(result.clean_accuracy)


def write_svhn(root):
    Path(root).mkdir()
    for name, count in (("train", 30), ("test", 10)):
        content = {"X": pixels(32, 32, 3, count), "y": (np.arange(count) % 10 + 1)[:, None]}
        scipy.io.savemat(f"{root}/{name}_32x32.mat", content)


def test_mnist_is_what_torchvision_reads_packed_or_not():
    write_files(Path("tv/MNIST/raw"), mnist_files())
    write_files(Path("packed"), {f"{name}.gz": gzip.compress(data) for name, data in mnist_files().items()})
    theirs = torchvision.datasets.MNIST("tv", train=False)
    for root in ("tv", "packed"):
        test = read_mnist(root).test
        assert torch.equal(test.take(torch.arange(10))[:, 0], theirs.data)
        assert torch.equal(test.labels, theirs.targets)


def test_svhn_stores_zero_as_ten():
    write_svhn("s")
    test = read_svhn("s").test
    assert test.labels.tolist() == [*range(1, 10), 0]
    assert np.array_equal(test.take(torch.arange(10)).permute(2, 3, 1, 0), pixels(32, 32, 3, 10))


@pytest.mark.parametrize("read", [read_mnist, read_svhn])
def test_the_error_for_missing_digits_offers_the_download(read):
    with pytest.raises(FileNotFoundError, match="download=true"):
        read("nowhere")


@pytest.mark.parametrize("name", ["mnist", "svhn"])
def test_a_run_on_them(ra, name):
    write_svhn("d")
    write_files(Path("d"), mnist_files())
    small = ["data.root=d", "data.train_size=null", "data.val_size=10", "eval.samples=null", "output_dir=run"]
    ra("train", f"data={name}", *QUICK, *small)
    assert Result.load("run/result.json").context["data"]["name"] == name
