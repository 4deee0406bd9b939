"""Sizes past any real use. Input beyond them is refused before memory is spent on it."""

from ra_blocks.core.errors import InputError

MAX_PARAMETERS = 5 * 10**9
MAX_IMAGE_PIXELS = 250 * 10**6
"""Of an image once it is resized. Pillow has its own limit on files."""

MAX_IMAGE_SIDE = 4096
"""Of the images that a network is given."""

MAX_EXPANDED_BYTES = 16 * 2**30
"""What the archive of a table or a checkpoint may unpack to."""

MAX_SMALL_SET_BYTES = 2 * 2**30
"""The same for CIFAR and Tiny-ImageNet, which are unpacked in memory."""

MAX_POOL_BYTES = 2**40
"""The same for one file of generated images."""

MAX_TEXT_BYTES = 2**30
MAX_YAML_BYTES = 4 * 2**20
MAX_LINE_LENGTH = 2**22
MAX_NESTING = 64
MAX_YAML_VALUES = 10**6
"""Counted with aliases written out."""


def check_expansion(archive: object, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{archive} unpacks to {size:,} bytes or more, over the limit of {limit // 2**30:,} GB."
        )
