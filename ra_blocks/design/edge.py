"""Small networks from a few choices of design, with the widths that fill a budget of MACs."""

from typing import Any

from ra_blocks.design.allocator import bisect_scale
from ra_blocks.models.cost import totals
from ra_blocks.models.spec import MAX_WIDTH, NetworkSpec

_STEMS: dict[str, tuple[str, int, int, int]] = {
    "late": ("cifar", 3, 1, 2),
    "strided": ("postponed", 3, 2, 1),
    "early": ("postponed", 3, 2, 2),
    "early5": ("postponed", 5, 2, 2),
    "patches": ("patchify", 4, 4, 1),
}
"""The stem, its kernel and its stride, and the stride of the first stage."""

_BLOCKS: dict[str, tuple[str, dict[str, Any]]] = {
    "basic": ("basic", {}),
    "post_activation": ("post_activation", {}),
    "fused": ("inverted", {"expansion": 2, "fused": True}),
    "inverted": ("inverted", {"expansion": 3}),
    "depthwise": ("inverted", {"expansion": 1}),
}

CHOICES: dict[str, tuple[Any, ...]] = {
    "stem": tuple(_STEMS),
    "stem_width": (16, 32),
    "block": tuple(_BLOCKS),
    "halvings": (3, 4),
    "depth": (1, 2),
    "growth": (1.25, 1.5, 2.0),
    "last_factor": (1.0, 1.5, 2.5),
    "activation": ("relu", "gelu", "silu", "prelu", "psilu", "pssilu"),
    "se_ratio": (None, 2, 4, 16),
}
"""The arguments of `edge_spec`. The shipped table names its networks by them, so their meaning is fixed."""


def edge_spec(
    base: NetworkSpec,
    macs: float,
    *,
    stem: str,
    stem_width: int,
    block: str,
    halvings: int,
    depth: int,
    growth: float,
    last_factor: float,
    activation: str,
    se_ratio: float | None,
) -> NetworkSpec:
    """`base` with this design, and the largest even widths that stay within `macs`, if any do.

    Args:
        halvings: How often the network halves the images. It decides the number of stages.
        depth: The blocks in the last stage but one. Every other stage has one.
        growth: The factor from each stage's width to the next.
        last_factor: A further factor for the last stage.
    """
    kind, kernel, stride, first_stride = _STEMS[stem]
    stages = halvings + 2 - (stride * first_stride).bit_length()
    shares = [*(growth**index for index in range(stages - 1)), growth ** (stages - 1) * last_factor]
    design = base.replace(
        stem=kind,
        stem_width=stem_width,
        stem_kernel=kernel,
        stem_stride=stride,
        first_stride=first_stride,
        block=_BLOCKS[block][0],
        block_args=_BLOCKS[block][1],
        omit_activations=(),
        activation=activation,
        stem_activation=activation,
        se_ratio=se_ratio,
        padding="symmetric",
    )

    def at(scale: float) -> NetworkSpec:
        widths = [2 * max(round(scale * share / 2), 1) for share in shares]
        return design.replace(depths=[*[1] * (stages - 2), depth, 1], widths=widths)

    def is_over(spec: NetworkSpec) -> bool:
        return totals(spec, spec.depths, spec.widths)[1] > macs

    spec = at(bisect_scale(lambda scale: is_over(at(scale)), 1, MAX_WIDTH / 2 / max(shares))[0])
    while not is_over(wider := spec.replace(widths=[*spec.widths[:-1], spec.widths[-1] + 2])):
        spec = wider  # The last stage takes what rounding has left.
    return spec
