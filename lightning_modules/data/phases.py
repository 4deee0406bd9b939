"""Progressive resizing."""

from dataclasses import dataclass

from lightning_modules.data.shrinking import INTERPOLATIONS
from ra_blocks.core.arguments import check_choice, check_int, check_number, check_size
from ra_blocks.core.limits import MAX_IMAGE_SIDE


@dataclass(frozen=True, kw_only=True)
class Phase:
    """An early part of training that has its own crop size and batch size, for progressive resizing.

    Pass a list of them to `ImageData`. After the last phase, training uses the image size of the data and the
    batch size of the `ImageData`.

    Attributes:
        until: The fraction of the epochs after which the phase ends, from 0 to 1. It is rounded to a whole
            epoch.
        size: The side of the random resized crops, in pixels.
        batch_size: The number of images in each update, over all devices and accumulation steps.
        short_side: The length to resize each image's short side to before the crop. `None` crops from the
            image at its original size.
        interpolation: How to do that: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.

    Examples:
        >>> from lightning_modules.data import Phase
        >>> phases = [
        ...     Phase(until=0.4, size=128, batch_size=512, short_side=160),
        ...     Phase(until=0.8, size=224, batch_size=224, short_side=352),
        ... ]
        >>> [(phase.size, round(phase.until * 15)) for phase in phases]  # When each ends, of 15 epochs.
        [(128, 6), (224, 12)]
    """

    until: float
    size: int
    batch_size: int
    short_side: int | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        check_number("A phase's until", self.until, 0, 1)
        check_int("A phase's batch_size", self.batch_size)
        check_size("A phase's size", self.size)
        check_choice("A phase's interpolation", self.interpolation, INTERPOLATIONS)
        if self.short_side:
            check_int("A phase's short_side", self.short_side, 1, 2 * MAX_IMAGE_SIDE)
