"""scikit-learn's embedded 8×8 digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository)."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from lightning_modules.data.splits import Split, Splits
from ra_blocks.core.arguments import check_int, check_size


@functools.cache
def _embedded() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images, digits.target


def read_digits(*, size: int | Sequence[int] = 8, split_seed: int = 0) -> Splits:
    """Read scikit-learn's embedded greyscale digits, which need no download.

    Args:
        size: The size to scale the 8×8 images to, as one side or (height, width), up to 512. Enlarge them
            for a network that downsamples a lot.
        split_seed: The seed that chooses the test images, in proportion to the classes.

    Returns:
        `Splits` with 1,437 training and 360 test images, as uint8 (N, 1, height, width) in memory.

    Examples:
        >>> from lightning_modules.data import read_digits
        >>> splits = read_digits(size=16)
        >>> len(splits.train), len(splits.test), splits.test.image_shape
        (1437, 360, (1, 16, 16))
    """
    size = check_size("data.size", size)
    check_int("For digits, data.size", max(size), 1, 512)
    ink, labels = map(torch.tensor, _embedded())
    images = F.interpolate(ink.float()[:, None] / 16, size, mode="bilinear")
    everything = Split((images * 255).round().byte(), labels, "scikit-learn's digits")
    train, test = everything.divide(360, split_seed)
    return Splits(classes=[str(digit) for digit in range(10)], train=train, test=test)
