"""The sides of the evaluation races."""

import logging
from pathlib import Path

import torch

import ra_blocks
from benchmarks.speed.race import Turns


def _open(task: Path, device: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor, float]:
    saved = torch.load(task, weights_only=True)
    logging.disable(logging.WARNING)
    return ra_blocks.load_model(saved["model"]).to(device), saved["images"], saved["labels"], saved["eps"]


def ours(turns: Turns, *, task: Path, suite: str) -> None:
    ra_blocks.keep_freed_memory()  # As `ra eval` does.
    model, images, labels, eps = _open(task, turns.device)

    def turn() -> None:
        turns.notes["standing"] = int(
            ra_blocks.evaluate(model, images, labels, eps=eps, suite=suite).robust.sum()
        )

    turns.repeat(turn)


def reference(turns: Turns, *, task: Path, compact: bool) -> None:
    """Its warm-up has a tenth of an ordinary turn's steps or less, since a turn takes minutes."""
    from pyautoattack import AutoAttack

    model, images, labels, eps = _open(task, turns.device)
    images, labels = images.to(turns.device), labels.to(turns.device)

    def turn(*, warming: bool = False) -> None:
        attack = AutoAttack(model, norm="Linf", eps=eps, seed=0, version="standard", device=turns.device)
        attack.attacks_to_run = attack.attacks_to_run[: 1 if warming else 2 if compact else 4]
        found = attack.run_standard_evaluation(images, labels, batch_size=128)[0]
        with torch.no_grad():
            turns.notes["standing"] = int((model(found).argmax(1) == labels).sum())

    turns.wait()
    turn(warming=True)
    turns.repeat(turn)


def unbroken_pgd(turns: Turns, *, images: int, steps: int) -> None:
    """The budget is too small to break an image, so every image takes every step."""
    ra_blocks.keep_freed_memory()
    torch.manual_seed(0)
    model, pixels = ra_blocks.RaNet("ra_wrn_tiny").eval().to(turns.device), torch.rand(images, 3, 16, 16)
    with torch.no_grad():
        labels = torch.cat([model(batch.to(turns.device)).argmax(1).cpu() for batch in pixels.split(128)])
    turns.repeat(
        lambda: ra_blocks.evaluate(model, pixels, labels, eps=1e-6, suite="pgd", steps=steps, checks="none")
    )
