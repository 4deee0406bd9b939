"""What `ra eval` evaluates: its config, the network, and the images with their labels in that one's order."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import torch
from hydra.core.config_store import ConfigStore
from pydantic import InstanceOf, PlainValidator
from timm.data.constants import DEFAULT_CROP_PCT
from torch import nn

import lightning_modules.data
from lightning_modules.data import Split, Splits
from lightning_modules.data.image_files import SkippedFiles
from lightning_modules.data.image_folders import order_notes
from lightning_modules.data.splits import NamedSplit, missing_class_warnings, narrow_range_warnings
from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.config import Devices
from lightning_modules.jobs.datasets import DataConfig, as_begun
from lightning_modules.jobs.networks import SpecModel, parse_model, spec_changes
from lightning_modules.jobs.overrides import Command, only, typed_path
from lightning_modules.jobs.sections import Section, Text, Values, escaped, import_modules
from ra_blocks.attacks.norms import DEFAULT_NORM, parse_eps
from ra_blocks.core.arguments import check_mapping, some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.guard import untouched
from ra_blocks.evaluation.suites import SUITES, create_suite
from ra_blocks.evaluation.wrappers import as_module, count_classes
from ra_blocks.models.loading import load_into, load_model, read_saved_model, weights_file
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.records.reading import read_config

Warn = Callable[[str], None]

MOST_DECODED_IN_VAIN = 1000
"""A split of up to this many files is decoded whole, even where only a sample of it is scored."""

_ARGUMENTS = (
    "suite",
    "norm",
    "seed",
    "budgets",
    "samples",
    "sampling",
    "sampling_seed",
    "checks",
    "batch_size",
)
_SUITE_OPTIONS = ("steps", "step_size", "restarts", "loss", "attack", "attack_args")
_BUILT_IN_READERS = {
    f"lightning_modules.data.{name}" for name in lightning_modules.data.__all__ if "read_" in name
}


def compose_eval(command: Command) -> Values:
    """The config of one job, in which a run's own data, budget and seed are the defaults.

    It adds the checkpoint's `run`, and the checksums that the run `found` if the data is its own.
    """
    overrides = command.overrides
    if only(overrides, "data.batch_size"):
        raise InputError("data.batch_size is for training. Set batch_size.")
    checkpoint = typed_path(overrides, "checkpoint")
    run = None if checkpoint is None else RunFolder.of_checkpoint(weights_file(checkpoint))
    if run is None:
        values = load_config("eval", overrides, command.config_dir)
        if (
            "data=folder" in overrides
            and values["split"] == "test"
            and not only(overrides, "data.test_share")
        ):
            values["data"]["test_share"] = None  # `_load_split` decides, by whose weights they are.
        defaults = {"norm": values["norm"] or DEFAULT_NORM, "seed": values["seed"] or 0}
        return values | defaults | {"run": None, "found": None}

    trained = read_config(run.config)
    try:
        data, defaults = trained["data"], {**trained["eval"], "seed": trained["seed"]}
        reader = data["_target_"]
        found = {"data": trained["found"]["data"], "sampled": trained["found"].get("sampled", {})}
    except (KeyError, TypeError) as error:
        raise InputError(f"{run.config} is not a whole run config ({error!r}).") from None
    if not only(overrides, "data"):
        if str(reader) not in _BUILT_IN_READERS:
            raise InputError(
                f"{run.path} read its data with {reader}, and code that a file names is never run. "
                "Name the data yourself, with data=NAME and --config-dir."
            )
        ConfigStore.instance().store(group="data", name="run", node=escaped(data))
        overrides = ["data=run", *overrides]
    values = load_config("eval", overrides, command.config_dir)
    if values["norm"] not in (None, defaults["norm"]) and values["eps"] is None:
        raise InputError(
            f"The run's eps is an {defaults['norm']} budget. With norm={values['norm']}, set eps too."
        )
    values |= {key: defaults[key] for key in ("eps", "norm", "seed") if values[key] is None}
    return values | {
        "run": str(run.path),
        "found": found if values["data"].get("_target_") == reader else None,
    }


def _arguments(values: Values) -> dict[str, Any]:
    """The keywords of `evaluate`, checked as far as they can be without the data.

    A suite's options are the top-level keys that several suites share, and those under its own name.
    """
    options = {key: values[key] for key in _SUITE_OPTIONS}
    for name in SUITES:
        options |= check_mapping(name, values.get(name) or {})
    options = {key: value for key, value in options.items() if value is not None}
    # A source is named by its path here, and loaded with the model.
    is_transfer = values["suite"] == "transfer" and "source" in options
    suite = create_suite(values["suite"], options | ({"source": nn.Identity()} if is_transfer else {}))
    arguments = {key: values[key] for key in _ARGUMENTS} | options
    if values["random_draws"] is not None:
        arguments["random_draws"] = values["random_draws"]
    if not suite.has_budget:
        return arguments | {"eps": None}
    if isinstance(values["eps"], list):
        raise InputError("eps is one budget. List the others as budgets=[2/255,4/255].")
    if values["eps"] is None:
        data = "" if "_target_" in values["data"] else ", and name the data, as in data=cifar10"
        raise InputError(
            f"These weights come without a run folder, so set the budget too, as in eps=8/255{data}."
        )
    return arguments | {"eps": parse_eps(values["eps"], values["norm"])}


class EvalConfig(Section):
    """`conf/eval.yaml` says what the keys do.

    Attributes:
        model: The `model` group, whose kind is `saved` where the checkpoint describes its own network.
        run: The run that the checkpoint lies in.
        found: That run's checksums of its splits, where the data is the run's own.
        arguments: The keywords of `evaluate` that decide the result.
    """

    command: InstanceOf[Command]
    imports: Any
    checkpoint: Text | None
    weights: Text | None
    model: Values
    run: InstanceOf[RunFolder] | None
    found: Values | None
    data: Annotated[DataConfig, PlainValidator(DataConfig.parse)]
    split: Literal["test", "val"]
    arguments: Values
    compile: bool
    save_adversarial: bool
    output_dir: Text | None
    trainer: Devices

    @classmethod
    def of(cls, command: Command) -> Self:
        values = compose_eval(command)
        import_modules(values["imports"])
        if values["model"]["kind"] not in ("saved", "timm", "python"):
            raise InputError(
                "A checkpoint describes its own network, so leave model= out, or use model=timm or python."
            )
        if values["model"]["kind"] == "saved" and values["checkpoint"] is None:
            raise InputError(
                "Name what to evaluate: checkpoint=RUN, model=timm model.name=NAME, or model=python."
            )
        run = values["run"] and RunFolder(Path(values["run"]))
        values |= {"command": command, "arguments": _arguments(values), "run": run}
        if "_target_" not in values["data"]:
            raise InputError(
                "These weights come without a run folder, so name the data too, as in data=cifar10."
            )
        return cls.parse({key: values[key] for key in cls.model_fields})


@dataclass(frozen=True)
class LoadedModel:
    """A network, with what is known of the data that it expects.

    Attributes:
        name: The checkpoint or model, as typed.
        code: A checksum of its Python file, where it has one.
        is_trained_here: Whether its weights come from one of our runs.
        weights: Where its weights come from, in a few words.
    """

    network: nn.Module
    name: str
    code: dict[str, str]
    image_shape: list[int] | None
    classes: list[str] | None
    is_trained_here: bool
    weights: str


@dataclass(frozen=True)
class Inputs:
    """What a job scores.

    Attributes:
        outputs: How many logits the model gives.
        source: The network that a transfer attack is made on.
        notes: On the data, to show. `warnings` go into the result too.
    """

    model: LoadedModel
    images: NamedSplit
    outputs: int
    source: nn.Module | None
    notes: tuple[str, ...]
    warnings: list[str]


def load_inputs(config: EvalConfig) -> Inputs:
    model, warnings = _load_model(config), list[str]()
    split, splits = _load_split(config, model, warnings.append)
    with untouched(model.network.cpu()):
        outputs = count_classes(model.network, split[torch.tensor([0])], torch.zeros(1))
    images = _in_model_order(split, splits.classes, model.classes, outputs, warnings.append)
    source = load_model(str(config.arguments["source"])) if config.arguments["suite"] == "transfer" else None
    return Inputs(model, images, outputs, source, tuple(splits.notes), warnings)


def _load_model(config: EvalConfig) -> LoadedModel:
    is_saved, checkpoint = config.model["kind"] == "saved", config.checkpoint
    weights = config.weights or "averaged"
    saved = None if checkpoint is None else read_saved_model(checkpoint, infer=is_saved, weights=weights)
    origin = "loaded weights"
    if is_saved and saved is not None:
        model, name, code = saved.build(**spec_changes(config.model)), str(checkpoint), {}
    else:
        named = parse_model(config.model)
        assert not isinstance(named, SpecModel)  # The config refuses those.
        model, name, code = named.build(pretrained=saved is None), checkpoint or named.label, named.source()
        if named.retrofit is not None:
            model = named.retrofit.apply(model, saved.header.get("image_shape") if saved else None)
        if saved is not None:
            model = load_into(model, saved)
        else:
            origin = named.weights(pretrained=True)
    model = as_module(model)
    header, sized = saved.header if saved else {}, getattr(model, "spec", model)
    channels, size = getattr(sized, "in_chans", None), getattr(sized, "input_size", None)
    shape = header.get("image_shape", [channels, *size] if channels and size else None)
    return LoadedModel(model, name, code, shape, header.get("classes"), "epoch" in header, origin)


def _as_timm_would(config: EvalConfig, loaded: LoadedModel, warn: Warn) -> dict[str, object]:
    """A timm model's size, crop and interpolation, for the keys of a reader of files that nobody has set."""
    options, model = config.data.options, loaded.network
    if not isinstance(model, TimmClassifier) or loaded.is_trained_here or config.run:
        return {}
    cfg, size = cast(Any, model.network).pretrained_cfg, list(model.input_size)
    enlarged = [math.floor(side / (cfg.get("crop_pct") or DEFAULT_CROP_PCT)) for side in size]
    mode = cfg.get("crop_mode") or "center"
    resize = enlarged if mode == "squash" else enlarged[0]
    own = {"size": size, "resize": resize, "interpolation": cfg.get("interpolation") or "bicubic"}
    defaults = inspect.signature(config.data.reader).parameters
    unset = [
        key
        for key in own
        if key in options
        and key in defaults
        and options[key] in (None, defaults[key].default)
        and not only(config.command.overrides, f"data.{key}")
    ]
    if "size" not in unset:  # Its crop goes with its size.
        return {key: own[key] for key in unset if key == "interpolation"}
    if "resize" in unset and (
        mode == "border" or enlarged < size or (mode == "center" and len(set(size)) > 1)
    ):
        warn("timm pads or fits this model's images in a way of its own. Here they are resized and cropped.")
        own["resize"] = None
    return {key: own[key] for key in unset}


def _load_split(config: EvalConfig, loaded: LoadedModel, warn: Warn) -> tuple[Split, Splits]:
    """Where the data's keys leave the images' form open, it is the network's.

    Of a large split of files, a sample stays on disk, so that only its own images are ever decoded.
    """
    data, shape, name = config.data, loaded.image_shape, config.split
    wanted: dict[str, object] = {"channels": shape[0], "size": shape[1:]} if shape else {}
    if not loaded.is_trained_here:
        wanted["test_share"] = 1  # No run of ours held a part out for these weights.
    data = data.with_options(**_as_timm_would(config, loaded, warn))
    data = data.with_defaults(**wanted)
    listed = config.run.files if config.run and config.found and config.run.files.is_file() else None
    splits, gone = data.read(test_only=name == "test" and listed is None), set[str]()
    if listed:
        splits, _, gone = as_begun(splits, listed)
    if name == "val":
        splits = splits.with_validation(data.options["val_size"], data.options["split_seed"])
    split, skipped = splits.present()[name], SkippedFiles(gone, data.options["skip_unreadable"])
    samples = config.arguments["samples"]
    is_sampled = isinstance(samples, int) and max(samples, MOST_DECODED_IN_VAIN) < len(split)
    whole = split
    if skipped.files or skipped.skips or not is_sampled:
        split = skipped.for_scoring(split)
    if len(split) < len(whole):
        warn(f"Left out the files that are gone or unreadable: {some_of(skipped.among(whole))}.")
    if shape and list(split.image_shape[1:]) != list(shape[1:]):
        sides = *split.image_shape[1:], *shape[1:]
        warn("The images are {}×{} px, and the model was made for {}×{}. Set data.size.".format(*sides))
    for warning in narrow_range_warnings(split):
        warn(warning)
    # `_in_model_order` says how the classes were ordered.
    notes = [note for note in splits.notes if note not in order_notes(splits.classes)]
    if not _are_numbers(splits.classes):  # A reader makes up the numbers that lie between the labels.
        notes += missing_class_warnings({name: split}, splits.classes)
    splits = dataclasses.replace(splits, notes=tuple(notes))
    if config.found and not _is_the_runs(split, config.found, name):
        warn(f"The {name} images are not those that the run had, and may include ones that it trained on.")
    return split, splits


def _are_numbers(classes: list[str]) -> bool:
    return all(str(name).isdecimal() for name in classes)


def _is_the_runs(split: Split, found: Mapping[str, Any], name: str) -> bool:
    if found["data"][name] == split.fingerprint():
        return True
    if sampled := found.get("sampled", {}).get(name):
        return not isinstance(split.images, torch.Tensor) and sampled == split.fingerprint()
    return found["data"][name] == split.in_memory().fingerprint()


def _in_model_order(
    split: Split, classes: list[str], trained_on: list[str] | None, outputs: int, warn: Warn
) -> NamedSplit:
    """Number the labels as the model does. A folder with fewer classes would otherwise shift them all."""
    if trained_on is not None and set(classes) <= set(trained_on):
        numbers, names = [trained_on.index(name) for name in classes], trained_on
    elif all(name.isdecimal() and int(name) < outputs for name in classes):
        numbers, names = [int(name) for name in classes], list(map(str, range(outputs)))
        if numbers != sorted(numbers):
            warn("The class folders' names are taken as class numbers, and are not sorted as text.")
    elif len(classes) == outputs:
        if trained_on is not None:
            warn("The class names differ from the model's, so they are matched in sorted order.")
        for note in order_notes(classes):
            warn(note)
        return NamedSplit.of(split, classes)
    else:
        raise InputError(
            f"The data has {len(classes)} classes ({some_of(classes)}) and the model {outputs}, and their "
            "names do not say which is which. Name the classes by the model's numbers, from 0."
        )
    return NamedSplit.of(dataclasses.replace(split, labels=torch.tensor(numbers)[split.labels]), names)
