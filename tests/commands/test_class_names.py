"""`ra eval` matches the data's classes with the model's outputs by name, and its images with its size."""

from pathlib import Path

import pytest
import torch
from support import class_folders
from timm.data import ImageNetInfo
from torch import nn

from lightning_modules.data import Split
from lightning_modules.jobs.evaluate_inputs import _in_model_order
from ra_blocks import InputError, Result
from ra_blocks.models.class_names import class_namings

FROM_ONE = sorted(map(str, range(1, 13)))


def numbers(classes, known, outputs, given=None):
    split = Split(torch.zeros(len(classes), 1, 1, 1, dtype=torch.uint8), torch.arange(len(classes)))
    namings = class_namings(nn.Identity(), known, outputs)
    return _in_model_order(split, classes, namings, given, outputs).labels.tolist()


@pytest.mark.parametrize(
    ("classes", "known", "outputs", "expected"),
    [
        (["Sea_Lion", "cat"], ["cat", "dog", "sea lion"], 3, [2, 0]),
        (["A", "a"], ["a", "A"], 2, [1, 0]),
        (["002", "010"], FROM_ONE, 12, [4, 1]),
        (["0", "2"], ["cat", "dog", "eel"], 3, [0, 2]),
        (["goldfish", "n01440764", "white_shark"], None, 1000, [1, 0, 2]),
        (["goldfish", "tench"], ImageNetInfo().label_names()[1::-1], 2, [0, 1]),
        (["cat", "dog"], None, 2, [0, 1]),
        (["10", "2"], None, 12, [10, 2]),
    ],
)
def test_classes_are_matched(classes, known, outputs, expected):
    assert numbers(classes, known, outputs) == expected


@pytest.mark.parametrize(
    ("classes", "known", "outputs"),
    [
        (FROM_ONE, None, 12),
        (["Dog", "cat"], None, 2),
        (["class10", "class2"], None, 2),
        (["cat", "dog"], None, 3),
        (["hund", "katze"], ["cat", "dog"], 2),
        (["0", "1"], ["1", "2"], 2),
        (["crane", "tench"], None, 1000),
    ],
)
def test_an_order_that_cannot_be_known_must_be_given(classes, known, outputs):
    with pytest.raises(InputError, match=r"data\.classes="):
        numbers(classes, known, outputs)
    given = [*classes[::-1], *(f"other {number}" for number in range(outputs - len(classes)))]
    assert numbers(classes, known, outputs, given) == [*range(len(classes))][::-1]


def test_the_order_can_be_typed_or_be_in_a_file(ra):
    class_folders(Path("d"), ["test"], FROM_ONE, count=1)
    Path("mine.py").write_text(
        "from torch.nn import *\nbuild = lambda: Sequential(Flatten(), AdaptiveAvgPool1d(12))"
    )
    Path("names.txt").write_text("\r\n".join(map(str, range(1, 13))))
    command = [
        "eval",
        "model=python",
        "model.file=mine.py",
        "data=folder",
        "data.root=d",
        "eps=0",
        "checks=none",
    ]
    ra(*command, "data.classes=[1,2]", fails="has 2 names, and the model 12")
    for name, given in (("typed", str([*range(1, 13)])), ("listed", "names.txt")):
        ra(*command, f"data.classes={given}", "suite=pgd", f"output_dir={name}")
        assert Result.load(f"{name}/result.json").labels.tolist() == [int(name) - 1 for name in FROM_ONE]


def test_images_of_another_size_are_resized_or_the_user_chooses(ra, tmp_path):
    class_folders(Path("d"), ["test"], ["0", "1"], count=1, size=(20, 20))
    Path("d/labels.csv").write_text("file,label\ntest/0/0.png,0\n")
    command = ["eval", "suite=pgd", "steps=1", "checks=none", "eps=0.01", "samples=1"]
    assert "32×32 px" in ra(*command, "checkpoint=ra_wrn_mini.cifar10", "data=image_list", "data.root=d").out
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        Path(f"d/{name}.bin").write_bytes(bytes([3]) + bytes(3 * 32 * 32))
    command += [
        "model=timm",
        "model.name=test_resnet",
        "model.pretrained=false",
        "+model.args.num_classes=10",
    ]
    command += ["data=cifar10", "data.root=d"]
    ra(*command, fails="Set data.size=160 to resize them and attack those, or data.size=32")
    for side in (160, 32):
        assert f"{side}×{side} px" in ra(*command, f"data.size={side}").out
