"""A user's own folder of config groups."""

import functools
import re
from importlib import resources
from pathlib import Path

from lightning_modules.jobs.config.overrides import quoted
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.core.files import read_bytes
from ra_blocks.core.limits import MAX_YAML_BYTES
from ra_blocks.core.text import octal_number, read_yaml
from ra_blocks.models.presets import PRESETS

GROUPS = (
    "data",
    "model",
    "method",
    "optimizer",
    "schedule",
    "trainer",
    "logger",
    "callbacks",
    "experiment",
    "ablation",
)


@functools.cache
def _check_own_config(path: Path, _modified: int) -> None:
    """Hydra would misread these in silence, or not find them."""
    if path.name.startswith("."):
        return
    data = read_bytes(path, MAX_YAML_BYTES)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which Hydra needs. Save it as plain UTF-8.") from None
    content, has_header = read_yaml(path), bool(re.search(r"#\s*@package", text))
    built_in = resources.files("lightning_modules.conf") / path.parent.name / path.name
    is_preset = path.parent.name == "model" and path.stem in (*PRESETS, "spec", "saved", "nares")
    if is_preset or (built_in.is_file() and built_in.read_bytes() != data):
        raise InputError(
            f"{path} has the name of a built-in config, which Hydra would take instead. Rename it."
        )
    if number := octal_number(data):
        raise InputError(f"Hydra would read {number} in {path} as {int(number, 8)}. Write {int(number)}.")
    if path.suffix != ".yaml":
        raise InputError(f"Hydra finds only .yaml files. Rename {path}.")
    if has_header and not re.match(r"\s*#\s*@", text):
        raise InputError(
            f"Hydra would ignore the `# @package` line of {path}. Make it the first line, "
            "and save the file as plain UTF-8, without a byte-order mark."
        )
    if path.parent.name == "experiment" and content and not has_header:
        raise InputError(
            f"{path} needs `# @package _global_` as its first line, or its keys would set nothing."
        )


def search_path(config_dir: str | None) -> list[str]:
    if config_dir is None:
        return []
    if not Path(config_dir).is_dir():
        raise MissingFileError(f"The config folder {config_dir} does not exist.")
    for group in GROUPS:
        for path in Path(config_dir, group).glob("*.y*ml"):
            _check_own_config(path, path.stat().st_mtime_ns)
    return [f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).resolve()}')}]"]
