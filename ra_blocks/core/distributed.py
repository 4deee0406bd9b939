"""Waiting for the other processes of a job, for as long as their share of the work takes."""

import time
import weakref
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

Part = TypeVar("Part")


def waiting_group() -> Any:
    """A gloo group of all processes, with a timeout of 30 days. NCCL would end a job that waits for long.

    All processes must make the first call at about the same time.
    """
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    return _groups[dist.group.WORLD]


def wait_for_all() -> None:
    """A barrier in which signal handlers still run, as the one that requeues a job must."""
    arrived, started = dist.barrier(waiting_group(), async_op=True), time.monotonic()
    while not arrived.is_completed():
        time.sleep(min((time.monotonic() - started) / 10, 0.1))
    arrived.wait()


def gathered(part: Part) -> list[Part]:
    """Each process's `part`, by rank. It makes no GPU wait."""
    parts: list[Any] = [None] * dist.get_world_size()
    wait_for_all()
    dist.all_gather_object(parts, part, waiting_group())
    return parts
