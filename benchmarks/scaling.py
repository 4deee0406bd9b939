"""What must not grow: memory with the images evaluated or generated, and passes with the classes.

Each memory figure is the peak resident size of a process of its own. The pool of 1M images takes
3 GB in the temporary folder.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import ra_blocks

NETWORK = ["model.depths=[1,1]", "model.widths=[8,16]"]


def peak_megabytes(folder: Path, *arguments: str) -> int:
    job = subprocess.Popen(
        [sys.executable, "-m", "lightning_modules", *arguments], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"ra {' '.join(arguments)} failed")
    return usage.ru_maxrss // 1024


def write_images(root: Path, split: str, count: int) -> None:
    """Noise whose brightness tells the class, so that a brief training leaves images to attack."""
    rng = np.random.default_rng(count)
    for index in range(count):
        (folder := root / split / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 150, (32, 32, 3), np.uint8) + 100 * (index % 2)).save(
            folder / f"{index}.bmp"
        )


def write_pool(path: Path, count: int) -> None:
    block = np.random.default_rng(0).integers(0, 256, (10_000, 32, 32, 3), np.uint8).tobytes()
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("image.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "|u1", "fortran_order": False, "shape": (count, 32, 32, 3)}
            )
            for _ in range(count // 10_000):
                file.write(block)
        with archive.open("label.npy", "w") as file:
            np.save(file, np.arange(count) * 2 // count)


def passes_per_survivor(classes: int) -> float:
    """On a nearest-prototype classifier, at a budget that leaves about half of the images standing."""
    torch.manual_seed(0)
    prototypes, labels = torch.rand(classes, 192), torch.arange(400) % classes
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, classes))
    model[1].weight.data, model[1].bias.data = prototypes, -prototypes.square().sum(1) / 2
    images = (prototypes[labels] + 0.1 * torch.randn(400, 192)).clamp(0, 1).view(-1, 3, 8, 8)
    results = [ra_blocks.evaluate(model, images, labels, eps=eps / 200) for eps in range(36, 50)]
    result = min(results, key=lambda result: abs(result.robust_accuracy - 0.5))
    return round(result.passes / int(result.robust.sum()), 1)


def main() -> None:
    found: dict[str, dict[int, float]] = {
        "passes_per_survivor": {k: passes_per_survivor(k) for k in (10, 1000)}
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_images(folder / "data", "train", 5000)
        write_images(folder / "data", "test", 20)
        train = [
            "train",
            "data=folder",
            "data.root=data",
            *NETWORK,
            "method=fast_at",
            "trainer.max_epochs=1",
            "data.val_size=20",
        ]
        for count in (100_000, 1_000_000):
            write_pool(folder / "pool.npz", count)
            peak = peak_megabytes(folder, *train, "data.generated=pool.npz", f"output_dir={count}")
            found.setdefault("training_peak_mb_by_pool", {})[count] = peak
        for count in (1000, 10_000):
            write_images(folder / str(count), "test", count)
            peak = peak_megabytes(folder, "eval", "checkpoint=100000", "data=folder", f"data.root={count}")
            found.setdefault("evaluation_peak_mb_by_images", {})[count] = peak
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
