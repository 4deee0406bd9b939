"""Learning-rate schedules as pure functions of progress.

They hold no state, so resuming, accumulating and changing the batch size between phases cannot
shift them. Positions are fractions of the run, so a shorter run keeps the shape.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ra_blocks.arguments import check_bool, check_number
from ra_blocks.errors import InputError


class ScheduleValue(NamedTuple):
    """Multiply the learning rate by `lr_factor`, and subtract `momentum_dip` from the momentum."""

    lr_factor: float
    momentum_dip: float = 0.0


class Schedule(Protocol):
    def __call__(self, epoch: float, epochs: float) -> ScheduleValue:
        """The value `epoch` epochs into a run of `epochs`; both can be fractional."""


@dataclass(frozen=True, kw_only=True)
class StepSchedule:
    """Multiply by `factor` at each milestone. With no milestones, the rate is constant."""

    milestones: Sequence[float] = (0.5, 0.75)
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_number("schedule.factor", self.factor)
        for milestone in self.milestones:
            check_number("Each of schedule.milestones, a fraction of the run,", milestone, 0, 1)

    def __call__(self, epoch: float, epochs: float) -> ScheduleValue:
        # Rounding lets a milestone written to six digits land on its whole epoch.
        return ScheduleValue(self.factor ** sum(epoch >= round(m * epochs, 3) for m in self.milestones))


@dataclass(frozen=True, kw_only=True)
class CyclicSchedule:
    """Straight lines through `knots` of (fraction of the run, factor). Momentum moves the other way."""

    knots: Sequence[Sequence[float]] = ((0, 0), (0.5, 1), (1, 0))
    momentum_dip: float = 0.1

    def __post_init__(self) -> None:
        check_number("schedule.momentum_dip", self.momentum_dip, 0, 1)
        if not self.knots or any(not isinstance(knot, Sequence) or len(knot) != 2 for knot in self.knots):
            raise InputError(f"schedule.knots must be [position, factor] pairs, not {self.knots}.")
        for position, factor in self.knots:
            check_number("Each position in schedule.knots", position, 0, 1)
            check_number("Each factor in schedule.knots", factor)
        if any(a[0] >= b[0] for a, b in itertools.pairwise(self.knots)):
            raise InputError(f"The positions in schedule.knots must rise, unlike {self.knots}.")

    def __call__(self, epoch: float, epochs: float) -> ScheduleValue:
        factor = float(np.interp(epoch / epochs, [k[0] for k in self.knots], [k[1] for k in self.knots]))
        return ScheduleValue(factor, self.momentum_dip * factor)


@dataclass(frozen=True, kw_only=True)
class CosineSchedule:
    """Half a cosine from `start` up to 1 over the `warmup`, and another down to `end`.

    With `per_epoch`, the rate moves once an epoch and reaches each end on an epoch, as PyTorch's
    `OneCycleLR` does when it is stepped so.
    """

    warmup: float = 0.1
    start: float = 0.04
    end: float = 0.0
    momentum_dip: float = 0.0
    per_epoch: bool = False

    def __post_init__(self) -> None:
        for name in ("warmup", "start", "end", "momentum_dip"):
            check_number(f"schedule.{name}", getattr(self, name), 0, 1)
        check_bool("schedule.per_epoch", self.per_epoch)

    def __call__(self, epoch: float, epochs: float) -> ScheduleValue:
        peak, last = self.warmup * epochs, epochs
        if self.per_epoch:
            epoch, peak, last = math.floor(epoch), max(peak - 1, 0), epochs - 1
        if epoch < peak:
            floor, height = self.start, (1 - math.cos(math.pi * epoch / peak)) / 2
        else:
            floor, height = (
                self.end,
                (1 + math.cos(math.pi * min((epoch - peak) / max(last - peak, 1e-9), 1))) / 2,
            )
        return ScheduleValue(floor + (1 - floor) * height, self.momentum_dip * height)
