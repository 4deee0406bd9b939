"""Learning-rate schedules as pure functions of progress, and what puts a schedule on an optimiser.

They hold no state, so resuming, accumulating and changing the batch size between phases cannot
shift them. Positions are fractions of the run, so a shorter run keeps the shape.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ra_blocks.core.arguments import check_bool, check_list, check_number
from ra_blocks.core.errors import InputError

_NOTE = "scheduled"
"""In a parameter group: the rate that was last written, and the peak rate and momentum."""


class ScheduleValue(NamedTuple):
    """Multiply the learning rate by `lr_factor`, and subtract `momentum_dip` from the momentum."""

    lr_factor: float
    momentum_dip: float = 0.0


class Schedule(ABC):
    """The base of our schedules. A `Method` takes any other callable to make a torch scheduler."""

    @abstractmethod
    def __call__(self, epoch: float, epochs: float) -> ScheduleValue:
        """The value `epoch` epochs into a run of `epochs`; both can be fractional."""


@dataclass(frozen=True, kw_only=True)
class StepSchedule(Schedule):
    """A learning rate that drops in steps. Call it with the epochs done and the epochs in the run.

    Args:
        milestones: The fractions of the run at which the rate drops. With none, it is constant.
        factor: What the rate is multiplied by at each.

    Examples:
        >>> from lightning_modules.methods import StepSchedule
        >>> schedule = StepSchedule(milestones=[0.5, 0.75], factor=0.5)
        >>> [schedule(epoch, 100).lr_factor for epoch in (0, 50, 75)]
        [1.0, 0.5, 0.25]
    """

    milestones: Sequence[float] = (0.5, 0.75)
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_number("schedule.factor", self.factor)
        if not isinstance(self.milestones, Iterable):
            raise InputError(f"schedule.milestones must be a list, not {self.milestones!r}.")
        for milestone in self.milestones:
            check_number("Each of schedule.milestones, a fraction of the run,", milestone, 0, 1)

    def __call__(self, epoch: float, epochs: float) -> ScheduleValue:
        # Rounding lets a milestone written to six digits land on its whole epoch.
        return ScheduleValue(self.factor ** sum(epoch >= round(m * epochs, 3) for m in self.milestones))


@dataclass(frozen=True, kw_only=True)
class CyclicSchedule(Schedule):
    """A learning rate on straight lines. Call it with the epochs done and the epochs in the run.

    Args:
        knots: The points that the lines join, each as (fraction of the run, factor on the rate).
        momentum_dip: How far the momentum falls where the factor is 1.
        ahead: Whether an update takes the rate at its end, and not at its start.

    Examples:
        >>> from lightning_modules.methods import CyclicSchedule
        >>> [CyclicSchedule()(epoch, 20).lr_factor for epoch in (0, 5, 10, 20)]
        [0.0, 0.5, 1.0, 0.0]
    """

    knots: Sequence[Sequence[float]] = ((0, 0), (0.5, 1), (1, 0))
    momentum_dip: float = 0.1
    ahead: bool = False

    def __post_init__(self) -> None:
        check_bool("schedule.ahead", self.ahead)
        check_number("schedule.momentum_dip", self.momentum_dip, 0, 1)
        if not check_list("schedule.knots", self.knots) or any(
            not isinstance(knot, Sequence) or len(knot) != 2 for knot in self.knots
        ):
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
class CosineSchedule(Schedule):
    """A learning rate on half cosines, up and then down. Call it with the epochs done and those in the run.

    Args:
        warmup: The fraction of the run over which the rate rises to its peak.
        start: The factor on the rate at the start.
        end: The factor on the rate at the end.
        momentum_dip: How far the momentum falls at the peak.
        per_epoch: Move once an epoch and reach each end on an epoch, as PyTorch's `OneCycleLR` does when
            it is stepped so.

    Examples:
        >>> from lightning_modules.methods import CosineSchedule
        >>> [round(CosineSchedule()(epoch, 100).lr_factor, 2) for epoch in (0, 10, 55, 100)]
        [0.04, 1.0, 0.5, 0.0]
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
            descent = min((epoch - peak) / max(last - peak, 1e-9), 1)
            floor, height = self.end, (1 + math.cos(math.pi * descent)) / 2
        return ScheduleValue(floor + (1 - floor) * height, self.momentum_dip * height)


ScheduleChoice = Schedule | Callable[[torch.optim.Optimizer], LRScheduler | Mapping[str, Any]] | LRScheduler


def check_schedule(choice: object) -> None:
    if not (choice is None or callable(choice) or hasattr(choice, "optimizer")):
        raise InputError(f"schedule must be a schedule, or a function of the optimiser, not {choice!r}.")


def scheduler_config(choice: Any, optimizer: torch.optim.Optimizer, monitor: str) -> dict[str, Any]:
    """Lightning's dictionary for a scheduler of torch or timm, or for a function that makes one.

    ReduceLROnPlateau watches `monitor` in the mode "max", and else the training loss.
    """
    made = choice(optimizer) if callable(choice) else choice
    config: dict[str, Any] = dict(made) if isinstance(made, Mapping) else {"scheduler": made}
    if not hasattr(scheduler := config.get("scheduler"), "step"):
        raise InputError(f"schedule must make a learning-rate scheduler, and made {made!r}.")
    if not getattr(scheduler, "t_in_epochs", True):  # One of timm's that counts updates.
        config.setdefault("interval", "step")
    if isinstance(scheduler, ReduceLROnPlateau):
        config.setdefault("monitor", monitor if scheduler.mode == "max" else "train_loss")
    return config


def _momentum(group: Mapping[str, Any]) -> float | None:
    return group["betas"][0] if "betas" in group else group.get("momentum")


def _is_ours(group: Mapping[str, Any]) -> bool:
    """Whether nothing else has set the group's rate since we last did."""
    return _NOTE not in group or group[_NOTE][0] == group["lr"]


class ScheduledRates:
    """Scales the rate that each group has now. It lets go of a group whose rate something else then sets.

    What it last wrote is noted in the group, where checkpoints and a second fit find it. It is not among
    Lightning's schedulers, so that `configure_optimizers` returns a bare optimiser, to which a subclass can
    add a scheduler, and so that it also runs under manual optimisation.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self._peaks = {
            index: group[_NOTE][1:] if _is_ours(group) and _NOTE in group else (group["lr"], _momentum(group))
            for index, group in enumerate(optimizer.param_groups)
            if group.get("lr") is not None
        }

    def apply(self, epoch: float, epochs: float) -> None:
        value, groups = self.schedule(epoch, epochs), self.optimizer.param_groups
        has_begun = any(_NOTE in group for group in groups)
        for index, (peak, momentum) in self._peaks.items():
            # A group that a callback added later keeps the rate that it was given, also in a resumed run.
            if _is_ours(group := groups[index]) and (_NOTE in group or not has_begun):
                group["lr"] = peak * value.lr_factor
                group[_NOTE] = (group["lr"], peak, momentum)
                if momentum is not None:
                    dipped = max(momentum - value.momentum_dip, 0.0)
                    if "betas" in group:
                        group["betas"] = (dipped, *group["betas"][1:])
                    else:
                        group["momentum"] = dipped
