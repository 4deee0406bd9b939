"""How a run made its images from files, for a checkpoint to record and for timm to repeat."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ra_blocks.core.arguments import check_int, check_mapping, check_size

PREPROCESSING = "preprocessing"
"""Its key in the header of a checkpoint or an export."""

logger = logging.getLogger("ra_blocks")


def preprocessing_of(data: Mapping[str, Any]) -> dict[str, Any]:
    """The header's entry for a config's `data`. There is none for a reader of the user's own."""
    if not str(data.get("_target_")).startswith("lightning_modules.data."):
        return {}
    interpolation = data.get("interpolation", "bilinear")
    return {PREPROCESSING: {"resize": data.get("resize"), "interpolation": interpolation}}


def timm_transform(header: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of timm's data config that prepare an image as the run did, with a warning where none do."""
    if PREPROCESSING not in header or "image_shape" not in header:
        return {}
    stated, size = check_mapping(PREPROCESSING, header[PREPROCESSING]), header["image_shape"][1:]
    resize, mode = stated.get("resize"), "center"
    if isinstance(resize, Sequence):
        resized, mode = list(check_size("resize", resize)), "squash"
    else:  # timm enlarges both sides alike, where we set the short one.
        resized = [check_int("resize", resize)] * 2 if resize else size
    share = min(size) / min(resized)
    if math.floor(min(size) / share) < min(resized):  # timm rounds down, so 72.99999 would be 72.
        share = math.nextafter(share, 0)
    if resize is False or [math.floor(side / share) for side in size] != resized:
        logger.warning(
            "timm's transform cannot repeat data.resize=%s with a crop of %s×%s px, so config.json only "
            "comes near it. Resize and crop the images yourself.",
            str(resize).lower(),
            *size,
        )
    return {"interpolation": stated.get("interpolation"), "crop_pct": share, "crop_mode": mode}
