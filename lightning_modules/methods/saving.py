"""A method's arguments as plain data in its checkpoints, and the method built again from them.

Lightning's `save_hyperparameters` would pickle the network, and a checkpoint must open without running code.
"""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import IO, Any, NoReturn, Self, TypeVar

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from lightning.pytorch.utilities import AttributeDict
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_modules.data import ImageData
from lightning_modules.methods.optimizers import Optimizer
from lightning_modules.methods.schedules import CosineSchedule, CyclicSchedule, StepSchedule
from lightning_modules.methods.teachers import Teachers
from lightning_modules.runtime.lightning_internals import has_saved_hyperparameters
from ra_blocks.attacks import APGD, FGSM, PGD, Fast, TorchAttack
from ra_blocks.attacks.classifier import Statistics, expected_by, trained_behind
from ra_blocks.attacks.norms import DEFAULT_NORM, usual_budgets
from ra_blocks.core.arguments import keywords_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, check_format, existing_file, local_copy
from ra_blocks.core.migrations import method_of_0_1, migrate_method_settings
from ra_blocks.core.tensor_files import read_tensors
from ra_blocks.models.descriptions import builder
from ra_blocks.models.loading import FORMAT_VERSION, HEADER
from ra_blocks.models.network import RaNet
from ra_blocks.models.weights import uncompiled

Built = TypeVar("Built", bound="RecordsArguments")

TRAINING = "training_state"
"""The entry of a checkpoint with what a method needs to resume, beside that which Lightning saves."""

NETWORK = {"class_path": "network"}
"""Stands for the argument that is the method's network, which the checkpoint describes apart."""

_SETTINGS = (Optimizer, CosineSchedule, CyclicSchedule, StepSchedule, APGD, FGSM, PGD, Fast, TorchAttack)
"""The dataclasses that a checkpoint can hold. It names them without their module, so that they can move."""
_REGISTERED: dict[str, type] = {kind.__name__: kind for kind in _SETTINGS}
_OPTIMIZING = ("torch.optim.", "timm.optim.")


class Arguments:
    """The arguments of one call of a method's constructor, as plain data."""

    def __init__(self, kind: type[Any], args: Sequence[object], kwargs: dict[str, object]) -> None:
        _, *parameters = inspect.signature(kind.__init__).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        defaults = {p.name: p.default for p in parameters if type(p.default) in (bool, int, float, str)}
        given = defaults | dict(zip(positional, args, strict=False)) | kwargs
        self.kind = kind
        self.unknown: str | None = None
        """Why it cannot be trained, if it came from a checkpoint that lacks some of them."""
        self.values = {name: v if isinstance(v, nn.Module) else encode(v) for name, v in given.items()}

    def complete(self, network: nn.Module, *, drawn_seed: int | None) -> None:
        """Say which of the modules among the arguments is the network. No other one can be saved."""
        for name, value in self.values.items():
            if isinstance(value, nn.Module):
                self.values[name] = NETWORK if value is network else encode(value)
        if drawn_seed is not None and "seed" in keywords_of(self.kind):
            self.values["seed"] = drawn_seed

    def of_our_class(self) -> dict[str, Any]:
        """Those for loggers. A subclass's own arguments are its to log or to keep private."""
        ours = _our_keywords(self.kind)
        return {name: v for name, v in self.values.items() if name in ours and v not in (None, NETWORK)}

    def describe(
        self, method: LightningModule, network: nn.Module, *, tuned_lr: float | None
    ) -> dict[str, Any]:
        """What `rebuild` needs from a checkpoint's header, with what has been changed since the call."""
        arguments, network, takes = dict(self.values), uncompiled(network), keywords_of(self.kind)
        if has_saved_hyperparameters(method):  # What that call ignored stays unsaved.
            arguments = {name: v for name, v in arguments.items() if name in method.hparams or v == NETWORK}
        changed: dict[str, Any] = {}
        if tuned_lr is not None and "lr" in takes:
            changed["lr"] = encode(tuned_lr)
        if "configure_optimizers" in vars(method) and "optimizer" in takes:
            changed["optimizer"] = _unsaved("set from outside, as by LightningCLI")
        rates = ("drop_rate", "drop_path_rate") if type(network) is RaNet else ()
        return {
            "class": _constructor_of(self.kind),
            "arguments": arguments,
            "changed": changed,
            "drop_rates": {name: getattr(network, name) for name in rates if hasattr(network, name)},
        }


class RecordsArguments:
    """Notes a constructor's arguments before it runs.

    `save_hyperparameters` reads them off the stack instead. By then, a subclass may have converted or popped
    some, as in `eps = eps / 255`, and it would come back as another method.
    """

    _arguments: Arguments
    _teachers: Teachers

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        instance = super().__new__(cls)
        instance._arguments = Arguments(cls, args, kwargs)
        instance._teachers = Teachers([*args, *kwargs.values()])
        return instance


def _our_keywords(kind: type) -> list[str]:
    return keywords_of(next(base for base in kind.__mro__ if base.__module__.startswith(__package__)))


def _constructor_of(kind: type) -> str:
    """The name of the class whose `__init__` builds a `kind`."""
    return next(base.__name__ for base in kind.__mro__ if "__init__" in vars(base))


def _path(kind: object) -> str:
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__qualname__', type(kind).__qualname__)}"


def _unsaved(what: str) -> dict[str, str]:
    return {"unsaved": what}


def encode(value: object) -> Any:
    """Numbers, text and containers as they are. Our own settings and torch's optimisers by their names."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | np.ndarray):
        return {"tensor": value.tolist()} if value.flatten().shape[0] <= 1000 else _unsaved("a large tensor")
    if isinstance(value, PurePath):
        return {"pathlib": str(value)}
    if isinstance(value, Mapping):
        try:
            items = {key: encode(item) for key, item in value.items()}
        except Exception:  # A config with a missing or unresolved value raises an error of its library's.
            return _unsaved(_path(type(value)))
        return items if type(value) is dict else {"attributes": items}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return tuple(map(encode, value)) if isinstance(value, tuple) else list(map(encode, value))
    if type(value) in _SETTINGS:
        return {"class_path": type(value).__name__, "init_args": encode(vars(value))}
    function = value.func if isinstance(value, functools.partial) and not value.args else value
    if isinstance(function, type) and _path(function).startswith(_OPTIMIZING):
        return {"partial": _path(function), "init_args": encode(getattr(value, "keywords", {}))}
    has_name = inspect.isroutine(function) or isinstance(function, type)
    return _unsaved(_path(function if has_name else type(function)))


def _optimizing_class(path: str) -> type:
    found = pkgutil.resolve_name(path) if str(path).startswith(_OPTIMIZING) else None
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer | LRScheduler)):
        raise InputError(f"The checkpoint names {path}, which a file is not allowed to load.")
    return found


class _NotSaved(InputError):
    """An argument that was code, which no checkpoint holds."""


def _decode(value: Any) -> Any:
    """Objects that were never encoded pass through."""
    if type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    if type(value) is not dict:
        return value
    if value.keys() == {"unsaved"}:
        raise _NotSaved(value["unsaved"])
    if value.keys() == {"pathlib"}:
        return Path(value["pathlib"])
    if value.keys() == {"attributes"}:  # A config, whose keys can be read as attributes.
        return AttributeDict(_decode(value["attributes"]))
    if value.keys() == {"tensor"}:
        return torch.tensor(value["tensor"])
    if value.keys() == {"class_path", "init_args"} and str(value["class_path"]) in _REGISTERED:
        return _REGISTERED[value["class_path"]](**_decode(value["init_args"]))
    if value.keys() == {"partial", "init_args"}:
        return functools.partial(_optimizing_class(value["partial"]), **_decode(value["init_args"]))
    return {key: _decode(item) for key, item in value.items()}


@dataclasses.dataclass(frozen=True)
class _Missing:
    """Takes the place of an optimiser or schedule that was not saved, so that only training refuses."""

    message: str

    def __call__(self, _: object) -> NoReturn:
        raise InputError(self.message)


def read_checkpoint(source: PathLike | IO[bytes], weights_only: bool) -> dict[str, Any]:
    """Read it onto the CPU. Only with `weights_only=False` can the file run code."""
    file = source if hasattr(source, "read") else local_copy(source)
    if weights_only and isinstance(file, Path):
        checkpoint = read_tensors(file)
    else:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only)
    if "state_dict" not in checkpoint:
        raise InputError(
            f"{source} is no Lightning checkpoint. "
            "For its weights alone, use ra_blocks.load_model(path, into=network)."
        )
    if HEADER in checkpoint:
        check_format(str(source), checkpoint[HEADER], FORMAT_VERSION)
        if isinstance(file, Path) and "eps" in checkpoint[HEADER] and "method" not in checkpoint[HEADER]:
            checkpoint[HEADER] |= method_of_0_1(checkpoint[HEADER], file)
    return migrate_method_settings(checkpoint)


def data_details(trainer: Trainer) -> dict[str, Any]:
    """What a checkpoint's header says of the images that it was trained on."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return data.details if isinstance(data, ImageData) else {}


def save_normalisation(checkpoint: dict[str, Any], network: nn.Module, loader: Statistics | None) -> None:
    """Record what is in front of `network` in training. That is nothing if it normalises inside."""
    if statistics := expected_by(network, loader):
        stated = {"mean": list(statistics.mean), "std": list(statistics.std)}
        checkpoint.setdefault(HEADER, {"format_version": FORMAT_VERSION}).setdefault("loader", stated)


def restore_normalisation(checkpoint: Mapping[str, Any], network: nn.Module) -> None:
    """Weights that were trained behind a normalisation need it, whatever the network does inside."""
    if stated := checkpoint.get(HEADER, {}).get("loader"):
        trained_behind(network, Statistics.parse(stated["mean"], stated["std"]))


def averaged_state(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """A method's state dict, with the averaged weights in place of the live ones where there are any."""
    averaged = checkpoint.get(HEADER, {}).get("weights", {})
    return checkpoint["state_dict"] | {f"model.{name}": tensor for name, tensor in averaged.items()}


def read_arguments(kind: type, path: PathLike, *, without: Collection[str]) -> dict[str, Any]:
    """The arguments for `kind` in a YAML or CSV file of hyperparameters, but for those named `without`."""
    file = str(existing_file(local_copy(path), "hparams_file"))
    is_csv = file.endswith(".csv")
    values = load_hparams_from_tags_csv(file) if is_csv else load_hparams_from_yaml(file, use_omegaconf=False)
    wanted = set(keywords_of(kind)).difference(without)
    return {name: _decode(migrate_method_settings(value)) for name, value in values.items() if name in wanted}


def _network(header: Mapping[str, Any], argument: str) -> nn.Module:
    description = header.get("model", {"kind": "custom", "class": "module"})
    if description["kind"] == "custom":
        raise InputError(
            f"The checkpoint's network is a {description.get('class')}, whose code is not in the file. "
            f"Build one and pass it, as in load_from_checkpoint(path, {argument}=network)."
        )
    with torch.random.fork_rng(devices=[]):
        return builder(description)(**header.get("method", {}).get("drop_rates", {}))


def _saved_arguments(kind: type, checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """What the checkpoint holds for `kind`, and the names of the arguments that it says nothing of.

    Lightning's `hyper_parameters` come first. A subclass may have kept objects there, or changed values.
    """
    header, kept = checkpoint.get(HEADER, {}), checkpoint.get("hyper_parameters", {})
    takes, container = keywords_of(kind), checkpoint.get("hparams_name")
    kept = {container: kept} if container in takes else kept
    if method := header.get("method"):
        # A subclass that keeps its base's constructor takes the same arguments.
        if method["class"] not in (_constructor_of(kind), kind.__name__):
            saver = "Natural" if method["class"] == "Method" else method["class"]
            raise InputError(
                f"The checkpoint has the settings of a {saver}, which that class's load_from_checkpoint "
                f"loads. To take its weights alone, build {kind.__name__}(ra_blocks.load_model(path), ...)."
            )
        saved = {name: kept.get(name, value) for name, value in method["arguments"].items()}
        return saved | method["changed"], []
    stated = {"model": NETWORK} | kept
    known = [*stated, *header, *(_our_keywords(kind) if "norm" in kept else ())]  # A `None` is not logged.
    saved = {name: value for name, value in stated.items() if name in takes}
    return saved, [name for name in takes if name not in known]


def _decoded(name: str, value: object, header: Mapping[str, Any]) -> object:
    try:
        return _network(header, name) if type(value) is dict and value == NETWORK else _decode(value)
    except _NotSaved as error:
        message = f"The checkpoint cannot hold its {name} ({error}). Pass {name}= to load_from_checkpoint."
        if name not in ("optimizer", "schedule"):
            raise InputError(message) from None
        return _Missing(message)


def rebuild(kind: type[Built], checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> Built:
    """A `kind` with fresh weights and the saved arguments. Those that are `given` replace saved ones."""
    header, (saved, unknown) = checkpoint.get(HEADER, {}), _saved_arguments(kind, checkpoint)
    norm = given.get("norm", header.get("norm"))
    if norm != header.get("norm", norm):
        if given.get("eps") is None:
            raise InputError(
                f"The checkpoint's eps is a budget under {header['norm']}. With norm={norm!r}, pass eps too, "
                f"such as {usual_budgets(str(norm))}."
            )
    elif norm != DEFAULT_NORM and header.get("eps") == 8 / 255 and "eps" in keywords_of(kind):
        saved.setdefault("eps", header["eps"])  # A subclass left it to a default that this norm has lost.
    arguments = {name: _decoded(name, value, header) for name, value in saved.items() if name not in given}
    method = kind(**(arguments := arguments | dict(given)))
    # A subclass may set the budget itself, so the header's is passed only where that came out otherwise.
    budget = {name: header[name] for name in ("eps", "norm") if name in header and name not in arguments}
    if "method" not in header and any(getattr(method, name) != value for name, value in budget.items()):
        method = kind(**{name: budget[name] for name in keywords_of(kind) if name in budget} | arguments)
    if unknown := [name for name in unknown if name not in given]:
        method._arguments.unknown = (
            f"The checkpoint does not say what {', '.join(unknown)} it was trained with, so this "
            f"{kind.__name__} can be scored and not trained. To train it, build "
            f"{kind.__name__}(ra_blocks.load_model(path), ...) with your settings."
        )
    return method
