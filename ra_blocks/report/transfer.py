"""The network that a transfer attack was made on: its name, and whether it is itself in the report."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath

from ra_blocks.core.text import printable
from ra_blocks.report.settings import Measurement, Setting, Study, all_settings


def _seed(measurement: Measurement) -> str:
    return f" (seed {measurement.training['seed']})" if measurement.training else ""


def _typed_source(measurement: Measurement) -> str:
    """The last part of the path that `ra eval` was given. A run's checkpoint is named by its run."""
    with suppress(ValueError):  # The quotes of an edited command may not match.
        for word in reversed(shlex.split(measurement.result.context.get("command", ""))):
            if typed := re.fullmatch(r"\+*transfer\.source=['\"]?(.+?)['\"]?", word):
                path = PurePath(typed[1])
                return (path.parent.parent if path.parent.name == "checkpoints" else path).name
    return ""


def _source_name(study: Study, settings: Sequence[Setting]) -> str:
    for setting in settings:
        for measurement in setting.all_measurements:
            if measurement.weights == study.source_weights:
                return setting.name + _seed(measurement)
    typed = (_typed_source(m) for setting in study.settings for m in setting.measurements)
    return next(filter(None, typed), f"network {study.source_weights[:8]}")


def name_sources(studies: Sequence[Study], names: Mapping[str, str]) -> dict[str, str]:
    """Give each study of transfer attacks its `source`. Returns the entries of `names` that name none."""
    unused = dict(names)
    for study in studies:
        if study.source_weights:
            name = printable(_source_name(study, all_settings(studies)))
            study.source = names.get(name, name)
            unused.pop(name, None)
    return unused


def white_box_settings(study: Study) -> list[Setting]:
    """The settings whose mean includes the source itself."""
    return [s for s in study.settings if any(m.weights == study.source_weights for m in s.measurements)]


def white_box_warnings(study: Study) -> list[str]:
    return [
        f"{setting.name}: The source of the transfer attack, {study.source}, is in this setting, so its own "
        "figure is white-box. That lowers this setting's mean, and flatters the others. "
        "Evaluate again with a source that is not in the table."
        for setting in white_box_settings(study)
    ]
