import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from support import TINY, WEB_PAGE, class_folders, fit, pixels, write_pool

from lightning_modules import Natural
from lightning_modules.data import Augmentation, GeneratedPool, ImageData, Phase, Split, read_imagenet
from lightning_modules.data.generated import PoolSampler
from lightning_modules.data.loader import EvalBatches, TrainBatches
from ra_blocks import InputError, RaNet

NUMBERED = Split(torch.zeros(50, 1, 8, 8, dtype=torch.uint8), torch.arange(50))


def batches(**options):
    defaults = {
        "split": NUMBERED,
        "batch_size": 20,
        "augmentation": Augmentation(),
        "seed": 0,
        "size": (8, 8),
    }
    return TrainBatches(**defaults | options)


def made(source, epoch, index):
    return source.finish(source.read(epoch, index), epoch, index)


@pytest.mark.parametrize(("pad_mode", "torch_mode"), [("zeros", "constant"), ("reflect", "reflect")])
def test_every_crop_and_flip_occurs_and_nothing_else(pad_mode, torch_mode):
    image = torch.from_numpy(pixels(1, 3, 6, 7))
    padded = F.pad(image / 255, [2] * 4, torch_mode)[0]
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(5) for left in range(5)]
    augment = Augmentation(crop_padding=2, pad_mode=pad_mode, flip=True)
    found = augment(image.expand(1000, -1, -1, -1), torch.Generator().manual_seed(0))
    assert torch.equal(
        found.unique(dim=0), torch.stack([*crops, *(crop.flip(2) for crop in crops)]).unique(dim=0)
    )


def test_an_epoch_shows_every_image_and_repeats_from_its_seed():
    def epoch(number, **options):
        source = batches(**options)
        return torch.cat([made(source, number, index)[1] for index in range(len(source))]).tolist()

    assert len(epoch(0)) == 60 and set(epoch(0)) == set(range(50))
    assert len(set(epoch(0, drop_last=True))) == 40
    assert epoch(0) == epoch(0) != epoch(1) != epoch(1, seed=1)


def test_processes_and_accumulation_share_out_the_same_global_batch():
    parts = [
        made(batches(rank=rank, world_size=2, accumulate=2), 3, index)[1]
        for rank in (0, 1)
        for index in (2, 3)
    ]
    assert sorted(torch.cat(parts).tolist()) == sorted(made(batches(), 3, 1)[1].tolist())


@pytest.mark.parametrize("count", [1, 11])
def test_evaluation_counts_each_image_once(count):
    shards = [
        EvalBatches(split=NUMBERED.subset(torch.arange(count), ""), batch_size=2, rank=r, world_size=2)
        for r in (0, 1)
    ]
    assert len(shards[0]) == len(shards[1])
    assert sorted(torch.cat([made(s, 0, i)[1] for s in shards for i in range(len(s))]).tolist()) == list(
        range(count)
    )


def test_a_pool_reads_what_numpy_reads(tmp_path):
    write_pool(tmp_path / "a.npz", 30, (8, 8, 1))
    np.savez_compressed(
        tmp_path / "b.npz", image=pixels(20, 8, 8, 1, seed=5), label=np.arange(20, dtype=np.int32)
    )
    stored = [np.load(tmp_path / name) for name in ("a.npz", "b.npz")]
    for source in (tmp_path, str(tmp_path / "*.npz"), ["a.npz", "b.npz"]):
        images, labels = GeneratedPool(source).take(order := torch.randperm(50))
        assert np.array_equal(images.permute(0, 2, 3, 1), np.concatenate([s["image"] for s in stored])[order])
        assert np.array_equal(labels, np.concatenate([s["label"] for s in stored])[order])


def test_the_generated_share_is_fixed_and_ranks_draw_apart(tmp_path):
    np.savez(tmp_path / "p.npz", image=np.full((9000, 8, 8, 1), 255, np.uint8), label=np.arange(9000))
    options = {"batch_size": 512, "generated": PoolSampler(GeneratedPool("p.npz"), 358, seed=0)}
    images, _ = made(batches(**options), 0, 0)
    assert len(batches(**options)) == 1 and len(images) == 512 and images[:, 0, 0, 0].sum() == 358
    first, second, again = (
        made(batches(**options, rank=rank, world_size=2), 0, 0)[1][-179:] for rank in (0, 1, 1)
    )
    assert torch.equal(second, again) and (first == second).sum() < 3


@pytest.mark.parametrize(("share", "batch_size", "expected"), [(0.7, 512, 358), (0.29, 100, 29), (0, 8, 0)])
def test_the_generated_share_is_rounded_down(digits, share, batch_size, expected):
    np.savez("white.npz", image=np.full((10, 8, 8, 1), 255, np.uint8), label=np.arange(10))
    data = ImageData(
        digits, batch_size=batch_size, generated=GeneratedPool("white.npz"), generated_share=share
    )
    images, _ = next(iter(data.train_dataloader()))
    assert (images.amin((1, 2, 3)) == 1).sum() == expected


@pytest.fixture
def streamed(tmp_path):
    splits = read_imagenet(
        class_folders(tmp_path, ["train", "val"], count=5, size=(40, 50), suffix="JPEG"), size=24, resize=None
    )
    augmentation = Augmentation(resized_crop=True, flip=True, color_jitter=0.1, lighting=0.05)
    return lambda **options: ImageData(splits, batch_size=4, val_size=2, augmentation=augmentation, **options)


def test_workers_change_nothing_and_report_faults_plainly(streamed, tmp_path):
    alone, helped = (torch.cat([x for x, _ in streamed(workers=n).train_dataloader()]) for n in (0, 2))
    assert torch.equal(alone, helped) and alone.min() >= 0 and alone.max() <= 1
    data = streamed(workers=1)
    for path in tmp_path.glob("train/dog/*"):
        path.write_bytes(WEB_PAGE)
    with pytest.raises(InputError, match=r"^Cannot read the image .*dog/\d\.JPEG"):
        list(data.train_dataloader())


def test_phases_run_in_one_fit(streamed):
    seen = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            seen.append((trainer.current_epoch, len(batch[0]), batch[0].shape[-1]))

    phases = [Phase(until=0.4, size=8, batch_size=8, short_side=10), Phase(until=0.8, size=16, batch_size=6)]
    options = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
    fit(Natural(RaNet(TINY, in_chans=3)), streamed(phases=phases, workers=0), callbacks=[Watch()], **options)
    assert seen == [(0, 8, 8), (1, 8, 8), *[(2, 6, 16)] * 2, *[(3, 6, 16)] * 2, *[(4, 4, 24)] * 2]


def test_a_limited_validation_covers_the_classes(digits):
    by_class, seen = digits.test.subset(digits.test.labels.argsort(), "sorted"), []

    class Watch(Callback):
        def on_validation_batch_start(self, trainer, pl_module, batch, *_):
            seen.extend(batch[1].tolist())

    data = ImageData(dataclasses.replace(digits, val=by_class), batch_size=60, train_size=60, val_size=5)
    fit(Natural(RaNet(TINY), eps=0), data, callbacks=[Watch()], limit_val_batches=1)
    assert len(seen) == 60 and len(set(seen)) == 10 and "val_size=5 is not used" in data.notes[-1]
