"""FORWARD to `networks`."""

from lightning_modules.jobs.networks import PythonModel

__all__ = ["PythonModel"]
