"""From the records of runs, evaluations and searches to tables, figures and one page."""

from ra_blocks.report.writing import Report, write_report

__all__ = ["Report", "write_report"]
