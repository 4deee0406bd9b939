"""A method's optimiser under Lightning: its rate, its clipping, and the parameters that join it late."""

import inspect
import math
import sys
from typing import Any, cast

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info
from timm.scheduler.scheduler import Scheduler as TimmScheduler
from torch import Tensor, nn

from lightning_modules.methods.optimizers import (
    Optimizer,
    OptimizerChoice,
    check_optimizer,
    make_optimizer,
    optimized,
    trainable_only,
)
from lightning_modules.methods.progress import position
from lightning_modules.methods.schedules import (
    CosineSchedule,
    Schedule,
    ScheduleChoice,
    ScheduledRates,
    StepSchedule,
    check_schedule,
    scheduler_config,
)
from lightning_modules.runtime import lightning_internals as internals
from ra_blocks.core.arguments import check_number, some_of
from ra_blocks.core.errors import InputError
from ra_blocks.models.weights import is_trained

_SHORT_RUN = 10
"""Over fewer epochs than this, a schedule that moves once an epoch loses its shape."""
FINE_TUNING_OPTIMIZER = "scaled_adamw"
_CONSTANT = StepSchedule(milestones=())


def _default_optimizer(fine_tunes: bool) -> OptimizerChoice:
    return Optimizer(name=FINE_TUNING_OPTIMIZER if fine_tunes else "sgd")


def _has_own_optimizers(module: nn.Module, base: type[LightningModule]) -> bool:
    return isinstance(module, LightningModule) and (
        type(module).configure_optimizers is not base.configure_optimizers
        or "configure_optimizers" in vars(module)  # LightningCLI puts its own there.
    )


class Optimization(LightningModule):
    """The part of `Method` that optimises `model`. It never sets the rate of an optimiser from elsewhere."""

    model: nn.Module
    monitor: str
    strict_settings: bool
    _assigned_lr: float | None = None
    """The `lr` that was set from outside, as by Tuner. A subclass's own `self.lr` can mean anything."""

    def _choose_optimizer(
        self, optimizer: OptimizerChoice | None, schedule: ScheduleChoice | None, lr: float | None
    ) -> None:
        check_optimizer(optimizer)
        check_schedule(schedule)
        choices = {"optimizer": optimizer, "schedule": schedule}
        self._chosen = {name: choice for name, choice in choices.items() if choice is not None}
        self.fine_tunes = is_trained(self.model)
        """Whether the run begins from trained weights, which decides the defaults."""
        self.optimizer_settings = _default_optimizer(self.fine_tunes) if optimizer is None else optimizer
        self._has_started = False
        is_ours = isinstance(self.optimizer_settings, Optimizer)
        self.schedule = CosineSchedule() if schedule is None and is_ours else schedule
        self._given_lr = None if lr is None else check_number("lr", lr)
        # Tuner sets `lr` before `learning_rate`, so a subclass with an optimiser of its own gets no `lr`.
        if lr is not None or not (_has_own_optimizers(self, Optimization) or hasattr(self, "lr")):
            self.lr = self._given_lr
        self._built: torch.optim.Optimizer | None = None
        self._rates: ScheduledRates | None = None
        self._stepped_early: set[object] = set()
        self._frozen_at_start: list[nn.Parameter] = []
        self._waiting: list[nn.Parameter] = []
        """The frozen parameters, which join the optimiser once they are unfrozen."""
        self._unsynced: list[nn.Parameter] = []
        """Those that DDP does not know of, since they were frozen when it wrapped the module."""
        self._resumed: dict[str, Any] = {}
        """What the checkpoint that is being resumed says of the optimiser."""
        self._is_new_run = False
        """Whether the first update is still to come, in a strict fit that is neither resumed nor Tuner's."""

    def _follow_start(self, fine_tunes: bool) -> None:
        if "optimizer" not in self._chosen and self.optimizer_settings == _default_optimizer(self.fine_tunes):
            self.optimizer_settings = _default_optimizer(fine_tunes)
        self.fine_tunes, self._has_started = fine_tunes, True

    def _note_assignment(self, name: str, value: Any) -> None:
        """Call it from `__setattr__`, whose caller it looks at."""
        if name == "lr" and sys._getframe(2).f_locals.get("self") is not self:
            self._assigned_lr = value

    def _lr_in_force(self) -> float | None:
        """The rate that takes the place of the optimiser's own, if there is one."""
        return self._given_lr if self._assigned_lr is None else self._assigned_lr

    def setup(self, stage: str) -> None:
        self._resumed = {}  # Tuner loads a checkpoint, and then ends the fit.
        if stage == "fit" and not self._has_started:  # Weights may have been loaded since it was built.
            self._follow_start(is_trained(self.model))

    def configure_optimizers(self) -> Any:
        lr = self._lr_in_force()
        if not self._chosen and lr is None and _has_own_optimizers(self.model, LightningModule):
            return cast(LightningModule, self.model).configure_optimizers()
        parameters = list(self.parameters())
        frozen = {parameters[index] for index in self._resumed.get("frozen", ())}
        if "frozen" not in self._resumed:
            frozen = {parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        with trainable_only(
            self.model, without=frozen
        ):  # So a resumed run has the groups that it began with.
            optimizer = self._built = make_optimizer(self.optimizer_settings, self.model, lr)
        groups = optimizer.param_groups
        while len(groups) > self._resumed.get("group_count", math.inf) and not groups[-1]["params"]:
            groups.pop()
        self._frozen_at_start = self._waiting = [p for p in parameters if p in frozen]
        is_ours = isinstance(self.schedule, Schedule)
        self._rates = ScheduledRates(optimizer, cast(Schedule, self.schedule)) if is_ours else None
        if is_ours or self.schedule is None:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": scheduler_config(self.schedule, optimizer, self.monitor),
        }

    def _uses_built_optimizer(self) -> bool:
        return any(optimizer is self._built for optimizer in self.trainer.optimizers)

    def _is_scheduled(self) -> bool:
        """Whether one of our schedules sets the rate. Tuner and SWA bring a scheduler instead."""
        return bool(self._rates) and self._uses_built_optimizer() and not self.trainer.lr_scheduler_configs

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]

    def _highest_rate(self) -> float | None:
        rates = (group["lr"] for group in self._groups() if group["params"] and group.get("lr") is not None)
        return max(rates, default=None)

    def on_fit_start(self) -> None:
        trainer, resumed, self._resumed = self.trainer, self._resumed, {}
        self._is_new_run = self.strict_settings and trainer.ckpt_path is None and not trainer.global_step
        if self._is_new_run:
            self._check_choices()
        is_shared = isinstance(trainer.strategy, DDPStrategy)
        self._unsynced = [p for p in self.parameters() if is_shared and not p.requires_grad]
        if self._built and self._uses_built_optimizer():
            self._regroup(self._built, resumed)
            if self._rates:  # An override of configure_optimizers, or Tuner, may have changed the groups.
                self._rates = ScheduledRates(self._built, self._rates.schedule)
        if trainer.optimizers and trainer.ckpt_path is None:
            names = " and ".join(type(optimizer).__name__ for optimizer in trainer.optimizers)
            start = " The network starts from trained weights." * self.fine_tunes
            rank_zero_info(f"Optimiser: {names}, lr {self._highest_rate()}.{start}")

    def _check_choices(self) -> None:
        """Refuse an optimiser, schedule or rate that was asked for and would not run."""
        name, lr = type(self).__name__, self._lr_in_force()
        if not self._uses_built_optimizer():
            # Those of `ra train`.
            defaults = *map(_default_optimizer, (False, True)), CosineSchedule(), _CONSTANT
            unused = [key for key, choice in self._chosen.items() if choice not in defaults]
            rates = [group.get(key) for group in self._groups() for key in ("lr", "initial_lr", "max_lr")]
            if self._built:  # An override wraps it, which hides it from our schedules alone.
                unused = [key for key in unused if isinstance(self._chosen[key], Schedule)]
            elif self._assigned_lr is None and lr is not None and lr not in rates:
                names = inspect.unwrap(type(self).configure_optimizers).__code__.co_names
                unused += [] if "lr" in names else ["lr"]  # It may scale `self.lr`.
            if unused:
                raise InputError(
                    f"{name} has its own configure_optimizers, so {' and '.join(unused)} would go unused. "
                    "Remove one or the other."
                )
        elif lr is None and "optimizer" not in self._chosen and getattr(self, "lr", None) is not None:
            raise InputError(
                f"{name} sets self.lr, which does not reach the optimiser. To train at that rate, pass it "
                "on, as in super().__init__(model, lr=lr). Otherwise rename it."
            )

    def _planned_epochs(self, warmup: float) -> float:
        """The most epochs that this fit can have. It refuses a loader that hides them where that matters."""
        trainer, (_, epochs) = self.trainer, position(self.trainer, 0)
        if not math.isinf(trainer.num_training_batches):
            return epochs
        is_short = epochs < _SHORT_RUN and self._is_scheduled() and self.schedule != _CONSTANT
        if warmup > epochs or (trainer.max_steps <= 0 and (is_short or warmup)):
            raise InputError(
                "The loader has no length, so the schedule and the warm-up cannot tell how far the run is. "
                "Set the Trainer's limit_train_batches to the number of batches in an epoch."
            )
        return epochs if (trainer.max_epochs or 0) > 0 else math.inf

    # The rate.

    def on_train_start(self) -> None:
        self._follow_schedule(internals.batches_begun(self.trainer))

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        """Set the next step's rate now, since callbacks read it before any hook of ours runs in that step."""
        self._follow_schedule(batch_idx + 1)

    def _follow_schedule(self, batch_index: int) -> None:
        epoch, epochs = position(self.trainer, batch_index)
        if self._rates and self._is_scheduled() and epoch < epochs < math.inf:
            if getattr(self._rates.schedule, "ahead", False):
                epoch = position(self.trainer, batch_index + self.trainer.accumulate_grad_batches)[0]
            self._rates.apply(epoch, epochs)

    def _step_plateaus(self) -> None:
        """Step each ReduceLROnPlateau before the epoch's checkpoint, or a resumed run would miss a step."""
        is_overridden = type(self).lr_scheduler_step is not Optimization.lr_scheduler_step
        if is_overridden or not self.automatic_optimization:
            return  # The subclass would step them again.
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

    # The gradients.

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if any(getattr(optimizer, "is_second_order", False) for optimizer in self.trainer.optimizers):
            kwargs["create_graph"] = True
        super().backward(loss, *args, **kwargs)
        if unsynced := [parameter for parameter in self._unsynced if parameter.requires_grad]:
            self._average_gradients(unsynced)
        if self._built and self._uses_built_optimizer():
            if any(parameter.requires_grad for parameter in self._waiting):
                self._admit_unfrozen(self._built)
            if self._is_new_run:
                self._check_held_parts()
        self._is_new_run = False

    def _average_gradients(self, parameters: list[nn.Parameter]) -> None:
        """What has accumulated is the same on all processes, so averaging it again leaves it as it is."""
        own = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        shared = self.trainer.strategy.reduce(torch.cat([gradient.flatten() for gradient in own]))
        for parameter, gradient, part in zip(
            parameters, own, shared.split([p.numel() for p in parameters]), strict=True
        ):
            parameter.grad = gradient.copy_(part.view(parameter.shape))

    def _admit_unfrozen(self, optimizer: torch.optim.Optimizer) -> None:
        """Put them into the groups that exist, since a torch scheduler cannot take another group.

        They were left out until now so that a callback such as `BaseFinetuning` can give them its own.
        """
        held = optimized(self.trainer.optimizers)
        late = [p for p in self._waiting if p.requires_grad and p not in held]
        self._waiting = [p for p in self._waiting if not p.requires_grad]
        if isinstance(self.optimizer_settings, Optimizer):
            self.optimizer_settings.admit(optimizer, self.model, set(late))
        else:
            optimizer.param_groups[0]["params"].extend(late)

    def _check_held_parts(self) -> None:
        """A part that gets gradients, and is in train mode, could be a teacher or be meant to learn."""
        accounted = {*self.model.parameters(), *optimized(self.trainer.optimizers)}
        unclear = [
            name
            for name, p in self.named_parameters()
            if p.grad is not None
            and p not in accounted
            and self.get_submodule(name.rpartition(".")[0]).training
        ]
        if unclear:
            raise InputError(
                f"These get gradients and are not part of the network: {some_of(unclear)}. For a teacher, "
                "call its eval(). To train them, move them into the network, or override "
                "configure_optimizers."
            )

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """In mixed precision, Lightning refuses to clip for a fused optimiser, which unscales by itself."""
        plugin = self.trainer.precision_plugin
        if not (gradient_clip_val and isinstance(plugin, MixedPrecision) and internals.unscales(optimizer)):
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        if plugin.scaler is not None:  # The scaler then tells the optimiser that this is done.
            plugin.scaler.unscale_(optimizer)
        clip = plugin.clip_grad_by_value if gradient_clip_algorithm == "value" else plugin.clip_grad_by_norm
        clip(optimizer, gradient_clip_val)

    # Resuming. Parameters go by their place in `self.parameters()`.

    def _optimizer_record(self) -> dict[str, Any]:
        """What a resumed run needs beside the optimiser's own state."""
        lr = self._assigned_lr
        record: dict[str, Any] = {"is_lr_assigned": lr is not None, "lr": lr and float(lr)}
        record["fine_tunes"] = self.fine_tunes
        places = {parameter: index for index, parameter in enumerate(self.parameters())}
        if self._built and self._uses_built_optimizer():
            record["frozen"] = [places[p] for p in self._frozen_at_start if p in places]
            record["unfrozen"] = [places[p] for p in self._frozen_at_start if p in places and p.requires_grad]
            if optimized([self._built]) <= places.keys():
                record["groups"] = [
                    [places[p] for p in group["params"]] for group in self._built.param_groups
                ]
        return record

    def _resume_optimizer(self, record: dict[str, Any], states: list[dict[str, Any]]) -> None:
        self._follow_start(record["fine_tunes"])
        if record["is_lr_assigned"] and self._lr_in_force() is None:
            own = getattr(self, "lr", None)  # `load_from_checkpoint` has passed it to the constructor.
            self._assigned_lr = record.get("lr", own) if internals.is_fitting(self) else own
        if internals.is_fitting(self) and states:
            self._resumed = record | {"group_count": len(states[0]["param_groups"])}

    def _regroup(self, optimizer: torch.optim.Optimizer, record: dict[str, Any]) -> None:
        """Unfreeze what the resumed run had unfrozen, and lay out the groups as its saved state has them."""
        parameters, groups = list(self.parameters()), optimizer.param_groups
        for index in record.get("unfrozen", ()):
            parameters[index].requires_grad_(True)
        for number, places in enumerate(record.get("groups", ())):
            if number == len(groups):  # A callback added it. Its settings come with the saved state.
                groups.append(dict(groups[0]))
            groups[number]["params"] = [parameters[index] for index in places]
