"""Everything that a training job needs, built and checked before anything is written."""

import copy
import dataclasses
import difflib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from lightning_modules.callbacks import BestAndLast, CollapseGuard, Speed, WeightAveraging
from lightning_modules.callbacks.history import History
from lightning_modules.callbacks.progress import TrainingProgress
from lightning_modules.callbacks.pruning import StopIfBehind
from lightning_modules.callbacks.resumable import Resumable
from lightning_modules.data import ImageData
from lightning_modules.jobs import building, networks
from lightning_modules.jobs.config import MODULE, Config
from lightning_modules.jobs.config_folder import GROUPS
from lightning_modules.jobs.imports import import_modules
from lightning_modules.jobs.overrides import PATH_KEYS
from lightning_modules.jobs.run_folder import RunFolder
from lightning_modules.jobs.trainer import check_trainer
from lightning_modules.methods import Method
from lightning_modules.methods.single_step import SingleStep
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import console
from ra_blocks.arguments import check_choice, check_int
from ra_blocks.attacks.threat import parse_eps
from ra_blocks.errors import InputError
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.io.yaml_files import read_yaml
from ra_blocks.models.descriptions import describe
from ra_blocks.models.loading import weights_file

FINAL_SUITES = ("fast", "pgd", "aa-compact", "autoattack", "nares")


@dataclass(frozen=True)
class Job:
    """`command` is what the user typed, for the record."""

    config: Config
    folder: RunFolder
    command: str = ""
    sweep: Path | None = None
    gpu: int | None = None
    floors: Mapping[int, float] | None = None
    """For a trial: the validation accuracy that it must have reached by each epoch."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Parts:
    data: ImageData
    method: Method
    placement: processes.Placement
    record: Config
    """The config as the folder keeps it: with whole paths, and with what was found at them."""


@functools.cache
def _top_level_keys() -> frozenset[str]:
    content = read_yaml(str(resources.files(MODULE) / "train.yaml"))
    return frozenset({*content, *GROUPS} - {"experiment"})


def _check_settings(config: Config) -> None:
    """Everything that can be refused before the data is read."""
    known = _top_level_keys()
    for key in config.keys() - known:  # Others may be the user's own, to interpolate from.
        if close := difflib.get_close_matches(str(key), known, n=1, cutoff=0.75):
            raise InputError(f"Unknown key {key!r}. Did you mean {close[0]!r}?")
    if config["init_from"] is not None:
        weights_file(config["init_from"])
    check_int("seed", config["seed"], 0, 2**32 - 1)
    parse_eps(config["eps"], config["norm"])
    final = config["eval"]
    for key in final:
        check_choice("eval key", key, ("suite", "eps", "norm", "split", "samples", "batch_size"))
    check_choice("eval.split", final["split"], ("test", "val"))
    parse_eps(final["eps"], final["norm"], "eval.eps")
    if config["norm"] == "L2" and config["eps"] == "8/255":
        raise InputError("eps=8/255 is the default for Linf. With norm=L2, set eps too, as in eps=0.5.")
    if final["norm"] != config["norm"] and final["eps"] == config["eps"]:
        raise InputError(
            f"eps is an {config['norm']} budget. With eval.norm={final['norm']}, set eval.eps too."
        )
    check_choice("eval.suite", final["suite"], FINAL_SUITES)
    check_int("eval.batch_size", final["batch_size"])
    check_int("eval.samples", 1 if final["samples"] is None else final["samples"])


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return value if value is None else str(Path(str(value)).expanduser().absolute())


def prepare(job: Job) -> Parts:
    config = job.config
    import_modules(config["imports"])
    _check_settings(config)
    placement = processes.place(config["trainer"])
    if job.gpu is not None:
        placement = dataclasses.replace(placement, devices=[job.gpu])
    check_trainer(config["trainer"], placement)
    data = building.build_data(config["data"], config["seed"])
    data.check_batches(placement.world_size * config["trainer"]["accumulate_grad_batches"])

    torch.manual_seed(config["seed"])
    model = networks.build_model(config, data.test_split.image_shape, len(data.classes))
    if config["init_from"] is not None:
        networks.start_from(model, config["init_from"])
    networks.check_model(model, data)
    method = building.build_method(config, model.train())
    if method.awp_gamma and method.awp_start_epoch >= config["trainer"]["max_epochs"]:
        raise InputError(
            f"method.awp_start_epoch={method.awp_start_epoch} is past the last epoch, "
            "so AWP would never start."
        )
    build_callbacks(job, method, data)

    record = copy.deepcopy(config)
    for group, _, key in (path.rpartition(".") for path in PATH_KEYS - {"checkpoint", "data.labels"}):
        section = record.get(group, {}) if group else record
        if key in section:
            section[key] = _absolute(section[key])
    record["ablation"] = (config.get("ablation") or {}).get("name")
    record["trainer"] |= {"devices": placement.local_size, "num_nodes": placement.num_nodes}
    record["found"] = {
        "data": data.fingerprints(),
        "network": describe(model) | networks.model_source(config["model"])
        if config["model"]["kind"] != "preset" or config["variant"]
        else None,
        "initial_weights": weights_hash(model) if config["init_from"] is not None else None,
    }
    return Parts(data, method, placement, record)


def build_callbacks(job: Job, method: Method, data: ImageData) -> dict[str, Any]:
    """In the order that they must run."""
    config, callbacks = job.config, dict[str, Callback]()
    callbacks["speed"] = building.call(Speed, "speed", **config["speed"])
    if config["averaging"]["decay"] is not None:
        callbacks["averaging"] = building.call(WeightAveraging, "averaging", **config["averaging"])
    if isinstance(method, SingleStep) and config["collapse"]["drop"] is not None:
        callbacks["collapse"] = building.call(CollapseGuard, "collapse", **config["collapse"])
    checkpoints = BestAndLast(
        job.folder.checkpoints, {"classes": data.classes, "image_shape": list(data.test_split.image_shape)}
    )
    history = History(job.folder.metrics)
    return callbacks | {
        "progress": TrainingProgress(console),
        "history": history,
        **({"pruning": StopIfBehind(history, job.floors)} if job.floors else {}),
        "checkpoints": checkpoints,
        "resumable": building.call(Resumable, "saving", checkpoints, **config["saving"]),
    }
