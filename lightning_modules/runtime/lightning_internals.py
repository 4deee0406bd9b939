"""Every private name of Lightning's that we rely on. Read this file first when Lightning is upgraded."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod

Kind = TypeVar("Kind")

restricted_classmethod = _restricted_classmethod
"""A class method that refuses to be called on an instance, as `load_from_checkpoint` does."""


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


def is_fitting(module: LightningModule) -> bool:
    return module._trainer is not None and module._trainer.state.fn == TrainerFn.FITTING


def is_in_training_step(module: LightningModule) -> bool:
    return module._current_fx_name == "training_step"


def callbacks_of(module: LightningModule, kind: type[Kind]) -> list[Kind]:
    """Those of that kind in the module's trainer, if it has one."""
    return [callback for callback in getattr(module._trainer, "callbacks", ()) if isinstance(callback, kind)]


def unscales(optimizer: object) -> bool:
    """Whether the optimiser takes the gradient scaler's factor out by itself, as a fused one does."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def set_hparams(module: LightningModule, values: Mapping[str, Any]) -> None:
    """As `save_hyperparameters` would, which takes the raw arguments and so pickles the network."""
    module._set_hparams(dict(values))
    vars(module).update(_hparams_initial=copy.deepcopy(module.hparams), _log_hyperparams=True)


def keep_from_loggers(module: LightningModule, names: Iterable[str]) -> None:
    for name in names:
        vars(module)["_hparams_initial"].pop(name, None)


def has_saved_hyperparameters(module: LightningModule) -> bool:
    """Whether the module's constructor called `save_hyperparameters` for its arguments."""
    return getattr(module, "_hparams_name", None) == "kwargs"


def batches_begun(trainer: Trainer) -> int:
    """In the current epoch, with those from before the run was resumed."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """Lightning asks in each step whether its handler fired, with a collective that makes the host wait."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def mark_finished_epoch(checkpoint: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would end a finished epoch a second time on resuming."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if epochs["current"]["processed"] == epochs["current"]["started"]:
        for counts in epochs.values():
            counts["completed"] = counts["processed"]
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}


def recount_batches(checkpoint: dict[str, Any], *, accumulated: int, accumulating: int) -> None:
    """Lightning counts micro-batches, and the same updates take another number under another accumulation."""
    counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
    shift = math.ceil(counts["ready"] / accumulated) * accumulating - counts["ready"]
    counts |= {name: count + shift for name, count in counts.items()}
