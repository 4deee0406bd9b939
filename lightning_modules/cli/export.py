"""Write a timm hub folder: safetensors, and a model card with the measured results.

Keys: checkpoint, output_dir (default exports/NAME), imports (modules that register your own parts,
separated by commas), and model.FIELD for what a published file does not state."""

import argparse
from pathlib import Path

from lightning_modules.cli.options import parse_settings

EXAMPLES = """examples:
  ra export checkpoint=RUN output_dir=my-model
  python -c "import ra_blocks, timm; timm.create_model('local-dir:my-model', pretrained=True)\""""


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> None:
    from lightning_modules.jobs.config.targets import import_modules
    from lightning_modules.runtime.console import say
    from ra_blocks import export_model
    from ra_blocks.core.errors import InputError

    settings, fields = parse_settings(options.overrides, ("checkpoint", "output_dir", "imports"))
    if "checkpoint" not in settings:
        raise InputError("Name what to export, as in checkpoint=RUN.")
    import_modules(settings.get("imports", ()))
    source = Path(settings["checkpoint"]).expanduser()
    name = source.resolve().name if source.is_dir() else source.stem
    folder = Path(settings.get("output_dir", f"exports/{name}")).expanduser()
    results = export_model(source, folder, **fields)
    say(
        f"Wrote {folder}: config.json, model.safetensors, "
        f"and README.md with {len(results)} measured result(s)."
    )
