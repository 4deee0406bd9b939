"""Open a run folder, a checkpoint, an export or another group's file.

`read_saved_model` turns each kind of file into a `SavedModel`. That then builds its own network, or is loaded
into one of the user's.
"""

import importlib
import logging
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import timm
import torch
from timm.models._hub import download_from_hf
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ra_blocks.attacks.classifier import Statistics, on_pixels, trained_behind
from ra_blocks.core.arguments import check_choice, check_int, check_list, check_mapping, some_of
from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import PathLike, as_stored, check_format, existing_file, is_url, local_copy
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.migrations import PICKLED_NAMES
from ra_blocks.core.tensor_files import read_weights_file
from ra_blocks.core.text import read_json
from ra_blocks.layers.normalization import fit_statistics
from ra_blocks.models import published
from ra_blocks.models.class_names import timm_labels
from ra_blocks.models.descriptions import (
    builder,
    describe,
    describe_as_built,
    described_layers,
    differences,
    statistics_behind,
    weightless_layers,
)
from ra_blocks.models.edits import edits_of, unstrided
from ra_blocks.models.network import RaNet
from ra_blocks.models.presets import NO_NORMALISATION, SHIPPED, SHIPPED_FOLDER
from ra_blocks.models.timm_classifier import TimmClassifier, timm_source
from ra_blocks.models.tracing import note_image_shape, noted_image_shape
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
_FOLDER_WEIGHTS = (EXPORTED_WEIGHTS, "pytorch_model.bin")

_TIMM_METADATA = ("crop_pct", "crop_mode", "interpolation", "label_names", "label_descriptions")
_CHOICES = {
    "stem": "The stem is cifar without pooling, and resnet with it.",
    "block": "The block is raw_shortcut as in Wong et al.'s code, and basic as in Rice et al.'s.",
    "mean": "For images that were not normalised, the mean is [0] and the std [1].",
}

logger = logging.getLogger("ra_blocks")


def header(model: nn.Module, **extra: object) -> dict[str, Any]:
    """What a file stores under `HEADER`, with the entries `extra`."""
    retrofitted: dict[str, Any] = {"retrofitted": True} if any(map(edits_of, model.modules())) else {}
    retrofitted |= {"unstrided": layers} if (layers := unstrided(model)) else {}
    shape = {"image_shape": noted} if (noted := noted_image_shape(model)) else {}
    return {"format_version": FORMAT_VERSION, "model": describe(model), **retrofitted, **shape, **extra}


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
        header: As `header` makes it. It is empty for a bare state dict whose network was not inferred. Of
            weights that timm loaded, `timm` has what its config says about images and classes.
        loader: The normalisation that was in front of the network in training, if there was one.
        assumed: The spec fields that the file leaves open, with the values of its layout's released networks.
    """

    path: Path
    weights: Weights
    header: dict[str, Any]
    loader: Statistics | None = None
    assumed: dict[str, Any] = field(default_factory=dict)

    def for_network(self, model: nn.Module) -> Weights:
        """The weights under the names that `model` uses."""
        return converted_for(model, self).weights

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
        self._check_assumed(overrides)
        if "timm" in self.header and type(model) is TimmClassifier:
            vars(model.network)["pretrained_cfg"] |= self.header["timm"]
        self.note_shape(model)
        if statistics:  # The network's own normalisation has taken the loader's over.
            return trained_behind(model, None).eval()
        return self.behind_loader(model, self.loader)

    def note_shape(self, model: nn.Module) -> None:
        if shape := self.header.get("image_shape"):
            note_image_shape(model, shape)

    def behind_loader(self, model: nn.Module, loader: Statistics | None) -> nn.Module:
        """`model` as it takes pixels, in eval mode. Our methods name any loader that normalised."""
        if loader or "epoch" in self.header:
            trained_behind(model, loader)
        return on_pixels(model, loader).eval()

    def _check_assumed(self, overrides: Mapping[str, Any]) -> None:
        unset = {name: value for name, value in self.assumed.items() if name not in overrides}
        if unset.keys() & _CHOICES:
            typed = [f"model.{name}={value}".replace(" ", "") for name, value in unset.items()]
            raise InputError(
                f"{self.path} does not say which {', '.join(unset)} it was trained with. Released networks "
                f"of its layout have {', '.join(f'{name}={value!r}' for name, value in unset.items())}. "
                f"Pass those or your own to load_model, or to ra as {shlex.join(typed)}. "
                + " ".join(text for name, text in _CHOICES.items() if name in unset)
            )
        if unset:
            logger.warning(
                "%s does not state its activation. It gets %s, the default of the code that wrote it.",
                self.path,
                unset["activation"],
            )


def _with_entry(path: PathLike) -> tuple[PathLike, str | None]:
    """The two parts of FILE:ENTRY, which names one of a file's sets of weights."""
    file, _, entry = str(path).rpartition(":")
    is_entry = not is_url(path) and Path(file).expanduser().is_file() and not Path(path).exists()
    return (file, entry) if is_entry else (path, None)


def _hub_export(name: str) -> Path | None:
    """The downloaded weights of a repository on Hugging Face, if it holds one of our exports."""
    repository = name.partition(":")[2]
    with suppress(OSError, ValueError):  # timm's own attempt then says what is wrong.
        if HEADER in read_json(download_from_hf(repository, "config.json")):
            return Path(download_from_hf(repository, EXPORTED_WEIGHTS))
    return None


@file_errors()
def weights_file(path: PathLike) -> Path:
    """The file that `path` stands for: a run's best checkpoint, an export's weights, or itself.

    A name that timm resolves stands for itself, as FILE:ENTRY does.
    """
    if str(path) in SHIPPED and not Path(path).exists():
        path = SHIPPED_FOLDER / path
    elif timm_source(path) or _with_entry(path)[1]:
        return Path(path)
    elif str(path).startswith("local-dir:"):
        path = str(path).removeprefix("local-dir:")
    elif not Path(path).exists() and timm.is_model(name := str(path).partition(".")[0]):
        tags = some_of(timm.list_pretrained(f"{name}.*")) or "none"
        raise MissingFileError(f"{path} does not exist. timm's pretrained weights for {name} are: {tags}.")
    path = as_stored(local_copy(path))
    if not path.is_dir():
        return existing_file(path, "Checkpoint")
    for name in (RunFolder.best, *_FOLDER_WEIGHTS):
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
    if source := timm_source(path):
        if ":" not in source or (export := _hub_export(source)) is None:
            return _from_timm(path, source)
        path = export
    file, entry = _with_entry(path)
    path, weights = Path(file).expanduser(), entry or weights
    config = path.with_name("config.json")
    is_export = path.name in _FOLDER_WEIGHTS and config.is_file()
    beside = read_json(config) if is_export else {}
    if HEADER not in beside and timm.is_model(str(beside.get("architecture"))):
        return _from_timm(path, f"local-dir:{path.parent}")
    content = read_weights_file(path)
    stated = (beside if is_export else content).get(HEADER)
    if not isinstance(stated, Mapping):
        with _reading(path, "it is incomplete"):
            return _from_state_dict(path, content, weights, None, infer=infer)

    check_format(config if is_export else path, stated, FORMAT_VERSION)
    stated = dict(stated)
    averaged = stated.pop("weights", None)
    is_live = check_choice("weights", weights, AVERAGED_OR_LIVE) == "live" or averaged is None
    with _reading(path, "it is incomplete"):
        for side in check_list("its image_shape", stated.get("image_shape") or []):
            check_int("Each of its image_shape", side)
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


def _from_timm(path: Path, name: str) -> SavedModel:
    """Pretrained weights, as timm loads them."""
    with torch.random.fork_rng(devices=[]):
        model: Any = TimmClassifier(name, pretrained=True)
    config = model.network.pretrained_cfg
    if type(model.network) is RaNet:  # It normalises inside.
        model = model.network
    stated = {"format_version": FORMAT_VERSION, "model": describe_as_built(model)}
    stated["timm"] = {key: config[key] for key in _TIMM_METADATA if config.get(key)}
    if labels := timm_labels(config):
        stated["classes"] = labels
    return SavedModel(path, model.state_dict(), stated)


def exported_part(description: Mapping[str, Any]) -> str:
    """The prefix that an export leaves off. That of a `TimmClassifier` holds timm's own network."""
    return "network." if description["kind"] == "timm" else ""


def _from_state_dict(
    path: Path, content: dict[str, Any], wanted: str, loader: Statistics | None, *, infer: bool
) -> SavedModel:
    """Convert a file that has no description of ours."""
    weights = unprefixed(choose_set(weight_sets(content), wanted, path))
    if not infer:
        return SavedModel(path, weights, {}, loader)
    if description := published.trained_by_timm(content.get("args")):
        return SavedModel(path, with_prefix("network.", weights), {"model": description}, loader)
    spec, assumed = published.infer_spec(weights, path.stem)
    if loader is not None and not split_statistics(weights)[1]:  # A callback recorded it.
        spec = spec.replace(**NO_NORMALISATION)
        assumed = {name: value for name, value in assumed.items() if name not in NO_NORMALISATION}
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


def _described_as(model: nn.Module, bare: SavedModel, known: Mapping[str, list[float]]) -> SavedModel:
    """A bare state dict as the weights of `model`, with its own mean and std or the `known` ones."""
    description, own = describe_as_built(model), model.state_dict()
    has_such_a_layer = bool(split_statistics(unprefixed(own))[1])
    weights, stored = (bare.weights, {}) if has_such_a_layer else split_statistics(bare.weights)
    loader, stored = bare.loader, stored or dict(known)
    if description["kind"] != "custom":
        fields = description.get("spec", description)
        fields |= {key: list(fit_statistics(stored[key], len(fields[key]))) for key in stored}
    elif stored and not _holds(model, stored["mean"]):
        loader = Statistics.parse(**stored)
    return SavedModel(bare.path, prefixed_as(own, weights), {"model": description}, loader)


def converted_for(model: nn.Module, saved: SavedModel) -> SavedModel:
    """`saved` with a description, and with its tensors named as in `model`."""
    model, stated = uncompiled(model), saved.header.get("model", {})
    if not saved.header:
        saved = _described_as(model, saved, {})
    elif "timm" in saved.header and stated["kind"] == "timm" and type(model) is not TimmClassifier:
        bare = replace(saved, weights=unprefixed(saved.weights))
        saved = _described_as(model, bare, {key: stated[key] for key in ("mean", "std")})
    return replace(saved, weights=published.rename(saved.weights)) if type(model) is RaNet else saved


def _other_layers(saved: SavedModel, into: nn.Module) -> list[str]:
    """How the layers that no tensor shows differ between the saved network and `into`."""
    layers, own = described_layers(saved.header["model"]) if saved.header else None, weightless_layers(into)
    if layers is None:
        return []
    if "timm" in saved.header:  # Other libraries build the same network with more or fewer layers.
        layers, own = ({k: 1 for k in each if k in nn.modules.activation.__all__} for each in (layers, own))
    return [
        f"{layers.get(kind, 0)} {kind} layer(s), not {own.get(kind, 0)}"
        for kind in layers | own
        if layers.get(kind) != own.get(kind)
    ]


def load_into(into: nn.Module, saved: SavedModel) -> nn.Module:
    """Fill `into`, and return it in eval mode behind any normalisation that the weights expect."""
    converted, network = converted_for(into, saved), uncompiled(into)
    with _reading(saved.path):
        found = differences(converted.header["model"], describe_as_built(into)) or _other_layers(saved, into)
        if saved.header.get("retrofitted") and saved.header.get("unstrided", []) != unstrided(into):
            option = f"input_size={saved.header.get('image_shape')}" if "unstrided" in saved.header else None
            raise InputError(f"its retrofit has other strides. Pass {option or 'strides=False'} to retrofit")
        if found:
            raise InputError(
                f"its network has {'; '.join(found)}. Build yours alike. To fine-tune another network from "
                "these weights, use init_from= or start_from(network, path)"
            )
    with _naming(saved.path, MisfitError):
        load_weights(network, named_as(network, converted.weights))
    saved.note_shape(into)
    return saved.behind_loader(into, converted.loader)


def load_model(
    path: PathLike, *, into: nn.Module | None = None, weights: str = "averaged", **overrides: Any
) -> nn.Module:
    """Load a saved network. No code from the file is run, and every tensor must fit.

    Args:
        path: A run folder (which stands for its best checkpoint), a checkpoint, an export, or a weights
            file of another group whose layout is known, such as RobustBench's WRNs. With `into`, it can also
            be any file that holds a state dict. A file can be named by an fsspec URL. Pretrained weights are
            named as in timm: `"ra_wrn_mini.cifar10"`, `"resnet18.a1_in1k"` or `"hf-hub:org/name"`.
        into: A network of your own to load the weights into. It is left untouched unless every tensor fits
            and it agrees with what the file says about activations, padding and normalisation.
        weights: Which to take from a run with weight averaging: `"averaged"`, which validation scored, or
            `"live"`, which the optimiser updated. Of another group's file, it can also name an entry,
            as the path `FILE:ENTRY` does.
        **overrides: Spec fields to replace, such as `activation="relu"`. Use them for what a published
            file does not state. A saved timm model takes only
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
        home, _, renamed = new.rpartition(".")
        moved = getattr(importlib.import_module(home), renamed)
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, moved)


_keep_pickled_names()
