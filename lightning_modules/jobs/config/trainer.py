"""The `trainer` group, and the Lightning `Trainer` of a run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from timm.layers import convert_sync_batchnorm
from torch import nn

from lightning_modules.callbacks.checkpoints import AtomicCheckpointIO
from lightning_modules.data import ImageData
from lightning_modules.jobs.config.targets import call
from lightning_modules.runtime.processes import COLLECTIVE_TIMEOUT, Placement, place
from ra_blocks.core.arguments import check_bool, check_choice, check_int, check_mapping, check_number
from ra_blocks.core.errors import InputError

_TOLERANT_DDP = "ddp_find_unused_parameters_true"

_PRECISIONS = ("auto", "32-true", "32", "bf16-mixed", "16-mixed")

_NEED_A_LOGGER = (LearningRateMonitor, DeviceStatsMonitor)

_OURS = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "reload_dataloaders_every_n_epochs": 1,
    "use_distributed_sampler": False,
}
_RESERVED = (
    *_OURS,
    "callbacks",
    "logger",
    "plugins",
    "enable_checkpointing",
    "val_check_interval",
    "max_time",
    "barebones",
)


class _SyncNorms(LayerSync):
    """PyTorch's converter would drop the activation that timm fuses into some of its norm layers."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # In eval mode, the synchronised layers are ordinary ones.


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The options that we read ourselves. `others` go to Lightning as they are."""

    max_epochs: int
    max_steps: int = -1
    accelerator: str = "auto"
    devices: int | str | list[int] = 1
    num_nodes: int = 1
    strategy: str = "ddp"
    precision: str | int = "32-true"
    accumulate_grad_batches: int = 1
    sync_batchnorm: bool = False
    check_val_every_n_epoch: int = 1
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    others: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, section: object) -> Self:
        others = check_mapping("trainer", section)
        own = {f.name: others.pop(f.name) for f in fields(cls) if f.name in others and f.name != "others"}
        return call(cls, "trainer", own, others=others)

    def __post_init__(self) -> None:
        if taken := [key for key in _RESERVED if key in self.others]:
            is_group = taken[0] in ("callbacks", "logger")
            remedy = (
                f"Set {taken[0]} at the top level." if is_group else "Use a Trainer of your own for that."
            )
            raise InputError(f"trainer.{taken[0]} cannot be set under `ra train`. {remedy}")
        if "fast_dev_run" in self.others:
            raise InputError("trainer.fast_dev_run saves no checkpoint to score. Use trainer.max_steps=2.")
        check_choice("trainer.strategy", self.strategy, ("auto", "ddp", _TOLERANT_DDP))
        check_choice("trainer.precision", str(self.precision), _PRECISIONS)
        check_bool("trainer.sync_batchnorm", self.sync_batchnorm)
        for key in ("max_epochs", "accumulate_grad_batches", "check_val_every_n_epoch"):
            check_int(f"trainer.{key}", getattr(self, key))
        if self.max_steps != -1:
            check_int("trainer.max_steps", self.max_steps)
        for key in ("limit_train_batches", "limit_val_batches"):
            check_number(f"trainer.{key}", 1 if getattr(self, key) is None else getattr(self, key))
        if self.limit_train_batches == 0:
            raise InputError("trainer.limit_train_batches=0 would train nothing.")

    def place(self) -> Placement:
        placement = place(self.accelerator, self.devices, self.num_nodes)
        if self.precision == "16-mixed" and placement.accelerator == "cpu":
            raise InputError("trainer.precision=16-mixed needs a GPU. On a CPU, use bf16-mixed or 32-true.")
        if self.sync_batchnorm and placement.accelerator != "cuda":
            raise InputError(
                "trainer.sync_batchnorm needs GPUs: PyTorch does not synchronise BatchNorm on a CPU."
            )
        return placement

    def precision_on(self, placement: Placement, begun_with: str | int | None = None) -> str | int:
        """Under `auto`, a run keeps the precision that it was begun with wherever the device has that."""
        if self.precision != "auto":
            return self.precision
        usable = ["32-true", "32"]
        if placement.accelerator != "cpu":
            usable.append("16-mixed")
        if placement.has_bf16:
            usable.append("bf16-mixed")
        if begun_with is not None and str(begun_with) in usable:
            return begun_with
        return "bf16-mixed" if placement.has_bf16 else "32-true"

    def smaller_steps(self, data: ImageData, placement: Placement) -> str | None:
        """The overrides that make the same updates from smaller micro-batches, if there are smaller ones."""
        each = math.gcd(data.batch_size, *(phase.batch_size for phase in data.phases)) // placement.world_size
        now = self.accumulate_grad_batches
        parts = next((count for count in range(2 * now, each + 1, now) if each % count == 0), None)
        if parts is None:
            return None
        counts = {key: getattr(self, key) for key in ("limit_train_batches", "limit_val_batches")}
        scaled = [f"trainer.{key}={n * parts // now}" for key, n in counts.items() if type(n) is int]
        return " ".join([f"trainer.accumulate_grad_batches={parts}", *scaled])

    def check_limits(self, data: ImageData) -> None:
        """Lightning would refuse a share that comes to no batch, but only once it is training."""
        parts = self.accumulate_grad_batches
        largest = max([data.batch_size, *(phase.batch_size for phase in data.phases)])
        share = len(data.train_split) / largest
        updates = max(math.floor(share), 1) if data.drop_last else math.ceil(share)
        batches = {
            "limit_train_batches": updates * parts,
            "limit_val_batches": math.ceil(len(data.val_split) * parts / data.batch_size),
        }
        for key, count in batches.items():
            if (limit := getattr(self, key)) and limit * count < 1:
                raise InputError(f"trainer.{key}={limit} of {count} batch(es) is less than one. Raise it.")

    def build(
        self, placement: Placement, callbacks: list[Callback], folder: Path, loggers: Sequence[Logger] = ()
    ) -> Trainer:
        """A launcher, which has no peers yet, gets the trainer of one device. It never fits that one."""
        if not loggers and (monitor := next((c for c in callbacks if isinstance(c, _NEED_A_LOGGER)), None)):
            raise InputError(
                f"{type(monitor).__name__} writes to a Lightning logger. Add one, as in logger=tensorboard."
            )
        # Named outright, or Lightning would infer a cluster from whatever Slurm variables it finds.
        where: dict[str, Any] = {"strategy": "auto", "plugins": [LightningEnvironment()], "devices": 1}
        if not placement.must_spawn:
            where |= {"devices": placement.devices, "num_nodes": placement.num_nodes}
        if not placement.must_spawn and placement.world_size > 1:
            strategy = DDPStrategy(
                cluster_environment=TorchElasticEnvironment(),
                timeout=COLLECTIVE_TIMEOUT,
                find_unused_parameters=self.strategy == _TOLERANT_DDP,
            )
            where |= {"strategy": strategy, "plugins": [_SyncNorms()] if self.sync_batchnorm else []}
        where["plugins"].append(AtomicCheckpointIO())
        usual: dict[str, Any] = {"default_root_dir": folder, "log_every_n_steps": 1}
        if placement.accelerator == "cuda" and not self.others.get("deterministic"):
            usual["benchmark"] = True  # Every training batch of a phase has one shape.
        try:
            return call(
                Trainer,
                "trainer",
                usual | dict(self.others),
                accelerator=placement.accelerator,
                max_epochs=self.max_epochs,
                max_steps=self.max_steps,
                precision=self.precision,
                accumulate_grad_batches=self.accumulate_grad_batches,
                check_val_every_n_epoch=self.check_val_every_n_epoch,
                limit_train_batches=self.limit_train_batches,
                limit_val_batches=self.limit_val_batches,
                callbacks=callbacks,
                logger=list(loggers) or False,
                **where | _OURS,
            )
        except InputError:
            raise
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise InputError(f"trainer: {error}") from error
