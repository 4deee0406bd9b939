"""What a job takes where the user said nothing.

Hydra lays files and overrides over each other key by key. Many values, though, are meant for another one: a
budget for its norm, a rate for its optimiser, a warm-up for its run's length. This module finds out what each
was given with, so that it does not outlast that.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, Self

import torch

from lightning_modules.jobs import compose
from lightning_modules.jobs.networks import RANDOM_WEIGHTS, PythonModel, model_choices, parse_model
from lightning_modules.jobs.overrides import Command, for_hydra, parse_overrides
from lightning_modules.jobs.sections import Values
from lightning_modules.methods.method import FINE_TUNING_WARMUP
from lightning_modules.methods.optimization import FINE_TUNING_OPTIMIZER
from ra_blocks.attacks.norms import usual_budgets
from ra_blocks.core.arguments import some_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder, SearchFolder
from ra_blocks.core.migrations import changed_defaults
from ra_blocks.core.text import read_yaml
from ra_blocks.models.timm_classifier import names_weights
from ra_blocks.models.weights import is_trained
from ra_blocks.records.configs import flatten, is_under
from ra_blocks.records.reading import read_config, read_record

IN_EPOCHS = ("method.eps_warmup_epochs", "method.awp_start_epoch")
"""The positions in a run that are not fractions of it."""
LENGTHS = ("trainer.max_epochs", "trainer.max_steps")

_FOR_ANY_METHOD = (*IN_EPOCHS, "method.awp_gamma")
_FINE_TUNING = {
    "method.eps_warmup_epochs": f"{FINE_TUNING_WARMUP:.0%}",
    "data.batch_size": 64,
    "data.pad_mode": "reflect",
    "trainer.precision": "auto",
}
_IN_UNITS_OF_THE_NORM = re.compile(r"(eval\.(.*\.)?)?eps|(eval|method)\.(.*\.)?step_size")
_MODELS_WITHOUT_SPEC = ("timm", "python")


@dataclasses.dataclass(frozen=True)
class Layer:
    """The dotted keys that one config file sets, or that were typed.

    Attributes:
        chosen: For an experiment, the choice from each group that it or an experiment beneath it makes.
        is_ours: Whether it is a file of `conf/`.
    """

    keys: Values
    chosen: dict[str, str] = dataclasses.field(default_factory=dict)
    is_ours: bool = False


@dataclasses.dataclass(frozen=True)
class Layers:
    """A job's config files in the order that Hydra merges them, and then all that was typed.

    Attributes:
        chosen: The job's choice from each group.
    """

    layers: list[Layer]
    chosen: dict[str, Any]

    @classmethod
    def of(cls, overrides: Sequence[str], config_dir: str | None) -> Self:
        listed = compose.defaults_list(overrides, config_dir)
        folders = [Path(str(resources.files(compose.CONF))), *([Path(config_dir)] if config_dir else [])]
        layers, chosen = [], dict[str, str]()
        for default in listed.defaults:
            name = str(default.config_path).removesuffix(".yaml")
            files = (folder / f"{name}.yaml" for folder in folders)
            if file := next(filter(Path.is_file, files), None):
                content = read_yaml(file)
            elif name.startswith("model/"):
                content = model_choices().get(name.removeprefix("model/"), {})
            else:  # One of Hydra's.
                continue
            if is_recipe := name.startswith("experiment/"):
                entries = [item for e in content.get("defaults", ()) if type(e) is dict for item in e.items()]
                chosen = chosen | {group.removeprefix("override /"): choice for group, choice in entries}
            keys = flatten(content, f"{default.package}." if default.package else "")
            layers.append(
                Layer(keys, chosen if is_recipe else {}, not file or file.is_relative_to(folders[0]))
            )
        typed = flatten({o.key_or_group: o.value() for o in parse_overrides(for_hydra(overrides))})
        return cls([*layers, Layer(typed)], listed.overrides.known_choices)

    def _until(self, key: str) -> list[Layer]:
        """The layers up to the last one that sets `key`."""
        last = max((index for index, layer in enumerate(self.layers) if key in layer.keys), default=-1)
        return self.layers[: last + 1]

    def given_with(self, key: str) -> Values:
        """All keys, as they stood where `key` got its value."""
        return {name: value for layer in self._until(key) for name, value in layer.keys.items()}

    def is_set_by_user(self, key: str) -> bool:
        return any(is_under(own, [key]) for layer in self.layers if not layer.is_ours for own in layer.keys)

    @property
    def typed(self) -> Values:
        return self.layers[-1].keys

    def _is_for_another(self, key: str, layer: Layer) -> bool:
        """Whether a recipe sets `key` for its own choice from that group, and the job has another."""
        group = key.partition(".")[0]
        own, taken = layer.chosen.get(group), self.chosen.get(group)
        if own is None or own == taken or key == group:
            return False
        if group == "model":  # Our own networks all take the same keys.
            return own in _MODELS_WITHOUT_SPEC or taken in _MODELS_WITHOUT_SPEC
        is_tuned = group in ("method", "optimizer", "schedule") and key not in _FOR_ANY_METHOD
        return is_tuned or key == "data.flip"

    def without_misfits(self) -> tuple[Self, set[str]]:
        """These layers without what a recipe meant for another choice, and the keys that it concerns."""
        kept = [
            dataclasses.replace(
                layer, keys={k: v for k, v in layer.keys.items() if not self._is_for_another(k, layer)}
            )
            for layer in self.layers
        ]
        keys = {
            key for all_, rest in zip(self.layers, kept, strict=True) for key in all_.keys - rest.keys.keys()
        }
        return dataclasses.replace(self, layers=kept), keys - self.typed.keys()


@dataclasses.dataclass(frozen=True)
class Settled:
    """A job's values, and what else is known once its layers have been seen.

    Attributes:
        is_former: Whether it belongs to work that an earlier release began, whose defaults it keeps.
        fine_tunes: Whether it takes the defaults for trained weights. Our recipes and papers' take none.
        lengths: For each key of `IN_EPOCHS` that a file sets, the `LENGTHS` that it was given with.
        refusals: Why it cannot be trained. Its config can be shown all the same.
    """

    values: Values
    is_former: bool = False
    fine_tunes: bool = False
    lengths: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    refusals: Sequence[str] = ()


def settle(values: Values, command: Command, sweep: Path | None = None) -> Settled:
    """`values` are what Hydra made of `command`, which is one job of `sweep` or a run by itself."""
    overrides, config_dir = command.overrides, command.config_dir
    if sweep is None:
        overrides = compose.expand_ablation(overrides, config_dir, multirun=False)
    layers = Layers.of(overrides, config_dir)
    begun = next(_begun_runs(values, sweep), None)
    if begun and (changed := changed_defaults(read_record(begun.config))):
        kept = [key for key in changed if not layers.is_set_by_user(key)]
        return Settled(_as_begun(values, kept, read_config(begun.config)), is_former=True)

    tuned, hydras_choices = Values(), layers.chosen
    is_ours = any(layer.is_ours and "recipe.source" in layer.keys for layer in layers.layers)
    if fine_tunes := not (is_ours or published_figures(values)) and _starts_trained(values):
        choices, tuned = _fine_tuning(layers, values["norm"])
        layers = Layers.of(overrides := [*choices, *overrides], config_dir)
    layers, misfits = layers.without_misfits()
    changes = {key: layers.given_with(key).get(key, compose.ABSENT) for key in misfits}
    changes |= _rates_of_other_optimizers(layers) | tuned
    if changes or layers.chosen != hydras_choices:
        values = compose.load_config("train", overrides, config_dir, changes) | {
            "output_dir": values["output_dir"]
        }
    if _asks_for_weights(values):
        values = values | {"model": values["model"] | {"pretrained": True}}

    is_search = sweep is not None and str(sweep) == values["output_dir"]
    refusals = [
        *_budgets_of_other_norms(values, layers),
        *([] if is_search else _open_network(values, layers)),
    ]
    return Settled(values, fine_tunes=fine_tunes, lengths=_lengths(layers), refusals=refusals)


def first_values(command: Command) -> Values:
    """What `--cfg` shows."""
    job = compose.first_command(command)
    return settle(compose.load_config("train", job.overrides, job.config_dir), job).values


def _begun_runs(values: Values, sweep: Path | None) -> Iterator[RunFolder]:
    """The job's own work, that which it extends, and that of the jobs which it will be compared with."""
    folders = [
        Path(str(path)).expanduser() for key in ("output_dir", "extend_from") if (path := values.get(key))
    ]
    others = (
        folder
        for parent in ([sweep, SearchFolder(sweep).trials] if sweep else ())
        for folder in parent.glob("*/")
    )
    for group in (folders, others):
        yield from (run for run in map(RunFolder, group) if os.path.isfile(run.config) and run.has_work)  # noqa: PTH113  Never raises.


def _as_begun(values: Values, keys: Sequence[str], record: Values) -> Values:
    """Earlier releases took Hydra's values as they were, so only what our own files say can differ."""
    for key in keys:
        group, _, name = key.rpartition(".")
        before, now = record.get(group) or {}, values.get(group) or {}
        is_alike = all(before.get(choice) == now.get(choice) for choice in ("_target_", "name"))
        if is_alike and name in before:
            values = values | {group: now | {name: before[name]}}
    return values


def _rates_of_other_optimizers(layers: Layers) -> Values:
    """Null stands for the optimiser's own default. Lookahead keeps that of the optimiser within it."""

    def name(key: str) -> str:
        return str(layers.given_with(key).get("optimizer.name")).lower().removeprefix("lookahead_")

    keys = ("optimizer.lr", "optimizer.weight_decay")
    return {key: None for key in keys if name(key) not in (name("optimizer.name"), "none")}


def _asks_for_weights(values: Values) -> bool:
    """Whether a timm model's name says which weights it has, and nothing else does."""
    model = values.get("model")
    if not isinstance(model, dict) or model.get("kind") != "timm" or model.get("pretrained") is not None:
        return False
    args = model["args"] if isinstance(model.get("args"), dict) else {}
    is_named = names_weights(str(model.get("name"))) or isinstance(args.get("pretrained_cfg"), str)
    return is_named and values.get("init_from") is None and not args.get("checkpoint_path")


def _starts_trained(values: Values) -> bool:
    """Only building a network of the user's own can tell."""
    model = values.get("model")
    if values.get("init_from") is not None or _asks_for_weights(values):
        return True
    if not isinstance(model, dict) or model.get("kind") not in _MODELS_WITHOUT_SPEC:
        return False
    named = parse_model(model)
    if not isinstance(named, PythonModel):
        return named.weights(pretrained=False) != RANDOM_WEIGHTS
    with torch.random.fork_rng(devices=[]), suppress(InputError):  # The job says what is wrong, in its turn.
        return is_trained(named.build())
    return False


def _fine_tuning(layers: Layers, norm: str) -> tuple[list[str], Values]:
    """The choices of groups and the values for trained weights, where no recipe or user has set others."""
    said = [layer for layer in layers.layers if layer.chosen or not layer.is_ours]
    keys = {key for layer in said for key in (*layer.keys, *layer.chosen)}
    choices, tuned = [], dict(_FINE_TUNING)
    # Keys that the default alone has, such as `optimizer.nesterov` or `method.steps`, choose that.
    if not keys & {"optimizer", "optimizer.name", "optimizer._target_", "optimizer.nesterov"}:
        choices.append(f"optimizer={FINE_TUNING_OPTIMIZER}")
    if not any(is_under(key, ["method"]) for key in keys - {*_FOR_ANY_METHOD, "method.label_smoothing"}):
        tuned["method.label_smoothing"] = 0.2
        if norm == "Linf":
            choices.append("method=sprint")
        else:  # Single-step training is defined for Linf only.
            tuned["method.steps"] = 3
    return choices, {key: value for key, value in tuned.items() if key not in keys}


def _norm_of(key: str, flat: Values) -> tuple[str, Any]:
    """The nearest `norm` above `key` that does not just refer to another, and its key."""
    while key:
        key = key.rpartition(".")[0]
        own = f"{key}.norm".lstrip(".")
        if not str(flat.get(own, "${")).startswith("${"):
            return own, flat[own]
    return "norm", None


def _budgets_of_other_norms(values: Values, layers: Layers) -> Iterator[str]:
    flat = flatten(values)
    for key in filter(_IN_UNITS_OF_THE_NORM.fullmatch, flat):
        given = layers.given_with(key)
        if given.get(key) == "${eps}" and key not in layers.typed and given.get("eval.norm") == "${norm}":
            given = flat | {"eval.norm": flat["norm"]}
        meant, (_, norm) = _norm_of(key, given)[1], _norm_of(key, flat)
        if flat[key] is None or meant in (None, norm) or "${norm}" in str(given.get(key)):
            continue
        remedy = f"set {key} too" + (
            f". Usual budgets are {usual_budgets(norm)}" if key.endswith("eps") else ""
        )
        yield f"{key}={flat[key]} is meant for {meant}. Under {norm}, {remedy}."


def published_figures(values: Values) -> Values:
    """Those of the recipe, for each network. A recipe that has any reproduces a paper."""
    recipe = values.get("recipe")
    return (recipe.get("published") if isinstance(recipe, dict) else None) or {}


def _open_network(values: Values, layers: Layers) -> Iterator[str]:
    """A paper's recipe at its full length is an attempt at its figures, and those are for some networks."""
    published = published_figures(values)
    deciding = ("model", "variant", *LENGTHS, "trainer.limit_train_batches")
    is_decided = any(is_under(key, deciding) for key in layers.typed) or any(
        "model" in layer.chosen or (layer.chosen and any(is_under(key, ["model"]) for key in layer.keys))
        for layer in layers.layers
    )
    if published and not is_decided:
        names = [name for name, figures in published.items() if figures]
        yield (
            f"experiment={layers.chosen['experiment']} names no network. Add one, as in model={names[0]}. "
            f"Its published figures are for {some_of(names, 8)}."
        )


def _lengths(layers: Layers) -> dict[str, tuple[Any, Any]]:
    """A position goes with the length that a file gave before it, or else with that which all files give.

    Our own trainer's length was not chosen for any position.
    """
    layers = Layers([layer for layer in layers.layers if layer.chosen or not layer.is_ours], layers.chosen)
    in_files = {key: value for layer in layers.layers[:-1] for key, value in layer.keys.items()}
    given = {key: in_files | layers.given_with(key) for key in IN_EPOCHS if key not in layers.typed}
    return {key: (keys.get(LENGTHS[0]), keys.get(LENGTHS[1], -1)) for key, keys in given.items()}
