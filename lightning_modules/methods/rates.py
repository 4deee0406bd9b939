"""Putting one of our schedules on an optimiser, and telling those from PyTorch's schedulers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_modules.methods.schedules import Schedule
from ra_blocks.core.errors import InputError

_NOTE = "scheduled"
"""In a parameter group: the rate that was last written, and the peak rate and momentum."""


def makes_scheduler(schedule: Callable[..., object]) -> bool:
    """Whether `schedule` takes an optimiser, where one of ours takes the epoch and the epochs."""
    if isinstance(getattr(schedule, "func", schedule), type):
        return True
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(schedule).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional]
    return len(names) < 2 or names[0].startswith("opt")


def scheduler_config(made: LRScheduler | Mapping[str, Any], monitor: str) -> dict[str, Any]:
    """Lightning's dictionary for it. ReduceLROnPlateau watches `monitor` in mode "max", or else the loss."""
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

    What it last wrote is noted in the group, where checkpoints and a second fit find it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self._peaks = {
            index: group[_NOTE][1:] if _is_ours(group) and _NOTE in group else (group["lr"], _momentum(group))
            for index, group in enumerate(optimizer.param_groups)
            if group.get("lr") is not None
        }

    def apply(self, epoch: float, epochs: float) -> None:
        value = self.schedule(epoch, epochs)
        for index, (peak, momentum) in self._peaks.items():
            if _is_ours(group := self.optimizer.param_groups[index]):
                group["lr"] = peak * value.lr_factor
                group[_NOTE] = (group["lr"], peak, momentum)
                if momentum is not None:
                    dipped = max(momentum - value.momentum_dip, 0.0)
                    if "betas" in group:
                        group["betas"] = (dipped, *group["betas"][1:])
                    else:
                        group["momentum"] = dipped
