"""From overrides to a typed config, and from that config to the objects that it names."""

from lightning_modules.jobs.config.composing import Values, load_config

__all__ = ["Values", "load_config"]
