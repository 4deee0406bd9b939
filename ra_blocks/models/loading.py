"""Open a run folder, a checkpoint, an export or another group's file.

`read_saved_model` turns each kind of file into a `SavedModel`. That then builds its own network, or is loaded
into one of the user's.
"""

import logging
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ra_blocks.attacks.classifier import ABSORBED, Statistics, on_pixels
from ra_blocks.core.arguments import check_choice, check_mapping
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import PathLike, as_stored, check_format, existing_file, local_copy
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.migrations import PICKLED_NAMES
from ra_blocks.core.tensor_files import read_weights_file
from ra_blocks.core.text import read_json
from ra_blocks.models import published
from ra_blocks.models.descriptions import (
    builder,
    describe,
    describe_as_built,
    differences,
    statistics_behind,
    weightless_layers,
)
from ra_blocks.models.edits import edits_of
from ra_blocks.models.network import RaNet
from ra_blocks.models.presets import NO_NORMALISATION, SHIPPED, SHIPPED_FOLDER
from ra_blocks.models.weights import (
    AVERAGED_OR_LIVE,
    MisfitError,
    Weights,
    check_fit,
    choose_set,
    load_weights,
    named_as,
    prefixed_as,
    split_statistics,
    uncompiled,
    uncompiled_name,
    under_prefix,
    unprefixed,
    weight_sets,
    with_prefix,
)

FORMAT_VERSION = 1
HEADER = "ra_blocks"
"""The entry of a checkpoint, or of an export's config.json, that describes its network."""

EXPORTED_WEIGHTS = "model.safetensors"

logger = logging.getLogger("ra_blocks")


def header(model: nn.Module, **extra: object) -> dict[str, Any]:
    """What a file stores under `HEADER`, with the entries `extra`."""
    retrofitted = {"retrofitted": True} if any(map(edits_of, model.modules())) else {}
    return {"format_version": FORMAT_VERSION, "model": describe(model), **retrofitted, **extra}


@contextmanager
def _naming(path: Path, kind: type[InputError] = InputError, *, keep_cause: bool = False) -> Iterator[None]:
    """Name the file in an error of that kind. Set `keep_cause` where the user's own code can raise it."""
    try:
        yield
    except kind as error:
        cause = error if keep_cause else None
        raise InputError(f"Cannot load {path}: {str(error).rstrip('.')}.") from cause


@contextmanager
def _reading(path: Path, fault: str = "its description is damaged") -> Iterator[None]:
    """Name the file in an error, and report an entry that is missing or of the wrong type as `fault`."""
    try:
        with _naming(path):
            yield
    except (KeyError, TypeError) as error:
        raise InputError(f"Cannot load {path}: {fault} ({error!r}).") from None


@dataclass(frozen=True)
class SavedModel:
    """What a weights file holds, whoever wrote it.

    Attributes:
        weights: The tensors, named as in the network that `header["model"]` describes.
        header: As `header` makes it. It is empty for a bare state dict whose network was not inferred.
        loader: The normalisation that was in front of the network in training, if there was one.
        assumed: The spec fields that the file does not state, with the values that were taken for them.
    """

    path: Path
    weights: Weights
    header: dict[str, Any]
    loader: Statistics | None = None
    assumed: dict[str, Any] = field(default_factory=dict)

    def for_network(self, model: nn.Module) -> Weights:
        """The weights under the names that `model` uses."""
        return _converted_for(model, self).weights

    @torch.inference_mode(False)
    def build(self, **overrides: Any) -> nn.Module:
        """The described network with its weights, in eval mode. It takes pixels in [0, 1]."""
        description = self.header["model"]
        with _reading(self.path):
            statistics = statistics_behind(description, self.loader)
            build_network = builder(description, **(statistics | overrides))

        def checked_network() -> nn.Module:
            with _naming(self.path, keep_cause=True), torch.random.fork_rng(devices=[]):
                network = build_network()
            with _naming(self.path):
                check_fit(network, self.weights)
            return network

        # A damaged description must not cost gigabytes before it is refused.
        if description["kind"] == "spec":
            with torch.device("meta"):
                checked_network()
        model = checked_network()
        load_weights(model, self.weights)
        if assumed := [f"{name}={value}" for name, value in self.assumed.items() if name not in overrides]:
            logger.warning(
                "%s holds tensor shapes only. Assumed, as in the released networks: %s. "
                "Override any that differ.",
                self.path,
                ", ".join(assumed),
            )
        if not statistics:  # The network has no normalisation of its own that could take the loader's over.
            return on_pixels(model, self.loader).eval()
        if not statistics.keys() & overrides:
            vars(model)[ABSORBED] = self.loader
        return model.eval()


@file_errors()
def weights_file(path: PathLike) -> Path:
    """The file that `path` stands for: a run's best checkpoint, an export's weights, or itself."""
    if str(path) in SHIPPED and not Path(path).exists():
        path = SHIPPED_FOLDER / path
    path = as_stored(local_copy(path))
    if not path.is_dir():
        return existing_file(path, "Checkpoint")
    for name in (RunFolder.best, EXPORTED_WEIGHTS):
        if (path / name).is_file():
            return path / name
    raise MissingFileError(
        f"{path} holds neither {RunFolder.best} nor {EXPORTED_WEIGHTS}. "
        "Name a run folder, an export or a weights file."
    )


def read_saved_model(path: PathLike, *, infer: bool = True, weights: str = "averaged") -> SavedModel:
    """Read any file that `load_model` takes.

    Args:
        infer: Whether to work out the network of a file that describes none. Pass `False` where the weights
            will go into a network that is built already.
        weights: Which set of weights to take, as for `load_model`.
    """
    path = weights_file(path)
    content = read_weights_file(path)
    config = path.with_name("config.json")
    is_export = path.name == EXPORTED_WEIGHTS and config.is_file()
    stated = (read_json(config) if is_export else content).get(HEADER)
    if not isinstance(stated, Mapping):
        with _reading(path, "it is incomplete"):
            return _from_state_dict(path, content, weights, None, infer=infer)

    check_format(config if is_export else path, stated, FORMAT_VERSION)
    stated = dict(stated)
    averaged = stated.pop("weights", None)
    is_live = check_choice("weights", weights, AVERAGED_OR_LIVE) == "live" or averaged is None
    with _reading(path, "it is incomplete"):
        statistics = check_mapping("its loader", stated.get("loader") or {})
        loader = Statistics.parse(statistics.get("mean"), statistics.get("std"))
        if not is_export and "model" not in stated:  # Our callbacks saved it, in a module that is not ours.
            return _from_state_dict(path, content if is_live else averaged, weights, loader, infer=infer)
        description = check_mapping("its description", stated["model"])
        if is_export:
            tensors = with_prefix(exported_part(description), content)
        elif is_live:
            tensors = under_prefix("model.", check_mapping("its state_dict", content["state_dict"]))
        else:
            tensors = check_mapping("its averaged weights", averaged)
    return SavedModel(path, {uncompiled_name(name): t for name, t in tensors.items()}, stated, loader)


def exported_part(description: Mapping[str, Any]) -> str:
    """The prefix that an export leaves off. That of a `TimmClassifier` holds timm's own network."""
    return "network." if description["kind"] == "timm" else ""


def _from_state_dict(
    path: Path, content: dict[str, Any], wanted: str, loader: Statistics | None, *, infer: bool
) -> SavedModel:
    """Convert a file that has no description of ours."""
    sets = weight_sets(content)
    name = choose_set(list(sets), wanted)
    if len(sets) > 1 and wanted != name:
        others = " or ".join(f"weights={other}" for other in sets if other != name)
        logger.warning("%s holds several sets of weights. Took %s; for another, set %s.", path, name, others)
    weights = unprefixed(sets[name])
    if not infer:
        return SavedModel(path, weights, {}, loader)
    if description := published.trained_by_timm(content.get("args")):
        return SavedModel(path, with_prefix("network.", weights), {"model": description}, loader)
    spec, assumed = published.infer_spec(weights, path.stem)
    if loader is not None and "mean" in assumed:  # What a callback recorded replaces the guess.
        spec, assumed = spec.replace(**NO_NORMALISATION), assumed | {"mean": loader.mean, "std": loader.std}
    description = {"kind": "spec", "spec": spec.to_dict()}
    return SavedModel(path, published.rename(weights), {"model": description}, loader, assumed)


def _holds(model: nn.Module, values: list[float]) -> bool:
    """Whether any of its layers keeps these values, in its state or outside it."""
    kept = [value for layer in model.modules() for value in (*vars(layer).values(), *layer.buffers(False))]
    return any(
        np.allclose(value.flatten().tolist(), values, rtol=0, atol=1e-6)
        for value in kept
        if isinstance(value, Tensor) and not is_lazy(value) and value.numel() == len(values)
    )


def _described_as(model: nn.Module, bare: SavedModel) -> SavedModel:
    """A bare state dict as the weights of `model`, with the mean and std of any normalising layer in it."""
    description, own = describe_as_built(model), model.state_dict()
    has_such_a_layer = bool(split_statistics(unprefixed(own))[1])
    weights, stored = (bare.weights, {}) if has_such_a_layer else split_statistics(bare.weights)
    loader = bare.loader
    if description["kind"] != "custom":
        description.get("spec", description).update(stored)
    elif stored and not _holds(model, stored["mean"]):
        loader = Statistics.parse(**stored)
    return SavedModel(bare.path, prefixed_as(own, weights), {"model": description}, loader)


def _converted_for(model: nn.Module, saved: SavedModel) -> SavedModel:
    """`saved` with a description, and with its tensors named as in `model`."""
    model = uncompiled(model)
    if not saved.header:
        saved = _described_as(model, saved)
    return replace(saved, weights=published.rename(saved.weights)) if type(model) is RaNet else saved


def load_into(into: nn.Module, saved: SavedModel) -> nn.Module:
    """Fill `into`, and return it in eval mode behind any normalisation that the weights expect."""
    converted, network = _converted_for(into, saved), uncompiled(into)
    description, own = converted.header["model"], describe_as_built(into)
    with _reading(saved.path):
        if found := differences(description, own):
            raise InputError(
                f"its network has {'; '.join(found)}. Build yours alike, or let the file build its own"
            )
    with _naming(saved.path, MisfitError):
        load_weights(network, named_as(network, converted.weights))
    layers, own_layers = description.get("layers"), weightless_layers(into)
    if layers is not None and layers != own_layers:
        logger.warning(
            "The network in %s had the layers %s, and yours has %s. It may give other logits.",
            saved.path,
            layers,
            own_layers,
        )
    if converted.loader != saved.loader:
        logger.warning("%s has a mean and std, which are applied in front of your network.", saved.path)
    return on_pixels(into, converted.loader).eval()


def load_model(
    path: PathLike, *, into: nn.Module | None = None, weights: str = "averaged", **overrides: Any
) -> nn.Module:
    """Load a saved network. No code from the file is run, and every tensor must fit.

    Args:
        path: A run folder (which stands for its best checkpoint), a checkpoint, an export, or a weights
            file of another group whose layout is known, such as RobustBench's WRNs. With `into`, it can also
            be any file that holds a state dict. A file can be named by an fsspec URL, and the weights that
            come with the package by their tag, such as `"ra_wrn_mini.cifar10"`.
        into: A network of your own to load the weights into. It is left untouched unless every tensor fits
            and it agrees with what the file says about activations, padding and normalisation.
        weights: Which to take from a run with weight averaging: `"averaged"`, which validation scored, or
            `"live"`, which the optimiser updated. Of another group's file, it can also name an entry.
        **overrides: Spec fields to replace, such as `activation="relu"`. Use them for what a published
            file does not state; the values that were assumed are logged. A saved timm model takes only
            `mean` and `std`. They cannot be combined with `into`.

    Returns:
        The network in eval mode. Without `into`, it is what was saved, on the CPU: a `RaNet`, a
        `TimmClassifier` or a network of timm's. Otherwise it is `into` itself. It takes the images that it
        was trained on as pixels in [0, 1], within a `Classifier` if a loader or the file normalised. If the
        file does not record a loader's normalisation, the network still expects normalised images.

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
    if into is None:
        return read_saved_model(path, weights=weights).build(**overrides)
    if overrides:
        raise InputError(f"{', '.join(overrides)} cannot change a network passed as into=.")
    if not isinstance(into, nn.Module):
        raise InputError(f"into= must be a built torch.nn.Module, not {into!r}.")
    return load_into(into, read_saved_model(path, infer=False, weights=weights))


def _keep_pickled_names() -> None:
    """Let `torch.load` find the layers of a network that was pickled whole before they moved."""
    for old, new in PICKLED_NAMES.items():
        module, _, name = old.rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, pkgutil.resolve_name(new))


_keep_pickled_names()
