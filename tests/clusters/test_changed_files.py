"""What else may and may not change once a run goes on without an image file."""

import numpy as np
from setbacks import FILES, STREAMED, cut_after, cut_short, events
from support import class_folders, pixels, save_image

from ra_blocks import load_model


def test_the_image_size_stays(ra, steps, tmp_path):
    root = class_folders(tmp_path / "images", count=6, size=(8, 8))
    for index in range(6):
        save_image(root / f"train/dog/{index}.png", (16, 16), seed=index)
    cut_after(steps, 0, FILES)
    begun = load_model("run/checkpoints/last.ckpt").spec.input_size
    for index in range(2):
        (root / f"train/{'cat' if begun[0] < 16 else 'dog'}/{index}.png").unlink()
    assert f"{begun[0]}×{begun[1]} px" in ra(*FILES).out
    assert "Left out" not in ra("eval", "checkpoint=run", "suite=pgd", "steps=1").err


def test_other_generated_images_are_still_refused(ra, steps, images):
    for seed in (0, 1):
        np.savez(f"{seed}.npz", image=pixels(20, 24, 24, 3, seed=seed), label=np.arange(20) % 2)
    cut_after(steps, 1, command := [*FILES, "trainer.max_epochs=1", "data.generated=0.npz"])
    (images / "train/cat/5.jpg").unlink()
    ra(*command, "data.generated=1.npz", fails="found.data.generated")
    ra(*command)


def test_a_skipped_file_that_is_mended_stays_out(ra, steps, images):
    whole = (bad := images / "train/cat/10.jpg").read_bytes()
    cut_short(bad)
    cut_after(steps, 1, command := [*FILES, "trainer.max_epochs=1", "data.skip_unreadable=true"])
    bad.write_bytes(whole)
    ra(*command)
    assert steps[0] == 2 and "cat/10.jpg" in events()


def test_a_file_that_is_damaged_between_two_sittings(ra, steps, images):
    cut_after(steps, 1, command := [*FILES, "trainer.max_epochs=1"])
    cut_short(images / "train/cat/10.jpg")
    ra(*command, fails="it must be the original image")
    ra(*command, "data.skip_unreadable=true")
    assert steps[0] == 2


def test_a_file_that_a_list_names(ra, steps, images, tmp_path):
    (images / "test").rename(images / "val")
    names = [f"{path.parent.name}/{path.name}\n" for path in sorted(images.glob("train/*/*"))]
    (listing := tmp_path / "list.txt").write_text("".join(names))
    command = [*(word.replace("=folder", "=imagenet") for word in STREAMED), "data.size=16"]
    command += ["data.train_list=list.txt", "trainer.max_epochs=1"]
    cut_short(bad := images / "train/cat/10.jpg")
    ra(*command, fails="The run is saved")
    bad.unlink()
    ra(*command, fails="remove the line too")
    listing.write_text("".join(name for name in names if name != "cat/10.jpg\n"))
    ra(*command)
    assert steps == list(range(16))
