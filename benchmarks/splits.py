"""The time and memory that dividing a folder takes, for several numbers of files.

python benchmarks/splits.py [COUNT ...]
"""

import argparse
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_modules.data import read_folder

CLASSES, FRAMES = 10, 20


def write_images(root: Path, count: int) -> None:
    """Images of 16 px. A fifth of them are the frames of short videos, which differ only by noise."""
    random = np.random.default_rng(0)
    for start in range(0, count, FRAMES):
        (folder := root / str(start // FRAMES % CLASSES)).mkdir(parents=True, exist_ok=True)
        scenes = random.integers(0, 248, (1 if random.random() < 0.2 else FRAMES, 16, 16, 3), np.uint8)
        for number, image in enumerate(scenes + random.integers(0, 8, (FRAMES, 16, 16, 3), np.uint8)):
            Image.fromarray(image).save(folder / f"{start + number}.bmp")


def cpu_seconds(root: Path) -> float:
    start = time.process_time()
    read_folder(root).with_validation()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["RA_BLOCKS_CACHE"] = str(Path(scratch, "cache"))
            write_images(root := Path(scratch, "images"), count)
            first, cached = cpu_seconds(root), cpu_seconds(root)
            tracemalloc.start()  # It slows Python down, so it gets a pass of its own.
            cpu_seconds(root)
            peak = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
        print(f"{count:,} files: {first:.1f} s of CPU, {cached:.1f} s from the cache, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
