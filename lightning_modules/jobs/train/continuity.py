"""What a run's record takes over from the work that it goes on from, and what it notes of the change."""

from dataclasses import dataclass
from pathlib import Path

from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.train.resuming import Resumption, find_resumption
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.records.keys import Role, changes, flatten, is_under, keys_with
from ra_blocks.records.reading import read_config

_LENGTHS = ("trainer.max_epochs", "trainer.max_steps")
_HORIZONS = ("total_steps", "total_iters", "T_max", "epochs", "t_initial")
"""The arguments that tell a scheduler of torch's or timm's where it ends."""
_LIMITS = ("limit_train_batches", "limit_val_batches")


def comparable(record: Values, other: Values) -> Values:
    """`record`, where a limit on micro-batches equals the `other`'s if they come to as many updates."""
    ours, theirs = dict(record["trainer"]), other.get("trainer", {})
    parts, their_parts = (each.get("accumulate_grad_batches", 1) for each in (ours, theirs))
    for key in _LIMITS:
        if parts != their_parts and type(ours.get(key)) is int and type(theirs.get(key)) is int:
            is_alike = ours[key] * their_parts == theirs[key] * parts
            ours[key] = theirs[key] if is_alike else f"{ours[key]} for {parts} accumulation step(s)"
    return record | {"trainer": ours}


def listed(adjustments: Values) -> str:
    return ", ".join(f"{key} ({old!r} → {new!r})" for key, (old, new) in adjustments.items())


@dataclass(frozen=True)
class Earlier:
    """The work that a job goes on from: its own, or that of the run that it extends."""

    folder: RunFolder
    record: Values
    is_extended: bool
    resumption: Resumption | None

    def accumulation(self) -> int:
        """That of a checkpoint that does not state its own, which is older than any change of it."""
        events = self.record.get("found", {}).get("events") or ()
        changed = (event.get("changes", {}).get("trainer.accumulate_grad_batches") for event in events)
        now = self.record.get("trainer", {}).get("accumulate_grad_batches", 1)
        return next((change[0] for change in changed if change), now)

    def adjustments(self, record: Values) -> Values:
        """The old and the new value of each key that may change, and has."""
        before, now, adjustable = flatten(self.record), flatten(record), keys_with(Role.ADJUSTABLE)
        keys = [key for key in now | before if is_under(key, [*adjustable, *_LENGTHS])]
        changed = {key: [before.get(key), now.get(key)] for key in keys if before.get(key) != now.get(key)}
        if "auto" in changed.get("trainer.accelerator", ()):  # It may well stand for the other.
            del changed["trainer.accelerator"]
        return changed

    def events(self, record: Values) -> list[Values]:
        """What is new as `record` goes on from this work."""
        if self.resumption is None:
            return []
        changed = self.adjustments(record)
        action = f"It extends {self.folder.path.absolute().name}" if self.is_extended else "It goes on"
        found: list[Values] = [{"note": self.resumption.note}] if self.resumption.note else []
        found += [{"note": f"{action} with {listed(changed)}.", "changes": changed}] if changed else []
        return [{"step": self.resumption.step, **event} for event in found]

    def handed_on(self, news: list[Values], record: Values, *, with_data: bool) -> Values:
        """What `record` keeps under `found`. `with_data` is for data that only lacks some files."""
        found = self.record.get("found", {})
        kept = {"extended_at": found.get("extended_at")}
        if with_data:
            kept["data"] = found["data"] | {"generated": record["found"]["data"]["generated"]}
        if self.is_extended and self.resumption:
            kept["extended_at"] = self.resumption.step
        kept["events"] = [*found.get("events", ()), *news]
        return {key: value for key, value in kept.items() if value}

    def check_extension(self, record: Values) -> None:
        if horizon := next((key for key in _HORIZONS if key in (self.record.get("schedule") or ())), None):
            raise InputError(
                f"extend_from={self.folder.path} had a scheduler that ends at schedule.{horizon}, which its "
                "checkpoint holds. Use init_from, to train its weights under a new one."
            )
        free = keys_with(Role.NEUTRAL | Role.LOCATION | Role.LISTING | Role.SCORING | Role.ADJUSTABLE)
        free += [*_LENGTHS, "found.extended_at"]
        if changed := changes(self.record, comparable(record, self.record), free):
            raise InputError(
                f"extend_from={self.folder.path} had another config: {some_of(changed, 8)}. Repeat its "
                "command with more epochs or steps. To train its weights in another way, use init_from."
            )
        assert self.resumption is not None
        trainer, before = record["trainer"], self.record["trainer"]
        has_steps = trainer["max_steps"] == -1 or trainer["max_steps"] > self.resumption.step
        was_cut = before["max_steps"] == self.resumption.step
        if not has_steps or trainer["max_epochs"] < before["max_epochs"] + (not was_cut):
            raise InputError(
                f"extend_from={self.folder.path} had trainer.max_epochs={before['max_epochs']} and made "
                f"{self.resumption.step} steps. Raise trainer.max_epochs, and trainer.max_steps if it is set."
            )


def find_earlier(config: TrainConfig, folder: RunFolder) -> Earlier | None:
    if folder.has_work and folder.config.is_file():
        resumption = None if folder.result.exists() else find_resumption(folder)
        return Earlier(folder, read_config(folder.config), False, resumption)
    if config.extend_from is None:
        return None
    source = RunFolder(Path(config.extend_from).expanduser())
    if not (source.config.is_file() and source.result.is_file()):
        state = "an unfinished run. Finish it first" if source.config.is_file() else "no run folder"
        raise InputError(f"extend_from={source.path} is {state}.")
    if (resumption := find_resumption(source)) is None:
        raise InputError(f"extend_from={source.path} has no checkpoint to go on from.")
    return Earlier(source, read_config(source.config), True, resumption)
