"""Blank stand-ins for the published data sets, so that a sweep can be planned before they are fetched."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_modules.data import ImageData, Split, Splits
from lightning_modules.data.image_files import ImageFiles
from lightning_modules.jobs.config import load_config
from lightning_modules.jobs.config.data import DataConfig
from lightning_modules.jobs.config.targets import call
from lightning_modules.runtime.console import warn
from ra_blocks.core.arguments import check_options
from ra_blocks.core.errors import MissingFileError


class _Published(NamedTuple):
    side: int
    classes: int
    train: int
    test: int
    channels: int = 3


_PUBLISHED = {
    "cifar10": _Published(32, 10, 50_000, 10_000),
    "cifar100": _Published(32, 100, 50_000, 10_000),
    "mnist": _Published(28, 10, 60_000, 10_000, channels=1),
    "svhn": _Published(32, 10, 73_257, 26_032),
    "tiny_imagenet": _Published(64, 200, 100_000, 10_000),
    "imagenet": _Published(224, 1000, 1_281_167, 50_000),
}


class _BlankFiles(ImageFiles):
    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.zeros(1, dtype=torch.uint8).expand(len(rows), *self.shape[1:])


def _blank_splits(config: DataConfig) -> Splits:
    published, options = _PUBLISHED[config.name], config.reader.options
    check_options("data", config.reader.locate(), config.reader_options(), are_keys=True)
    decoding = {"size": published.side, "channels": published.channels} | {
        k: options[k] for k in ("size", "resize", "interpolation") if k in options
    }

    def split(count: int) -> Split:
        images = call(_BlankFiles, "data", decoding, [""])
        return Split(
            images, torch.arange(count) % published.classes, rows=torch.zeros(count, dtype=torch.long)
        )

    test, val = split(published.test), None
    if options.get("halve_val"):
        test, val = test.divide(len(test) // 2, 0)
    classes = [str(label) for label in range(published.classes)]
    return Splits(classes=classes, train=split(published.train), val=val, test=test)


def data_for_plan(config: DataConfig) -> tuple[ImageData, bool]:
    """The data, and whether it is real. Nothing is downloaded.

    A published set may be absent where the job would download it, or where `data.root` was not set.
    """
    if config.name not in _PUBLISHED:
        return config.build(0), True
    options = config.reader.options
    try:
        return (config.with_options(download=False) if options.get("download") else config).build(0), True
    except MissingFileError as error:
        usual_root = load_config("train", [f"data={config.name}"])["data"]["root"]
        if not options.get("download") and options.get("root") != usual_root:
            raise
        data = dataclasses.replace(config, generated=None).build(0, _blank_splits(config))
        outcome = "download it." if options.get("download") else f"stop: {error}"
        warn(f"The data is not here, so this plan takes its published sizes. A run would {outcome}")
        return data, False
