"""Random draws that leave the global random state alone."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ra_blocks.core.seeds import seeded_generator

Generators = torch.Generator | Sequence[torch.Generator]
"""One generator for a batch, or one for each image."""


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Values of shape (N,), shaped to broadcast over the images `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


_calls_at_state = Counter[int]()
"""How often noise was asked for since PyTorch's global random state last changed."""


def fresh_generator(device: torch.device) -> torch.Generator:
    """New noise at each call. It follows the global seed, and leaves the global state where it is."""
    state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
    if state not in _calls_at_state:
        _calls_at_state.clear()
    _calls_at_state[state] += 1
    return seeded_generator("attack", state, _calls_at_state[state], device=device)


def fingerprints(images: Tensor) -> list[int]:
    return [zlib.crc32(image.tobytes()) for image in images.detach().float().cpu().numpy()]


def image_generators(prints: Sequence[int], *seed: int | str) -> list[torch.Generator]:
    """Streams keyed on each image's content, so that batch size, order and devices don't change a score."""
    return [seeded_generator(*seed, fingerprint) for fingerprint in prints]


def select(generators: Generators, rows: Tensor) -> Generators:
    return generators if isinstance(generators, torch.Generator) else [generators[i] for i in rows.tolist()]


def draw_seed(generators: Generators) -> int:
    """A seed for code that only uses the global random state."""
    first = generators if isinstance(generators, torch.Generator) else generators[0]
    return int(torch.randint(2**31, (), generator=first, device=first.device))


def image_seeds(generators: Generators, count: int) -> list[int]:
    return [draw_seed(select(generators, row)) for row in torch.arange(count)[:, None]]


def _draw(
    sample: Callable[..., Tensor], shape: Sequence[int], like: Tensor, generators: Generators
) -> Tensor:
    if isinstance(generators, torch.Generator):
        return sample(tuple(shape), generator=generators, device=generators.device).to(like)
    drawn = torch.stack([sample(tuple(shape[1:]), generator=g, device=g.device) for g in generators])
    return drawn.to(like, non_blocking=like.is_cuda)


def uniform(like: Tensor, generators: Generators) -> Tensor:
    """Noise in [−1, 1)."""
    return _draw(torch.rand, like.shape, like, generators).mul_(2).sub_(1)


def gaussian(like: Tensor, generators: Generators) -> Tensor:
    return _draw(torch.randn, like.shape, like, generators)


def fraction(like: Tensor, generators: Generators) -> Tensor:
    """One number in [0, 1) for each image, shaped to multiply `like`."""
    return per_image(_draw(torch.rand, (len(like),), like, generators), like)
