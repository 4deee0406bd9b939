"""Our figures beside those that a run's recipe quotes."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ra_blocks.attacks.norms import parse_eps
from ra_blocks.core.errors import InputError
from ra_blocks.core.text import printable
from ra_blocks.evaluation.result import SUSPECT_NOTE, Result
from ra_blocks.evaluation.suites import suite_of
from ra_blocks.records.keys import Role, is_under, keys_with
from ra_blocks.records.reading import Run
from ra_blocks.report.settings import Setting, Study, all_settings
from ra_blocks.report.tables import MEAN_AND_SD, MISSING, Number, TextTable, count, mean_and_spread, signed

_NAMING = ("experiment", "model", "model.name", "variant", "ablation", "scale", "seed", "trainer.devices")
"""Keys that a command may set and still be the authors' experiment."""


class _Ours(NamedTuple):
    """One of our figures, with a value for each seed."""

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
    """The result's figures, named as recipes do: `pgd10` at the recipe's budget, `pgd10_eps2` at 2/255."""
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
    """The overrides in the run's command that make it another experiment than the authors'."""
    free = keys_with(Role.NEUTRAL | Role.LOCATION)
    try:
        words = shlex.split(run.result.context.get("command", ""))
    except ValueError:
        return "unknown"
    keys = {
        word: word.partition("=")[0].lstrip("+~") for word in words if "=" in word or word.startswith("~")
    }
    return " ".join(word for word, key in keys.items() if key not in _NAMING and not is_under(key, free))


def _our_figures(settings: Sequence[Setting]) -> dict[str, _Ours]:
    """Each figure of one setting, given as each study has it. The measurement on the most images counts."""
    run, ours = settings[0].runs[0], dict[str, _Ours]()
    for setting in sorted(settings, key=lambda setting: -setting.measurements[0].result.samples):
        images = setting.measurements[0].result.samples
        seeds = [_named_figures(m.result, run) for m in setting.measurements]
        for name in seeds[0].keys() - ours.keys():
            values = [figures[name] for figures in seeds if name in figures]
            ours[name] = _Ours(values, images, "" if name == "clean" else setting.mark)
    return ours


def _our_cells(ours: _Ours | None, published: float) -> list[str]:
    if ours is None:
        return [MISSING] * 4
    gap = statistics.fmean(ours.values) - published / 100
    mean, difference = mean_and_spread(ours.values), Number(signed(gap), 100 * gap)
    return [mean.marked(ours.mark), difference.marked(ours.mark), count(ours.images), count(len(ours.values))]


def _rows(settings: Sequence[Setting]) -> list[list[str]]:
    """A row for each published figure of one setting, given as each study has it."""
    run, ours = settings[0].runs[0], _our_figures(settings)
    return [
        [
            settings[0].name,
            printable(name),
            Number(f"{published:.2f}", published),
            *_our_cells(ours.get(name), published),
            printable(_departures(run)) or MISSING,
        ]
        for name, published in published_figures(run).items()
    ]


def published_table(studies: Sequence[Study]) -> TextTable:
    """Our figures beside the published ones. It has no rows if no run's recipe quotes any for its network."""
    by_name = defaultdict(list)
    for setting in all_settings(studies):
        if setting.runs:
            by_name[setting.name].append(setting)
    rows = [row for settings in by_name.values() for row in _rows(settings)]
    caption = (
        "The published figures are their authors', as the recipe quotes them. A name such as pgd10_eps2 has "
        "its budget in 255ths. Where the command changed the recipe, ours are of another experiment."
    )
    if any(setting.mark for settings in by_name.values() for setting in settings):
        caption += f" {SUSPECT_NOTE}"
    header = ["setting", "figure", "published %", "ours %", "difference", "images", "seeds", "changed"]
    return TextTable("published", caption, header, rows, {"ours %": MEAN_AND_SD})
