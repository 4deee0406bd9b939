"""FORWARD to `datasets`."""

from lightning_modules.jobs.datasets import DataConfig

__all__ = ["DataConfig"]
