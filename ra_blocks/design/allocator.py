"""From a budget to depths and widths with the paper's WD ratio. docs/networks.md gives the rule."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ra_blocks.core.arguments import check_choice, check_int, parse_count
from ra_blocks.core.errors import InputError
from ra_blocks.core.limits import MAX_PARAMETERS
from ra_blocks.models.cost import totals
from ra_blocks.models.parts import BLOCKS
from ra_blocks.models.presets import PRESETS
from ra_blocks.models.spec import MAX_DEPTH, MAX_WIDTH, NetworkSpec

WD_RANGE = (7.5, 13.5)
TOLERANCE = 0.03
_MAX_STAGES = 8

_TARGET_ERROR = 0.01
_SHAPES_BEFORE_SETTLING = 12


class Stages(NamedTuple):
    depths: tuple[int, ...]
    widths: tuple[int, ...]


class _Shape(NamedTuple):
    """A network's proportions, which leave only its scale open."""

    wd_ratio: float
    depth_growth: float
    width_growth: float
    last_depth: float


@dataclass(frozen=True)
class Budget:
    params: float | None = None
    macs: float | None = None

    @classmethod
    def parse(cls, params: float | str | None, macs: float | str | None) -> "Budget":
        budget = cls(
            params=None if params is None else parse_count("params", params),
            macs=None if macs is None else parse_count("macs", macs),
        )
        if (budget.params or 0) > MAX_PARAMETERS:
            raise InputError(f"params={params} is over the limit of {MAX_PARAMETERS:,} parameters.")
        return budget

    def miss(self, spec: NetworkSpec, stages: Stages) -> float:
        """The relative error of these stages against the budget. With two budgets, the larger error."""
        pairs = zip(totals(spec, *stages), (self.params, self.macs), strict=True)
        return max(abs(found / wanted - 1) for found, wanted in pairs if wanted)

    def exceeded(self, spec: NetworkSpec, stages: Stages, *, prefer_macs: bool) -> bool:
        """Whether these stages reach the budget. With two budgets, `prefer_macs` chooses which one counts."""
        params, macs = totals(spec, *stages)
        if self.macs and (prefer_macs or not self.params):
            return macs >= self.macs
        return params >= (self.params or 0)


def _proportions_to_try(block: str) -> list[_Shape]:
    """The published networks' proportions first, then ever larger departures from them."""
    depth_growth, last_depth = (1.6, 0.08) if block == "bottleneck" else (1.1, 0.2)
    choices = (
        (10.5, 9.5, 11.5, 8.5, 12.5, 7.8, 13.2),
        [depth_growth * factor for factor in (1, 1.3, 0.7, 1.9, 0.45)],
        (2.0, 2.3, 1.7, 2.7, 1.35),
        (last_depth, 0.0, 0.4),
    )
    # What each of those choices adds to a shape's distance from the published proportions.
    penalties = ((0, 1, 1, 2, 2, 3, 3), (0, 3, 3, 6, 6), (0, 4, 4, 8, 8), (0, 2, 3))
    ranked = zip(map(sum, itertools.product(*penalties)), itertools.product(*choices), strict=True)
    return [_Shape(*shape) for _, shape in sorted(ranked, key=lambda pair: pair[0])]


def _rounded(width: float, multiple: int) -> int:
    return max(round(width / multiple), 1) * multiple


def _stages_at(shape: _Shape, first_width: float, count: int, multiple: int) -> Stages | None:
    """The depths and widths that have these proportions and this first width.

    Returns `None` if the widths are too narrow to reach the WD range at any depth.
    """
    widths = [_rounded(first_width * shape.width_growth**i, multiple) for i in range(count)]
    body = range(count - 1)
    growth = [shape.depth_growth**i for i in body]
    first_depth = sum(widths[i] / growth[i] for i in body) / len(body) / shape.wd_ratio
    min_depths = [1] * (count - 2) + [2]  # The last stage must be able to be shallower than the one before.
    depths = [max(round(first_depth * growth[i]), min_depths[i]) for i in body]

    def ratio() -> float:
        return sum(widths[i] / depths[i] for i in body) / len(body)

    while ratio() > WD_RANGE[1]:
        depths[max(body, key=lambda i: widths[i] / depths[i])] += 1
    while ratio() < WD_RANGE[0] and (reducible := [i for i in body if depths[i] > min_depths[i]]):
        depths[min(reducible, key=lambda i: widths[i] / depths[i])] -= 1
    if not WD_RANGE[0] <= ratio() <= WD_RANGE[1]:
        return None
    last = max(min(round(shape.last_depth * depths[-1]), min(depths) - 1), 1)
    return Stages((*depths, last), tuple(widths))


def bisect_scale(too_large: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    """Narrow (low, high) by geometric bisection to within 0.2% of where `too_large` becomes true."""
    while high / low > 1.002:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if too_large(middle) else (middle, high)
    return low, high


def _candidates(
    spec: NetworkSpec, budget: Budget, shape: _Shape, count: int, multiple: int
) -> Iterator[Stages]:
    """The networks of this shape on either side of the budget, then each with its last width trimmed."""

    def scale_too_large(width: float) -> bool:
        stages = _stages_at(shape, width, count, multiple)
        return stages is not None and budget.exceeded(spec, stages, prefer_macs=True)

    scales = bisect_scale(scale_too_large, 1, MAX_WIDTH / 1.3 / shape.width_growth ** (count - 1))
    found = (_stages_at(shape, scale, count, multiple) for scale in scales)
    near = [stages for stages in found if stages and max(stages.depths) <= MAX_DEPTH]
    yield from near
    for stages in near:
        yield from _with_last_width_adjusted(spec, budget, stages, multiple)


def _with_last_width_adjusted(
    spec: NetworkSpec, budget: Budget, stages: Stages, multiple: int
) -> list[Stages]:
    """The two networks nearest to the budget that differ from `stages` only in the last width.

    The WD ratio leaves the last stage out, so its width may change by up to a quarter to close the gap.
    """
    *body, last = stages.widths

    def at(width: float) -> Stages:
        return Stages(stages.depths, (*body, _rounded(width, multiple)))

    widths = bisect_scale(
        lambda w: budget.exceeded(spec, at(w), prefer_macs=False), max(0.75 * last, body[-1]), 1.25 * last
    )
    return [at(width) for width in widths]


def fit_stages(spec: NetworkSpec, budget: Budget, count: int, multiple: int = 1) -> NetworkSpec:
    """`spec` with `count` stages that meet `budget`."""
    check_int("stages", count, 2, _MAX_STAGES)
    check_int("multiple", multiple, 1, 256)
    best, best_miss = None, math.inf
    for tried, shape in enumerate(_proportions_to_try(spec.block)):
        for stages in _candidates(spec, budget, shape, count, multiple):
            if (miss := budget.miss(spec, stages)) < best_miss:
                best, best_miss = stages, miss
            if best_miss <= _TARGET_ERROR:
                break
        if best_miss <= (_TARGET_ERROR if tried < _SHAPES_BEFORE_SETTLING else TOLERANCE):
            break
    if best is not None and best_miss <= TOLERANCE:
        return spec.replace(**best._asdict())

    def describe(params: float | None, macs: float | None) -> str:
        return " and ".join(f"{n}={v:.0f}" for n, v in (("params", params), ("macs", macs)) if v)

    wanted = describe(budget.params, budget.macs)
    message = f"No network of {count} {spec.block} stages in the WD range meets {wanted}."
    if best is not None:
        params, macs = totals(spec, *best)
        nearest = describe(budget.params and params, budget.macs and macs)
        message += f" The nearest budget that can be met is {nearest}."
    raise InputError(message)


def fit_widths(spec: NetworkSpec, budget: Budget, multiple: int = 1) -> NetworkSpec:
    """`spec` with its depths, and with the widths nearest to its own that meet `budget`."""
    check_int("multiple", multiple, 1, 256)

    def at(scale: float) -> Stages:
        return Stages(spec.depths, tuple(_rounded(scale * width, multiple) for width in spec.widths))

    scales = bisect_scale(lambda scale: budget.exceeded(spec, at(scale), prefer_macs=True), 0.2, 5)
    for stages in map(at, (1, *scales)):
        near = [stages, *_with_last_width_adjusted(spec, budget, stages, multiple)]
        if budget.miss(spec, best := min(near, key=lambda each: budget.miss(spec, each))) <= TOLERANCE:
            return spec.replace(**best._asdict())
    raise InputError(f"No widths in multiples of {multiple} come within 3% of the size. Lower multiple.")


def allocate(
    *,
    params: float | str | None = None,
    macs: float | str | None = None,
    stages: int | None = None,
    block: str = "basic",
    multiple: int = 1,
    **fields: object,
) -> NetworkSpec:
    """Choose the depths and widths of a Ra network that meets a budget to within 3%.

    The network has a WD ratio from 7.5 to 13.5 and a shallow last stage. The same call always gives the
    same spec.

    Args:
        params: The number of parameters, as a number or as text such as `"26M"`.
        macs: The multiply-accumulates for one image, such as `"4.1G"`. Give this, `params` or both.
        stages: The number of stages, from 2 to 8. `None` means 4 for bottlenecks and 3 for other blocks.
        block: The name of a built-in or registered block. With `"bottleneck"`, the other fields are those
            of Ra ResNet-50 (224 px, 1,000 classes). Otherwise they are those of a Ra WRN (32 px, 10
            classes). Either way, `bn_momentum` is 0.1.
        multiple: The width of every stage is rounded to a multiple of this.
        **fields: Spec fields to set before allocating, such as `num_classes`, `input_size` or `stem_width`.

    Returns:
        The `NetworkSpec` of the network.

    Raises:
        InputError: If no such network is within 3%. The message names the nearest budget that can be met.

    Examples:
        >>> from ra_blocks import allocate, cost
        >>> spec = allocate(params=cost("ra_resnet50").params, block="bottleneck")
        >>> spec.depths, spec.widths
        ((4, 7, 11, 1), (37, 74, 147, 295))
        >>> round(cost(allocate(params="5M", num_classes=100)).params / 1e6, 1)
        5.0
    """
    if params is None and macs is None:
        raise InputError("allocate needs a budget: params=, macs= or both.")
    if "depths" in fields or "widths" in fields:
        raise InputError("allocate chooses the depths and widths. Leave them out.")
    budget = Budget.parse(params, macs)
    is_bottleneck = check_choice("block", block, BLOCKS) == "bottleneck"
    preset = PRESETS["ra_resnet50" if is_bottleneck else "ra_wrn28_10"]
    template = preset.replace(block=block, bn_momentum=0.1)
    count = (4 if is_bottleneck else 3) if stages is None else stages
    return fit_stages(template.replace(**fields), budget, count, multiple)
