"""Real networks on real images. These need the outside data that docs/contributing.md lists."""

import io
import json
import runpy
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from ra_blocks import evaluate, load_model


def test_fast_on_a_cifar_network_with_recorded_autoattack_verdicts(reference_data):
    record = json.loads((reference_data / "checkpoints/small_robust.json").read_text())
    with tarfile.open(reference_data / "data/cifar10-jpeg.tar.xz") as archive:
        wanted = set(record["files"])
        files = {
            n: archive.extractfile(m).read() for m in archive if (n := m.name.removeprefix("./")) in wanted
        }
    images = np.stack([np.asarray(Image.open(io.BytesIO(files[name]))) for name in record["files"]])
    model = load_model(reference_data / "checkpoints/small_robust.pt")
    result = evaluate(model, torch.tensor(images).permute(0, 3, 1, 2) / 255, record["labels"], eps="8/255")
    assert result.clean.tolist() == list(map(bool, record["clean"]))
    assert result.robust.sum() <= sum(record["robust"]) + 1
    assert result.passes * 100 <= sum(record["passes"].values())


@pytest.mark.parametrize(
    ("name", "saving"),
    [("mnist_convex", 10), ("cifar10_eran_pgd", 100), ("cifar10_convex_8", 50), ("cifar10_convex_l2", 100)],
)
def test_fast_on_other_peoples_networks(reference_data, name, saving):
    zoo = runpy.run_path(reference_data / "zoo/zoo.py")
    (model, images, labels, eps, norm), record = zoo["load"](name), zoo["reference"](name)
    count = len(record["robust"])
    result = evaluate(model, images[:count], labels[:count], eps=eps, norm=norm)
    assert result.robust.sum() <= sum(record["robust"]) + 1 and result.warnings == []
    assert result.passes * saving <= sum(record["passes"].values())


def test_a_pretrained_imagenet_model_has_no_robustness(reference_data, ra, tmp_path):
    data = ["data=image_list", f"data.root={reference_data / 'data/imagenet-sample'}"]
    ra("eval", "model=timm", "model.name=timm/resnet18.a1_in1k", *data, "eps=4/255", "output_dir=out")
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert abs(result["clean_accuracy"] * 64 - 52) <= 2 and result["robust_accuracy"] == 0
