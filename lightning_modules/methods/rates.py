"""Putting one of our schedules on an optimiser, and telling those from PyTorch's schedulers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_modules.methods.schedules import Schedule
from ra_blocks.errors import InputError


def makes_scheduler(schedule: Callable[..., object]) -> bool:
    """Whether `schedule` takes an optimiser, where one of ours takes the epoch and the epochs."""
    if isinstance(getattr(schedule, "func", schedule), type):
        return True
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(schedule).parameters.values()
    return sum(p.kind in positional and p.default is p.empty for p in parameters) != 2


def scheduler_config(made: LRScheduler | Mapping[str, Any], monitor: str) -> dict[str, Any]:
    """In Lightning's form. A plateau is one of `monitor` for mode="max", and else one of the loss."""
    config: dict[str, Any] = dict(made) if isinstance(made, Mapping) else {"scheduler": made}
    if not hasattr(scheduler := config.get("scheduler"), "step"):
        raise InputError(f"schedule must make a learning-rate scheduler, and made {made!r}.")
    if isinstance(scheduler, ReduceLROnPlateau):
        config.setdefault("monitor", monitor if scheduler.mode == "max" else "train_loss")
    return config


def _momentum(group: Mapping[str, Any]) -> float | None:
    return group["betas"][0] if "betas" in group else group.get("momentum")


class ScheduledRates:
    """Scales the rate that each group has now. It lets go of a group whose rate something else then sets."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        groups = enumerate(optimizer.param_groups)
        self._peaks = {index: (g["lr"], _momentum(g)) for index, g in groups if g.get("lr") is not None}
        self._written: dict[int, float] = {}

    def apply(self, epoch: float, epochs: float) -> None:
        value = self.schedule(epoch, epochs)
        for index, (peak, momentum) in list(self._peaks.items()):
            group = self.optimizer.param_groups[index]
            if self._written.get(index, group["lr"]) != group["lr"]:
                del self._peaks[index]
                continue
            group["lr"] = self._written[index] = peak * value.lr_factor
            if momentum is not None:
                dipped = max(momentum - value.momentum_dip, 0.0)
                group.update(
                    {"betas": (dipped, *group["betas"][1:])} if "betas" in group else {"momentum": dipped}
                )
