"""Where a job runs: on which devices, and as which of the processes that a launcher started."""

import os
from dataclasses import dataclass

import joblib
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from ra_blocks.core.arguments import check_choice, check_int
from ra_blocks.core.errors import InputError

_SLURM_GPUS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NO_GPUS = ("", "-1", "NoDevFiles")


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
