"""Whether a stored result still describes the model. Edited code changes a model, and not its weights."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_modules.data import Split
from ra_blocks import Result
from ra_blocks.attacks.guard import seed_globally, untouched
from ra_blocks.attacks.noise import uniform
from ra_blocks.attacks.objectives import differ, logits_of
from ra_blocks.core.folders import adversarial_folder
from ra_blocks.core.seeds import seeded_generator

IMAGES, CLASSES = 4, 12


def witness_logits(model: nn.Module, split: Split) -> Tensor:
    """Some logits of a few images, clean and with noise. Rounding, for one, leaves a clean image as it is."""
    images = split[torch.linspace(0, len(split) - 1, IMAGES).long()]
    noisy = (images + 0.1 * uniform(images, seeded_generator("witness"))).clamp(0, 1)
    with untouched(model):
        seed_globally(0)
        logits = logits_of(model, torch.cat([images, noisy]))
    return torch.cat([logits[:, :CLASSES], logits.amax(1, keepdim=True)], 1).nan_to_num(0, 0, 0)


def still_holds(result: Result, logits: Tensor) -> bool:
    """A result of release 0.1 has no logits, so nothing shows that it does."""
    return "logits" in result.context and not differ(torch.tensor(result.context["logits"]), logits)


def numbered(record: Path) -> Iterator[Path]:
    """`record`, and the names for further results of the same request."""
    return itertools.chain([record], (record.with_stem(f"{record.stem}-{n}") for n in itertools.count(2)))


def set_aside(record: Path) -> Path:
    """Move a result, with its figure and attacked images, into a new folder that reports pass over."""
    folder = next(path for path in numbered(record.with_name(".earlier")) if not path.exists())
    folder.mkdir()
    for path in (adversarial_folder(record), record.with_suffix(".png"), record):
        if path.exists():
            path.rename(folder / path.name)
    return folder
