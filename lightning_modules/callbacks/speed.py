"""The faster paths of training."""

from typing import Any

import torch
from lightning import Callback, Trainer

from ra_blocks.arguments import check_bool
from ra_blocks.errors import InputError
from ra_blocks.models.network import RaNet
from ra_blocks.speed.channels_last import (
    NARROWEST_STRIDED_INPUT,
    allows_channels_last,
    is_stock,
    prefers_channels_last,
)
from ra_blocks.speed.compiling import Compiled, check_compile
from ra_blocks.speed.frozen import FrozenPass
from ra_blocks.speed.memory import keep_freed_memory


def _is_all_ours(method: Any) -> bool:
    is_ours = type(method).__module__.startswith("lightning_modules.") and type(method.model) is RaNet
    return is_ours and not getattr(method, "has_foreign_attack", False) and is_stock(method.model)


class Speed(Callback):
    """Speeds a `Method` up. Its checkpoints load with or without this, and validation is never compiled.

    It also calls `ra_blocks.keep_freed_memory`, which holds for the rest of the process.

    Args:
        channels_last: `"auto"` takes it for a `RaNet` under our own attacks, where it is faster.
            `False` also keeps attacks on a CPU from their leaner pass, which has that layout.
        compile: `True`, or `"cuda_graphs"` to record the passes on a GPU as well.
    """

    def __init__(self, channels_last: bool | str = "auto", compile: bool | str = False) -> None:
        self.channels_last = (
            channels_last if channels_last == "auto" else check_bool("speed.channels_last", channels_last)
        )
        self.compile = check_compile("speed.compile", compile)
        self._is_converted = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        keep_freed_memory()
        model, device = pl_module.model, trainer.strategy.root_device
        self._is_converted = self.channels_last is True or (
            self.channels_last == "auto" and _is_all_ours(pl_module) and prefers_channels_last(model, device)
        )
        if self._is_converted and not allows_channels_last(model, device):
            raise InputError(
                "On a CPU, channels-last crashes PyTorch where a strided 1×1 convolution has under "
                f"{NARROWEST_STRIDED_INPUT} input channels, as in this network. Leave channels_last at auto."
            )
        if self._is_converted:
            model.to(memory_format=torch.channels_last)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        model = pl_module.model
        if self.compile:
            compiled = Compiled(model, self.compile)
            pl_module._route(attack=compiled, loss=compiled)
        elif self.channels_last and _is_all_ours(pl_module) and FrozenPass.suits(model, pl_module.device):
            pl_module._route(attack=FrozenPass(model))

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module._route()
        for model in (pl_module.model, pl_module.scored_model) if self._is_converted else ():
            model.to(memory_format=torch.contiguous_format)
