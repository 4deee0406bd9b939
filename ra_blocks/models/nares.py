"""The networks of NARes (Zheng et al.), named by their vector [D1, W1, D2, W2, D3, W3]."""

from collections.abc import Sequence

from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import InputError
from ra_blocks.models.cost import totals
from ra_blocks.models.presets import NO_NORMALISATION, PRESETS
from ra_blocks.models.spec import NetworkSpec

NAMES = ("D1", "W1", "D2", "W2", "D3", "W3")
DEPTHS = (4, 5, 7, 9, 11)
WIDTH_FACTORS = (8, 10, 12, 14, 16)
WRN_34_10 = (5, 10, 5, 10, 5, 10)


def stages(vector: Sequence[int], base_width: int = 16) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The depths and widths of a vector."""
    return tuple(vector[::2]), tuple(base_width * 2**i * factor for i, factor in enumerate(vector[1::2]))


def is_in_space(vector: Sequence[int]) -> bool:
    depths, factors = set(vector[::2]), set(vector[1::2])
    return len(vector) == len(NAMES) and depths <= set(DEPTHS) and factors <= set(WIDTH_FACTORS)


def sizes(vectors: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """The parameters and MACs of each vector's network, without the time that making each spec would take."""
    template = nares_spec(WRN_34_10)
    return [totals(template, *stages(vector)) for vector in vectors]


def vector_of(spec: NetworkSpec) -> tuple[int, ...] | None:
    """The NARes vector of a spec, or `None` if it is outside that space. The base width is the stem's."""
    factors = [width // (spec.stem_width * 2**i) for i, width in enumerate(spec.widths)]
    vector = tuple(value for pair in zip(spec.depths, factors, strict=True) for value in pair)
    return vector if is_in_space(vector) and stages(vector, spec.stem_width)[1] == spec.widths else None


def nares_spec(vector: Sequence[int], *, base_width: int = 16) -> NetworkSpec:
    """The spec of a wide ResNet from the NARes search space.

    Like the NARes networks, it uses ReLU, has no squeeze and excitation, and does not normalise its input.

    Args:
        vector: The six whole numbers [D1, W1, D2, W2, D3, W3]. The three stages have D1, D2 and D3 blocks,
            of 16·W1, 32·W2 and 64·W3 channels.
        base_width: The stem's width. A value other than 16 scales the width of every stage with it.

    Returns:
        A `NetworkSpec` for 32×32 images and 10 classes.

    Examples:
        >>> from ra_blocks import nares_spec
        >>> spec = nares_spec([5, 10, 5, 10, 5, 10])  # The stages of WRN-34-10.
        >>> spec.depths, spec.widths
        ((5, 5, 5), (160, 320, 640))
    """
    if isinstance(vector, str) or not isinstance(vector, Sequence) or len(vector) != len(NAMES):
        raise InputError(f"A NARes vector is a list of six numbers, [{', '.join(NAMES)}], not {vector!r}.")
    values = [check_int(name, value) for name, value in zip(NAMES, vector, strict=True)]
    depths, widths = stages(values, check_int("base_width", base_width))
    return PRESETS["wrn34_10"].replace(
        depths=depths, widths=widths, stem_width=base_width, **NO_NORMALISATION
    )
