"""The public interface as plain data. Run this to add what is new to interface.json."""

import argparse
import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from lightning import Callback, LightningDataModule, LightningModule
from torch import nn

from lightning_modules.cli import COMMANDS
from lightning_modules.jobs import design
from lightning_modules.jobs.config import load_config
from ra_blocks.evaluation.suites import SUITES
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.models.presets import PRESETS
from ra_blocks.records.keys import flatten
from ra_blocks.search.algorithms import ALGORITHMS

RECORDED = Path(__file__).with_name("interface.json")
CONF = Path(__file__).parents[2] / "conf"
MODULES = [
    "ra_blocks",
    *(f"ra_blocks.{name}" for name in ("layers", "attacks", "search", "report")),
    "lightning_modules",
]
MODULES += [f"lightning_modules.{name}" for name in ("methods", "data", "callbacks", "metrics")]

_OTHERS = {name for base in (nn.Module, Callback, LightningDataModule, LightningModule) for name in dir(base)}

_PARTS = ("Saving", "Optimizing")  # Method is written in several files.

_INTERNAL = {
    *("on_checked", "gate", "score_with", "position", "on", "copy_for_attacks", "store_rows", "pgd", "check"),
    *("check_batches", "step_at", "formula", "attack_loss", "row", "only", "listed", "take"),
    *("sampled", "fits_in_memory", "Split:checksum"),
    *("fingerprint", "fingerprints", "present", "with_validation", "in_memory", "apply", "build", "sections"),
    *("init_non_persistent_buffers", "usual_objective"),
    *(f"Suite:{name}" for name in ("run", "metrics", "headline", "beside", "summary", "details", "variant")),
    *(
        "table_metrics",
        "metrics_layout",
        "remarks",
        "makes_own_batches",
        "for_evaluation",
        "uses_chosen_optimizer",
        "is_scheduled",
        "running_mean",
        "full_state_update",
        "higher_is_better",
        "is_differentiable",
    ),
}


def _arguments(value):
    """As `kind name=default`, in order."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [
        f"{p.kind.name.lower()} {p.name}"
        + ("" if p.default is p.empty else f"={p.default!r}".partition(" at 0x")[0])
        for p in inspect.signature(value).parameters.values()
        if p.name != "self"
    ]


def _python():
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            found[key] = _arguments(value)
            if not inspect.isclass(value) or value in seen:
                continue
            seen.add(value)
            if "var_keyword options" in found[key]:  # The keywords that it hands on to its parents.
                parents = [
                    parent for parent in value.__mro__[1:] if parent.__module__.startswith(tuple(MODULES))
                ]
                named = {a.partition("=")[0] for a in found[key]}
                for argument in (
                    a for parent in parents for a in _arguments(parent) if a.startswith("keyword")
                ):
                    found[key] += [argument] * (argument.partition("=")[0] not in named)
                    named.add(argument.partition("=")[0])
            fields = (
                [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            )
            inherited = [name for base in value.__mro__[1:] if base.__name__ in _PARTS for name in vars(base)]
            for member in (*fields, *vars(value), *inherited * (name == "Method")):
                if (
                    not member.startswith("_")
                    and member not in _OTHERS | _INTERNAL
                    and f"{name}:{member}" not in _INTERNAL
                ):
                    attribute = getattr(value, member, None)
                    is_method = inspect.isroutine(attribute) and callable(attribute)  # No cached property.
                    found[f"{key}:{member}"] = _arguments(attribute) if is_method else None
    return found


def _config_keys():
    choices = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]
    choices = [c for c in choices if not c.startswith(("shared", "cluster", "schedule=_"))] + [
        "model=spec",
        "model=nares",
    ]
    keys = {f"{name} {key}" for name in ("train", "eval", "search") for key in flatten(load_config(name, []))}
    for choice in choices:
        keys.add(f"train {choice}")
        if (group := choice.partition("=")[0]) not in ("experiment", "ablation"):
            keys |= {f"train {choice} {group}.{key}" for key in load_config("train", [choice])[group]}
    return keys | {f"design {key}" for key in design.KEYS}


def _flags():
    for name, command in COMMANDS.items():
        command.add_options(parser := argparse.ArgumentParser())
        yield from (f"ra {name} {flag}" for action in parser._actions for flag in action.option_strings)


def current():
    registries = {"model": PRESETS, "suite": SUITES, "algorithm": ALGORITHMS, "activation": ACTIVATIONS}
    choices = {f"{kind}={name}" for kind, names in registries.items() for name in names}
    return {"python": _python(), "words": sorted(_config_keys() | choices | set(_flags()))}


def breaks(before, now):
    """Why a call that was written for the arguments `before` could fail with those of `now`.

    A required argument may gain a default. `**options` may become the keywords that it took: the list
    has those beside it, so each is still held to its default.
    """
    required = [argument.partition("=")[0] for argument in now]
    is_spelled_out = any(a.startswith("keyword") for a in before[_position(before, "var_keyword") :])
    kept = {*now, *required, *(["var_keyword options"] if is_spelled_out else [])}
    old, new = ([a.partition("=")[0] for a in each if a.startswith("positional")] for each in (before, now))
    reasons = [f"lost or changed {argument}" for argument in before if argument not in kept]
    reasons += [f"needs {a}" for a in now if a not in before and "=" not in a and not a.startswith("var_")]
    return reasons + ["reordered"] * (new[: len(old)] != old)


def _position(arguments, kind):
    return next((i for i, argument in enumerate(arguments) if argument.startswith(kind)), len(arguments))


def merged(before, now):
    """The list with what is new added to it. Nothing that it had is removed or changed."""
    python = dict(before["python"])
    for name, arguments in now["python"].items():
        listed = python.get(name) or []
        known = {argument.partition("=")[0] for argument in listed}
        added = [argument for argument in arguments or [] if argument.partition("=")[0] not in known]
        python[name] = None if arguments is None else listed + added
    in_order = {name: python[name] for name in (*now["python"], *python)}
    return {"python": in_order, "words": sorted({*before["words"], *now["words"]})}


if __name__ == "__main__":
    RECORDED.write_text(json.dumps(merged(json.loads(RECORDED.read_text()), current()), indent=1) + "\n")
