"""The typed config of `ra eval`, in which a run's own data, budget and seed are the defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hydra.core.config_store import ConfigStore
from torch import nn

import lightning_modules.data
from lightning_modules.jobs.config import Values, load_config
from lightning_modules.jobs.config.data import DataConfig
from lightning_modules.jobs.config.overrides import key_of, only
from lightning_modules.jobs.config.targets import import_modules
from lightning_modules.runtime.processes import Placement, place
from ra_blocks.attacks.norms import DEFAULT_NORM, parse_eps
from ra_blocks.core.arguments import check_bool, check_choice, check_mapping
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.suites import SUITES, create_suite
from ra_blocks.models.loading import weights_file
from ra_blocks.records.reading import read_config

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


def _literal(value: Any) -> Any:
    """Keep OmegaConf from interpolating text that came from a file."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def value_of(overrides: Sequence[str], key: str) -> str | None:
    """What the overrides make of a key whose default is null, before the rest of the config is known."""
    value = load_config("eval", typed)[key] if (typed := only(overrides, key)) else None
    return None if value is None else str(value)


def load_eval_config(overrides: Sequence[str], config_dir: str | None = None) -> Values:
    """The config of `ra eval`. It adds the keys that were `typed`, and the checkpoint's `run` and `found`."""
    overrides = [override.removeprefix("eval.") for override in overrides]
    keys = list(map(key_of, overrides))
    if "data.batch_size" in keys:
        raise InputError("data.batch_size is for training. Set batch_size.")
    checkpoint = value_of(overrides, "checkpoint")
    run = None if checkpoint is None else RunFolder.of_checkpoint(weights_file(checkpoint))
    if run is None:
        config = load_config("eval", overrides, config_dir)
        if "data=folder" in overrides and config["split"] == "test" and "data.test_share" not in keys:
            config["data"]["test_share"] = None  # `load_split` decides, by whose weights they are.
        return config | {
            "norm": config["norm"] or DEFAULT_NORM,
            "seed": config["seed"] or 0,
            "run": None,
            "found": None,
            "typed": keys,
        }

    trained = read_config(run.config)
    try:
        data, defaults = trained["data"], {**trained["eval"], "seed": trained["seed"]}
        is_built_in, found = data["_target_"] in _BUILT_IN_READERS, trained["found"]
        found = {"data": found["data"], "sampled": found.get("sampled", {})}
    except (KeyError, TypeError) as error:
        raise InputError(f"{run.config} is not a whole run config ({error!r}).") from None
    own_data = "data" not in keys
    if own_data and not is_built_in:
        raise InputError(
            f"{run.path} read its data with {data['_target_']}, and code that a file names is never run. "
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
        "run": str(run.path),
        "found": found if config["data"].get("_target_") == data["_target_"] else None,
        "typed": keys,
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


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """Plain data only, so that it can be sent to the job's other processes.

    Attributes:
        model: The `model` group, whose kind is `saved` where the checkpoint describes its own network.
        run: The run that the checkpoint lies in.
        found: That run's checksums of its splits, where the data is the run's own.
        arguments: The keywords of `evaluate` that decide the result.
        typed: The keys that the command set.
    """

    imports: str | Sequence[str]
    checkpoint: str | None
    weights: str | None
    model: Mapping[str, Any]
    run: RunFolder | None
    found: Mapping[str, Any] | None
    data: DataConfig
    split: str
    arguments: Mapping[str, Any]
    compile: bool
    save_adversarial: bool
    output_dir: Path | None
    trainer: Mapping[str, Any]
    typed: Sequence[str]

    @classmethod
    def parse(cls, values: Values) -> Self:
        import_modules(values["imports"])
        if values["model"]["kind"] not in ("saved", "timm", "python"):
            raise InputError(
                "A checkpoint describes its own network, so leave model= out, or use model=timm or python."
            )
        if values["model"]["kind"] == "saved" and values["checkpoint"] is None:
            raise InputError(
                "Name what to evaluate: checkpoint=RUN, model=timm model.name=NAME, or model=python."
            )
        arguments = _arguments(values)
        if "_target_" not in values["data"]:
            raise InputError(
                "These weights come without a run folder, so name the data too, as in data=cifar10."
            )
        return cls(
            imports=values["imports"],
            checkpoint=None if values["checkpoint"] is None else str(values["checkpoint"]),
            weights=None if values["weights"] is None else str(values["weights"]),
            model=values["model"],
            run=None if values["run"] is None else RunFolder(Path(values["run"])),
            found=values["found"],
            data=DataConfig.parse(values["data"]),
            split=check_choice("split", values["split"], ("test", "val")),
            arguments=arguments,
            compile=check_bool("compile", values["compile"]),
            save_adversarial=check_bool("save_adversarial", values["save_adversarial"]),
            output_dir=None if values["output_dir"] is None else Path(str(values["output_dir"])).expanduser(),
            trainer=values["trainer"],
            typed=values["typed"],
        )

    def place(self) -> Placement:
        return place(self.trainer["accelerator"], self.trainer["devices"], self.trainer["num_nodes"])
