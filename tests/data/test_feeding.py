"""Workers, the cache, the resized crop, generated images, and reading no more than is needed."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import run_process
from support import QUICK, class_folders, fit, linear_model, random_images, write_pool
from torchvision import transforms
from torchvision.transforms import functional as transform

from lightning_modules import FastAT
from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Split, Splits, read_folder
from lightning_modules.data.generated import UPDATES, PoolSampler, _DiskArray
from lightning_modules.data.transforms import _crop_box, jittered
from ra_blocks.core.errors import InputError


class WhoReads:
    """Images whose pixels are the id of the process that read them."""

    shape = (40, 1, 1, 4)

    def __getitem__(self, rows):
        return torch.tensor(list(os.getpid().to_bytes(4, "big")), dtype=torch.uint8).expand(
            len(rows), 1, 1, 4
        )


def test_one_worker_serves_every_epoch(monkeypatch):
    monkeypatch.setattr(Split, "fits_in_memory", False)
    split, seen = Split(WhoReads(), torch.arange(40) % 2), set()
    data = ImageData(Splits(classes=["a", "b"], train=split, val=split, test=split), batch_size=10, workers=1)

    class Watching(FastAT):
        def on_train_batch_start(self, batch, _):
            seen.add(int.from_bytes(bytes((batch[0][0] * 255).round().int().flatten().tolist()), "big"))

    fit(Watching(linear_model(4, 2)), data, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert len(seen) == 1 and os.getpid() not in seen
    assert data.train_dataloader().batches.read(0, 0).images.dtype == torch.uint8


@pytest.mark.parametrize("size", [(500, 375), (40, 400)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    crop, image = transforms.RandomResizedCrop(8), Image.new("L", size)
    top, left, high, wide = torch.tensor(
        [crop.get_params(image, crop.scale, crop.ratio) for _ in range(3000)]
    ).T
    theirs = torch.stack([left, top, left + wide, top + high], 1).float()
    ours = torch.tensor([_crop_box(*size, draws) for draws in torch.rand(3000, 10, 4).tolist()]).float()
    for summary in (torch.mean, torch.std):
        torch.testing.assert_close(summary(ours, 0), summary(theirs, 0), rtol=0.06, atol=1)


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_is_torchvisions(channels):
    images, factors = random_images(12, channels, 6, 6), 0.6 + 0.8 * random_images(12, 3, seed=1)
    orders = random_images(12, 3, seed=2).argsort(1)
    steps = (transform.adjust_brightness, transform.adjust_contrast, transform.adjust_saturation)
    for found, image, factor, order in zip(
        jittered(images, factors, orders), images, factors, orders, strict=True
    ):
        for kind in order:
            image = steps[kind](image, float(factor[kind]))
        torch.testing.assert_close(found, image)


@pytest.fixture
def opened(monkeypatch):
    """The image files that are opened."""
    paths, open_image = [], Image.open

    def noting(source, *arguments, **options):
        paths.extend([str(source)] * isinstance(source, str | Path))
        return open_image(source, *arguments, **options)

    monkeypatch.setattr(Image, "open", noting)
    return paths


def test_the_cache_spares_the_originals_and_changes_nothing_once_it_is_full(tmp_path, opened):
    class_folders(tmp_path / "images", ["train", "val", "test"], size=(40, 60))
    for path in tmp_path.glob("images/train/*/*"):  # Smooth, as photographs are.
        Image.open(path).resize((3, 2)).resize((60, 40), Image.Resampling.BICUBIC).save(path)

    def epoch(cache):
        options = {"augmentation": Augmentation(resized_crop=True), "short_side": 20, "workers": 0}
        data = ImageData(read_folder("images", size=16), batch_size=12, cache=cache, **options)
        opened.clear()
        return next(iter(data.train_dataloader()))[0], len(opened)

    (exact, _), (first, originals), (second, again) = epoch(None), epoch("small"), epoch("small")
    assert (
        (originals, again) == (12, 0) and torch.equal(first, second) and (first - exact).abs().mean() < 0.01
    )
    assert {Image.open(path).size for path in Path("small").rglob("*.jpg")} == {(30, 20)}
    next(Path("small").rglob("*.jpg")).write_bytes(b"\xff\xd8")
    assert torch.equal(epoch("small")[0], first)
    Image.new("RGB", (60, 40)).save("images/train/cat/0.png")
    assert epoch("small")[1] == 1
    with pytest.raises(InputError, match="short_side=256"):
        ImageData(read_folder("images"), augmentation=Augmentation(resized_crop=True), cache="small")


def test_generated_images_come_evenly_and_in_few_reads(tmp_path, monkeypatch):
    pool = GeneratedPool(write_pool(tmp_path / "pool.npz", 200_000, (1, 1, 3)))  # It is sorted by class.
    reads, read = [], _DiskArray.read
    monkeypatch.setattr(_DiskArray, "read", lambda *a: reads.append(len(a[1])) or read(*a))
    sampler = PoolSampler(pool, 358, seed=0)
    images, labels = map(torch.cat, zip(*map(sampler.batch, range(UPDATES)), strict=True))
    sampler._reads[1].result()
    assert sum(reads) <= 2 * 9 * UPDATES  # Of this window and the next.
    assert (labels.bincount() / len(labels) - 0.1).abs().max() < 0.01 and len(labels[:358].unique()) == 10
    stored = np.load(tmp_path / "pool.npz")
    assert np.array_equal(images[:, :, 0, 0], stored["image"][sampler.rows(0)][:, 0, 0])
    assert torch.equal(PoolSampler(pool, 358, seed=0).batch(70)[0], sampler.batch(70)[0])
    small = PoolSampler(GeneratedPool(write_pool(tmp_path / "small.npz", 1000, (1, 1, 3))), 100, seed=0)
    counts = torch.cat([small.rows(window) for window in range(100)]).bincount()
    assert len(counts) == 1000 and counts.min() > 0.9 * counts.max()


def test_ra_eval_opens_its_sample_and_lists_its_split_alone(ra, tmp_path, opened, monkeypatch):
    class_folders(tmp_path / "images", count=6, suffix="jpg")
    for i in range(6, 600):
        for name in ("cat", "dog"):
            shutil.copy(f"images/test/{name}/{i % 6}.jpg", f"images/test/{name}/{i}.jpg")
    data = ["data=folder", "data.root=images", "data.train_size=8", "data.val_size=2", "data.batch_size=4"]
    ra("train", *QUICK, *data, "method.steps=1", "output_dir=run")
    walked, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda top, **options: walked.append(str(top)) or walk(top, **options))
    opened.clear()
    ra("eval", "checkpoint=run", "suite=pgd", "samples=10")
    assert 10 <= len(set(opened)) < 70 and not any("/train/" in path for path in opened + walked)


def test_data_that_has_been_looked_at_can_be_pickled(digits):
    images, _ = next(iter((data := ImageData(digits, workers=1)).train_dataloader()))
    assert torch.equal(next(iter(pickle.loads(pickle.dumps(data)).train_dataloader()))[0], images)


FORGETTING = """import gc, multiprocessing, torch
from lightning_modules.data import ImageData, Split, read_digits

Split.fits_in_memory, torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = False, 60.0
data = ImageData(read_digits(), workers=1, train_size=8)
data.cycle = data  # As a trainer or a traceback makes one.
list(data.train_dataloader())
(worker,) = multiprocessing.active_children()
worker.terminate = lambda terminate=worker.terminate: print("terminated", terminate())
del data
gc.collect()
print(worker.exitcode)
"""


def test_the_workers_of_forgotten_data_end_by_themselves(tmp_path):
    """In a process of its own, which has no other test's threads and garbage."""
    assert run_process(sys.executable, "-c", FORGETTING, cwd=tmp_path).stdout == "0\n"
