"""The processes of one job: how they meet, what they share, and that none outlives another's failure."""

import itertools
import os
import selectors
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from lightning_modules.runtime.console import is_one_line
from lightning_modules.runtime.placement import Placement, launched_size
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.chunks import wait_for_all, waiting_group

COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""Of the training group, on which no process waits for more than a validation or a checkpoint's write."""
GRACE_SECONDS = 15
"""In which a process may report an error of its own, once another has failed."""

_DONE = b"."
_meetings = itertools.count()
_is_tied = False

Shared = TypeVar("Shared")


def connect(placement: Placement, backend: str | None = None) -> None:
    """Form the process groups, if this is one of several processes. Lightning then takes them over."""
    if placement.rank is None or placement.world_size == 1:
        return
    if on_gpu := placement.accelerator == "cuda":
        torch.cuda.set_device(placement.device)
    if not dist.is_initialized():
        usual = "nccl" if on_gpu and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend or usual, timeout=COLLECTIVE_TIMEOUT)
    waiting_group()


def _broadcast(values: list[Any]) -> None:
    wait_for_all()
    dist.broadcast_object_list(values, 0, waiting_group())


def from_first(placement: Placement, compute: Callable[[], Shared]) -> Shared:
    """What `compute` returns in the first process. The others wait, and get that or its `InputError`."""
    if placement.rank is None or placement.world_size == 1:
        return compute()
    outcome: list[Any] = [None, None]
    if placement.rank == 0:
        try:
            outcome[0] = compute()
        except InputError as error:
            outcome[1] = error if is_one_line(error) else InputError(str(error))
            _broadcast(outcome)
            raise
    found = outcome[0]
    _broadcast(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return found if placement.rank == 0 else outcome[0]


def leave_at_once(status: int = 1) -> NoReturn:
    """An ordinary exit would close the process group, and so wait for peers that are in a collective."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _lines(store: Any, key: str, rank: int, size: int) -> list[socket.socket]:
    """A connection between the first process and each other one. The system closes it if either dies."""
    host = os.environ["MASTER_ADDR"]
    if rank:
        return [socket.create_connection((host, int(store.get(key))))]
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=both) as server:
        server.settimeout(COLLECTIVE_TIMEOUT.total_seconds())
        store.set(key, str(server.getsockname()[1]))
        return [server.accept()[0] for _ in range(size - 1)]


def _watch(lines: list[socket.socket], has_left: threading.Event) -> None:
    with selectors.DefaultSelector() as selector:
        for line in lines:
            selector.register(line, selectors.EVENT_READ, line)
        with suppress(OSError):
            while selector.get_map() and (line := selector.select()[0][0].data).recv(1) == _DONE:
                selector.unregister(line)
        if not selector.get_map():
            return
    _hang_up(lines)
    if not has_left.wait(GRACE_SECONDS):
        print("error: Another process of this job has failed, so this one ends too.", file=sys.stderr)
        leave_at_once()


def _hang_up(lines: list[socket.socket], last_word: bytes = b"") -> None:
    for line in lines:
        with suppress(OSError):
            line.sendall(last_word)
            line.shutdown(socket.SHUT_RDWR)


@contextmanager
def tied_to_peers() -> Iterator[None]:
    """Within this block, a process that a launcher started ends soon after another fails or is killed.

    Plain `srun` lets the others live on, as does torchrun on another node, and NCCL would wait for hours.
    """
    global _is_tied
    if _is_tied or (launched_size() or 1) == 1:
        yield
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
    key = f"ra/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
    lines, has_left, last_word = _lines(store, key, rank, size), threading.Event(), b""
    watcher = threading.Thread(target=_watch, args=(lines, has_left), daemon=True)
    watcher.start()
    _is_tied = True
    try:
        yield
        last_word = _DONE
    finally:
        _is_tied = False
        has_left.set()
        _hang_up(lines, last_word)
        watcher.join()
        for line in lines:
            line.close()
