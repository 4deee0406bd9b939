"""The faster paths of training."""

from typing import Any

import torch
from lightning import Callback, Trainer

from ra_blocks.arguments import check_bool
from ra_blocks.compiling import Compiled, check_compile
from ra_blocks.memory import keep_freed_memory
from ra_blocks.models.network import RaNet
from ra_blocks.models.tuning import (
    NARROWEST_STRIDED_INPUT,
    allows_channels_last,
    is_stock,
    prefers_channels_last,
)


class Speed(Callback):
    """Speeds a `Method` up. Its checkpoints load with or without this, and validation is never compiled.

    It also calls `ra_blocks.keep_freed_memory`, which holds for the rest of the process.

    Args:
        channels_last: `"auto"` takes it for a `RaNet` under our own attacks, where it is faster.
        compile: `True`, or `"cuda_graphs"` to record the passes on a GPU as well.
    """

    def __init__(self, channels_last: bool | str = "auto", compile: bool | str = False) -> None:
        self.channels_last = (
            channels_last if channels_last == "auto" else check_bool("speed.channels_last", channels_last)
        )
        self.compile = check_compile("speed.compile", compile)
        self._is_converted = False

    def _suits(self, method: Any, device: torch.device) -> bool:
        is_ours = type(method).__module__.startswith("lightning_modules.") and type(method.model) is RaNet
        if not is_ours or getattr(method, "has_foreign_attack", False):
            return False
        return is_stock(method.model) and prefers_channels_last(method.model, device)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        keep_freed_memory()
        is_auto = self.channels_last == "auto"
        self._is_converted = (
            self._suits(pl_module, trainer.strategy.root_device) if is_auto else bool(self.channels_last)
        )
        if self._is_converted and not allows_channels_last(pl_module.model, trainer.strategy.root_device):
            raise ValueError(
                "On a CPU, channels-last crashes PyTorch where a strided 1×1 convolution has under "
                f"{NARROWEST_STRIDED_INPUT} input channels, as in this network. Leave channels_last at auto."
            )
        if self._is_converted:
            pl_module.model.to(memory_format=torch.channels_last)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.compile:
            pl_module.train_through(Compiled(pl_module.model, self.compile))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.train_through(None)
        for model in (pl_module.model, pl_module.scored_model) if self._is_converted else ():
            model.to(memory_format=torch.contiguous_format)
