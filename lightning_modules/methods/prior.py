"""The perturbation and the gradient momentum that FGSM-PGI keeps for each training image."""

import math
from collections.abc import Sequence, Sized
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Subset

from ra_blocks.core.errors import InputError

_LEVELS = 120
"""A perturbation is kept in this many steps of the budget, which holds whole 255ths exactly at 8/255."""

_MOST_BYTES = 32 * 2**30


def dataset_size(loader: object) -> int:
    """How many images the indices of a loader's batches can stand for."""
    dataset, size = getattr(loader, "dataset", None), 0
    while isinstance(dataset, Sized):  # A subset hands on the indices of the whole.
        size = max(size, len(dataset))
        dataset = dataset.dataset if isinstance(dataset, Subset) else None
    if not size:
        raise InputError("FGSM-PGI needs one training loader, whose dataset has a length. Or use n_fgsm.")
    return size


def check_room(shape: Sequence[int]) -> None:
    """Refuse a training set of the shape (images, C, H, W) whose perturbations no device could hold."""
    if (needed := 3 * math.prod(shape)) > _MOST_BYTES:
        raise InputError(
            f"FGSM-PGI would keep {needed / 2**30:.0f} GiB of perturbations for {shape[0]:,} images. "
            "Use n_fgsm or fast_at, which keep none."
        )


class Prior(NamedTuple):
    """What FGSM-PGI keeps. Every process holds all of it, since each gets other images in each epoch.

    Attributes:
        perturbations: int8 (images, C, H, W), in `_LEVELS` steps of the budget.
        momenta: bfloat16, of the same shape.
        is_known: Which images have been seen within `span`.
        span: How often the perturbations have been drawn afresh.
    """

    perturbations: Tensor
    momenta: Tensor
    is_known: Tensor
    span: int = 0

    @classmethod
    def empty(cls, size: int, like: Tensor) -> "Prior":
        shape = (size, *like.shape[1:])
        check_room(shape)
        dtypes = (torch.int8, torch.bfloat16)
        perturbations, momenta = (like.new_zeros(shape, dtype=dtype) for dtype in dtypes)
        return cls(perturbations, momenta, like.new_zeros(size, dtype=torch.bool))

    def ready_for(self, images: Tensor, span: int) -> "Prior":
        """On the device of `images`, and with nothing known from an earlier span."""
        if images.shape[1:] != self.perturbations.shape[1:]:
            raise InputError(
                f"FGSM-PGI has kept perturbations of the shape {list(self.perturbations.shape[1:])}, and "
                f"these images have {list(images.shape[1:])}. Train at one size, or use n_fgsm."
            )
        perturbations, momenta, is_known = (tensor.to(images.device) for tensor in self[:3])
        if span != self.span:
            is_known = torch.zeros_like(is_known)
        return Prior(perturbations, momenta, is_known, span)

    def check(self, indices: Tensor) -> None:
        """Refuse indices outside the training set. This makes the host wait for a GPU."""
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= len(self.is_known):
            raise InputError(
                f"A batch has indices from {low} to {high}, and the training set has {len(self.is_known)} "
                "images. Wrap the whole dataset in Indexed, as the last step before the DataLoader."
            )

    def look_up(self, indices: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The perturbations in units of the budget, and the momenta. An unknown image gets random signs."""
        kept, is_known = self.perturbations[indices] / _LEVELS, self.is_known[indices]
        is_known = is_known.view(-1, *[1] * (kept.dim() - 1))
        coins = torch.randint(2, kept.shape, generator=generator, device=generator.device).to(kept.device)
        return kept.where(is_known, 2 * coins - 1), self.momenta[indices].float() * is_known

    def keep(self, indices: Tensor, perturbations: Tensor, momenta: Tensor, *, is_shared: bool) -> None:
        """With `is_shared`, every process must call this, with a batch of the same size."""
        parts = [indices, (perturbations * _LEVELS).round().to(torch.int8), momenta.to(torch.bfloat16)]
        indices, perturbations, momenta = map(_from_all, parts) if is_shared else parts
        # Where an image comes twice, the order of the writes must not decide which is kept.
        last = ((indices[:, None] == indices) * torch.arange(len(indices), device=indices.device)).amax(1)
        self.perturbations[indices], self.momenta[indices] = perturbations[last], momenta[last]
        self.is_known.index_fill_(0, indices, True)


def _from_all(part: Tensor) -> Tensor:
    parts = [
        torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())
    ]
    dist.all_gather(parts, part.contiguous())
    return torch.cat(parts)
