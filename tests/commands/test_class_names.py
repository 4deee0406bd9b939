"""Summaries and warnings name the classes as the user does."""

from pathlib import Path

import pytest
from support import QUICK, save_image


@pytest.mark.slow
def test_named_classes_are_named_and_a_warning_is_shown_once(ra):
    for split in ("train", "test"):
        for index in range(12):  # All alike, so that no network can beat the majority.
            save_image(Path("photos", split, "bird" if index < 4 else "other", f"{index}.png"))
    quick = [word for word in QUICK if not word.startswith(("data.", "eval."))]
    data = ["data=folder", "data.root=photos", "data.batch_size=8"]
    printed = ra(
        "train",
        *quick,
        *data,
        "method=natural",
        "eval.suite=fast",
        "+eval.options.fast.escalate=false",
        "output_dir=run",
    )
    assert printed.err.count("always answering class 'other'") == 1
    assert "worst class ('" in printed.out


@pytest.mark.slow
def test_a_list_with_some_of_the_models_classes_says_so(ra, finished_run):
    for name in "ab":
        save_image(Path(f"listed/{name}.png"))
    Path("listed/labels.csv").write_text("file,label\na.png,3\nb.png,6\n")
    data = ["data=image_list", "data.root=listed", "data.size=8", "data.channels=1"]
    printed = ra("eval", f"checkpoint={finished_run}", *data, "suite=pgd", "steps=1", "output_dir=out")
    assert "Data: 2 of the model's 10 classes" in printed.out and "with loaded weights" in printed.out
    assert "no image of" not in printed.out and "worst class (no. " in printed.out
