"""Data that can be read, and is probably not what its owner thinks."""

from collections.abc import Mapping

import torch

from lightning_modules.data.splits import Split
from ra_blocks.core.arguments import some_of

SAMPLE = 32
FEWEST_LEVELS = 65
"""Data of up to 14 bits in a 16-bit file spans fewer of the 256 levels."""


def sliver_warnings(split: Split) -> list[str]:
    rows = torch.linspace(0, len(split) - 1, min(len(split), SAMPLE)).long()
    low, high = map(int, split.take(rows).aminmax())
    if not 0 < high - low < FEWEST_LEVELS:
        return []
    return [
        f"The images of {split.origin} use a sliver of their range: in {len(rows)} of them, the darkest "
        f"value is {low} of 255 and the brightest {high}. A budget is then a far larger share of the signal. "
        "If they are 12-bit data in 16-bit files, scale them to the whole range."
    ]


def missing_classes(splits: Mapping[str, Split], classes: list[str]) -> list[str]:
    found = []
    for name, split in splits.items():
        counts = split.labels.bincount(minlength=len(classes)).tolist()
        if absent := [repr(own) for own, count in zip(classes, counts, strict=True) if not count]:
            found.append(f"The {name} split has no image of {len(absent)} class(es): {some_of(absent)}.")
    return found
