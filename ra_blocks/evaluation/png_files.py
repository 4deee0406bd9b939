"""Attacked images as 8-bit PNG files, which are within the budget and still fool the model when read back."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ra_blocks.attacks.fast import with_logits
from ra_blocks.attacks.noise import per_image
from ra_blocks.attacks.norms import Threat
from ra_blocks.attacks.objectives import input_gradient, is_correct, margin
from ra_blocks.core.errors import InputError, file_errors
from ra_blocks.core.files import atomic_write
from ra_blocks.core.text import printable, write_csv
from ra_blocks.evaluation.evaluator import Evaluator

STEPS = 30
_TILE, _CAPTION, _COLUMNS, _ROWS = 96, 28, 8, 6


def check_savable(shape: torch.Size, *, is_random: bool, has_budget: bool) -> None:
    if not has_budget:
        raise InputError("PNG files are for attacks within a budget, and this suite has none.")
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(f"A PNG file holds a grey or colour image, and these have the shape {list(shape)}.")
    if is_random:
        raise InputError("No file is sure to fool a random model. Save the attacked images as tensors.")


def _on_grid(point: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The levels of the longest change in the direction of `point` that rounds to within the budget.

    Also returns whether there is one. For a clean image that is off the grid itself, there may be none.
    """
    slack = 2e-7 if threat.norm == "Linf" else 0  # For 8/255 itself, in float32.

    def levels(scale: Tensor) -> Tensor:
        rounded = clean.lerp(point, per_image(scale, clean)).clamp(0, 1).mul(255).round()
        change = rounded / 255 - clean
        return rounded - change.sign() * (change.abs() > threat.eps + slack) if slack else rounded

    def fits(scale: Tensor) -> Tensor:
        return threat.size(levels(scale) / 255 - clean) <= threat.eps + slack

    low = clean.new_zeros(len(clean))
    for halving in range(12):
        low += 0.5**halving * fits(low + 0.5**halving) * (low < 1)
    return levels(low), fits(low)


def to_8_bits(evaluator: Evaluator, threat: Threat) -> tuple[Tensor, Tensor]:
    """A misclassified 8-bit form of each image that an attack broke, and for which images one was found.

    An attack stops at the first wrong answer, which rounding may undo. Such an image is pushed further.
    """
    pixels, is_kept = (
        torch.zeros_like(evaluator.images, dtype=torch.uint8),
        torch.zeros_like(evaluator.robust),
    )
    model, _ = with_logits(evaluator.model, evaluator.images, evaluator.batch_size, evaluator.logits)
    for rows in (evaluator.clean & ~evaluator.robust).nonzero()[:, 0].split(evaluator.batch_size):
        point = evaluator.adversarial[rows]
        for step in range(STEPS):
            if len(rows) == 0:
                break
            clean, labels = evaluator.images[rows], evaluator.labels[rows]
            levels, fits = _on_grid(point, clean, threat)
            logits, lead, gradient = input_gradient(model, levels / 255, margin, labels)
            is_clear = ~(lead < 4e-6 * logits.abs().amax(1))  # Or another batch size may round it back.
            is_done = fits & is_clear & ~is_correct(evaluator.classify(levels / 255), labels)
            pixels[rows], is_kept[rows] = levels.to(torch.uint8), is_done
            stride = 0.5 * (1 - step / STEPS) * threat.eps * threat.direction(gradient, clean)
            rows, point = rows[~is_done], threat.project(point + stride, clean)[~is_done]
    return pixels, is_kept


def _file(folder: Path, index: int) -> Path:
    return folder / "png" / f"{index:05}.png"


@file_errors()
def write_images(folder: Path, indices: Tensor, pixels: Tensor, is_kept: Tensor) -> None:
    for index, image, kept in zip(indices.tolist(), pixels.cpu(), is_kept.tolist(), strict=True):
        if not kept:
            _file(folder, index).unlink(missing_ok=True)  # Of an earlier evaluation into this folder.
            continue
        with atomic_write(_file(folder, index)) as file:
            Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, "PNG")


@file_errors()
def write_overview(folder: Path, saved: Sequence[Sequence[int]], names: Sequence[str]) -> None:
    """A list of the files, and a contact sheet of some. `saved` has each one's index, label and answer."""
    rows = [[_file(folder, index).name, index, label, answer] for index, label, answer in saved]
    write_csv(folder / "png" / "labels.csv", [["file", "index", "label", "prediction"], *rows])
    shown = [
        saved[row] for row in np.linspace(0, len(saved) - 1, min(len(saved), _COLUMNS * _ROWS), dtype=int)
    ]
    width, height = _TILE + 8, _TILE + _CAPTION + 8
    sheet = Image.new("RGB", (width * _COLUMNS, height * max(-(-len(shown) // _COLUMNS), 1)), "white")
    for place, (index, *classes) in enumerate(shown):
        left, top = 4 + place % _COLUMNS * width, 4 + place // _COLUMNS * height
        with Image.open(_file(folder, index)) as image:
            size = [max(side * _TILE // max(image.size), 1) for side in image.size]
            sheet.paste(image.resize((size[0], size[1]), Image.Resampling.NEAREST), (left, top))
        label, answer = (printable(names[c] if c < len(names) else c)[:14] for c in classes)
        ImageDraw.Draw(sheet).text(
            (left, top + _TILE + 1), f"{index}: {label}\nas {answer}", "black", spacing=2
        )
    with atomic_write(folder / "contact-sheet.png") as file:
        sheet.save(file, "PNG")
