"""What an attack may be asked for besides a budget: a target class, and a mask of the pixels to change."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ra_blocks.attacks.bpda import BeforeHead, saturating_head
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.core.errors import InputError

SOFTNESS = 0.25
"""Rivals of the target share the gradient if they are within about this share of its distance to the top."""


class Aimed(nn.Module):
    """`model` as a classifier of two classes: 1 where it answers `target`, and 0 where it does not.

    Any attack on class 0 is then a targeted attack on `model`.
    """

    def __init__(self, model: nn.Module, target: int, image: Tensor) -> None:
        super().__init__()
        self.model = BeforeHead(model) if saturating_head(model, image) else model
        self.target, self.training = target, getattr(model, "training", False)

    def forward(self, images: Tensor) -> Tensor:
        logits = forward_logits(self.model, images).float()
        if self.target >= logits.shape[1]:
            raise InputError(f"target={self.target} is none of the model's {logits.shape[1]} classes.")
        with torch._C.DisableTorchFunction():  # BPDA must not take this for the model's doing.
            own, rivals = (
                logits[:, self.target],
                torch.cat([logits[:, : self.target], logits[:, self.target + 1 :]], 1),
            )
            best, fixed = rivals.detach().amax(1), logits.detach()
            width = SOFTNESS * (best - own.detach()).abs() + 0.02 * fixed.std(1).nan_to_num(0, 0) + 1e-20
            pull = ((rivals.detach() / width[:, None]).softmax(1) * rivals.clamp_min(-1e30)).sum(1)
            lead = own - best - (pull - pull.detach())
            # Of tied classes, the first is the answer.
            return torch.stack([torch.zeros_like(lead), lead + 1e-30 * (fixed.argmax(1) == self.target)], 1)


def _tensor(name: str, given: object) -> Tensor:
    try:
        return torch.as_tensor(given).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be made of numbers, not {given!r:.60}.") from None


def _targets(given: object, count: int) -> Tensor:
    targets = _tensor("target", given)
    is_whole = not (targets.is_floating_point() or targets.dtype == torch.bool)
    if not is_whole or targets.shape not in ((), (count,)) or (targets < 0).any():
        raise InputError(
            f"target must be a class number, or one for each of the {count} images, not {given!r:.60}."
        )
    return targets.long().expand(count)


def _masks(given: object, count: int, shape: torch.Size) -> Tensor:
    """With one row that all images share, or one for each."""
    masks, whole = _tensor("mask", given), (count, *shape)
    given_shape, masks = list(masks.shape), masks.view(*[1] * (len(whole) - masks.dim()), *masks.shape)
    if masks.dim() > len(whole) or any(
        have not in (1, need) for have, need in zip(masks.shape, whole, strict=True)
    ):
        raise InputError(
            f"A mask of shape {given_shape} does not fit {count} images of shape {list(shape)}. "
            "Give it the shape of one image, or of them all. A side of 1 stands for all of that side."
        )
    if not ((masks == 0) | (masks == 1)).all() or not masks.any():
        raise InputError(
            "A mask must be 1 where the attack may change a pixel, and 0 elsewhere. It needs a 1."
        )
    return masks.bool()


@dataclass(frozen=True)
class Aim:
    """The target of each image and the masks, on the host. Either is `None` if it was not asked for."""

    targets: Tensor | None = None
    masks: Tensor | None = None

    @classmethod
    def parse(cls, target: object, mask: object, count: int, shape: torch.Size) -> Self:
        return cls(
            None if target is None else _targets(target, count),
            None if mask is None else _masks(mask, count, shape),
        )

    def __bool__(self) -> bool:
        return self.targets is not None or self.masks is not None

    def __getitem__(self, rows: Tensor) -> "Aim":
        masks = self.masks if self.masks is None or len(self.masks) == 1 else self.masks[rows]
        return Aim(None if self.targets is None else self.targets[rows], masks)

    def groups(self, count: int, device: torch.device) -> Iterator[tuple[Tensor, int | None, Tensor | None]]:
        """The rows that share a target and a mask, with both. Each group is attacked by itself."""
        keys = torch.zeros(count, 2, dtype=torch.long)
        if self.targets is not None:
            keys[:, 0] = self.targets
        if self.masks is not None and len(self.masks) > 1:
            keys[:, 1] = self.masks.unique(dim=0, return_inverse=True)[1]
        for key in keys.unique(dim=0):
            own = self[rows := (keys == key).all(1).nonzero()[:, 0]]
            target = None if own.targets is None else int(key[0])
            yield rows, target, None if own.masks is None else own.masks[0].to(device)

    def record(self) -> dict[str, Any]:
        """For a result's protocol: the class that all share, or else a checksum, and that of the masks."""
        found: dict[str, Any] = {}
        if self.targets is not None:
            found["target"] = (
                int(self.targets[0]) if len(self.targets.unique()) == 1 else digest(self.targets)
            )
        return found | ({} if self.masks is None else {"mask": digest(self.masks)})


def digest(values: Tensor) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def aimed(model: nn.Module, images: Tensor, labels: Tensor, target: int | None) -> tuple[nn.Module, Tensor]:
    """The model and labels under which an untargeted attack drives `images` to `target`, if there is one."""
    if target is None:
        return model, labels
    return Aimed(model, target, images[:1]), labels.new_zeros(len(labels), dtype=torch.long)
