"""Our side of the training and loading races."""

import contextlib
import dataclasses
import io
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback

from benchmarks.speed.plain import noise_images
from benchmarks.speed.race import Turns
from lightning_modules import cli
from lightning_modules.data import Augmentation, ImageData, Split, Splits
from lightning_modules.data.splits import from_channels_last
from ra_blocks import RaNet, keep_freed_memory
from ra_blocks.core.devices import prefers_channels_last


def read_noise(*, count: int = 50_000) -> Splits:
    images, labels = noise_images(count)
    split = Split(from_channels_last(images), torch.from_numpy(labels))
    few = split.subset(torch.arange(10), "noise")
    return Splits(classes=list("0123456789"), train=split, val=few, test=few)


_turns: Turns
"""Those of this process, which runs one side of one race. A config cannot hold them."""


class Gate(Callback):
    """A turn runs from one batch's start to a later one's, so it has all that Lightning does between."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step % self.steps == 0:
            _turns.wait()


def train(
    turns: Turns, *, network: str, method: str, batch_size: int, steps: int, more: Sequence[str] = ()
) -> None:
    """`ra train` itself, with one callback added."""
    global _turns
    _turns = turns
    gate = ["+callbacks.gate._target_=benchmarks.speed.ours.Gate", f"+callbacks.gate.steps={steps}"]
    data = [
        "data._target_=benchmarks.speed.ours.read_noise",
        "~data.size",
        "data.flip=true",
    ]
    settings = [f"model={network}", f"method={method}", f"data.batch_size={batch_size}", "optimizer.lr=0.01"]
    settings.append("collapse.recover=false")  # On noise, the guard must not change the method.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        place = [f"trainer.accelerator={turns.device}", "trainer.max_epochs=1000", f"output_dir={folder}"]
        cli.main(["train", *data, *settings, *place, *gate, *more])


def bare_passes(
    turns: Turns, *, network: str, method: str, batch_size: int, steps: int, mixed: bool = False
) -> None:
    """Only the forward and backward passes of the method's step, with the same kernels and allocator."""
    keep_freed_memory()
    model = RaNet(network).to(turns.device)
    if prefers_channels_last(model, torch.device(turns.device)):
        model.to(memory_format=torch.channels_last)
    images, is_trades = torch.rand(batch_size, 3, 32, 32, device=turns.device), method == "trades"

    def forward(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(turns.device, torch.bfloat16, enabled=mixed):
            return model(x).square().mean()

    def turn() -> None:
        for _ in range(steps):
            model.train(not is_trades).requires_grad_(False)
            if is_trades:
                forward(images)
            for _ in range(1 if method == "fast_at" else 10):
                torch.autograd.grad(forward(x := images.detach().requires_grad_()), x)
            model.train().requires_grad_(True).zero_grad()
            (forward(images) + (forward(images) if is_trades else 0)).backward()

    turns.repeat(turn)


def load(turns: Turns, *, images: int) -> None:
    keep_freed_memory()
    source = ImageData(
        read_noise(count=images), augmentation=Augmentation(crop_padding=4, flip=True)
    ).train_dataloader()
    source.batches = dataclasses.replace(
        source.batches, split=source.batches.split.on(torch.device(turns.device))
    )
    turns.repeat(lambda: sum(len(x) for x, _ in source))
