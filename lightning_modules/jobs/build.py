"""From a config to the parts of a training job: data, network, method, callbacks and trainer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.callbacks import (
    BestAndLast,
    CollapseGuard,
    Relax,
    RobustValidation,
    Speed,
    TrainingCost,
    WeightAveraging,
)
from lightning_modules.callbacks.checkpoints import AtomicCheckpointIO
from lightning_modules.callbacks.history import History, TrainingProgress
from lightning_modules.callbacks.resumable import Resumable, StaysPut
from lightning_modules.data import ImageData
from lightning_modules.jobs.config import FIXED_TRAINER_OPTIONS, TrainConfig, TrainerConfig
from lightning_modules.jobs.datasets import RunData, read_data
from lightning_modules.jobs.defaults import published_figures
from lightning_modules.jobs.networks import PythonModel, RetrofitConfig, SpecModel, retrofits_only, with_spec
from lightning_modules.jobs.run_folder import PreviousRun, find_previous
from lightning_modules.jobs.sections import Values, call, instantiate, locate, module_names, names_subclass
from lightning_modules.jobs.user_code import checksums
from lightning_modules.methods import Distill, Method, Optimizer, StepSchedule
from lightning_modules.methods.method import LOGGED
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.schedules import ScheduleChoice
from lightning_modules.runtime.console import console
from lightning_modules.runtime.processes import COLLECTIVE_TIMEOUT, Placement, connect, from_first
from ra_blocks.attacks import PGD
from ra_blocks.attacks.norms import Threat, parse_eps
from ra_blocks.core.arguments import check_choice, check_number, check_size, keywords_of
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.folders import SearchFolder
from ra_blocks.core.guard import device_of, untouched
from ra_blocks.core.migrations import DEFAULTS_VERSION, first_accumulation
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.suite import Conditions
from ra_blocks.evaluation.wrappers import with_classes
from ra_blocks.models.descriptions import describe_as_built
from ra_blocks.models.edits import OverlappingPatches, apply_edits, edits_of, unstrided
from ra_blocks.models.fine_tuning import FRESH, start_from, zero_classifier
from ra_blocks.models.loading import SavedModel, read_saved_model
from ra_blocks.models.network import RaNet
from ra_blocks.models.spec import STEMS, saved_spec
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.records.export import preprocessing_of

_STEPPING_KEYS = ("interval", "frequency", "monitor")
"""The keys of a torch scheduler's config that say when Lightning steps it."""
_IMAGES_SHOWN, _MOST_EPOCHS = 50_000, 15


@dataclass(frozen=True)
class RunCallbacks:
    """The callbacks that a result is made from, and `in_order` all that the trainer gets."""

    history: History
    checkpoints: BestAndLast
    resumable: Resumable
    folder_check: StaysPut
    cost: TrainingCost
    guard: CollapseGuard | None
    in_order: list[Callback]


@dataclass(frozen=True)
class Job:
    """The parts of a training job.

    Attributes:
        config: With the precision that `auto` stands for.
        previous: The work that it goes on from.
        record: The config as its folder keeps it.
        adapted: A line on how the weights of `init_from` went into the model.
    """

    config: TrainConfig
    placement: Placement
    previous: PreviousRun | None
    run_data: RunData
    model: nn.Module
    method: Method
    callbacks: RunCallbacks
    trainer: Trainer
    record: Values
    adapted: str | None

    @property
    def data(self) -> ImageData:
        return self.run_data.module

    @property
    def planned_epochs(self) -> float:
        return _planned_epochs(self.config.trainer, self.data)


def build(config: TrainConfig, callbacks: Sequence[Callback] = (), run_data: RunData | None = None) -> Job:
    """Refuse all that can be refused before training, and write nothing.

    Args:
        callbacks: Further ones, which see each epoch's row of the history before the checkpoint is saved.
        run_data: In place of reading the config's data.
    """
    placement = config.trainer.place()
    connect(placement)
    previous = from_first(placement, lambda: find_previous(config))
    begun_with = previous.record.get("trainer", {}).get("precision") if previous else None
    precision = from_first(placement, lambda: config.trainer.precision_on(placement, begun_with))
    config = config.with_trainer(precision=precision)

    # All trials of a search keep to the files that it began with.
    listed = previous.folder.files if previous else config.sweep and SearchFolder(config.sweep).files
    source = config.data.by_position() if config.is_former else config.data
    initial = config.init_from if _loads_initial_weights(config, previous) else None
    trained = [path for path in (initial, config.method.get("teacher")) if isinstance(path, str)]
    run_data = run_data or read_data(source, config.seed, listed, placement, trained)
    data = run_data.module
    if config.trainer.max_epochs is None:
        config = config.with_trainer(max_epochs=_open_epochs(config.trainer, data))
    source.fit_crops(data, _planned_epochs(config.trainer, data))
    _check_batches(config.trainer, data, placement)
    shortened = (
        previous.record.get("found", {}).get("shortened", {}) if previous else _shortened(config, data)
    )
    config = config.model_copy(update={"method": config.method | shortened})

    torch.manual_seed(config.seed)
    model, adapted = build_model(config, data, previous)
    method = build_method(config, model.train())
    if config.is_former:  # A further job of an older sweep is trained as the others were.
        method.strict_settings = False
    if method.strict_settings and not previous:
        method.check_run(_planned_epochs(config.trainer, data))
    method.check_training_data(data)
    ours = _build_callbacks(config, method, data, placement, previous, callbacks)
    loggers = _build_loggers(config)
    trainer = build_trainer(config.trainer, placement, ours.in_order, config.folder.lightning, loggers)
    _check_monitors(config, method, ours.in_order)
    _check_scoring(config, data)

    record = _record(config, placement, run_data, model)
    if previous and config.init_from and not adapted:
        record["found"]["initial_weights"] = previous.record["found"]["initial_weights"]
    if isinstance(method, Distill) and method.teacher is not None:
        record["found"]["teacher"] = weights_hash(method.teacher)
    if shortened:
        record["found"]["shortened"] = shortened
    if previous:
        record = previous.continued_by(record, lacks_files=run_data.lacks_files)
    return Job(config, placement, previous, run_data, model, method, ours, trainer, record, adapted)


def _check_batches(trainer: TrainerConfig, data: ImageData, placement: Placement) -> None:
    """Lightning would refuse a limit that comes to no batch, but only once it is training."""
    parts = trainer.accumulate_grad_batches
    data.check_batches(placement.world_size * parts)
    share = len(data.train_split) / max([data.batch_size, *(phase.batch_size for phase in data.phases)])
    updates = max(math.floor(share), 1) if data.drop_last else math.ceil(share)
    counts = updates * parts, math.ceil(len(data.val_split) * parts / data.batch_size)
    for (key, limit), count in zip(trainer.limits.items(), counts, strict=True):
        if limit and limit * count < 1:
            raise InputError(f"trainer.{key}={limit} of {count} batch(es) is less than one. Raise it.")


def _planned_epochs(
    trainer: TrainerConfig, data: ImageData, length: tuple[float, int] | None = None
) -> float:
    """How long a run is that ends after the epochs or the steps of `length`, or else after its own."""
    epochs, steps = length or (trainer.epochs, trainer.max_steps)
    updates = (math.floor if data.drop_last else math.ceil)(len(data.train_split) / data.batch_size)
    limit, parts = trainer.limit_train_batches or 1.0, trainer.accumulate_grad_batches
    batches = min(limit if isinstance(limit, int) else int(limit * updates * parts), updates * parts)
    return min(epochs, steps / max(math.ceil(batches / parts), 1)) if steps > 0 else epochs


def _open_epochs(trainer: TrainerConfig, data: ImageData) -> int:
    """Those of a run whose `max_epochs` is null."""
    if trainer.max_steps > 0:
        return math.ceil(_planned_epochs(trainer, data, (math.inf, trainer.max_steps)))
    return min(max(round(_IMAGES_SHOWN / len(data.train_split)), 1), _MOST_EPOCHS)


def _shortened(config: TrainConfig, data: ImageData) -> Values:
    """The method's positions that a file gave for a longer run, at the same fractions of this one."""
    trainer, changes = config.trainer, {}
    planned = _planned_epochs(trainer, data)
    for key, (epochs, steps) in config.lengths.items():
        position = config.method.get(name := key.removeprefix("method."))
        if not (position and all(isinstance(number, int | float) for number in (position, epochs, steps))):
            continue
        if planned < (meant := _planned_epochs(trainer, data, (epochs, steps))):
            scaled = position * planned / meant
            changes[name] = math.floor(scaled) if name == "awp_start_epoch" else scaled
    return changes


def _loads_initial_weights(config: TrainConfig, previous: PreviousRun | None) -> bool:
    """Earlier work holds the weights already, so it needs no file that is gone, and no download."""
    if config.init_from is None or previous is None:
        return config.init_from is not None
    path = Path(config.init_from).expanduser().absolute()
    return path.exists() or previous.record.get("init_from") not in (config.init_from, str(path))


def build_model(
    config: TrainConfig, data: ImageData, previous: PreviousRun | None = None
) -> tuple[nn.Module, str | None]:
    """The network with its initial weights and its retrofit, and the line on what `init_from` gave it."""
    shape, classes = data.test_split.image_shape, len(data.classes)
    sizes = [size for phase in data.phases if (size := check_size("size", phase.size)) != tuple(shape[1:])]
    loads = _loads_initial_weights(config, previous)
    model: nn.Module
    if isinstance(config.model, SpecModel) or not (config.variant is None or retrofits_only(config.ablation)):
        model = _build_from_spec(config, shape, classes, previous.checkpoint if previous else None)
    else:
        fitting = {"in_chans": shape[0], "num_classes": classes, "input_size": list(shape[1:])}
        described = previous and previous.record.get("found", {}).get("network")
        # With `init_from`, the initial weights are compared with those on record, so they must be the same.
        begun = described if described and described["kind"] == "timm" and not loads else None
        model = config.model.build(pretrained=False, any_size=bool(sizes), begun=begun, **fitting)
        if isinstance(model, TimmClassifier) and model.has_dropped_classifier and config.fine_tunes:
            zero_classifier(model)

    # Weights go into the network that they were trained in: before the retrofit, unless they have had one.
    saved = read_saved_model(str(config.init_from), infer=False) if loads else None
    adapted = None
    if saved is not None and not saved.header.get("retrofitted"):
        adapted = _start_from(config, model, saved)
    model = _retrofitted(config, model, tuple(shape), saved, previous)
    if saved is not None and saved.header.get("retrofitted"):
        adapted = _start_from(config, model, saved)

    if config.model.source():  # A user's code may keep `.cuda()` constants, and then runs nowhere else.
        model.to(config.trainer.place().device)
    with untouched(model):
        with_classes(model, data.val_split[torch.tensor([0])].to(device_of(model)), torch.arange(classes))
        for size in sizes:
            try:
                model(torch.zeros(1, shape[0], *size, device=device_of(model)))
            except (AssertionError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"{config.model.label} cannot take the {size[0]}×{size[1]} px images of data.phases "
                    f"({first_line(error)}). Give that phase another size, or set 'data.phases=[]'."
                ) from error
    return model, adapted


def _start_from(config: TrainConfig, model: nn.Module, saved: SavedModel) -> str:
    if FRESH in (adapted := start_from(model, saved)) and config.fine_tunes:
        zero_classifier(model)
    return adapted


def _retrofitted(
    config: TrainConfig,
    model: nn.Module,
    shape: tuple[int, ...],
    saved: SavedModel | None,
    previous: PreviousRun | None,
) -> nn.Module:
    """`model` with the retrofit that was asked for, or else with one that its weights have had or need."""
    if asked := config.model.retrofit:
        if config.is_former:
            asked = asked.model_copy(update={"strides": False, "gradual": asked.gradual is not False})
        return asked.apply(model, shape)
    if asked is False or config.is_former or not isinstance(model, TimmClassifier):
        return model
    if saved is None and previous and previous.checkpoint:
        saved = read_saved_model(previous.checkpoint)
    described = saved.header.get("model", {}) if saved else {}
    if edits := described.get("retrofit"):
        apply_edits(model.network, edits[len(edits_of(model.network)) :])
        return model
    size = described.get("input_size") if saved else cast(Any, model.network).pretrained_cfg["input_size"][1:]
    if not config.fine_tunes or config.variant or not size or min(size) <= min(shape[1:]):
        return model
    fitted = RetrofitConfig().apply(model, shape)
    keeps_stem = not any(isinstance(layer, OverlappingPatches) for layer in fitted.modules())
    return fitted if unstrided(fitted) and keeps_stem else model


def _build_from_spec(
    config: TrainConfig, shape: Sequence[int], classes: int, checkpoint: Path | None
) -> RaNet:
    """After a registered stem, a run keeps the first stride that it was begun with."""
    spec = config.network_spec(shape, classes)
    is_open = checkpoint is not None and spec.stem not in STEMS.built_in and spec.first_stride is None
    if is_open and (begun := read_saved_model(str(checkpoint), infer=False).header["model"].get("spec")):
        spec = spec.replace(first_stride=saved_spec(begun).first_stride)
    return with_spec(config.model).build(spec)


def build_method(config: TrainConfig, model: nn.Module) -> Method:
    if not names_subclass("method", config.method, Method):
        named = config.method["_target_"]
        raise InputError(f"method._target_={named} is not a subclass of lightning_modules.Method.")
    validation = dict(config.validation)
    ratio = validation.pop("step_ratio", None)
    step = None if ratio is None else check_number("validation.step_ratio", ratio, 1e-6) * config.eps
    optimizer = _build_optimizer(config.optimizer)
    method: Method = instantiate(
        "method",
        config.method,
        model,
        eps=config.eps,
        norm=config.norm,
        seed=config.seed,
        optimizer=optimizer,
        schedule=_build_schedule(config.schedule, optimizer),
        validation_attack=call(
            PGD, "validation", validation, config.eps, norm=config.norm, step_size=step, early_stop=True
        ),
    )
    return method


def _build_optimizer(section: Values) -> OptimizerChoice:
    """Ours by its settings, and any other by its `_target_`."""
    if "_target_" not in section:
        return call(Optimizer, "optimizer", section)
    awaits_parameters = names_subclass("optimizer", section, torch.optim.Optimizer)
    return instantiate("optimizer", section | {"_partial_": True} if awaits_parameters else section)


def _build_schedule(section: Values | None, optimizer: OptimizerChoice) -> ScheduleChoice | None:
    """Without a section, the rate is constant."""
    if not section:
        return StepSchedule(milestones=()) if isinstance(optimizer, Optimizer) else None
    if not (section.get("_partial_") or names_subclass("schedule", section, LRScheduler)):
        return instantiate("schedule", section)
    options = section | {"_partial_": True}
    stepping = {key: options.pop(key) for key in _STEPPING_KEYS if key in options}
    check_choice("schedule.interval", stepping.get("interval", "epoch"), ("epoch", "step"))
    make = instantiate("schedule", options)
    return (lambda optimizer: {"scheduler": make(optimizer), **stepping}) if stepping else make


def _build_callbacks(
    config: TrainConfig,
    method: Method,
    data: ImageData,
    placement: Placement,
    previous: PreviousRun | None,
    further: Sequence[Callback],
) -> RunCallbacks:
    run = config.folder
    speed = call(Speed, "speed", config.speed)
    speed.check(method, placement.device, config.trainer.accumulate_grad_batches)
    relax = Relax(config.model.retrofit.relax_over) if config.model.retrofit else None
    is_averaged = config.averaging.get("decay") is not None
    averaging = call(WeightAveraging, "averaging", config.averaging) if is_averaged else None
    is_guarded = method.is_single_step and config.collapse.get("drop") is not None
    guard = _build_guard(config) if is_guarded else None
    folder_check, cost, progress = StaysPut(run), TrainingCost(), TrainingProgress(console)
    history = History(run.metrics, [progress.show_epoch])
    header = {"classes": data.classes, "image_shape": list(data.test_split.image_shape)} | data.details
    checkpoints = BestAndLast(run.checkpoints, header | preprocessing_of(config.data.options))
    accumulated = first_accumulation(previous.record) if previous else None
    resumable = call(Resumable, "saving", config.saving, checkpoints, accumulated)

    own = {key: instantiate(key, section) for key, section in config.callbacks.items()}
    if odd := next((key for key, built in own.items() if not isinstance(built, Callback)), None):
        named = config.callbacks[odd]["_target_"]
        raise InputError(f"{odd}._target_={named} is not a subclass of lightning.Callback.")

    training = [folder_check, speed, relax, cost, averaging, guard, progress, *own.values()]
    saving = [history, *further, checkpoints, resumable]
    in_order = [callback for callback in (*training, *saving) if callback is not None]
    return RunCallbacks(history, checkpoints, resumable, folder_check, cost, guard, in_order)


def _build_guard(config: TrainConfig) -> CollapseGuard:
    """A paper's recipe, or work that an earlier release began, is trained as it was meant to be."""
    options = dict(config.collapse)
    if options.get("recover") is None:
        options["recover"] = not (config.is_former or published_figures(config.values))
    return call(CollapseGuard, "collapse", options)


def _build_loggers(config: TrainConfig) -> list[Logger]:
    """Lightning's loggers, which write into the run's folder unless they name another."""
    loggers = []
    for key, section in config.logger.targets.items():
        if not names_subclass(key, section, Logger):
            raise InputError(f"{key}._target_={section['_target_']} is no Lightning logger.")
        where = (
            {"save_dir": str(config.folder.path)} if "save_dir" in keywords_of(locate(key, section)) else {}
        )
        try:
            loggers.append(instantiate(key, where | section))
        except ModuleNotFoundError as error:
            raise InputError(
                f"{section['_target_']} needs a package: {' '.join(str(error).split())}"
            ) from error
    return loggers


class _SyncNorms(LayerSync):
    """PyTorch's converter would drop the activation that timm fuses into some of its norm layers."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # In eval mode, the synchronised layers are ordinary ones.


def build_trainer(
    config: TrainerConfig,
    placement: Placement,
    callbacks: list[Callback],
    folder: Path,
    loggers: Sequence[Logger] = (),
) -> Trainer:
    """A launcher, which has no peers yet, gets the trainer of one device. It never fits that one."""
    monitors = [each for each in callbacks if isinstance(each, LearningRateMonitor | DeviceStatsMonitor)]
    if monitors and not loggers:
        name = type(monitors[0]).__name__
        raise InputError(f"{name} writes to a Lightning logger. Add one, as in logger=tensorboard.")
    # Named outright, or Lightning would infer a cluster from whatever Slurm variables it finds.
    where: Values = {"strategy": "auto", "plugins": [LightningEnvironment()], "devices": 1}
    if not placement.must_spawn:
        where |= {"devices": placement.devices, "num_nodes": placement.num_nodes}
    if not placement.must_spawn and placement.world_size > 1:
        where["strategy"] = DDPStrategy(
            cluster_environment=TorchElasticEnvironment(),
            timeout=COLLECTIVE_TIMEOUT,
            find_unused_parameters=config.strategy == "ddp_find_unused_parameters_true",
        )
        where["plugins"] = [_SyncNorms()] if config.sync_batchnorm else []
    where["plugins"].append(AtomicCheckpointIO())
    options = {"default_root_dir": folder, "log_every_n_steps": 1} | config.model_dump(
        exclude={"accelerator", "devices", "num_nodes", "strategy", "sync_batchnorm"}
    )
    if placement.accelerator == "cuda" and not options.get("deterministic"):
        options.setdefault("benchmark", True)  # Every training batch of a phase has one shape.
    ours = {"accelerator": placement.accelerator, "callbacks": callbacks, "logger": list(loggers) or False}
    try:
        return call(Trainer, "trainer", options, **ours | where | FIXED_TRAINER_OPTIONS)
    except InputError:
        raise
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {error}") from error


def _check_monitors(config: TrainConfig, method: Method, callbacks: Sequence[Callback]) -> None:
    """What is logged is known beforehand, unless the method or a callback is the user's own."""
    kinds = [type(part) for part in (method, *callbacks)]
    if RobustValidation not in kinds and all(kind.__module__.startswith("lightning") for kind in kinds):
        watched = [each.monitor for each in callbacks if isinstance(each, EarlyStopping | ModelCheckpoint)]
        for monitor in filter(None, [*watched, (config.schedule or {}).get("monitor")]):
            check_choice("monitor", monitor, (*LOGGED, "epoch", "step"))


def _check_scoring(config: TrainConfig, data: ImageData) -> None:
    """Refuse now what a suite would refuse only after training."""
    images = data.splits[config.eval.split]
    for score in config.eval.scores:
        suite, threat = score.build(), Threat(parse_eps(score.eps, score.norm), score.norm)
        suite.prepare(images.labels, torch.Size(images.image_shape))
        suite.attacks(Conditions(threat, len(data.classes), config.eval.batch_size, config.seed))


def _record(config: TrainConfig, placement: Placement, run_data: RunData, model: nn.Module) -> Values:
    """The config as the folder keeps it, with checksums of what was `found` at its paths."""
    record, data = config.recorded(), run_data.module
    record["trainer"] |= {
        "devices": placement.local_size,
        "num_nodes": placement.num_nodes,
        "precision": config.trainer.precision,
        "max_epochs": config.trainer.max_epochs,
    }
    network = describe_as_built(model)
    network.pop("retrofit", None)  # The config decides these two.
    network.get("spec", {}).pop("first_stride", None)
    is_in_config = record["model"]["kind"] == "preset" and not config.variant
    found = record["found"] = {
        "data": data.fingerprints(),
        "network": None if is_in_config else network | config.model.source(),
        "initial_weights": None if config.init_from is None else weights_hash(model),
    }
    if run_data.files:  # With these, `ra eval` knows its images without decoding them all.
        scored = {name: data.splits[name] for name in ("val", "test")}
        found["sampled"] = {name: split.checksum(split.sampled()) for name, split in scored.items()}
    if data.cache:
        found["cached"] = True
    if not config.is_former:
        found["defaults"] = DEFAULTS_VERSION
        if code := _user_code(config):
            found["code"] = code
    return record


def _user_code(config: TrainConfig) -> dict[str, str]:
    """The checksums of all that the config names, but for loggers, which decide nothing."""

    def targets(value: object) -> list[str]:
        if isinstance(value, list):
            return [target for item in value for target in targets(item)]
        if not isinstance(value, dict):
            return []
        return [*([str(value["_target_"])] if "_target_" in value else []), *targets(list(value.values()))]

    script = Path(config.model.label).expanduser() if isinstance(config.model, PythonModel) else None
    return checksums(
        [*module_names(config.imports or ()), *targets(config.values | {"logger": None})], script
    )
