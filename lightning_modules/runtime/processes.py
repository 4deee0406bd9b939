"""The processes of a job: their devices, how they start and meet, and how they end together."""

import ipaddress
import itertools
import multiprocessing
import os
import selectors
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from typing import Any, NoReturn, TypeVar

import joblib
import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.multiprocessing import ProcessExitedException, start_processes

from lightning_modules.runtime.console import is_one_line, set_up_output
from lightning_modules.runtime.signals import Interrupted, interrupt, is_preemption, on_stop_signals
from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.core.devices import keep_freed_memory
from ra_blocks.core.distributed import gathered, wait_for_all, waiting_group
from ra_blocks.core.errors import InputError, ProcessDiedError

_SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NO_GPUS = ("", "-1", "NoDevFiles")
_MOST_CHARACTERS = 30_000

COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""Of the training group, on which no process waits for more than a validation or a checkpoint's write."""
GRACE_SECONDS = 15
"""In which a process may report an error of its own, once another has failed."""

_DONE = b"."
_meetings = itertools.count()
_is_tied = False

Shared = TypeVar("Shared")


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

    @property
    def has_bf16(self) -> bool:
        """Whether the device computes in bfloat16, and does not merely emulate it."""
        if self.accelerator == "cuda":
            return bool(torch.version.hip) or torch.cuda.get_device_capability(self.device)[0] >= 8
        return self.accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()

    @property
    def warnings(self) -> list[str]:
        is_allotted = any(map(os.environ.get, _SLURM_GPUS)) and self.accelerator == "cuda"
        if not (is_allotted and isinstance(self.devices, int) and self.devices < _usable_gpus()):
            return []
        remedy = "Set trainer.devices=auto" if self.rank is None else "Start one process for each"
        return [
            f"Slurm allotted {_usable_gpus()} GPUs on this node, and the job uses {self.devices}. {remedy}."
        ]


def _slurm(name: str, default: int = 1) -> int:
    return int(os.environ.get(f"SLURM_{name}") or default)


def allotted_cores(sharers: int | None = None) -> int:
    """The cores of this process, where `sharers` processes of its job run on this machine."""
    sharers = sharers or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    tasks = max(_slurm("STEP_NUM_TASKS") // _slurm("STEP_NUM_NODES"), 1)
    cores = joblib.cpu_count()  # It knows of affinity and of containers, and not every Slurm uses either.
    if "SLURM_CPUS_ON_NODE" in os.environ:
        cores = min(cores, _slurm("CPUS_PER_TASK", _slurm("CPUS_ON_NODE") // tasks))
    return max(cores // max(sharers // tasks, 1), 1)


def _usable_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _adopt_slurm() -> None:
    """Describe a Slurm step of several tasks as torchrun would, so that one path serves both."""
    tasks, nodes = _slurm("STEP_NUM_TASKS"), _slurm("STEP_NUM_NODES")
    if tasks == 1 or "LOCAL_WORLD_SIZE" in os.environ:
        return
    rank = _slurm("PROCID")
    if _usable_gpus() == 1:  # As with --gpus-per-task=1. To Lightning, each task is then a node of its own.
        local = {"LOCAL_RANK": 0, "GROUP_RANK": rank, "LOCAL_WORLD_SIZE": 1}
    elif divmod(rank, max(tasks // nodes, 1)) == (_slurm("NODEID"), _slurm("LOCALID")) and not tasks % nodes:
        local = {"LOCAL_RANK": _slurm("LOCALID"), "GROUP_RANK": _slurm("NODEID")}
        local["LOCAL_WORLD_SIZE"] = tasks // nodes
    else:
        raise InputError(
            f"Slurm spread {tasks} tasks unevenly or in turns over {nodes} nodes. "
            "Set --ntasks-per-node, and leave --distribution at block."
        )
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_NODELIST"]
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(hosts))
    # Below the ports that Linux hands out, and apart for the steps of one job that run side by side.
    os.environ.setdefault(
        "MASTER_PORT", str(15000 + (_slurm("JOB_ID") + 1009 * _slurm("STEP_ID", 0)) % 15000)
    )
    os.environ.update({name: str(v) for name, v in {"RANK": rank, "WORLD_SIZE": tasks, **local}.items()})


def launched_size() -> int | None:
    """How many processes a launcher has started for this command, or `None` without a launcher."""
    _adopt_slurm()
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else None


def _allotment() -> str | None:
    """What says that this process has GPUs."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return None
    named = [f"{n}={os.environ[n]}" for n in ("CUDA_VISIBLE_DEVICES", *_SLURM_GPUS) if os.environ.get(n)]
    count = torch.cuda.device_count()
    return named[0] if named else f"the driver lists {count}" if count else None


def _best_accelerator(is_alone: bool) -> str:
    if _usable_gpus():
        return "cuda"
    if allotment := _allotment():
        cause = "Check the driver" if torch.version.cuda or torch.version.hip else "This build has no CUDA"
        raise InputError(
            f"This job has GPUs ({allotment}), and PyTorch {torch.__version__} cannot use them. {cause}. "
            "To run on the CPU all the same, set trainer.accelerator=cpu."
        )
    return "mps" if is_alone and torch.backends.mps.is_available() else "cpu"


def place(accelerator: str, devices: int | str | list[int], num_nodes: int) -> Placement:
    """From the `trainer` keys of these names, and from what a launcher has put in the environment."""
    check_choice("trainer.accelerator", accelerator, ("auto", "cpu", "gpu", "cuda", "mps"))
    gpus, world = _usable_gpus(), launched_size()
    if accelerator == "auto":
        accelerator = _best_accelerator(is_alone=devices in (1, -1, "auto") and (world or 1) == 1)
    elif accelerator == "gpu":
        accelerator = "mps" if not gpus and torch.backends.mps.is_available() else "cuda"
    nodes = check_int("trainer.num_nodes", num_nodes)
    if devices in (-1, "auto"):
        devices = max(gpus, 1) if accelerator == "cuda" else 1
    if not (isinstance(devices, list) and devices and accelerator == "cuda"):
        devices = check_int("trainer.devices", devices, high=1024)
    placement = Placement(accelerator, devices, nodes, None)

    if world is not None:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        is_as_launched = placement.local_size in (1, local) and nodes in (1, world // local)
        if not (is_as_launched or (local == 1 and placement.world_size == world)):
            raise InputError(
                f"The launcher started {local} process(es) on each of {world // local} node(s), "
                f"but the config has trainer.devices={devices} and trainer.num_nodes={nodes}. Leave both out."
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:  # gloo then listens on the loopback too.
        return True


def _check_reachable() -> None:
    """gloo listens at the address of this machine's name, which many systems give as 127.0.1.1."""
    is_remote = not _is_loopback(os.environ.get("MASTER_ADDR", "localhost"))
    if is_remote and "GLOO_SOCKET_IFNAME" not in os.environ and _is_loopback(name := socket.gethostname()):
        raise InputError(
            f"Other machines cannot reach this one as {name}. On each, set GLOO_SOCKET_IFNAME to the network "
            "interface that joins them, such as eth0."
        )


def connect(placement: Placement, backend: str | None = None) -> None:
    """Form the process groups, if this is one of several processes. Lightning then takes them over."""
    if placement.rank is None or placement.world_size == 1:
        return
    if on_gpu := placement.accelerator == "cuda":
        torch.cuda.set_device(placement.device)
    if not dist.is_initialized():
        _check_reachable()
        usual = "nccl" if on_gpu and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend or usual, timeout=COLLECTIVE_TIMEOUT)
    waiting_group()
    if on_gpu and dist.get_backend() == "nccl":
        gpus = gathered(str(torch.cuda.get_device_properties(placement.device).uuid))
        if len(set(gpus)) < len(gpus):
            raise InputError(
                f"{len(gpus)} processes share {len(set(gpus))} GPU(s), and NCCL needs one for each. "
                "Ask for as many GPUs as tasks on each node."
            )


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


def from_each_process(trainer: Trainer, value: Shared) -> list[Shared]:
    """Each process's `value`, by rank. All of them must call it."""
    return gathered(value) if trainer.world_size > 1 else [value]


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
