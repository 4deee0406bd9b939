"""Open a run folder, a checkpoint, an export or a published file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.attacks.classifier import ABSORBED, Statistics, on_pixels
from ra_blocks.core.arguments import check_choice, check_mapping
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import PathLike, as_stored, check_format, existing_file, local_copy
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.tensor_files import read_weights_file
from ra_blocks.core.text import read_json
from ra_blocks.models import published
from ra_blocks.models import weights as wrappers
from ra_blocks.models.descriptions import (
    builder,
    describe,
    describe_as_built,
    statistics_behind,
    uncompiled,
    weightless_layers,
)
from ra_blocks.models.edits import edits_of
from ra_blocks.models.presets import FOLDER, SHIPPED
from ra_blocks.models.published import trained_by_timm
from ra_blocks.models.spec import OPTIONAL_FIELDS, NetworkSpec, as_saved, plain
from ra_blocks.models.weights import MisfitError, check_fit, load_weights, named_as, uncompiled_name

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
def _naming(path: Path, kind: type[InputError] = InputError, *, keep_cause: bool = False) -> Iterator[None]:
    """Name the file in an error of that kind. Set `keep_cause` where the user's own code can raise it."""
    try:
        yield
    except kind as error:
        cause = error if keep_cause else None
        raise InputError(f"Cannot load {path}: {str(error).rstrip('.')}.") from cause


@contextmanager
def _reading_description(path: Path) -> Iterator[None]:
    """Name the file in an error, and report a key that its description lacks as damage."""
    try:
        with _naming(path):
            yield
    except (KeyError, TypeError) as error:
        raise InputError(f"Cannot load {path}: its description is damaged ({error!r}).") from None


def _holds(model: nn.Module, values: list[float]) -> bool:
    """Whether any of its layers keeps these values, in its state or outside it."""
    kept = [value for layer in model.modules() for value in (*vars(layer).values(), *layer.buffers(False))]
    return any(
        np.allclose(value.flatten().tolist(), values, rtol=0, atol=1e-6)
        for value in kept
        if isinstance(value, Tensor) and value.numel() == len(values)
    )


@dataclass(frozen=True)
class SavedModel:
    """What a weights file holds. `assumed` lists the spec fields that it does not state.

    `loader` is for a file without a header, in which a callback of ours recorded a mean and std.
    """

    path: Path
    weights: dict[str, Tensor]
    header: dict[str, Any]
    assumed: dict[str, Any] = field(default_factory=dict)
    loader: Statistics | None = None

    @property
    def loader_statistics(self) -> Statistics | None:
        """How the loader normalised the images that the network was trained on, if it did."""
        stated = self.header.get("loader") or {}
        return Statistics.parse(stated.get("mean"), stated.get("std")) or self.loader

    def for_network(self, model: nn.Module) -> dict[str, Tensor]:
        """The weights under the names that `model` uses."""
        kind, weights = describe_as_built(model)["kind"], self.weights
        if kind == "spec":
            return published.rename(weights)
        if self.header:
            return weights
        own = uncompiled(model).state_dict()
        if kind == "timm" or not wrappers.network_alone(wrappers.unprefixed(own))[1]:
            weights = wrappers.network_alone(weights)[0]
        return wrappers.prefixed_as(own, weights)

    def statistics_before(self, model: nn.Module) -> Statistics | None:
        """The normalisation that the weights expect, unless `model` does it itself."""
        stored = {} if self.header else wrappers.network_alone(self.weights)[1]
        if not stored or describe_as_built(model)["kind"] != "custom" or _holds(model, stored["mean"]):
            return self.loader_statistics
        logger.warning("%s has a mean and std, which are applied in front of your network.", self.path)
        return Statistics.parse(**stored)

    def differences(self, model: nn.Module) -> list[str]:
        """How the file's network differs from `model`, in ways that the tensors' shapes would not show."""
        own = describe_as_built(model)
        stored = {} if self.header else wrappers.network_alone(self.weights)[1]
        stated = self.header.get("model") or {"kind": own["kind"], "spec": stored, **stored}
        if stated.get("kind") != own["kind"] or own["kind"] == "custom":
            return []
        if own["kind"] == "spec":
            # A file with a header has these fields at their defaults unless it says otherwise.
            defaults = plain(OPTIONAL_FIELDS) if self.header else {}
            stated = {**defaults, **stated, **stated["spec"]}
            if self.header and stated["stem"] == own["spec"]["stem"] and "first_stride" not in stated["spec"]:
                # Release 0.1 had another default after a registered stem, and wrote none.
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
        with _reading_description(self.path):
            statistics = statistics_behind(self.header["model"], self.loader_statistics)
            build_network = builder(self.header["model"], **(statistics | overrides))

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
        if statistics and not statistics.keys() & overrides:
            vars(model)[ABSORBED] = self.loader_statistics
        is_bare = self.header["model"]["kind"] == "timm_network"
        return on_pixels(model, self.loader_statistics if is_bare else None).eval()


@file_errors()
def weights_file(path: PathLike) -> Path:
    """The file that `path` stands for: a run's best checkpoint, an export's weights, or itself."""
    if str(path) in SHIPPED and not Path(path).exists():
        path = FOLDER / path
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
    path = weights_file(path)
    content = read_weights_file(path)
    config = path.with_name("config.json")
    is_export = path.name == EXPORTED_WEIGHTS and config.is_file()
    described = (read_json(config) if is_export else content).get(HEADER)
    loader = None
    if isinstance(described, Mapping):
        check_format(config if is_export else path, described, FORMAT_VERSION)
        if check_choice("weights", weights, wrappers.KINDS) == "live":
            described = {key: value for key, value in described.items() if key != "weights"}
        if "model" not in described and not is_export:
            # Our callbacks saved it, in a module that is not ours.
            content, loader, described = described.get("weights", content), described.get("loader"), None
    try:
        with _naming(path):
            if not isinstance(described, Mapping):
                return _behind(loader, _read_foreign(path, content, infer, weights))
            check_mapping("its description", described["model"])
            read = _exported_weights if is_export else _trained_weights
            rest = {key: value for key, value in described.items() if key != "weights"}
            return SavedModel(path, read(content, described), rest)
    except (KeyError, TypeError) as error:
        raise InputError(f"Cannot load {path}: it is incomplete ({error!r}).") from None


def _read_foreign(path: Path, content: dict[str, Any], infer: bool, wanted: str) -> SavedModel:
    sets = wrappers.weight_sets(content)
    name = wrappers.choose_set(list(sets), wanted)
    if len(sets) > 1 and wanted != name:
        others = " or ".join(f"weights={other}" for other in sets if other != name)
        logger.warning("%s holds several sets of weights. Took %s; for another, set %s.", path, name, others)
    weights = wrappers.unprefixed(sets[name])
    if not infer:
        return SavedModel(path, weights, {})
    if trained := trained_by_timm(content.get("args")):
        return SavedModel(
            path, {f"network.{key}": value for key, value in weights.items()}, {"model": trained}
        )
    spec, assumed = published.infer_spec(weights, path.stem)
    described = {"model": {"kind": "spec", "spec": spec.to_dict()}}
    return SavedModel(path, published.rename(weights), described, assumed)


def _behind(loader: object, saved: SavedModel) -> SavedModel:
    """`saved` with the mean and std that a callback recorded. They replace any that would be assumed."""
    stated = check_mapping("its loader", loader or {})
    statistics = Statistics.parse(stated.get("mean"), stated.get("std"))
    if statistics is None or "mean" not in saved.assumed:
        return replace(saved, loader=statistics)
    spec = saved.header["model"]["spec"] | {"mean": [0.0], "std": [1.0]}
    assumed = saved.assumed | {"mean": statistics.mean, "std": statistics.std}
    return SavedModel(
        saved.path, saved.weights, {"model": {"kind": "spec", "spec": spec}}, assumed, statistics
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


def load_into(into: nn.Module, saved: SavedModel) -> nn.Module:
    with _reading_description(saved.path):
        differences = saved.differences(into)
    with _naming(saved.path):
        if differences:
            raise InputError(
                f"its network has {'; '.join(differences)}. Build yours alike, or let the file build its own"
            )
        weights = named_as(uncompiled(into), saved.for_network(into))
    with _naming(saved.path, MisfitError):
        load_weights(uncompiled(into), weights)
    layers, own = saved.header.get("model", {}).get("layers"), weightless_layers(into)
    if layers is not None and layers != own:
        logger.warning(
            "The network in %s had the layers %s, and yours has %s. It may give other logits.",
            saved.path,
            layers,
            own,
        )
    return on_pixels(into, saved.statistics_before(into)).eval()
