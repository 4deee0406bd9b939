"""What `ra eval` evaluates: the network, and the images with their labels in its order."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from timm.data.constants import DEFAULT_CROP_PCT
from torch import nn

from lightning_modules.data import Split, Splits
from lightning_modules.data.image_files import SkippedFiles
from lightning_modules.data.image_folders import order_notes
from lightning_modules.data.splits import NamedSplit, missing_class_warnings, narrow_range_warnings
from lightning_modules.jobs.config.model import SpecModel, parse_model, spec_changes
from lightning_modules.jobs.evaluate.config import EvalConfig
from lightning_modules.jobs.train.file_list import as_begun
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.wrappers import as_module
from ra_blocks.models.loading import load_into, read_saved_model
from ra_blocks.models.timm_classifier import TimmClassifier

Warn = Callable[[str], None]
MOST_DECODED_IN_VAIN = 1000
"""A split of up to this many files is decoded whole, even where only a sample of it is scored."""


@dataclass(frozen=True)
class Subject:
    """A network, with what is known of the data that it expects.

    Attributes:
        name: The checkpoint or model, as typed.
        source: A checksum of its Python file, where it has one.
        is_trained_here: Whether its weights come from one of our runs.
        weights: Where its weights come from, in a few words.
    """

    model: nn.Module
    name: str
    source: dict[str, str]
    image_shape: list[int] | None
    classes: list[str] | None
    is_trained_here: bool
    weights: str


def load_subject(config: EvalConfig) -> Subject:
    is_saved, checkpoint = config.model["kind"] == "saved", config.checkpoint
    weights = config.weights or "averaged"
    saved = None if checkpoint is None else read_saved_model(checkpoint, infer=is_saved, weights=weights)
    origin = "loaded weights"
    if is_saved and saved is not None:
        model, name, source = saved.build(**spec_changes(config.model)), str(checkpoint), {}
    else:
        named = parse_model(config.model)
        assert not isinstance(named, SpecModel)  # The config refuses those.
        model, name, source = named.build(pretrained=saved is None), checkpoint or named.label, named.source()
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
    return Subject(model, name, source, shape, header.get("classes"), "epoch" in header, origin)


def _as_timm_would(config: EvalConfig, subject: Subject, warn: Warn) -> dict[str, object]:
    """A timm model's size, crop and interpolation, for the keys of a reader of files that nobody has set."""
    options, model = config.data.reader.options, subject.model
    if not isinstance(model, TimmClassifier) or subject.is_trained_here or config.run:
        return {}
    cfg, size = cast(Any, model.network).pretrained_cfg, list(model.input_size)
    enlarged = [math.floor(side / (cfg.get("crop_pct") or DEFAULT_CROP_PCT)) for side in size]
    mode = cfg.get("crop_mode") or "center"
    resize = enlarged if mode == "squash" else enlarged[0]
    own = {"size": size, "resize": resize, "interpolation": cfg.get("interpolation") or "bicubic"}
    defaults = inspect.signature(config.data.reader.locate()).parameters
    unset = [
        key
        for key in own
        if key in options
        and key in defaults
        and options[key] in (None, defaults[key].default)
        and f"data.{key}" not in config.typed
    ]
    if "size" not in unset:  # Its crop goes with its size.
        return {key: own[key] for key in unset if key == "interpolation"}
    if "resize" in unset and (
        mode == "border" or enlarged < size or (mode == "center" and len(set(size)) > 1)
    ):
        warn("timm pads or fits this model's images in a way of its own. Here they are resized and cropped.")
        own["resize"] = None
    return {key: own[key] for key in unset}


def load_split(config: EvalConfig, subject: Subject, warn: Warn) -> tuple[Split, Splits]:
    """Where the data's keys leave the images' form open, it is the network's.

    Of a large split of files, a sample stays on disk, so that only its own images are ever decoded.
    """
    data, shape, name = config.data, subject.image_shape, config.split
    wanted: dict[str, object] = {"channels": shape[0], "size": shape[1:]} if shape else {}
    if not subject.is_trained_here:
        wanted["test_share"] = 1  # No run of ours held a part out for these weights.
    data = data.with_options(**_as_timm_would(config, subject, warn))
    data = data.with_defaults(**wanted)
    listed = config.run.files if config.run and config.found and config.run.files.is_file() else None
    splits, gone = data.read(test_only=name == "test" and listed is None), set[str]()
    if listed:
        splits, _, gone = as_begun(splits, listed)
    if name == "val":
        splits = splits.with_validation(data.val_size, data.split_seed)
    split, sieve = splits.present()[name], SkippedFiles(gone, data.skip_unreadable)
    samples = config.arguments["samples"]
    is_sampled = isinstance(samples, int) and max(samples, MOST_DECODED_IN_VAIN) < len(split)
    whole = split
    if sieve.files or sieve.skips or not is_sampled:
        split = sieve.for_scoring(split)
    if len(split) < len(whole):
        warn(f"Left out the files that are gone or unreadable: {some_of(sieve.among(whole))}.")
    if shape and list(split.image_shape[1:]) != list(shape[1:]):
        sides = *split.image_shape[1:], *shape[1:]
        warn("The images are {}×{} px, and the model was made for {}×{}. Set data.size.".format(*sides))
    for caution in narrow_range_warnings(split):
        warn(caution)
    # `in_model_order` says how the classes were ordered.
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


def in_model_order(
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
