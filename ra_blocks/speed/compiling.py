"""`torch.compile` for the passes of training and of attacks."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ra_blocks.errors import InputError, first_line

logger = logging.getLogger("ra_blocks")

MODES = {True: "default", "cuda_graphs": "reduce-overhead"}


def check_compile(name: str, value: object) -> bool | str:
    if not (isinstance(value, bool) or value == "cuda_graphs"):
        raise InputError(f"{name} must be true, false or cuda_graphs, not {value!r}.")
    return value if isinstance(value, bool) else str(value)


class Compiled(nn.Module):
    """Runs `model` compiled, and leaves it and its state dict as they are.

    Where compiling fails, as it does without a C++ compiler, it says so once and runs `model` itself.

    Args:
        batch_size: For an attack in eval mode, whose batches shrink. Only this size is compiled: batches of
            over three quarters of it are padded, and smaller ones run uncompiled.
    """

    def __init__(self, model: nn.Module, mode: bool | str = True, batch_size: int | None = None) -> None:
        super().__init__()
        self.model, self.batch_size, self.training = model, batch_size, model.training

        def run(images: Tensor) -> Tensor:
            return model(images)

        # The limit on graphs is counted for each code object, and a process can compile many networks.
        run.__code__ = run.__code__.replace()
        self._compiled: Callable[[Tensor], Tensor] | None = torch.compile(
            run, mode=MODES[mode], dynamic=False
        )

    def forward(self, images: Tensor) -> Tensor:
        count, size = len(images), self.batch_size or len(images)
        if self._compiled is None or not 0.75 * size < count <= size:
            return self.model(images)
        padded = images if count == size else torch.cat([images, images[: size - count].detach()])
        if padded.requires_grad:  # A CUDA graph overwrites its outputs and gradients on the next pass.
            padded = padded.view_as(padded)
            padded.register_hook(Tensor.clone)
        try:
            # Splitting the graph for DDP would also split the attack's passes, which share no gradients.
            with torch._dynamo.config.patch(optimize_ddp=False):
                return self._compiled(padded)[:count].clone()
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = first_line(getattr(error, "inner_exception", error))
            logger.warning("Could not compile the network, so it runs uncompiled (%s).", reason)
            self._compiled = None
        return self.model(images)
