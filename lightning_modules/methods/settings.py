"""A method's arguments as plain data for its checkpoints, and back again without running a file's code."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch.utilities import AttributeDict
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.methods.optimizers import Optimizer
from lightning_modules.methods.schedules import CosineSchedule, CyclicSchedule, StepSchedule
from ra_blocks.attacks import APGD, FGSM, PGD, Fast, TorchAttack
from ra_blocks.core.errors import InputError

NETWORK = {"class_path": "network"}
"""Stands for the argument that is the method's network, which the checkpoint describes apart."""

_SETTINGS = (Optimizer, CosineSchedule, CyclicSchedule, StepSchedule, APGD, FGSM, PGD, Fast, TorchAttack)
_REGISTERED: dict[str, type] = {kind.__name__: kind for kind in _SETTINGS}
_OPTIMIZING = ("torch.optim.", "timm.optim.")


def named_arguments(kind: type, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    """The arguments of a call of `kind` by name, with those of its defaults that are plain values."""
    _, *parameters = inspect.signature(inspect.getattr_static(kind, "__init__")).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    defaults = {p.name: p.default for p in parameters if type(p.default) in (bool, int, float, str)}
    return defaults | dict(zip(names, args, strict=False)) | dict(kwargs)


def constructor_of(kind: type) -> str:
    """The name of the class whose `__init__` builds a `kind`."""
    return next(base.__name__ for base in kind.__mro__ if "__init__" in vars(base))


def _path(kind: object) -> str:
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', type(kind).__qualname__)}"


def unsaved(what: str) -> dict[str, str]:
    return {"unsaved": what}


def encode(value: object) -> Any:
    """Numbers, text and containers as they are. Our own settings and torch's optimisers by their names."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | np.ndarray):
        return {"tensor": value.tolist()} if value.flatten().shape[0] <= 1000 else unsaved("a large tensor")
    if isinstance(value, PurePath):
        return {"pathlib": str(value)}
    if isinstance(value, Mapping):
        try:
            items = {key: encode(item) for key, item in value.items()}
        except Exception:  # A config with a missing or unresolved value raises an error of its library's.
            return unsaved(_path(type(value)))
        return items if type(value) is dict else {"attributes": items}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return tuple(map(encode, value)) if isinstance(value, tuple) else list(map(encode, value))
    if type(value) in _SETTINGS:
        return {"class_path": type(value).__name__, "init_args": encode(vars(value))}
    function = value.func if isinstance(value, functools.partial) and not value.args else value
    if isinstance(function, type) and _path(function).startswith(_OPTIMIZING):
        return {"partial": _path(function), "init_args": encode(getattr(value, "keywords", {}))}
    has_name = inspect.isroutine(function) or isinstance(function, type)
    return unsaved(_path(function if has_name else type(function)))


def _class_named(path: str, homes: tuple[str, ...], bases: tuple[type, ...]) -> type:
    found = pkgutil.resolve_name(path) if str(path).startswith(homes) else None
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise InputError(f"The checkpoint names {path}, which a file is not allowed to load.")
    return found


class NotSaved(InputError):
    """An argument that was code, which no checkpoint holds."""


def decode(value: Any) -> Any:
    """Objects that were never encoded pass through."""
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if type(value) is not dict:
        return value
    if value.keys() == {"unsaved"}:
        raise NotSaved(value["unsaved"])
    if value.keys() == {"pathlib"}:
        return Path(value["pathlib"])
    if value.keys() == {"attributes"}:  # A config, whose keys can be read as attributes.
        return AttributeDict(decode(value["attributes"]))
    if value.keys() == {"tensor"}:
        return torch.tensor(value["tensor"])
    if value.keys() == {"class_path", "init_args"} and str(value["class_path"]) in _REGISTERED:
        return _REGISTERED[value["class_path"]](**decode(value["init_args"]))
    if value.keys() == {"partial", "init_args"}:
        kind = _class_named(value["partial"], _OPTIMIZING, (torch.optim.Optimizer, LRScheduler))
        return functools.partial(kind, **decode(value["init_args"]))
    return {key: decode(item) for key, item in value.items()}


@dataclasses.dataclass(frozen=True)
class Missing:
    """Takes the place of an optimiser or schedule that was not saved, so that only training refuses."""

    message: str

    def __call__(self, _: object) -> NoReturn:
        raise InputError(self.message)
