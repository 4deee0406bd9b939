"""Say what runs, sweeps, evaluations and searches show, in tables, figures and a page.

Keys:
  baseline    the setting to compare with; by default the first
  names       new names, as in 'names={TRADES: Ours, method.beta: β}'
  settings    the settings to show, in order, as in 'settings=[silu,relu]'
  output_dir  by default PATH/report, or runs/report for several paths"""

import argparse
from pathlib import Path
from typing import Any

from lightning_modules.cli.options import parse_settings

ARGUMENTS = "PATH | key=value"
EXAMPLES = """examples:
  ra report SWEEP
  ra report SWEEP baseline=relu output_dir=paper/activations
  ra report RUN OTHER_RUN SEARCH cifar10.jsonl"""


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def _collection(settings: dict[str, str], key: str, kind: type, example: str) -> Any:
    """A list or mapping as typed. Its entries stay text, so that `1e-3` or `null` can name a setting."""
    import yaml

    from ra_blocks.errors import InputError

    if key not in settings:
        return None
    try:
        value = yaml.load(settings[key], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        value = None
    if not isinstance(value, kind) or (kind is dict and "" in value.values()):
        raise InputError(
            f"Cannot read {key}={settings[key]}. Write '{key}={example}', "
            "with double quotes around a name that has a comma, colon or bracket."
        )
    return value


def run(options: argparse.Namespace) -> None:
    from lightning_modules.runtime.console import say, show_table
    from ra_blocks.errors import InputError
    from ra_blocks.report import write_report
    from ra_blocks.report.outcome import MAIN_TABLES, problem_lines

    # The folders of runs have "=" in their names too.
    keys = [
        a
        for a in options.overrides
        if a.partition("=")[0].isidentifier() and "=" in a and not Path(a).exists()
    ]
    settings, fields = parse_settings(keys, ("baseline", "names", "settings", "output_dir"))
    if fields or not (paths := [argument for argument in options.overrides if argument not in keys]):
        raise InputError("Name what to report, as in `ra report SWEEP`.")
    report = write_report(
        paths,
        settings.get("output_dir"),
        baseline=settings.get("baseline"),
        names=_collection(settings, "names", dict, "{old: new, other: newer}"),
        settings=_collection(settings, "settings", list, "[first,second]"),
    )
    for section in (section for section in report.sections if section.headline):
        say("\n".join([f"{section.headline}.", *section.sentences, ""]))
        for table in (table for table in section.tables if table.name in MAIN_TABLES):
            show_table(table.header, table.rows)
            say(f"{table.caption}\n")
        for warning in section.warnings:
            say(f"Warning: {warning}")
    for line in problem_lines(report.problems):
        say(line)
    say(f"Wrote {report.page}, with tables/ and figures/ beside it.")
