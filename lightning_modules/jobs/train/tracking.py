"""One wandb run for each job."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_modules.callbacks.history import Row
from lightning_modules.data import Split
from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.train import LoggerConfig
from ra_blocks.attacks import PGD
from ra_blocks.attacks.guard import device_of
from ra_blocks.attacks.norms import DEFAULT_NORM
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.errors import InputError
from ra_blocks.evaluation.result import Result
from ra_blocks.io.text import write_text
from ra_blocks.records.folders import RunFolder
from ra_blocks.sampling import stratified_sample
from ra_blocks.seeds import seeded_generator

EXAMPLES = 8


class Tracker:
    """Sends to a wandb run, or nowhere."""

    def __init__(self, run: Any = None) -> None:
        self.run = run

    def log_epoch(self, row: Row) -> None:
        if self.run is not None:
            self.run.log(dict(row))

    def log_result(self, result: Result, model: nn.Module, split: Split, classes: Sequence[str]) -> None:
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
        headline = ("suite", "eps", "norm", "samples", "clean_accuracy", "robust_accuracy", "warnings")
        prefix = result.context["split"]
        self.run.summary.update({f"{prefix}/{name}": getattr(result, name) for name in headline})


@contextmanager
def tracking(
    options: LoggerConfig, record: Values, folder: RunFolder, sweep: Path | None, *, enabled: bool = True
) -> Iterator[Tracker]:
    """The run ends as failed if the block raises. Its id is kept in the folder, for a resumed job."""
    if options.name == "csv" or not enabled:
        yield Tracker()
        return
    import wandb

    id_file = folder.wandb / "id.txt"
    if not id_file.is_file():
        write_text(id_file, secrets.token_hex(6))
    settings = wandb.Settings(silent=True, console="off")
    offline = options.offline or wandb.setup(settings).settings.mode != "online"
    try:
        run = wandb.init(
            id=id_file.read_text(),
            resume=None if offline else "allow",
            mode="offline" if options.offline else None,
            name=folder.path.name,
            group=options.group or (sweep.name if sweep else None),
            dir=folder.path,
            config=record,
            reinit="create_new",
            settings=settings,
            project=options.project,
            entity=options.entity,
            tags=options.tags,
        )
    except wandb.Error as error:
        raise InputError(
            f"wandb could not start ({error}). Run `wandb login`, or add logger.offline=true."
        ) from None
    run.define_metric("*", step_metric="epoch")
    exit_code = 1
    try:
        yield Tracker(run)
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)
