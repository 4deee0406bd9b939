"""FORWARD: moved to `ra_blocks.report.searches`."""

from ra_blocks.report.searches import benchmark_table, runs_by_algorithm, trials_table

__all__ = ["benchmark_table", "runs_by_algorithm", "trials_table"]
