"""What `evaluate` is given: checked before any attack runs."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import check_pixels
from ra_blocks.attacks.classifier import Statistics, as_logits
from ra_blocks.attacks.guard import is_device_error
from ra_blocks.attacks.labels import is_soft
from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.limits import MAX_IMAGE_SIDE
from ra_blocks.core.seeds import stratified_sample
from ra_blocks.evaluation.loaders import SpooledImages


class ImageSource(Protocol):
    """Images that a tensor of indices turns into a float batch (N, C, H, W). A tensor is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


@runtime_checkable
class LabelledSource(ImageSource, Protocol):
    """An `ImageSource` that has its labels with it, as a `Split` does."""

    labels: Tensor
    image_shape: tuple[int, ...]


@dataclass(frozen=True)
class _Pixels:
    """Normalised images, given as pixels."""

    images: ImageSource
    statistics: Statistics

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor) -> Tensor:
        check_pixels(pixels := self.statistics.to_pixels(self.images[indices]), self.statistics)
        return pixels


def checked_inputs(
    images: Any, labels: object, batch_size: int, statistics: Statistics | None
) -> tuple[ImageSource, Tensor]:
    """Pixels in [0, 1] and their classes, from any form that `evaluate` takes."""
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.ascontiguousarray(images))
    if labels is None:
        if isinstance(images, Tensor):
            raise InputError(
                "A tensor of images needs its labels. Call evaluate(model, images, labels, ...)."
            )
        if isinstance(images, LabelledSource) and not isinstance(images, torch.utils.data.Dataset):
            labels = images.labels
        else:
            images, statistics = SpooledImages(images, batch_size, statistics), None
            labels = images.labels
    elif isinstance(images, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise InputError(f"A {type(images).__name__} brings its own labels. Leave labels out.")
    elif isinstance(images, list | tuple):
        raise InputError(
            f"images must be one tensor (N, C, H, W), not a {type(images).__name__}. Stack them."
        )
    if len(images) == 0:
        raise InputError("There are no images to evaluate. Pass at least one.")
    if isinstance(images, Tensor) and not statistics:
        check_pixels(images)
    source = _Pixels(images, statistics) if statistics else images
    return source, _checked_labels(labels, len(images))


def _checked_labels(given: object, count: int) -> Tensor:
    labels = torch.as_tensor(given).detach().cpu()
    if labels.shape != (count,) or labels.is_floating_point():
        raise InputError(
            f"labels must be {count} class numbers, one for each image, not {labels.dtype} of shape "
            f"{list(labels.shape)}. For one-hot labels, pass labels.argmax(1)."
        )
    return labels.long()


def choose_samples(labels: Tensor, samples: int | None, sampling: str, seed: int) -> Tensor:
    check_choice("sampling", sampling, ("stratified", "first"))
    count = len(labels) if samples is None else check_int("samples", samples, 1, len(labels))
    if sampling == "first" or count == len(labels):
        return torch.arange(count)
    return stratified_sample(labels, count, seed)


def load_batch(images: ImageSource, indices: Tensor, device: torch.device) -> Tensor:
    batch = images[indices].detach()
    if batch.dim() == 4 and max(batch.shape[2:]) > MAX_IMAGE_SIDE:
        height, width = batch.shape[2:]
        raise InputError(f"Images of {height}×{width} px are over the limit of {MAX_IMAGE_SIDE:,} px a side.")
    check_pixels(batch)
    return batch.to(device, torch.float32).clamp(0, 1).clone(memory_format=torch.contiguous_format)


def count_classes(model: nn.Module, image: Tensor, labels: Tensor) -> int:
    """Try the model on one image, and check the labels against its outputs."""
    if other := {p.dtype for p in model.parameters() if p.is_floating_point()} - {torch.float32}:
        raise InputError(f"Evaluation needs float32, and the model is in {other.pop()}. Pass model.float().")
    try:
        with torch.no_grad():
            output = model(image.clone())
    except (RuntimeError, AssertionError) as error:
        if is_device_error(error):
            raise
        raise InputError(
            f"The model cannot take images of shape {list(image.shape[1:])}; they should be (C, H, W) "
            f"as it was trained on. It said: {first_line(error)}"
        ) from error
    return check_logits(as_logits(output), labels)


def check_logits(logits: Tensor, labels: Tensor) -> int:
    """Check class numbers or shares against a model's logits. Returns the number of classes."""
    if logits.dim() != 2 or logits.shape[1] < 2:
        adapter = "torch.cat([0 * z, z], 1)" if logits.shape[1:] == (1,) else "z.flatten(1)"
        raise InputError(
            f"The model must return logits (N, classes) for two classes or more, not shape "
            f"{list(logits.shape)}. Wrap it: ra_blocks.Classifier(model, output=lambda z: {adapter})."
        )
    classes = logits.shape[1]
    if is_soft(labels):
        if labels.shape[1] != classes:
            raise InputError(
                f"The labels have shares for {labels.shape[1]} classes, and the model has {classes}."
            )
    elif labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"Labels run from {int(labels.min())} to {int(labels.max())}, "
            f"and the model has {classes} classes. "
            f"Number them from 0 to {classes - 1}, in the model's order."
        )
    return classes
