"""Say what runs, sweeps, evaluations and searches show, in tables, figures and a page.

Keys:
  baseline    the setting to compare with; by default the first
  names       new names, as in 'names={TRADES: Ours, method.beta: β}'
  settings    the settings to show, in order, as in 'settings=[silu,relu]'
  columns     the columns of tables/paper, in order, as in 'columns=[Clean,PGD-20 L2 0.5]'
  within      the swept keys that group the rows of tables/paper, as in within=method; within=[] for none
  latency     a batch size, to time each run's network with
  gradients   true, to draw input gradients and loss surfaces; it needs `ra eval save_adversarial=true`
  device      where those networks run; by default cpu
  imports     modules that register the networks' own parts, separated by commas
  output_dir  by default PATH/report, or runs/report for several paths"""

import argparse
import os
from typing import Any

from lightning_modules.cli.options import parse_settings

ARGUMENTS = "PATH | key=value"
EXAMPLES = """examples:
  ra report SWEEP
  ra report SWEEP baseline=relu output_dir=paper/activations
  ra report SWEEP 'names={relu: ReLU, silu: SiLU}' 'settings=[silu,relu]' latency=64
  ra report RUN OTHER_RUN SEARCH cifar10.jsonl"""

_KEYS = (
    "baseline",
    "names",
    "settings",
    "columns",
    "within",
    "latency",
    "gradients",
    "device",
    "imports",
    "output_dir",
)


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def _collection(settings: dict[str, str], key: str, kind: type, example: str) -> Any:
    """A list or mapping as typed. Its entries stay text, so that `1e-3` or `null` can name a setting."""
    import yaml

    from ra_blocks.core.errors import InputError

    if key not in settings:
        return None
    try:
        value = yaml.load(settings[key], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        value = None
    if not isinstance(value, kind) or (isinstance(value, dict) and "" in value.values()):
        raise InputError(
            f"Cannot read {key}={settings[key]}. Write '{key}={example}', "
            "with double quotes around a name that has a comma, colon or bracket."
        )
    return value


def _keys(settings: dict[str, str], key: str) -> Any:
    """One config key as typed, or a list of them."""
    is_list = settings.get(key, "").startswith("[")
    return _collection(settings, key, list, "[method,eps]") if is_list else settings.get(key)


def _is_setting(argument: str) -> bool:
    """Whether it is `key=value`. The folders of runs have "=" in their names too, and those exist.

    `Path.exists` would raise for a value such as a long `names=`, which is too long to be a file's name.
    """
    key, equals, _ = argument.partition("=")
    return bool(equals) and key.isidentifier() and not os.path.exists(argument)  # noqa: PTH110


def _scalar(text: str | None) -> Any:
    """A whole number or a switch. Anything else stays text, for `write_report` to refuse by name."""
    if text is None:
        return None
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text.lower(), text)


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.config.targets import import_modules
    from lightning_modules.runtime.console import say, show_table
    from ra_blocks.core.errors import InputError
    from ra_blocks.report import write_report
    from ra_blocks.report.outcome import problem_lines
    from ra_blocks.report.writing import overview

    settings, fields = parse_settings(list(filter(_is_setting, options.overrides)), _KEYS)
    paths = [argument for argument in options.overrides if not _is_setting(argument)]
    if fields or not paths:
        raise InputError("Name what to report, as in `ra report SWEEP`.")
    import_modules(settings.get("imports", ()))
    report = write_report(
        paths,
        settings.get("output_dir"),
        baseline=settings.get("baseline"),
        names=_collection(settings, "names", dict, "{old: new, other: newer}"),
        settings=_collection(settings, "settings", list, "[first,second]"),
        columns=_collection(settings, "columns", list, "[Clean,MACs]"),
        within=_keys(settings, "within"),
        latency=_scalar(settings.get("latency")),
        gradients=_scalar(settings.get("gradients", "false")),
        device=settings.get("device", "cpu"),
    )
    for section in report.sections:
        if not section.headline:
            continue
        say("\n".join([f"{section.headline}.", *section.sentences, ""]))
        for table in section.main_tables:
            show_table(table.header, table.rows)
            say(f"{table.caption}\n")
        for warning in section.warnings:
            say(f"Warning: {warning}")
    if paper := overview(report):
        say("\nThe table for a paper, as in tables/paper:\n")
        show_table(paper.header, paper.rows)
        say(f"{paper.caption}\n")
    for line in problem_lines(report.problems):
        say(line)
    say(f"Wrote {report.page}, with tables/ and figures/ beside it.")
