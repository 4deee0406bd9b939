"""Settings that differ on paper and train the same network in the same way."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ra_blocks.records.keys import is_under

_NOT_IN_LAYERS = ("model.drop_rate", "model.drop_path_rate", "model.retrofit.relax_over")


class Candidate(NamedTuple):
    """`structure` is the checksum of the network's layers, and `config` is flat."""

    name: str
    structure: str
    config: Mapping[str, Any]


def twin_warnings(candidates: Iterable[Candidate], keys: Iterable[str]) -> list[str]:
    """A warning for each group of candidates that have the same layers and are trained alike.

    Args:
        keys: The config keys that vary. Those of the model are left out, since `structure` stands for them.
    """
    compared = [key for key in keys if not is_under(key, ("model", "variant"))]
    groups = defaultdict(list)
    for name, structure, config in candidates:
        groups[structure, repr([config.get(key) for key in (*compared, *_NOT_IN_LAYERS)])].append(name)
    return [f"These round to the same network: {'; '.join(n)}." for n in groups.values() if len(n) > 1]
