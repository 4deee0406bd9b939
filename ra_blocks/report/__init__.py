"""From results and the records of runs, evaluations and searches to tables, figures and one page."""

from ra_blocks.report.comparison import Comparison, compare
from ra_blocks.report.writing import Report, write_report

__all__ = ["Comparison", "Report", "compare", "write_report"]
