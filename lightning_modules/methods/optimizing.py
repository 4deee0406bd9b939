"""The part of a `Method` that owns its optimiser and its learning rate."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from lightning import LightningModule
from timm.scheduler.scheduler import Scheduler as TimmScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.methods.optimizers import Optimizer
from lightning_modules.methods.position import position
from lightning_modules.methods.rates import ScheduledRates, makes_scheduler, scheduler_config
from lightning_modules.methods.schedules import CosineSchedule, Schedule
from ra_blocks.core.arguments import check_number
from ra_blocks.core.errors import InputError

logger = logging.getLogger("ra_blocks")

OptimizerChoice = Optimizer | Callable[[Iterable], torch.optim.Optimizer] | torch.optim.Optimizer
ScheduleChoice = Schedule | Callable[[torch.optim.Optimizer], LRScheduler | Mapping[str, Any]] | LRScheduler


def _configures_its_own(module: nn.Module, base: type) -> bool:
    return isinstance(module, LightningModule) and (
        type(module).configure_optimizers is not base.configure_optimizers  # type: ignore[attr-defined]
        or "configure_optimizers" in vars(module)  # LightningCLI puts its own there.
    )


class Optimizing(LightningModule):
    """Builds the optimiser and runs our schedules. It never sets the rate of an optimiser from elsewhere."""

    monitor: str

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerChoice | None,
        schedule: ScheduleChoice | None,
        lr: float | None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a built torch.nn.Module, not {model!r}.")
        if not (
            optimizer is None
            or callable(optimizer)
            or isinstance(optimizer, Optimizer | torch.optim.Optimizer)
        ):
            raise InputError(
                f"optimizer must be an Optimizer, or a function of the parameters, not {optimizer!r}."
            )
        if not (schedule is None or callable(schedule) or hasattr(schedule, "optimizer")):
            raise InputError(
                f"schedule must be a schedule, or a function of the optimiser, not {schedule!r}."
            )
        self.model = model
        choices = {"optimizer": optimizer, "schedule": schedule}
        self._chosen = [name for name, choice in choices.items() if choice is not None]
        self.optimizer_settings = Optimizer() if optimizer is None else optimizer
        is_ours = isinstance(self.optimizer_settings, Optimizer)
        self.schedule = CosineSchedule() if schedule is None and is_ours else schedule
        # Tuner sets `lr` before `learning_rate`, so a subclass with an optimiser of its own gets no `lr`.
        if lr is not None or not (_configures_its_own(self, Optimizing) or hasattr(self, "lr")):
            self.lr = None if lr is None else check_number("lr", lr)
        self._given_lr = lr
        self._built: torch.optim.Optimizer | None = None
        self._rates: ScheduledRates | None = None
        self._rate: float | None = None
        self._stepped_early: set[object] = set()

    @property
    def uses_chosen_optimizer(self) -> bool:
        """Whether the optimiser in training is the one that the constructor's arguments describe."""
        return any(optimizer is self._built for optimizer in self.trainer.optimizers)

    @property
    def is_scheduled(self) -> bool:
        """Whether one of our schedules sets the rate. Tuner and SWA bring a scheduler instead."""
        return bool(self._rates) and self.uses_chosen_optimizer and not self.trainer.lr_scheduler_configs

    def configure_optimizers(self) -> Any:
        lr, schedule = getattr(self, "lr", None), self.schedule
        if _configures_its_own(self.model, LightningModule) and not self._chosen and lr is None:
            return self.model.configure_optimizers()  # type: ignore[operator]
        if lr not in (None, self._given_lr):
            logger.warning(
                "The method's lr was set to %s, which takes the place of the optimiser's rate.", lr
            )
        optimizer = self._built = self._build_optimizer(lr)
        is_ours = callable(schedule) and not makes_scheduler(schedule)
        self._rates = ScheduledRates(optimizer, cast(Schedule, schedule)) if is_ours else None
        if schedule is None or is_ours:
            return optimizer
        made = schedule(optimizer) if callable(schedule) else schedule  # type: ignore[call-arg, arg-type]
        return {"optimizer": optimizer, "lr_scheduler": scheduler_config(made, self.monitor)}  # type: ignore[arg-type]

    def _build_optimizer(self, lr: float | None) -> torch.optim.Optimizer:
        chosen = self.optimizer_settings
        if isinstance(chosen, Optimizer):
            return (chosen if lr is None else dataclasses.replace(chosen, lr=lr)).build(self.model)
        optimizer = chosen(self.model.parameters()) if callable(chosen) else chosen
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"optimizer must make a torch.optim.Optimizer, and made {optimizer!r}.")
        if lr is not None:
            for group in optimizer.param_groups:
                group["lr"] = lr
        return optimizer

    def on_fit_start(self) -> None:
        if self.uses_chosen_optimizer:
            if self._rates:  # An override of configure_optimizers, or Tuner, may have changed the groups.
                self._rates = ScheduledRates(self._rates.optimizer, self._rates.schedule)
            return
        unused, lr = list(self._chosen), getattr(self, "lr", None)
        if lr is not None and lr not in self._group_rates():
            unused.append("lr")
        if unused:
            name = type(self).__name__
            logger.warning(
                "%s has its own configure_optimizers, so %s went unused.", name, " and ".join(unused)
            )

    def on_train_start(self) -> None:
        self._set_rate(self.trainer.fit_loop.epoch_loop.batch_progress.current.ready)

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        """Set the next step's rate now, since callbacks read it before any hook of ours runs in that step."""
        self._set_rate(batch_idx + 1)

    def _set_rate(self, batch_index: int) -> None:
        epoch, epochs = position(self.trainer, batch_index)
        if self._rates and self.is_scheduled and epoch < epochs < math.inf:
            self._rates.apply(epoch, epochs)

    def _group_rates(self) -> list[float]:
        groups = (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups)
        return [group["lr"] for group in groups if group.get("lr") is not None]

    def _begin_step(self, batch_index: int) -> None:
        self._set_rate(batch_index)
        self._rate = max(self._group_rates(), default=None)

    def _step_plateaus(self) -> None:
        """Step each ReduceLROnPlateau before the epoch's checkpoint, or a resumed run would miss a step."""
        if type(self).lr_scheduler_step is not Optimizing.lr_scheduler_step:
            return  # An override would step them again.
        if not self.automatic_optimization:
            return
        logged = self.trainer.callback_metrics
        for config in self.trainer.lr_scheduler_configs:
            is_due = config.interval == "epoch" and (self.current_epoch + 1) % config.frequency == 0
            is_final = str(config.monitor).startswith(("val", "train_loss", "train_accuracy"))
            if config.reduce_on_plateau and is_due and is_final and config.monitor in logged:
                self._stepped_early.discard(config.scheduler)
                self.lr_scheduler_step(config.scheduler, logged[config.monitor])
                self._stepped_early.add(config.scheduler)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, TimmScheduler):  # These are told where the run stands.
            scheduler.step(self.current_epoch + 1, metric)
            scheduler.step_update(self.global_step, metric)
        elif scheduler not in self._stepped_early:
            super().lr_scheduler_step(scheduler, metric)
        self._stepped_early.discard(scheduler)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if any(getattr(optimizer, "is_second_order", False) for optimizer in self.trainer.optimizers):
            kwargs["create_graph"] = True
        super().backward(loss, *args, **kwargs)
