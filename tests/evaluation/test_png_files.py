import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import linear_model, random_images

from ra_blocks import InputError, evaluate


@pytest.mark.parametrize("suite", ["fast", "curve"])
@pytest.mark.parametrize(("norm", "eps", "order"), [("Linf", 0.15, math.inf), ("L2", 0.6, 2), ("L1", 2, 1)])
def test_every_file_is_within_the_budget_and_fools_the_model(trained, digit_batch, suite, norm, eps, order):
    images, labels = (each[:40] for each in digit_batch)
    options = {"adversarial_dir": "a", "save_adversarial": "png", "batch_size": 8, "checks": "none"}
    result = evaluate(trained, images, labels, eps=eps, norm=norm, suite=suite, **options)
    rows = list(csv.DictReader(Path("a/png/labels.csv").read_text().splitlines()))
    assert {row["file"] for row in rows} == {path.name for path in Path("a/png").glob("*.png")}
    for row in rows:
        image, index = (
            torch.tensor(np.array(Image.open(f"a/png/{row['file']}")))[None, None] / 255,
            int(row["index"]),
        )
        assert (image - images[index]).flatten().double().norm(order) <= eps + 1e-6
        assert int(trained(image).argmax()) == int(row["prediction"]) != labels[index]
    broken = int((result.clean & ~result.robust).sum())
    assert (
        result.png_files == {"written": len(rows), "lost": broken - len(rows)} and len(rows) >= broken - 1 > 3
    )
    assert Image.open("a/contact-sheet.png").getextrema()[0] == (0, 255)


def test_a_budget_below_one_level_loses_every_success():
    model, images = linear_model(192, 10), (255 * random_images(300, 3, 8, 8)).round() / 255
    options = {"adversarial_dir": "a", "save_adversarial": "png", "suite": "pgd"}
    small, whole = (
        evaluate(model, images, model(images).argmax(1), eps=e, **options) for e in ("0.9/255", "1/255")
    )
    assert (
        small.png_files == {"written": 0, "lost": int((~small.robust).sum())} and small.png_files["lost"] > 5
    )
    assert whole.png_files == {"written": int((~whole.robust).sum()), "lost": 0}


def test_what_is_no_image_is_refused():
    with pytest.raises(InputError, match="grey or colour image"):
        evaluate(
            linear_model(5, 2),
            torch.rand(3, 5),
            [0, 1, 0],
            eps=0.1,
            adversarial_dir="a",
            save_adversarial="png",
        )
