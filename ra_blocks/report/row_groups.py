"""The groups of rows in the table for a paper. Each group has its own baseline and its own best figures."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ra_blocks.core.arguments import suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.report.arranging import check_names
from ra_blocks.report.settings import Setting, Study
from ra_blocks.report.varied import is_network_key, key_spellings

_USUAL_KEYS = ("data._target_", "method._target_")
"""Networks are compared within each data set and method, as in Table 2 of Robust Principles."""


class RowGroup(NamedTuple):
    rows: list[Setting]
    baseline: Setting


def swept_keys(studies: Sequence[Study]) -> list[str]:
    return list(dict.fromkeys(key for study in studies for key in study.keys))


def _split(rows: Sequence[Setting], keys: Sequence[str]) -> list[list[Setting]]:
    """The rows that share their values of `keys`, in the order in which those values first occur."""
    parts = defaultdict(list)
    for row in rows:
        parts[tuple(row.values(keys).values())].append(row)
    return list(parts.values())


def grouping_keys(studies: Sequence[Study], rows: Sequence[Setting], within: object) -> list[str]:
    """The config keys that `within` names, or the usual ones if it is `None` and networks were swept."""
    swept = swept_keys(studies)
    if within is None:
        usual = [key for key in swept if key in _USUAL_KEYS]
        compares_networks = any(map(is_network_key, swept))
        return usual if compares_networks and all(len(part) > 1 for part in _split(rows, usual)) else []
    if within in ([], ()):
        return []
    known = {name: key for key in swept for name in key_spellings(key)}
    known |= {study.key_name(key): key for study in studies for key in study.keys}
    names = check_names("within", [within] if isinstance(within, str) else within) or []
    for name in names:
        if name not in known:
            hint = suggestion(name, list(known)) if known else "These results record none, so leave it out."
            raise InputError(f"within has {name!r}, which is not a swept key. {hint}")
    return list(dict.fromkeys(known[name] for name in names))


def row_groups(
    rows: Sequence[Setting], baseline: Setting, within: Sequence[str], swept: Sequence[str]
) -> list[RowGroup]:
    """A group for each value of the keys `within`.

    A group's baseline is the row that equals `baseline` in the other `swept` keys, or else its first row.
    """
    others = [key for key in swept if key not in within]

    def baseline_of(part: list[Setting]) -> Setting:
        if baseline in part:
            return baseline
        return next((row for row in part if row.values(others) == baseline.values(others)), part[0])

    return [RowGroup(part, baseline_of(part)) for part in _split(rows, within)]
