"""Search spaces: the class, the NARes, Ra and edge spaces, and spaces declared in YAML."""

import functools
import itertools
import math
import random
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.core.arguments import check_choice, check_int, check_list
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, check_format, existing_file
from ra_blocks.core.text import read_yaml
from ra_blocks.design import edge
from ra_blocks.design.allocator import Budget, fit_stages
from ra_blocks.models import nares
from ra_blocks.models.cost import cost
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import DESIGN_FIELDS, MAX_STAGES, NetworkSpec

Vector = tuple[Any, ...]
"""One value for each entry of a space."""

MAX_LISTED = 20_000
"""A space of up to this many combinations is listed, and a larger one is sampled."""

FORMAT_VERSION = 1
"""Of a space's YAML file."""

_SAMPLING_ATTEMPTS = 20_000
_STAGE_ENTRY = re.compile(r"(depth|width)([1-9]\d*)")


def frozen(value: Any) -> Any:
    """`value` with its lists and arrays turned into tuples, so that it can be a key."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple | np.ndarray) else value


def as_vector(values: Iterable[Any]) -> Vector:
    """A vector from any sequence of its values, such as a list that was read from JSON."""
    return values if isinstance(values, tuple) else tuple(map(frozen, values))


def _is_hashable(value: object) -> bool:
    return all(map(_is_hashable, value)) if isinstance(value, tuple) else isinstance(value, Hashable)


def in_order(values: Iterable[Any]) -> list[Any]:
    """The different values: numbers first, and `None` last."""
    return sorted(set(values), key=lambda v: (type(v) not in (int, float), v is None, v))


def _without_spec(vector: Vector) -> NetworkSpec:
    raise InputError(f"This space names the choices {list(vector)}, and does not say how to build a network.")


class Space:
    """A set of networks to search. Each is named by a vector: a tuple with one choice for each entry.

    Iterating over a space gives its vectors, and `vector in space` tests one.

    Args:
        choices: The values that each entry can take, by the entry's name. An entry whose values are all
            numbers counts as ordered.
        build: Makes the `NetworkSpec` of a vector. It is `None` for networks that we cannot build, as in
            another group's table.
        allows: Says whether a spec belongs to the space, for example because it is within a budget.
        canonical: Where several vectors give the same network, maps them all to one. Only that one belongs.
        members: The only vectors that belong, as for a table with gaps. `allows` is then not called.

    Examples:
        >>> from ra_blocks import NetworkSpec, cost
        >>> from ra_blocks.search import Space
        >>> def build(vector):
        ...     depth, width = vector
        ...     return NetworkSpec(depths=[depth, 1], widths=[width, 2 * width], stem_width=16)
        >>> choices = {"depth": [1, 2], "width": [16, 32]}
        >>> space = Space(choices, build, allows=lambda spec: cost(spec).params < 80_000)
        >>> list(space), space.spec([2, 16]).depths
        ([(1, 16), (1, 32), (2, 16)], (2, 1))
    """

    def __init__(
        self,
        choices: Mapping[str, Sequence[Any]],
        build: Callable[[Vector], NetworkSpec] | None,
        *,
        allows: Callable[[NetworkSpec], bool] | None = None,
        canonical: Callable[[Vector], Vector] = tuple,
        members: Iterable[Vector] | None = None,
    ) -> None:
        self.choices: dict[str, tuple[Any, ...]] = {name: frozen(values) for name, values in choices.items()}
        for name, values in self.choices.items():
            if isinstance(values, tuple) and not _is_hashable(values):
                raise InputError(f"{name} needs a list of numbers, names or lists, not {choices[name]!r}.")
            if not isinstance(values, tuple) or not values or len(set(values)) < len(values):
                raise InputError(f"{name} needs a list of different values, not {choices[name]!r}.")
        self.has_specs = build is not None
        self._build, self._allows, self._canonical = build or _without_spec, allows, canonical
        self._members = None if members is None else dict.fromkeys(members)
        self._is_member: dict[Vector, bool] = {}

    def only(self, members: Iterable[Vector]) -> "Space":
        """The same space with only the vectors in `members`."""
        build = self._build if self.has_specs else None
        return Space(self.choices, build, canonical=self._canonical, members=members)

    def __contains__(self, vector: Vector) -> bool:
        vector = vector if isinstance(vector, tuple) else frozen(vector)
        if self._members is not None:
            return vector in self._members
        if vector not in self._is_member:
            self._is_member[vector] = (
                len(vector) == len(self.choices)
                and all(v in values for v, values in zip(vector, self.choices.values(), strict=True))
                and self._canonical(vector) == vector
                and (self._allows is None or self._allows(self._build(vector)))
            )
        return self._is_member[vector]

    def __iter__(self) -> Iterator[Vector]:
        if self._members is not None:
            return iter(self._members)
        return filter(self.__contains__, itertools.product(*self.choices.values()))

    @functools.cached_property
    def listed(self) -> list[Vector] | None:
        """Every vector, or `None` where there are too many."""
        is_small = self._members is not None or math.prod(map(len, self.choices.values())) <= MAX_LISTED
        return list(self) if is_small else None

    def spec(self, vector: Sequence[Any]) -> NetworkSpec:
        """The `NetworkSpec` of `vector`. A vector outside the space raises `InputError`."""
        if not isinstance(frozen(vector), tuple):
            raise InputError(
                f"A vector is a list with a value for each of {list(self.choices)}, not {vector!r}."
            )
        if frozen(vector) not in self:
            options = "; ".join(f"{name} in {list(values)}" for name, values in self.choices.items())
            raise InputError(f"{list(vector)} is not in this space, or is over its budget. It has {options}.")
        return self._build(frozen(vector))

    def sample(self, rng: random.Random) -> Vector:
        """Draw a random vector with `rng`.

        In a space of up to 20,000 combinations, all networks are equally likely. In a larger one, each entry
        is drawn on its own until the vector belongs to the space.
        """
        if self.listed:
            return rng.choice(self.listed)
        if self.listed is None:
            for _ in range(_SAMPLING_ATTEMPTS):
                if (vector := self._canonical(tuple(map(rng.choice, self.choices.values())))) in self:
                    return vector
        raise InputError(
            "Found no network of this space within its budget. Raise it, or add smaller choices."
        )

    def _with_entry(self, vector: Vector, position: int, value: Any) -> Vector:
        return self._canonical((*vector[:position], value, *vector[position + 1 :]))

    def neighbours(self, vector: Sequence[Any]) -> list[Vector]:
        """The vectors of the space that differ from `vector` in one entry."""
        vector = frozen(vector)
        near = (
            self._with_entry(vector, i, v) for i, values in enumerate(self.choices.values()) for v in values
        )
        return [other for other in dict.fromkeys(near) if other != vector and other in self]

    def mutate(self, vector: Sequence[Any], rng: random.Random) -> Vector:
        """Change one entry of `vector`, chosen with `rng`. Without a neighbour, draw a random vector."""
        vector, choices = as_vector(vector), list(self.choices.values())
        for _ in range(20 if choices else 0):
            position = rng.randrange(len(choices))
            other = self._with_entry(vector, position, rng.choice(choices[position]))
            if other != vector and other in self:
                return other
        return rng.choice(self.neighbours(vector) or [self.sample(rng)])

    def encode(self, vectors: Sequence[Vector], *, ordered: bool = False) -> np.ndarray:
        """Turn vectors into features for a predictor.

        Args:
            vectors: Vectors of this space.
            ordered: Give a numeric entry one column with its value's rank, scaled from 0 to 1. Otherwise
                it is one-hot, as all other entries are.

        Returns:
            An array of shape (len(vectors), features).
        """
        blocks = [np.zeros((len(vectors), 0))]
        for position, (name, values) in enumerate(self.choices.items()):
            ranked = ordered and all(type(value) in (int, float) for value in values)
            index = {value: i for i, value in enumerate(sorted(values) if ranked else values)}
            found = np.array([index.get(vector[position], -1) for vector in vectors], dtype=int)
            if (found < 0).any():
                unknown = vectors[int(found.argmin())]
                raise InputError(
                    f"{list(unknown)} is not in this space, whose {name} is one of {list(values)}."
                )
            blocks.append(found[:, None] / max(len(values) - 1, 1) if ranked else np.eye(len(values))[found])
        return np.hstack(blocks)


def _is_within(budget: Budget, spec: NetworkSpec) -> bool:
    size = cost(spec)
    return size.params <= (budget.params or math.inf) and size.macs <= (budget.macs or math.inf)


def _budget_filter(budget: Budget) -> Callable[[NetworkSpec], bool] | None:
    return functools.partial(_is_within, budget) if budget.params or budget.macs else None


def _nares_network(fields: Mapping[str, Any], vector: Vector) -> NetworkSpec:
    return nares.nares_spec(vector).replace(**fields) if fields else nares.nares_spec(vector)


def nares_space(
    *, params: float | str | None = None, macs: float | str | None = None, **fields: Any
) -> Space:
    """The space of NARes: 15,625 wide ResNets with three stages, named by [D1, W1, D2, W2, D3, W3].

    Each depth D is 4, 5, 7, 9 or 11, and each width factor W is 8, 10, 12, 14 or 16.

    Args:
        params: The most parameters that a network may have, as a number or as text such as `"30M"`.
        macs: The most multiply-accumulates for one image, in the same form.
        **fields: Fields of `NetworkSpec` to set in every network, such as `num_classes`.

    Returns:
        A `Space` of the networks that are within the limits.

    Examples:
        >>> from ra_blocks.search import nares_space
        >>> spec = nares_space(num_classes=100).spec([5, 10, 5, 10, 5, 10])
        >>> spec.depths, spec.widths, spec.num_classes
        ((5, 5, 5), (160, 320, 640), 100)
        >>> (5, 10, 5, 10, 5, 10) in nares_space(params="30M")
        False
    """
    choices = dict(zip(nares.NAMES, [nares.DEPTHS, nares.WIDTH_FACTORS] * 3, strict=True))
    return Space(
        choices, functools.partial(_nares_network, fields), allows=_budget_filter(Budget.parse(params, macs))
    )


class _FieldChoices:
    """Builds networks from vectors whose entries change a base spec.

    An entry is named for a field of the spec, or is `stages`, or is `depthN` or `widthN` for stage N.
    """

    def __init__(self, base: NetworkSpec, choices: Mapping[str, Sequence[Any]]) -> None:
        self.base, self.choices = base, choices
        self.stage_of = [int(m[2]) if (m := _STAGE_ENTRY.fullmatch(name)) else 0 for name in choices]

    def _stage_count(self, chosen: Mapping[str, Any]) -> int:
        count = chosen.get("stages", max(len(chosen.get("depths", self.base.depths)), *self.stage_of, 0))
        return check_int("stages", count, 1, MAX_STAGES)

    def canonical(self, vector: Vector) -> Vector:
        """The entries of stages that the network lacks take their first value."""
        count = self._stage_count(dict(zip(self.choices, vector, strict=True)))
        entries = zip(vector, self.stage_of, self.choices.values(), strict=True)
        return tuple(values[0] if stage > count else value for value, stage, values in entries)

    def build(self, vector: Vector) -> NetworkSpec:
        chosen = dict(zip(self.choices, vector, strict=True))
        fields = {name: value for name, value in chosen.items() if name in DESIGN_FIELDS}
        for part in ("block", "stem"):
            field = f"{part}_args"
            if options := {n.partition(".")[2]: v for n, v in chosen.items() if n.startswith(f"{field}.")}:
                # The base's options belong to the base's part.
                is_same = part not in fields or fields[part] == getattr(self.base, part)
                fields[field] = {**getattr(self.base, field), **options} if is_same else options
        for kind in ("depth", "width"):
            known = dict(enumerate(fields.get(f"{kind}s", getattr(self.base, f"{kind}s")), 1))
            values = [chosen.get(f"{kind}{i}", known.get(i)) for i in range(1, self._stage_count(chosen) + 1)]
            if None in values:
                raise InputError(
                    f"A network of {len(values)} stages needs more {kind}s than {list(known.values())}, "
                    f"so add choices for {kind}{values.index(None) + 1}."
                )
            fields[f"{kind}s"] = values
        return self.base.replace(**fields)


def _try_each_value(space: Space, fields: _FieldChoices) -> int:
    """Build each value now, so that none fails in the middle of a search. Returns the most stages seen."""
    defaults = {name: values[0] for name, values in space.choices.items()}
    if "stages" in defaults:
        defaults["stages"] = max(check_int("stages", count) for count in space.choices["stages"])
        if max(fields.stage_of) > defaults["stages"]:
            raise InputError(f"Stage {max(fields.stage_of)} has choices, and stages never reaches it.")
    most_stages = 0
    for name, values in space.choices.items():
        for value in values:
            spec = fields.build(tuple((defaults | {name: value}).values()))
            cost(spec)
            most_stages = max(most_stages, len(spec.depths))
    return most_stages


def _field_space(
    base: NetworkSpec, choices: Mapping[str, Sequence[Any]], budget: Budget, is_new: bool = True
) -> Space:
    for name, values in choices.items():
        if not (_STAGE_ENTRY.fullmatch(str(name)) or str(name).startswith(("block_args.", "stem_args."))):
            check_choice("entry", name, ("stages", "depth1", "width1", *DESIGN_FIELDS))
        if not isinstance(values, list | tuple) or any(isinstance(value, Mapping) for value in values):
            raise InputError(f"{name} needs a list of values, as in [1, 2, 4], not {values!r}.")
        if name in ("depths", "widths"):
            for value in values:
                check_list(f"Each choice of {name}", value)
    fields = _FieldChoices(base, {name: frozen(values) for name, values in choices.items()})
    space = Space(fields.choices, fields.build, allows=_budget_filter(budget), canonical=fields.canonical)
    stages = _try_each_value(space, fields)
    for name in ("depths", "widths") if is_new else ():
        if (longest := max(map(len, space.choices.get(name, ())), default=0)) > stages:
            raise InputError(
                f"{name} has a choice for {longest} stages, and no network of this space has over {stages}. "
                f"Shorten it, or give both depths and stages choices that reach {longest}."
            )
    return space


def ra_space(
    base: NetworkSpec | str = "ra_wrn28_10",
    *,
    params: float | str | None = None,
    macs: float | str | None = None,
) -> Space:
    """A space around the network that the Robust Principles give for a budget.

    It varies the number of stages, each stage's depth and width, the stem and its width, the SE ratio and the
    activation.

    Args:
        base: A spec or a preset's name. It gives the block, the input size and the classes. If neither limit
            is set, its number of parameters is the limit.
        params: The most parameters that a network may have, as a number or as text such as `"30M"`.
        macs: The most multiply-accumulates for one image, in the same form.

    Returns:
        A `Space` of the networks that are within the limits.

    Examples:
        >>> import random
        >>> from ra_blocks import cost
        >>> from ra_blocks.search import ra_space
        >>> space = ra_space("ra_wrn_tiny", params="30K")
        >>> space.choices["activation"], space.choices["se_ratio"]
        (('relu', 'gelu', 'silu'), (None, 4, 16))
        >>> cost(space.spec(space.sample(random.Random(0)))).params <= 30_000
        True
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


def _edge_network(base: NetworkSpec, macs: float, vector: Vector) -> NetworkSpec:
    return edge.edge_spec(base, macs, **dict(zip(edge.CHOICES, vector, strict=True)))


def edge_space(
    base: NetworkSpec | str = "wrn10_1", *, params: float | str | None = None, macs: float | str | None = None
) -> Space:
    """A space of small designs, each of which is as wide as `macs` allows. So all cost about the same.

    It varies the stem, the block, how often the images are halved, the depth, the growth of the widths, the
    activation and the SE ratio. docs/search.md describes the entries.

    Args:
        base: A spec or a preset's name. It gives the input size, the classes and the normalisation.
        params: The most parameters that a network may have, as a number or as text such as `"200K"`.
        macs: The multiply-accumulates for one image that each network fills. By default, those of `base`.

    Returns:
        A `Space` of 43,200 designs, less those that cannot keep within the limits.

    Examples:
        >>> import random
        >>> from ra_blocks import cost
        >>> from ra_blocks.search import edge_space
        >>> space = edge_space(macs="3.5M")
        >>> 3_400_000 < cost(space.spec(space.sample(random.Random(0)))).macs <= 3_500_000
        True
    """
    base, budget = get_spec(base), Budget.parse(params, macs)
    filled = budget.macs or cost(base).macs
    build = functools.partial(_edge_network, base, filled)
    return Space(edge.CHOICES, build, allows=_budget_filter(Budget(budget.params, filled)))


def load_space(
    path: PathLike,
    *,
    base: NetworkSpec | str = "ra_wrn_tiny",
    params: float | str | None = None,
    macs: float | str | None = None,
    **fields: Any,
) -> Space:
    """Read a space from a YAML file.

    Under `choices`, the file lists values for any field of `NetworkSpec`, for `stages`, for `depthN` or
    `widthN` of stage N, and for a part's options, such as `block_args.kernel`. It may also set `params`,
    `macs` and `base`, which is a preset or a spec's JSON file.

    Args:
        path: The file.
        base: The spec or preset whose fields the choices replace, if the file names none.
        params: The most parameters that a network may have, such as `"60K"`. It replaces the file's.
        macs: The most multiply-accumulates for one image. It replaces the file's.
        **fields: Fields of `NetworkSpec` to set in the base, such as `num_classes`.

    Returns:
        A `Space` whose entries are in the file's order.

    Examples:
        >>> from pathlib import Path
        >>> from ra_blocks.search import load_space
        >>> _ = Path("mine.yaml").write_text("choices: {depth1: [1, 2], activation: [relu, silu]}")
        >>> space = load_space("mine.yaml")
        >>> list(space)
        [(1, 'relu'), (1, 'silu'), (2, 'relu'), (2, 'silu')]
        >>> space.spec([2, "relu"]).activation
        'relu'
    """
    return read_space(path, base, params, macs, fields)


def read_space(
    path: PathLike,
    base: NetworkSpec | str,
    params: Any,
    macs: Any,
    fields: Mapping[str, Any],
    is_new: bool = True,
) -> Space:
    """`load_space`. Unless it `is_new`, a search has begun in it, and goes on with overlong choices."""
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
        return _field_space(spec.replace(**fields), content["choices"], budget, is_new)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _entries(specs: Sequence[NetworkSpec]) -> list[dict[str, Any]]:
    """Each spec's value for every entry that a space can have. A stage that it lacks has 0 for its sizes."""
    most_stages = max(len(spec.depths) for spec in specs)
    parts = ("block_args", "stem_args")
    options = sorted({(part, key) for spec in specs for part in parts for key in getattr(spec, part)})
    rows = []
    for spec in specs:
        row: dict[str, Any] = {"stages": len(spec.depths)}
        stages = itertools.zip_longest(range(1, most_stages + 1), spec.depths, spec.widths, fillvalue=0)
        for stage, depth, width in stages:
            row |= {f"depth{stage}": depth, f"width{stage}": width}
        row |= {field: v for field, v in vars(spec).items() if field not in ("depths", "widths", *parts)}
        rows.append(row | {f"{part}.{key}": getattr(spec, part).get(key) for part, key in options})
    return rows


def space_of(specs: Sequence[NetworkSpec]) -> tuple[Space, list[Vector]]:
    """The space of exactly these networks, and the vector of each.

    NARes networks get NARes's vectors. For others, the entries are the fields in which they differ.
    """
    vectors = [nares.vector_of(spec) for spec in specs]
    if all(vectors) and len({spec.replace(depths=[1], widths=[1]) for spec in specs}) == 1:
        rows: list[dict[str, Any]] = [dict(zip(nares.NAMES, vector or (), strict=True)) for vector in vectors]
        names = list(nares.NAMES)
    else:
        rows = _entries(specs)
        names = [name for name in rows[0] if len({row[name] for row in rows}) > 1] or ["stages"]
    found = [tuple(row[name] for name in names) for row in rows]
    choices = {name: in_order(row[name] for row in rows) for name in names}
    return Space(choices, dict(zip(found, specs, strict=True)).__getitem__, members=found), found
