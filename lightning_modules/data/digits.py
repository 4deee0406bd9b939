"""scikit-learn's embedded 8×8 digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lightning_modules.data.splits import Split, Splits
from ra_blocks.arguments import check_int, check_size


def read_digits(*, size: int | Sequence[int] = 8, split_seed: int = 0) -> Splits:
    """1,437 training and 360 test images, upsampled to `size` where a stem needs room."""
    from sklearn.datasets import load_digits

    check_int("For digits, data.size", max(check_size("data.size", size)), 1, 512)
    digits = load_digits()
    images = torch.from_numpy(digits.images).float()[:, None] / 16
    images = F.interpolate(images, check_size("data.size", size), mode="bilinear")
    everything = Split(
        (images * 255).round().byte(), torch.from_numpy(digits.target), "scikit-learn's digits"
    )
    train, test = everything.divide(360, split_seed)
    return Splits(classes=[str(digit) for digit in range(10)], train=train, test=test)
