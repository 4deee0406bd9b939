"""Reading image files: resized crops on one core, and `ra eval samples=10` as a folder grows."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from torchvision import datasets, transforms

from lightning_modules.data import Augmentation, ImageData, read_folder
from ra_blocks.evaluation.provenance import hardware

SIZE, SHORT_SIDE, BATCH, ROUNDS = 128, 160, 128, 5


def median_seconds(sides: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The sides take turns. The first round, which fills the caches, is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS + 1):
        for name, side in sides.items():
            started = time.perf_counter()
            side()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def crops(photographs: list[Path], folder: Path) -> None:
    """Fast-AT's first phase. The time is that of a worker, up to the batch that it sends."""
    for split in ("train", "val", "test"):
        for index in range(4 * BATCH if split == "train" else 2):
            (place := folder / split / str(index % 2)).mkdir(parents=True, exist_ok=True)
            shutil.copy(photographs[index % len(photographs)], place / f"{index}.jpg")
    steps = [transforms.Resize(SHORT_SIDE), transforms.RandomResizedCrop(SIZE)]
    steps += [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    plain = datasets.ImageFolder(folder / "train", transforms.Compose(steps))

    def ours(cache: Path | None) -> Callable[[], object]:
        options = {"batch_size": BATCH, "short_side": SHORT_SIDE, "cache": cache}
        augmentation = Augmentation(resized_crop=True, flip=True)
        data = ImageData(read_folder(folder, size=SIZE), augmentation=augmentation, **options)
        batches = data.train_dataloader().batches
        return lambda: [batches.read(0, index) for index in range(len(batches))]

    sides = {"torchvision": lambda: list(plain), "ours": ours(None), "ours, cached": ours(folder / ".cache")}
    for name, seconds in median_seconds(sides).items():
        print(f"{name}: {len(plain) / seconds:,.0f} images a second")


def evaluating(folder: Path) -> None:
    def ra(*arguments: str) -> None:
        command = [sys.executable, "-m", "lightning_modules", *arguments, "trainer.accelerator=cpu"]
        subprocess.run(command, check=True, capture_output=True, cwd=folder)

    def side(count: int) -> Callable[[], object]:
        for index in range(count):
            place = folder / str(count) / ("test" if index % 20 < 10 else "train") / str(index % 10)
            place.mkdir(parents=True, exist_ok=True)
            Image.effect_noise((32, 32), 60).convert("RGB").save(place / f"{index}.jpg")
        data = ["data=folder", f"data.root={count}", "data.train_size=20", "data.val_size=10"]
        ra(
            "train",
            *data,
            "trainer.max_steps=1",
            "method=fast_at",
            "eval.samples=1",
            f"output_dir=run{count}",
        )

        def evaluate() -> None:
            shutil.rmtree(folder / f"run{count}/evaluations", ignore_errors=True)
            ra("eval", f"checkpoint=run{count}", "samples=10", "suite=pgd", "steps=1", "checks=none")

        return evaluate

    for name, seconds in median_seconds({f"{count:,}": side(count) for count in (1000, 100_000)}).items():
        print(f"ra eval samples=10, {name} files: {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder of JPEG files of ImageNet's size")
    photographs = sorted(p for p in parser.parse_args().photographs.iterdir() if ".jp" in p.suffix.lower())
    if not photographs:
        parser.error("That folder has no JPEG files.")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as folder:
        crops(photographs, Path(folder, "photographs"))
        evaluating(Path(folder))
    print(hardware(torch.device("cpu")))


if __name__ == "__main__":
    main()
