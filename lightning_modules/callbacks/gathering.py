"""Collecting a value from each of a trainer's processes."""

from typing import TypeVar

from lightning import Trainer

from ra_blocks.evaluation.chunks import gathered

Value = TypeVar("Value")


def from_each_process(trainer: Trainer, value: Value) -> list[Value]:
    """Each process's `value`, by rank. All of them must call it."""
    return gathered(value) if trainer.world_size > 1 else [value]
