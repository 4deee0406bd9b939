"""Our figures beside those that a run's recipe quotes."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ra_blocks.attacks.threat import parse_eps
from ra_blocks.errors import InputError
from ra_blocks.evaluation.registry import suite_of
from ra_blocks.evaluation.result import SUSPECT_NOTE, Result
from ra_blocks.io.text import printable
from ra_blocks.records.keys import Role, is_under, keys_with
from ra_blocks.records.reading import Run
from ra_blocks.report.settings import Setting, Study
from ra_blocks.report.tables import MISSING, Number, TextTable, count, mean_and_spread, signed

_NAMING = ("experiment", "model", "model.name", "variant", "ablation", "scale", "seed", "trainer.devices")
"""Keys that a command may set and still be the authors' experiment."""


class _Ours(NamedTuple):
    values: list[float]
    images: int
    mark: str


def published_figures(run: Run) -> dict[str, float]:
    """What the recipe quotes for the run's network, in per cent."""
    config, network = run.config, str(run.config.get("model.name")).partition(".")[0]
    prefix = f"recipe.published.{network}."
    if config.get("variant") is not None:
        prefix = f"recipe.published_variants.{network}.{config.get('ablation')}.{config['variant']}."
    quoted = {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)}
    return {name: value for name, value in quoted.items() if isinstance(value, int | float)}


def _named_figures(result: Result, run: Run) -> dict[str, float]:
    """Under the names that recipes use: `pgd10` at the recipe's budget, and `pgd10_eps2` at 2/255."""
    if result.context.get("split") != "test":
        return {}
    clean = {"clean": result.clean_accuracy}
    if result.eps is None or result.norm is None or result.norm != run.config.get("recipe.norm", "Linf"):
        return clean
    suffix = f"_eps{255 * result.eps:.4g}"
    with suppress(InputError):
        if result.eps == parse_eps(run.config.get("recipe.eps", run.config.get("eps")), result.norm):
            suffix = ""
    return clean | {name + suffix: value for name, value in suite_of(result).table_metrics(result).items()}


def _departures(run: Run) -> str:
    """What else the run's command set."""
    free = keys_with(Role.NEUTRAL | Role.LOCATION)
    try:
        words = shlex.split(run.result.context.get("command", ""))
    except ValueError:
        return "unknown"
    keys = {
        word: word.partition("=")[0].lstrip("+~") for word in words if "=" in word or word.startswith("~")
    }
    return " ".join(word for word, key in keys.items() if key not in _NAMING and not is_under(key, free))


def _rows(settings: Sequence[Setting]) -> list[list[str]]:
    """For one setting, as each study has it. Of a figure's measurements, that on most images counts."""
    run, ours = settings[0].runs[0], dict[str, _Ours]()
    for setting in sorted(settings, key=lambda setting: -setting.measurements[0].result.samples):
        seeds = [_named_figures(m.result, run) for m in setting.measurements]
        for name in seeds[0].keys() - ours.keys():
            values = [figures[name] for figures in seeds if name in figures]
            ours[name] = _Ours(
                values, setting.measurements[0].result.samples, setting.mark * (name != "clean")
            )
    rows = []
    for name, theirs in published_figures(run).items():
        cells: list[str] = [MISSING] * 4
        if found := ours.get(name):
            mean = mean_and_spread(found.values).marked(found.mark)
            gap = sum(found.values) / len(found.values) - theirs / 100
            cells = [
                mean,
                Number(signed(gap), 100 * gap).marked(found.mark),
                count(found.images),
                count(len(found.values)),
            ]
        named = [settings[0].name, printable(name)]
        rows.append([*named, Number(f"{theirs:.2f}", theirs), *cells, printable(_departures(run)) or MISSING])
    return rows


def published_table(studies: Sequence[Study]) -> TextTable:
    """It has no rows where no run has a recipe that quotes a figure for its network."""
    by_name = defaultdict(list)
    for setting in (setting for study in studies for setting in study.settings if setting.runs):
        by_name[setting.name].append(setting)
    rows = [row for settings in by_name.values() for row in _rows(settings)]
    caption = (
        "The published figures are their authors', as the recipe quotes them. A name such as pgd10_eps2 has "
        "its budget in 255ths. Where the command changed the recipe, ours are of another experiment."
    )
    is_suspect = any(setting.mark for settings in by_name.values() for setting in settings)
    header = ["setting", "figure", "published %", "ours %", "difference", "images", "seeds", "changed"]
    return TextTable(
        "published", caption + f" {SUSPECT_NOTE}" * is_suspect, header, rows, {"ours %": ("mean", "sd")}
    )
