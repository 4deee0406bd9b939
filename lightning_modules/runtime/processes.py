"""Running a job on several processes: started here, by torchrun, or by Slurm."""

import multiprocessing
import os
import socket
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.multiprocessing import ProcessExitedException, start_processes

from lightning_modules.runtime.console import is_one_line, set_up_output
from lightning_modules.runtime.signals import Interrupted, interrupt, is_preemption, on_stop_signals
from ra_blocks.arguments import check_choice, check_int
from ra_blocks.errors import InputError, ProcessDiedError
from ra_blocks.speed.memory import keep_freed_memory

_MOST_CHARACTERS = 30_000


@dataclass(frozen=True)
class Placement:
    """Where a job runs. `rank` is set where a launcher has already started one process for each device."""

    accelerator: str
    devices: int | list[int]
    num_nodes: int
    rank: int | None

    @property
    def local_size(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def world_size(self) -> int:
        return self.local_size * self.num_nodes

    @property
    def must_spawn(self) -> bool:
        return self.rank is None and self.world_size > 1

    @property
    def device(self) -> torch.device:
        local_rank = 0 if self.rank is None else int(os.environ["LOCAL_RANK"])
        if self.accelerator != "cuda":
            return torch.device(self.accelerator)
        return torch.device("cuda", local_rank if isinstance(self.devices, int) else self.devices[local_rank])


def _adopt_slurm() -> None:
    """Describe a Slurm step of several tasks as torchrun would, so that one path serves both."""
    tasks, nodes = (int(os.environ.get(f"SLURM_{name}", 1)) for name in ("STEP_NUM_TASKS", "STEP_NUM_NODES"))
    if tasks > 1 and "LOCAL_WORLD_SIZE" not in os.environ:
        slurm = SLURMEnvironment(auto_requeue=False)
        values = {
            "RANK": slurm.global_rank(),
            "LOCAL_RANK": slurm.local_rank(),
            "GROUP_RANK": slurm.node_rank(),
        }
        values |= {"WORLD_SIZE": tasks, "LOCAL_WORLD_SIZE": tasks // nodes, "MASTER_PORT": slurm.main_port}
        os.environ.update(
            {name: str(value) for name, value in values.items()}, MASTER_ADDR=slurm.main_address
        )


def place(accelerator: str, devices: int | str | list[int], num_nodes: int) -> Placement:
    """From the `trainer` keys of these names, and from what a launcher has put in the environment."""
    check_choice("trainer.accelerator", accelerator, ("auto", "cpu", "gpu", "cuda", "mps"))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    accelerator = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(accelerator, accelerator)
    nodes = check_int("trainer.num_nodes", num_nodes)
    if devices in (-1, "auto"):
        devices = gpus if accelerator == "cuda" else 1
    if not (isinstance(devices, list) and devices and accelerator == "cuda"):
        devices = check_int("trainer.devices", devices, high=1024)
    placement = Placement(accelerator, devices, nodes, None)

    _adopt_slurm()
    if "LOCAL_WORLD_SIZE" in os.environ:
        local, world = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        if placement.local_size not in (1, local) or nodes not in (1, world // local):
            raise InputError(
                f"The launcher started {local} process(es) on each of {world // local} node(s), "
                "but the config has "
                f"trainer.devices={devices} and trainer.num_nodes={nodes}. Leave both out."
            )
        devices = devices if placement.local_size == local else local
        placement = Placement(accelerator, devices, world // local, int(os.environ["RANK"]))
    elif nodes > 1:
        raise InputError(f"trainer.num_nodes={nodes} needs torchrun, or Slurm with one task for each device.")
    if accelerator == "cuda" and (devices if isinstance(devices, int) else max(devices) + 1) > gpus:
        raise InputError(
            f"trainer.devices={devices} needs more GPUs than the {gpus} here. "
            "For CPU processes, set trainer.accelerator=cpu."
        )
    return placement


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
    os._exit(1)  # Closing the group politely would wait for peers that may be stuck in a collective.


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
        received.extend([] if is_preemption(number) else [number])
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
