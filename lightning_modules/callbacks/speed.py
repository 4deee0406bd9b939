"""The faster paths of training."""

import torch
from lightning import Callback, Trainer

from lightning_modules.methods import Method
from ra_blocks.core.arguments import check_bool
from ra_blocks.core.devices import (
    NARROWEST_STRIDED_INPUT,
    Compiled,
    allows_channels_last,
    check_compile,
    is_stock,
    keep_freed_memory,
    prefers_channels_last,
)
from ra_blocks.core.errors import InputError
from ra_blocks.models.network import RaNet
from ra_blocks.models.timm_classifier import TimmClassifier


def _is_all_ours(method: Method, device: torch.device) -> bool:
    """Some of timm's networks pool with padding, whose gradient CUDA can get wrong in this layout."""
    kinds = (RaNet, TimmClassifier) if device.type == "cpu" else (RaNet,)
    is_ours = type(method).__module__.startswith("lightning_modules.") and type(method.model) in kinds
    return is_ours and not getattr(method, "has_foreign_attack", False) and is_stock(method.model)


class Speed(Callback):
    """Makes a `Method` train faster, and changes nothing but the rounding.

    Checkpoints load with or without it, and validation is never compiled. It also calls
    `ra_blocks.keep_freed_memory`, which holds for the rest of the process.

    Args:
        channels_last: `"auto"` takes that layout under our own attacks where it is faster: for a `RaNet`,
            and on a CPU for a `TimmClassifier`.
        compile: `True` for `torch.compile`, or `"cuda_graphs"` to record the passes on a GPU as well.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import Speed
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), Speed()
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> method.global_step
        4
    """

    def __init__(self, channels_last: bool | str = "auto", compile: bool | str = False) -> None:
        self.channels_last = (
            channels_last if channels_last == "auto" else check_bool("speed.channels_last", channels_last)
        )
        self.compile = check_compile("speed.compile", compile)
        self._is_converted = False

    def check(self, method: Method, device: torch.device, accumulate: int = 1) -> bool:
        """Whether the network of `method` will be channels-last on `device`.

        It refuses the settings that would crash there, with `accumulate` batches in each update.
        """
        if self.compile == "cuda_graphs" and device.type == "cuda" and accumulate > 1:
            raise InputError(
                "A CUDA graph overwrites the gradients that accumulation would keep. Set speed.compile=true, "
                "or trainer.accumulate_grad_batches=1."
            )
        if self.channels_last is True and not allows_channels_last(method.model, device):
            raise InputError(
                "On a CPU, channels-last crashes PyTorch where a strided 1×1 convolution has under "
                f"{NARROWEST_STRIDED_INPUT} input channels, as in this network. Leave channels_last at auto."
            )
        if self.channels_last == "auto":
            return _is_all_ours(method, device) and prefers_channels_last(method.model, device)
        return self.channels_last is True

    def setup(self, trainer: Trainer, pl_module: Method, stage: str) -> None:
        if not isinstance(pl_module, Method):
            raise InputError(f"Speed needs one of our methods, not a {type(pl_module).__name__}.")
        if stage != "fit":
            return
        keep_freed_memory()
        self._is_converted = self.check(
            pl_module, trainer.strategy.root_device, trainer.accumulate_grad_batches
        )
        if self._is_converted:
            pl_module.model.to(memory_format=torch.channels_last)

    def on_train_start(self, trainer: Trainer, pl_module: Method) -> None:
        if self.compile:
            pl_module.train_through(Compiled(pl_module.model, self.compile))

    def on_train_end(self, trainer: Trainer, pl_module: Method) -> None:
        pl_module.train_through(None)
        if self._is_converted:
            pl_module.model.to(memory_format=torch.contiguous_format)
