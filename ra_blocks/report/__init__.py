"""From results and the records of runs, evaluations and searches to tables, figures and one page."""

from ra_blocks.report.comparison import Comparison, compare
from ra_blocks.report.contents import paper_table, report_figures
from ra_blocks.report.wd_range import WDRange, best_wd_range
from ra_blocks.report.writing import Report, write_report

__all__ = [
    "Comparison",
    "Report",
    "WDRange",
    "best_wd_range",
    "compare",
    "paper_table",
    "report_figures",
    "write_report",
]
