"""The Lightning `Trainer` of a run."""

from datetime import timedelta
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from timm.layers import convert_sync_batchnorm
from torch import nn

from lightning_modules.jobs.building import call
from lightning_modules.jobs.config import Config
from lightning_modules.runtime.processes import Placement
from ra_blocks.arguments import check_choice, check_int
from ra_blocks.errors import InputError

# The final evaluation's processes wait for the slowest of them.
COLLECTIVE_TIMEOUT = timedelta(hours=6)

_TOLERANT_DDP = "ddp_find_unused_parameters_true"

_OURS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "reload_dataloaders_every_n_epochs": 1,
    "use_distributed_sampler": False,
}
_RESERVED = (
    *_OURS,
    "callbacks",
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


def check_trainer(config: Config, placement: Placement) -> None:
    if taken := [key for key in _RESERVED if key in config]:
        raise InputError(
            f"trainer.{taken[0]} cannot be set under `ra train`. Use a Trainer of your own for that."
        )
    if "fast_dev_run" in config:
        raise InputError("trainer.fast_dev_run saves no checkpoint to score. Use trainer.max_steps=2.")
    check_choice("trainer.strategy", config.get("strategy", "ddp"), ("auto", "ddp", _TOLERANT_DDP))
    check_choice("trainer.precision", str(config["precision"]), ("32-true", "32", "bf16-mixed", "16-mixed"))
    for key in ("max_epochs", "accumulate_grad_batches", "check_val_every_n_epoch"):
        check_int(f"trainer.{key}", config[key])
    if config["max_steps"] != -1:
        check_int("trainer.max_steps", config["max_steps"])
    if config["limit_train_batches"] == 0:
        raise InputError("trainer.limit_train_batches=0 would train nothing.")
    if config["precision"] == "16-mixed" and placement.accelerator == "cpu":
        raise InputError("trainer.precision=16-mixed needs a GPU. On a CPU, use bf16-mixed or 32-true.")
    if config["sync_batchnorm"] and placement.accelerator != "cuda":
        raise InputError(
            "trainer.sync_batchnorm needs GPUs: PyTorch does not synchronise BatchNorm on a CPU."
        )
    build_trainer(config | {"precision": 32}, Placement("cpu", 1, 1, None), [])


def build_trainer(config: Config, placement: Placement, callbacks: list[Callback]) -> Trainer:
    # Named outright, or Lightning would infer a cluster from whatever Slurm variables it finds.
    where: dict[str, Any] = {"strategy": "auto", "plugins": [LightningEnvironment()], "sync_batchnorm": False}
    if placement.world_size > 1:
        strategy = DDPStrategy(
            cluster_environment=TorchElasticEnvironment(),
            timeout=COLLECTIVE_TIMEOUT,
            find_unused_parameters=config.get("strategy") == _TOLERANT_DDP,
        )
        where |= {"strategy": strategy, "plugins": [_SyncNorms()] if config["sync_batchnorm"] else []}
    where |= {
        "accelerator": placement.accelerator,
        "devices": placement.devices,
        "num_nodes": placement.num_nodes,
    }
    try:
        return call(Trainer, "trainer", callbacks=callbacks, **config | where | _OURS)
    except (MisconfigurationException, TypeError) as error:
        raise InputError(f"trainer: {error}") from None
