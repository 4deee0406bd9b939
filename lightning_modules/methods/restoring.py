"""Building a method again from its checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from lightning import LightningModule
from torch import nn

from lightning_modules.methods.settings import NETWORK, Missing, NotSaved, constructor_of, decode
from ra_blocks.arguments import keywords_of
from ra_blocks.attacks.threat import format_eps
from ra_blocks.errors import InputError
from ra_blocks.io.downloads import local_copy
from ra_blocks.io.files import PathLike, check_format
from ra_blocks.io.tensors import read_tensors
from ra_blocks.models.descriptions import builder
from ra_blocks.models.loading import FORMAT_VERSION, HEADER

logger = logging.getLogger("ra_blocks")


def read_checkpoint(source: PathLike | IO[bytes], weights_only: bool) -> dict[str, Any]:
    """On the CPU. Only with `weights_only=False` can the file run code."""
    file = source if hasattr(source, "read") else local_copy(source)
    if weights_only and isinstance(file, Path):
        checkpoint = read_tensors(file)
    else:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only)
    if "model" not in checkpoint.get(HEADER, {}) or "state_dict" not in checkpoint:
        raise InputError(
            f"{source} is no checkpoint of a Method. "
            "For its weights alone, use ra_blocks.load_model(path, into=network)."
        )
    check_format(str(source), checkpoint[HEADER], FORMAT_VERSION)
    return checkpoint


def _network(header: Mapping[str, Any], argument: str) -> nn.Module:
    description = header["model"]
    if description["kind"] == "custom":
        raise InputError(
            f"The checkpoint's network is a {description.get('class')}, whose code is not in the file. "
            f"Build one and pass it, as in load_from_checkpoint(path, {argument}=network)."
        )
    with torch.random.fork_rng(devices=[]):
        return builder(description)(**header.get("method", {}).get("drop_rates", {}))


def _from_header(kind: type, header: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint without this class's settings: the budget, with a warning that names the rest."""
    taken = keywords_of(kind)
    held = {"model": NETWORK, "eps": header["eps"], "norm": header["norm"], **(header.get("loader") or {})}
    saver = header.get("method", {}).get("class")
    if defaulted := [name for name in taken if name not in held and name not in given]:
        logger.warning(
            "This checkpoint %s, so it gives %s only eps=%s and norm=%s. These have their defaults, "
            "which may not be what was trained: %s. Pass any that differ.",
            f"is of a {saver}" if saver else "is older than saved settings",
            kind.__name__,
            format_eps(header["eps"]),
            header["norm"],
            ", ".join(defaulted),
        )
    return {name: value for name, value in held.items() if name in taken}


def arguments_for(kind: type, checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What to construct `kind` with: the saved arguments, short of those that are `given`."""
    header = checkpoint[HEADER]
    method = header.get("method", {})
    # A subclass that keeps its base's constructor takes the same arguments.
    is_same = method.get("class") == constructor_of(kind)
    saved = method["arguments"] if is_same else _from_header(kind, header, given)
    # A subclass that calls save_hyperparameters has kept its objects themselves.
    own = checkpoint.get(LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
    arguments = {name: value for name, value in own.items() if name in keywords_of(kind) and not method}
    for name, value in saved.items():
        if name in given:
            continue
        is_kept = own.get(name) is not None and not isinstance(own[name], Mapping | list | tuple | str)
        try:
            arguments[name] = (
                (own[name] if is_kept else _network(header, name)) if value == NETWORK else decode(value)
            )
        except NotSaved as error:
            message = (
                f"The checkpoint cannot hold its {name} ({error}). Pass {name}= to load_from_checkpoint."
            )
            if not (is_kept or name in ("optimizer", "schedule")):
                raise InputError(message) from None
            arguments[name] = own[name] if is_kept else Missing(message)
    return arguments | dict(given)
