"""Independent random streams from one seed, and seeded samples."""

import hashlib

import torch
from torch import Tensor


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, such as `(seed, "augment", epoch, step)`."""
    digest = hashlib.blake2b(":".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seeded_generator(*parts: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*parts))


def stratified_sample(labels: Tensor, count: int, seed: int) -> Tensor:
    """`count` sorted indices. With one seed, a larger sample contains every smaller one."""
    shuffled = torch.randperm(len(labels), generator=seeded_generator(seed, "sample"))
    _, classes, sizes = labels.cpu()[shuffled].unique(return_inverse=True, return_counts=True)
    by_class = classes.argsort(stable=True)
    rank = torch.empty_like(by_class)
    rank[by_class] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[classes[by_class]]
    # Taking images in the order of their quantile within their class draws on all classes in proportion.
    quantile = (rank.double() + 0.5) / sizes[classes]
    return shuffled[quantile.argsort(stable=True)[:count]].sort().values
