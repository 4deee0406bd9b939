"""FORWARD: moved to `ra_blocks.report.comparison`."""

from ra_blocks.report.comparison import problem_lines

__all__ = ["problem_lines"]
