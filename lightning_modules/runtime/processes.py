"""Starting the processes of a job, where no launcher has."""

import multiprocessing
import os
import socket
import threading
import traceback
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, start_processes

from lightning_modules.runtime.console import is_one_line, set_up_output
from lightning_modules.runtime.peers import leave_at_once
from lightning_modules.runtime.signals import Interrupted, interrupt, is_preemption, on_stop_signals
from ra_blocks.core.devices import keep_freed_memory
from ra_blocks.core.errors import InputError, ProcessDiedError

_MOST_CHARACTERS = 30_000


def _die_with_parent() -> None:
    """A `kill -9` of the launcher must not leave its processes writing to the run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _for_launcher(error: Exception, rank: int) -> Exception:
    """`error` in a form that can be sent, and that is small enough not to block the pipe."""
    if is_one_line(error):
        return error if len(str(error)) < _MOST_CHARACTERS else InputError(str(error)[:_MOST_CHARACTERS])
    failure = RuntimeError(f"Process {rank} failed with {type(error).__name__}: {str(error)[:1000]}")
    failure.add_note("".join(traceback.format_exception(error))[-_MOST_CHARACTERS:])
    return failure


def _worker(
    rank: int, size: int, port: int, threads: int, errors: SimpleQueue, job: Callable[[], None]
) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    keep_freed_memory()
    values = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({k: str(v) for k, v in values.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(threads)
    set_up_output()
    try:
        with on_stop_signals(interrupt):
            job()
    except Interrupted as stop:
        errors.put(stop)
    except Exception as error:
        errors.put(_for_launcher(error, rank))
    else:
        if dist.is_initialized():
            dist.destroy_process_group()
        return
    leave_at_once()


def spawn(job: Callable[[], None], size: int) -> None:
    """Run `job` in `size` new processes, pass stop signals on, and raise what stopped the first to fail.

    Lightning's own launcher would run the whole command again in each process, and so the whole sweep.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # Our processes would not know joblib's.
        multiprocessing.set_start_method("spawn", force=True)
    errors = multiprocessing.get_context("spawn").SimpleQueue()
    arguments = (size, port, max(torch.get_num_threads() // size, 1), errors, job)
    group = start_processes(_worker, arguments, size, join=False)
    received: list[int] = []

    def pass_on(number: int) -> None:
        if not is_preemption(number):
            received.append(number)
        for process in group.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    try:
        with on_stop_signals(pass_on):
            while not group.join(grace_period=5):
                pass
    except ProcessExitedException as exit_:
        if received:
            raise Interrupted(received[0]) from None
        if exit_.signal_name or errors.empty():
            raise ProcessDiedError(
                f"Process {exit_.error_index} died "
                f"({exit_.signal_name or f'exit status {exit_.exit_code}'}). "
                "Run the same command again to go on from the last checkpoint."
            ) from None
        raise errors.get() from None
    finally:
        for process in group.processes:
            process.kill()
