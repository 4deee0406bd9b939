"""The work of `ra design`."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lightning_modules.jobs.networks import PythonModel
from lightning_modules.jobs.overrides import folder_name
from lightning_modules.jobs.sections import import_modules
from lightning_modules.runtime.console import say, show_table
from ra_blocks import NetworkSpec, allocate, cost, get_spec, roadmap, robustify
from ra_blocks.core.arguments import check_choice, parse_count
from ra_blocks.core.errors import InputError
from ra_blocks.design.principles import principles_met
from ra_blocks.models.cost import anatomy_of, measured_cost, spec_or_module
from ra_blocks.models.network import check_parameter_limit
from ra_blocks.models.presets import BASELINES, PRESETS, SHIPPED
from ra_blocks.models.spec import DATA_FIELDS
from ra_blocks.models.timm_classifier import names_weights
from ra_blocks.models.tracing import Anatomy

Design = NetworkSpec | Anatomy

_SOURCES = {
    "model": (),
    "spec": (),
    "file": ("function",),
    "robustify": ("match", "roadmap", "multiple", "function"),
    "params": ("macs", "stages", "block", "multiple"),
    "macs": ("stages", "block", "multiple"),
}
_ALWAYS = ("baseline", "output", "imports")
KEYS = (*_SOURCES, "match", "roadmap", "stages", "block", "multiple", "function", *_ALWAYS)


def _is_spec_file(name: str) -> bool:
    return name.endswith(".json") or Path(name).is_file()


def _named(name: str) -> NetworkSpec:
    return NetworkSpec.load(name) if _is_spec_file(name) else get_spec(SHIPPED.get(name, name))


def _subject(source: str, settings: dict[str, str], fields: dict[str, Any]) -> Design:
    """The network that was named. One that is not ours is built and traced."""
    name, data = settings[source], {key: fields[key] for key in ("in_chans", "num_classes") if key in fields}
    if source == "file" or name.endswith(".py"):
        found: NetworkSpec | nn.Module = PythonModel(
            file=name, function=settings.get("function", "build")
        ).build()
        data = {}
    elif source == "spec" or _is_spec_file(name):
        found = NetworkSpec.load(name)
    else:
        found = spec_or_module(name, **data)
    if isinstance(found, NetworkSpec):
        return found.replace(**fields)
    if unused := sorted(fields.keys() - {"input_size", *data}):
        raise InputError(f"model.{unused[0]} changes a spec, and {name} has none.")
    return anatomy_of(found, fields.get("input_size"))


def _designs(source: str, settings: dict[str, str], fields: dict[str, Any]) -> dict[str, Design]:
    """The networks to show, by name. The last is the answer."""
    numbers: dict[str, Any] = {
        k: parse_count(k, settings[k]) for k in ("params", "macs", "stages", "multiple") if k in settings
    }
    if source in ("params", "macs"):
        fields = {"block": settings.get("block", "basic"), **fields}
        return {"allocated": allocate(**numbers, **fields)}
    typed = settings[source]
    name, spec = Path(typed).stem if Path(typed).is_file() else typed, _subject(source, settings, fields)
    if source != "robustify":
        return {name: spec}
    size = None if isinstance(spec, NetworkSpec) else spec.trace.images.shape[1:]
    network = spec if isinstance(spec, NetworkSpec) else spec.trace.model
    options = {"match": settings.get("match", "params"), "input_size": size, **numbers}
    if check_choice("roadmap", settings.get("roadmap", "false").lower(), ("true", "false")) == "true":
        return {**roadmap(network, **options)}
    return {name: spec, "robustified": robustify(network, **options)}


def _baseline(name: str, spec: NetworkSpec, chosen: str | None) -> dict[str, NetworkSpec]:
    """The baseline named or published, else the preset of the same block that is nearest in parameters."""
    data = {field: getattr(spec, field) for field in DATA_FIELDS}
    peers = {
        peer: PRESETS[peer].replace(**data)
        for peer in PRESETS
        if not peer.startswith("ra_")
        and PRESETS[peer].block == spec.block
        and (PRESETS[peer].stem == "cifar") == (spec.stem == "cifar")
    }
    nearest = min(
        peers, key=lambda peer: abs(math.log(cost(peers[peer]).params / cost(spec).params)), default=None
    )
    chosen = chosen or BASELINES.get(name) or nearest
    baseline = chosen and _named(chosen).replace(**data)
    return {f"{chosen} (baseline)": baseline} if baseline and baseline != spec else {}


def _column(design: Design) -> dict[str, str]:
    if isinstance(design, NetworkSpec):
        size, stem, activation = cost(design), design.stem, design.activation
        block, groups = design.block, design.groups
    else:
        size, stem, activation = measured_cost(design), design.stem_kind, ", ".join(design.activations)
        last = design.stages[-1][-1] if design.stages else None
        block, groups = ("bottleneck", last.groups) if last and last.is_bottleneck else ("residual", 1)
    layout = {
        "block": block + (f", {groups} groups" if groups > 1 else ""),
        "depths": ", ".join(map(str, design.depths)),
        "widths": ", ".join(map(str, design.widths)),
        "stem": f"{stem}, {design.stem_width}",
        "SE ratio": str(design.se_ratio or "none"),
        "activation": activation,
    }
    return (
        (layout if design.depths else {})
        | {
            "parameters": f"{size.params:,}",
            "MACs": f"{size.macs:,}",
            "WD ratio": "none" if size.wd_ratio is None else f"{size.wd_ratio:.2f}",
        }
        | {principle: "yes" if met else "no" for principle, met in principles_met(design).items()}
    )


def _show(designs: Mapping[str, Design]) -> None:
    columns = {name: _column(spec) for name, spec in designs.items()}
    last = list(designs.values())[-1]
    if len(designs) > 3:
        shown = ("depths", "widths", "parameters", "MACs", "WD ratio")
        show_table(
            ["step", *shown], [[name, *(column[key] for key in shown)] for name, column in columns.items()]
        )
        say()
        first, *_, final = columns.items()
        columns = dict([first, final])
    if isinstance(last, NetworkSpec):
        title = f"{last.input_size[0]}×{last.input_size[1]} px, {last.num_classes} classes"
    else:
        title = "{}×{} px".format(*last.trace.images.shape[2:])
    show_table(
        [title, *columns],
        [[key, *(column[key] for column in columns.values())] for key in [*columns.values()][-1]],
    )
    say()


def run_design(settings: dict[str, str], fields: dict[str, Any]) -> None:
    import_modules(settings.get("imports", ()))
    source = next((key for key in _SOURCES if key in settings), None)
    if source is None:
        raise InputError(
            "Say what to design: model=NAME, spec=FILE, file=FILE.py, robustify=NAME, or params= and macs=."
        )
    if unused := sorted(settings.keys() - {source, *_SOURCES[source], *_ALWAYS}):
        raise InputError(f"{unused[0]}= does not go with {source}=. See `ra design --help`.")
    designs = _designs(source, settings, fields)
    name, spec = list(designs.items())[-1]
    if not isinstance(spec, NetworkSpec):
        if "output" in settings:
            raise InputError(f"{name} has no spec to write. For a Ra network of its size, use robustify=.")
        chosen = settings.get("baseline")
        _show(({f"{chosen} (baseline)": _named(chosen)} if chosen else {}) | designs)
        return

    typed = [f"{k}={v}" for k, v in (settings | fields).items() if k not in _ALWAYS]
    output = Path(settings.get("output", f"specs/{folder_name(typed)}.json")).expanduser()
    files = {output: spec}
    if len(designs) > 2:
        files |= {
            output.with_stem(f"{output.stem}-{i}-{step}"): s
            for i, (step, s) in enumerate(designs.items())
            if isinstance(s, NetworkSpec)
        }
    for path, content in files.items():
        check_parameter_limit(content)
        if path.exists() and NetworkSpec.load(path) != content:
            raise InputError(f"{path} holds another spec. Choose another output=, or remove it.")

    compared = source != "robustify" or "baseline" in settings
    _show((_baseline(name, spec, settings.get("baseline")) if compared else {}) | designs)
    for path, content in files.items():
        content.save(path)
        say(f"Wrote {path}")
    words = ["ra", "train", "model=spec", f"model.path={output}"]
    if (
        source == "model"
        and names_weights(name)
        and not _is_spec_file(name)
        and fields.keys() <= {*DATA_FIELDS}
    ):
        words.append(f"init_from={name}")
    say(f"Train it with: {shlex.join(words)}")
