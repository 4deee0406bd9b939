"""FORWARD: moved to `ra_blocks.report.plots`."""

from ra_blocks.report.plots import Plot

__all__ = ["Plot"]
