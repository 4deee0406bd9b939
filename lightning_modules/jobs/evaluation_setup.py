"""What `ra eval` evaluates: the config, the network and the images, with a run's own as the defaults."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from hydra.core.config_store import ConfigStore
from torch import nn

import lightning_modules.data
from lightning_modules.data import Split, Splits
from lightning_modules.jobs import building, networks
from lightning_modules.jobs.config import Config, load_config
from lightning_modules.jobs.overrides import key_of
from lightning_modules.jobs.run_folder import RunFolder
from lightning_modules.jobs.specs import spec_changes
from ra_blocks.arguments import check_choice, some_of
from ra_blocks.errors import InputError
from ra_blocks.models.loading import load_model, read_saved_model, weights_file
from ra_blocks.records.folders import RunFolder as Names

Warn = Callable[[str], None]

_BUILT_IN_READERS = {
    f"lightning_modules.data.{name}" for name in lightning_modules.data.__all__ if "read_" in name
}


def _literal(value: Any) -> Any:
    """Keep OmegaConf from interpolating text that came from a file."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def load_eval_config(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """The config of `ra eval`. `run` and `found` are added where the checkpoint lies in a run folder."""
    overrides = [override.removeprefix("eval.") for override in overrides]
    if "data.batch_size" in map(key_of, overrides):
        raise InputError("data.batch_size is for training. Set batch_size.")
    checkpoint = load_config("eval", [o for o in overrides if key_of(o) == "checkpoint"])["checkpoint"]
    run = None if checkpoint is None else (r := Names.of_checkpoint(weights_file(str(checkpoint)))) and r.path
    if run is None:
        config = load_config("eval", overrides, config_dir)
        keys = list(map(key_of, overrides))
        if "data=folder" in overrides and config["split"] == "test" and "data.test_share" not in keys:
            config["data"]["test_share"] = None  # `load_split` decides, by whose weights they are.
        return config | {
            "norm": config["norm"] or "Linf",
            "seed": config["seed"] or 0,
            "run": None,
            "found": None,
        }

    trained = RunFolder(run).read_config()
    try:
        data, defaults = trained["data"], {**trained["eval"], "seed": trained["seed"]}
        is_built_in, found = data["_target_"] in _BUILT_IN_READERS, trained["found"]["data"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{RunFolder(run).config} is not a whole run config ({error!r}).") from None
    own_data = not any(key_of(override) == "data" for override in overrides)
    if own_data and not is_built_in:
        raise InputError(
            f"{run} read its data with {data['_target_']}, and code that a file names is never run. "
            "Name the data yourself, with data=NAME and --config-dir."
        )
    if own_data:
        ConfigStore.instance().store(group="data", name="run", node=_literal(data))
    config = load_config("eval", ["data=run", *overrides] if own_data else overrides, config_dir)
    if config["norm"] not in (None, defaults["norm"]) and config["eps"] is None:
        raise InputError(
            f"The run's eps is an {defaults['norm']} budget. With norm={config['norm']}, set eps too."
        )
    config |= {key: defaults[key] for key in ("eps", "norm", "seed") if config[key] is None}
    return config | {
        "run": str(run),
        "found": found if config["data"].get("_target_") == data["_target_"] else None,
    }


def load_network(config: Config) -> tuple[nn.Module, dict[str, Any]]:
    """The network, and what is known of the data that it expects: `classes` and `image_shape`."""
    model_config = config["model"]
    checkpoint = None if config["checkpoint"] is None else Path(str(config["checkpoint"]))
    kind = model_config["kind"]
    if kind in ("preset", "spec"):
        raise InputError(
            "A checkpoint describes its own network, so leave model= out, or use model=timm or python."
        )
    if kind == "saved" and checkpoint is None:
        raise InputError(
            "Name what to evaluate: checkpoint=RUN, model=timm model.name=NAME, or model=python."
        )

    model: Any
    saved = None if checkpoint is None else read_saved_model(checkpoint, infer=kind == "saved")
    if kind == "saved" and saved is not None:
        model = saved.build(**spec_changes(model_config))
    else:
        is_timm = check_choice("model.kind", kind, ("timm", "python")) == "timm"
        model = (
            networks.build_timm(model_config, pretrained=saved is None)
            if is_timm
            else networks.build_from_file(model_config)
        )
        if checkpoint is not None:
            load_model(checkpoint, into=model)
    source = getattr(model, "spec", model)
    shape = (
        [source.in_chans, *source.input_size]
        if hasattr(source, "in_chans") and hasattr(source, "input_size")
        else None
    )
    return model.eval(), {"image_shape": shape} | (saved.header if saved else {})


def load_split(config: Config, expected: dict[str, Any], warn: Warn) -> tuple[Split, Splits]:
    data = dict(config["data"])
    if "_target_" not in data:
        raise InputError("These weights come without a run folder, so name the data too, as in data=cifar10.")
    if shape := expected["image_shape"]:
        data |= {
            key: value
            for key, value in (("channels", shape[0]), ("size", shape[1:]))
            if data.get(key, 0) is None
        }
    if data.get("test_share", 0) is None and "epoch" not in expected:
        data["test_share"] = 1  # No run of ours trained these weights, so none held a part out.
    name = check_choice("split", config["split"], ("test", "val"))
    splits = building.read_splits(data if name == "val" else data | {"cifar10_1": None})
    if name == "val":
        splits = splits.with_validation(data["val_size"], data["split_seed"])
    split = splits.present()[name].in_memory()
    if shape and list(split.image_shape[1:]) != list(shape[1:]):
        sides = *split.image_shape[1:], *shape[1:]
        warn("The images are {}×{} px, and the model was made for {}×{}. Set data.size.".format(*sides))
    if config["found"] and config["found"][name] != split.fingerprint():
        warn(f"The {name} images are not those that the run had, and may include ones that it trained on.")
    return split, splits


def in_model_order(
    split: Split, classes: list[str], trained_on: list[str] | None, outputs: int, warn: Warn
) -> Split:
    """Number the labels as the model does. A folder with fewer classes would otherwise shift them all."""
    if trained_on is not None and set(classes) <= set(trained_on):
        numbers = [trained_on.index(name) for name in classes]
    elif all(name.isdecimal() and int(name) < outputs for name in classes):
        numbers = [int(name) for name in classes]
        if numbers != sorted(numbers):
            warn("The class folders are taken as class numbers, not in their order as text.")
    elif len(classes) == outputs:
        if trained_on is not None:
            warn("The class names differ from the model's, so they are matched in sorted order.")
        return split
    else:
        raise InputError(
            f"The data has {len(classes)} classes ({some_of(classes)}) and the model {outputs}, "
            "and their "
            "names do not say which is which. Name the classes by the model's numbers, from 0."
        )
    return dataclasses.replace(split, labels=torch.tensor(numbers)[split.labels])
