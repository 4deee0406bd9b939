"""Building a method again from its checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import nn

from lightning_modules.methods.settings import NETWORK, Missing, NotSaved, constructor_of, decode
from ra_blocks.core.arguments import keywords_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, check_format, existing_file, local_copy
from ra_blocks.core.migrations_methods import shorten_class_paths
from ra_blocks.core.tensor_files import read_tensors
from ra_blocks.models.descriptions import builder
from ra_blocks.models.loading import FORMAT_VERSION, HEADER

logger = logging.getLogger("ra_blocks")

Built = TypeVar("Built")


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
    return shorten_class_paths(checkpoint)


def read_hparams(path: PathLike) -> dict[str, Any]:
    file = str(existing_file(local_copy(path), "hparams_file"))
    if file.endswith(".csv"):
        return load_hparams_from_tags_csv(file)
    return shorten_class_paths(load_hparams_from_yaml(file, use_omegaconf=False))


def _network(header: Mapping[str, Any], argument: str) -> nn.Module:
    description = header.get("model", {"kind": "custom", "class": "module"})
    if description["kind"] == "custom":
        raise InputError(
            f"The checkpoint's network is a {description.get('class')}, whose code is not in the file. "
            f"Build one and pass it, as in load_from_checkpoint(path, {argument}=network)."
        )
    with torch.random.fork_rng(devices=[]):
        return builder(description)(**header.get("method", {}).get("drop_rates", {}))


def _saved_arguments(kind: type, checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """What the checkpoint holds for `kind`, and whether that is all that it was built with.

    Lightning's `hyper_parameters` come first. A subclass may have kept objects there, or changed values.
    """
    method, kept = checkpoint.get(HEADER, {}).get("method", {}), checkpoint.get("hyper_parameters", {})
    takes, container = keywords_of(kind), checkpoint.get("hparams_name")
    kept = {container: kept} if container in takes else kept
    # A subclass that keeps its base's constructor takes the same arguments.
    if method.get("class") == constructor_of(kind):
        saved = method["arguments"]
        return {name: kept.get(name, value) for name, value in saved.items()} | method["changed"], True
    own = {} if method else {name: value for name, value in kept.items() if name in takes}
    return ({"model": NETWORK} if "model" in takes else {}) | own, False


def _decoded(name: str, value: object, header: Mapping[str, Any]) -> object:
    try:
        return _network(header, name) if type(value) is dict and value == NETWORK else decode(value)
    except NotSaved as error:
        message = f"The checkpoint cannot hold its {name} ({error}). Pass {name}= to load_from_checkpoint."
        if name not in ("optimizer", "schedule"):
            raise InputError(message) from None
        return Missing(message)


def rebuild(kind: type[Built], checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> Built:
    """A `kind` with fresh weights and the saved arguments. Those that are `given` replace saved ones."""
    header, (saved, is_whole) = checkpoint.get(HEADER, {}), _saved_arguments(kind, checkpoint)
    arguments = {name: _decoded(name, value, header) for name, value in saved.items() if name not in given}
    arguments |= given
    method = kind(**arguments)
    if is_whole:
        return method
    # A subclass may set the budget itself, so the header's is passed only where that came out otherwise.
    open_names = [name for name in keywords_of(kind) if name not in arguments]
    held = {name: header[name] for name in ("eps", "norm") if name in header and name in open_names}
    differing = {name: value for name, value in held.items() if getattr(method, name) != value}
    differing |= header.get("loader", {})
    if differing:
        method = kind(**differing | arguments)
    saver = header.get("method", {}).get("class")
    if defaulted := [name for name in open_names if name not in held and name not in differing]:
        logger.warning(
            "This checkpoint %s. From it, %s gets %s. These arguments get their defaults, which may not be "
            "what was trained: %s. Pass any that differ.",
            f"was saved by a {saver}" if saver else "does not hold all settings",
            kind.__name__,
            ", ".join([*saved, *held]) or "its weights alone",
            ", ".join(defaulted),
        )
    return method
