"""timm's transform for an export prepares a photograph as the run did."""

import json
import re
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image, ImageOps
from support import QUICK, ROOT, TINY_MODEL, class_folders, save_image
from torchvision.transforms import functional

from lightning_modules.data import read_folder
from lightning_modules.data.image_files import ImageFiles
from ra_blocks import export_model, load_model
from ra_blocks.records.export import preparing_code, timm_transform


def header(size, resize):
    return {"image_shape": [3, *size], "preprocessing": {"resize": resize, "interpolation": "lanczos"}}


@pytest.mark.parametrize(
    ("size", "resize"), [((16, 16), None), ((8, 16), None), ((8, 12), [16, 24]), ((7, 7), 25), ((17, 17), 28)]
)
def test_timm_makes_the_same_image(size, resize, caplog):
    save_image(Path("new.png"), (40, 60))
    ours = ImageFiles(["new.png"], size=size, resize=resize, interpolation="lanczos")[torch.tensor([0])]
    transform = timm.data.create_transform(size, normalize=False, **timm_transform(header(size, resize)))
    assert torch.equal(transform(Image.open("new.png")), ours[0]) and not caplog.text


@pytest.mark.parametrize(("size", "resize"), [((8, 8), False), ((8, 12), 16), ((8, 8), [10, 20])])
def test_what_timm_cannot_repeat_is_a_warning(size, resize, caplog):
    timm_transform(header(size, resize))
    assert "cannot repeat" in caplog.text


@pytest.mark.parametrize("resize", [None, False, 16, [10, 20]])
def test_the_cards_code_makes_the_same_image(resize):
    save_image(Path("new.png"), (41, 67))
    ours = ImageFiles(["new.png"], size=(8, 12), resize=resize, interpolation="lanczos")[torch.tensor([0])]
    names = {"Image": Image, "ImageOps": ImageOps, "F": functional, "image": Image.open("new.png")}
    exec(preparing_code(header((8, 12), resize)), names)
    assert torch.equal(names["pixels"], ours / 255)


def test_the_manual_classifies_a_photograph_as_the_run_does(ra):
    class_folders(Path("photos"), size=(30, 41))
    quick = [word for word in QUICK if word not in TINY_MODEL and not word.startswith("data.")]
    data = ["data=folder", "data.root=photos", "data.size=16", "data.resize=20", "data.batch_size=8"]
    ra("train", *quick, *data, "model=timm", "model.name=test_resnet", "method=natural", "output_dir=run")
    export_model("run", "export")
    model = timm.create_model("local-dir:export", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = load_model("run")(read_folder("photos", size=16, resize=20).test[:1])
    torch.testing.assert_close(model(transform(Image.open("photos/test/cat/0.png"))[None]), logits)

    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/weights.md").read_text(), re.DOTALL)[1], names := {})
    assert names["classify"]("export", "photos/test/cat/0.png") == ["cat", "dog"][logits.argmax()]

    # A checkpoint from before this was recorded takes it from its run's config.
    checkpoint = torch.load("run/checkpoints/best.ckpt")
    del checkpoint["ra_blocks"]["preprocessing"]
    torch.save(checkpoint, "run/checkpoints/best.ckpt")
    export_model("run", "older")
    new, old = (json.loads(Path(folder, "config.json").read_text()) for folder in ("export", "older"))
    assert new == old
