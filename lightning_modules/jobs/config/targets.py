"""FORWARD to `sections`."""

from lightning_modules.jobs.sections import import_modules

__all__ = ["import_modules"]
