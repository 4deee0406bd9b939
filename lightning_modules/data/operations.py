"""torchvision's image operations on a batch (N, C, H, W), with a strength of its own for each image.

What is drawn at random is drawn on the CPU, so choosing the images for an operation never makes a GPU wait.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from ra_blocks.core.devices import sent_to

Operation = Callable[[Tensor, Tensor], Tensor]


def boxes(pixels: Tensor, corners: Tensor, sizes: Tensor) -> Tensor:
    """Masks (N, 1, H, W) of the boxes with these (top, left) corners and (height, width) sizes."""
    starts, ends = sent_to(pixels, torch.stack([corners, corners + sizes]))
    rows, columns = (
        (places >= starts[:, axis, None]) & (places < ends[:, axis, None])
        for axis, places in enumerate(torch.arange(side, device=pixels.device) for side in pixels.shape[2:])
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


def _warped(pixels: Tensor, *entries: Tensor | float) -> Tensor:
    """Each pixel takes the nearest value at (xx·x + xy·y + x0, yx·x + yy·y + y0), or else black.

    The six `entries` come in that order, and places are in pixels from the image's centre.
    """
    zeros, (height, width) = pixels.new_zeros(len(pixels)), pixels.shape[2:]
    xx, xy, x0, yx, yy, y0 = (zeros + entry for entry in entries)
    aspect = height / width
    matrices = torch.stack([xx, xy * aspect, 2 * x0 / width, yx / aspect, yy, 2 * y0 / height], 1)
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(matrices.view(-1, 2, 3), list(pixels.shape), align_corners=False)
        return F.grid_sample(pixels, grid, "nearest", align_corners=False)


def rotated(pixels: Tensor, degrees: Tensor) -> Tensor:
    """Each image, turned anticlockwise about its centre by its own angle."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return _warped(pixels, cos, -sin, 0, sin, cos, 0)


def shifted(pixels: Tensor, down: Tensor | float = 0, right: Tensor | float = 0) -> Tensor:
    return _warped(pixels, 1, 0, -right, 0, 1, -down)


def sheared(pixels: Tensor, slopes: Tensor, *, along_x: bool, from_corner: bool = False) -> Tensor:
    offsets = slopes * (from_corner * pixels.shape[2 if along_x else 3] / 2)
    return _warped(pixels, *((1, slopes, offsets, 0, 1, 0) if along_x else (1, 0, 0, slopes, 1, offsets)))


def _away_from(adjust: Callable[[Tensor, float], Tensor]) -> Operation:
    """An adjustment by a factor is a step from the image at the factor 0 towards the image as it is."""

    def adjusted(pixels: Tensor, factors: Tensor) -> Tensor:
        if pixels.shape[1] not in (1, 3):  # Such channels are no colours, so each is an image of its own.
            neutral = adjust(pixels.flatten(0, 1)[:, None], 0.0).view_as(pixels)
        else:
            neutral = adjust(pixels, 0.0)
        return neutral.lerp(pixels, factors.view(-1, 1, 1, 1)).clamp_(0, 1)

    return adjusted


brightness, contrast = _away_from(vision.adjust_brightness), _away_from(vision.adjust_contrast)
saturation = _away_from(vision.adjust_saturation)


def sharpness(pixels: Tensor, factors: Tensor) -> Tensor:
    """Away from a blur that counts a pixel five times and its neighbours once. The border stays as it is."""
    blurred = pixels.clone()
    if min(pixels.shape[2:]) > 2:
        blurred[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(pixels, 3, 1) + 4 * pixels[..., 1:-1, 1:-1]) / 13
    return blurred.lerp_(pixels, factors.view(-1, 1, 1, 1)).clamp_(0, 1)


def autocontrast(pixels: Tensor, _: Tensor) -> Tensor:
    low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
    return ((pixels - low) / (high - low)).where(high > low, pixels)


def equalized(pixels: Tensor, _: Tensor) -> Tensor:
    return vision.equalize((pixels * 255).round().byte()) / 255


def posterized(pixels: Tensor, bits: Tensor) -> Tensor:
    steps = 2 ** (8 - bits.view(-1, 1, 1, 1))
    return ((pixels * 255).round() / steps).floor() * steps / 255


def solarized(pixels: Tensor, thresholds: Tensor) -> Tensor:
    return pixels.where(pixels < thresholds.view(-1, 1, 1, 1), 1 - pixels)


def one_each(pixels: Tensor, choices: Tensor, operations: Sequence[tuple[Operation, Tensor]]) -> Tensor:
    """Change each image by the operation of its choice. Each operation has a strength for every image."""
    changed = pixels.clone()
    for number, (operation, strengths) in enumerate(operations):
        if len(rows := (choices == number).nonzero()[:, 0]):
            places = sent_to(pixels, rows)
            changed[places] = operation(pixels[places], sent_to(pixels, strengths[rows].float()))
    return changed
