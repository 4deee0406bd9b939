"""No image that was trained on is tested on, whatever happens to its folder."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from support import TINY_MODEL, class_folders, pixels, save_image

from lightning_modules.data import ImageData, image_files, read_folder
from lightning_modules.data.fingerprints import find_copies
from lightning_modules.data.image_files import paths_of
from lightning_modules.data.leaks import fingerprints_of
from ra_blocks import InputError, Result

TRAIN = ["train", *TINY_MODEL, "data=folder", "method=natural", "trainer.max_steps=1", "validation.steps=1"]
TRAIN += ["eval.suite=pgd", "+eval.options.pgd.steps=1", "eval.samples=null"]
EVAL = ["eval", "suite=pgd", "steps=1", "checks=none"]


def scene(seed):
    return Image.fromarray(pixels(6, 6, 3, seed=seed)).resize((32, 32), Image.Resampling.BICUBIC)


def noisy(image, seed):
    noise = np.random.default_rng(seed).integers(-4, 5, (*image.size, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def write(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def scenes(root, seeds):
    for seed in seeds:
        write(scene(seed), f"{root}/{'ab'[seed % 2]}/{seed}_0.png")
    return Path(root)


def sources(split):
    """The number before the underscore in each file's name."""
    return {int(Path(path).name.partition("_")[0]) for path in paths_of(split)}


def contents(split):
    return {image.numpy().tobytes() for image in split.take(torch.arange(len(split)))}


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_to_the_files_no_training_image_is_tested_on(seed):
    draw, root = random.Random(seed), scenes("d", range(30))
    trained, tested = set(), set()
    for step in range(12):
        splits = read_folder(root, split_seed=seed)
        trained, tested = trained | contents(splits.train), tested | contents(splits.test)
        assert not trained & tested
        for number, old in enumerate(draw.sample(sorted(root.glob("*/*")), 6)):
            new = root / draw.choice("ab") / f"{step}-{number}.{draw.choice(['png', 'bmp'])}"
            match draw.choice(["add", "remove", "rename", "copy", "near copy"]):
                case "add":
                    write(scene(draw.randrange(10**6)), new)
                case "remove":
                    old.unlink()
                case "rename":
                    old.rename(new)
                case "copy":
                    write(Image.open(old), new)
                case "near copy":
                    write(noisy(Image.open(old), step), new)
    assert len(trained) > 30 and len(tested) > 3


@pytest.mark.parametrize(
    ("change", "suffix"),
    [
        (lambda image: image, "jpg"),
        (lambda image: image.resize((21, 21)), "png"),
        (lambda image: ImageEnhance.Brightness(image).enhance(1.1), "png"),
        (lambda image: ImageEnhance.Brightness(image).enhance(0.7), "png"),
        (ImageOps.mirror, "png"),
        (lambda image: image.convert("L"), "png"),
        (lambda image: noisy(image, 0), "png"),
    ],
)
def test_near_copies_stay_on_one_side(change, suffix):
    for path in list(scenes("d", range(40)).glob("*/*")):
        write(change(Image.open(path)), path.with_name(path.name.replace("0.png", f"1.{suffix}")))
    splits = read_folder("d").with_validation()
    train, val, test = map(sources, splits.present().values())
    assert len(train) + len(val) + len(test) == len(train | val | test) == 40
    assert f"Left out {80 - sum(map(len, splits.present().values()))} image(s)" in splits.notes[0]


def videos(root, count, speed=0):
    for video in range(count):
        for frame in range(20):
            view = scene(video).resize((24, 24), box=(speed * frame, 0, speed * frame + 24, 24))
            write(noisy(view, frame), f"{root}/{'ab'[video % 2]}/{video}_{frame}.png")
    return root


@pytest.mark.parametrize("speed", [0, 0.4])
def test_a_few_videos_give_each_class_both_sides(speed):
    videos("d", 6, speed)
    for seed in range(4):
        splits = read_folder("d", split_seed=seed).with_validation(0.9)
        assert sum(len(sources(split)) for split in splits.present().values()) == 6
        assert splits.train.labels.unique().tolist() == splits.test.labels.unique().tolist() == [0, 1]


def test_too_few_videos_are_pointed_out():
    assert "If they are frames of one video" in read_folder(videos("two", 2)).notes[0]
    with pytest.raises(InputError, match="each class has only one group, video"):
        read_folder(videos("four", 4)).with_validation()


def test_a_mirror_image_of_another_class_is_no_copy():
    for seed in range(20):
        write(scene(seed), f"d/left/{seed}.png")
        write(ImageOps.mirror(scene(seed)), f"d/right/{seed}.png")
    splits = read_folder("d")
    assert len(splits.train) + len(splits.test) == 40


@pytest.mark.parametrize("noise", [8, 30, 60])
def test_images_that_only_look_alike_are_all_used_and_their_copies_are_still_found(noise):
    for number in range(60):
        image = pixels(16, 16, 3, seed=number) % noise
        image[:, 4 * (number % 2) :][:, :6] += 180
        write(Image.fromarray(image), f"d/{'ab'[number % 2]}/{number}_0.png")
        if number < 10:
            write(Image.fromarray(image + 3), f"d/{'ab'[number % 2]}/{number}_1.png")
    every = read_folder("d", test_share=1).test
    clusters, _ = find_copies(fingerprints_of(every), every.labels.numpy())
    names = [Path(path).name.partition("_")[0] for path in paths_of(every)]
    assert len(set(clusters)) == len(set(zip(clusters, names, strict=True))) == 60


def test_handwritten_digits_are_no_copies(digits):
    assert len(set(find_copies(fingerprints_of(digits.train), digits.train.labels.numpy())[0])) == 1437


@pytest.mark.parametrize("group", [r"^(\d+)_", r"^\d+", r"/(\d+)_"])
def test_a_group_is_in_one_split(group):
    for number in range(160):
        save_image(Path(f"d/{'ab'[number % 2]}/{number // 4}_{number}.png"), seed=number)
    splits = read_folder("d", group=group).with_validation(16)
    assert sum(len(sources(split)) for split in splits.present().values()) == 40
    assert len(splits.val) == 16 and sum(map(len, splits.present().values())) == 160


def test_validation_beside_a_test_folder_takes_whole_groups_of_every_class():
    for number in range(96):
        save_image(Path(f"d/train/{'abc'[number // 32]}/{number // 4}_{number}.png"), seed=number)
    save_image(Path("d/test/a/0.png"), seed=999)
    splits = read_folder("d", group=r"^\d+").with_validation(24)
    assert splits.val.labels.bincount().tolist() == [8, 8, 8] and not sources(splits.val) & sources(
        splits.train
    )
    save_image(Path("d/train/a/single.png"), seed=998)
    for pattern, message in ((r"^\d+", "finds nothing in 'single.png'"), ("(", "not a regular expression")):
        with pytest.raises(InputError, match=message):
            read_folder("d", group=pattern)
    assert len(read_folder("d", group=r"^\d+|^.+").train) == 97


def test_a_test_folder_stays_whole_and_training_gives_way():
    scenes("d/train", range(10)), scenes("d/val", range(8, 14)), scenes("d/test", range(13, 16))
    write(scene(0), "d/test/b/0_1.jpg")
    splits = read_folder("d")
    assert list(map(sources, splits.present().values())) == [{*range(1, 8)}, {*range(8, 13)}, {0, 13, 14, 15}]
    with pytest.raises(InputError, match="Every image of d/train is a copy"):
        read_folder("d", train_dir="train", test_dir="train")


def test_a_tiny_folder_is_divided_or_told_how():
    root, refused = scenes("d", range(4)), 0
    for seed in range(6):
        try:
            ImageData(read_folder(root, split_seed=seed))
        except InputError as error:
            refused += 1
            ImageData(read_folder(root, split_seed=int(re.search(r"split_seed=(\d+)", str(error))[1])))
    assert refused
    for number in range(20):
        write(Image.new("L", (8, 8), 255 * (number % 2)), f"flat/{'ab'[number % 2]}/{number}.png")
    with pytest.raises(InputError, match=r"too few different images.*Add images"):
        read_folder("flat")


def test_the_cache_of_fingerprints_follows_the_files(monkeypatch):
    monkeypatch.setattr(image_files, "_FEWEST_CACHED", 1)
    root = scenes("d", range(8))
    before = fingerprints_of(read_folder(root, test_share=1).test)
    (cache,) = Path("cache").iterdir()
    assert np.array_equal(before, fingerprints_of(read_folder(root, test_share=1).test))
    save_image(root / "a/0_0.png", (32, 32), seed=5)
    after = fingerprints_of(read_folder(root, test_share=1).test)
    assert (before != after).tolist() == [True] + [False] * 7
    cache.write_bytes(cache.read_bytes()[:200])
    assert np.array_equal(after, fingerprints_of(read_folder(root, test_share=1).test))


def scored(ra, *words):
    shutil.rmtree("out", ignore_errors=True)
    ra(*EVAL, *words, "output_dir=out")
    return Result.load("out/result.json")


def test_a_run_is_scored_on_all_that_it_has_not_seen(ra):
    scenes("d", range(40))
    ra(*TRAIN, "data.root=d", "data.val_size=4", r"data.group=^(\d+)_", "output_dir=run")
    ra("export", "checkpoint=run", "output_dir=export")
    own, run = Result.load("run/result.json"), "checkpoint=run"
    export = ["checkpoint=export", "data=folder", "eps=0.1"]
    for words in ([run], [*export, "data.root=d"]):
        assert scored(ra, *words).protocol["images_sha256"] == own.protocol["images_sha256"]

    trained = min(sources(read_folder("d", group=r"^(\d+)_").train))
    scenes("d", range(40, 50))
    write(scene(trained), "d/a/100_0.jpg")
    assert scored(ra, *export, "data.root=d").samples == own.samples + 10
    write(scene(200), f"d/a/{trained}_1.png")
    assert scored(ra, run).samples == own.samples + 10
    assert scored(ra, run, "split=val").samples == 4

    for seed in range(50):
        write(scene(seed).resize((48, 48)), f"other/{'AB'[seed % 2]}/photo {seed}.jpg")
    assert scored(ra, run, "data.root=other").samples == own.samples + 10
    assert scored(ra, run, f"data.root={scenes('one_class', [301, 303])}").samples == 2
    scenes("seen", [trained])
    ra(*EVAL, run, "data.root=seen", fails="trained or validated on every image")


def test_what_the_initial_weights_saw_is_not_scored_either(ra):
    scenes("d", range(60))
    ra(*TRAIN, "data.root=d", "output_dir=first")
    first = sources(read_folder("d").test)
    shutil.move("d/a", "a")
    scenes("d", range(100, 140))
    ra(*TRAIN, "data.root=d", "init_from=first", "data.split_seed=2", "output_dir=second")
    second = sources(read_folder("d", split_seed=2).test)
    kept = {number for number in second if number in first or number >= 100}
    assert Result.load("second/result.json").samples == len(kept) < len(second)
    Path("earlier/b").mkdir(parents=True)
    shutil.move("a", "earlier/a")
    assert scored(ra, "checkpoint=second", "data.root=earlier").samples == sum(n % 2 == 0 for n in first)


def test_a_run_on_arrays_is_not_scored_on_them_either(ra, finished_run, digits):
    for name, split in (("train", digits.train), ("test", digits.test)):
        for row in range(10):
            image = split.take(torch.tensor([row]))[0, 0].numpy()
            write(Image.fromarray(image), f"d/{int(split.labels[row])}/{name}{row}.png")
    run = f"checkpoint={shutil.copytree(finished_run, 'run')}"
    assert 10 <= scored(ra, run, "data=folder", "data.root=d").samples < 20
    ra(*EVAL, run, "data.split_seed=1", fails="would hold images that the run trained on")


def test_the_splits_of_earlier_releases_can_be_had():
    root = class_folders(Path("d"), ["all"], count=10) / "all"
    assert read_folder(root, by_position=True).test.rows.tolist() == [0, 3, 14, 16]
