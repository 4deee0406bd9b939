"""Older forms of searches' files and tables, as functions from stored plain data to today's."""

from typing import Any


def migrate_analyses(analyses: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 analysed no subspaces, learning curves or correlations with corruptions."""
    return {"subspaces": {}, "curves": {}, "corruption_spearman": {}} | analyses


def migrate_fast_columns(row: dict[str, Any]) -> dict[str, Any]:
    """The row of a run that release 0.1's weaker `fast` scored, for a table that also has today's `fast`."""
    return {f"{key}_0_1" if key.endswith("_fast") else key: value for key, value in row.items()}
