"""The NARes space, the Ra space, and spaces declared in YAML."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ra_blocks.arguments import check_choice, check_int
from ra_blocks.design.allocator import Budget, fit_stages
from ra_blocks.errors import InputError
from ra_blocks.io.files import PathLike, check_format, existing_file
from ra_blocks.io.yaml_files import read_yaml
from ra_blocks.models import nares
from ra_blocks.models.cost import cost
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import DESIGN_FIELDS, MAX_STAGES, NetworkSpec
from ra_blocks.search.space import Space, Vector, frozen

FORMAT_VERSION = 1
STAGE_ENTRY = re.compile(r"(depth|width)([1-9]\d*)")


def _is_within(budget: Budget, spec: NetworkSpec) -> bool:
    size = cost(spec)
    return size.params <= (budget.params or size.params) and size.macs <= (budget.macs or size.macs)


def _limit(budget: Budget) -> Any:
    return functools.partial(_is_within, budget) if budget.params or budget.macs else None


def _nares_network(fields: Mapping[str, Any], vector: Vector) -> NetworkSpec:
    return nares.nares_spec(vector).replace(**fields) if fields else nares.nares_spec(vector)


def nares_space(
    *, params: float | str | None = None, macs: float | str | None = None, **fields: Any
) -> Space:
    """The 15,625 vectors [D1, W1, D2, W2, D3, W3], or those within a budget.

    Args:
        **fields: Spec fields for every network, such as `num_classes`.
    """
    choices = dict(zip(nares.NAMES, [nares.DEPTHS, nares.WIDTH_FACTORS] * 3, strict=True))
    return Space(
        choices, functools.partial(_nares_network, fields), allows=_limit(Budget.parse(params, macs))
    )


class FieldChoices:
    """Entries named for spec fields, for `stages`, and for one stage's `depthN` or `widthN`."""

    def __init__(self, base: NetworkSpec, choices: Mapping[str, Sequence[Any]]) -> None:
        self.base, self.choices = base, choices
        self.stage_of = [int(m[2]) if (m := STAGE_ENTRY.fullmatch(name)) else 0 for name in choices]

    def _stages(self, chosen: Mapping[str, Any]) -> int:
        count = chosen.get("stages", max(len(chosen.get("depths", self.base.depths)), *self.stage_of, 0))
        return check_int("stages", count, 1, MAX_STAGES)

    def canonical(self, vector: Vector) -> Vector:
        """The entries of stages that the network lacks take their first value."""
        count = self._stages(dict(zip(self.choices, vector, strict=True)))
        entries = zip(vector, self.stage_of, self.choices.values(), strict=True)
        return tuple(values[0] if stage > count else value for value, stage, values in entries)

    def build(self, vector: Vector) -> NetworkSpec:
        chosen = dict(zip(self.choices, vector, strict=True))
        fields = {name: value for name, value in chosen.items() if name in DESIGN_FIELDS}
        for kind in ("depth", "width"):
            known = dict(enumerate(fields.get(f"{kind}s", getattr(self.base, f"{kind}s")), 1))
            values = [chosen.get(f"{kind}{i}", known.get(i)) for i in range(1, self._stages(chosen) + 1)]
            if None in values:
                raise InputError(
                    f"The base lacks a stage, so add choices for {kind}{values.index(None) + 1}."
                )
            fields[f"{kind}s"] = values
        return self.base.replace(**fields)


def _field_space(base: NetworkSpec, choices: Mapping[str, Sequence[Any]], budget: Budget) -> Space:
    for name, values in choices.items():
        if not STAGE_ENTRY.fullmatch(str(name)):
            check_choice("entry", name, ("stages", "depth1", "width1", *DESIGN_FIELDS))
        if not isinstance(values, list | tuple) or any(isinstance(value, Mapping) for value in values):
            raise InputError(f"{name} needs a list of values, as in [1, 2, 4], not {values!r}.")
    fields = FieldChoices(base, {name: frozen(values) for name, values in choices.items()})
    space = Space(fields.choices, fields.build, allows=_limit(budget), canonical=fields.canonical)
    # Try each value now, in the network with most stages, so that none fails in the middle of a search.
    usual = {name: values[0] for name, values in space.choices.items()}
    if "stages" in usual:
        usual["stages"] = max(check_int("stages", count) for count in space.choices["stages"])
        if max(fields.stage_of) > usual["stages"]:
            raise InputError(f"Stage {max(fields.stage_of)} has choices, and stages never reaches it.")
    for name, values in space.choices.items():
        for value in values:
            cost(fields.build(tuple((usual | {name: value}).values())))
    return space


def ra_space(
    base: NetworkSpec | str = "ra_wrn28_10",
    *,
    params: float | str | None = None,
    macs: float | str | None = None,
) -> Space:
    """Stages, depths, widths, stem, SE and activation, around the Ra network that fills a budget.

    Args:
        base: Gives the block, the input and the classes. Without a budget, it also gives the parameters.
        params, macs: The most that a network may have.
    """
    base, budget = get_spec(base), Budget.parse(params, macs)
    budget = budget if budget.params or budget.macs else Budget(params=cost(base).params)
    count = max(len(base.depths), 2)
    limits = [Budget(**{name: value}) for name, value in vars(budget).items() if value]
    centre = min((fit_stages(base, limit, count) for limit in limits), key=lambda spec: cost(spec).params)

    def around(value: int, factors: Sequence[float]) -> list[int]:
        return sorted({max(round(value * factor), 1) for factor in factors})

    choices: dict[str, Sequence[Any]] = {"stages": range(max(count - 1, 2), count + 2)}
    stages = zip((*centre.depths, 1), (*centre.widths, centre.widths[-1]), strict=True)
    for index, (depth, width) in enumerate(stages, 1):
        choices[f"depth{index}"] = around(depth, (0.3, 0.6, 1, 1.5))
        choices[f"width{index}"] = around(width, (0.5, 0.65, 0.8, 1, 1.25))
    choices |= {
        "stem": ["cifar" if max(base.input_size) <= 64 else "resnet", "postponed", "patchify"],
        "stem_width": [w for w in (8, 16, 32, 64, 96) if w <= max(4 * centre.widths[0], 16)][-3:],
        "se_ratio": [None, 4, 16],
        "activation": ["relu", "gelu", "silu"],
    }
    return _field_space(base, {name: list(values) for name, values in choices.items()}, budget)


def load_space(
    path: PathLike,
    *,
    base: NetworkSpec | str = "ra_wrn_tiny",
    params: float | str | None = None,
    macs: float | str | None = None,
    **fields: Any,
) -> Space:
    """A space declared in YAML, as docs/search.md describes.

    Args:
        base: For a file that names none.
        params, macs: Replace the file's.
        **fields: Spec fields for the base, such as `num_classes`.
    """
    path = existing_file(path, "The space")
    content: dict[str, Any] = {"format_version": 1} | read_yaml(path)
    check_format(path, content, FORMAT_VERSION)
    try:
        for key in content:
            check_choice("key", key, ("format_version", "base", "params", "macs", "choices"))
        if not isinstance(content.get("choices"), Mapping) or not content["choices"]:
            raise InputError("A space needs `choices:`, with a list of values for each entry.")
        base = content.get("base", base)
        is_file = isinstance(base, str) and base.endswith(".json")
        spec = NetworkSpec.load(path.parent / str(base)) if is_file else get_spec(base)
        budget = Budget.parse(params or content.get("params"), macs or content.get("macs"))
        return _field_space(spec.replace(**fields), content["choices"], budget)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None


def space_of(specs: Sequence[NetworkSpec]) -> tuple[Space, list[Vector]]:
    """The space that some networks span, and their vectors: NARes's where they are its networks."""
    vectors = [nares.vector_of(spec) for spec in specs]
    if all(vectors) and len({spec.replace(depths=[1], widths=[1]) for spec in specs}) == 1:
        rows: list[dict[str, Any]] = [dict(zip(nares.NAMES, vector or (), strict=True)) for vector in vectors]
        names = list(nares.NAMES)
    else:
        most = max(len(spec.depths) for spec in specs)
        rows = [
            {"stages": len(spec.depths)}
            | {
                f"{kind}{i + 1}": (*values, *[0] * most)[i]
                for i in range(most)
                for kind, values in (("depth", spec.depths), ("width", spec.widths))
            }
            | {field: value for field, value in vars(spec).items() if field not in ("depths", "widths")}
            for spec in specs
        ]
        names = [name for name in rows[0] if len({row[name] for row in rows}) > 1] or ["stages"]
    found = [tuple(row[name] for name in names) for row in rows]
    choices = {
        name: sorted({row[name] for row in rows}, key=lambda v: (type(v) not in (int, float), v is None, v))
        for name in names
    }
    return Space(choices, dict(zip(found, specs, strict=True)).__getitem__, members=found), found
