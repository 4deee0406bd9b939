"""The policies and the mixing, against torchvision and against closed forms; and a user's transforms."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from scipy import stats
from support import QUICK, random_images
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.autoaugment import _apply_op

from lightning_modules.data import Augmentation, ImageData
from lightning_modules.data import transforms as operations
from lightning_modules.data.transforms import RandAugment, crop_shifted, erased
from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.datasets import DataConfig
from ra_blocks import Result
from ra_blocks.core.errors import InputError

BYTES = (random_images(8, 3, 24, 32) ** 2 * 200 + 20).byte()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("magnitude", [0, 9, 23])
@pytest.mark.parametrize("sign", [-1, 1])
def test_rand_augments_operations_are_torchvisions(magnitude, sign):
    theirs = v1.RandAugment()._augmentation_space(31, BYTES.shape[2:])
    ours = RandAugment(magnitude).operations(torch.full((len(BYTES),), float(sign)), *BYTES.shape[2:])
    for (name, (levels, is_signed)), (operation, strengths) in zip(theirs.items(), ours, strict=True):
        level = float(levels[magnitude]) * (sign if is_signed else 1) if levels.dim() else 0.0
        expected = _apply_op(BYTES, name, level, v1.InterpolationMode.NEAREST, None)
        differs = (operation(BYTES / 255, strengths) * 255 - expected).abs() > 1.6  # They round to bytes.
        assert differs.float().mean() < 0.01, name  # A place between two pixels may round either way.


def test_a_shear_about_the_centre_is_torchvisions():
    slope = torch.tensor(0.13)
    for along_x, angles in (
        (True, [float(slope.atan().rad2deg()), 0]),
        (False, [0, float(slope.atan().rad2deg())]),
    ):
        ours = operations.sheared(BYTES / 255, slope.expand(len(BYTES)), along_x=along_x)
        assert (ours != v2.functional.affine(BYTES / 255, 0, [0, 0], 1, angles)).float().mean() < 0.01


def test_idbhs_crop_moves_one_box_and_cuts_up_to_ten_lines():
    places = torch.arange(1, 1025.0).view(1, 1, 32, 32).expand(2000, -1, -1, -1)
    cuts = []
    for image in crop_shifted(places, seeded())[:, 0]:
        box = image[image.any(1)][:, image.any(0)]
        assert (box.diff(dim=1) == 1).all() and (box.diff(dim=0) == 32).all()
        cuts.append(64 - sum(box.shape))
    assert stats.chisquare(torch.tensor(cuts).bincount(minlength=11)).pvalue > 0.001 and max(cuts) == 10


@pytest.mark.parametrize("share", [0.5, 1])
def test_erased_boxes_are_distributed_as_torchvisions(share):
    torch.manual_seed(0)
    white = torch.ones(1000, 1, 32, 32)
    theirs, ours = torch.stack(list(map(v1.RandomErasing(share), white))), erased(white, share, seeded())
    for measure in (lambda x: x.mean((1, 2, 3)), lambda x: x[:, 0, :8].mean((1, 2))):
        assert stats.ks_2samp(measure(theirs), measure(ours)).pvalue > 0.001


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_a_mixed_label_has_each_images_share_of_the_pixels(name):
    labels = torch.arange(1000) % 4
    one_colour = torch.eye(4)[labels][:, :, None, None].expand(-1, -1, 16, 20)
    pixels, shares = Augmentation(**{name: 0.4}).mix(one_colour, labels, 4, seeded())
    torch.testing.assert_close(pixels.mean((2, 3)), shares)
    own = shares[torch.arange(1000), labels]
    if name == "mixup":
        assert stats.kstest(own, stats.beta(0.4, 0.4).cdf).pvalue > 0.001
    else:
        torch.manual_seed(0)
        theirs = [v2.CutMix(alpha=0.4)(one_colour[:2], torch.eye(4)[:2])[1][0, 0] for _ in range(1000)]
        assert stats.ks_2samp(own.round(decimals=3), torch.stack(theirs).round(decimals=3)).pvalue > 0.001


CHOICES = {
    "idbh": {"idbh": "strong"},
    "rand_augment": {"rand_augment": 15},
    "v2": {"transforms": [v2.ColorJitter(0.5)]},
    "v1 on bytes": {"transforms": [v1.RandAugment()]},
    "v1 on PIL": {"transforms": v1.Compose([v1.RandomCrop((24, 32), 4), v1.ToTensor(), v1.RandomErasing()])},
    "v1 to PIL": {"transforms": [v1.Compose([v1.ToPILImage(), v1.RandomRotation(30), v1.ToTensor()])]},
    "function": {"transforms": [lambda image: image * torch.rand(())]},
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("options", CHOICES.values(), ids=CHOICES)
def test_each_image_gets_its_own_draw_which_follows_the_generator_alone(options, channels):
    augment, copies = Augmentation(**options), BYTES[:1, :channels].expand(16, -1, -1, -1)
    state, first = torch.get_rng_state(), augment(copies, seeded())
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(first, augment(copies, seeded())) and not torch.equal(
        first, augment(copies, seeded(1))
    )
    assert first.shape == copies.shape and first.dtype == torch.float32 and len(first.unique(dim=0)) > 8
    assert first.min() >= 0 and 0.3 < first.max() <= 1


def test_torchvisions_mixing_and_ours_take_turns_by_batch(digits):
    augmentation = Augmentation(cutmix=1.0, transforms=[v2.MixUp(num_classes=10)])
    batches = list(ImageData(digits, batch_size=64, augmentation=augmentation).train_dataloader())
    assert all(torch.allclose(labels.sum(1), torch.ones(64)) for _, labels in batches)
    is_blended = [
        not torch.allclose(images * 255, (images * 255).round(), atol=1e-3) for images, _ in batches
    ]
    assert 3 < sum(is_blended) < len(batches) - 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [v1.Compose([v1.ToTensor(), v1.Normalize(0.5, 0.5)])]}, "normalise inside"),
        ({"transforms": [v2.Compose([v2.CutMix()])]}, "by itself"),
        ({"transforms": [v2.Resize(8)]}, "data.size"),
        ({"transforms": [v2.RandAugment]}, "built transform"),
        ({"transforms": [lambda image: image - 1]}, r"outside \[0, 1\]"),
        ({"idbh": True}, "weak"),
        ({"rand_augment": True}, "data.rand_augment"),
        ({"cutmix": -1}, "data.cutmix"),
    ],
)
def test_what_would_spoil_the_images_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Augmentation(**options)(BYTES, seeded())


def test_transforms_that_cannot_be_pickled_reach_other_processes(monkeypatch, digits):
    Path("mine.py").write_text("def build():\n    return lambda image: 1 - image\n")
    monkeypatch.syspath_prepend(".")
    config = DataConfig.parse(load_config("train", ["+data.transforms.mine._target_=mine.build"])["data"])
    sent = pickle.loads(pickle.dumps(config.build(0, digits)))
    torch.testing.assert_close(sent.augmentation(BYTES, seeded()), 1 - BYTES / 255)
    del sys.modules["mine"]


def test_all_of_it_by_config(ra):
    ours = ["data.idbh=weak", "data.rand_augment=5", "data.rotation=5", "data.mixup=0.2", "data.cutmix=1"]
    theirs = ["+data.transforms.blur._target_=torchvision.transforms.v2.GaussianBlur"]
    run = ["train", *QUICK, "method=fgsm_pgi", *ours, *theirs]
    ra(*run, "output_dir=run", fails="kernel_size")
    for size in (1, 3):
        ra(*run, f"+data.transforms.blur.kernel_size={size}", f"output_dir=run{size}")
    losses = {
        Result.load(f"run{size}/result.json").context["training"]["best_row"]["train_loss"] for size in (1, 3)
    }
    assert len(losses) == 2
