"""FORWARD to `overrides`."""

from lightning_modules.jobs.overrides import folder_name

__all__ = ["folder_name"]
