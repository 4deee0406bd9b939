"""What `ra eval` evaluates: its config, the network, and the images with their labels in that one's order."""

import dataclasses
import inspect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from pydantic import InstanceOf, PlainValidator
from timm.data.constants import DEFAULT_CROP_PCT
from timm.utils import natural_key
from torch import nn

import lightning_modules.data
from lightning_modules.data import Split, Splits, read_folder
from lightning_modules.data.fingerprints import Seen, Use
from lightning_modules.data.image_files import SkippedFiles, flatten, open_image
from lightning_modules.data.image_folders import check_classes
from lightning_modules.data.leaks import fingerprints_of, only_where, unseen
from lightning_modules.data.splits import NamedSplit, Resized
from lightning_modules.jobs.compose import load_config
from lightning_modules.jobs.config import Devices
from lightning_modules.jobs.datasets import DataConfig, as_begun, seen_by
from lightning_modules.jobs.networks import PythonModel, SpecModel, TimmModel, parse_model, spec_changes
from lightning_modules.jobs.overrides import Command, key_of, only, typed_path
from lightning_modules.jobs.sections import Section, Text, Values, escaped, import_modules
from ra_blocks.attacks.norms import DEFAULT_NORM, parse_eps, usual_budgets
from ra_blocks.core.arguments import check_choice, check_mapping, check_size, some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import existing_file
from ra_blocks.core.folders import RunFolder
from ra_blocks.core.guard import untouched
from ra_blocks.core.tensor_files import read_array
from ra_blocks.evaluation.suites import SUITES, create_suite
from ra_blocks.evaluation.wrappers import as_module, with_classes
from ra_blocks.models.class_names import class_namings
from ra_blocks.models.loading import SavedModel, load_into, load_model, read_saved_model, weights_file
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.records.reading import read_config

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
_SUITE_OPTIONS = ("steps", "step_size", "restarts", "loss", "attack", "attack_args", "limit")
_FOLDER_KEYS = ("train_dir", "val_dir", "test_dir")
_OPTIONAL_KEYS = ("classes", "bits", "group", *_FOLDER_KEYS)
"""Keys of `data` that a config may lack. Left at null, they are no part of a result's identity."""
_DECODING_KEYS = ("size", "resize", "interpolation", "channels")
_BUILT_IN_READERS = {
    f"lightning_modules.data.{name}" for name in lightning_modules.data.__all__ if "read_" in name
}


def compose_eval(command: Command) -> Values:
    """The config of one job, in which a run's own data, budget and seed are the defaults.

    It adds the checkpoint's `run`, and the checksums that the run `found` if the data is its own.
    """
    # These apply to any data, and not every config has them.
    open_keys = [f"data.{key}" for key in ("size", *_OPTIONAL_KEYS)]
    overrides = [
        f"++{word.lstrip('+')}" if key_of(word) in open_keys and word[0] != "~" else word
        for word in command.overrides
    ]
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
        return values | defaults | {"data": _without_unset(values["data"]), "run": None, "trained": None}

    trained = read_config(run.config)
    try:
        data, defaults = trained["data"], {**trained["eval"], "seed": trained["seed"]}
        reader, _ = data["_target_"], trained["found"]["data"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{run.config} is not a whole run config ({error!r}).") from None
    if not only(overrides, "data"):
        if str(reader) not in _BUILT_IN_READERS:
            raise InputError(
                f"{run.path} read its data with {reader}, and code that a file names is never run. "
                "Name the data yourself, with data=NAME and --config-dir."
            )
        own = data | {"classes": None}  # The checkpoint has them.
        if (root := typed_path(overrides, "data.root")) is not None:  # The run's folders may not be in it.
            folders = {key: Path(str(data[key])) for key in _FOLDER_KEYS if data.get(key) is not None}
            if any(f.is_absolute() or not (Path(root).expanduser() / f).is_dir() for f in folders.values()):
                own |= dict.fromkeys(folders)
        ConfigStore.instance().store(group="data", name="run", node=escaped(own))
        overrides = ["data=run", *overrides]
    values = load_config("eval", overrides, command.config_dir)
    # A budget of another norm is none. `_arguments` refuses that, if the suite needs one.
    inherited = ("eps", "norm", "seed") if values["norm"] in (None, defaults["norm"]) else ("seed",)
    values |= {key: defaults[key] for key in inherited if values[key] is None}
    return values | {"data": _without_unset(values["data"]), "run": str(run.path), "trained": trained}


def _without_unset(data: Values) -> Values:
    return {key: value for key, value in data.items() if value is not None or key not in _OPTIONAL_KEYS}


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
    arguments |= {key: values[key] for key in ("random_draws", "target", "mask") if values[key] is not None}
    if not suite.has_budget:
        return arguments | {"eps": None}
    if isinstance(values["eps"], list):
        raise InputError("eps is one budget. List the others as budgets=[2/255,4/255].")
    if values["eps"] is None:
        norm = values["norm"]
        usual = "as in eps=8/255" if norm == DEFAULT_NORM else f"such as {usual_budgets(norm)}"
        if values["trained"]:
            raise InputError(f"The run's eps is of another norm. With norm={norm}, set eps too, {usual}.")
        data = "" if "_target_" in values["data"] else ", and name the data, as in data=cifar10"
        raise InputError(f"These weights come without a run folder, so set the budget too, {usual}{data}.")
    return arguments | {"eps": parse_eps(values["eps"], values["norm"], is_masked="mask" in arguments)}


class EvalConfig(Section):
    """`conf/eval.yaml` says what the keys do.

    Attributes:
        model: The `model` group, whose kind is `saved` where the checkpoint describes its own network.
        run: The run that the checkpoint lies in.
        trained: That run's config.
        arguments: The keywords of `evaluate` that decide the result.
    """

    command: InstanceOf[Command]
    imports: Any
    checkpoint: Text | None
    weights: Text | None
    model: Values
    run: InstanceOf[RunFolder] | None
    trained: Values | None
    data: Annotated[DataConfig, PlainValidator(DataConfig.parse)]
    split: Literal["test", "val"]
    arguments: Values
    compile: bool
    save_adversarial: bool | Literal["png"]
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

    def is_set(self, key: str) -> bool:
        """Whether the user gave this key of the data, by an override or in a config of their own."""
        usual = inspect.signature(self.data.reader).parameters.get(key)
        is_own = usual is not None and self.data.options.get(key) not in (None, usual.default)
        return is_own or bool(only(self.command.overrides, f"data.{key}"))


@dataclass(frozen=True)
class LoadedModel:
    """A network, with what is known of the data that it expects.

    Attributes:
        name: The checkpoint or model, as typed.
        code: A checksum of its Python file, where it has one.
        is_sized: Whether `image_shape` is that of its training, and not just its architecture's default.
        header: That of its checkpoint.
        weights: Where its weights come from, in a few words.
    """

    network: nn.Module
    name: str
    code: dict[str, str]
    image_shape: list[int] | None
    is_sized: bool
    header: Mapping[str, Any]
    weights: str

    @property
    def is_trained_here(self) -> bool:
        return "epoch" in self.header


@dataclass(frozen=True)
class Inputs:
    """What a job scores.

    Attributes:
        outputs: How many logits the model gives.
        source: The network that a transfer attack is made on.
        aim: The `target` as class numbers and the `mask` as a tensor, if they were given.
        notes: On the data, to show. `warnings` go into the result too.
    """

    model: LoadedModel
    images: NamedSplit
    outputs: int
    source: nn.Module | None
    aim: dict[str, Any]
    notes: tuple[str, ...]
    warnings: list[str]


def load_inputs(config: EvalConfig, device: torch.device) -> Inputs:
    model = _load_model(config)
    split, splits, warnings = _load_split(config, model)
    with untouched(model.network.to(device)):  # Code that keeps `.cuda()` constants runs nowhere else.
        _, outputs = with_classes(model.network, split[torch.tensor([0])].to(device), torch.zeros(1))
    namings = class_namings(model.network, model.header.get("classes"), outputs)
    given = None if _is_for_reader(config.data, "classes") else config.data.options.get("classes")
    images = _in_model_order(split, splits.classes, namings, given, outputs)
    source = load_model(str(config.arguments["source"])) if config.arguments["suite"] == "transfer" else None
    aim = _aim(config.arguments, images.class_names)
    return Inputs(model, images, outputs, source, aim, tuple(splits.notes), warnings)


def _aim(arguments: Values, names: Sequence[str]) -> dict[str, Any]:
    """A target may be a class's name. A mask is a `.npy` file, or a picture that is white where it allows."""

    def number(given: object) -> object:
        return names.index(check_choice("target", given, names)) if isinstance(given, str) else given

    aim: dict[str, Any] = {}
    if (target := arguments.get("target")) is not None:
        if str(target).endswith(".npy"):
            target = np.array(read_array(target))
        aim["target"] = list(map(number, target)) if isinstance(target, list) else number(target)
    if str(file := arguments.get("mask")).endswith(".npy"):
        aim["mask"] = np.array(read_array(str(file)))
    elif file is not None:
        with open_image(existing_file(str(file), "The mask"), file) as picture:
            aim["mask"] = np.asarray(flatten(picture, 1)) > 127
    return aim


def build_named(section: Values, saved: SavedModel | None) -> tuple[nn.Module, TimmModel | PythonModel]:
    """The network of `model=timm` or `model=python`, ready for the `saved` weights, and its config."""
    named = parse_model(section)
    assert not isinstance(named, SpecModel)  # The commands refuse those.
    model: nn.Module = named.build(pretrained=saved is None)
    header = saved.header if saved else {}
    if named.retrofit:
        fitted = named.retrofit.model_copy(update={"strides": "unstrided" in header})
        model = fitted.apply(model, header.get("image_shape"))
    return model, named


def _load_model(config: EvalConfig) -> LoadedModel:
    is_saved, checkpoint = config.model["kind"] == "saved", config.checkpoint
    weights = config.weights or "averaged"
    saved = None if checkpoint is None else read_saved_model(checkpoint, infer=is_saved, weights=weights)
    origin = "loaded weights"
    if is_saved and saved is not None:
        model, name, code = saved.build(**spec_changes(config.model)), str(checkpoint), {}
    else:
        model, named = build_named(config.model, saved)
        name, code = checkpoint or named.label, named.source()
        if saved is not None:
            model = load_into(model, saved)
        else:
            origin = named.weights(pretrained=True)
    model = as_module(model)
    header, sized = saved.header if saved else {}, getattr(model, "spec", model)
    channels, size = getattr(sized, "in_chans", None), getattr(sized, "input_size", None)
    shape = header.get("image_shape", [channels, *size] if channels and size else None)
    is_sized = saved is None or "image_shape" in header
    return LoadedModel(model, name, code, shape, is_sized, header, origin)


def _as_timm_would(config: EvalConfig, loaded: LoadedModel) -> dict[str, object]:
    """A timm model's size, crop and interpolation, for the keys of a reader of files that nobody has set."""
    model = loaded.network
    if not isinstance(model, TimmClassifier) or loaded.is_trained_here or config.run:
        return {}
    cfg, size = cast(Any, model.network).pretrained_cfg, list(model.input_size)
    enlarged = [math.floor(side / (cfg.get("crop_pct") or DEFAULT_CROP_PCT)) for side in size]
    mode = cfg.get("crop_mode") or "center"
    resize = enlarged if mode == "squash" else enlarged[0]
    own = {"size": size, "resize": resize, "interpolation": cfg.get("interpolation") or "bicubic"}
    unset = [
        key for key in own if key in config.data.options and config.data.takes(key) and not config.is_set(key)
    ]
    if "size" not in unset:  # Its crop goes with its size.
        return {key: own[key] for key in unset if key == "interpolation"}
    if "resize" in unset and mode == "center" and enlarged == size and len(set(size)) > 1:
        own["resize"] = None
    elif "resize" in unset and (
        mode == "border" or enlarged < size or (mode == "center" and len(set(size)) > 1)
    ):
        raise InputError(
            "timm pads or fits this model's images in a way that ra-blocks lacks. To resize and crop them "
            "instead, set data.resize=null."
        )
    return {key: own[key] for key in unset}


def _is_for_reader(data: DataConfig, key: str) -> bool:
    """`size` and `classes` are the evaluation's own keys, unless a reader has another use for them."""
    return data.takes(key) and not (key == "classes" and data.reader is read_folder)


def _fitted_to_model(config: EvalConfig, loaded: LoadedModel) -> DataConfig:
    """Where the data's keys leave the images' form open, it is the network's."""
    data, shape = config.data, loaded.image_shape
    options = {
        k: v for k, v in data.options.items() if k not in ("size", "classes") or _is_for_reader(data, k)
    }
    usual = None if config.is_set("size") else options.get("size")
    if shape and loaded.is_sized and usual and list(check_size("data.size", usual)) != list(shape[1:]):
        options["size"] = None
        if "resize" in options and not config.is_set("resize"):  # It went with the other size.
            options["resize"] = None
    trained_with = config.trained["data"] if config.trained else {"resize": None}
    if data.takes("bits") and options.get("bits") is None:
        # Without a record, weights that were trained on files had all 16 bits scaled to 8.
        had_all = loaded.is_trained_here and "seen" not in loaded.header and "resize" in trained_with
        if bits := loaded.header.get("bits", 16 if had_all else None):
            options["bits"] = bits
    data = DataConfig(options | _as_timm_would(config, loaded))
    return data.with_defaults(channels=shape[0], size=shape[1:]) if shape else data


def _load_split(config: EvalConfig, loaded: LoadedModel) -> tuple[Split, Splits, list[str]]:
    """The images to score, the data that they are from, and warnings."""
    data, trained, warnings = _fitted_to_model(config, loaded), config.trained, list[str]()
    own = None
    if trained and "seen" not in loaded.header and trained["data"]["_target_"] == data.options["_target_"]:
        own = _as_the_run_had(config, data, trained)
    if own is None:
        is_files = data.reader is read_folder or data.takes("labels")
        seen = seen_by(loaded.header, config.run) if is_files or "seen" in loaded.header else None
        own = _unseen_split(config, data, seen) if seen else _any_split(config, data, loaded, warnings)
    split, splits = own
    return _at_model_size(config, loaded, split), splits, warnings


def _to_score(
    config: EvalConfig, split: Split, splits: Splits, gone: set[str] | None = None
) -> tuple[Split, Splits]:
    """Of a large split of files, a sample stays on disk, so that only its own images are ever decoded."""
    skipped = SkippedFiles(gone or set(), config.data.options["skip_unreadable"])
    samples = config.arguments["samples"]
    is_sampled = isinstance(samples, int) and max(samples, MOST_DECODED_IN_VAIN) < len(split)
    kept = skipped.for_scoring(split) if skipped.files or skipped.skips or not is_sampled else split
    if len(kept) < len(split):
        note = f"Left out the files that are gone or unreadable: {some_of(skipped.among(split))}."
        splits = dataclasses.replace(splits, notes=(*splits.notes, note))
    return kept, splits


def _named_split(config: EvalConfig, data: DataConfig, listed: Path | None = None) -> tuple[Split, Splits]:
    splits, gone = data.read(test_only=config.split == "test" and listed is None), set[str]()
    if listed:
        splits, _, gone = as_begun(splits, listed)
    if config.split == "val":
        splits = splits.with_validation(data.options["val_size"], data.options["split_seed"])
    return _to_score(config, splits.present()[config.split], splits, gone)


def _as_the_run_had(config: EvalConfig, data: DataConfig, trained: Values) -> tuple[Split, Splits] | None:
    """The split of a run that kept no fingerprints, if it is that or else is safe to score."""
    assert config.run
    name, found = config.split, trained["found"]
    listed = config.run.files if config.run.files.is_file() else None
    if data.reader is read_folder:
        try:
            split, splits = _named_split(config, data.by_position(), listed)
        except InputError:  # It is another folder, and reading it in today's way will say what is wrong.
            return None
        return (split, splits) if _is_the_runs(split, found, name) else None
    if data.options["_target_"] not in _BUILT_IN_READERS:
        split, splits = _named_split(config, data, listed)
        return (split, splits) if _is_the_runs(split, found, name) else None

    changed = [key for key, value in trained["data"].items() if data.options.get(key) != value]
    dividing = ("split_seed", "val_size") if name == "val" else ["split_seed"] * data.takes("split_seed")
    if key := next((key for key in dividing if key in changed), None):
        raise InputError(
            f"With another data.{key}, {name} would hold images that the run trained on. Leave it out."
        )
    split, splits = _named_split(config, data, listed)
    is_comparable = not set(changed) & {*_DECODING_KEYS, "cifar10_1"}
    if name == "val" and is_comparable and not _is_the_runs(split, found, name):
        raise InputError(
            "The training images have changed, so those held out now would include some that the run "
            "trained on. Restore them, or score split=test."
        )
    return split, splits


def _unseen_split(config: EvalConfig, data: DataConfig, seen: Seen) -> tuple[Split, Splits]:
    """Every image that the run has not seen or, for validation, that it has not trained on."""
    name, skips = config.split, data.options["skip_unreadable"]
    if data.reader is read_folder and not only(config.command.overrides, "data.test_share"):
        data = data.with_options(test_share=1)
    splits = data.read(test_only=name == "test")
    if name == "test":
        split, is_free = splits.test, unseen(splits.test, seen, Use.TRAIN, Use.VAL, skips=skips)
    elif splits.val:
        split = splits.val
        is_free = ~seen.resembles(fingerprints_of(split, skips=skips), split.labels.numpy(), Use.TRAIN)
    else:
        split = splits.train or splits.test
        is_free = seen.has(fingerprints_of(split, skips=skips), Use.VAL)
        if not is_free.any():
            raise InputError(f"{split.origin} has none of the run's validation images. Score split=test.")
        return _to_score(config, only_where(split, is_free, f"held out of {split.origin}"), splits)
    if not is_free.any():
        raise InputError(
            f"The network was trained or validated on every image of {split.origin}, or on a near copy. "
            "Name a folder with other images."
        )
    if not is_free.all():
        note = (
            f"Left out {(~is_free).sum():,} image(s) that the run did not hold out, or that resemble those."
        )
        splits = dataclasses.replace(splits, notes=(*splits.notes, note))
        split = only_where(split, is_free, f"held out of {split.origin}")
    return _to_score(config, split, splits)


def _any_split(
    config: EvalConfig, data: DataConfig, loaded: LoadedModel, warnings: list[str]
) -> tuple[Split, Splits]:
    """The split for weights whose training images are not known."""
    reader = config.trained and config.trained["data"]["_target_"]
    if data.reader is not read_folder:
        if reader == data.options["_target_"]:
            warnings.append(
                f"The {config.split} images are not those that the run had, and may include ones that it "
                "trained on."
            )
        return _named_split(config, data)
    is_typed = bool(only(config.command.overrides, "data.test_share"))
    if reader == data.options["_target_"] and not (is_typed and data.options["test_share"] == 1):
        assert config.trained
        raise InputError(
            f"{config.trained['data']['root']} is no longer as the run had it, so its training images are "
            "not known. Restore that folder. If all images to score are new to it, set data.test_share=1."
        )
    if config.run and config.split == "test" and not is_typed:
        data = data.with_options(test_share=1 if reader in _BUILT_IN_READERS else None)
    elif not loaded.is_trained_here:
        data = data.with_defaults(test_share=1)  # No run of ours held a part out for these weights.
    is_divided = loaded.is_trained_here and data.options.get("test_share") not in (None, 1)
    return _named_split(config, data.by_position() if is_divided else data)


def _is_the_runs(split: Split, found: Mapping[str, Any], name: str) -> bool:
    if found["data"][name] == split.fingerprint():
        return True
    if sampled := found.get("sampled", {}).get(name):
        return not isinstance(split.images, torch.Tensor) and sampled == split.fingerprint()
    return found["data"][name] == split.in_memory().fingerprint()


def _at_model_size(config: EvalConfig, loaded: LoadedModel, split: Split) -> Split:
    """A reader without a `size` gives its images as they are stored, which may not be the model's size."""
    own, wanted = split.image_shape[1:], config.data.options.get("size")
    if config.data.takes("size"):
        return split
    if wanted is not None:
        size = check_size("data.size", wanted)
        return split if size == own else dataclasses.replace(split, images=Resized(split.images, size))
    if loaded.is_sized and loaded.image_shape and (made_for := tuple(loaded.image_shape[1:])) != own:
        keys = [f"data.size={h}" if h == w else f"'data.size=[{h},{w}]'" for h, w in (made_for, own)]
        raise InputError(
            "The images are {}×{} px, and the model was made for {}×{}. ".format(*own, *made_for)
            + f"Set {keys[0]} to resize them and attack those, or {keys[1]} to score them as they are."
        )
    return split


def _plain(name: object) -> str:
    """A class's name without its case, separators and leading zeros."""
    words = re.findall(r"[^\s_-]+", str(name).casefold())
    return " ".join(str(int(word)) if word.isdecimal() else word for word in words)


def _numbers_by_name(classes: list[str], namings: list[list[str]]) -> dict[str, int]:
    """The output of each of the `classes` that has exactly one, in the first naming that knows it."""
    numbers: dict[str, int] = {}
    spellings: list[Callable[[str], list[str]]] = [
        lambda name: [name],
        lambda name: [_plain(name)],
        lambda name: [_plain(synonym) for synonym in name.split(",")],
    ]
    for spelt, naming in itertools.product(spellings, namings):
        known = defaultdict(set)
        for number, name in enumerate(naming):
            for spelling in spelt(str(name)):
                known[spelling].add(number)
        for name in classes:
            if len(spelt(name)) == 1 and len(found := known[spelt(name)[0]]) == 1:
                numbers.setdefault(name, *found)
    return numbers


def _in_model_order(
    split: Split, classes: list[str], namings: list[list[str]], given: object, outputs: int
) -> NamedSplit:
    """Number the labels as the model does. A folder with fewer classes would otherwise shift them all."""
    classes = list(map(str, classes))
    if given is not None:
        namings = [check_classes(given)]
        if len(namings[0]) != outputs:
            raise InputError(f"data.classes has {len(namings[0])} names, and the model {outputs} outputs.")
    present = [classes[label] for label in split.labels.unique().tolist()]
    numbers = _numbers_by_name(present, namings)
    names = list(map(str, namings[0] if namings else range(outputs)))
    unknown = [name for name in present if name not in numbers]
    is_numbered = all(name.isdecimal() and int(name) < outputs for name in classes)
    if unknown and is_numbered and given is None and not (namings and all(map(str.isdecimal, names))):
        numbers = {name: int(name) for name in present}
    elif unknown and not namings and len(classes) == outputs and _has_one_order(classes):
        return NamedSplit.of(split, classes)
    elif unknown:
        theirs = f"the model's are {some_of(names)}" if namings else f"the model has {outputs} outputs"
        raise InputError(
            f"The data has the classes {some_of(unknown)}, {theirs}, and their names do not say which is "
            "which. List the data's names in the order of the outputs, as data.classes=[FIRST,SECOND,...] or "
            "in a file as data.classes=FILE. Any name will do for a class that the data lacks."
        )
    labels = torch.tensor([numbers.get(name, -1) for name in classes])[split.labels]
    return NamedSplit.of(dataclasses.replace(split, labels=labels), names)


def _has_one_order(classes: list[str]) -> bool:
    """Whether a reader has chosen this order, or all libraries sort so. Only some put 10 before 2."""
    return classes != sorted(classes) or classes == sorted(classes, key=natural_key)
