"""Sides that take turns. Each has a process of its own, so that its memory and allocator are its own."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
    return (
        next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith(field))
        / 2**10
    )


class Turns:
    """A side's end of the race. It calls `wait` before each turn, and the next call ends that turn."""

    def __init__(self, pipe: Connection, device: str) -> None:
        self.pipe, self.device = pipe, device
        self.notes: dict[str, Any] = {}
        self._started: float | None = None
        self._before = 0.0

    def wait(self) -> None:
        on_gpu = self.device == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        if self._started is None:
            with contextlib.suppress(OSError):  # Forget the peak of setting up.
                Path("/proc/self/clear_refs").write_text("5")
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            self._before = torch.cuda.memory_allocated() / 2**20 if on_gpu else _megabytes("VmRSS")
            self.pipe.send({})
        else:
            seconds = time.perf_counter() - self._started
            peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else _megabytes("VmHWM")
            self.pipe.send(
                {
                    "seconds": seconds,
                    "peak_mb": round(peak),
                    "work_mb": round(peak - self._before),
                    **self.notes,
                }
            )
        if not self.pipe.recv():
            raise SystemExit
        self._started = time.perf_counter()

    def repeat(self, turn: Callable[[], object]) -> None:
        while True:
            self.wait()
            turn()


Side = Callable[[Turns], None]


def _serve(side: Side, pipe: Connection, device: str) -> None:
    try:
        side(Turns(pipe, device))
    except Exception:
        traceback.print_exc()


def race(sides: Mapping[str, Side], device: str, rounds: int) -> dict[str, Any]:
    """One turn each to warm up and compile, then `rounds` timed ones, in an order that flips each round."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, side in sides.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(side, theirs, device)))
        processes[-1].start()
        theirs.close()
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    try:
        for pipe in pipes.values():
            pipe.recv()
        for index in range(rounds + 1):
            for name in list(sides)[:: -1 if index % 2 else 1]:
                pipes[name].send(True)
                turns[name].append(pipes[name].recv())
        for pipe in pipes.values():
            pipe.send(False)
        for process in processes:
            process.join(10)
    finally:
        for process in processes:
            process.kill()
    return {
        name: timed[-1]
        | {"warm_up_seconds": round(first["seconds"], 3), "seconds": [round(t["seconds"], 4) for t in timed]}
        for name, (first, *timed) in turns.items()
    }


def ratio(sides: Mapping[str, Any], slower: str, faster: str) -> dict[str, float]:
    """The median and the range over the rounds, of one side's time by the other's."""
    ratios = [a / b for a, b in zip(sides[slower]["seconds"], sides[faster]["seconds"], strict=True)]
    return {
        name: round(pick(ratios), 3)
        for name, pick in (("median", statistics.median), ("low", min), ("high", max))
    }
