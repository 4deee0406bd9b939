"""The work of `ra design`."""

import math
import shlex
from pathlib import Path
from typing import Any

from lightning_modules.jobs.config.naming import folder_name
from lightning_modules.jobs.config.targets import import_modules
from lightning_modules.runtime.console import say, show_table
from ra_blocks import NetworkSpec, allocate, cost, get_spec, roadmap
from ra_blocks.arguments import check_choice, parse_count
from ra_blocks.design.principles import principles_met
from ra_blocks.errors import InputError
from ra_blocks.models.presets import BASELINES, PRESETS

_SOURCES = {
    "model": (),
    "spec": (),
    "robustify": ("match", "roadmap", "multiple"),
    "params": ("macs", "stages", "block", "multiple"),
    "macs": ("stages", "block", "multiple"),
}
_ALWAYS = ("baseline", "output", "imports")
KEYS = (*_SOURCES, "match", "roadmap", "stages", "block", "multiple", *_ALWAYS)


def _named(name: str) -> NetworkSpec:
    return NetworkSpec.load(name) if name.endswith(".json") or Path(name).is_file() else get_spec(name)


def _designs(source: str, settings: dict[str, str], fields: dict[str, Any]) -> dict[str, NetworkSpec]:
    """The networks to show, by name. The last is the answer."""
    numbers: dict[str, Any] = {
        k: parse_count(k, settings[k]) for k in ("params", "macs", "stages", "multiple") if k in settings
    }
    if source in ("params", "macs"):
        fields = {"block": settings.get("block", "basic"), **fields}
        return {"allocated": allocate(**numbers, **fields)}
    name = Path(settings[source]).stem
    spec = (NetworkSpec.load(settings[source]) if source == "spec" else _named(settings[source])).replace(
        **fields
    )
    if source != "robustify":
        return {name: spec}
    steps = roadmap(spec, match=settings.get("match", "params"), **numbers)
    if check_choice("roadmap", settings.get("roadmap", "false").lower(), ("true", "false")) == "true":
        return steps
    return {name: spec, "robustified": list(steps.values())[-1]}


def _baseline(name: str, spec: NetworkSpec, chosen: str | None) -> dict[str, NetworkSpec]:
    """The baseline named or published, else the preset of the same block that is nearest in parameters."""
    data = {field: getattr(spec, field) for field in ("in_chans", "num_classes", "input_size")}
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


def _column(spec: NetworkSpec) -> dict[str, str]:
    size = cost(spec)
    return {
        "block": spec.block + (f", {spec.groups} groups" if spec.groups > 1 else ""),
        "depths": ", ".join(map(str, spec.depths)),
        "widths": ", ".join(map(str, spec.widths)),
        "stem": f"{spec.stem}, {spec.stem_width}",
        "SE ratio": str(spec.se_ratio or "none"),
        "activation": spec.activation,
        "parameters": f"{size.params:,}",
        "MACs": f"{size.macs:,}",
        "WD ratio": "none" if size.wd_ratio is None else f"{size.wd_ratio:.2f}",
    } | {principle: "yes" if met else "no" for principle, met in principles_met(spec).items()}


def _show(designs: dict[str, NetworkSpec]) -> None:
    columns = {name: _column(spec) for name, spec in designs.items()}
    last = list(designs.values())[-1]
    if len(designs) > 3:
        shown = ("depths", "widths", "parameters", "MACs", "WD ratio")
        show_table(
            ["step", *shown], [[name, *(column[key] for key in shown)] for name, column in columns.items()]
        )
        say()
        columns = dict(list(columns.items())[:: len(columns) - 1])
    title = f"{last.input_size[0]}×{last.input_size[1]} px, {last.num_classes} classes"
    show_table(
        [title, *columns], [[key, *(column[key] for column in columns.values())] for key in _column(last)]
    )
    say()


def run_design(settings: dict[str, str], fields: dict[str, Any]) -> None:
    import_modules(settings.get("imports", ()))
    source = next((key for key in _SOURCES if key in settings), None)
    if source is None:
        raise InputError("Say what to design: model=NAME, spec=FILE, robustify=NAME, or params= and macs=.")
    if unused := sorted(settings.keys() - {source, *_SOURCES[source], *_ALWAYS}):
        raise InputError(f"{unused[0]}= does not go with {source}=. See `ra design --help`.")
    designs = _designs(source, settings, fields)
    name, spec = list(designs.items())[-1]

    typed = [f"{k}={v}" for k, v in (settings | fields).items() if k not in _ALWAYS]
    output = Path(settings.get("output", f"specs/{folder_name(typed)}.json")).expanduser()
    files = {output: spec}
    if len(designs) > 2:
        files |= {
            output.with_stem(f"{output.stem}-{i}-{step}"): s for i, (step, s) in enumerate(designs.items())
        }
    for path, content in files.items():
        if path.exists() and NetworkSpec.load(path) != content:
            raise InputError(f"{path} holds another spec. Choose another output=, or remove it.")

    compared = source != "robustify" or "baseline" in settings
    _show((_baseline(name, spec, settings.get("baseline")) if compared else {}) | designs)
    for path, content in files.items():
        content.save(path)
        say(f"Wrote {path}")
    say(f"Train it with: ra train model=spec {shlex.quote(f'model.path={output}')}")
