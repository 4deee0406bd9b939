"""The `optimizer` and `schedule` groups: ours by their settings, and any other by its `_target_`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.jobs.config.targets import Target, call
from lightning_modules.methods import Optimizer, StepSchedule
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.schedules import ScheduleChoice
from ra_blocks.core.arguments import check_choice

_LIGHTNING_KEYS = ("interval", "frequency", "monitor")
"""The keys of a torch scheduler's config that say when Lightning steps it."""


def build_optimizer(values: Mapping[str, Any]) -> OptimizerChoice:
    if "_target_" not in values:
        return call(Optimizer, "optimizer", values)
    target = Target.parse("optimizer", values)
    return target.build_nested(partial=target.is_subclass_of(torch.optim.Optimizer))


def build_schedule(target: Target | None, optimizer: OptimizerChoice) -> ScheduleChoice | None:
    """Without a target, the rate is constant."""
    if target is None:
        return StepSchedule(milestones=()) if isinstance(optimizer, Optimizer) else None
    if not (target.options.get("_partial_") or target.is_subclass_of(LRScheduler)):
        return target.build()
    options = dict(target.options)
    when = {key: options.pop(key) for key in _LIGHTNING_KEYS if key in options}
    check_choice("schedule.interval", when.get("interval", "epoch"), ("epoch", "step"))
    make = dataclasses.replace(target, options=options).build_nested(partial=True)
    return (lambda optimizer: {"scheduler": make(optimizer), **when}) if when else make
