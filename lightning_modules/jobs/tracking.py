"""What a job sends to wandb, in one run of its own, and to Lightning's loggers."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.loggers import Logger, WandbLogger
from torch import nn

from lightning_modules.callbacks.history import Row
from lightning_modules.data import Split
from lightning_modules.jobs.config import LoggerConfig
from lightning_modules.jobs.overrides import digest
from lightning_modules.jobs.sections import Values
from ra_blocks.attacks import PGD
from ra_blocks.attacks.norms import DEFAULT_NORM
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.guard import device_of
from ra_blocks.core.seeds import seeded_generator, stratified_sample
from ra_blocks.core.text import write_text
from ra_blocks.evaluation.result import Result

if TYPE_CHECKING:
    from wandb.sdk.wandb_run import Run

EXAMPLES = 8
_LONGEST_WANDB_NAME = 128
_PROTOCOL = ("suite", "eps", "norm", "samples")
_SUMMARY = (*_PROTOCOL, "clean_accuracy", "robust_accuracy", "worst_class_accuracy", "warnings", "is_suspect")


@dataclass(frozen=True)
class Tracker:
    """Sends to a wandb run if there is one. Lightning's loggers get their epochs from the trainer."""

    run: "Run | None"
    loggers: Sequence[Logger]

    def close(self, *, failed: bool) -> None:
        for logger in self.loggers:
            logger.finalize("failed" if failed else "success")
        # Lightning leaves its wandb run open, and the sweep's next job would log into it.
        runs = [logger.experiment for logger in self.loggers if isinstance(logger, WandbLogger)]
        for run in filter(None, [self.run, *runs]):
            run.finish(exit_code=int(failed))

    def log_epoch(self, row: Row) -> None:
        if self.run is not None:
            self.run.log(dict(row))

    def log_result(self, result: Result, model: nn.Module, split: Split, classes: Sequence[str]) -> None:
        prefix = result.context["split"]
        for logger in self.loggers:
            scores = {
                f"{prefix}/{name}": getattr(result, name) for name in ("clean_accuracy", "robust_accuracy")
            }
            logger.log_metrics(scores, step=int(result.context["training"]["best_row"]["step"]))
        if self.run is None:
            return
        import wandb

        rows, device = stratified_sample(split.labels, EXAMPLES, 0), device_of(model)
        images, labels = split[rows].to(device), split.labels[rows].to(device)
        attack = PGD(result.eps or 0, norm=result.norm or DEFAULT_NORM)
        attacked = attack(model, images, labels, generator=seeded_generator(0))
        examples, names = {}, dict(enumerate(classes))  # A network can have more outputs than that.
        for name, batch in (("clean", images), ("attacked", attacked)):
            answers = zip(
                (batch * 255).round().to("cpu", torch.uint8),
                labels,
                logits_of(model, batch).argmax(1),
                strict=True,
            )
            examples[f"examples/{name}"] = [
                wandb.Image(
                    pixels, caption=f"{classes[label]}, taken for {names.get(int(answer), int(answer))}"
                )
                for pixels, label, answer in answers
            ]
        self.run.log(examples)
        self.run.summary.update({f"{prefix}/{name}": getattr(result, name) for name in _SUMMARY})


def wandb_name(name: str) -> str:
    """`name`, or where wandb would refuse its length, its start with a checksum of the whole."""
    if len(name.encode()) <= _LONGEST_WANDB_NAME:
        return name
    checksum = digest(name)
    start = name.encode()[: _LONGEST_WANDB_NAME - len(checksum) - 1].decode(errors="ignore")
    return f"{start}-{checksum}"


def _start_wandb(options: LoggerConfig, record: Values, folder: RunFolder, sweep: Path | None) -> "Run":
    """A resumed job keeps its id, unless wandb refuses that, as it does once the run has been deleted."""
    import wandb

    id_file, settings = folder.wandb / "id.txt", wandb.Settings(silent=True, console="off")
    offline = options.offline or wandb.setup(settings).settings.mode != "online"
    group = options.group or (sweep.name if sweep else None)

    def start(run_id: str) -> "Run":
        folder.wandb.mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            id=run_id,
            resume=None if offline else "allow",
            mode="offline" if options.offline else None,
            name=wandb_name(folder.path.name),
            group=group and wandb_name(str(group)),
            dir=folder.path,
            config=record,
            reinit="create_new",
            settings=settings,
            project=options.project,
            entity=options.entity,
            tags=options.tags,
        )
        write_text(id_file, run_id)
        run.define_metric("*", step_metric="epoch")
        return run

    try:
        if id_file.is_file():
            with suppress(wandb.errors.CommError):
                return start(id_file.read_text())
        return start(secrets.token_hex(6))
    except wandb.Error as error:
        raise InputError(
            f"wandb could not start ({error}). Run `wandb login`, or add logger.offline=true."
        ) from None


@contextmanager
def tracking(
    options: LoggerConfig,
    record: Values,
    folder: RunFolder,
    sweep: Path | None,
    loggers: Sequence[Logger] = (),
    is_first: bool = True,
) -> Iterator[Tracker]:
    """Only the first process sends anything. The job shows as failed if the block raises."""
    run = _start_wandb(options, record, folder, sweep) if is_first and options.name == "wandb" else None
    tracker, failed = Tracker(run, loggers if is_first else ()), True
    try:
        for logger in tracker.loggers:
            logger.log_hyperparams({"config": record})
        yield tracker
        failed = False
    finally:
        tracker.close(failed=failed)
