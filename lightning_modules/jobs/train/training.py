"""The parts of a training job, and what each of its processes does with them."""

import dataclasses
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from lightning import Callback
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_modules.callbacks import (
    BestAndLast,
    CollapseGuard,
    Relax,
    RobustValidation,
    Speed,
    TrainingCost,
    WeightAveraging,
)
from lightning_modules.callbacks.history import History, StopIfBehind, TrainingProgress
from lightning_modules.callbacks.resumable import Resumable, StaysPut
from lightning_modules.data.splits import NamedSplit
from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.model import RANDOM_WEIGHTS
from lightning_modules.jobs.config.targets import call
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.summary import show_splits
from lightning_modules.jobs.train.continuity import find_earlier
from lightning_modules.jobs.train.reading import RunData, read_data
from lightning_modules.jobs.train.scoring import Scoring
from lightning_modules.jobs.train.starting import initial_weights, random_start_warnings, starting_network
from lightning_modules.jobs.train.tracking import tracking
from lightning_modules.methods.method import LOGGED
from lightning_modules.methods.single_step import SingleStep
from lightning_modules.runtime.console import console, format_duration, say, warn
from lightning_modules.runtime.processes import connect, from_first
from ra_blocks import RaNet, cost, load_model
from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import check_choice, some_of
from ra_blocks.core.errors import InputError, memory_errors
from ra_blocks.core.folders import RunFolder
from ra_blocks.design.retrofit import changes_in
from ra_blocks.evaluation.provenance import hardware, weights_hash
from ra_blocks.evaluation.schema import Context, ModelRecord
from ra_blocks.models.descriptions import claim, describe, is_plain_spec, structure
from ra_blocks.records.export import preprocessing_of


@dataclass(frozen=True)
class Job:
    """What to train, and where.

    Attributes:
        command: What the user typed, for the record.
        sweep: The folder of the sweep or search that the job belongs to.
        gpus: The devices that a sweep has set aside for it.
        floors: For a search's trial, the validation accuracy that it must have reached by each epoch.
        warnings: To show before it starts.
        suite_options: For the suite that scores it.
        files: The list of image files that its search began with.
    """

    config: TrainConfig
    folder: RunFolder
    command: str = ""
    sweep: Path | None = None
    gpus: list[int] | None = None
    floors: Mapping[int, float] | None = None
    warnings: Sequence[str] = ()
    suite_options: Mapping[str, object] | None = None
    files: Path | None = None


def _without(files: Collection[str], shown: int = 3) -> str:
    names = sorted(f"{Path(file).parent.name}/{Path(file).name}" for file in files)
    return f"The run leaves out {len(files)} missing or unreadable image file(s): {some_of(names, shown)}."


class Training:
    """The parts of a job. Building them refuses all that can be refused, and writes nothing.

    Args:
        data: In place of reading the config's.
        is_real: Whether that is the config's own data, and no stand-in for a dry run.
        is_prepared: Whether a launcher has made the folder ready, and recorded what changed.
    """

    def __init__(
        self, job: Job, data: RunData | None = None, *, is_real: bool = True, is_prepared: bool = False
    ) -> None:
        self.job, self.placement = job, job.config.trainer.place()
        if job.gpus is not None:
            self.placement = dataclasses.replace(self.placement, devices=job.gpus)
        connect(self.placement)
        self.earlier = earlier = from_first(self.placement, lambda: find_earlier(job.config, job.folder))
        begun_with = earlier.record.get("trainer", {}).get("precision") if earlier else None
        precision = from_first(
            self.placement, lambda: job.config.trainer.precision_on(self.placement, begun_with)
        )
        self.config = config = dataclasses.replace(
            job.config, trainer=dataclasses.replace(job.config.trainer, precision=precision)
        )

        self.run_data = data or read_data(
            config, earlier.folder.files if earlier else job.files, self.placement
        )
        self.data = self.run_data.data
        self.data.check_batches(self.placement.world_size * config.trainer.accumulate_grad_batches)
        config.trainer.check_limits(self.data)

        torch.manual_seed(config.seed)
        self.resumption = earlier and earlier.resumption
        own_last = job.folder.last if job.folder.last.is_file() else None
        self.model = starting_network(
            config, self.resumption.checkpoint if self.resumption else own_last, self.data
        )
        self.method = config.build_method(self.model.train())
        self.method.check_training_data(self.data)
        callbacks, loggers = self._build_callbacks(), config.logger.build(job.folder.path)
        self.trainer = config.trainer.build(self.placement, callbacks, job.folder.lightning, loggers)
        self._check_monitors()
        self.record = self._record()
        self.news = [] if earlier is None or is_prepared else earlier.events(self.record)
        if earlier is not None:
            self.record["found"] |= earlier.handed_on(
                self.news, self.record, with_data=self.run_data.lacks_files
            )
            if earlier.is_extended and is_real:
                earlier.check_extension(self.record)
        self.scoring = Scoring(
            config.eval,
            NamedSplit.of(self.data.splits[config.eval.split], self.data.classes),
            cast(str, self._checksums[config.eval.split]),
            config.seed,
            job.folder,
            self.placement.world_size > 1,
            job.suite_options or {},
        )
        self.scoring.check(len(self.data.classes))

    def _build_callbacks(self) -> list[Callback]:
        """In the order that they must run."""
        config, folder, floors = self.config, self.job.folder, self.job.floors
        speed = call(Speed, "speed", config.speed)
        speed.check(self.method, self.placement.device, config.trainer.accumulate_grad_batches)
        is_averaged = config.averaging.get("decay") is not None
        is_guarded = isinstance(self.method, SingleStep) and config.collapse.get("drop") is not None
        averaging = call(WeightAveraging, "averaging", config.averaging) if is_averaged else None
        self.guard = call(CollapseGuard, "collapse", config.collapse) if is_guarded else None
        progress = TrainingProgress(console)
        self.history = History(folder.metrics, [progress.show_epoch])
        self.pruning = StopIfBehind(self.history, floors) if floors else None
        header = {"classes": self.data.classes, "image_shape": list(self.data.test_split.image_shape)}
        header |= preprocessing_of(config.values["data"])
        self.checkpoints = BestAndLast(folder.checkpoints, header)
        accumulated = self.earlier and self.earlier.accumulation()
        self.resumable = call(Resumable, "saving", config.saving, self.checkpoints, accumulated)
        self.staying = StaysPut(folder)
        relax = Relax(config.model.retrofit.relax_over) if config.model.retrofit else None
        self.cost, own = TrainingCost(), config.build_callbacks()
        early = [self.staying, speed, relax, self.cost, averaging, self.guard, progress, *own]
        late = [self.history, self.pruning, self.checkpoints, self.resumable]
        return [callback for callback in (*early, *late) if callback is not None]

    def _check_monitors(self) -> None:
        """What is logged is known beforehand, unless the method or a callback is the user's own."""
        callbacks, schedule = self.trainer.callbacks, self.config.schedule  # type: ignore[attr-defined]
        parts = (self.method, *callbacks)
        if all(type(p).__module__.startswith("lightning") and type(p) is not RobustValidation for p in parts):
            watched = [c.monitor for c in callbacks if isinstance(c, EarlyStopping | ModelCheckpoint)]
            for monitor in filter(None, [*watched, schedule and schedule.options.get("monitor")]):
                check_choice("monitor", monitor, (*LOGGED, "epoch", "step"))

    def _record(self) -> Values:
        """The config as the folder keeps it, with checksums of what was found at its paths."""
        config, record = self.config, self.config.recorded()
        record["trainer"] |= {"devices": self.placement.local_size, "num_nodes": self.placement.num_nodes}
        record["trainer"]["precision"] = config.trainer.precision
        self._checksums = self.data.fingerprints()
        is_in_config = record["model"]["kind"] == "preset" and not config.variant
        network = claim(self.model)
        network.pop("retrofit", None)  # The config decides these two, and older runs lack them.
        network.get("spec", {}).pop("first_stride", None)
        record["found"] = {
            "data": self._checksums,
            "network": None if is_in_config else network | config.model.source(),
            "initial_weights": None if config.init_from is None else weights_hash(self.model),
        }
        if self.run_data.files:  # With these, `ra eval` knows its images without decoding them all.
            scored = {name: self.data.splits[name] for name in ("val", "test")}
            record["found"]["sampled"] = {name: s.checksum(s.sampled()) for name, s in scored.items()}
        if self.data.cache:
            record["found"]["cached"] = True
        return record

    def prepare_folder(self) -> None:
        self.run_data.save_files(self.job.folder.files)
        if self.resumption:
            self.resumption.put_into(self.job.folder)

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def start_warnings(self) -> list[str]:
        """A run that has begun cannot follow their advice, so it has none."""
        return [] if self.job.folder.last.is_file() or self.resumption else random_start_warnings(self.config)

    def announce(self) -> None:
        data, method, folder = self.data, self.method, self.job.folder
        for warning in (
            *self.job.warnings,
            *self.placement.warnings,
            *(event["note"] for event in self.news),
            *self.start_warnings,
        ):
            warn(warning)
        if data.skipped:
            warn(_without(data.skipped))
        show_splits(data.splits, len(data.classes), data.notes)
        if len(data.val_split) < 20:
            say("  So few validation images cannot tell which epoch is best. Raise data.val_size.")
        if pool := data.generated:
            say(f"  {data.generated_share:.0%} of each batch comes from {len(pool):,} generated images")
        weights = initial_weights(self.config)
        say(f"Model: {self.config.model.label}, {self.parameters:,} parameters, starting from {weights}")
        if report := getattr(self.model, "retrofit_report", None):
            say(changes_in(report) if weights == RANDOM_WEIGHTS else str(report))
        say(
            f"Method: {type(method).__name__}, {method.norm} eps {format_eps(method.eps)}, "
            f"batch {data.batch_size} on {self.placement.world_size} × {self.placement.accelerator}"
            + (f" in {precision}" if "16" in (precision := str(self.config.trainer.precision)) else "")
        )
        if self.config.logger.name == "wandb":
            say(f"wandb: {folder.wandb}")
        if self.resumption:
            say(f"Going on from {self.resumption.checkpoint}")

    def _memory_errors(self) -> AbstractContextManager[None]:
        if (overrides := self.config.trainer.smaller_steps(self.data, self.placement)) is None:
            remedy = "Even the smallest step does not fit. Use a device with more memory, or a smaller model."
            return memory_errors(remedy, can_divide=False)
        if self.config.speed.get("compile") == "cuda_graphs":
            overrides += " speed.compile=true"
        kept = shlex.join([f"output_dir={self.job.sweep or self.job.folder.path}"])
        return memory_errors(f"Add {overrides} {kept} to go on with each batch divided into smaller parts.")

    def run(self) -> None:
        """What each process does: fit, score the best checkpoint, and let the first write the result."""
        folder, is_first = self.job.folder, not self.placement.rank
        with tracking(self.config.logger, self.record, folder, self.job.sweep, enabled=is_first) as tracker:
            self.history.listeners.append(tracker.log_epoch)
            tracker.also_to(self.trainer.loggers, self.record)
            try:
                with self._memory_errors():
                    self.trainer.fit(
                        self.method, self.data, ckpt_path=folder.last if folder.last.is_file() else None
                    )
            except MisconfigurationException as error:
                raise InputError(f"Lightning refused to go on: {error}") from error

            from_first(self.placement, self.staying.check)  # And the others wait for its last checkpoint.
            load_model(folder.path, into=self.model).to(self.placement.device)
            result, further = self.scoring.results(self.model)
            if is_first:
                self.staying.check()
                context = self._context()
                for name, other in further.items():
                    shared = cast(
                        Context, {key: value for key, value in context.items() if key != "training"}
                    )
                    shared["subject"] = self.config.model.label
                    dataclasses.replace(other, context=shared).save(folder.evaluation(name))
                collapse = [self.guard.message] if self.guard and self.guard.message else []
                warnings = [*collapse, *self.data.warnings, *result.warnings]
                result = dataclasses.replace(result, context=context, warnings=warnings)
                result.save(folder.result)
                shutil.rmtree(folder.progress, ignore_errors=True)
                if not self.skipped:
                    folder.files.unlink(missing_ok=True)
                tracker.log_result(
                    result, self.model, self.data.splits[self.config.eval.split], self.data.classes
                )
                say(
                    f"Trained in {format_duration(self.history.rows[-1]['seconds'])}. "
                    f"Epoch {self.checkpoints.best_epoch + 1} was best by {self.method.monitor}."
                )
            from_first(self.placement, lambda: None)

    @property
    def skipped(self) -> set[str]:
        return self.resumable.skipped | self.data.skipped

    def _context(self) -> Context:
        config, model, rows, best = self.config, self.model, self.history.rows, self.checkpoints.best_epoch
        network = {"name": config.model.label, "params": self.parameters}
        described = describe(model)
        if isinstance(model, RaNet):
            network["structure"] = structure(model)
        if isinstance(model, RaNet) and is_plain_spec(described):
            network |= dataclasses.asdict(cost(model.spec))
        else:
            with suppress(InputError):  # A TorchScript module hides its layers.
                network |= dataclasses.asdict(cost(model, input_size=self.data.test_split.image_shape))
        parts = self.placement.world_size * config.trainer.accumulate_grad_batches
        events = [f"After step {e['step']}: {e['note']}" for e in self.record["found"].get("events", ())]
        events += [_without(self.skipped, len(self.skipped))] if self.skipped else []
        return {
            "command": self.job.command,
            "split": config.eval.split,
            "data": config.data.record(self.data.splits[config.eval.split], self.data.classes),
            "model": cast(ModelRecord, network | described | config.model.source()),
            "training": {
                "method": type(self.method).__name__,
                "eps": self.method.eps,
                "norm": self.method.norm,
                "seed": config.seed,
                "epochs": len(rows),
                "stopped_early": self.pruning is not None and self.pruning.is_behind(self.method.monitor),
                "monitor": self.method.monitor,
                "best_epoch": best,
                "best_row": next(row for row in rows if row["epoch"] == best),
                "seconds": rows[-1]["seconds"],
                "training_seconds": self.cost.seconds and round(self.cost.seconds, 2),
                "passes": self.cost.passes,
                "batch_size": self.data.batch_size,
                "per_device_batch_size": self.data.batch_size // parts,
                "processes": self.placement.world_size,
                "hardware": hardware(self.placement.device),
                "precision": str(config.trainer.precision),
                "events": events,
            },
        }
