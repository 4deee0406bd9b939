"""A run's folder: what a job goes on from, whether its config allows that, and the lock on it."""

import dataclasses
import itertools
import math
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from lightning_modules.callbacks import BestAndLast
from lightning_modules.callbacks.history import History
from lightning_modules.callbacks.resumable import FolderGoneError
from lightning_modules.jobs.config import TrainConfig
from lightning_modules.jobs.defaults import LENGTHS
from lightning_modules.jobs.overrides import Command, as_typed, key_of, without
from lightning_modules.jobs.sections import Values
from lightning_modules.runtime.locks import exclusive
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import FileError, ForbiddenFileError, InputError, ResumableError, file_errors
from ra_blocks.core.files import PARTIAL_SUFFIX, atomic_write
from ra_blocks.core.folders import FORMAT_VERSION, RunFolder, SearchFolder, SweepFolder
from ra_blocks.core.tensor_files import read_tensors, write_tensors
from ra_blocks.core.text import write_json, write_text
from ra_blocks.records.configs import (
    Changes,
    Role,
    compare_configs,
    flatten,
    is_under,
    keys_with,
    list_changes,
)
from ra_blocks.records.reading import read_config

_ALWAYS_FREE = Role.NEUTRAL | Role.LOCATION | Role.LISTING
# Test images choose nothing, so they may change until they are scored.
_FREE_UNTIL_FINISHED = _ALWAYS_FREE | Role.SCORING | Role.ADJUSTABLE
_HORIZONS = ("total_steps", "total_iters", "T_max", "epochs", "t_initial")
"""The arguments that tell a scheduler of torch's or timm's where it ends."""
_SPEC = "found.network.spec."
_CODE = "found.code"


@dataclass(frozen=True)
class PreviousRun:
    """The work that a job goes on from: its own, or that of the run that it extends.

    Attributes:
        record: Its config, as its folder has it.
        checkpoint: The latest one that is sound. A job's own finished run has none to go on from.
        step: That of `checkpoint`.
        lost: The other checkpoint, if it is damaged or missing.
    """

    folder: RunFolder
    record: Values
    is_extended: bool = False
    checkpoint: Path | None = None
    step: int = 0
    lost: Path | None = None

    def adjustments(self, record: Values) -> Changes:
        """The changes that are allowed, and yet bear on the result."""
        adjustable = [*keys_with(Role.ADJUSTABLE), *LENGTHS]
        changes = {k: v for k, v in compare_configs(self.record, record).items() if is_under(k, adjustable)}
        if "auto" in changes.get("trainer.accelerator", ()):  # It may well stand for the other.
            del changes["trainer.accelerator"]
        return changes

    def events(self, record: Values) -> list[Values]:
        """What is new as `record` goes on from this work."""
        if self.checkpoint is None:
            return []
        events: list[Values] = []
        if self.lost is not None:
            state = "is damaged" if self.lost.exists() else "is missing"
            outcome = (
                f"the run goes on from {self.checkpoint.name}"
                if self.lost == self.folder.last
                else f"the best epoch is chosen among those from {self.checkpoint.name} on"
            )
            events.append({"step": self.step, "note": f"{self.lost.name} {state}, so {outcome}."})
        if changes := self.adjustments(record):
            action = f"It extends {self.folder.path.absolute().name}" if self.is_extended else "It goes on"
            note = f"{action} with {list_changes(changes)}."
            events.append({"step": self.step, "note": note, "changes": {k: [*v] for k, v in changes.items()}})
        return events

    def continued_by(self, record: Values, *, lacks_files: bool) -> Values:
        """`record` with this work's history. Data that only `lacks_files` keeps its checksums."""
        found = self.record.get("found", {})
        kept = {
            "extended_at": self.step if self.is_extended else found.get("extended_at"),
            "data": lacks_files and found["data"] | {"generated": record["found"]["data"]["generated"]},
            "events": [*found.get("events", ()), *self.events(record)],
        }
        return record | {"found": record["found"] | {key: value for key, value in kept.items() if value}}

    @file_errors()
    def put_checkpoints_into(self, folder: RunFolder) -> None:
        """Leave `folder` with two sound checkpoints. A damaged one is kept under another name."""
        if self.checkpoint is None:
            return
        if self.lost and self.lost.exists() and self.folder == folder:
            self.lost.replace(self.lost.with_name(f"{self.lost.name}.damaged"))
        if self.lost == self.folder.best:
            content = _without_a_best(read_tensors(self.checkpoint))
            for path in (folder.last, folder.best):
                write_tensors(path, content)
            return
        for source, path in ((self.checkpoint, folder.last), (self.folder.best, folder.best)):
            if source != path and source.exists():
                with source.open("rb") as original, atomic_write(path) as copied:
                    shutil.copyfileobj(original, copied, 2**22)


def _without_a_best(checkpoint: Values) -> Values:
    """The weights of `checkpoint` stand in as the best, unless they were that."""
    state, history = (checkpoint["callbacks"][kind.__name__] for kind in (BestAndLast, History))
    last = history["rows"][-1]
    if (last["epoch"], last["step"]) != (state["best_epoch"], checkpoint["global_step"]):
        state |= {"best_score": -math.inf, "best_clean": -math.inf, "best_epoch": last["epoch"]}
    return checkpoint


def find_previous(config: TrainConfig) -> PreviousRun | None:
    """Finding it writes nothing."""
    if (run := config.folder).has_work and run.config.is_file():
        previous = PreviousRun(run, read_config(run.config))
        return previous if run.result.exists() else _with_checkpoint(previous)
    if config.extend_from is None:
        return None
    source = RunFolder(Path(config.extend_from).expanduser())
    if not (source.config.is_file() and source.result.is_file()):
        state = "an unfinished run. Finish it first" if source.config.is_file() else "no run folder"
        raise InputError(f"extend_from={source.path} is {state}.")
    previous = _with_checkpoint(PreviousRun(source, read_config(source.config), is_extended=True))
    if previous.checkpoint is None:
        raise InputError(f"extend_from={source.path} has no checkpoint to go on from.")
    return previous


def _with_checkpoint(previous: PreviousRun) -> PreviousRun:
    both = (previous.folder.last, previous.folder.best)
    steps, errors, has_epochs = {}, [], True
    for path in filter(Path.is_file, both):
        try:
            content = read_tensors(path)
        except FileError:
            raise
        except InputError as error:
            errors.append(str(error).partition(". ")[0])
        else:
            steps[path] = content.get("global_step", 0)
            has_epochs &= bool(content.get("callbacks", {}).get(History.__name__, {}).get("rows"))
    if errors and not steps:
        raise ResumableError(
            f"{'. '.join(errors)}. Restore a checkpoint from a copy, or remove them to start again."
        )
    if not steps:
        return previous
    checkpoint, step = next(iter(steps.items()))
    # There is no best before the first epoch has ended.
    lost = next((path for path in both if has_epochs and path not in steps), None)
    return dataclasses.replace(previous, checkpoint=checkpoint, step=step, lost=lost)


@contextmanager
def claim(config: TrainConfig, record: Values) -> Iterator[None]:
    """Lock the run's folder, write `record` into it, and leave a mark there if the run fails."""
    run = config.folder
    with exclusive(run.path):
        check_folder(config, record)  # Another job may have written while we waited.
        if not run.result.exists():
            for place in (run.path, run.checkpoints):
                for leftover in place.glob(f".*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            content = {"format_version": FORMAT_VERSION, **record}
            write_text(run.config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
        run.failure.unlink(missing_ok=True)
        try:
            yield
        except Exception as error:
            mark_failed(run, error)
            raise


def mark_failed(run: RunFolder, error: Exception) -> None:
    if isinstance(error, FolderGoneError):
        return
    failure = {"format_version": FORMAT_VERSION, "error": type(error).__name__, "message": str(error)}
    with suppress(OSError):  # The disk may be what failed.
        write_json(run.failure, failure)


@file_errors()
def check_writable(path: Path) -> None:
    """Refuse an `output_dir` that could not be made, without making it."""
    if re.match(r"\w{2,}:/", path.as_posix()):
        raise InputError("output_dir must be a folder on this machine, since a run locks it, and not a URL.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"output_dir={path} {'is' if nearest == path else 'lies in'} a file. Name a folder.")
    if not os.access(nearest, os.W_OK):
        raise ForbiddenFileError(f"You may not write to {nearest}. Choose another output_dir.")


def check_folder(config: TrainConfig, record: Values, previous: PreviousRun | None = None) -> None:
    """Refuse to write over anything but this same run, or an attempt that saved nothing."""
    run = config.folder
    check_writable(run.path)
    if previous and previous.is_extended:
        _check_extension(previous, record)
    if not run.config.is_file():
        others = (run.metrics, SweepFolder(run.path).jobs, SearchFolder(run.path).log)
        if run.has_work or any(file.exists() for file in others):
            raise InputError(
                f"{run.path} holds the files of another run or sweep. Choose another output_dir."
            )
        return
    free = _ALWAYS_FREE if run.result.exists() else _FREE_UNTIL_FINISHED
    if config.sweep:  # Its finished jobs stay as they are when the others go on with other devices.
        free |= Role.ADJUSTABLE
    before = read_config(run.config)
    changes = (
        _changes(before, record, [key for key in keys_with(free) if key != _CODE]) if run.has_work else {}
    )
    edited = [key.removeprefix(f"{_CODE}.") for key in changes if is_under(key, [_CODE])]
    changes = {key: change for key, change in changes.items() if not is_under(key, [_CODE])}
    if not changes:
        if edited and run.result.exists():  # Until then, a run must be able to go on after a bug is fixed.
            raise InputError(
                f"{run.path} was trained before your code changed: {some_of(edited)}. "
                "Choose another output_dir to train with it as it is now."
            )
        return
    refusal = f"{run.path} holds a run with another config: {list_changes(changes)}."
    if run.result.exists() and (longer := _longer_command(config, before, record, changes)):
        raise InputError(f"{refusal} To train it for longer: {longer}")
    restoring = _restoring_command(config.command, run.path, before, changes)
    raise InputError(
        f"{refusal} Choose another output_dir, or restore those keys"
        + (f". To finish the run as it was begun: {restoring}" if restoring else ".")
    )


def _longer_command(config: TrainConfig, before: Values, record: Values, changes: Changes) -> Command | None:
    """The command that extends the finished run, if that is what `changes` ask for and it can be done."""
    run = config.folder
    if not any(key in LENGTHS for key in changes):
        return None
    try:
        _check_extension(previous := _with_checkpoint(PreviousRun(run, before, is_extended=True)), record)
    except InputError:
        return None
    # Outside a sweep, or its report would take the longer run for one of its jobs.
    outer = (config.sweep or run.path).resolve()
    inner = run.path.name if config.sweep else ""
    folders = (outer.with_name(f"{outer.name}-longer{number or ''}") / inner for number in itertools.count())
    folder = next(folder for folder in folders if not folder.exists())
    kept = without(config.command.overrides, "output_dir", "extend_from")
    overrides = [*kept, f"extend_from={run.path}", f"output_dir={folder}"]
    return dataclasses.replace(config.command, overrides=overrides) if previous.checkpoint else None


def _check_extension(previous: PreviousRun, record: Values) -> None:
    source = f"extend_from={previous.folder.path}"
    if horizon := next((key for key in _HORIZONS if key in (previous.record.get("schedule") or ())), None):
        raise InputError(
            f"{source} had a scheduler that ends at schedule.{horizon}, which its checkpoint holds. "
            "Use init_from, to train its weights under a new one."
        )
    free = [*keys_with(_FREE_UNTIL_FINISHED), *LENGTHS, "found.extended_at"]
    if changes := _changes(previous.record, record, free):
        raise InputError(
            f"{source} had another config: {list_changes(changes)}. Repeat its command with more epochs or "
            "steps. To train its weights in another way, use init_from."
        )
    trainer, before = record["trainer"], previous.record["trainer"]
    has_steps = trainer["max_steps"] == -1 or trainer["max_steps"] > previous.step
    was_cut = before["max_steps"] == previous.step
    if not has_steps or trainer["max_epochs"] < before["max_epochs"] + (not was_cut):
        raise InputError(
            f"{source} had trainer.max_epochs={before['max_epochs']} and made {previous.step} steps. "
            "Raise trainer.max_epochs, and trainer.max_steps if it is set."
        )


def _changes(before: Values, now: Values, free: Collection[str]) -> Changes:
    """A limit on micro-batches is the same as before if it comes to as many updates."""
    old, new = before.get("trainer", {}), dict(now["trainer"])
    old_parts, parts = (trainer.get("accumulate_grad_batches", 1) for trainer in (old, new))
    for key in ("limit_train_batches", "limit_val_batches"):
        if parts != old_parts and type(new.get(key)) is int and type(old.get(key)) is int:
            is_alike = new[key] * old_parts == old[key] * parts
            new[key] = old[key] if is_alike else f"{new[key]} for {parts} accumulation step(s)"
    return compare_configs(before, now | {"trainer": new}, free)


def _restoring_command(command: Command, folder: Path, before: Values, changes: Changes) -> Command | None:
    """`command` with the overrides that undo `changes`, as after a recipe was corrected, if any could."""
    old, overrides = flatten(before), {}
    for changed in changes:
        key = next(
            (known for known in old if is_under(changed, [known])), changed
        )  # A section that was null.
        if key.startswith(_SPEC) and key not in old and before.get("variant") is not None:
            field = key.removeprefix(_SPEC).partition(".")[0]
            overrides[key] = f"~ablation.variants.{before['variant']}.{field}"
        elif is_under(key, ["found", "ablation", *keys_with(Role.CHOICE)]):
            return None
        else:
            overrides[key] = f"++{key}={as_typed(old[key])}" if key in old else f"~{key}"
    kept = [word for word in command.overrides if not is_under(key_of(word), [*overrides, "output_dir"])]
    restored = [*kept, *dict.fromkeys(overrides.values()), f"output_dir={folder}"]
    return dataclasses.replace(command, overrides=restored)
