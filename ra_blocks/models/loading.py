"""Open a run folder, a checkpoint, an export or a published file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.arguments import check_choice
from ra_blocks.attacks.classifier import Statistics, on_pixels
from ra_blocks.errors import InputError, MissingFileError, file_errors
from ra_blocks.io.downloads import local_copy
from ra_blocks.io.files import PathLike, check_format, existing_file
from ra_blocks.io.tensors import read_tensors
from ra_blocks.io.text import read_json
from ra_blocks.models import published
from ra_blocks.models.descriptions import builder, claim, describe, statistics_behind, uncompiled
from ra_blocks.models.edits import edits_of
from ra_blocks.models.part_args import plain
from ra_blocks.models.sameness import weightless_layers
from ra_blocks.models.spec import OPTIONAL_FIELDS, NetworkSpec, as_saved
from ra_blocks.models.weights import check_fit, named_as, uncompiled_name
from ra_blocks.records.folders import RunFolder

FORMAT_VERSION = 1
HEADER = "ra_blocks"
"""The entry of a checkpoint, or of an export's config.json, that describes its network."""

EXPORTED_WEIGHTS = "model.safetensors"

_FIELDS_NOT_IN_SHAPES: tuple[str, ...] = (
    *("block", "stem", "stem_stride", "stem_activation", "activation", "omit_activations"),
    *("se_residual", "se_activation", "padding", "mean", "std", "global_pool"),
    *OPTIONAL_FIELDS,
)

logger = logging.getLogger("ra_blocks")


def header(model: nn.Module, **extra: object) -> dict[str, Any]:
    retrofitted = {"retrofitted": True} if any(map(edits_of, model.modules())) else {}
    return {"format_version": FORMAT_VERSION, "model": describe(model), **retrofitted, **extra}


@contextmanager
def _naming(path: Path, *, keep_cause: bool = False) -> Iterator[None]:
    """Put the file's name into an `InputError`. Set `keep_cause` where the user's own code can raise it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error if keep_cause else None


@dataclass(frozen=True)
class SavedModel:
    """What a weights file holds. `assumed` lists the spec fields that it does not state."""

    path: Path
    weights: dict[str, Tensor]
    header: dict[str, Any]
    assumed: dict[str, Any] = field(default_factory=dict)

    @property
    def loader_statistics(self) -> Statistics | None:
        """How the loader normalised the images that the network was trained on, if it did."""
        stated = self.header.get("loader") or {}
        return Statistics.parse(stated.get("mean"), stated.get("std"))

    def for_network(self, model: nn.Module) -> dict[str, Tensor]:
        """The weights under the names that `model` uses."""
        kind = claim(model)["kind"]
        if kind == "timm" and not self.header:
            return {f"network.{name}": tensor for name, tensor in self.weights.items()}
        if kind == "spec":
            return published.rename(self.weights)
        # Reading strips a `model.` that all names share, which may be the network's own.
        own = uncompiled(model).state_dict()
        bare = dict(zip(published.unwrap(own), own, strict=True)) if own and not self.header else {}
        return {bare.get(name, name): tensor for name, tensor in self.weights.items()}

    def differences(self, model: nn.Module) -> list[str]:
        """Where the file's network is not `model`, in ways that the tensors' shapes would not show."""
        own = claim(model)
        stated = self.header.get("model") or {
            "kind": "spec",
            "spec": published.stored_statistics(self.weights),
        }
        if stated.get("kind") != own["kind"] or own["kind"] == "custom":
            return []
        if own["kind"] == "spec":
            # A file with a header has these fields at their defaults unless it says otherwise.
            defaults = plain(OPTIONAL_FIELDS) if self.header else {}
            stated = {**defaults, **stated, **stated["spec"]}
            if self.header and stated["stem"] == own["spec"]["stem"] and "first_stride" not in stated["spec"]:
                before = NetworkSpec.from_dict(own["spec"] | {"first_stride": None})
                stated["first_stride"] = as_saved(before, {}).first_stride
            own = {**plain(OPTIONAL_FIELDS), **own, **own["spec"]}
            keys = _FIELDS_NOT_IN_SHAPES
        else:
            keys = ("mean", "std")

        def differs(key: str) -> bool:
            if key in ("mean", "std") and len(stated[key]) == len(own[key]):
                return not np.allclose(stated[key], own[key], rtol=0, atol=1e-6)
            return bool(stated[key] != own[key])

        return [f"{key}={stated[key]}, not {own[key]}" for key in keys if key in stated and differs(key)]

    def build(self, **overrides: Any) -> nn.Module:
        try:
            with _naming(self.path):
                statistics = statistics_behind(self.header["model"], self.loader_statistics)
                build_network = builder(self.header["model"], **statistics | overrides)
        except (KeyError, TypeError) as error:
            raise InputError(f"Cannot load {self.path}: its description is damaged ({error!r}).") from None

        def checked_network() -> nn.Module:
            with _naming(self.path, keep_cause=True), torch.random.fork_rng(devices=[]):
                network = build_network()
            with _naming(self.path):
                check_fit(network, self.weights)
            return network

        # A damaged description must not cost gigabytes before it is refused.
        if self.header["model"]["kind"] == "spec":
            with torch.device("meta"):
                checked_network()
        model = checked_network()
        model.load_state_dict(self.weights)
        if assumed := [f"{name}={value}" for name, value in self.assumed.items() if name not in overrides]:
            logger.warning(
                "%s holds tensor shapes only. Assumed, as in the released networks: %s. "
                "Override any that differ.",
                self.path,
                ", ".join(assumed),
            )
        is_bare = self.header["model"]["kind"] == "timm_network"
        return on_pixels(model, self.loader_statistics if is_bare else None).eval()


@file_errors()
def weights_file(path: PathLike) -> Path:
    """The file that `path` stands for: a run's best checkpoint, an export's weights, or itself."""
    path = local_copy(path)
    if not path.is_dir():
        return existing_file(path, "Checkpoint")
    for name in (RunFolder.best, EXPORTED_WEIGHTS):
        if (path / name).is_file():
            return path / name
    raise MissingFileError(
        f"{path} holds neither {RunFolder.best} nor {EXPORTED_WEIGHTS}. "
        "Name a run folder, an export or a weights file."
    )


def read_saved_model(path: PathLike, *, infer: bool = True, live: bool = False) -> SavedModel:
    path = weights_file(path)
    content = read_tensors(path)
    config = path.with_name("config.json")
    is_export = path.name == EXPORTED_WEIGHTS and config.is_file()
    described = (read_json(config) if is_export else content).get(HEADER)
    if isinstance(described, Mapping):
        check_format(config if is_export else path, described, FORMAT_VERSION)
        if live:
            described = {key: value for key, value in described.items() if key != "weights"}
        if "model" not in described and not is_export:
            # Our callbacks saved it, in a module that is not ours.
            content, described = described.get("weights", content), None
    try:
        if isinstance(described, Mapping):
            weights = (
                _exported_weights(content, described) if is_export else _trained_weights(content, described)
            )
            return SavedModel(path, weights, {k: v for k, v in described.items() if k != "weights"})
        weights = published.unwrap(content)
        if not infer:
            return SavedModel(path, weights, {})
        spec, assumed = published.infer_spec(weights)
    except (KeyError, TypeError) as error:
        raise InputError(f"Cannot load {path}: it is incomplete ({error!r}).") from None
    except InputError as error:
        raise InputError(f"Cannot load {path}: {str(error).rstrip('.')}.") from None
    return SavedModel(
        path, published.rename(weights), {"model": {"kind": "spec", "spec": spec.to_dict()}}, assumed
    )


def _exported_weights(content: dict[str, Any], described: Mapping[str, Any]) -> dict[str, Tensor]:
    prefix = "network." if described["model"]["kind"] == "timm" else ""
    return {prefix + name: tensor for name, tensor in content.items()}


def _trained_weights(content: dict[str, Any], described: Mapping[str, Any]) -> dict[str, Tensor]:
    """The network that validation scored: the averaged one where there is one."""
    if "weights" in described:
        weights = dict(described["weights"])
    else:
        state = content["state_dict"]
        weights = {name.removeprefix("model."): state[name] for name in state if name.startswith("model.")}
    return {uncompiled_name(name): tensor for name, tensor in weights.items()}


def load_model(
    path: PathLike, *, into: nn.Module | None = None, weights: str = "averaged", **overrides: Any
) -> nn.Module:
    """Load a saved network. No code from the file is run, and every tensor must fit.

    Args:
        path: A run folder (which stands for its best checkpoint), a checkpoint, an export, or a weights
            file in the layout of the Robust Principles or NARes authors, or of torchvision's and timm's
            ResNets. With `into`, it can also be any file that holds a state dict. A file can be named by an
            fsspec URL.
        into: A network of your own to load the weights into. It is left untouched unless every tensor fits
            and it agrees with what the file says about activations, padding and normalisation.
        weights: Which to take from a run with weight averaging: `"averaged"`, which validation scored, or
            `"live"`, which the optimiser updated.
        **overrides: Spec fields to replace, such as `activation="relu"`. Use them for what a published
            file does not state; the values that were assumed are logged. A saved timm model takes only
            `mean` and `std`. They cannot be combined with `into`.

    Returns:
        The network in eval mode. Without `into`, it is what was saved, on the CPU: a `RaNet`, a
        `TimmClassifier` or a network of timm's. Otherwise it is `into` itself. It takes the images that it
        was trained on as pixels in [0, 1], within a `Classifier` if need be where a loader normalised.

    Raises:
        InputError: If the file is missing or damaged, or does not fit the network.

    Examples:
        >>> import torch
        >>> from ra_blocks import RaNet, load_model
        >>> trained = RaNet("ra_wrn_tiny").eval()
        >>> torch.save(trained.state_dict(), "weights.pt")
        >>> model = load_model("weights.pt", into=RaNet("ra_wrn_tiny"))
        >>> images = torch.rand(2, 3, 32, 32)
        >>> torch.equal(model(images), trained(images))
        True

        A run folder or an export describes its own network, so `load_model(folder)` needs no `into`.
    """
    live = check_choice("weights", weights, ("averaged", "live")) == "live"
    if into is None:
        return read_saved_model(path, live=live).build(**overrides)
    if overrides:
        raise InputError(f"{', '.join(overrides)} cannot change a network passed as into=.")
    if not isinstance(into, nn.Module):
        raise InputError(f"into= must be a built torch.nn.Module, not {into!r}.")
    saved = read_saved_model(path, infer=False, live=live)
    with _naming(saved.path):
        if differences := saved.differences(into):
            raise InputError(
                f"its network has {'; '.join(differences)}. Build yours alike, or let the file build its own"
            )
        tensors = named_as(uncompiled(into), saved.for_network(into))
        check_fit(uncompiled(into), tensors)
    uncompiled(into).load_state_dict(tensors)
    layers, own = saved.header.get("model", {}).get("layers"), weightless_layers(into)
    if layers is not None and layers != own:
        logger.warning(
            "The network in %s had the layers %s, and yours has %s. It may give other logits.",
            saved.path,
            layers,
            own,
        )
    return on_pixels(into, saved.loader_statistics).eval()
