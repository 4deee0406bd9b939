"""Families of networks that are computed from a baseline, for the paper's ablations."""

import math
import random

from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import InputError
from ra_blocks.core.registry import cached_until_registration
from ra_blocks.design.allocator import TOLERANCE, Budget, Stages, allocate, bisect_scale
from ra_blocks.design.principles import RA_STEM_WIDTH, roadmap
from ra_blocks.models.cost import cost
from ra_blocks.models.spec import DATA_FIELDS, MAX_WIDTH, NetworkSpec, wd_ratio

WD_SPAN = (2.5, 50.0)
_CANDIDATES = 1500


def roadmap_with_equal_macs(baseline: NetworkSpec) -> dict[str, NetworkSpec]:
    """Table 1's steps at the baseline's parameters, then the Ra network at the baseline's MACs."""
    return roadmap(baseline) | {"ra_at_equal_macs": list(roadmap(baseline, match="macs").values())[-1]}


def beside_ra_wrn(rival: NetworkSpec) -> dict[str, NetworkSpec]:
    """A network, and a Ra WRN for the same data that has as many stages and the same MACs."""
    data = {field: getattr(rival, field) for field in DATA_FIELDS}
    macs, stages = cost(rival).macs, max(len(rival.depths), 2)
    # As in the roadmap, a stem of 96 channels would cost a narrow network most of its budget.
    stem_width = min(allocate(macs=macs, stages=stages, stem_width=16, **data).widths[0], RA_STEM_WIDTH)
    return {"as_it_is": rival, "ra_wrn": allocate(macs=macs, stages=stages, stem_width=stem_width, **data)}


def _random_stages(baseline: NetworkSpec, budget: Budget, rng: random.Random) -> Stages:
    # Only `random()` gives the same numbers in every Python.
    count = 3 + int(rng.random() * max(min(len(baseline.depths), 5) - 1, 1))
    typical = 30 ** rng.random()
    depths = tuple(max(round(typical * 2 ** (rng.random() - 0.5)), 1) for _ in range(count - 1))
    depths += (max(round(depths[-1] * rng.random()), 1),)
    growth = 1.6 + 0.6 * rng.random()

    def at(width: float) -> Stages:
        return Stages(depths, tuple(max(round(width * growth**i), 1) for i in range(count)))

    sides = bisect_scale(
        lambda width: budget.exceeded(baseline, at(width), prefer_macs=False), 1, MAX_WIDTH / growth**count
    )
    return min(map(at, sides), key=lambda stages: budget.miss(baseline, stages))


@cached_until_registration(4)
def across_wd_ratios(baseline: NetworkSpec, count: int) -> dict[str, NetworkSpec]:
    """The baseline, and `count` seeded networks of its size whose WD ratios rise through `WD_SPAN`."""
    check_int("ablation.count", count, 2, 500)
    budget, rng = Budget(params=cost(baseline).params), random.Random(0)
    drawn = [_random_stages(baseline, budget, rng) for _ in range(_CANDIDATES)]
    ratios = {s: wd_ratio(*s) for s in drawn if s.widths[0] >= 4 and budget.miss(baseline, s) <= TOLERANCE}
    if len(ratios) < count:
        raise InputError(
            f"Only {len(ratios)} other networks have the baseline's {budget.params:,} parameters. "
            "Lower ablation.count, or start from a larger model."
        )
    chosen = {}
    for index in range(count):
        target = WD_SPAN[0] * (WD_SPAN[1] / WD_SPAN[0]) ** (index / (count - 1))
        _, stages = min((abs(math.log(ratio / target)), stages) for stages, ratio in ratios.items())
        chosen[stages] = ratios.pop(stages)
    rising = enumerate(sorted(chosen, key=chosen.__getitem__), 1)
    return {"baseline": baseline} | {f"net{i:02}": baseline.replace(**s._asdict()) for i, s in rising}
